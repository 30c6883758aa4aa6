//! `POST /execute`. The answer is one JSON object, sent while the command runs, so its output needs no room here.

use std::time::Duration;

use encoding_rs::{Decoder, UTF_8};
use futures::channel::mpsc::{self, Sender};
use futures::{SinkExt, StreamExt};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::Frame;
use serde::Deserialize;
use serde_json::json;
use tiffin_proto::guest::{Command, Output};
use tiffin_vm::agent::Process;
use tokio::time::{sleep, timeout};

use super::{IDLE_TIMEOUT, Refusal, Request, Response, Result, Visitor, answer, respond};
use crate::process::KILLED;

const MAX_REQUEST: usize = 1 << 20;
const MAX_STDERR: usize = 4 << 20;
/// As a shell and `timeout` have them.
const NOT_RUN: u32 = 127;
const TIMED_OUT: u32 = 124;

#[derive(Deserialize)]
struct Order {
    command: String,
    timeout_seconds: Option<f64>,
}

pub async fn execute(visitor: Visitor, request: Request) -> Result<Response> {
    let body = timeout(IDLE_TIMEOUT, Limited::new(request.into_body(), MAX_REQUEST).collect()).await;
    let body = body.map_err(Refusal::bad)?.map_err(Refusal::bad)?.to_bytes();
    let Order { command, timeout_seconds } = serde_json::from_slice(&body).map_err(Refusal::bad)?;
    let limit = |seconds| Duration::try_from_secs_f64(seconds).ok().filter(|limit| !limit.is_zero());
    let limit = timeout_seconds.map(|it| limit(it).ok_or_else(|| Refusal::bad("timeout_seconds must be above 0")));
    let limit = limit.transpose()?;
    let process = match visitor.exec(Command::Line(command), false).await? {
        Ok(process) => process,
        Err(error) => return Ok(answer(json!({"stdout": "", "stderr": format!("{error:#}"), "exit_code": NOT_RUN}))),
    };
    let (client, pieces) = mpsc::channel(1);
    tokio::spawn(async move {
        report(process, limit, client).await;
        drop(visitor);
    });
    let frames = pieces.map(|piece: String| Ok(Frame::data(piece.into())));
    Ok(respond("application/json", StreamBody::new(frames).boxed_unsync()))
}

/// A command outlives its client, but not its time limit.
async fn report(mut process: Process, limit: Option<Duration>, mut client: Sender<String>) {
    let (handle, mut timed_out) = (process.handle(), false);
    let (mut stdout, mut stderr) = (Text::new(), Vec::new());
    let mut unsent = String::from(r#"{"stdout":""#);
    let end = async {
        loop {
            match process.next().await? {
                Output::Stdout(bytes) => {
                    let piece = std::mem::take(&mut unsent) + &stdout.escape(&bytes, false);
                    if client.send(piece).await.is_err() && limit.is_none() {
                        anyhow::bail!("its client has gone");
                    }
                }
                Output::Stderr(bytes) => stderr.extend(&bytes[..bytes.len().min(MAX_STDERR + 1 - stderr.len())]),
                Output::Exit(exit) => return Ok(u32::from(exit.code)),
            }
        }
    };
    let enforce = async {
        sleep(limit.unwrap_or(Duration::MAX)).await;
        timed_out = handle.kill_group().is_ok();
        std::future::pending().await
    };
    let end = tokio::select! {
        end = end => end,
        never = enforce => never,
    };

    let mut notes = Vec::from_iter(end.as_ref().err().map(|error| format!("the command was lost: {error:#}")));
    notes.extend((stderr.len() > MAX_STDERR).then(|| format!("the standard error is cut at {} MiB", MAX_STDERR >> 20)));
    notes.extend(limit.filter(|_| timed_out).map(|limit| format!("the command timed out after {limit:?}")));
    notes.iter().for_each(|note| stderr.extend(format!("\ntiffin: {note}").bytes()));
    let (stdout, stderr) = (stdout.escape(&[], true), json!(String::from_utf8_lossy(&stderr)));
    let code = if timed_out { TIMED_OUT } else { end.unwrap_or(KILLED) };
    let _ = client
        .send(format!(r#"{unsent}{stdout}","stderr":{stderr},"exit_code":{code},"timed_out":{timed_out}}}"#))
        .await;
}

/// Bytes that arrive in pieces, as the inside of a JSON string.
struct Text(Decoder);

impl Text {
    fn new() -> Self {
        Self(UTF_8.new_decoder_without_bom_handling())
    }

    fn escape(&mut self, bytes: &[u8], is_last: bool) -> String {
        let mut text = String::with_capacity(self.0.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
        let _ = self.0.decode_to_string(bytes, &mut text, is_last);
        let quoted = json!(text).to_string();
        quoted[1..quoted.len() - 1].into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_that_is_cut_anywhere_makes_the_same_string() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let pieces: [&[u8]; 6] = [b"\"", b"\\\n\0", b"\xff", "é".as_bytes(), "🍱".as_bytes(), b"\xf0\x9f"];
            let bytes = Vec::from_iter((0..20).filter_map(|_| rng.choice(pieces))).concat();
            let mut text = Text::new();
            let inside = String::from_iter(bytes.chunks(rng.usize(1..9)).map(|piece| text.escape(piece, false)));
            let whole: String = serde_json::from_str(&format!("\"{inside}{}\"", text.escape(&[], true))).unwrap();
            assert_eq!(whole, String::from_utf8_lossy(&bytes));
        }
    }
}
