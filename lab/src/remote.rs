//! Commands on a node: a tiny remote shell, because ssh's handshake and ciphers are slow under emulation.
//!
//! A connection carries one command, as frames of a kind byte, a length and a payload. The client sends
//! `REQUEST`, then `STDIN` frames, of which an empty one is the end of input. The server sends `STDOUT` and
//! `STDERR` frames, then `EXIT`. If the client goes away first, the command's process group is killed.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::process::exit_code;

pub const PORT: u16 = 7070;

const REQUEST: u8 = 0;
const STDIN: u8 = 1;
const STDOUT: u8 = 2;
const STDERR: u8 = 3;
const EXIT: u8 = 4;

const MAX_FRAME: usize = 1 << 20;
const CANNOT_RUN: u8 = 127;

/// Runs `argv` at the other end and returns its exit code. `stdin` is read on a thread that may outlive the call.
pub fn call(
    stream: TcpStream,
    token: &str,
    argv: &[&str],
    stdin: impl Read + Send + 'static,
    stdout: &mut dyn Write,
    stderr: &mut dyn Write,
) -> Result<u8> {
    stream.set_nodelay(true)?;
    let sender = Mutex::new(stream.try_clone()?);
    ensure!(send(&sender, REQUEST, &serde_json::to_vec(&(token, argv))?).is_ok(), "the node hung up");
    thread::spawn(move || pump(stdin, STDIN, &sender).and_then(|()| send(&sender, STDIN, &[])));
    let outcome = relay_output(&stream, stdout, stderr);
    let _ = stream.shutdown(Shutdown::Both);
    outcome
}

fn relay_output(stream: &TcpStream, stdout: &mut dyn Write, stderr: &mut dyn Write) -> Result<u8> {
    loop {
        match receive(stream).context("the node hung up")? {
            (STDOUT, bytes) => stdout.write_all(&bytes).and_then(|()| stdout.flush())?,
            (STDERR, bytes) => stderr.write_all(&bytes)?,
            (EXIT, code) if code.len() == 1 => return Ok(code[0]),
            (kind, _) => bail!("the node sent a frame of kind {kind}"),
        }
    }
}

/// Serves those who know the token, for ever. Pods can reach the port too.
pub fn serve(listener: &TcpListener, token: &str) -> Result<()> {
    thread::scope(|scope| {
        loop {
            let (stream, peer) = listener.accept()?;
            scope.spawn(move || {
                if let Err(error) = session(&stream, token) {
                    eprintln!("{peer}: {error:#}");
                }
            });
        }
    })
}

fn session(stream: &TcpStream, token: &str) -> Result<()> {
    stream.set_nodelay(true)?;
    let (offered, argv): (String, Vec<String>) = serde_json::from_slice(&receive(stream)?.1)?;
    ensure!(offered == token, "wrong token");
    let (program, args) = argv.split_first().context("no command")?;
    let sender = Mutex::new(stream.try_clone()?);
    let mut command = Command::new(program);
    command.args(args).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    match command.spawn() {
        Ok(child) => attend(child, stream, &sender),
        Err(error) => {
            send(&sender, STDERR, format!("cannot run {program}: {error}\n").as_bytes())?;
            send(&sender, EXIT, &[CANNOT_RUN])?;
            // Closing with input unread would reset the connection, and could lose the reply.
            while receive(stream).is_ok() {}
            Ok(())
        }
    }
}

fn attend(mut child: Child, stream: &TcpStream, sender: &Mutex<TcpStream>) -> Result<()> {
    let group = Pid::from_raw(child.id() as i32);
    let mut stdin = child.stdin.take();
    let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("the output is not piped")?;
    let finished = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while let Ok((_, bytes)) = receive(stream) {
                stdin.take_if(|pipe| bytes.is_empty() || pipe.write_all(&bytes).is_err());
            }
            if !finished.load(Ordering::SeqCst) {
                let _ = killpg(group, Signal::SIGKILL);
            }
        });
        // These fail only when the client is gone, which the thread above deals with.
        let errors = scope.spawn(|| pump(stderr, STDERR, sender));
        let _ = (pump(stdout, STDOUT, sender), errors.join());
        let status = child.wait()?;
        finished.store(true, Ordering::SeqCst);
        Ok(send(sender, EXIT, &[exit_code(status)])?)
    })
}

/// Sends all of `source`. One that cannot be read counts as ended.
fn pump(mut source: impl Read, kind: u8, sender: &Mutex<TcpStream>) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = source.read(&mut buffer) {
        send(sender, kind, &buffer[..length])?;
    }
    Ok(())
}

fn send(sender: &Mutex<TcpStream>, kind: u8, payload: &[u8]) -> io::Result<()> {
    let frame = [&[kind][..], &(payload.len() as u32).to_le_bytes(), payload].concat();
    sender.lock().expect("no sender panics").write_all(&frame)
}

fn receive(mut stream: &TcpStream) -> Result<(u8, Vec<u8>)> {
    let mut header = [0; 5];
    stream.read_exact(&mut header)?;
    let [kind, length @ ..] = header;
    let length = u32::from_le_bytes(length) as usize;
    ensure!(length <= MAX_FRAME, "a frame of {length} bytes is too long");
    let mut payload = vec![0; length];
    stream.read_exact(&mut payload)?;
    Ok((kind, payload))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(token: &str, argv: &[&str], stdin: impl Read + Send + 'static) -> Result<(u8, String, String)> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let stream = TcpStream::connect(listener.local_addr()?)?;
        thread::spawn(move || serve(&listener, "secret"));
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let code = call(stream, token, argv, stdin, &mut stdout, &mut stderr)?;
        Ok((code, String::from_utf8(stdout)?, String::from_utf8(stderr)?))
    }

    #[test]
    fn streams_arguments_and_the_exit_code_pass_through() {
        let outcome = run("secret", &["sh", "-c", r#"cat; printf %s "$0" >&2; exit 7"#, "a 'b' $c"], &b"input"[..]);
        assert_eq!(outcome.unwrap(), (7, "input".into(), "a 'b' $c".into()));
    }

    #[test]
    fn a_command_need_not_read_its_input() {
        assert_eq!(run("secret", &["true"], io::repeat(0)).unwrap().0, 0);
    }

    #[test]
    fn a_missing_program_is_named() {
        let (code, _, stderr) = run("secret", &["no-such-program"], io::repeat(0)).unwrap();
        assert_eq!(code, CANNOT_RUN);
        assert!(stderr.contains("no-such-program"));
    }

    #[test]
    fn the_wrong_token_runs_nothing() {
        assert!(run("guess", &["true"], io::empty()).is_err());
    }
}
