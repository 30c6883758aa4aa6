//! One process as containerd sees it: a task's first, or an exec.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use containerd_shim::asynchronous::io::Stdio;
use containerd_shim::protos::events::task::{TaskExecStarted, TaskExit, TaskStart};
use nix::sys::signal::Signal;
use tiffin_proto::guest;
use tiffin_vm::agent::{self, Handle};
use tokio::sync::{OwnedMutexGuard, watch};
use tokio::time::timeout;

use crate::error::Error;
use crate::events::Events;
use crate::stdio::{Fifos, StdinHold};

pub const SIGKILL: u32 = Signal::SIGKILL as u32;
pub const START_FAILED: u32 = 128;
pub const KILLED: u32 = 128 + SIGKILL;
/// The VM or the shim died under the process.
pub const LOST: u32 = 255;

/// A guest that takes longer to carry out a SIGKILL counts as hung.
const KILL_DEADLINE: Duration = Duration::from_secs(20);

/// A guest's pids mean nothing on the host. These lie above the kernel's limit, so none names a process of the node.
pub fn next_pid() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1 << 22);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Moves only forward, and can exit from any state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Created,
    Starting,
    Running,
    Exited(Exited),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exited {
    pub code: u32,
    pub at: SystemTime,
}

impl State {
    fn leads_to(self, next: Self) -> bool {
        use State::*;
        matches!((self, next), (Created, Starting) | (Starting, Running) | (Created | Starting | Running, Exited(_)))
    }

    pub fn exited(self) -> Option<Exited> {
        if let Self::Exited(exited) = self { Some(exited) } else { None }
    }
}

pub struct Process {
    task_id: String,
    exec_id: Option<String>,
    pub pid: u32,
    pub stdio: Stdio,
    state: watch::Sender<State>,
    killed: watch::Sender<bool>,
    /// A signal that came while no process of the guest stood for this one.
    undelivered: watch::Sender<Option<u32>>,
    io: Mutex<Io>,
    events: Events,
}

#[derive(Default)]
struct Io {
    /// One process of the guest has them at a time.
    fifos: Option<Arc<tokio::sync::Mutex<Fifos>>>,
    stdin_hold: Option<StdinHold>,
    /// From the start.
    handle: Option<Handle>,
    /// Rows and columns, which may arrive before the start.
    size: Option<(u16, u16)>,
}

impl Process {
    pub fn new(task_id: &str, exec_id: Option<&str>, pid: u32, stdio: Stdio, events: Events) -> Result<Self> {
        let (fifos, stdin_hold) = Fifos::open(&stdio)?;
        Ok(Self {
            task_id: task_id.into(),
            exec_id: exec_id.map(String::from),
            pid,
            stdio,
            state: watch::Sender::new(State::Created),
            killed: watch::Sender::new(false),
            undelivered: watch::Sender::new(None),
            io: Mutex::new(Io { fifos: Some(Arc::new(fifos.into())), stdin_hold, ..Io::default() }),
            events,
        })
    }

    pub fn state(&self) -> State {
        *self.state.borrow()
    }

    pub fn has_stdin(&self) -> bool {
        !self.stdio.stdin.is_empty()
    }

    /// Runs `launch` as the start. If that fails, the process has exited.
    pub async fn start<T>(&self, launch: impl Future<Output = Result<T>>) -> Result<T> {
        if !self.advance(State::Starting) {
            bail!(Error::WrongState(format!("process {} has been started before", self.id())));
        }
        let launched = launch.await.inspect_err(|_| self.exit(START_FAILED))?;
        if self.advance(State::Running) {
            let (container_id, pid) = (self.task_id.clone(), self.pid);
            match self.exec_id.clone() {
                None => self.events.publish(TaskStart { container_id, pid, ..Default::default() }),
                Some(exec_id) => {
                    self.events.publish(TaskExecStarted { container_id, exec_id, pid, ..Default::default() })
                }
            }
        }
        Ok(launched)
    }

    /// Takes over a process of the guest. The future copies its stdio, and fails if the guest is gone.
    pub fn attach(&self, guest: agent::Process) -> impl Future<Output = Result<guest::Exit>> + use<> {
        let (handle, fifos, killed) = (guest.handle(), self.fifos(), self.killed.subscribe());
        let mut io = self.io();
        // If the guest is gone, the copy says so.
        let _ = io.size.map(|(rows, columns)| handle.resize(rows, columns));
        let _ = self.undelivered.send_replace(None).map(|signal| handle.signal(signal as i32));
        io.handle = Some(handle);
        async move { fifos.await?.copy(guest, killed).await }
    }

    /// Keeps signals for the next process of the guest that it is attached to.
    pub fn detach(&self) {
        self.io().handle = None;
    }

    pub fn fifos(&self) -> impl Future<Output = Result<OwnedMutexGuard<Fifos>>> + use<> {
        let fifos = self.io().fifos.clone();
        async move { Ok(fifos.context("the process has exited")?.lock_owned().await) }
    }

