//! The master's side of provisioning: what it tells the planner, and the journal that it keeps.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use saltern_common::{Hash, InstanceId, NodeId};
use saltern_compile::cluster::ProviderKind;
use saltern_compile::{Diagnostics, Project};
use saltern_plan::{
    Action, Bootstrap, Desired, Executor, Instance, Journal, Launch, Memory, Owner, Plan, Provider,
    Remembered, State, Step,
};
use serde::{Deserialize, Serialize};

use super::Master;
use super::downloads::find_minion;
use super::links::NoAnswer;
use super::operator::Caller;
use super::revisions::{Loaded, node_of};
use super::store::Setting;
use crate::control::{KeyState, Stage, Status, Usage, now};
use crate::providers;

/// What must stay the same for the cluster's resources to be found again.
#[derive(Serialize, Deserialize)]
pub struct Deployment {
    name: String,
    provider: String,
    place: String,
    /// Of the last `up`. `down` goes by it, whatever has become of the files.
    pub revision: Hash,
}

/// A revision's provider, connected.
pub struct Machines {
    master: Arc<Master>,
    pub revision: Arc<Loaded>,
    provider: Box<dyn Provider>,
}

impl Master {
    /// Refuses a change that would hide the cluster's resources from it.
    pub(super) fn check_identity(&self, project: &Project, place: Option<&str>) -> Result<()> {
        let Some(deployed) = self.store.setting::<Deployment>(Setting::Deployment)? else {
            return Ok(());
        };
        let cluster = project.cluster();
        let (key, message) = if deployed.name != cluster.name.as_str() {
            ("name", format!("the cluster has resources under the name {}", deployed.name))
        } else if deployed.provider != cluster.provider.name() {
            (
                "provider",
                format!("the cluster has resources with the provider {}", deployed.provider),
            )
        } else if let Some(place) = place.filter(|place| *place != deployed.place) {
            (
                cluster.provider.name(),
                format!(
                    "the cluster's resources are in {}, but its settings and credentials lead to {place}",
                    deployed.place
                ),
            )
        } else {
            return Ok(());
        };
        Err(Diagnostics::from(
            project
                .error_at(&[key], message)
                .help("change it back, or first run `saltern down`".to_owned()),
        )
        .into())
    }

    pub(super) async fn machines(self: &Arc<Self>, revision: Arc<Loaded>) -> Result<Machines> {
        self.check_identity(&revision.project, None)?;
        let owner = Owner {
            cluster: revision.project.cluster().name.to_string(),
            master: self.authority.fingerprint,
        };
        let provider = providers::connect(&revision.project, owner, &self.data_dir).await?;
        self.check_identity(&revision.project, Some(&provider.place()))?;
        Ok(Machines { master: self.clone(), revision, provider })
    }
}

impl Machines {
    pub async fn plan_up(&self) -> Result<Plan> {
        let cluster = self.revision.project.cluster();
        for key in self
            .master
            .store
            .keys()?
            .iter()
            .filter(|key| key.state == KeyState::Accepted && key.instance.is_none())
        {
            ensure!(
                !cluster.reserves(&key.id),
                Usage(format!(
                    "{} is the name of a pool's node, and a machine that Saltern did not make has it",
                    key.id
                ))
            );
        }
        if self.master.store.instances()?.is_empty()
            && let Some(namesake) = self.provider.namesake().await?
        {
            anyhow::bail!(
                "another master has a cluster called {}: see {namesake}. If that is this project, work where \
                 its .saltern folder is, or restore .saltern/ca from there. For a second cluster, choose \
                 another name with `saltern set name=NAME`",
                cluster.name
            );
        }
        self.plan(&self.provider.desired()).await
    }

    pub async fn plan_down(&self) -> Result<Plan> {
        self.plan(&Desired::default()).await
    }

