//! Passes a call to containerd frame by frame. No message is decoded, so none loses a field or has a limit.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http_body_util::{Either, Full};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tonic::Status;

use crate::call::MAX_MESSAGE;

/// The largest that HTTP/2 has. Each stream has a small one, so callers that do not read cannot hold up the others.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;

/// As it arrives, or as it was read.
type Question = Either<Incoming, Full<Bytes>>;
/// containerd's, or the proxy's own.
pub type Reply = Either<Relay, tonic::body::Body>;

pub struct Upstream {
    socket: PathBuf,
    connection: Mutex<Option<SendRequest<Question>>>,
}

impl Upstream {
    pub fn new(socket: &Path) -> Self {
        Self { socket: socket.into(), connection: Mutex::default() }
    }

    /// An error is containerd's reset of the stream, which hyper repeats to the caller.
    pub async fn forward(&self, request: Request<Question>) -> hyper::Result<Response<Reply>> {
        let mut connection = match self.connection().await {
            Ok(connection) => connection,
            Err(error) => {
                let socket = self.socket.display();
                return Ok(refusal(Status::unavailable(format!("cannot reach containerd at {socket}: {error:#}"))));
            }
        };
        match connection.send_request(request).await {
            Ok(response) => Ok(response.map(|body| Either::Left(Relay(body)))),
            Err(error) => loss(error).map(refusal),
        }
    }

    async fn connection(&self) -> anyhow::Result<SendRequest<Question>> {
        let mut present = self.connection.lock().await;
        if let Some(open) = present.as_ref().filter(|connection| !connection.is_closed()) {
            return Ok(open.clone());
        }
        let mut http = Builder::new(TokioExecutor::new());
        http.initial_connection_window_size(CONNECTION_WINDOW).max_header_list_size(MAX_MESSAGE as u32);
        http.max_local_error_reset_streams(None);
        let (connection, driver) = http.handshake(TokioIo::new(UnixStream::connect(&self.socket).await?)).await?;
        tokio::spawn(driver);
        Ok(present.insert(connection).clone())
    }
}

pub fn refusal(status: Status) -> Response<Reply> {
    status.into_http().map(Either::Right)
}

/// The status for a call whose connection has ended. The reset of one stream stays an error.
fn loss(error: hyper::Error) -> hyper::Result<Status> {
    match error.source().and_then(|source| source.downcast_ref::<h2::Error>()) {
        Some(cause) if cause.is_reset() => Err(error),
        _ => Ok(Status::unavailable(format!("lost the connection to containerd: {:#}", anyhow::Error::new(error)))),
    }
}

/// containerd's reply. If containerd goes away, it ends as it would for a direct caller.
pub struct Relay(Incoming);

impl Body for Relay {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let as_trailers = |status: Status| {
            let mut trailers = HeaderMap::new();
            status.add_header(&mut trailers).expect("a status without metadata has valid headers");
            Frame::trailers(trailers)
        };
        let frame = ready!(Pin::new(&mut self.0).poll_frame(context));
        Poll::Ready(frame.map(|frame| frame.or_else(|error| loss(error).map(as_trailers))))
    }

    /// gRPC needs a reply without a body to be one frame.
    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }
}
