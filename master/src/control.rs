//! What the command line and the master say to each other: one request to a connection, any number
//! of events, then the answer. The answers are also what `--json` prints.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use saltern_common::content::Content;
use saltern_common::report::{Outcome, ResourceReport};
use saltern_common::values::{Bytes, Period, is_default};
use saltern_common::wire::Run;
use saltern_common::{Hash, InstanceId, JobId, NodeId};
use saltern_compile::Diagnostics;
use saltern_compile::target::Target;
use serde::{Deserialize, Serialize};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const LOCK_FILE: &str = "master.lock";

/// A socket's path may have only 107 bytes, so it is reached through its folder's descriptor.
pub fn at_socket<T>(
    data_dir: &Path,
    act: impl FnOnce(PathBuf) -> std::io::Result<T>,
) -> std::io::Result<T> {
    let folder = File::open(data_dir)?;
    act(format!("/proc/self/fd/{}/master.sock", folder.as_raw_fd()).into())
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    Info,
    Stop,
    /// Followed by the content that [`Response::Send`] asks for.
    Upload(Revision),
    CheckIdentity {
        revision: Hash,
    },
    Plan {
        revision: Hash,
    },
    Up {
        revision: Hash,
        approved: Vec<saltern_plan::Action>,
    },
    PlanDown {
        revision: Option<Hash>,
    },
    Down {
        revision: Option<Hash>,
        approved: Vec<saltern_plan::Action>,
    },
    Status {
        refresh: bool,
    },
    Outputs,
    Ping {
        target: Target,
        timeout: Period,
    },
    Run {
        target: Target,
        run: Run,
    },
    Facts {
        target: Target,
    },
    Apply {
        revision: Hash,
        target: Target,
        state: Option<String>,
        dry_run: bool,
    },
    Variables {
        revision: Hash,
        node: NodeId,
    },
    Render {
        revision: Hash,
        node: NodeId,
    },
    Keys,
    ChangeKeys {
        change: KeyChange,
        keys: Vec<Hash>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response<T> {
    Event(Event),
    Send(Vec<Hash>),
    Done(T),
    Failed(Failure),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    Invalid(Diagnostics),
    Usage(String),
    Other(String),
}

/// The command was wrong, and nothing was changed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        match error.downcast::<Diagnostics>() {
            Ok(diagnostics) => Self::Invalid(diagnostics),
            Err(error) if error.is::<Usage>() => Self::Usage(format!("{error:#}")),
            Err(error) => Self::Other(format!("{error:#}")),
        }
    }
}

impl Failure {
    pub fn into_error(self) -> anyhow::Error {
        match self {
            Self::Invalid(diagnostics) => diagnostics.into(),
            Self::Usage(why) => Usage(why).into(),
            Self::Other(why) => anyhow::Error::msg(why),
        }
    }
}

/// A project at one moment. Its hash is its name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Revision {
    pub stack: Option<String>,
    pub files: BTreeMap<String, RevisionFile>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RevisionFile {
    pub content: Content,
    #[serde(default, skip_serializing_if = "is_default")]
    pub executable: bool,
}

/// How a master is to listen.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listen {
    /// `None` is loopback, on a port that is chosen once and then kept.
    pub address: Option<SocketAddr>,
    pub serves_minions: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Info {
    pub version: String,
    pub pid: u32,
    pub fingerprint: Hash,
    /// `None` if no master is running.
    pub address: Option<SocketAddr>,
    pub listen: Option<Listen>,
    /// `up` started it, and so may stop it.
    pub background: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Stage { node: NodeId, stage: Stage, detail: Option<String> },
    Resource { node: NodeId, report: ResourceReport },
    Note(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Launching,
    Booting,
    Pending,
    Enrolled,
    Configuring,
    Healthy,
    Drifted,
    Failed,
    Offline,
    Skipped,
    Removing,
    Removed,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Ok,
    Failed,
    Offline,
    TimedOut,
    Interrupted,
    Skipped,
}

/// The word by which JSON has a value of one of the plain enums here.
pub fn word(value: impl Serialize) -> String {
    serde_json::to_value(value)
        .ok()
        .and_then(|word| Some(word.as_str()?.to_owned()))
        .unwrap_or_default()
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
    #[serde(flatten)]
    pub details: T,
}

impl<T: Default> NodeResult<T> {
    pub fn bare(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: Some(message.into()), details: T::default() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    /// The exact bytes, where they are not UTF-8.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stdout_base64: Option<Bytes>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub stderr_base64: Option<Bytes>,
    /// How many bytes were dropped from the start of the two streams.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cut: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gathered {
    pub facts: Option<saltern_common::facts::Facts>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub changed: usize,
    pub failed: usize,
    pub resources: Vec<ResourceReport>,
    /// Resources that its last catalog had and this one does not. The machine keeps them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub released: Vec<String>,
}

impl From<Vec<ResourceReport>> for NodeResult<Applied> {
    fn from(resources: Vec<ResourceReport>) -> Self {
        let count =
            |outcome| resources.iter().filter(|resource| resource.status == outcome).count();
        let (changed, failed) = (count(Outcome::Changed), count(Outcome::Failed));
        let status = if failed == 0 { Status::Ok } else { Status::Failed };
        Self {
            status,
            message: None,
            details: Applied { changed, failed, resources, released: Vec::new() },
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PlanReport {
    pub cluster: String,
    pub provider: String,
    pub actions: Vec<PlanRow>,
    pub notes: Vec<String>,
    /// What an approval of this plan allows to be done to machines.
    pub steps: Vec<saltern_plan::Action>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlanRow {
    pub action: Verb,
    pub kind: String,
    pub name: String,
    pub reason: String,
    /// For a resource: the node that it is on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node: Option<NodeId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub diff: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Create,
    Start,
    Change,
    Restart,
    Unknown,
    Forget,
    Destroy,
}

pub type Outputs = BTreeMap<String, serde_json::Value>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpReport {
    #[serde(flatten)]
    pub job: JobReport<Applied>,
    pub actions: Vec<PlanRow>,
    pub outputs: Outputs,
}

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
    pub revision: Option<Hash>,
    #[serde(flatten)]
    pub health: Health,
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

pub fn now() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
