//! One phase on one node: fresh facts, its catalog, and what came of it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use saltern_common::NodeId;
use saltern_common::facts::Facts;
use saltern_common::report::{Outcome, ResourceReport};
use saltern_common::wire::{Phase, Progress, Reply, Request, Task};
use saltern_compile::Compiled;
use tokio::sync::OwnedMutexGuard;

use super::{Configuration, Purpose};
use crate::control::{Applied, Event, Health, NodeResult, Stage, Status, now};
use crate::daemon::links::{Link, NoAnswer};

/// Each resource has a limit of its own. This one is for a minion that has hung.
const LONGEST_RUN: Duration = Duration::from_secs(6 * 3600);

impl Configuration {
    pub async fn visit(self: Arc<Self>, node: NodeId, phase: Phase) -> NodeResult<Applied> {
        self.try_visit(&node, phase).await.unwrap_or_else(|NoAnswer(status, mut why)| {
            self.revision.scrubber.scrub(&mut why);
            NodeResult::bare(status, why)
        })
    }

    async fn try_visit(
        self: &Arc<Self>,
        node: &NodeId,
        phase: Phase,
    ) -> Result<NodeResult<Applied>, NoAnswer> {
        let (store, hash) = (&self.master.store, self.revision.hash);
        let (link, _turn, facts) = self.take_turn(node, phase).await?;
        if self.purpose == Purpose::Upkeep && store.node(node)?.revision != Some(hash) {
            return Err(NoAnswer(
                Status::Skipped,
                "it has moved on to another revision".to_owned(),
            ));
        }
        let Compiled { catalog, contents } = self.compile(node, facts).await?;
        if phase == Phase::Commit && self.purpose == Purpose::Push {
            store.approve(&[node], hash)?;
        }
        // A tree's files come and go with the tree, and are not worth a remark each.
        let declared: Vec<_> = catalog
            .resources
            .iter()
            .filter(|it| !it.part_of_another)
            .map(|it| it.id.clone())
            .collect();
        let _grant = link.grant(Arc::new(contents));
        let request = Request::Job { id: self.job.clone(), task: Task::Apply { catalog, phase } };
        let Reply::Applied(mut reports) = link
            .request(&request, LONGEST_RUN, |progress| self.relay(node, phase, progress))
            .await?
        else {
            return Err(NoAnswer::unexpected());
        };
        reports.iter_mut().for_each(|report| self.revision.scrubber.scrub_report(report));
        let mut result = NodeResult::from(reports);
        if matches!(self.purpose, Purpose::Trial(_)) || phase == Phase::Stage {
            return Ok(result);
        }
        let present: HashSet<_> =
            result.details.resources.iter().map(|report| &report.id).collect();
        result.details.released =
            store.resources(node)?.into_iter().filter(|id| !present.contains(id)).collect();
        if phase == Phase::Commit || self.purpose == Purpose::Upkeep {
            let declared: Vec<_> = declared.iter().map(String::as_str).collect();
            store.set_health(
                node,
                hash,
                &health(&result.details.resources, phase),
                (phase == Phase::Commit).then_some(&declared),
            )?;
        }
        Ok(result)
    }

    /// Nothing has been started yet, so a minion that has restarted meanwhile is simply asked again.
    async fn take_turn(
        &self,
        node: &NodeId,
        phase: Phase,
    ) -> Result<(Arc<Link>, Option<OwnedMutexGuard<()>>, Facts), NoAnswer> {
        let mut reconnections = 0;
        loop {
            let link = self.master.links.reach(node)?;
            let turn = match link.turn.clone().try_lock_owned() {
                Ok(turn) => Some(turn),
                Err(_) if phase == Phase::Preview && self.purpose != Purpose::Upkeep => None,
                Err(_) => {
                    self.relay(node, phase, Progress::Queued);
                    Some(link.turn.clone().lock_owned().await)
                }
            };
            match self.master.fresh_facts(&link).await {
                Err(NoAnswer(Status::Offline, _)) if reconnections < 3 => reconnections += 1,
                facts => return Ok((link, turn, facts?)),
            }
        }
    }

    async fn compile(self: &Arc<Self>, node: &NodeId, facts: Facts) -> Result<Compiled, NoAnswer> {
        let (this, node) = (self.clone(), node.clone());
        let compile = move || {
            let member = this.fleet.member(&node).context("it is no longer a member")?;
            let only =
                if let Purpose::Trial(state) = &this.purpose { Some(state.as_str()) } else { None };
            let compiled = this.revision.project.compile(&this.fleet, member, Some(&facts), only);
            compiled.map_err(|problems| {
                this.invalid.lock().push(problems.clone());
                anyhow::anyhow!("its catalog does not compile, so nothing was changed\n{problems}")
            })
        };
        Ok(tokio::task::spawn_blocking(compile).await.map_err(anyhow::Error::from)??)
    }

    fn relay(&self, node: &NodeId, phase: Phase, progress: Progress) {
        let stage = if phase == Phase::Stage { Stage::Enrolled } else { Stage::Configuring };
        match progress {
            _ if phase == Phase::Preview => {}
            Progress::Queued => {
                self.caller.stage(node, stage, "queued behind another apply".to_owned())
            }
            Progress::Working(what) => self.caller.stage(node, stage, what),
            Progress::Resource(mut report) => {
                self.revision.scrubber.scrub_report(&mut report);
                self.caller.tell(Event::Resource { node: node.clone(), report });
            }
        }
    }
}

fn health(reports: &[ResourceReport], phase: Phase) -> Health {
    const MOST_LISTED: usize = 100;
    let with = |outcome| {
        reports
            .iter()
            .filter(|it| it.status == outcome)
            .map(|it| it.id.clone())
            .take(MOST_LISTED)
            .collect()
    };
    let drift = if phase == Phase::Preview { with(Outcome::Changed) } else { Vec::new() };
    Health { checked: Some(now()), failed: with(Outcome::Failed), drift }
}
