//! Feeds a rollout its events, and carries out its actions.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use saltern_common::NodeId;
use saltern_common::wire::Phase;
use tokio::task::JoinSet;

use super::{Configuration, Results};
use crate::control::{Applied, NodeResult, Stage, Status};
use crate::daemon::links::NoAnswer;
use crate::daemon::machines::Machines;
use crate::daemon::rollout::{Action, Event, Participant, Rollout};

const TICK: Duration = Duration::from_millis(250);
/// How often the provider is asked about machines that have yet to connect.
const POLL: Duration = Duration::from_secs(5);

impl Configuration {
    /// Each node comes with the time until which it may take to connect. `boots` is the provider
    /// of those that are booting.
    pub async fn roll_out(
        self: &Arc<Self>,
        nodes: Vec<(NodeId, Instant)>,
        boots: Option<&Machines>,
    ) -> Result<Results> {
        let mut rollout = self.rollout(nodes);
        let mut joins = self.master.links.joins();
        let mut ticks = tokio::time::interval(TICK);
        let mut next_poll = Instant::now() + POLL;
        let (mut tasks, mut events, mut results) =
            (JoinSet::new(), VecDeque::new(), Results::new());
        let job = self.job.as_ref().context("a rollout is a job")?;
        let unrecorded = parking_lot::Mutex::new(Vec::new());
        let mut finish = |node: NodeId, result: NodeResult<Applied>| {
            self.announce(&node, &result);
            unrecorded.lock().push((node.clone(), result.eventful().to_record()));
            let ok = results.entry(node.clone()).or_insert(result).status == Status::Ok;
            Event::Finished { node, ok }
        };
        while !rollout.is_done() {
            tokio::select! {
                Ok(node) = joins.recv() => events.push_back(Event::Connected(node)),
                () = job.live.cancel.cancelled(), if !rollout.is_cancelled() => events.push_back(Event::Cancelled),
                Some(first) = tasks.join_next() => {
                    for done in [first].into_iter().chain(std::iter::from_fn(|| tasks.try_join_next())) {
                        events.push_back(match done? {
                            (node, Phase::Stage, NodeResult { status: Status::Ok, .. }) => {
                                self.caller.stage(&node, Stage::Enrolled, "waiting for the pools before it".to_owned());
                                Event::Staged(node)
                            }
                            (node, _, result) => finish(node, result),
                        });
                    }
                }
                _ = ticks.tick() => {
                    let (here, away): (Vec<_>, Vec<_>) = rollout.awaited().into_iter().partition(|node| self.master.links.get(node).is_some());
                    events.extend(here.into_iter().map(Event::Connected));
                    if let Some(machines) = boots.filter(|_| !away.is_empty() && Instant::now() >= next_poll) {
                        let lost = machines.look_after_boots(&away, &self.caller).await;
                        events.extend(lost.into_iter().map(|(node, why)| finish(node, NodeResult::bare(Status::Failed, why))));
                        next_poll = Instant::now() + POLL;
                    }
                    events.push_back(Event::Tick);
                }
            }
            while let Some(event) = events.pop_front() {
                if let (Event::Connected(node), Some(_)) = (&event, boots)
                    && rollout.awaits(node)
                {
                    self.caller.stage(node, Stage::Enrolled, None);
                }
                for action in rollout.handle(event, Instant::now()) {
                    let (node, phase) = match action {
                        Action::Stage(node) => (node, Phase::Stage),
                        Action::Commit(node) => {
                            self.caller.stage(&node, Stage::Configuring, None);
                            (node, Phase::Commit)
                        }
                        Action::Skip { node, because_of } => {
                            let why = format!("it comes after {because_of}, which did not succeed");
                            events.push_back(finish(node, NodeResult::bare(Status::Skipped, why)));
                            continue;
                        }
                        Action::Abandon(node) => {
                            events.push_back(finish(
                                node,
                                NodeResult::bare(Status::Cancelled, "it was not started"),
                            ));
                            continue;
                        }
                        Action::GiveUp(node) => {
                            let NoAnswer(status, why) = match boots {
                                Some(machines) => machines.why_absent(&node).await,
                                None => self.master.why_unreachable(&node),
                            };
                            events.push_back(finish(node, NodeResult::bare(status, why)));
                            continue;
                        }
                    };
                    let this = self.clone();
                    tasks
                        .spawn(async move { (node.clone(), phase, this.visit(node, phase).await) });
                }
            }
            let fresh = std::mem::take(&mut *unrecorded.lock());
            job.record(&fresh, &[], &self.caller).await;
        }
        Ok(results)
    }

    fn rollout(&self, nodes: Vec<(NodeId, Instant)>) -> Rollout {
        let cluster = self.revision.project.cluster();
        let before = cluster.pool.keys().map(|pool| {
            (pool.to_string(), cluster.pools_before(pool).iter().map(ToString::to_string).collect())
        });
        let participant = |(node, deadline): (NodeId, _)| Participant {
            pool: self.fleet.member(&node).and_then(|it| it.pool.clone()),
            node,
            deadline,
        };
        Rollout::new(nodes.into_iter().map(participant).collect(), before.collect())
    }

    fn announce(&self, node: &NodeId, result: &NodeResult<Applied>) {
        let Applied { changed, failed, .. } = result.details;
        let (stage, detail) = match result.status {
            Status::Ok => (Stage::Healthy, Some(format!("{changed} changed"))),
            Status::Offline => (Stage::Offline, None),
            Status::Skipped | Status::Cancelled => (Stage::Skipped, result.message.clone()),
            _ => {
                (Stage::Failed, (failed > 0).then(|| format!("{failed} failed, {changed} changed")))
            }
        };
        self.caller.stage(node, stage, detail);
    }
}
