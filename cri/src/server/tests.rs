//! Forwarding, between a caller and a containerd that both work with single frames.

use h2::client::{ResponseFuture, SendRequest};
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use hyper::HeaderMap;
use hyper::body::Bytes;
use tempfile::TempDir;
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::*;

type Call = (Request<RecvStream>, SendResponse<Bytes>);

struct World {
    home: TempDir,
    client: SendRequest<Bytes>,
    /// Those that have reached containerd.
    calls: mpsc::UnboundedReceiver<Call>,
    containerd: JoinHandle<()>,
}

fn start_containerd(home: &Path) -> (mpsc::UnboundedReceiver<Call>, JoinHandle<()>) {
    let listener = crate::bind(&home.join("containerd")).unwrap();
    let (arrived, calls) = mpsc::unbounded_channel();
    let serve = async move {
        let mut connection = h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
        while let Some(Ok(call)) = connection.accept().await {
            arrived.send(call).unwrap();
        }
    };
    (calls, tokio::spawn(serve))
}

impl World {
    async fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        let (calls, containerd) = start_containerd(home.path());
        let proxy = Proxy::new(&home.path().join("containerd")).unwrap();
        let listener = crate::bind(&home.path().join("proxy")).unwrap();
        tokio::spawn(async move { proxy.serve(listener).await });
        let socket = UnixStream::connect(home.path().join("proxy")).await.unwrap();
        let mut http = h2::client::Builder::new();
        let (client, connection) = http.initial_connection_window_size(1 << 30).handshake(socket).await.unwrap();
        tokio::spawn(connection);
        Self { home, client, calls, containerd }
    }

    async fn begin(&mut self, method: &str) -> (ResponseFuture, SendStream<Bytes>) {
        let request = Request::post(format!("http://localhost{SERVICE}{method}"));
        let request = request.header("te", "trailers").header("grpc-timeout", "7S").header("traceparent", "00-1f");
        self.client.clone().ready().await.unwrap().send_request(request.body(()).unwrap(), false).unwrap()
    }

    /// A call whose reply has begun: the caller's end of that, and containerd's.
    async fn stream(&mut self) -> (RecvStream, SendStream<Bytes>) {
        let (reply, mut question) = self.begin("StreamContainers").await;
        question.send_data(Bytes::new(), true).unwrap();
        let sending = self.calls.recv().await.unwrap().1.send_response(Response::new(()), false).unwrap();
        (reply.await.unwrap().into_body(), sending)
    }
}

async fn read_all(body: &mut RecvStream) -> Vec<u8> {
    let mut all = Vec::new();
    while let Some(data) = body.data().await.transpose().unwrap() {
        body.flow_control().release_capacity(data.len()).unwrap();
        all.extend(data);
    }
    all
}

async fn reset_of(stream: &mut SendStream<Bytes>) -> Reason {
    std::future::poll_fn(|context| stream.poll_reset(context)).await.unwrap()
}

