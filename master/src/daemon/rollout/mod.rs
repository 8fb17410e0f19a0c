//! Which node is configured when: (event, now) in, actions out. No socket and no clock.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use saltern_common::NodeId;

/// Between two looks at nodes that stand in the way.
const CENSUS_PAUSE: Duration = Duration::from_secs(1);

pub struct Participant {
    pub node: NodeId,
    pub pool: Option<String>,
    /// When to stop waiting for it to connect.
    pub deadline: Instant,
    /// It is one of those that must all be changed at the same time.
    pub switches: bool,
    /// It has a drain step, or a limit holds for it, so it matters whether its change disturbs it.
    pub has_rules: bool,
}

/// Nodes of which only so many may be down. Not all of them need take part.
pub struct Limit {
    pub role: String,
    pub nodes: HashSet<NodeId>,
    pub at_once: usize,
    pub patience: Duration,
}

#[derive(Debug)]
pub enum Event {
    Connected(NodeId),
    Staged {
        node: NodeId,
        disturbs: bool,
    },
    /// The answer to a census.
    Unhealthy(HashSet<NodeId>),
    /// It has its result, whether or not it was ever reached.
    Finished {
        node: NodeId,
        ok: bool,
    },
    Cancelled,
    Tick,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Fetch and unpack, and say whether the change would disturb it.
    Stage(NodeId),
    /// Find out which of these are unhealthy.
    Census(Vec<NodeId>),
    /// This and all below are answered by `Finished`.
    Commit(NodeId),
    /// Drain it first.
    Disturb {
        node: NodeId,
        is_healthy: bool,
    },
    Abandon(NodeId),
    GiveUp(NodeId),
    Skip(NodeId, String),
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Awaited,
    Staging,
    Staged {
        disturbs: bool,
    },
    Committing,
    Disturbed,
    /// It is to get its result without having been touched.
    Ending,
    Done,
}

#[derive(Default)]
struct Pool {
    unfinished: usize,
    first_failure: Option<NodeId>,
}

#[derive(Default)]
enum Census {
    #[default]
    Stale,
    /// `true` if a node has finished since it began.
    Underway(bool),
    Taken(HashSet<NodeId>, Instant),
}

pub struct Rollout {
    nodes: BTreeMap<NodeId, (Participant, State)>,
    pools: HashMap<String, Pool>,
    /// For each pool, all that come before it.
    before: HashMap<String, Vec<String>>,
    limits: Vec<Limit>,
    /// Those that were changed and failed, or that keep a switch from happening.
    failures: Vec<NodeId>,
    census: Census,
    blocked_since: Option<Instant>,
    unfinished: usize,
    cancelled: bool,
}

impl Rollout {
    pub fn new(
        participants: Vec<Participant>,
        before: HashMap<String, Vec<String>>,
        limits: Vec<Limit>,
    ) -> Self {
        let mut pools: HashMap<String, Pool> = HashMap::new();
        participants
            .iter()
            .filter_map(|it| it.pool.clone())
            .for_each(|pool| pools.entry(pool).or_default().unfinished += 1);
        let nodes: BTreeMap<_, _> =
            participants.into_iter().map(|it| (it.node.clone(), (it, State::Awaited))).collect();
        let (failures, census, blocked_since, cancelled) = Default::default();
        Self {
            unfinished: nodes.len(),
            nodes,
            pools,
            before,
            limits,
            failures,
            census,
            blocked_since,
            cancelled,
        }
    }

    pub fn is_done(&self) -> bool {
        self.unfinished == 0
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled
    }

    pub fn awaits(&self, node: &NodeId) -> bool {
        self.state(node) == Some(State::Awaited)
    }

    /// The nodes that have yet to connect.
    pub fn awaited(&self) -> Vec<NodeId> {
        self.those(|_, state| state == State::Awaited)
    }

