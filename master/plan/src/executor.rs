//! Carries out a plan. It makes no choices, and writes each intent to the journal before the call.

use std::collections::BTreeMap;
use std::mem::discriminant;

use anyhow::{Context, Result, bail, ensure};
use saltern_common::{Hash, InstanceId};

use crate::model::{Action, Instance, Launch, Plan, Step};
use crate::provider::{Bootstrap, LaunchError, Provider};

/// A launch's tag lists its indexes as ranges, in 256 characters.
const MOST_RANGES: usize = 20;
/// As many as EC2 starts at once.
const LARGEST_LAUNCH: usize = 1000;

/// Each method returns only once its record is durable.
pub trait Journal: Sync {
    fn intend(&self, steps: &[Step]) -> Result<()>;
    /// The token lets the launch's instances enrol.
    fn intend_launch(&self, launch: &Launch, token: &str) -> Result<()>;
    fn launch(&self, id: &str) -> Result<Launch>;
    /// The launch's answer, which is no instances if it was refused.
    fn launched(&self, id: &str, instances: &[Instance]) -> Result<()>;
    /// Also revokes their keys.
    fn forget(&self, instances: &[InstanceId]) -> Result<()>;
}

pub struct Executor<'a> {
    pub provider: &'a dyn Provider,
    pub journal: &'a dyn Journal,
    /// For each pool that grows. The token is made here.
    pub bootstraps: &'a BTreeMap<String, Bootstrap>,
}

impl Executor<'_> {
    /// Stops at the first error. Planning again then finds what is left.
    pub async fn execute(&self, plan: &Plan) -> Result<()> {
        let mut firewall = plan.firewall.clone();
        let mut resumed = Vec::new();
        for steps in plan.steps.chunk_by(|a, b| discriminant(&a.action) == discriminant(&b.action))
        {
            self.journal.intend(steps)?;
            let instances = || -> Vec<_> {
                steps.iter().filter_map(|step| instance_of(&step.action, &resumed)).collect()
            };
            match &steps[0].action {
                Action::CreateFirewall { rules } => {
                    let id = firewall.insert(self.provider.create_firewall().await?);
                    self.provider.change_firewall(id, rules, &[]).await?;
                }
                Action::UpdateFirewall { id, allow, revoke } => {
                    self.provider.change_firewall(id, allow, revoke).await?
                }
                Action::DeleteFirewall { id } => self.provider.delete_firewall(id).await?,
                Action::Forget { .. } => self.journal.forget(&instances())?,
                Action::Start { .. } => self.provider.start(&instances()).await?,
                Action::Terminate { .. } => {
                    let instances = instances();
                    self.provider.terminate(&instances).await?;
                    self.journal.forget(&instances)?;
                }
                Action::Resume { .. } => resumed = self.resume(steps).await?,
                Action::Create { .. } => self.create(steps, firewall.as_deref()).await?,
            }
        }
        Ok(())
    }

    async fn resume(&self, steps: &[Step]) -> Result<Vec<Instance>> {
        let mut ids: Vec<_> = steps
            .iter()
            .filter_map(|step| {
                if let Action::Resume { launch, .. } = &step.action { Some(launch) } else { None }
            })
            .collect();
        ids.dedup();
        let mut instances = Vec::new();
        for id in ids {
            instances.extend(self.call(&self.journal.launch(id)?).await?);
        }
        Ok(instances)
    }

    async fn create(&self, steps: &[Step], firewall: Option<&str>) -> Result<()> {
        let mut pools: BTreeMap<&str, Vec<u32>> = BTreeMap::new();
        for step in steps {
            if let Action::Create { slot } = &step.action {
                pools.entry(&slot.pool).or_default().push(slot.index);
            }
        }
        for (pool, indexes) in pools {
            let bootstrap = self
                .bootstraps
                .get(pool)
                .with_context(|| format!("pool {pool} has no bootstrap"))?;
            let ranges: Vec<_> = indexes.chunk_by(|a, b| a + 1 == *b).collect();
            for indexes in ranges.chunks(MOST_RANGES).map(<[_]>::concat) {
                for indexes in indexes.chunks(LARGEST_LAUNCH) {
                    let bootstrap =
                        Bootstrap { token: Hash::random().to_string(), ..bootstrap.clone() };
                    let request = self.provider.draft(pool, &bootstrap, firewall).await?;
                    let id = Hash::random().to_string()[..32].to_owned();
                    let launch =
                        Launch { id, pool: pool.to_owned(), indexes: indexes.to_vec(), request };
                    self.journal.intend_launch(&launch, &bootstrap.token)?;
                    let made = self.call(&launch).await?.len();
                    ensure!(
                        made == indexes.len(),
                        "only {made} of pool {pool}'s {} new nodes could be launched; they are kept",
                        indexes.len()
                    );
                }
            }
        }
        Ok(())
    }

    async fn call(&self, launch: &Launch) -> Result<Vec<Instance>> {
        match self.provider.launch(launch).await {
            Ok(instances) => self.journal.launched(&launch.id, &instances).map(|()| instances),
            Err(LaunchError::Refused(error)) => {
                // Its token may be bound all the same, so the next try has a new one.
                self.journal.launched(&launch.id, &[])?;
                bail!("cannot launch pool {}: {error:#}", launch.pool)
            }
            Err(LaunchError::Unsure(error)) => {
                bail!(
                    "pool {} may or may not have been launched, and the next `up` or `down` will find out: {error:#}",
                    launch.pool
                )
            }
        }
    }
}

fn instance_of(action: &Action, resumed: &[Instance]) -> Option<InstanceId> {
    match action {
        Action::Forget { instance, .. }
        | Action::Start { instance, .. }
        | Action::Terminate { instance: Some(instance), .. } => Some(instance.clone()),
        Action::Terminate { slot, instance: None } => {
            resumed.iter().find(|it| it.slot == *slot).map(|it| it.id.clone())
        }
        _ => None,
    }
}