    async fn plan(&self, desired: &Desired) -> Result<Plan> {
        let store = &self.master.store;
        let (known, times) = (store.instances()?, store.instance_times()?);
        let observed = self.provider.observe(&known).await?;
        let is_recent = |time: u64| now() < time + self.provider.listing_lag().as_secs();
        let remember = |instance: Instance| {
            let is_connected =
                node_of(&instance).is_ok_and(|node| self.master.links.get(&node).is_some());
            Remembered {
                surely_there: is_connected
                    || times.get(&instance.id).is_some_and(|time| is_recent(*time)),
                instance,
            }
        };
        let unanswered = store
            .unanswered_launches()?
            .into_iter()
            .filter(|(_, time)| is_recent(*time))
            .map(|(launch, _)| launch);
        let memory = Memory {
            instances: known.into_iter().map(remember).collect(),
            unanswered: unanswered.collect(),
        };
        Ok(saltern_plan::plan(desired, &observed, &memory))
    }

    /// For each pool that grows, the minion that its nodes must fetch, if any. Fails before money is spent.
    pub async fn minions(&self, plan: &Plan) -> Result<BTreeMap<String, Option<PathBuf>>> {
        let mut minions = BTreeMap::new();
        for step in &plan.steps {
            if let Action::Create { slot } = &step.action
                && !minions.contains_key(&slot.pool)
            {
                let architecture = self.provider.architecture(&slot.pool).await?;
                minions.insert(
                    slot.pool.clone(),
                    architecture
                        .map(|it| find_minion(self.revision.project.cluster(), &it))
                        .transpose()?,
                );
            }
        }
        Ok(minions)
    }

    fn master_address(&self) -> Result<String> {
        let listening = self.master.listening.get().context("no master is running")?;
        let own = match listening.address {
            address if address.ip().is_unspecified() => {
                SocketAddr::from((Ipv4Addr::LOCALHOST, address.port()))
            }
            address => address,
        };
        // Only nodes on other machines need the address that the user gave.
        let given = self
            .revision
            .project
            .cluster()
            .master
            .address
            .as_ref()
            .filter(|_| self.revision.project.cluster().provider != ProviderKind::Sandbox);
        Ok(given.map_or(own.to_string(), ToString::to_string))
    }

    pub async fn carry_out(&self, plan: &Plan, caller: &Caller) -> Result<()> {
        let (master, cluster) = (&self.master, self.revision.project.cluster());
        let mut bootstraps = BTreeMap::new();
        for (pool, file) in self.minions(plan).await? {
            let master_address = self.master_address()?;
            let minion = file
                .map(|file| master.publish_minion(cluster, &file, &master_address))
                .transpose()?;
            bootstraps.insert(
                pool,
                Bootstrap {
                    master_address,
                    master_fingerprint: master.authority.fingerprint,
                    token: String::new(),
                    minion,
                },
            );
        }
        let deployment = Deployment {
            name: cluster.name.to_string(),
            provider: cluster.provider.name().to_owned(),
            place: self.provider.place(),
            revision: self.revision.hash,
        };
        master.store.set(Setting::Deployment, Some(deployment))?;
        master.store.put_instances(&plan.kept)?;
        // A launch that is too old to resume has shown in the listing all that it made.
        let is_resumed = |id: &str| {
            plan.steps
                .iter()
                .any(|step| matches!(&step.action, Action::Resume { launch, .. } if launch == id))
        };
        for (launch, _) in
            master.store.unanswered_launches()?.iter().filter(|(launch, _)| !is_resumed(&launch.id))
        {
            master.store.answer_launch(&launch.id, &[])?;
        }
        let journal = StoreJournal { master, caller };
        let done =
            Executor { provider: &*self.provider, journal: &journal, bootstraps: &bootstraps }
                .execute(plan)
                .await;
        if done.is_ok() && master.store.instances()?.is_empty() {
            master.store.set(Setting::Deployment, None::<()>)?;
        }
        done
    }

