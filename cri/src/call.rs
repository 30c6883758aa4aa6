//! A call that the proxy may answer itself: its message, its reply, and how long its caller waits.

use std::future::pending;
use std::time::Duration;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Response};
use prost::Message;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tonic::body::Body;
use tonic::codec::{BufferSettings, EncodeBody, Streaming};
use tonic::{Result, Status};
use tonic_prost::{ProstDecoder, ProstEncoder};

/// A method's path is this and its name.
pub const SERVICE: &str = "/runtime.v1.RuntimeService/";
/// As in the kubelet and containerd.
pub const MAX_MESSAGE: usize = 16 << 20;

/// `None` is for a pod of another runtime, and leaves the call to containerd.
pub type Outcome<Answer> = Result<Option<Answer>>;

/// Gives the body as it came, and its message.
pub async fn read<Asked: Message + Default + 'static>(body: Incoming) -> Result<(Bytes, Asked)> {
    let unread = |error| Status::invalid_argument(format!("cannot read the request: {error}"));
    let bytes = Limited::new(body, MAX_MESSAGE).collect().await.map_err(unread)?.to_bytes();
    let decoder = ProstDecoder::new(BufferSettings::default());
    let asked = Streaming::new_request(decoder, Full::new(bytes.clone()), None, Some(MAX_MESSAGE)).message().await?;
    Ok((bytes, asked.ok_or_else(|| Status::invalid_argument("the request has no message"))?))
}

pub fn reply(answer: impl Message + 'static) -> Response<Body> {
    let (encoder, answers) = (ProstEncoder::new(BufferSettings::default()), futures::stream::iter([Ok(answer)]));
    let mut response =
        Response::new(Body::new(EncodeBody::new_server(encoder, answers, None, Default::default(), None)));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

pub struct Caller {
    deadline: Option<Instant>,
    presence: watch::Sender<()>,
}

impl Caller {
    /// The caller counts as gone once the second value is dropped.
    pub fn new(headers: &HeaderMap) -> Result<(Self, watch::Receiver<()>)> {
        let (presence, present) = watch::channel(());
        let mut caller = Self { deadline: None, presence };
        if let Some(text) = headers.get("grpc-timeout") {
            let timeout = text.to_str().ok().and_then(parse_timeout);
            caller.limit(timeout.ok_or_else(|| Status::invalid_argument(format!("bad grpc-timeout {text:?}")))?);
        }
        Ok((caller, present))
    }

    /// Brings the deadline forward.
    pub fn limit(&mut self, timeout: Duration) {
        self.deadline = self.deadline.into_iter().chain(Instant::now().checked_add(timeout)).min();
    }

    pub fn require_deadline(&self) -> Result<()> {
        self.deadline.map(drop).ok_or_else(|| Status::invalid_argument("the call has no deadline, and must have one"))
    }

    /// Fails if the caller waits no longer.
    pub fn check(&self) -> Result<()> {
        if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            Err(Status::deadline_exceeded("the call's time is up"))
        } else if self.presence.is_closed() {
            Err(Status::cancelled("the caller has gone"))
        } else {
            Ok(())
        }
    }

    /// Drops `work` as soon as the caller waits no longer.
    pub async fn awaits<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        let deadline = async || match self.deadline {
            Some(deadline) => sleep_until(deadline).await,
            None => pending().await,
        };
        loop {
            self.check()?;
            tokio::select! {
                done = &mut work => return done,
                () = deadline() => {}
                () = self.presence.closed() => {}
            }
        }
    }
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * count.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    #[test]
    fn a_timeout_is_read_as_a_client_writes_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let timeout = Duration::from_nanos(rng.u64(..) >> rng.u32(..64));
            let mut request = tonic::Request::new(());
            request.set_timeout(timeout);
            let read = parse_timeout(request.metadata().get("grpc-timeout").unwrap().to_str().unwrap()).unwrap();
            assert!(read <= timeout && timeout - read <= timeout / 10_000, "{timeout:?} became {read:?}");
        }
        assert_eq!(["", "S", "5", "5s", "-5S", "5é", "99999999999H"].map(parse_timeout), [None; 7]);
    }

    #[tokio::test]
    async fn work_ends_at_the_nearest_deadline_or_when_its_caller_goes() {
        let (mut caller, _present) = Caller::new(&HeaderMap::new()).unwrap();
        assert!(caller.require_deadline().is_err());
        [Duration::MAX, Duration::from_millis(10), Duration::from_hours(1)].into_iter().for_each(|it| caller.limit(it));
        assert_eq!(caller.awaits(pending::<Result<()>>()).await.unwrap_err().code(), Code::DeadlineExceeded);

        let (caller, present) = Caller::new(&HeaderMap::new()).unwrap();
        let leave = async {
            drop(present);
            pending::<Result<()>>().await
        };
        assert_eq!(caller.awaits(leave).await.unwrap_err().code(), Code::Cancelled);
    }
}
