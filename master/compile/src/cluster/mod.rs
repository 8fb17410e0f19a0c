//! What `cluster.toml` may say.

mod file;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use ipnet::IpNet;
use saltern_common::names::word;
use saltern_common::values::{AbsPath, Command, Period, Size};
use saltern_common::{NodeId, checked_text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(crate) use self::file::ClusterFile;
use crate::custom::Custom;
use crate::declarations::Declaration;
use crate::target::Target;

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

checked_text!(
    /// Where a shared master is. It becomes words on ssh's command line.
    Remote,
    |text| {
        let text = text.trim().trim_end_matches('/');
        let is_plain = |(host, name): (&str, &str)| {
            host.starts_with(|c: char| c.is_ascii_alphanumeric() || "_[".contains(c))
                && host.chars().all(|c| c.is_ascii_alphanumeric() || "_-.@:[]".contains(c))
                && word(name, "", "-.", 100).is_ok()
        };
        let place = text.strip_prefix("ssh://").map(|place| place.split_once('/').unwrap_or((place, "default")));
        match place.is_some_and(is_plain) || text.starts_with("unix:///") {
            true => Ok(text.into()),
            false => Err(format!("{text:?} is not ssh://[USER@]HOST[:PORT][/NAME] or unix:///PATH")),
        }
    }
);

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
    #[serde(default)]
    pub timeouts: Timeouts,
    #[serde(default)]
    pub healing: Healing,
    /// Commands for the master to run when something needs an operator.
    #[serde(default)]
    pub on: Vec<Hook>,
    /// What variables must be, by their dotted names.
    #[serde(default)]
    pub variable: BTreeMap<String, Declaration>,
    /// Things that your own commands make or read, by name.
    #[schemars(with = "Option<BTreeMap<String, Custom>>")]
    pub resource: Apart,
    /// Variables for all nodes.
    pub vars: Apart,
    /// Values that `up` and `output` print.
    pub outputs: Apart,
    pub sandbox: Apart,
    pub docker: Apart,
    pub ec2: Apart,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ProviderKind {
    #[default]
    Sandbox,
    Docker,
    Ec2,
}

impl ProviderKind {
    pub const ALL: [Self; 3] = [Self::Sandbox, Self::Docker, Self::Ec2];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sandbox => "sandbox",
            Self::Docker => "docker",
            Self::Ec2 => "ec2",
        }
    }
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Master {
    /// A shared master that every command goes to: `ssh://[USER@]HOST[:PORT][/NAME]` or `unix:///PATH`.
    pub remote: Option<Remote>,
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
    /// Numbers that its nodes' names leave out.
    #[serde(default)]
    pub without: BTreeSet<u32>,
    /// The states that its nodes apply.
    #[serde(default)]
    pub roles: Vec<String>,
    /// Pools that are configured before this one.
    #[serde(default)]
    pub after: Vec<ShortName>,
    /// The master replaces its nodes when they are gone or stay silent.
    #[serde(default)]
    pub heal: bool,
    /// Disks for each node that outlive its instance, by name.
    #[serde(default)]
    pub volumes: BTreeMap<ShortName, Volume>,
    /// Have a node's new instance healthy before its old one is removed.
    #[serde(default)]
    pub create_before_destroy: bool,
    /// The provider's settings that hold for new instances only.
    #[serde(default)]
    pub ignore_changes: Vec<String>,
    /// Variables for its nodes.
    pub vars: Apart,
    pub sandbox: Apart,
    pub docker: Apart,
    pub ec2: Apart,
}

impl Pool {
    /// The numbers in its nodes' names.
    pub fn indexes(&self) -> impl Iterator<Item = u32> {
        (1..).filter(|index| !self.without.contains(index)).take(self.count as usize)
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    /// Where it is mounted.
    pub path: AbsPath,
    /// Such as "100GB". Only EC2 holds it to that.
    pub size: Size,
}

/// How long each operation of the provider's may take.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    pub read: Period,
    pub create: Period,
    pub change: Period,
    pub destroy: Period,
    /// How long something new may be missing from EC2's listings.
    pub listing: Period,
}

impl Default for Timeouts {
    fn default() -> Self {
        let [read, create, change, destroy, listing] =
            [5, 10, 15, 15, 5].map(|minutes| Period::seconds(60 * minutes));
        Self { read, create, change, destroy, listing }
    }
}

/// For the pools that have `heal`.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Healing {
    /// How long a node may be silent or stopped.
    pub grace: Period,
    /// The least time between two replacements of silent nodes.
    pub pause: Period,
    /// The least time before one node is healed again. It doubles each time, up to an hour.
    pub backoff: Period,
}

impl Default for Healing {
    fn default() -> Self {
        Self {
            grace: Period::seconds(300),
            pause: Period::seconds(600),
            backoff: Period::seconds(60),
        }
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Hook {
    pub events: Vec<Alert>,
    /// Gets `SALTERN_EVENT`, `SALTERN_NODE` and `SALTERN_DETAIL`.
    pub run: Command,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Alert {
    /// A rollout has halted.
    Halted,
    /// So many nodes are silent that none of them is replaced.
    Suspended,
    /// The provider cannot be read, as when credentials have expired.
    Provider,
    Healed,
    Unhealed,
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
