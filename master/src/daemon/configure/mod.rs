//! Brings nodes to a revision: `apply`, and the second half of `up`.

mod driver;
mod node;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use saltern_common::report::Outcome;
use saltern_common::wire::Phase;
use saltern_common::{Hash, JobId, NodeId};
use saltern_compile::target::Target;
use saltern_compile::{Diagnostics, Fleet};

use super::Master;
use super::operator::Caller;
use super::revisions::Loaded;
use super::store::Setting;
use crate::control::{Applied, JobReport, NodeResult, Status};

pub type Results = BTreeMap<NodeId, NodeResult<Applied>>;

/// One job's view of the world, shared by the work on all its nodes.
pub struct Configuration {
    pub master: Arc<Master>,
    pub job: JobId,
    pub revision: Arc<Loaded>,
    pub fleet: Arc<Fleet>,
    pub purpose: Purpose,
    pub caller: Caller,
    /// Why catalogs did not compile.
    invalid: parking_lot::Mutex<Vec<Diagnostics>>,
}

#[derive(Clone, PartialEq)]
pub enum Purpose {
    /// An operator's order, which approves the revision for each node that it reaches.
    Push,
    /// One state alone, which approves nothing.
    Trial(String),
    /// The master's own visit, which is only ever for the revision that is approved already.
    Upkeep,
}

impl Configuration {
    pub fn new(
        master: &Arc<Master>,
        revision: Arc<Loaded>,
        fleet: Arc<Fleet>,
        purpose: Purpose,
        caller: &Caller,
    ) -> Arc<Self> {
        Arc::new(Self {
            master: master.clone(),
            job: JobId::generate(),
            revision,
            fleet,
            purpose,
            caller: caller.clone(),
            invalid: Default::default(),
        })
    }

    /// All at once, with no regard to the order of pools.
    pub async fn visit_all(self: &Arc<Self>, nodes: &[NodeId], phase: Phase) -> Result<Results> {
        let tasks: Vec<_> = nodes
            .iter()
            .map(|node| tokio::spawn(self.clone().visit(node.clone(), phase)))
            .collect();
        let mut results = Results::new();
        for (node, task) in nodes.iter().zip(tasks) {
            results.insert(node.clone(), task.await?);
        }
        Ok(results)
    }

    /// How many nodes' catalogs did not compile, and all the reasons.
    pub fn invalid(&self) -> (usize, Diagnostics) {
        let (invalid, mut all) = (self.invalid.lock(), Diagnostics::default());
        invalid.iter().for_each(|problems| all.merge(problems.clone()));
        (invalid.len(), all)
    }

    pub fn record_start(&self, command: &str) -> Result<()> {
        self.master.store.add_job(
            &self.job,
            &self.caller.name,
            &format!("{command} (revision {})", self.revision.hash.short()),
        )
    }

    pub fn record_end(&self, results: &Results) {
        let eventful = |result: &NodeResult<Applied>| {
            let resources = result
                .details
                .resources
                .iter()
                .filter(|it| it.status != Outcome::Unchanged)
                .cloned()
                .collect();
            let details = Applied { resources, released: Vec::new(), ..result.details };
            NodeResult { status: result.status, message: result.message.clone(), details }
        };
        self.master.record_results(
            &self.job,
            &results.iter().map(|(node, result)| (node.clone(), eventful(result))).collect(),
            &self.caller,
        );
    }

    /// What went well everywhere is approved for the nodes that were away, and for nodes to come.
    pub fn approve_beyond(&self, results: &Results) -> Result<()> {
        let with = |status| {
            results.iter().filter(move |(_, result)| result.status == status).map(|(node, _)| node)
        };
        if self.purpose != Purpose::Push
            || results.values().any(|result| !matches!(result.status, Status::Ok | Status::Offline))
        {
            return Ok(());
        }
        self.master
            .store
            .approve(&with(Status::Offline).collect::<Vec<_>>(), self.revision.hash)?;
        let succeeded: BTreeSet<_> = with(Status::Ok).collect();
        let mut pools: BTreeMap<&str, bool> = BTreeMap::new();
        for member in self.fleet.members() {
            member.pool.iter().for_each(|pool| {
                *pools.entry(pool).or_insert(true) &= succeeded.contains(&member.id)
            });
        }
        pools
            .into_iter()
            .filter(|(_, whole)| *whole)
            .try_for_each(|(pool, _)| self.master.store.set_pool_revision(pool, self.revision.hash))
    }
}

impl Master {
    pub(super) async fn apply(
        self: &Arc<Self>,
        revision: Hash,
        target: &Target,
        state: Option<String>,
        dry_run: bool,
        caller: &Caller,
    ) -> Result<JobReport<Applied>> {
        let revision = self.revision(revision)?;
        self.check_identity(&revision.project, None)?;
        let fleet = Arc::new(self.fleet(Some(&revision))?);
        let selection = self.select(target, &fleet).await?;
        let command = format!(
            "apply {target}{}",
            state.as_ref().map(|state| format!(" --state {state}")).unwrap_or_default()
        );
        let configuration = Configuration::new(
            self,
            revision,
            fleet,
            state.map_or(Purpose::Push, Purpose::Trial),
            caller,
        );
        let results = if dry_run {
            configuration.visit_all(&selection.nodes, Phase::Preview).await?
        } else {
            configuration.record_start(&command)?;
            let now = Instant::now();
            let results = configuration
                .roll_out(selection.nodes.iter().map(|node| (node.clone(), now)).collect(), None)
                .await?;
            configuration.record_end(&results);
            results
        };
        // One node's odd facts fail that node. If no node got a catalog, the files are at fault.
        let (invalid, problems) = configuration.invalid();
        if invalid > 0
            && invalid
                >= results
                    .values()
                    .filter(|result| !matches!(result.status, Status::Offline | Status::Skipped))
                    .count()
        {
            return Err(problems.into());
        }
        if !dry_run && configuration.purpose == Purpose::Push {
            self.store.set(Setting::LatestRevision, Some(configuration.revision.hash))?;
            configuration.approve_beyond(&results)?;
        }
        Ok(selection.report(configuration.job.clone(), results))
    }
}