    /// For a process that is not in the guest: runs `work` until a signal ends it, and exits with its code.
    pub async fn stand_for(&self, work: impl Future<Output = u32>) {
        let mut signals = self.undelivered.subscribe();
        let signalled =
            async { signals.wait_for(Option::is_some).await.map_or(KILLED, |it| 128 + it.unwrap_or(SIGKILL)) };
        let code = tokio::select! {
            code = work => code,
            code = signalled => code,
        };
        self.exit(code);
    }

    /// Only the first exit counts.
    pub fn exit(&self, code: u32) {
        let at = SystemTime::now();
        if self.advance(State::Exited(Exited { code, at })) {
            *self.io() = Io::default();
            self.events.publish(TaskExit {
                container_id: self.task_id.clone(),
                id: self.id().into(),
                pid: self.pid,
                exit_status: code,
                exited_at: Some(at.into()).into(),
                ..Default::default()
            });
        }
    }

    pub async fn wait(&self) -> Exited {
        self.wait_for(State::exited).await
    }

    /// Ends once the process runs, or has exited.
    pub async fn launched(&self) {
        self.wait_for(|state| matches!(state, State::Running | State::Exited(_)).then_some(())).await
    }

    /// Says whether the process was running, once a start that is under way has ended. Before that, it exits at once.
    pub async fn signal(&self, signal: u32) -> Result<bool> {
        match self.wait_for(|state| Some(state).filter(|&state| state != State::Starting)).await {
            State::Exited(_) => {
                bail!(Error::NotFound(format!("process {} has already finished", self.id())))
            }
            State::Running => {
                if signal == SIGKILL {
                    self.stop_waiting_for_reader();
                }
                match &self.io().handle {
                    // If the guest is gone, the exit follows anyway.
                    Some(handle) => drop(handle.signal(signal as i32)),
                    None => {
                        self.undelivered.send_modify(|kept| *kept = kept.filter(|&it| it == SIGKILL).or(Some(signal)))
                    }
                }
                Ok(true)
            }
            State::Created | State::Starting => {
                self.exit(128 + signal);
                Ok(false)
            }
        }
    }

    pub fn stop_waiting_for_reader(&self) {
        self.killed.send_replace(true);
    }

    /// Ends once no output is being copied.
    pub async fn detached(&self) {
        self.killed.closed().await;
    }

    /// Ends if the process outlives a SIGKILL for too long.
    pub async fn hung(&self) {
        drop(self.killed.subscribe().wait_for(|&killed| killed).await);
        if timeout(KILL_DEADLINE, self.wait()).await.is_ok() {
            std::future::pending().await
        }
    }

    /// For a delete: a process that never ran exits, and one that runs is refused.
    pub fn retire(&self) -> Result<Exited> {
        if self.state() == State::Created {
            self.exit(KILLED);
        }
        Ok(self.state().exited().ok_or_else(|| Error::WrongState(format!("process {} is still running", self.id())))?)
    }

    pub fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        let mut io = self.io();
        io.size = Some((rows, columns));
        io.handle.as_ref().map_or(Ok(()), |handle| handle.resize(rows, columns))
    }

    pub fn close_stdin(&self) {
        self.io().stdin_hold = None;
    }

    fn id(&self) -> &str {
        self.exec_id.as_ref().unwrap_or(&self.task_id)
    }

    fn advance(&self, next: State) -> bool {
        self.state.send_if_modified(|state| state.leads_to(next).then(|| *state = next).is_some())
    }

    async fn wait_for<T>(&self, found: impl Fn(State) -> Option<T>) -> T {
        let mut changes = self.state.subscribe();
        loop {
            if let Some(found) = found(self.state()) {
                return found;
            }
            // The sender is in `self`, so this cannot fail.
            let _ = changes.changed().await;
        }
    }

    fn io(&self) -> MutexGuard<'_, Io> {
        lock(&self.io)
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn process() -> Process {
        Process::new("task", None, next_pid(), Stdio::default(), Events::new("/nonexistent", "test")).unwrap()
    }

    #[tokio::test]
    async fn a_process_starts_once_and_its_first_exit_counts() {
        let process = process();
        process.start(async { Ok(()) }).await.unwrap();
        assert!(process.start(async { Ok(()) }).await.is_err());
        assert!(process.retire().is_err());
        process.exit(7);
        process.exit(0);
        assert_eq!((process.wait().await.code, process.retire().unwrap().code), (7, 7));
        assert!(matches!(process.signal(15).await.unwrap_err().downcast(), Ok(Error::NotFound(_))));
    }

    #[tokio::test]
    async fn p3_a_process_that_never_ran_exits_nonzero() {
        let (signalled, failed) = (process(), process());
        assert!(!signalled.signal(15).await.unwrap());
        assert!(failed.start::<()>(async { bail!("no such file") }).await.is_err());
        assert_eq!((signalled.wait().await.code, failed.wait().await.code), (143, START_FAILED));
    }
}
