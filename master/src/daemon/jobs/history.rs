//! `job show`, `attach` and `cancel`. A follower reads results from the store, at its own pace.

use anyhow::{Result, ensure};
use saltern_common::JobId;
use tokio::sync::{broadcast, watch};

use super::Live;
use crate::control::{Event, JobSummary};
use crate::daemon::Master;
use crate::daemon::operator::Caller;

pub(super) struct Following {
    events: broadcast::Receiver<Event>,
    over: watch::Receiver<bool>,
}

impl Live {
    pub(super) fn follow(&self) -> Following {
        Following { events: self.events.subscribe(), over: self.over.subscribe() }
    }
}

impl Master {
    /// Sends the results so far and, with `wait`, the rest as they come.
    pub(in crate::daemon) async fn attach(
        &self,
        prefix: &str,
        wait: bool,
        caller: &Caller,
    ) -> Result<JobSummary> {
        let id = self.store.find_job(prefix)?;
        let following = self.jobs.0.lock().get(&id).filter(|_| wait).map(|live| live.follow());
        caller.send(Event::Began { job: id.clone(), nodes: self.store.targets(&id)? }).await?;
        self.relay(&id, following, caller).await
    }

    pub(super) async fn relay(
        &self,
        id: &JobId,
        mut following: Option<Following>,
        caller: &Caller,
    ) -> Result<JobSummary> {
        let mut cursor = 0;
        loop {
            let is_over = following.as_mut().is_none_or(|it| *it.over.borrow_and_update());
            loop {
                let page = self.store.results_after(id, cursor)?;
                // A node's output was sent before its result was stored, so it goes out first.
                while let Some(event) =
                    following.as_mut().and_then(|it| next_at_hand(&mut it.events))
                {
                    caller.send(event).await?;
                }
                let Some((last, ..)) = page.last() else { break };
                cursor = *last;
                for (_, node, result) in page {
                    caller.send(Event::Result { node, result }).await?;
                }
            }
            let Some(Following { events, over }) = following.as_mut().filter(|_| !is_over) else {
                return self.store.job(id);
            };
            loop {
                tokio::select! {
                    _ = over.changed() => break,
                    event = events.recv() => if let Ok(event) = event { caller.send(event).await? },
                    () = caller.left() => anyhow::bail!("nobody is listening"),
                }
            }
        }
    }

    pub(in crate::daemon) async fn cancel(
        self: &std::sync::Arc<Self>,
        prefix: &str,
        caller: &Caller,
    ) -> Result<JobSummary> {
        let id = self.store.find_job(prefix)?;
        let live = self.jobs.0.lock().get(&id).cloned();
        let unheard = self.store.provisional_nodes(&id)?;
        ensure!(live.is_some() || !unheard.is_empty(), "the job {id} is over already");
        // Even if the disk is full, the nodes that are there are told.
        if let Some(live) = live {
            live.cancel.cancel();
        }
        self.store.cancel_job(&id)?;
        tracing::info!("{} cancelled {id}", caller.name);
        unheard
            .iter()
            .filter_map(|node| self.links.get(node))
            .try_for_each(|link| self.settle_with(&link, &[]))?;
        self.attach(id.as_str(), true, caller).await
    }
}

fn next_at_hand(events: &mut broadcast::Receiver<Event>) -> Option<Event> {
    loop {
        match events.try_recv() {
            Err(broadcast::error::TryRecvError::Lagged(_)) => {}
            other => return other.ok(),
        }
    }
}
