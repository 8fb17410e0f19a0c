//! Which node is configured when: (event, now) in, actions out. No socket and no clock.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use saltern_common::NodeId;

pub struct Participant {
    pub node: NodeId,
    pub pool: Option<String>,
    /// When to stop waiting for it to connect.
    pub deadline: Instant,
}

#[derive(Debug)]
pub enum Event {
    Connected(NodeId),
    Staged(NodeId),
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
    /// Its turn has not come, but it can fetch and unpack meanwhile.
    Stage(NodeId),
    Commit(NodeId),
    /// Each of these three is answered by `Finished`.
    Abandon(NodeId),
    GiveUp(NodeId),
    Skip {
        node: NodeId,
        because_of: NodeId,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Awaited(Instant),
    Staging,
    Staged,
    Ending,
    Done,
}

#[derive(Default)]
struct Pool {
    unfinished: usize,
    first_failure: Option<NodeId>,
}

enum Turn<'a> {
    Now,
    Later,
    Never(&'a NodeId),
}

pub struct Rollout {
    nodes: BTreeMap<NodeId, (Option<String>, State)>,
    pools: HashMap<String, Pool>,
    /// For each pool, all that come before it.
    before: HashMap<String, Vec<String>>,
    unfinished: usize,
    cancelled: bool,
}

impl Rollout {
    pub fn new(participants: Vec<Participant>, before: HashMap<String, Vec<String>>) -> Self {
        let mut pools: HashMap<String, Pool> = HashMap::new();
        participants
            .iter()
            .filter_map(|it| it.pool.clone())
            .for_each(|pool| pools.entry(pool).or_default().unfinished += 1);
        let nodes: BTreeMap<_, _> = participants
            .into_iter()
            .map(|it| (it.node, (it.pool, State::Awaited(it.deadline))))
            .collect();
        Self { unfinished: nodes.len(), nodes, pools, before, cancelled: false }
    }

    pub fn is_done(&self) -> bool {
        self.unfinished == 0
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled
    }

    pub fn awaits(&self, node: &NodeId) -> bool {
        matches!(self.nodes.get(node), Some((_, State::Awaited(_))))
    }

    /// The nodes that have yet to connect.
    pub fn awaited(&self) -> Vec<NodeId> {
        self.nodes
            .iter()
            .filter(|(_, (_, state))| matches!(state, State::Awaited(_)))
            .map(|(node, _)| node.clone())
            .collect()
    }

    pub fn handle(&mut self, event: Event, now: Instant) -> Vec<Action> {
        let state_of = |node: &NodeId| self.nodes.get(node).map(|(_, state)| *state);
        match event {
            Event::Connected(node) if self.awaits(&node) => Vec::from_iter(
                self.advance(&node)
                    .or_else(|| Some(self.set(&node, State::Staging, Action::Stage(node.clone())))),
            ),
            Event::Staged(node) if state_of(&node) == Some(State::Staging) => {
                self.set(&node, State::Staged, ());
                Vec::from_iter(self.advance(&node))
            }
            Event::Finished { node, ok }
                if state_of(&node).is_some_and(|state| state != State::Done) =>
            {
                self.finish(node, ok)
            }
            Event::Cancelled => {
                self.cancelled = true;
                let idle = self
                    .nodes
                    .iter()
                    .filter(|(_, (_, state))| matches!(state, State::Awaited(_) | State::Staged));
                let idle: Vec<_> = idle.map(|(node, _)| node.clone()).collect();
                idle.iter().filter_map(|node| self.advance(node)).collect()
            }
            Event::Tick => {
                let late = self.nodes.iter().filter(
                    |(_, (_, state))| matches!(state, State::Awaited(deadline) if *deadline <= now),
                );
                let late: Vec<_> = late.map(|(node, _)| node.clone()).collect();
                late.into_iter()
                    .map(|node| self.set(&node, State::Ending, Action::GiveUp(node.clone())))
                    .collect()
            }
            _ => Vec::new(),
        }
    }

    fn set<T>(&mut self, node: &NodeId, state: State, result: T) -> T {
        self.nodes.entry(node.clone()).and_modify(|(_, old)| *old = state);
        result
    }

    fn turn(&self, node: &NodeId) -> Turn<'_> {
        let before = self.nodes.get(node).and_then(|(pool, _)| self.before.get(pool.as_ref()?));
        let mut earlier = before.into_iter().flatten().filter_map(|pool| self.pools.get(pool));
        match earlier.clone().find_map(|pool| pool.first_failure.as_ref()) {
            Some(cause) => Turn::Never(cause),
            None if earlier.all(|pool| pool.unfinished == 0) => Turn::Now,
            None => Turn::Later,
        }
    }

