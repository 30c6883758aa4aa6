//! Accepts calls, and decides who answers each.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::UnixListener;
use tokio::runtime::Handle;
use tokio::sync::RwLock;
use tokio::task::{JoinSet, spawn_blocking};
use tonic::Status;

use crate::call::{self, Caller, MAX_MESSAGE, Outcome, SERVICE};
use crate::containerd::Containerd;
use crate::forward::{Reply, Upstream, refusal};
use crate::restore::Turns;
use crate::{checkpoint, restore};

const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(100);

pub struct Proxy {
    upstream: Upstream,
    containerd: Containerd,
    turns: Turns,
    /// Held for reading by each call that is answered here.
    at_work: Arc<RwLock<()>>,
}

impl Proxy {
    pub fn new(containerd: &Path) -> Result<Arc<Self>> {
        let (upstream, containerd) = (Upstream::new(containerd), Containerd::new(containerd)?);
        Ok(Arc::new(Self { upstream, containerd, turns: Turns::default(), at_work: Arc::default() }))
    }

    /// Never ends. Dropping it closes the connections, and so cancels their calls.
    pub async fn serve(self: &Arc<Self>, listener: UnixListener) {
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.auto_date_header(false).max_header_list_size(MAX_MESSAGE as u32);
        // hyper's limits are for strangers. The kubelet has one connection for life, and cancels calls in bursts.
        http.max_concurrent_streams(None).max_local_error_reset_streams(None);
        http.max_pending_accept_reset_streams(usize::MAX);
        let mut connections = JoinSet::new();
        loop {
            match listener.accept().await {
                Ok((socket, _)) => {
                    let proxy = self.clone();
                    let service = service_fn(move |request| proxy.clone().route(request));
                    connections.spawn(http.serve_connection(TokioIo::new(socket), service));
                }
                Err(error) => {
                    eprintln!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_AGAIN_AFTER).await;
                }
            }
            while connections.try_join_next().is_some() {}
        }
    }

    /// Waits until the cancelled calls have removed what they made.
    pub async fn finish(&self) {
        drop(self.at_work.write().await);
    }

    async fn route(self: Arc<Self>, request: Request<Incoming>) -> hyper::Result<Response<Reply>> {
        // Boxed, since each forwarded call would otherwise carry their large futures.
        match request.uri().path().strip_prefix(SERVICE) {
            Some("CheckpointContainer") => {
                Box::pin(self.answer(request, async |proxy, caller, asked| {
                    checkpoint::container(&proxy.containerd, caller, asked).await
                }))
                .await
            }
            Some("CheckpointPod") => {
                Box::pin(self.answer(request, async |proxy, caller, asked| {
                    checkpoint::pod(&proxy.containerd, caller, asked).await
                }))
                .await
            }
            Some("RestorePod") => {
                Box::pin(self.answer(request, async |proxy, caller, asked| {
                    restore::pod(&proxy.containerd, &proxy.turns, caller, asked).await
                }))
                .await
            }
            _ => self.upstream.forward(request.map(Either::Left)).await,
        }
    }

    /// `work` gets a thread of its own, where it can wait for a disk, and can clean up after its caller has gone.
    async fn answer<Asked: Message + Default + 'static, Answer: Message + 'static>(
        self: Arc<Self>,
        request: Request<Incoming>,
        work: impl AsyncFnOnce(&Self, Caller, Asked) -> Outcome<Answer> + Send + 'static,
    ) -> hyper::Result<Response<Reply>> {
        let (head, body) = request.into_parts();
        let outcome = async {
            let (caller, _presence) = Caller::new(&head.headers)?;
            let (bytes, asked) = call::read(body).await?;
            let (proxy, at_work) = (self.clone(), self.at_work.clone().read_owned().await);
            let thread = spawn_blocking(move || {
                let _at_work = at_work;
                Handle::current().block_on(work(&proxy, caller, asked))
            });
            Ok::<_, Status>((thread.await.map_err(|error| Status::internal(error.to_string()))??, bytes))
        };
        match outcome.await {
            Ok((Some(answer), _)) => Ok(call::reply(answer).map(Either::Right)),
            Ok((None, bytes)) => {
                self.upstream.forward(Request::from_parts(head, Either::Right(Full::new(bytes)))).await
            }
            Err(status) => Ok(refusal(status)),
        }
    }
}

#[cfg(test)]
mod tests;
