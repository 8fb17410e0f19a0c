//! Replaces nodes that are gone or silent, by what has been approved and has gone well.

mod judge;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use saltern_common::NodeId;
use saltern_compile::Member;
use saltern_compile::cluster::Alert;
use saltern_plan::State;

use self::judge::{Absence, Absentee, Judge, Verdict};
use super::Master;
use super::operator::Caller;
use crate::control::{Goal, Intent, Status};

/// How often the provider is asked while a node is away, and otherwise, which tries the credentials.
const POLL: Duration = Duration::from_secs(15);
const IDLE_POLL: Duration = Duration::from_secs(900);

#[derive(Default)]
struct Healer {
    judge: Judge,
    last_poll: Option<Instant>,
    is_suspended: bool,
    is_blind: bool,
}

impl Master {
    pub(super) async fn keep_healing(self: Arc<Self>) {
        let mut healer = Healer::default();
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if let Err(error) = Box::pin(healer.look(&self)).await {
                tracing::warn!("cannot look for nodes to heal: {error:#}");
                tokio::time::sleep(POLL).await;
            }
        }
    }
}

impl Healer {
    async fn look(&mut self, master: &Arc<Master>) -> Result<()> {
        let Some(deployed) =
            master.deployment()?.filter(|it| it.heals && master.operations.is_idle())
        else {
            return Ok(());
        };
        let revision = master.revision(deployed.revision)?;
        let (cluster, since_poll) = (
            revision.project.cluster(),
            self.last_poll.map_or(Duration::MAX, |last| last.elapsed()),
        );
        if since_poll < POLL.min(cluster.healing.grace.0 / 2) {
            return Ok(());
        }
        let (holds, mut members) = (master.store.holds()?, master.current_members()?);
        members.retain(|it| it.pool.is_some() && !holds.contains_key(&it.id));
        let away: Vec<Member> =
            members.iter().filter(|it| master.links.get(&it.id).is_none()).cloned().collect();
        if away.is_empty() && since_poll < IDLE_POLL {
            self.is_suspended = self
                .judge
                .decide(&[], members.len(), &cluster.healing, Instant::now())
                .is_suspended;
            return Ok(());
        }

        self.last_poll = Some(Instant::now());
        let listing = async {
            master
                .machines(&revision, &deployed.resources)
                .await?
                .context("its settings cannot be read")?
                .states()
                .await
        };
        let states: HashMap<NodeId, State> = match listing.await {
            Ok(states) => states,
            Err(error) => {
                if !std::mem::replace(&mut self.is_blind, true) {
                    master.alert(
                        Alert::Provider,
                        None,
                        format!(
                            "nothing can be healed, since the provider cannot be read: {error:#}"
                        ),
                    );
                }
                return Ok(());
            }
        };
        self.is_blind = false;
        let absentee =
            |member: &Member| Absentee {
                node: member.id.clone(),
                absence: match states.get(&member.id) {
                    None | Some(State::Gone(_)) => Absence::Gone,
                    Some(State::Stopped) => Absence::Stopped,
                    Some(State::Running) => Absence::Silent,
                },
                heals: member.pool.as_ref().and_then(|pool| cluster.pool_named(pool)).is_some_and(
                    |pool| pool.heal && pool.indexes().any(|it| member.index == Some(it)),
                ),
            };
        let absentees: Vec<_> = away.iter().map(absentee).collect();
        let Verdict { restore, replace, is_suspended } = self.judge.decide(
            &absentees,
            members.len() - away.len(),
            &cluster.healing,
            Instant::now(),
        );
        if is_suspended && !self.is_suspended {
            let detail = format!(
                "{} of {} nodes are away, so the master may be the one cut off; silent nodes are not replaced",
                away.len(),
                members.len()
            );
            master.alert(Alert::Suspended, None, detail);
        }
        self.is_suspended = is_suspended;

        let mut pools: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for member in
            away.into_iter().filter(|it| restore.contains(&it.id) || replace.contains(&it.id))
        {
            let rank = cluster
                .pool
                .keys()
                .find(|it| Some(it.as_str()) == member.pool.as_deref())
                .map(|it| cluster.pools_before(it).len());
            pools.entry((rank, member.pool.unwrap_or_default())).or_default().push(member.id);
        }
        for ((_, pool), nodes) in pools {
            let outcome = heal(master, &pool, &nodes, &replace).await;
            for node in &nodes {
                self.judge.have_tried(node, &cluster.healing, Instant::now());
                match outcome.as_ref().map(|failures| failures.get(node)) {
                    Ok(None) => master.alert(Alert::Healed, Some(node), "it is back".to_owned()),
                    Ok(Some(why)) => master.alert(Alert::Unhealed, Some(node), why.clone()),
                    Err(error) => master.alert(Alert::Unhealed, Some(node), format!("{error:#}")),
                }
            }
        }
        Ok(())
    }
}

/// Gives what went wrong on each node that is not healthy.
async fn heal(
    master: &Arc<Master>,
    pool: &str,
    nodes: &[NodeId],
    replace: &[NodeId],
) -> Result<HashMap<NodeId, String>> {
    let revision = master
        .store
        .pool_machines(pool)?
        .with_context(|| format!("no `up` has gone well on all of pool {pool}"))?;
    let goal = Goal::Heal { nodes: nodes.to_vec(), replace: replace.to_vec() };
    let report = master
        .heal(Intent { goal, revision: Some(revision), ..Intent::default() }, &Caller::master())
        .await?;
    let failures = report.job.nodes.into_iter().filter(|(_, result)| result.status != Status::Ok);
    Ok(failures
        .map(|(node, result)| {
            (node, result.message.unwrap_or(format!("see `saltern job show {}`", report.job.job)))
        })
        .collect())
}
