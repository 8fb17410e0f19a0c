//! Brings nodes to a revision: `apply`, and the second half of `up`.

mod driver;
mod members;
mod node;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;

use saltern_common::wire::Phase;
use saltern_common::{Hash, JobId, NodeId};
use saltern_compile::target::Target;
use saltern_compile::{Diagnostics, Fleet};

use super::Master;
use super::jobs::{Job, NewJob};
use super::operator::Caller;
use super::revisions::Loaded;
use super::store::Setting;
use crate::control::{Applied, JobKind, JobReport, NodeResult, Status};

pub type Results = BTreeMap<NodeId, NodeResult<Applied>>;

/// One command's view of the world, shared by the work on all its nodes.
pub struct Configuration {
    pub master: Arc<Master>,
    /// A preview is no job.
    job: Option<Job>,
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
    ) -> Self {
        Self {
            master: master.clone(),
            job: None,
            revision,
            fleet,
            purpose,
            caller: caller.clone(),
            invalid: Default::default(),
        }
    }

    pub fn into_job(self, command: &str, targets: &[NodeId]) -> Result<Arc<Self>> {
        let command = format!("{command} (revision {})", self.revision.hash.short());
        let new = NewJob { kind: JobKind::Apply, command, targets, order: None };
        let job = self.master.begin_job(new, Some(self.revision.clone()), &self.caller)?;
        Ok(Arc::new(Self { job: Some(job), ..self }))
    }

    pub fn report(&self, results: Results) -> JobReport<Applied> {
        JobReport::new(
            self.job.as_ref().map_or_else(JobId::generate, |job| job.id.clone()),
            results,
        )
    }

    /// All at once, since nothing is disturbed.
    pub async fn preview(self: &Arc<Self>, nodes: &[NodeId]) -> Result<Results> {
        let tasks: Vec<_> = nodes
            .iter()
            .map(|node| tokio::spawn(self.clone().visit(node.clone(), Phase::Preview)))
            .collect();
        let mut results = Results::new();
        for (node, task) in nodes.iter().zip(tasks) {
            results.insert(node.clone(), NodeResult { provisional: false, ..task.await? });
        }
        Ok(results)
    }

    /// For those of the nodes that are connected now.
    pub async fn commit(self: &Arc<Self>, nodes: &[NodeId]) -> Result<Results> {
        let now = Instant::now();
        self.roll_out(nodes.iter().map(|node| (node.clone(), now)).collect(), None).await
    }

    /// How many nodes' catalogs did not compile, and all the reasons.
    pub fn invalid(&self) -> (usize, Diagnostics) {
        let (invalid, mut all) = (self.invalid.lock(), Diagnostics::default());
        invalid.iter().for_each(|problems| all.merge(problems.clone()));
        (invalid.len(), all)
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
        self.master.store.approve(
            &with(Status::Offline)
                .filter(|node| self.fleet.member(node).is_some())
                .collect::<Vec<_>>(),
            self.revision.hash,
        )?;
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
        let targets = selection.all();
        let configuration = if dry_run {
            Arc::new(configuration)
        } else {
            configuration.into_job(&command, &targets)?
        };
        let results = if dry_run {
            configuration.preview(&targets).await?
        } else {
            configuration.commit(&targets).await?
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
        Ok(configuration.report(results))
    }
}