    /// Gives the nodes that are never going to connect. A public address may also have appeared.
    pub async fn look_after_boots(
        &self,
        awaited: &[NodeId],
        caller: &Caller,
    ) -> Vec<(NodeId, String)> {
        let look = async {
            let awaited: HashSet<_> = awaited.iter().collect();
            let mut known = self.master.store.instances()?;
            known.retain(|instance| node_of(instance).is_ok_and(|node| awaited.contains(&node)));
            let known_by_id: HashMap<_, _> =
                known.iter().map(|instance| (&instance.id, instance)).collect();
            let mut lost = Vec::new();
            for instance in self.provider.observe(&known).await?.instances {
                let Some(before) = known_by_id.get(&instance.id) else {
                    continue;
                };
                match &instance.state {
                    State::Gone(why) => {
                        lost.push((node_of(&instance)?, format!("{} is gone: {why}", instance.id)))
                    }
                    State::Stopped if self.provider.listing_lag().is_zero() => {
                        lost.push((
                            node_of(&instance)?,
                            format!("its minion has stopped{}", self.console(&instance.id).await),
                        ));
                    }
                    _ if instance.addresses != before.addresses => {
                        self.master.store.put_instances(&[instance])?;
                        self.master.keys_changed.send_replace(());
                    }
                    _ => {}
                }
            }
            for key in self
                .master
                .store
                .keys()?
                .iter()
                .filter(|key| key.state == KeyState::Pending && awaited.contains(&key.id))
            {
                caller.stage(
                    &key.id,
                    Stage::Pending,
                    format!(
                        "from {}; if that is right, run `saltern key accept {}`",
                        key.source, key.id
                    ),
                );
            }
            anyhow::Ok(lost)
        };
        look.await
            .inspect_err(|error| tracing::warn!("cannot look at the booting nodes: {error:#}"))
            .unwrap_or_default()
    }

    pub async fn why_absent(&self, node: &NodeId) -> NoAnswer {
        let store = &self.master.store;
        let instance = store
            .instances()
            .ok()
            .into_iter()
            .flatten()
            .find(|instance| node_of(instance).is_ok_and(|id| id == *node));
        let keys = store.keys().unwrap_or_default();
        let mut keys = keys.iter().filter(|key| key.id == *node);
        match (keys.clone().find(|key| key.state == KeyState::Accepted).or(keys.next()), instance) {
            (Some(key), _) if key.state != KeyState::Accepted => NoAnswer(
                Status::Failed,
                format!(
                    "its key, from {}, is {}; see `saltern key list`",
                    key.source,
                    crate::control::word(key.state)
                ),
            ),
            (None, Some(instance)) => {
                let console = self.console(&instance.id).await;
                NoAnswer(
                    Status::TimedOut,
                    format!(
                        "{} has not connected; it is still there, and `down` will remove it{console}",
                        instance.id
                    ),
                )
            }
            _ => NoAnswer::offline(),
        }
    }

    async fn console(&self, instance: &InstanceId) -> String {
        let text = self
            .provider
            .console(instance)
            .await
            .unwrap_or_else(|error| format!("(cannot be read: {error:#})"));
        let lines: Vec<_> = text.trim_end().lines().collect();
        format!("\nits console ends:\n{}", lines[lines.len().saturating_sub(15)..].join("\n"))
    }
}

/// Also tells the operator, since the journal is where each step begins and ends.
struct StoreJournal<'a> {
    master: &'a Master,
    caller: &'a Caller,
}

impl Journal for StoreJournal<'_> {
    fn intend(&self, steps: &[Step]) -> Result<()> {
        for step in steps {
            let (slot, stage) = match &step.action {
                Action::Create { slot } | Action::Resume { slot, .. } => (slot, Stage::Launching),
                Action::Start { slot, .. } => (slot, Stage::Booting),
                Action::Terminate { slot, .. } => (slot, Stage::Removing),
                _ => continue,
            };
            self.caller.stage(&super::revisions::planned_member(slot)?.id, stage, None);
        }
        self.master.store.add_intent(steps)
    }

    fn intend_launch(&self, launch: &Launch, token: &str) -> Result<()> {
        self.master.store.add_launch(launch, token)
    }

    fn launch(&self, id: &str) -> Result<Launch> {
        self.master.store.unanswered_launch(id)
    }

    fn launched(&self, id: &str, instances: &[Instance]) -> Result<()> {
        self.master.store.answer_launch(id, instances)?;
        instances.iter().try_for_each(|instance| {
            node_of(instance)
                .map(|node| self.caller.stage(&node, Stage::Booting, instance.id.to_string()))
        })
    }

    fn forget(&self, instances: &[InstanceId]) -> Result<()> {
        let known = instances
            .iter()
            .filter_map(|id| self.master.store.instance(id).transpose())
            .collect::<Result<Vec<_>>>()?;
        self.master.forget_instances(instances)?;
        known.iter().try_for_each(|(instance, _)| {
            node_of(instance)
                .map(|node| self.caller.stage(&node, Stage::Removed, instance.id.to_string()))
        })
    }
}
