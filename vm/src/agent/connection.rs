//! Many exchanges on one stream. All that the guest says is checked here, at the door.

use std::collections::HashMap;
use std::convert::Infallible;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use tiffin_proto::guest::{
    Answer, Control, Event, Frame, MAX_EVENT, MAX_REQUEST, Output, Request, WINDOW, cost, split_frame,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::task::AbortHandle;

/// How much may wait for an agent that does not read.
const MAX_UNSENT: usize = MAX_REQUEST;
const MAX_ERROR_CHARS: usize = 2000;

pub struct Connection {
    shared: Arc<Shared>,
    task: AbortHandle,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    unsent: Notify,
}

#[derive(Default)]
struct State {
    last_id: u64,
    routes: HashMap<u64, Route>,
    outbox: Vec<u8>,
    /// Frames that wait for the workload to be resumed.
    deferred: Option<Vec<u8>>,
    /// Why the connection ended.
    ended: Option<String>,
}

/// Where the events of one id go. The queue is bounded by one answer, one window and one exit.
struct Route {
    events: mpsc::UnboundedSender<Event>,
    is_process: bool,
    answered: bool,
    output_credit: usize,
    input_credit: Arc<Semaphore>,
}

/// One request, and all that follows from it.
pub struct Exchange {
    pub connection: Arc<Connection>,
    pub id: u64,
    pub input_credit: Arc<Semaphore>,
    events: mpsc::UnboundedReceiver<Event>,
}

impl Connection {
    pub fn new(mut stream: UnixStream) -> Self {
        let shared = Arc::<Shared>::default();
        let served = shared.clone();
        let task = tokio::spawn(async move {
            let (reader, writer) = stream.split();
            let Err(error) = tokio::select! {
                biased;
                ended = served.write(writer) => ended,
                ended = served.read(reader) => ended,
            };
            served.state().end(&error);
        });
        Self { shared, task: task.abort_handle() }
    }

    pub fn open(self: &Arc<Self>, request: Request) -> Result<Exchange> {
        let is_process = matches!(request, Request::Start { .. } | Request::Exec { .. } | Request::Connect { .. });
        let (sender, events) = mpsc::unbounded_channel();
        let input_credit = Arc::new(Semaphore::new(WINDOW));
        let route = Route {
            events: sender,
            is_process,
            answered: false,
            output_credit: WINDOW,
            input_credit: input_credit.clone(),
        };
        let mut state = self.shared.state();
        state.last_id += 1;
        let id = state.last_id;
        state.queue(id, request)?;
        state.routes.insert(id, route);
        self.shared.unsent.notify_one();
        Ok(Exchange { connection: self.clone(), id, input_credit, events })
    }

    /// Does nothing once the process has ended.
    pub fn control(&self, id: u64, control: Control) -> Result<()> {
        let mut state = self.shared.state();
        state.check_open()?;
        let Some(route) = state.routes.get_mut(&id) else { return Ok(()) };
        if let Control::Credit(credit) = control {
            route.output_credit += credit;
        }
        self.shared.unsent.notify_one();
        state.queue(id, Request::Control(control))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn write(&self, mut writer: WriteHalf<'_>) -> Result<Infallible> {
        loop {
            self.unsent.notified().await;
            let frames = mem::take(&mut self.state().outbox);
            writer.write_all(&frames).await?;
        }
    }

    async fn read(&self, mut reader: ReadHalf<'_>) -> Result<Infallible> {
        let mut inbox = Vec::new();
        loop {
            inbox.reserve(4096);
            ensure!(reader.read_buf(&mut inbox).await? > 0, "the VM has closed it");
            let mut rest = &inbox[..];
            while let Some(frame) = split_frame(&mut rest, MAX_EVENT)? {
                self.state().deliver(Frame::decode(frame).context("it sent a malformed message")?)?;
            }
            inbox.drain(..inbox.len() - rest.len());
        }
    }
}

impl State {
    fn check_open(&self) -> Result<()> {
        self.ended.as_ref().map_or(Ok(()), |reason| bail!("the connection to the guest's agent has ended: {reason}"))
    }

    fn queue(&mut self, id: u64, body: Request) -> Result<()> {
        self.check_open()?;
        let steers_workload =
            matches!(body, Request::Ping | Request::StopWorkload | Request::ResumeWorkload | Request::BecomePod { .. });
        let queue = self.deferred.as_mut().filter(|_| !steers_workload).unwrap_or(&mut self.outbox);
        ensure!(queue.len() < MAX_UNSENT, "the guest's agent does not read its requests");
        Frame { id, body: &body }.encode(queue, MAX_REQUEST).context("cannot send to the guest's agent")?;
        match body {
            Request::StopWorkload => _ = self.deferred.get_or_insert_default(),
            Request::ResumeWorkload => self.outbox.extend(self.deferred.take().unwrap_or_default()),
            _ => {}
        }
        Ok(())
    }

    fn deliver(&mut self, Frame { id, body: event }: Frame<Event>) -> Result<()> {
        // The caller may have given up.
        let Some(route) = self.routes.get_mut(&id) else { return Ok(()) };
        let is_last = match (&event, mem::replace(&mut route.answered, true)) {
            (Event::Done(result), false) => result.is_err() || !route.is_process,
            (Event::Output(Output::Exit(_)), true) => true,
            (Event::Output(Output::Stdout(chunk) | Output::Stderr(chunk)), true) => {
                route.output_credit =
                    route.output_credit.checked_sub(cost(chunk)).context("it sent output beyond its credit")?;
                false
            }
            (&Event::Credit(credit), true) => {
                ensure!(credit <= WINDOW - route.input_credit.available_permits(), "it gave credit beyond the window");
                route.input_credit.add_permits(credit);
                return Ok(());
            }
            _ => bail!("it sent an event out of order"),
        };
        // A receiver that is being dropped removes its route next.
        let _ = route.events.send(event);
        if is_last {
            self.routes.remove(&id);
        }
        Ok(())
    }

    fn end(&mut self, error: &Error) {
        *self = Self { ended: Some(shorten(&format!("{error:#}"))), ..Self::default() };
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        self.input_credit.close();
    }
}

impl Exchange {
    pub async fn answer(&mut self) -> Result<Answer> {
        match self.events.recv().await {
            Some(Event::Done(result)) => result.map_err(|sentence| anyhow!(shorten(&sentence))),
            _ => Err(self.ended()),
        }
    }

    pub async fn output(&mut self) -> Result<Output> {
        match self.events.recv().await {
            Some(Event::Output(output)) => Ok(output),
            _ => Err(self.ended()),
        }
    }

    fn ended(&self) -> Error {
        self.connection.shared.state().check_open().err().unwrap_or_else(|| anyhow!("the process has exited"))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let shared = &self.connection.shared;
        let mut state = shared.state();
        if state.routes.remove(&self.id).is_some_and(|route| route.is_process) {
            // This fails only if the agent no longer listens.
            let _ = state.queue(self.id, Request::Control(Control::Detach));
            shared.unsent.notify_one();
        }
    }
}

/// The guest's words end up in logs and events.
fn shorten(text: &str) -> String {
    text.chars().take(MAX_ERROR_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
