//! What has been applied, going back to it, and going on with it after a restart.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use saltern_common::{Hash, NodeId};
use serde::{Deserialize, Serialize};

use super::{Configuration, Purpose, Results};
use crate::control::{Status, Usage};
use crate::daemon::Master;
use crate::daemon::operator::Caller;
use crate::daemon::store::Setting;

/// A rollout that has begun to disturb nodes.
#[derive(Serialize, Deserialize)]
pub struct Unfinished {
    pub revision: Hash,
    pub targets: Vec<NodeId>,
    pub command: String,
    pub operator: String,
    pub no_drain: bool,
}

impl Configuration {
    /// For an operator's order that has been carried out, whatever came of it.
    pub fn conclude(&self, results: &Results) -> Result<()> {
        let ok =
            results.values().all(|result| matches!(result.status, Status::Ok | Status::Offline));
        self.master.store.set(Setting::LatestRevision, Some(self.revision.hash))?;
        self.master.store.add_history(self.revision.hash, &self.caller.name, &self.command, ok)?;
        self.approve_beyond(results)
    }
}

impl Master {
    /// With no `name`, it is the last one that went well, other than the one that was applied last.
    pub(in crate::daemon) fn earlier_revision(&self, name: Option<&str>) -> Result<Hash> {
        let history = self.store.history()?;
        let Some(name) = name.map(|name| name.trim().to_lowercase()) else {
            let earlier = history.iter().find(|it| it.ok && it.revision != history[0].revision);
            return Ok(earlier
                .context("no earlier revision has gone well; `saltern history` lists them")?
                .revision);
        };
        let mut named = history
            .iter()
            .map(|it| it.revision)
            .filter(|it| name.len() >= 4 && it.to_string().starts_with(&name));
        let first = named.next().ok_or_else(|| {
            Usage(format!("there is no revision {name}; `saltern history` lists them"))
        })?;
        ensure!(
            named.all(|other| other == first),
            Usage(format!("several revisions start with {name}"))
        );
        Ok(first)
    }

    pub(in crate::daemon) async fn resume_rollouts(self: &Arc<Self>) -> Result<()> {
        for (job, Unfinished { revision, mut targets, command, operator, no_drain }) in
            self.store.rollouts()?
        {
            self.let_return(&targets).await;
            let (revision, holds) = (self.revision(revision)?, self.store.holds()?);
            let fleet = Arc::new(self.fleet(Some(&revision))?);
            targets.retain(|node| fleet.member(node).is_some() && !holds.contains_key(node));
            let configuration = Configuration {
                no_drain,
                ..Configuration::new(
                    self,
                    revision,
                    fleet,
                    Purpose::Push,
                    &Caller::absent(&operator),
                )
            };
            let configuration = configuration.into_job(&command, &targets)?;
            let results = configuration.commit(&targets).await;
            self.store.end_rollout(&job)?;
            configuration.conclude(&results?)?;
        }
        Ok(())
    }
}
