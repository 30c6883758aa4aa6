//! The directory that describes the lab. Its logs stay until the next lab starts.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::Pid;

use super::credentials::{self, Credentials};
use crate::build::Parts;
use crate::{cache, product};

const WHOLE_FILE: libc::flock = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };

pub struct State(PathBuf);

impl State {
    pub fn locate() -> Self {
        Self(cache::root().join("lab"))
    }

    /// Replaces what an earlier lab left.
    pub fn create(&self, parts: &Parts, nodes: u8) -> Result<()> {
        cache::empty_dir(&self.0)?;
        fs::set_permissions(&self.0, fs::Permissions::from_mode(0o700))?;
        fs::create_dir(self.logs())?;
        fs::write(self.0.join("nodes"), nodes.to_string())?;
        symlink(&parts.kubernetes, self.kubernetes())?;
        symlink(&parts.system, self.system())?;
        symlink(&parts.node, self.node_files())?;
        symlink(&parts.registry, self.registry_tree())?;
        symlink(&parts.python, self.python())?;
        parts.agent_sandbox.iter().try_for_each(|release| symlink(release, self.agent_sandbox()))?;
        let credentials = self.credentials();
        credentials.create(nodes)?;
        cache::write(self.kubeconfig(), credentials.kubeconfig(credentials::ADMIN, &credentials.file("ca.crt"))?)
    }

    /// Marks the caller as the supervisor while the file is open. Unlike a PID file, a lock cannot go stale.
    pub fn announce(&self) -> Result<File> {
        let file = File::create(self.0.join("running"))?;
        fcntl(&file, FcntlArg::F_SETLK(&WHOLE_FILE)).context("a lab is already running")?;
        Ok(file)
    }

    pub fn supervisor(&self) -> Option<Pid> {
        let mut lock = WHOLE_FILE;
        fcntl(File::open(self.0.join("running")).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
        (lock.l_pid > 0).then(|| Pid::from_raw(lock.l_pid))
    }

    pub fn cause_of_end(&self) -> Result<String> {
        Ok(format!("the lab ended: {}", cache::read_text(self.log("supervisor"))?))
    }

    pub fn node_count(&self) -> Result<u8> {
        Ok(cache::read_text(self.0.join("nodes"))?.parse()?)
    }

    /// For a caller inside the lab's network.
    pub fn kubectl(&self) -> Command {
        let mut kubectl = Command::new(self.kubernetes().join("kubectl"));
        self.point_at_cluster(&mut kubectl);
        kubectl
    }

    pub fn point_at_cluster(&self, command: &mut Command) {
        command.env("KUBECONFIG", self.kubeconfig()).env("KUBECACHEDIR", self.0.join("kubectl-cache"));
        // No proxy can be reached from inside.
        command.env("NO_PROXY", "*").env("no_proxy", "*");
    }

    pub fn credentials(&self) -> Credentials {
        Credentials(self.0.join("credentials"))
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.0.join("kubeconfig")
    }

    pub fn kubernetes(&self) -> PathBuf {
        self.0.join("kubernetes")
    }

    pub fn system(&self) -> PathBuf {
        self.0.join("system")
    }

    pub fn node_files(&self) -> PathBuf {
        self.0.join("node")
    }

    pub fn registry_tree(&self) -> PathBuf {
        self.0.join("registry")
    }

    /// What has been pushed to the registry, which may be too much for memory.
    pub fn pushed_images(&self) -> PathBuf {
        self.0.join("pushed")
    }

    pub fn python(&self) -> PathBuf {
        self.0.join("python")
    }

    /// It does not exist in a lab without agent-sandbox.
    pub fn agent_sandbox(&self) -> PathBuf {
        self.0.join("agent-sandbox")
    }

    /// The program that the supervisor keeps running, once it is installed.
    pub fn operator(&self) -> PathBuf {
        self.0.join(product::OPERATOR)
    }

    /// A tmpfs that only the supervisor and its daemons see.
    pub fn scratch(&self) -> PathBuf {
        self.0.join("scratch")
    }

    /// The hashes of what has been installed.
    pub fn installed(&self) -> PathBuf {
        self.0.join("installed")
    }

    pub fn logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    pub fn log(&self, name: &str) -> PathBuf {
        self.logs().join(format!("{name}.log"))
    }
}
