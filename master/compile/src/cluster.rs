//! `cluster.toml`, with a stack's file laid over it.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use ipnet::IpNet;
use saltern_common::names::word;
use saltern_common::values::{AbsPath, Period};
use saltern_common::{NodeId, checked_text};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::diagnostic::{Diagnostic, Diagnostics, suggest};
use crate::document::{Kind, Node};
use crate::library::Library;
use crate::scope::{Reported, Scope};
use crate::target::Target;
use crate::template::Frame;
use crate::value::Value;
use crate::vars::Var;

pub const LARGEST_POOL: u32 = 50_000;

checked_text!(
    /// The name of a cluster, a pool or a stack.
    ShortName,
    |text| word(text, "name", "-", 48)
);

checked_text!(HostPort, |text| {
    let text = text.trim();
    match text.rsplit_once(':').map(|(host, port)| (host, port.parse::<u16>())) {
        Some((host, Ok(1..)))
            if text.parse::<SocketAddr>().is_ok() || word(host, "", "-.", 253).is_ok() =>
        {
            Ok(text.into())
        }
        _ => Err(format!("{text:?} is not HOST:PORT, such as \"10.0.0.5:4510\"")),
    }
});

/// A table that is not rendered along with the rest of the file. Only its name is checked there.
type Apart = Option<BTreeMap<String, serde_json::Value>>;

/// A Saltern project's machines, roles and variables.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    /// Goes into the tags of all that is made.
    pub name: ShortName,
    /// What makes the pools' nodes.
    #[serde(default)]
    pub provider: ProviderKind,
    #[serde(default)]
    pub master: Master,
    /// Groups of like nodes, by name.
    #[serde(default)]
    pub pool: BTreeMap<ShortName, Pool>,
    /// Roles for the nodes that a target matches.
    #[serde(default)]
    pub assign: Vec<Assignment>,
    /// Looks at every node from time to time.
    pub drift: Option<Drift>,
    /// Variables for all nodes.
    pub vars: Apart,
    /// Values that `up` and `output` print.
    pub outputs: Apart,
    pub sandbox: Apart,
    pub ec2: Apart,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ProviderKind {
    #[default]
    Sandbox,
    Ec2,
}

