//! The control socket of a node's QEMU.

use std::io::{BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

pub struct Qmp(BufReader<UnixStream>);

impl Qmp {
    /// The name is abstract, so it exists only inside the lab's network.
    pub fn connect(name: &str) -> Result<Self> {
        let stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?);
        let mut qmp = Self(BufReader::new(stream.with_context(|| format!("cannot reach the QEMU of {name}"))?));
        qmp.call("qmp_capabilities", json!({})).map(|()| qmp)
    }

    pub fn call(&mut self, command: &str, arguments: Value) -> Result<()> {
        writeln!(self.0.get_mut(), "{}", json!({"execute": command, "arguments": arguments}))?;
        for line in (&mut self.0).lines() {
            let message: Value = serde_json::from_str(&line?)?;
            ensure!(message["error"].is_null(), "QEMU refuses {command}: {}", message["error"]["desc"]);
            if message["return"].is_object() {
                return Ok(());
            }
        }
        bail!("the node's QEMU hung up at {command}")
    }
}
