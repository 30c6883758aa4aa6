//! Answers the upstream SDK's protocol for commands and files, in place of a server in the image.
//!
//! It runs outside the guest, so no process of the pod can end it, and no snapshot holds it. Each request becomes one
//! process in the container. Anyone who reaches the port can use it, as with upstream's own servers.

mod commands;
mod files;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Error;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tiffin_proto::guest::{Command, Errand};
use tiffin_vm::agent::Process;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use crate::deadline::in_time;
use crate::pod::Pod;

pub const PORT: u16 = 8888;
/// Each can hold a command's standard error. Further ones wait for their turn.
const MAX_CONNECTIONS: usize = 64;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(100);
/// A claim is ready, and its client here, a moment before the pod shows the claim's annotations.
const CLAIM_LAG: Duration = Duration::from_secs(5);

type Request = hyper::Request<Incoming>;
type Response = hyper::Response<UnsyncBoxBody<Bytes, Error>>;
type Result<T> = std::result::Result<T, Refusal>;

/// The SDK repeats a download for many seconds after a 5xx, so those are only for what may pass.
struct Refusal(StatusCode, String);

/// A client's way into the pod. Its turn lasts for as long as any of its work does.
#[derive(Clone)]
struct Visitor {
    pod: Arc<Pod>,
    _turn: Arc<Option<OwnedSemaphorePermit>>,
}

pub async fn accept(pod: &Arc<Pod>, listener: &TcpListener) -> Infallible {
    let turns = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let turn = turns.clone().acquire_owned().await.ok();
        match listener.accept().await {
            Ok((client, _)) => serve(pod, client, turn),
            Err(_) => sleep(ACCEPT_AGAIN_AFTER).await,
        }
    }
}

pub fn serve(pod: &Arc<Pod>, client: TcpStream, turn: Option<OwnedSemaphorePermit>) {
    let visitor = Visitor { pod: pod.clone(), _turn: turn.into() };
    let service = service_fn(move |request| {
        let visitor = visitor.clone();
        async move { Ok::<_, Infallible>(route(visitor, request).await.unwrap_or_else(Refusal::into_response)) }
    });
    let (_, mut http) = (client.set_nodelay(true), http1::Builder::new());
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    tokio::spawn(http.serve_connection(TokioIo::new(client), service));
}

/// Has a pool's member take the page faults of a first request while it waits for its claim.
pub fn warm_up(pod: &Pod, container: &str) {
    if *pod.is_pooled.borrow() && pod.settings().sdk_container.as_deref() == Some(container) {
        let (agent, container) = (pod.vm().agent().clone(), container.to_owned());
        tokio::spawn(
            async move { in_time(agent.exec(&container, Command::Errand(Errand::Find, ".".into()), false)).await },
        );
    }
}

async fn route(visitor: Visitor, request: Request) -> Result<Response> {
    let (method, path) = (request.method().clone(), request.uri().path().trim_start_matches('/').to_owned());
    match (method, path.split_once('/').unwrap_or((&path, ""))) {
        (Method::GET, ("", _)) => Ok(answer(json!({"status": "ok"}))),
        (Method::POST, ("execute", "")) => commands::execute(visitor, request).await,
        (Method::POST, ("upload", "")) => files::upload(visitor, request).await,
        (Method::GET, ("download", path)) => files::fetch(visitor, Errand::Read, path).await,
        (Method::GET, ("list", path)) => files::fetch(visitor, Errand::List, path).await,
        (Method::GET, ("exists", path)) => files::exists(visitor, path).await,
        _ => Err(Refusal(StatusCode::NOT_FOUND, "tiffin serves execute, upload, download, list and exists".into())),
    }
}

impl Visitor {
    /// The inner error is the guest's reason for not starting it.
    async fn exec(&self, command: Command, stdin: bool) -> Result<anyhow::Result<Process>> {
        let (pod, mut is_pooled) = (&self.pod, self.pod.is_pooled.subscribe());
        if timeout(CLAIM_LAG, is_pooled.wait_for(|is_pooled| !is_pooled)).await.is_err() {
            // A claim may have come, and its snapshot be on the way.
            drop(pod.reset_turn.lock().await);
        }
        drop(pod.handover.read().await);
        let container = pod.settings().sdk_container.clone();
        let container =
            container.ok_or_else(|| Refusal(StatusCode::FORBIDDEN, "the pod no longer serves the SDK".into()))?;
        if pod.is_stopping() || !pod.roster().is_running(&container) {
            return Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, format!("container {container:?} is not running")));
        }
        Ok(in_time(pod.vm().agent().exec(&container, command, stdin)).await)
    }
}

impl Refusal {
    fn bad(cause: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, cause.to_string())
    }

    fn into_response(self) -> Response {
        let mut response = answer(json!({"message": self.1}));
        *response.status_mut() = self.0;
        response
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
    }
}

fn answer(value: Value) -> Response {
    respond("application/json", Full::from(value.to_string()).map_err(Error::from).boxed_unsync())
}

fn respond(kind: &'static str, body: UnsyncBoxBody<Bytes, Error>) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}
