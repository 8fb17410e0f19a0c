//! What is wanted, what is there, and the steps from one to the other.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use saltern_common::InstanceId;
use serde::{Deserialize, Serialize};

/// The settings of a machine that can be read back from it, such as its type and image.
pub type Shape = BTreeMap<String, String>;

#[derive(Clone, Debug, Default)]
pub struct Desired {
    pub pools: BTreeMap<String, WantedPool>,
    /// `None` if there should be no firewall.
    pub firewall: Option<BTreeSet<Rule>>,
}

#[derive(Clone, Debug, Default)]
pub struct WantedPool {
    pub count: u32,
    pub shape: Shape,
}

/// A node's place in its pool, counted from 1. It gives the node its name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Slot {
    pub pool: String,
    pub index: u32,
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:02}", self.pool, self.index)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub id: InstanceId,
    pub slot: Slot,
    /// The ID of the launch that made it.
    pub launch: String,
    pub state: State,
    /// The first is the one that other nodes use.
    pub addresses: Vec<IpAddr>,
    /// A sandbox node's folder.
    pub root: Option<String>,
    pub shape: Shape,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Or on its way there.
    Running,
    Stopped,
    /// With the provider's reason.
    Gone(String),
}

/// Traffic that may reach the nodes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    AmongNodes,
    Tcp {
        port: u16,
        from: IpNet,
    },
    /// One that Saltern could not have made, in the provider's words.
    Foreign(String),
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AmongNodes => f.write_str("all traffic among the nodes"),
            Self::Tcp { port, from } => write!(f, "TCP {port} from {from}"),
            Self::Foreign(text) => f.write_str(text),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Firewall {
    pub id: String,
    /// Each with the provider's ID for it.
    pub rules: BTreeMap<Rule, String>,
}

/// Only what carries this cluster's tags.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observed {
    pub instances: Vec<Instance>,
    pub firewall: Option<Firewall>,
}

/// One call that makes some of a pool's nodes. It is journaled whole, and replayed unchanged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    /// Also the provider's idempotency token.
    pub id: String,
    pub pool: String,
    /// The n-th instance of the launch takes the n-th of these.
    pub indexes: Vec<u32>,
    /// In the provider's own form.
    pub request: serde_json::Value,
}

impl Launch {
    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        self.indexes.iter().map(|index| Slot { pool: self.pool.clone(), index: *index })
    }
}

/// In the order in which they are carried out.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    CreateFirewall {
        rules: BTreeSet<Rule>,
    },
    UpdateFirewall {
        id: String,
        allow: BTreeSet<Rule>,
        revoke: Vec<String>,
    },
    /// Replay a launch whose answer was never recorded.
    Resume {
        launch: String,
        slot: Slot,
    },
    /// Drop the record and the key of an instance that no longer exists.
    Forget {
        slot: Slot,
        instance: InstanceId,
    },
    /// With no instance, it is the one that a resumed launch will name.
    Terminate {
        slot: Slot,
        instance: Option<InstanceId>,
    },
    Start {
        slot: Slot,
        instance: InstanceId,
    },
    Create {
        slot: Slot,
    },
    DeleteFirewall {
        id: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub action: Action,
    pub reason: String,
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub notes: Vec<String>,
    /// The instances that are there now and will stay.
    pub kept: Vec<Instance>,
    /// The firewall that is there now.
    pub firewall: Option<String>,
}
