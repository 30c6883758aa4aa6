//! Task events, sent to containerd in order, also across its restarts.
//!
//! The library's publisher puts a failed event behind later ones, and names types by reflection, which costs memory.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use containerd_shim::event::Event;
use containerd_shim::protos::protobuf::Message;
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use containerd_shim::protos::shim::event::Envelope;
use containerd_shim::protos::shim::events::ForwardRequest;
use containerd_shim::protos::shim_async::{Client, EventsClient};
use containerd_shim::protos::ttrpc::context;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

const QUEUE: usize = 256;
const ATTEMPTS: u32 = 30;
const RETRY_AFTER: Duration = Duration::from_secs(1);
const SEND_DEADLINE: Duration = Duration::from_secs(5);
const FLUSH_DEADLINE: Duration = Duration::from_secs(2);

enum Item {
    Event(Box<ForwardRequest>),
    Flush(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Events {
    namespace: String,
    queue: mpsc::Sender<Item>,
}

impl Events {
    pub fn new(address: &str, namespace: &str) -> Self {
        let (queue, items) = mpsc::channel(QUEUE);
        tokio::spawn(forward(format!("unix://{}", address.trim_start_matches("unix://")), items));
        Self { namespace: namespace.into(), queue }
    }

    pub fn publish<E: Event + Message>(&self, event: E) {
        let topic = event.topic();
        let queued = to_any("containerd.events", &event).and_then(|event| {
            let envelope = Envelope {
                timestamp: Some(SystemTime::now().into()).into(),
                namespace: self.namespace.clone(),
                topic: topic.clone(),
                event: Some(event).into(),
                ..Default::default()
            };
            let request = ForwardRequest { envelope: Some(envelope).into(), ..Default::default() };
            Ok(self.queue.try_send(Item::Event(request.into()))?)
        });
        if let Err(error) = queued {
            log::warn!("dropped the event {topic}: {error}");
        }
    }

    /// Waits a short while for containerd to take what has been published.
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        let _ = self.queue.try_send(Item::Flush(done));
        let _ = timeout(FLUSH_DEADLINE, flushed).await;
    }
}

pub fn to_any<M: Message>(package: &str, message: &M) -> Result<Any> {
    Ok(Any { type_url: format!("{package}.{}", M::NAME), value: message.write_to_bytes()?, ..Default::default() })
}

async fn forward(address: String, mut items: mpsc::Receiver<Item>) {
    let mut client = None;
    while let Some(item) = items.recv().await {
        match item {
            Item::Flush(done) => drop(done.send(())),
            Item::Event(request) => {
                for attempt in 0..ATTEMPTS {
                    let Err(error) = send(&mut client, &address, &request).await else { break };
                    log::warn!("cannot send the event {}: {error}", request.envelope.topic);
                    // The first failure is usually a connection to a containerd that has since restarted.
                    sleep(RETRY_AFTER * attempt.min(1)).await;
                }
            }
        }
    }
}

/// Keeps the connection only if it worked.
async fn send(connection: &mut Option<EventsClient>, address: &str, request: &ForwardRequest) -> Result<()> {
    let client = match connection.take() {
        Some(client) => client,
        None => EventsClient::new(Client::connect(address).await?),
    };
    client.forward(context::with_duration(SEND_DEADLINE), request).await?;
    *connection = Some(client);
    Ok(())
}
