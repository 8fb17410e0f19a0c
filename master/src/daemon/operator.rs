//! Operators' requests, from the Unix socket. The peer's credentials say who is acting.

use std::sync::Arc;

use anyhow::{Result, ensure};
use nix::unistd::{Uid, User};
use saltern_common::{NodeId, frame};
use serde::Serialize;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::Master;
use crate::control::{Event, KeyList, Request, Response, Stage};

/// Past this, progress is dropped while the command line is slow to read. The answer has it all.
const EVENT_QUEUE: usize = 8192;

/// Who asked, and the way back to them.
#[derive(Clone)]
pub struct Caller {
    pub name: String,
    events: Option<mpsc::Sender<Event>>,
}

impl Caller {
    /// For what the master does unasked.
    pub fn master() -> Self {
        Self { name: "saltern".to_owned(), events: None }
    }

    /// The same caller, told nothing.
    pub fn muted(&self) -> Self {
        Self { name: self.name.clone(), events: None }
    }

    pub fn tell(&self, event: Event) {
        if let Some(events) = &self.events {
            events.try_send(event).ok();
        }
    }

    pub fn stage(&self, node: &NodeId, stage: Stage, detail: impl Into<Option<String>>) {
        self.tell(Event::Stage { node: node.clone(), stage, detail: detail.into() });
    }
}

pub async fn attend(master: Arc<Master>, mut stream: UnixStream) {
    if let Err(error) = converse(&master, &mut stream).await {
        frame::send(&mut stream, &Response::<()>::Failed(error.into())).await.ok();
    }
}

async fn converse(master: &Arc<Master>, stream: &mut UnixStream) -> Result<()> {
    let uid = Uid::from_raw(stream.peer_cred()?.uid());
    ensure!(
        uid.is_root() || uid == Uid::effective(),
        "this master takes orders only from its own user"
    );
    let (events, queue) = mpsc::channel(EVENT_QUEUE);
    let caller = Caller {
        name: User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name),
        events: Some(events),
    };
    let request = frame::receive(stream, frame::LIMIT).await?;
    let reply = Reply { stream, queue };
    match request {
        Request::Info => reply.with(async { Ok(master.info()) }).await,
        Request::Stop => {
            let said = reply.with(async { Ok(master.info()) }).await;
            master.stop.notify_one();
            said
        }
        Request::Upload(revision) => {
            let hash = master.upload(revision, reply.stream).await;
            reply.with(async { hash }).await
        }
        Request::CheckIdentity { revision } => {
            reply
                .with(async { master.check_identity(&master.revision(revision)?.project, None) })
                .await
        }
        Request::Plan { revision } => reply.with(master.plan(revision, &caller)).await,
        Request::Up { revision, approved } => {
            reply.with(master.up(revision, &approved, &caller)).await
        }
        Request::PlanDown { revision } => reply.with(master.plan_down(revision)).await,
        Request::Down { revision, approved } => {
            reply.with(master.down(revision, &approved, &caller)).await
        }
        Request::Status { refresh } => reply.with(master.status(refresh)).await,
        Request::Outputs => reply.with(async { master.outputs() }).await,
        Request::Ping { target, timeout } => reply.with(master.ping(&target, timeout)).await,
        Request::Run { target, run } => reply.with(master.run(&target, run, &caller)).await,
        Request::Facts { target } => reply.with(master.facts(&target)).await,
        Request::Apply { revision, target, state, dry_run } => {
            reply.with(master.apply(revision, &target, state, dry_run, &caller)).await
        }
        Request::Variables { revision, node } => {
            reply.with(master.variables(revision, &node)).await
        }
        Request::Render { revision, node } => reply.with(master.render(revision, &node)).await,
        Request::Keys => {
            reply.with(async { master.store.keys().map(|keys| KeyList { keys }) }).await
        }
        Request::ChangeKeys { change, keys } => {
            reply.with(master.change_keys(change, &keys, &caller.name)).await
        }
    }
}

struct Reply<'a> {
    stream: &'a mut UnixStream,
    queue: mpsc::Receiver<Event>,
}

impl Reply<'_> {
    /// The work goes on whether or not anyone reads.
    async fn with<T: Serialize>(mut self, work: impl Future<Output = Result<T>>) -> Result<()> {
        let (finished, mut until_finished) = tokio::sync::oneshot::channel();
        let work = async {
            let answer = Box::pin(work).await;
            finished.send(()).ok();
            answer
        };
        let relay = async {
            loop {
                let event = tokio::select! {
                    biased;
                    Some(event) = self.queue.recv() => event,
                    _ = &mut until_finished => break,
                };
                if frame::send(self.stream, &Response::<()>::Event(event)).await.is_err() {
                    break;
                }
            }
        };
        let (answer, ()) = tokio::join!(work, relay);
        Ok(frame::send(self.stream, &Response::Done(answer?)).await?)
    }
}
