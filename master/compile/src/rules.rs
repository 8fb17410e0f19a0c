//! `[rollout]` in a state: how the nodes that have it may be disturbed.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use saltern_common::facts::Facts;
use saltern_common::values::{Command, Period};
use saltern_common::{NodeId, serde_as_text};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::diagnostic::{Diagnostic, Diagnostics};
use crate::fleet::{Fleet, Member};
use crate::project::Project;
use crate::template::Frame;
use crate::value::Reads;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    /// How many of its nodes may be down at once: a number, or a share such as "25%".
    pub at_once: Option<Share>,
    /// How long a rollout waits for other nodes to become healthy, before it halts.
    pub patience: Period,
    /// Any value. When it changes, all of its nodes are staged, and then changed at the same time.
    pub together: serde_json::Value,
    /// Runs on a node before it is disturbed, stopped or removed, and ends when its work has moved away.
    pub drain: Option<Command>,
    /// Runs on a node that was drained, once it is healthy again.
    pub resume: Option<Command>,
    /// How long each of those may take.
    pub timeout: Period,
    /// The number of its nodes must be odd.
    pub odd_count: bool,
    /// The number of its nodes cannot change once it is installed.
    pub fixed_count: bool,
    /// A node keeps its address when it is replaced.
    pub stable_address: bool,
}

impl Default for Rules {
    fn default() -> Self {
        let (at_once, together, drain, resume, odd_count, fixed_count, stable_address) =
            Default::default();
        let (patience, timeout) = (Period::seconds(60), Period::seconds(1800));
        Self {
            at_once,
            patience,
            together,
            drain,
            resume,
            timeout,
            odd_count,
            fixed_count,
            stable_address,
        }
    }
}

/// Some of a number of nodes.
#[derive(Clone, Copy)]
pub enum Share {
    Nodes(usize),
    Percent(usize),
}

impl Share {
    /// A share is rounded down, but not to none.
    pub fn of(self, nodes: usize) -> usize {
        match self {
            Self::Nodes(width) => width,
            Self::Percent(percent) => (nodes * percent / 100).max(1),
        }
    }
}

impl FromStr for Share {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text.trim().trim_end_matches('%').trim().parse(), text.trim().ends_with('%')) {
            (Ok(percent @ 1..=100), true) => Ok(Self::Percent(percent)),
            (Ok(nodes @ 1..), false) => Ok(Self::Nodes(nodes)),
            _ => Err("expected a number of nodes, or a share from 1% to 100%"),
        }
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nodes(nodes) => write!(f, "{nodes}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

serde_as_text!(Share);

/// The nodes that have one state with rules.
#[derive(Debug)]
pub struct Group {
    /// As its first node has them.
    pub rules: Rules,
    pub nodes: Vec<NodeId>,
}

/// By the state's name.
pub type Groups = BTreeMap<String, Group>;

fn role_of(path: &str) -> String {
    path.trim_start_matches("states/")
        .trim_end_matches(".toml")
        .trim_end_matches("/init")
        .replace('/', ".")
}

impl Project {
    /// Those of each of a node's states that has any, by the state's name.
    pub fn rules(
        &self,
        fleet: &Fleet,
        member: &Member,
        facts: Option<&Facts>,
    ) -> Result<BTreeMap<String, Rules>, Diagnostics> {
        let (states, mut all) = (self.states(&member.roles)?, BTreeMap::new());
        let vars = self.vars(&states, Some(member));
        let scope = self.scope(&vars, fleet, member, facts);
        for (state, node) in
            states.iter().filter_map(|state| Some((state, state.rollout.as_ref()?)))
        {
            let Ok(value) = scope.evaluate(node, &Frame::default()) else { continue };
            // One node's claim must not loosen what protects the others.
            let is_claimed = |key: &&str| {
                !["drain", "resume"].contains(key)
                    && value.get(key).is_some_and(|it| it.all_reads().has(Reads::FACT))
            };
            if let Some(key) = value.keys().into_iter().find(is_claimed) {
                scope.report(Diagnostic::at(
                    node.locate(&[key.to_owned()], false),
                    format!("a fact cannot choose `{key}`"),
                ));
            }
            all.extend(scope.decode(&value, node).ok().map(|rules| (role_of(&state.path), rules)));
        }
        scope.problems().unless_errors(all)
    }

    pub fn groups(&self, fleet: &Fleet) -> Result<Groups, Diagnostics> {
        let mut groups = Groups::new();
        for alike in fleet.members().chunk_by(|a, b| (&a.pool, &a.roles) == (&b.pool, &b.roles)) {
            for (role, rules) in self.rules(fleet, &alike[0], None)? {
                let group = groups.entry(role).or_insert(Group { rules, nodes: Vec::new() });
                group.nodes.extend(alike.iter().map(|member| member.id.clone()));
            }
        }
        Ok(groups)
    }

    /// The pools whose nodes keep their addresses.
    pub fn stable_pools(&self) -> Result<Vec<String>, Diagnostics> {
        let fleet = self.stand_in_fleet();
        let stable = self
            .groups(&fleet)?
            .into_values()
            .filter(|it| it.rules.stable_address)
            .flat_map(|it| it.nodes);
        let mut pools: Vec<_> =
            stable.filter_map(|node| fleet.member(&node)?.pool.clone()).collect();
        pools.dedup();
        Ok(pools)
    }

    /// `installed` are the groups as they have been set up so far.
    pub fn check_rules(&self, fleet: &Fleet, installed: &Groups) -> Diagnostics {
        let (groups, mut problems) = match self.groups(fleet) {
            Ok(groups) => (groups, Diagnostics::default()),
            Err(problems) => return problems,
        };
        for (role, Group { rules, nodes }) in &groups {
            let pools: Vec<_> =
                nodes.iter().filter_map(|node| fleet.member(node)?.pool.as_deref()).collect();
            let (count, is_known) =
                (nodes.len(), !fleet.has_unknown_members || pools.len() == nodes.len());
            let mut wrong = |pool: Option<&&str>, key, why: String| {
                problems.push(pool.map_or(self.error_at(&["assign"], &why), |pool| {
                    self.error_at(&["pool", pool, key], &why)
                }));
            };
            if rules.odd_count && is_known && count % 2 == 0 {
                wrong(
                    pools.first(),
                    "count",
                    format!("{role} needs an odd number of nodes, and would have {count}"),
                );
            }
            if let Some(old) = installed
                .get(role)
                .map(|it| it.nodes.len())
                .filter(|old| rules.fixed_count && *old != count)
            {
                wrong(
                    pools.first(),
                    "count",
                    format!("{role} was installed on {old} nodes, which cannot become {count}"),
                );
            }
            let creates_first = |pool: &&&str| {
                self.cluster().pool_named(pool).is_some_and(|it| it.create_before_destroy)
            };
            if let pool @ Some(_) =
                pools.iter().find(creates_first).filter(|_| rules.stable_address)
            {
                wrong(
                    pool,
                    "create_before_destroy",
                    format!("{role} keeps its address, which two instances cannot share"),
                );
            }
        }
        problems
    }
}