    fn advance(&mut self, node: &NodeId) -> Option<Action> {
        let action = match self.turn(node) {
            _ if self.cancelled => Action::Abandon(node.clone()),
            Turn::Now => Action::Commit(node.clone()),
            Turn::Never(cause) => Action::Skip { node: node.clone(), because_of: cause.clone() },
            Turn::Later => return None,
        };
        Some(self.set(node, State::Ending, action))
    }

    fn finish(&mut self, node: NodeId, ok: bool) -> Vec<Action> {
        self.set(&node, State::Done, ());
        self.unfinished -= 1;
        let Some(pool) = self.nodes[&node].0.as_ref().and_then(|pool| self.pools.get_mut(pool))
        else {
            return Vec::new();
        };
        pool.unfinished -= 1;
        let is_first_failure = !ok && pool.first_failure.is_none();
        if is_first_failure {
            pool.first_failure = Some(node);
        }
        if !is_first_failure && pool.unfinished > 0 {
            return Vec::new();
        }
        let staged: Vec<_> = self
            .nodes
            .iter()
            .filter(|(_, (_, state))| *state == State::Staged)
            .map(|(node, _)| node.clone())
            .collect();
        staged.iter().filter_map(|node| self.advance(node)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn id(name: &str) -> NodeId {
        name.parse().unwrap()
    }

    /// Pool `b` comes after pool `a`, and each node has a minute to connect.
    fn rollout(start: Instant) -> Rollout {
        let participant = |name: &str| Participant {
            node: id(name),
            pool: Some(name[..1].to_owned()),
            deadline: start + Duration::from_secs(60),
        };
        Rollout::new(
            ["a1", "a2", "b1"].map(participant).into(),
            [("b".to_owned(), vec!["a".to_owned()])].into(),
        )
    }

    #[test]
    fn a_later_pool_stages_at_once_and_commits_when_the_earlier_is_healthy() {
        let now = Instant::now();
        let mut rollout = rollout(now);
        let mut on = |event| rollout.handle(event, now);
        assert_eq!(on(Event::Connected(id("b1"))), [Action::Stage(id("b1"))]);
        assert_eq!(on(Event::Connected(id("a1"))), [Action::Commit(id("a1"))]);
        assert_eq!(on(Event::Connected(id("a1"))), [], "a reconnection starts nothing twice");
        assert_eq!(on(Event::Staged(id("b1"))), []);
        assert_eq!(on(Event::Finished { node: id("a1"), ok: true }), []);
        assert_eq!(on(Event::Connected(id("a2"))), [Action::Commit(id("a2"))]);
        assert_eq!(on(Event::Finished { node: id("a2"), ok: true }), [Action::Commit(id("b1"))]);
        assert_eq!(on(Event::Finished { node: id("b1"), ok: true }), []);
        assert!(rollout.is_done());
    }

    #[test]
    fn a_failure_skips_the_later_pool_and_not_its_own() {
        let now = Instant::now();
        let mut rollout = rollout(now);
        let mut on = |event| rollout.handle(event, now);
        on(Event::Connected(id("a1")));
        on(Event::Connected(id("b1")));
        assert_eq!(on(Event::Finished { node: id("a1"), ok: false }), []);
        assert_eq!(
            on(Event::Staged(id("b1"))),
            [Action::Skip { node: id("b1"), because_of: id("a1") }]
        );
        assert_eq!(on(Event::Connected(id("a2"))), [Action::Commit(id("a2"))]);
    }

    #[test]
    fn a_cancel_starts_nothing_more() {
        let now = Instant::now();
        let mut rollout = rollout(now);
        let mut on = |event| rollout.handle(event, now);
        on(Event::Connected(id("a1")));
        on(Event::Connected(id("b1")));
        assert_eq!(on(Event::Cancelled), [Action::Abandon(id("a2"))]);
        assert_eq!(on(Event::Staged(id("b1"))), [Action::Abandon(id("b1"))]);
    }

    #[test]
    fn a_node_that_never_connects_is_given_up_once_at_its_deadline() {
        let start = Instant::now();
        let mut rollout = rollout(start);
        rollout.handle(Event::Connected(id("a1")), start);
        assert_eq!(rollout.handle(Event::Tick, start + Duration::from_secs(59)), []);
        assert_eq!(
            rollout.handle(Event::Tick, start + Duration::from_secs(60)),
            [Action::GiveUp(id("a2")), Action::GiveUp(id("b1"))]
        );
        assert_eq!(rollout.handle(Event::Tick, start + Duration::from_secs(61)), []);
    }
}
