//! Jobs and their results.

use std::collections::BTreeMap;

use saltern_common::report::{Outcome, ResourceReport};
use saltern_common::values::{Bytes, Mode, Period, is_default};
use saltern_common::wire::Task;
use saltern_common::{Hash, JobId, NodeId};
use saltern_compile::rules::Share;
use saltern_compile::target::Target;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// One task for all the nodes of a target.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    /// As the history shows it.
    pub command: String,
    pub task: Task,
    pub timeout: Period,
    pub batch: Option<Share>,
    pub max_failures: Option<usize>,
}

impl Order {
    /// How many of this many nodes may be at work at once.
    pub fn width(&self, nodes: usize) -> usize {
        self.batch.map_or(usize::MAX, |share| share.of(nodes))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Push {
    pub revision: Hash,
    pub target: Target,
    pub state: Option<String>,
    pub dry_run: bool,
    pub no_drain: bool,
    pub is_rollback: bool,
}

/// An entry of the history.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Applying {
    pub revision: Hash,
    /// In seconds since 1970.
    pub time: u64,
    pub operator: String,
    pub command: String,
    pub ok: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobKind {
    Run,
    Apply,
    Copy,
    Fetch,
    Reboot,
    Upgrade,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSummary {
    pub job: JobId,
    pub kind: JobKind,
    pub command: String,
    pub operator: String,
    /// In seconds since 1970.
    pub started: u64,
    pub finished: Option<u64>,
    /// How many nodes have each status, or are `waiting` or `sent`.
    pub counts: BTreeMap<String, usize>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Ok,
    /// Only in a job that is not over.
    Unfinished,
    Skipped,
    Cancelled,
    Offline,
    Interrupted,
    TimedOut,
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobReport<T> {
    pub job: JobId,
    /// Something matched, and all of it succeeded.
    pub ok: bool,
    pub nodes: BTreeMap<NodeId, NodeResult<T>>,
}

impl<T> JobReport<T> {
    pub fn new(job: JobId, nodes: BTreeMap<NodeId, NodeResult<T>>) -> Self {
        Self {
            job,
            ok: !nodes.is_empty() && nodes.values().all(|node| node.status == Status::Ok),
            nodes,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeResult<T> {
    pub status: Status,
    /// Why it has that status, where the rest does not tell.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: Option<String>,
    /// The node has not been heard from. Its own result replaces this one if it returns.
    #[serde(default, skip_serializing_if = "is_default")]
    pub provisional: bool,
    #[serde(flatten)]
    pub details: T,
}

/// A result of any kind, as it is stored.
pub type Record = NodeResult<serde_json::Map<String, serde_json::Value>>;

impl<T: Default> NodeResult<T> {
    pub fn bare(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: Some(message.into()), ..Self::default() }
    }
}

impl<T: Serialize> NodeResult<T> {
    /// The same result with its details in another form. What that form lacks is left at its default.
    pub fn recast<U: DeserializeOwned + Default>(&self) -> NodeResult<U> {
        let details = serde_json::to_value(&self.details)
            .and_then(serde_json::from_value)
            .unwrap_or_default();
        NodeResult {
            status: self.status,
            message: self.message.clone(),
            provisional: self.provisional,
            details,
        }
    }

    pub fn to_record(&self) -> Record {
        self.recast()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Output {
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    /// The exact bytes, where they are not UTF-8.
    #[serde(skip_serializing_if = "is_default")]
    pub stdout_base64: Option<Bytes>,
    #[serde(skip_serializing_if = "is_default")]
    pub stderr_base64: Option<Bytes>,
    /// How many bytes the two streams had in all, and how many were dropped from their starts.
    #[serde(skip_serializing_if = "is_default")]
    pub size: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub cut: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gathered {
    pub facts: Option<saltern_common::facts::Facts>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Copied {
    pub sha256: Option<Hash>,
    pub mode: Option<Mode>,
    /// Where the command line has put it.
    pub path: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Applied {
    pub changed: usize,
    pub failed: usize,
    pub resources: Vec<ResourceReport>,
    /// Resources that its last catalog had and this one does not. The machine keeps them.
    #[serde(skip_serializing_if = "is_default")]
    pub released: Vec<String>,
}

impl NodeResult<Applied> {
    pub fn applied(resources: Vec<ResourceReport>, cancelled: bool) -> Self {
        let count =
            |outcome| resources.iter().filter(|resource| resource.status == outcome).count();
        let (changed, failed) = (count(Outcome::Changed), count(Outcome::Failed));
        let status = match failed {
            _ if cancelled => Status::Cancelled,
            0 => Status::Ok,
            _ => Status::Failed,
        };
        Self {
            status,
            details: Applied { changed, failed, resources, released: Vec::new() },
            ..Self::default()
        }
    }

    /// Without the resources that were as wanted.
    pub fn eventful(&self) -> Self {
        let resources = self
            .details
            .resources
            .iter()
            .filter(|it| it.status != Outcome::Unchanged)
            .cloned()
            .collect();
        let details = Applied { resources, released: Vec::new(), ..self.details };
        Self { message: self.message.clone(), details, ..*self }
    }
}