impl ProviderKind {
    pub const ALL: [Self; 2] = [Self::Sandbox, Self::Ec2];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sandbox => "sandbox",
            Self::Ec2 => "ec2",
        }
    }
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Master {
    /// The IP address and port to listen on.
    pub listen: Option<SocketAddr>,
    /// What nodes dial, as HOST:PORT.
    pub address: Option<HostPort>,
    /// The minion that new instances are given: a file on the master's machine.
    pub minion: Option<AbsPath>,
    /// Where instances fetch that same minion from, if not from the master.
    pub minion_url: Option<String>,
    /// Networks, such as a NAT's, from which a launch token holds as well as from the instance itself.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    pub enrol_from: Vec<IpNet>,
    /// How long `up` waits for a node to connect. The default is ten minutes.
    pub boot_timeout: Option<Period>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    /// How many nodes it has.
    pub count: u32,
    /// The states that its nodes apply.
    #[serde(default)]
    pub roles: Vec<String>,
    /// Pools that are configured before this one.
    #[serde(default)]
    pub after: Vec<ShortName>,
    /// Variables for its nodes.
    pub vars: Apart,
    pub sandbox: Apart,
    pub ec2: Apart,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Assignment {
    /// The nodes, by ID, pool or label.
    pub target: Target,
    /// The states that they apply.
    #[serde(default)]
    pub roles: Vec<String>,
    /// Variables for them.
    pub vars: Apart,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Drift {
    /// How often each node is looked at.
    pub every: Period,
    /// Whether drift is only reported, or repaired as well.
    #[serde(default)]
    pub mode: DriftMode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DriftMode {
    #[default]
    Check,
    Enforce,
}

/// The file in all three forms: as written, as rendered, and typed.
pub(crate) struct ClusterFile {
    pub node: Node,
    pub cluster: Cluster,
    /// By provider, and by pool or for none.
    pub settings: Settings,
}

impl ClusterFile {
    pub fn load(library: &Library, stack: Option<&str>) -> Result<Self, Diagnostics> {
        let mut node = library.document(&crate::files::stack_file("cluster", None))?;
        if stack.is_some() {
            node.overlay(&library.document(&crate::files::stack_file("cluster", stack))?);
        }
        let mut vars = Var::default();
        node.get("vars")
            .filter(|vars| vars.is_table())
            .into_iter()
            .for_each(|node| vars.lay(node, false));
        let scope = Scope::new(library, &vars);
        let (rendered, settings) = (render(&node, &scope), settings(&node, &scope));
        let problems = scope.problems();
        let (Ok(cluster), Ok(settings)) = (rendered, settings) else {
            return Err(problems);
        };
        let file = Self { cluster, settings, node };
        file.validate(library).unless_errors(file)
    }

    pub fn error(&self, path: &[&str], message: impl Into<String>) -> Diagnostic {
        let path: Vec<_> = path.iter().map(|key| key.to_string()).collect();
        Diagnostic::at(self.node.locate(&path, false), message)
    }

    fn validate(&self, library: &Library) -> Diagnostics {
        let mut problems = Diagnostics::default();
        let cluster = &self.cluster;
        let mut check_roles = |owner: [&str; 2], roles: &[String]| {
            for (place, role) in roles.iter().enumerate() {
                if let Err(why) = library.state_path(role) {
                    problems
                        .push(self.error(&[owner[0], owner[1], "roles", &place.to_string()], why));
                }
            }
        };
        cluster
            .pool
            .iter()
            .for_each(|(name, pool)| check_roles(["pool", name.as_str()], &pool.roles));
        cluster
            .assign
            .iter()
            .enumerate()
            .for_each(|(place, it)| check_roles(["assign", &place.to_string()], &it.roles));
        for (name, pool) in &cluster.pool {
            let error = |key, message: String| self.error(&["pool", name.as_str(), key], message);
            if pool.count > LARGEST_POOL {
                problems.push(error("count", format!("a pool may have {LARGEST_POOL} nodes")));
            }
            for earlier in pool.after.iter().filter(|earlier| !cluster.pool.contains_key(earlier)) {
                let help = suggest(earlier.as_str(), cluster.pool.keys().map(ShortName::as_str));
                problems.push(error("after", format!("there is no pool `{earlier}`")).help(help));
            }
            if cluster.pools_before(name).contains(&name) {
                problems.push(error("after", format!("the pool `{name}` comes after itself")));
            }
        }
        for (place, assignment) in cluster.assign.iter().enumerate() {
            if assignment.target.reads_facts() || assignment.target.reads_roles() {
                let error = self.error(
                    &["assign", &place.to_string(), "target"],
                    "facts and roles cannot choose an assignment",
                );
                problems.push(error.help(
                    "a node could claim any fact; use its ID, its pool or a label".to_owned(),
                ));
            }
        }
        if cluster.drift.is_some_and(|drift| drift.every < Period::seconds(1)) {
            problems.push(self.error(&["drift", "every"], "`every` must be a second or more"));
        }
        problems
    }
}

impl Cluster {
    /// The pools that this one comes after, directly or not.
    pub fn pools_before(&self, pool: &ShortName) -> Vec<&ShortName> {
        let after = |name: &ShortName| self.pool.get(name).map_or(&[][..], |pool| &pool.after);
        let (mut found, mut next) = (Vec::new(), Vec::from_iter(after(pool)));
        while let Some(name) = next.pop() {
            if !found.contains(&name) {
                found.push(name);
                next.extend(after(name));
            }
        }
        found
    }

    /// Whether an ID is one that a pool gives its nodes, at any count.
    pub fn reserves(&self, id: &NodeId) -> bool {
        let name = id
            .as_str()
            .rsplit_once('-')
            .and_then(|(pool, index)| Some((pool, index.parse().ok()?)));
        name.is_some_and(|(pool, index)| {
            self.pool_named(pool).is_some() && crate::node_name(pool, index).as_ref() == Ok(id)
        })
    }

    pub fn pool_named(&self, name: &str) -> Option<&Pool> {
        self.pool.get(&name.parse().ok()?)
    }
}

fn render(whole: &Node, scope: &Scope) -> Result<Cluster, Reported> {
    fn strip(node: &mut Node, keys: &[&str]) {
        for key in keys.iter().copied().chain(ProviderKind::ALL.map(ProviderKind::name)) {
            if node.get(key).is_some_and(Node::is_table) {
                node.take(key);
            }
        }
    }
    let mut node = whole.clone();
    strip(&mut node, &["vars", "outputs"]);
    if let Kind::Table(entries) = &mut node.kind {
        for entry in entries {
            match (&*entry.key, &mut entry.node.kind) {
                ("pool", Kind::Table(pools)) => {
                    pools.iter_mut().for_each(|pool| strip(&mut pool.node, &["vars"]))
                }
                ("assign", Kind::List(all)) => all.iter_mut().for_each(|one| {
                    drop(one.get("vars").is_some_and(Node::is_table).then(|| one.take("vars")))
                }),
                ("assign", Kind::Table(_)) => {
                    return Err(scope.report(Diagnostic::at(
                        &entry.key_span,
                        "each assignment is headed [[assign]], with two brackets",
                    )));
                }
                _ => {}
            }
        }
    }
    scope.decode(&scope.evaluate(&node, &Frame::default())?, &node)
}

type Settings = BTreeMap<(&'static str, Option<String>), (Node, Value)>;

/// Each provider's table, alone and with each pool's laid over it.
fn settings(whole: &Node, scope: &Scope) -> Result<Settings, Reported> {
    let mut all = Vec::new();
    for provider in ProviderKind::ALL.map(ProviderKind::name) {
        let empty = Node {
            span: whole.locate(&["provider".to_owned()], true).clone(),
            kind: Kind::Table(Vec::new()),
        };
        let base = whole.get(provider).cloned().unwrap_or(empty);
        for pool in whole.get("pool").map_or(&[][..], Node::entries) {
            let mut node = base.clone();
            pool.node.get(provider).into_iter().for_each(|own| node.overlay(own));
            all.push(((provider, Some(pool.key.to_string())), node));
        }
        all.push(((provider, None), base));
    }
    let all: Vec<_> = all
        .into_iter()
        .map(|(key, node)| {
            scope.evaluate(&node, &Frame::default()).map(|value| (key, (node, value)))
        })
        .collect();
    all.into_iter().collect()
}
