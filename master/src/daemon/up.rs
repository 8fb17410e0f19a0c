//! `plan`, `up` and `down`: one plan, from the instance to the config line.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use saltern_common::report::{Outcome, ResourceReport};

use saltern_common::{Hash, NodeId};
use saltern_compile::{Diagnostics, Fleet};
use saltern_plan::{Action, Plan, State, Step};

use super::Master;
use super::configure::{Configuration, Purpose, Results};
use super::links::Cleanup;
use super::machines::{Deployment, Machines};
use super::operator::Caller;
use super::revisions::{node_of, planned_member};
use super::store::Setting;
use crate::control::{KeyState, PlanReport, PlanRow, Status, UpReport, Verb};
use crate::providers;

const DEFAULT_BOOT_TIMEOUT: Duration = Duration::from_secs(600);
/// For a node that has enrolled before and that its provider says is running.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(15);

impl Master {
    pub(super) async fn plan(
        self: &Arc<Self>,
        revision: Hash,
        caller: &Caller,
    ) -> Result<PlanReport> {
        let machines = self.machines(self.revision(revision)?).await?;
        let plan = machines.plan_up().await?;
        machines.minions(&plan).await?;
        let mut report = report_of(&machines, &plan);
        let (fleet, new) = self.fleet_after(&machines, &plan)?;
        let stopped: HashSet<_> = plan
            .kept
            .iter()
            .filter(|it| it.state == State::Stopped)
            .filter_map(|it| node_of(it).ok())
            .collect();
        let existing = fleet
            .members()
            .iter()
            .map(|member| member.id.clone())
            .filter(|id| !new.contains(id) && !stopped.contains(id));
        let existing: Vec<_> = existing.collect();
        self.let_return(&existing).await;

        let configuration = Arc::new(Configuration::new(
            self,
            machines.revision.clone(),
            fleet.into(),
            Purpose::Push,
            caller,
        ));
        let previews = configuration.preview(&existing).await?;
        let (_, mut problems) = configuration.invalid();
        problems.merge(check_new_nodes(&configuration, &new));
        problems.unless_errors(())?;
        add_previews(&mut report, previews);
        Ok(report)
    }

    /// The members as they will be, and which of them have yet to be launched.
    fn fleet_after(&self, machines: &Machines, plan: &Plan) -> Result<(Fleet, BTreeSet<NodeId>)> {
        let (mut members, mut new) = (self.members(&plan.kept)?, BTreeSet::new());
        let kept: HashSet<_> = plan.kept.iter().map(|instance| &instance.slot).collect();
        let is_wanted = |slot: &saltern_plan::Slot| {
            machines
                .revision
                .project
                .cluster()
                .pool_named(&slot.pool)
                .is_some_and(|pool| slot.index <= pool.count)
        };
        for step in &plan.steps {
            if let Action::Create { slot } | Action::Resume { slot, .. } = &step.action
                && is_wanted(slot)
                && !kept.contains(slot)
            {
                let member = planned_member(slot)?;
                new.insert(member.id.clone());
                members.push(member);
            }
        }
        Ok((Fleet::new(Some(machines.revision.project.cluster()), members), new))
    }

    pub(super) async fn up(
        self: &Arc<Self>,
        revision: Hash,
        approved: &[Action],
        caller: &Caller,
    ) -> Result<UpReport> {
        let _operation = self.begin_operation("up", caller)?;
        let machines = self.machines(self.revision(revision)?).await?;
        let plan = machines.plan_up().await?;
        ensure_approved(&plan, approved)?;
        self.store.set(Setting::LatestRevision, Some(revision))?;
        machines.carry_out(&plan, caller).await?;

        let fleet = Arc::new(self.fleet(Some(&machines.revision))?);
        let configuration = Configuration::new(
            self,
            machines.revision.clone(),
            fleet.clone(),
            Purpose::Push,
            caller,
        );
        let targets: Vec<_> = fleet.members().iter().map(|member| member.id.clone()).collect();
        let configuration = configuration.into_job("up", &targets)?;
        let results = configuration
            .roll_out(self.deadlines(&machines, &plan, &fleet)?, Some(&machines))
            .await?;

        configuration.approve_beyond(&results)?;
        let mut job = configuration.report(results);
        // A master with no nodes is a fine outcome of `up`.
        job.ok |= job.nodes.is_empty();
        Ok(UpReport {
            job,
            actions: report_of(&machines, &plan).actions,
            outputs: machines.revision.project.outputs(&fleet)?,
        })
    }

