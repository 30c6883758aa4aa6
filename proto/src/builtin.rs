//! Commands that the shim carries out itself, outside the guest. A client sends one as an exec, so it needs no port
//! and no right beyond the pod's namespace.
//!
//! Each names a Snapshot with its uid. So code that chooses the commands of an exec, as an agent may, can use none
//! unless it can also read that Snapshot.

use serde::{Deserialize, Serialize};

/// As a container's command: runs nothing until it is signalled. Its pod is only there for [`Verb::Import`].
pub const WAIT: &str = "tiffin.dev/wait";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Builtin {
    pub verb: Verb,
    pub snapshot: SnapshotRef,
}

/// Each ends with 0, or with 1 and a sentence on its standard error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// Takes the pod back to the snapshot.
    Reset,
    /// Writes the snapshot's archive to its standard output.
    Export,
    /// Reads an archive from its standard input, which it does not need closed.
    Import,
}

/// A Snapshot in the pod's namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotRef {
    pub name: String,
    pub uid: String,
}

impl Verb {
    fn program(self) -> &'static str {
        match self {
            Self::Reset => "tiffin.dev/reset",
            Self::Export => "tiffin.dev/export",
            Self::Import => "tiffin.dev/import",
        }
    }
}

impl Builtin {
    pub fn args(&self) -> [&str; 3] {
        [self.verb.program(), &self.snapshot.name, &self.snapshot.uid]
    }

    /// Any other command is the guest's.
    pub fn parse(args: &[String]) -> Option<Self> {
        let [program, name, uid] = args else { return None };
        let verb = [Verb::Reset, Verb::Export, Verb::Import].into_iter().find(|verb| verb.program() == program)?;
        Some(Self { verb, snapshot: SnapshotRef { name: name.clone(), uid: uid.clone() } })
    }
}