fn status(code: &str, message: &str) -> HeaderMap {
    let pairs = [("grpc-status", code), ("grpc-message", message)];
    pairs.into_iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

#[tokio::test]
async fn an_unknown_method_passes_with_its_headers_its_trailers_and_any_bytes_of_any_size() {
    let mut world = World::new().await;
    for size in [0, 1, MAX_MESSAGE + 1] {
        let mut bytes = vec![0; size];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        let (reply, mut question) = world.begin("NotYetInvented").await;
        question.send_data(bytes.clone().into(), true).unwrap();

        let (mut request, mut respond) = world.calls.recv().await.unwrap();
        assert_eq!(request.uri().path(), "/runtime.v1.RuntimeService/NotYetInvented");
        assert_eq!(
            ["te", "grpc-timeout", "traceparent"].map(|name| &request.headers()[name]),
            ["trailers", "7S", "00-1f"]
        );
        assert!(read_all(request.body_mut()).await == bytes);
        let mut answer =
            respond.send_response(Response::builder().header("own", "1").body(()).unwrap(), false).unwrap();
        let trailers = status("2", &"long".repeat(20_000));
        answer.send_data(bytes.clone().into(), false).unwrap();
        answer.send_trailers(trailers.clone()).unwrap();

        let mut reply = reply.await.unwrap();
        assert_eq!(format!("{:?}", reply.headers()), r#"{"own": "1"}"#);
        assert!(read_all(reply.body_mut()).await == bytes);
        assert!(reply.body_mut().trailers().await.unwrap() == Some(trailers));
    }
}

#[tokio::test]
async fn a_refusal_that_is_one_frame_stays_one_even_before_the_request_has_ended() {
    let mut world = World::new().await;
    let (reply, _question) = world.begin("NotYetInvented").await;
    let mut refusal = Response::new(());
    *refusal.headers_mut() = status("12", "unknown method");
    world.calls.recv().await.unwrap().1.send_response(refusal, true).unwrap();
    let reply = reply.await.unwrap();
    assert_eq!(reply.headers(), &status("12", "unknown method"));
    assert!(reply.body().is_end_stream());
}

#[tokio::test]
async fn hundreds_of_streams_each_deliver_at_once_even_beside_some_that_nobody_reads() {
    let mut world = World::new().await;
    let mut streams = Vec::new();
    for _ in 0..300 {
        streams.push(world.stream().await);
    }
    let (unread, read) = streams.split_at_mut(8);
    unread.iter_mut().for_each(|(_, sending)| sending.send_data(vec![0; 4 << 20].into(), false).unwrap());
    for event in ["first", "second", "third"] {
        for (receiving, sending) in &mut *read {
            sending.send_data(event.into(), false).unwrap();
            assert_eq!(receiving.data().await.unwrap().unwrap(), event);
        }
    }
}

#[tokio::test]
async fn a_cancellation_passes_either_way() {
    let mut world = World::new().await;
    let (_reply, mut question) = world.begin("ExecSync").await;
    question.send_data(Bytes::new(), true).unwrap();
    let (_request, mut respond) = world.calls.recv().await.unwrap();
    question.send_reset(Reason::CANCEL);
    assert_eq!(std::future::poll_fn(|context| respond.poll_reset(context)).await.unwrap(), Reason::CANCEL);

    let (receiving, mut sending) = world.stream().await;
    drop(receiving);
    assert_eq!(reset_of(&mut sending).await, Reason::CANCEL);

    let (reply, _question) = world.begin("ExecSync").await;
    world.calls.recv().await.unwrap().1.send_reset(Reason::CANCEL);
    assert_eq!(reply.await.unwrap_err().reason(), Some(Reason::CANCEL));

    let (mut receiving, mut sending) = world.stream().await;
    sending.send_reset(Reason::CANCEL);
    assert_eq!(receiving.data().await.unwrap().unwrap_err().reason(), Some(Reason::CANCEL));
}

#[tokio::test]
async fn calls_are_unavailable_while_containerd_restarts_and_the_callers_connection_lasts() {
    const UNAVAILABLE: &str = "14";
    let mut world = World::new().await;
    let (mut receiving, _sending) = world.stream().await;
    let (waiting, _question) = world.begin("ExecSync").await;
    let _unanswered = world.calls.recv().await.unwrap();

    world.containerd.abort();
    assert_eq!(receiving.trailers().await.unwrap().unwrap()["grpc-status"], UNAVAILABLE);
    assert_eq!(waiting.await.unwrap().headers()["grpc-status"], UNAVAILABLE);
    assert_eq!(world.begin("Version").await.0.await.unwrap().headers()["grpc-status"], UNAVAILABLE);

    (world.calls, world.containerd) = start_containerd(world.home.path());
    let (mut receiving, mut sending) = world.stream().await;
    sending.send_data("back".into(), true).unwrap();
    assert_eq!(read_all(&mut receiving).await, b"back");
}

#[tokio::test]
async fn a_restore_for_another_runtime_keeps_its_unknown_fields() {
    let mut world = World::new().await;
    // The handler, and a field 15.
    let message = Bytes::from_static(b"\0\0\0\0\x09\x1a\x04runc\x7a\x01\xff");
    let (_reply, mut question) = world.begin("RestorePod").await;
    question.send_data(message.clone(), true).unwrap();
    let (mut request, _respond) = world.calls.recv().await.unwrap();
    assert_eq!(request.headers()["grpc-timeout"], "7S");
    assert_eq!(read_all(request.body_mut()).await, message);
}