    fn deadlines(
        &self,
        machines: &Machines,
        plan: &Plan,
        fleet: &Fleet,
    ) -> Result<Vec<(NodeId, Instant)>> {
        let boot = machines
            .revision
            .project
            .cluster()
            .master
            .boot_timeout
            .map_or(DEFAULT_BOOT_TIMEOUT, |period| period.0);
        let running: HashSet<_> = plan
            .kept
            .iter()
            .filter(|it| it.state == State::Running)
            .map(node_of)
            .collect::<Result<_>>()?;
        let judged: HashSet<_> = self
            .store
            .keys()?
            .into_iter()
            .filter(|key| key.state != KeyState::Pending)
            .map(|key| key.id)
            .collect();
        let patience = |member: &saltern_compile::Member| match member.pool {
            None => Duration::ZERO,
            Some(_) if running.contains(&member.id) && judged.contains(&member.id) => {
                RECONNECT_TIMEOUT.min(boot)
            }
            Some(_) => boot,
        };
        let now = Instant::now();
        Ok(fleet
            .members()
            .iter()
            .map(|member| (member.id.clone(), now + patience(member)))
            .collect())
    }

    /// Goes by the last `up`, and by the files only if the store knows of none.
    async fn machines_for_down(
        self: &Arc<Self>,
        revision: Option<Hash>,
    ) -> Result<Option<Machines>> {
        match self
            .store
            .setting::<Deployment>(Setting::Deployment)?
            .map(|it| it.revision)
            .or(revision)
        {
            Some(revision) => Ok(Some(self.machines(self.revision(revision)?).await?)),
            None => Ok(None),
        }
    }

    pub(super) async fn plan_down(
        self: &Arc<Self>,
        revision: Option<Hash>,
    ) -> Result<Option<PlanReport>> {
        let Some(machines) = self.machines_for_down(revision).await? else {
            return Ok(None);
        };
        Ok(Some(report_of(&machines, &machines.plan_down().await?)))
    }

    pub(super) async fn down(
        self: &Arc<Self>,
        revision: Option<Hash>,
        approved: &[Action],
        caller: &Caller,
    ) -> Result<()> {
        let _operation = self.begin_operation("down", caller)?;
        let Some(machines) = self.machines_for_down(revision).await? else {
            return Ok(());
        };
        let plan = machines.plan_down().await?;
        ensure_approved(&plan, approved)?;
        machines.carry_out(&plan, caller).await
    }

    fn begin_operation(
        &self,
        command: &str,
        caller: &Caller,
    ) -> Result<Cleanup<impl FnMut() + use<'_>>> {
        let mut operation = self.operation.lock();
        if let Some(other) = &*operation {
            bail!("{other}, and it is still under way; `saltern status` shows how far it is");
        }
        let time = humantime::format_rfc3339_seconds(std::time::SystemTime::now());
        tracing::info!(
            "{}",
            operation.insert(format!("{} began `{command}` at {time}", caller.name))
        );
        Ok(Cleanup(|| *self.operation.lock() = None))
    }
}

fn ensure_approved(plan: &Plan, approved: &[Action]) -> Result<()> {
    let approved: BTreeSet<_> = approved.iter().collect();
    ensure!(
        plan.steps.iter().all(|step| approved.contains(&step.action)),
        "the machines have changed since the plan was shown, so nothing was done; run the command again"
    );
    Ok(())
}

