//! The status of nodes, keys and tokens.

use std::collections::BTreeMap;
use std::net::IpAddr;

use saltern_common::{Hash, InstanceId, NodeId};
use serde::{Deserialize, Serialize};

use super::{Info, Stage};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StatusReport {
    pub master: Info,
    pub nodes: BTreeMap<NodeId, NodeStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub status: Stage,
    pub pool: Option<String>,
    pub address: Option<IpAddr>,
    pub instance: Option<InstanceId>,
    pub root: Option<String>,
    pub roles: Vec<String>,
    pub labels: Labels,
    /// Where another machine with the same key is knocking from.
    pub clone: Option<IpAddr>,
    pub revision: Option<Hash>,
    pub hold: Option<Hold>,
    #[serde(flatten)]
    pub health: Health,
}

/// Keeps `up`, and all that the master does unasked, off a node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hold {
    /// In seconds since 1970.
    pub until: Option<u64>,
    pub operator: String,
}

/// What the last full look at a node found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Health {
    /// In seconds since 1970.
    pub checked: Option<u64>,
    pub failed: Vec<String>,
    pub drift: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    pub id: NodeId,
    pub state: KeyState,
    pub fingerprint: Hash,
    pub instance: Option<InstanceId>,
    pub source: IpAddr,
    /// In seconds since 1970.
    pub first_seen: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyState {
    Pending,
    Accepted,
    Rejected,
    /// Two keys claimed one instance.
    Quarantined,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyChange {
    Accept,
    Reject,
    Delete,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyList {
    pub keys: Vec<Key>,
}

pub type Labels = BTreeMap<String, String>;

/// Lets minions in with no `key accept`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JoinToken {
    /// The start of its hash, which is no secret.
    pub name: String,
    pub operator: String,
    /// In seconds since 1970.
    pub expires: u64,
    /// How many more it lets in.
    pub uses: u32,
    /// A glob for the IDs that they may have.
    pub id: String,
    pub labels: Labels,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invitation {
    pub token: String,
    #[serde(flatten)]
    pub details: JoinToken,
    /// For a root shell on the machine.
    pub command: String,
    /// Why the command needs a minion that is there already, if it does.
    pub not_fetched: Option<String>,
}