    /// What one node's event means for the others is left for the next `Tick`, so that many can share one.
    pub fn handle(&mut self, event: Event, now: Instant) -> Vec<Action> {
        match event {
            Event::Connected(node) if self.awaits(&node) => {
                let (it, _) = &self.nodes[&node];
                let is_plain = !it.has_rules && !it.switches;
                return match self.earlier_pools(it) {
                    Ok(true) if is_plain => vec![self.set(Action::Commit(node))],
                    Err(why) => vec![self.set(Action::Skip(node, why))],
                    Ok(_) => vec![self.set(Action::Stage(node))],
                };
            }
            Event::Staged { node, disturbs } => {
                self.nodes.entry(node).and_modify(|(_, state)| *state = State::Staged { disturbs });
            }
            Event::Unhealthy(nodes) => {
                self.census = if matches!(self.census, Census::Underway(false)) {
                    Census::Taken(nodes, now)
                } else {
                    Census::Stale
                }
            }
            Event::Finished { node, ok }
                if self.state(&node).is_some_and(|state| state != State::Done) =>
            {
                self.finish(node, ok)
            }
            Event::Cancelled => self.cancelled = true,
            Event::Tick => return self.advance(now),
            _ => {}
        }
        Vec::new()
    }

    fn state(&self, node: &NodeId) -> Option<State> {
        self.nodes.get(node).map(|(_, state)| *state)
    }

    fn those(&self, wanted: impl Fn(&Participant, State) -> bool) -> Vec<NodeId> {
        self.nodes
            .iter()
            .filter(|(_, (it, state))| wanted(it, *state))
            .map(|(node, _)| node.clone())
            .collect()
    }

    /// Puts its node in the state that the action leads to.
    fn set(&mut self, action: Action) -> Action {
        let (node, state) = match &action {
            Action::Stage(node) => (node, State::Staging),
            Action::Commit(node) => (node, State::Committing),
            Action::Disturb { node, .. } => (node, State::Disturbed),
            Action::Abandon(node) | Action::GiveUp(node) | Action::Skip(node, _) => {
                (node, State::Ending)
            }
            Action::Census(_) => {
                self.census = Census::Underway(false);
                return action;
            }
        };
        self.nodes.entry(node.clone()).and_modify(|(_, old)| *old = state);
        action
    }

    fn finish(&mut self, node: NodeId, ok: bool) {
        let Some((it, state)) = self.nodes.get_mut(&node) else { return };
        let was_tried = matches!(
            std::mem::replace(state, State::Done),
            State::Staging | State::Committing | State::Disturbed
        );
        self.unfinished -= 1;
        if let Some(pool) = it.pool.as_ref().and_then(|pool| self.pools.get_mut(pool)) {
            pool.unfinished -= 1;
            pool.first_failure = pool.first_failure.take().or((!ok).then(|| node.clone()));
        }
        if it.has_rules {
            self.census = if matches!(self.census, Census::Underway(_)) {
                Census::Underway(true)
            } else {
                Census::Stale
            };
            self.blocked_since = None;
        }
        if !ok && (it.switches || (was_tried && it.has_rules)) {
            self.failures.push(node);
        }
    }

    /// Whether they are done, or why they never will be.
    fn earlier_pools(&self, it: &Participant) -> Result<bool, String> {
        let before = it.pool.as_ref().and_then(|pool| self.before.get(pool));
        let mut earlier = before.into_iter().flatten().filter_map(|pool| self.pools.get(pool));
        match earlier.clone().find_map(|pool| pool.first_failure.as_ref()) {
            Some(cause) => Err(format!("it comes after {cause}, which did not succeed")),
            None => Ok(earlier.all(|pool| pool.unfinished == 0)),
        }
    }

    fn advance(&mut self, now: Instant) -> Vec<Action> {
        let may_switch = self
            .those(|it, state| {
                it.switches && matches!(state, State::Awaited | State::Staging | State::Ending)
            })
            .is_empty();
        let no_switch = self.failures.iter().find(|node| self.nodes[*node].0.switches);
        let halts: Vec<_> = self
            .limits
            .iter()
            .filter_map(|limit| {
                Some((limit, self.failures.iter().find(|it| limit.nodes.contains(it))?))
            })
            .collect();
        let (mut actions, mut waiting) = (Vec::new(), Vec::new());
        for (node, (it, state)) in &self.nodes {
            let skip = |why| Some(Action::Skip(node.clone(), why));
            actions.extend(match *state {
                State::Awaited | State::Staged { .. } if self.cancelled => Some(Action::Abandon(node.clone())),
                State::Awaited => (it.deadline <= now).then(|| Action::GiveUp(node.clone())),
                State::Staged { .. } if it.switches => match no_switch {
                    Some(cause) => skip(format!("it is untouched, since it must switch together with {cause}, which is not ready")),
                    None => may_switch.then(|| Action::Commit(node.clone())),
                },
                State::Staged { disturbs } => match (self.earlier_pools(it), halts.iter().find(|(limit, _)| limit.nodes.contains(node))) {
                    (Err(why), _) => skip(why),
                    (Ok(false), _) => None,
                    (Ok(true), _) if !disturbs => Some(Action::Commit(node.clone())),
                    (Ok(true), Some((_, cause))) => skip(format!("it is untouched, since the rollout halted at {cause}")),
                    (Ok(true), None) => {
                        waiting.push(node.clone());
                        None
                    }
                },
                _ => None,
            });
        }
        let mut actions: Vec<_> = actions.into_iter().map(|action| self.set(action)).collect();
        let turns = self.give_turns(waiting, now);
        actions.extend(turns.into_iter().map(|action| self.set(action)));
        actions
    }

