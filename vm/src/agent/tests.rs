//! The client against a guest that is slow, gone or breaks the protocol, which the real agent never does on demand.

use tiffin_proto::guest::{Control, Event, Exit, Frame, MAX_CHUNK, MAX_EVENT, Output, WINDOW};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

struct Guest(UnixStream);

impl Guest {
    async fn receive(&mut self) -> Frame<Request> {
        let mut frame = vec![0; self.0.read_u32_le().await.unwrap() as usize];
        self.0.read_exact(&mut frame).await.unwrap();
        Frame::decode(&frame).unwrap()
    }

    async fn send(&mut self, id: u64, body: Event) {
        let mut frame = Vec::new();
        Frame { id, body }.encode(&mut frame, MAX_EVENT).unwrap();
        self.0.write_all(&frame).await.unwrap();
    }

    async fn answer(&mut self, answer: Answer) -> Frame<Request> {
        let request = self.receive().await;
        self.send(request.id, Event::Done(Ok(answer))).await;
        request
    }
}

fn connect() -> (Agent, Guest) {
    let (host, guest) = UnixStream::pair().unwrap();
    (Agent::new(host), Guest(guest))
}

async fn started() -> (Agent, Guest, Process, u64) {
    let (agent, mut guest) = connect();
    let (process, request) = tokio::join!(agent.start("main", true), guest.answer(Answer::Nothing));
    (agent, guest, process.unwrap(), request.id)
}

#[tokio::test]
async fn another_version_is_refused() {
    let (agent, mut guest) = connect();
    let (pinged, _) = tokio::join!(agent.ping(), guest.answer(Answer::Version(VERSION + 1)));
    assert!(pinged.unwrap_err().to_string().contains("version 2"));
}

#[tokio::test]
async fn s3_a_cut_connection_ends_streams_and_calls_with_an_error() {
    let (agent, mut guest, mut process, id) = started().await;
    guest.send(id, Event::Output(Output::Stdout(b"last".to_vec()))).await;
    drop(guest);
    assert_eq!(process.next().await.unwrap(), Output::Stdout(b"last".to_vec()));
    assert!(process.next().await.unwrap_err().to_string().contains("has ended"));
    assert!(process.handle().write_stdin(b"more").await.is_err());
    assert!(agent.ping().await.is_err());
}

#[tokio::test]
async fn output_beyond_the_credit_ends_the_connection() {
    let (agent, mut guest, _unread, id) = started().await;
    for _ in 0..WINDOW / MAX_CHUNK {
        guest.send(id, Event::Output(Output::Stdout(vec![0; MAX_CHUNK]))).await;
    }
    assert!(agent.ping().await.unwrap_err().to_string().contains("beyond its credit"));
}

#[tokio::test]
async fn credit_beyond_the_window_ends_the_connection() {
    let (agent, mut guest, _process, id) = started().await;
    guest.send(id, Event::Credit(usize::MAX)).await;
    assert!(agent.ping().await.unwrap_err().to_string().contains("beyond the window"));
}

#[tokio::test]
async fn an_exit_frees_a_writer_that_waits_for_credit() {
    let (_agent, mut guest, process, id) = started().await;
    let exit = Event::Output(Output::Exit(Exit { code: 0, oom_killed: false }));
    let (handle, input) = (process.handle(), vec![0; 2 * WINDOW]);
    let (written, ()) = tokio::join!(handle.write_stdin(&input), guest.send(id, exit));
    assert!(written.is_err());
}

#[tokio::test]
async fn nothing_is_sent_while_the_workload_is_stopped() {
    let (agent, mut guest, process, id) = started().await;
    tokio::join!(agent.stop_workload(), guest.answer(Answer::Nothing)).0.unwrap();
    drop(process);
    let (resumed, first) = tokio::join!(agent.resume_workload(), guest.answer(Answer::Nothing));
    resumed.unwrap();
    assert!(matches!(first.body, Request::ResumeWorkload));
    let second = guest.receive().await;
    assert!(matches!(second.body, Request::Control(Control::Detach)) && second.id == id);
}
