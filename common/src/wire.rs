//! Every message between master and minion. No message says who sent it: the connection does.
//!
//! The minion opens the first stream, sends [`Hello`] and reads [`Verdict`]s. Once it is accepted,
//! the master opens a stream for each [`Request`], and the minion one for each [`Ask`].

use serde::{Deserialize, Serialize};

use crate::catalog::Catalog;
use crate::facts::Facts;
use crate::report::ResourceReport;
use crate::values::{Bytes, Command, Period};
use crate::{Hash, InstanceId, JobId, NodeId};

pub const PROTOCOL_VERSION: u32 = 1;
pub const DEFAULT_PORT: u16 = 4510;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub protocol: u32,
    pub version: String,
    /// The ID that a new key asks for. A known key keeps the ID it has.
    pub wanted_id: NodeId,
    pub token: Option<String>,
    pub instance: Option<InstanceId>,
    pub facts: Facts,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// `certificate` is set when the minion should present a new one from now on.
    Accepted {
        id: NodeId,
        certificate: Option<Bytes>,
    },
    /// Another verdict follows when an operator decides.
    Pending {
        id: NodeId,
    },
    TryAgain {
        reason: String,
    },
    Refused {
        reason: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    Ping,
    Facts,
    Job { id: JobId, task: Task },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Task {
    Run(Run),
    Apply { catalog: Catalog, phase: Phase },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Run {
    pub command: Command,
    pub timeout: Period,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Say what would change.
    Preview,
    /// Fetch and unpack, so that the commit is short.
    Stage,
    /// Look again, then act.
    Commit,
}

/// A request gets any number of `Progress` replies, then one other.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Progress(Progress),
    Pong,
    Facts(Box<Facts>),
    Ran(Ran),
    Applied(Vec<ResourceReport>),
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    /// Another apply is at work on the node.
    Queued,
    /// What is being waited for.
    Working(String),
    /// A resource ended in some other way than unchanged.
    Resource(ResourceReport),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ran {
    /// As a shell gives it: 128 plus the number of a signal that ended the command.
    pub exit_code: i32,
    pub timed_out: bool,
    pub stdout: Captured,
    pub stderr: Captured,
}

/// The end of a stream of output.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Captured {
    pub bytes: Bytes,
    /// How many earlier bytes were dropped.
    pub cut: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Ask {
    /// Answered by one [`Delivery`] for each hash, in order.
    Fetch(Vec<Hash>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Delivery {
    /// This many raw bytes follow.
    Follows(u64),
    Unavailable(String),
}