    /// How many of its nodes are disturbed now, or `None` while the fate of another is still open.
    fn disturbed(&self, limit: &Limit) -> Option<usize> {
        let states: Vec<_> = limit.nodes.iter().filter_map(|node| self.state(node)).collect();
        let is_open = states
            .iter()
            .any(|state| matches!(state, State::Awaited | State::Staging | State::Committing));
        (!is_open).then(|| states.iter().filter(|state| **state == State::Disturbed).count())
    }

    fn give_turns(&mut self, mut waiting: Vec<NodeId>, now: Instant) -> Vec<Action> {
        if waiting.is_empty() {
            return Vec::new();
        }
        let limits_of = |node: &NodeId| {
            Vec::from_iter(
                (0..self.limits.len()).filter(|it| self.limits[*it].nodes.contains(node)),
            )
        };
        let mut busy: Vec<_> =
            self.limits.iter().map(|limit| self.disturbed(limit).unwrap_or(usize::MAX)).collect();
        let has_room = |node: &NodeId, counts: &[usize]| {
            limits_of(node).into_iter().all(|it| counts[it] < self.limits[it].at_once)
        };
        waiting.retain(|node| has_room(node, &busy));
        let (unhealthy, taken) = match &self.census {
            _ if waiting.is_empty() => return Vec::new(),
            Census::Underway(_) => return Vec::new(),
            Census::Taken(unhealthy, taken) if now < *taken + CENSUS_PAUSE => (unhealthy, *taken),
            _ => {
                let all = self.limits.iter().flat_map(|limit| &limit.nodes).chain(&waiting);
                let idle = all.filter(|node| self.state(node) != Some(State::Disturbed)).cloned();
                return vec![Action::Census(Vec::from_iter(
                    std::collections::BTreeSet::from_iter(idle),
                ))];
            }
        };
        let is_sick =
            |node: &&NodeId| unhealthy.contains(node) && self.state(node) != Some(State::Disturbed);
        let mut down: Vec<_> = self
            .limits
            .iter()
            .zip(&busy)
            .map(|(limit, busy)| busy.saturating_add(limit.nodes.iter().filter(is_sick).count()))
            .collect();
        // One that is unhealthy is counted already, so it can be mended however many others are.
        waiting.sort_by_key(|node| !unhealthy.contains(node));
        let mut actions = Vec::new();
        for node in &waiting {
            let is_healthy = !unhealthy.contains(node);
            if has_room(node, if is_healthy { &down } else { &busy }) {
                for limit in limits_of(node) {
                    (busy[limit], down[limit]) =
                        (busy[limit] + 1, down[limit] + usize::from(is_healthy));
                }
                actions.push(Action::Disturb { node: node.clone(), is_healthy });
            }
        }
        if !actions.is_empty() || self.nodes.values().any(|(_, state)| *state == State::Disturbed) {
            return actions;
        }
        let since = self.blocked_since.unwrap_or(taken);
        for node in &waiting {
            let mut full = limits_of(node)
                .into_iter()
                .filter(|it| down[*it] >= self.limits[*it].at_once)
                .map(|it| &self.limits[it]);
            if let Some(limit) = full.find(|limit| since + limit.patience <= now) {
                actions.push(Action::Skip(
                    node.clone(),
                    format!("it is untouched, since {}", limit.why_full(unhealthy)),
                ));
            }
        }
        self.blocked_since = Some(since);
        actions
    }
}

impl Limit {
    pub fn why_full(&self, unhealthy: &HashSet<NodeId>) -> String {
        let mut names: Vec<_> = self.nodes.intersection(unhealthy).map(NodeId::as_str).collect();
        names.sort_unstable();
        format!(
            "{} may have {} down at once, and these are not healthy: {}",
            self.role,
            self.at_once,
            names[..names.len().min(10)].join(", ")
        )
    }
}
