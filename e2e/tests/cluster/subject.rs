//! A pod whose one Python process runs what a test sends to the pod's IP.

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, TcpStream};

use anyhow::{Context, Result};
use tiffin_e2e::{Namespace, PATIENCE, Pod, Spec};

pub const PORT: u16 = 8000;

pub fn spec(name: &str) -> Spec {
    Spec::python(name, include_str!("subject.py"))
}

pub fn start(namespace: &Namespace, spec: Spec) -> Result<Pod<'_>> {
    let pod = namespace.start(spec)?;
    pod.await_log("serving")?;
    Ok(pod)
}

pub trait Subject {
    /// Runs statements, or gives the value of an expression.
    fn py(&self, code: &str) -> Result<String>;
}

impl Subject for Pod<'_> {
    fn py(&self, code: &str) -> Result<String> {
        self.ips[0].py(code).with_context(|| format!("in pod {}: {code}", self.name()))
    }
}

impl Subject for IpAddr {
    fn py(&self, code: &str) -> Result<String> {
        let mut stream = TcpStream::connect((*self, PORT))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(code.as_bytes())?;
        stream.shutdown(Shutdown::Write)?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply)?;
        reply
            .strip_prefix("ok ")
            .map(|value| value.trim_end().into())
            .with_context(|| format!("the reply is {reply:?}"))
    }
}