/// Where a new node's facts can be foreseen, its settings are refused before it is launched.
fn check_new_nodes(configuration: &Configuration, new: &BTreeSet<NodeId>) -> Diagnostics {
    let (project, fleet) = (&configuration.revision.project, &configuration.fleet);
    let kinds: HashMap<_, _> = new
        .iter()
        .rev()
        .filter_map(|id| fleet.member(id))
        .map(|member| ((&member.pool, &member.roles), member))
        .collect();
    let mut problems = Diagnostics::default();
    for member in kinds.into_values() {
        let facts = member.pool.as_ref().and_then(|pool| providers::foreseen_facts(project, pool));
        match project.compile(fleet, member, facts.as_ref(), None) {
            Ok(compiled) => problems.merge(compiled.missing_files()),
            Err(found) => problems.merge(found),
        }
    }
    problems
}

fn report_of(machines: &Machines, plan: &Plan) -> PlanReport {
    let cluster = machines.revision.project.cluster();
    let replaced: HashSet<_> = plan
        .steps
        .iter()
        .filter_map(
            |step| {
                if let Action::Create { slot } = &step.action { Some(slot) } else { None }
            },
        )
        .collect();
    let row = |Step { action, reason }: &Step| {
        let (action, kind, name) = match action {
            Action::CreateFirewall { .. } => {
                (Verb::Create, "security_group", cluster.name.to_string())
            }
            Action::UpdateFirewall { id, .. } => (Verb::Change, "security_group", id.clone()),
            Action::DeleteFirewall { id } => (Verb::Destroy, "security_group", id.clone()),
            Action::Create { slot } | Action::Resume { slot, .. } => {
                (Verb::Create, "node", slot.to_string())
            }
            Action::Start { slot, .. } => (Verb::Start, "node", slot.to_string()),
            Action::Terminate { slot, .. } => (Verb::Destroy, "node", slot.to_string()),
            // The row that makes it anew says that it is gone.
            Action::Forget { slot, .. } if replaced.contains(slot) => return None,
            Action::Forget { slot, .. } => (Verb::Forget, "node", slot.to_string()),
        };
        Some(PlanRow {
            action,
            kind: kind.to_owned(),
            name,
            reason: reason.clone(),
            node: None,
            diff: None,
        })
    };
    PlanReport {
        cluster: cluster.name.to_string(),
        provider: cluster.provider.name().to_owned(),
        actions: plan.steps.iter().filter_map(row).collect(),
        notes: plan.notes.clone(),
        steps: plan.steps.iter().map(|step| step.action.clone()).collect(),
    }
}

fn add_previews(report: &mut PlanReport, previews: Results) {
    for (node, result) in previews {
        if result.status != Status::Ok && result.details.resources.is_empty() {
            let reason =
                format!("its changes cannot be previewed: {}", result.message.unwrap_or_default());
            report.actions.push(PlanRow {
                action: Verb::Unknown,
                kind: "node".to_owned(),
                name: node.to_string(),
                reason,
                node: None,
                diff: None,
            });
        }
        for ResourceReport { id, status, changes, diff, message, disrupts } in
            result.details.resources
        {
            let (kind, name) = id.split_once(':').unwrap_or(("resource", &id));
            let message = message.unwrap_or_default();
            let (action, reason) = match status {
                Outcome::Changed => {
                    let changes: Vec<_> = changes.iter().map(ToString::to_string).collect();
                    (
                        if disrupts && kind == "service" { Verb::Restart } else { Verb::Change },
                        changes.join(", "),
                    )
                }
                // A check changes nothing, whatever it finds.
                Outcome::Unknown if kind != "check" => (Verb::Unknown, message),
                Outcome::Failed => {
                    report.notes.push(format!(
                        "{node}: {id} fails as things stand: {}",
                        message.lines().next().unwrap_or_default()
                    ));
                    continue;
                }
                _ => continue,
            };
            report.actions.push(PlanRow {
                action,
                kind: kind.to_owned(),
                name: name.to_owned(),
                reason,
                node: Some(node.clone()),
                diff,
            });
        }
        if !result.details.released.is_empty() {
            report.notes.push(format!(
                "{node}: no longer managed, and left as it is: {}",
                result.details.released.join(", ")
            ));
        }
    }
}
