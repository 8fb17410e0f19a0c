//! What the roles' rules mean for one rollout.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail};
use saltern_common::NodeId;
use saltern_common::report::{Outcome, ResourceReport};
use saltern_common::wire::Phase;

use super::Configuration;
use crate::control::{Applied, NodeResult, Stage, Status, Usage};
use crate::daemon::care::{Occasion, limits_of};
use crate::daemon::rollout::{Limit, Participant};

impl Configuration {
    pub(super) fn participants(
        &self,
        nodes: Vec<(NodeId, Instant)>,
    ) -> Result<(Vec<Participant>, Vec<Limit>)> {
        let groups = self.revision.project.groups(&self.fleet)?;
        let ruled =
            groups.values().filter(|it| it.rules.at_once.is_some() || it.rules.drain.is_some());
        let ruled: HashSet<_> = ruled.flat_map(|it| &it.nodes).collect();
        let (targets, holds) = (
            HashSet::<_>::from_iter(nodes.iter().map(|(node, _)| node)),
            self.master.store.holds()?,
        );
        let mut switching = HashSet::new();
        for (role, group) in groups.iter().filter(|(_, it)| !it.rules.together.is_null()) {
            let mut differing = Vec::new();
            for node in &group.nodes {
                let old = self.care.rules_in(
                    self.master.store.node(node)?.revision.filter(|it| *it != self.revision.hash),
                    node,
                )?;
                differing.extend(
                    old.get(role)
                        .is_some_and(|old| old.together != group.rules.together)
                        .then_some(node),
                );
            }
            let left_out = differing.iter().find(|node| {
                !targets.contains(**node)
                    && !holds.contains_key(**node)
                    && !self.spared.contains(**node)
            });
            if let Some(node) =
                left_out.filter(|_| differing.iter().any(|node| targets.contains(node)))
            {
                bail!(Usage(format!(
                    "this change must reach all nodes of {role} together, and {node} is not among its targets"
                )));
            }
            switching.extend(differing);
        }
        let participant = |(node, deadline): &(NodeId, Instant)| Participant {
            node: node.clone(),
            pool: self.fleet.member(node).and_then(|it| it.pool.clone()),
            deadline: *deadline,
            switches: switching.contains(node),
            has_rules: ruled.contains(node),
        };
        Ok((nodes.iter().map(participant).collect(), limits_of(&groups)))
    }

    /// Says whether its change would disturb it. `switches` is `None` for a node with no rules.
    pub(super) async fn stage(
        self: &Arc<Self>,
        node: &NodeId,
        switches: Option<bool>,
    ) -> Result<bool, NodeResult<Applied>> {
        let preview = match switches {
            Some(false) => self.clone().visit(node.clone(), Phase::Preview).await,
            _ => NodeResult::default(),
        };
        if preview.message.is_some() {
            return Err(preview);
        }
        if switches != Some(false) || preview.details.changed > 0 {
            // What cannot be fetched fails only what needs it, unless other nodes are to go by this one.
            let staged = self.clone().visit(node.clone(), Phase::Stage).await;
            if staged.message.is_some() || (staged.status != Status::Ok && switches == Some(true)) {
                return Err(staged);
            }
        }
        let may_disturb = |it: &ResourceReport| match it.status {
            Outcome::Unknown => it.id.starts_with("service:"),
            // It hides what would follow from it.
            Outcome::Failed => !it.id.starts_with("check:"),
            _ => it.disrupts,
        };
        Ok(preview.details.resources.iter().any(may_disturb) || self.care.is_half_drained(node))
    }

    pub(super) async fn drain_and_change(
        self: Arc<Self>,
        node: NodeId,
        is_healthy: bool,
    ) -> NodeResult<Applied> {
        if let Some(job) = self.job.as_ref().filter(|_| !self.no_drain) {
            self.caller.stage(&node, Stage::Draining, None);
            let drained = self.care.drain(&node, Occasion::Change, &job.live.cancel).await;
            match drained {
                _ if job.live.cancel.is_cancelled() => {
                    return NodeResult::bare(
                        Status::Cancelled,
                        "it may be drained, and was not changed",
                    );
                }
                Err(error) if is_healthy => {
                    return NodeResult::bare(Status::Failed, format!("{error:#}"));
                }
                _ => {}
            }
        }
        self.change(node).await
    }
}
