//! The requests for files. Paths lie below the container's working directory, and contents are streamed.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, anyhow, ensure};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::StatusCode;
use hyper::body::{Bytes, Frame, Incoming};
use hyper::header::CONTENT_TYPE;
use multer::{Field, Multipart};
use nix::errno::Errno;
use percent_encoding::percent_decode_str;
use serde_json::json;
use tiffin_proto::guest::{Command, Errand, Output};
use tiffin_vm::agent::{Handle, Process};
use tokio::time::timeout;

use super::{IDLE_TIMEOUT, Refusal, Request, Response, Result, Visitor, answer, respond};

const MAX_MESSAGE: usize = 8 << 10;
const MAX_HELD: usize = 2 << 20;

pub async fn fetch(visitor: Visitor, errand: Errand, path: &str) -> Result<Response> {
    let mut process = visitor.exec(Command::Errand(errand, decode(path)?), false).await??;
    let first = next(&mut process).await?;
    let rest = stream::try_unfold(process, async |mut process| {
        let piece = next(&mut process).await.map_err(|Refusal(_, cause)| anyhow!(cause))?;
        Ok(piece.map(|piece| (piece, process)))
    });
    let (more, first) = (if first.is_some() { usize::MAX } else { 0 }, stream::iter(first.map(Ok)));
    let frames = first.chain(rest.take(more)).map_ok(|piece| Frame::data(piece.into()));
    let kind = if errand == Errand::List { "application/json" } else { "application/octet-stream" };
    Ok(respond(kind, StreamBody::new(frames).boxed_unsync()))
}

pub async fn exists(visitor: Visitor, path: &str) -> Result<Response> {
    let mut process = visitor.exec(Command::Errand(Errand::Find, decode(path)?), false).await??;
    let exists = match next(&mut process).await {
        Err(Refusal(StatusCode::NOT_FOUND, _)) => false,
        found => found.map(|_| true)?,
    };
    Ok(answer(json!({"path": percent_decode_str(path).decode_utf8_lossy(), "exists": exists})))
}

pub async fn upload(visitor: Visitor, request: Request) -> Result<Response> {
    let kind = request.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let boundary = multer::parse_boundary(kind).map_err(Refusal::bad)?;
    let held = Held::default();
    let mut form = Multipart::new(held.limit(request.into_body()), boundary);
    let field = timeout(IDLE_TIMEOUT, form.next_field()).await.map_err(Refusal::bad)?.map_err(Refusal::bad)?;
    let name = field.as_ref().filter(|field| field.name() == Some("file")).and_then(Field::file_name);
    let name = name.ok_or_else(|| Refusal::bad("the form's first field must be `file`, with a file name"))?;
    // Forms write a quote so.
    let path = confine(name.replace("%22", "\"").as_bytes())?;
    let mut process = visitor.exec(Command::Errand(Errand::Write, path.clone()), true).await??;
    let (handle, mut field) = (process.handle(), field.context("the form is empty")?);
    let send = async {
        while let Some(piece) =
            timeout(IDLE_TIMEOUT, field.chunk()).await.map_err(Refusal::bad)?.map_err(Refusal::bad)?
        {
            held.release();
            // After a failure the rest is still read, or the client would not get to the reason.
            if !piece.is_empty() {
                write_piece(&handle, &piece).await;
            }
        }
        write_piece(&handle, &[]).await;
        Ok(())
    };
    let ((), written) = tokio::try_join!(send, async { Ok::<_, Refusal>(next(&mut process).await) })?;
    written.map(|_| answer(json!({"message": format!("{path:?} is written")})))
}

async fn write_piece(process: &Handle, piece: &[u8]) {
    let _ = process.write_stdin(&[&(piece.len() as u32).to_le_bytes(), piece].concat()).await;
}

/// Counts the bytes that a form's parser has taken and not passed on.
#[derive(Clone, Default)]
struct Held(Arc<AtomicUsize>);

impl Held {
    fn limit(&self, body: Incoming) -> impl Stream<Item = anyhow::Result<Bytes>> + use<> {
        let held = self.clone();
        // The parser takes a form that ends in the same moment as it begins for one that is cut short.
        body.into_data_stream().chain(stream::iter([Ok(Bytes::new())])).then(move |piece| {
            let before = held.0.fetch_add(piece.as_ref().map_or(0, Bytes::len), Relaxed);
            async move {
                // The parser reads all that is ready before it passes anything on.
                tokio::task::yield_now().await;
                ensure!(before <= MAX_HELD, "the form has over {} MiB before the file's contents", MAX_HELD >> 20);
                Ok(piece?)
            }
        })
    }

    fn release(&self) {
        self.0.store(0, Relaxed);
    }
}

/// An errand's next output, or `None` once it has ended well.
async fn next(process: &mut Process) -> Result<Option<Vec<u8>>> {
    let mut message = Vec::new();
    let code = loop {
        match process.next().await? {
            Output::Stdout(piece) => return Ok(Some(piece)),
            Output::Stderr(piece) => message.extend(&piece[..piece.len().min(MAX_MESSAGE - message.len())]),
            Output::Exit(exit) if exit.code == 0 => return Ok(None),
            Output::Exit(exit) => break exit.code,
        }
    };
    let status = match Errno::from_raw(code.into()) {
        Errno::ENOENT | Errno::ENOTDIR => StatusCode::NOT_FOUND,
        Errno::EACCES | Errno::EPERM | Errno::EROFS => StatusCode::FORBIDDEN,
        Errno::EIO | Errno::UnknownErrno => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::CONFLICT,
    };
    Err(Refusal(status, String::from_utf8_lossy(&message).into()))
}

fn decode(path: &str) -> Result<PathBuf> {
    confine(&Vec::from_iter(percent_decode_str(path)))
}

/// As with upstream's server, a leading slash means nothing.
fn confine(path: &[u8]) -> Result<PathBuf> {
    let mut confined = PathBuf::from(".");
    for component in Path::new(OsStr::from_bytes(path)).components() {
        match component {
            Component::Normal(name) => confined.push(name),
            Component::ParentDir if confined == Path::new(".") => {
                return Err(Refusal(StatusCode::FORBIDDEN, "the path leaves the working directory".into()));
            }
            Component::ParentDir => drop(confined.pop()),
            _ => {}
        }
    }
    confined.to_str().map(PathBuf::from).ok_or_else(|| Refusal::bad("the path is not UTF-8"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_below_the_working_directory() {
        let decode = |path| decode(path).ok().map(|path| path.display().to_string());
        for (path, meant) in [("", "."), ("%2Fa%2F%2Fb%20c", "./a/b c"), ("a/../b/./%25", "./b/%"), ("a/..", ".")] {
            assert_eq!(decode(path).as_deref(), Some(meant));
        }
        assert_eq!(["..", "%2E%2E/a", "a/../../b", "%FF"].map(decode), [None, None, None, None]);
    }
}
