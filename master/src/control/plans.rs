//! What a command asks of the machines, and the plan that answers it.

use std::collections::BTreeMap;
use std::fmt;

use saltern_common::values::is_default;
use saltern_common::{Hash, NodeId};
pub use saltern_plan::{Change, Verb};
use serde::{Deserialize, Serialize};

use super::{Applied, JobReport, word};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Intent {
    pub goal: Goal,
    /// The project's files, if they can be used.
    pub revision: Option<Hash>,
    pub delete_data: bool,
    /// Make the machines, and do not wait for their minions.
    pub no_wait: bool,
    pub no_drain: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    #[default]
    Up,
    Down,
    TakeOver,
    Node(NodeVerb, NodeId),
    /// Those among `replace` get new instances even if they have one.
    Heal {
        nodes: Vec<NodeId>,
        replace: Vec<NodeId>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum NodeVerb {
    /// Stop its machine, and hold it until it is started
    Stop,
    /// Start its machine
    Start,
    /// Give it a new machine, with the same volumes
    Replace,
    /// Take it out of its pool in cluster.toml, and remove its machine
    Remove,
}

impl Goal {
    /// The nodes that it is about, unless that is the whole cluster.
    pub fn nodes(&self) -> Option<&[NodeId]> {
        match self {
            Self::Node(_, node) => Some(std::slice::from_ref(node)),
            Self::Heal { nodes, .. } => Some(nodes),
            Self::Up | Self::Down | Self::TakeOver => None,
        }
    }
}

impl fmt::Display for Goal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(verb, node) => write!(f, "node {} {node}", word(verb)),
            Self::Heal { nodes, .. } => {
                write!(f, "heal {}", Vec::from_iter(nodes.iter().map(NodeId::as_str)).join(","))
            }
            plain => f.write_str(&word(plain).replace('_', "-")),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PlanReport {
    pub cluster: String,
    pub provider: String,
    pub actions: Vec<PlanRow>,
    pub notes: Vec<String>,
    /// Data that nothing wants, and that stays.
    pub kept: Vec<String>,
    /// The machines can be planned only once these actions have been carried out.
    pub partial: bool,
    pub intent: Intent,
    /// The revision of the last `up` or `apply`.
    pub base: Option<Hash>,
    /// What an approval of this plan allows to be done.
    pub promises: Vec<Hash>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlanRow {
    pub action: Verb,
    pub kind: String,
    pub name: String,
    pub reason: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub changes: Vec<Change>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub destroys: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub loses_data: bool,
    /// For a state's resource: the node that it is on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node: Option<NodeId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub diff: Option<String>,
}

impl PlanRow {
    pub fn new(action: Verb, kind: &str, name: &str, reason: String) -> Self {
        let (changes, destroys, loses_data, node, diff) = Default::default();
        Self {
            action,
            kind: kind.to_owned(),
            name: name.to_owned(),
            reason,
            changes,
            destroys,
            loses_data,
            node,
            diff,
        }
    }
}

pub type Outputs = BTreeMap<String, serde_json::Value>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpReport {
    #[serde(flatten)]
    pub job: JobReport<Applied>,
    pub actions: Vec<PlanRow>,
    pub outputs: Outputs,
}
