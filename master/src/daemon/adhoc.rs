//! `ping`, `run` and `facts`: one request to each node that a target matches.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use saltern_common::facts::Facts;
use saltern_common::values::{Bytes, Period};
use saltern_common::wire::{Captured, Ran, Reply, Request, Run, Task};
use saltern_common::{JobId, NodeId};
use saltern_compile::Fleet;
use saltern_compile::target::Target;

use super::Master;
use super::links::{Link, NoAnswer};
use super::operator::Caller;
use crate::control::{Gathered, JobReport, NodeResult, Output, Status};

/// After the master starts, minions take this long to notice and come back.
const RETURN_TIME: Duration = Duration::from_secs(7);
const FACTS_TIMEOUT: Duration = Duration::from_secs(30);
/// The minion enforces a command's time limit; this is for its answer to arrive.
const GRACE: Duration = Duration::from_secs(30);
/// How much of each stream a job's record keeps.
const RECORDED_OUTPUT: usize = 64 << 10;

/// The nodes that match, and the IDs that the target spells out and that no node has.
pub struct Selection {
    pub nodes: Vec<NodeId>,
    unknown: Vec<NodeId>,
}

impl Selection {
    /// A slip in one name of a list must not pass for success.
    pub fn report<T: Default>(
        self,
        job: JobId,
        mut results: BTreeMap<NodeId, NodeResult<T>>,
    ) -> JobReport<T> {
        if !results.is_empty() {
            results.extend(
                self.unknown.into_iter().map(|id| {
                    (id, NodeResult::bare(Status::Offline, "no accepted node has this ID"))
                }),
            );
        }
        JobReport::new(job, results)
    }
}

impl Master {
    pub(super) async fn select(&self, target: &Target, fleet: &Fleet) -> Result<Selection> {
        let mut nodes = Vec::new();
        let reads_facts = target.reads_facts();
        for member in fleet.members() {
            let facts = if reads_facts {
                self.store.facts(&member.id)?.map(serde_json::to_value).transpose()?
            } else {
                None
            };
            nodes.extend(target.matches(member, facts.as_ref()).then(|| member.id.clone()));
        }
        self.let_return(&nodes).await;
        let unknown = target
            .named()
            .into_iter()
            .filter_map(|id| id.parse().ok())
            .filter(|id| fleet.member(id).is_none());
        Ok(Selection { nodes, unknown: unknown.collect() })
    }

    /// Right after the master starts, a node that is not connected is more likely on its way than down.
    pub(super) async fn let_return(&self, nodes: &[NodeId]) {
        if let Some(listening) = self.listening.get().filter(|it| it.since.elapsed() < RETURN_TIME)
        {
            let was_here = |node: &&NodeId| {
                self.store
                    .accepted_key(node)
                    .is_ok_and(|key| key.is_some_and(|key| key.first_seen <= listening.started))
            };
            self.links
                .wait_for(
                    nodes.iter().filter(was_here).collect(),
                    (listening.since + RETURN_TIME).into(),
                )
                .await;
        }
    }

    async fn on_each<T, F>(
        self: &Arc<Self>,
        target: &Target,
        job: JobId,
        ask: impl Fn(Arc<Link>) -> F,
    ) -> Result<JobReport<T>>
    where
        T: Default + Send + 'static,
        F: Future<Output = Result<NodeResult<T>, NoAnswer>> + Send + 'static,
    {
        let selection =
            self.select(target, &self.fleet(self.latest_revision()?.as_deref())?).await?;
        let asked: Vec<_> = selection
            .nodes
            .iter()
            .map(|node| self.links.reach(node).map(|link| tokio::spawn(ask(link))))
            .collect();
        let mut results = BTreeMap::new();
        for (node, asked) in selection.nodes.iter().zip(asked) {
            let answer = match asked {
                Ok(task) => task.await?,
                Err(offline) => Err(offline),
            };
            results.insert(node.clone(), answer.unwrap_or_else(NodeResult::from));
        }
        Ok(selection.report(job, results))
    }

    /// A ping has no effect, so it is not recorded.
    pub(super) async fn ping(
        self: &Arc<Self>,
        target: &Target,
        timeout: Period,
    ) -> Result<JobReport<Output>> {
        let ping = |link: Arc<Link>| async move {
            match link.request(&Request::Ping, timeout.0, drop).await? {
                Reply::Pong => Ok(NodeResult {
                    details: Output { exit_code: Some(0), ..Output::default() },
                    ..NodeResult::default()
                }),
                _ => Err(NoAnswer::unexpected()),
            }
        };
        self.on_each(target, JobId::generate(), ping).await
    }

    pub(super) async fn facts(self: &Arc<Self>, target: &Target) -> Result<JobReport<Gathered>> {
        let gather = |link: Arc<Link>| {
            let master = self.clone();
            async move {
                Ok(NodeResult {
                    details: Gathered { facts: Some(master.fresh_facts(&link).await?) },
                    ..NodeResult::default()
                })
            }
        };
        self.on_each(target, JobId::generate(), gather).await
    }

    pub(super) async fn fresh_facts(&self, link: &Link) -> Result<Facts, NoAnswer> {
        let Reply::Facts(facts) = link.request(&Request::Facts, FACTS_TIMEOUT, drop).await? else {
            return Err(NoAnswer::unexpected());
        };
        if serde_json::to_vec(&facts)
            .map_or(true, |json| json.len() > saltern_common::frame::HELLO_LIMIT)
        {
            return Err(NoAnswer(
                Status::Failed,
                "its facts are over the limit on size".to_owned(),
            ));
        }
        self.store.saw(&link.node, link.connection.remote_address().ip().to_canonical(), &facts)?;
        Ok(*facts)
    }

    pub(super) async fn run(
        self: &Arc<Self>,
        target: &Target,
        run: Run,
        caller: &Caller,
    ) -> Result<JobReport<Output>> {
        let revision = self.latest_revision()?;
        let recorded = |text: &str| {
            let mut text = text.to_owned();
            revision.iter().for_each(|revision| revision.scrubber.scrub(&mut text));
            text.split_off(text.ceil_char_boundary(text.len().saturating_sub(RECORDED_OUTPUT)))
        };
        let job = JobId::generate();
        self.store.add_job(
            &job,
            &caller.name,
            &recorded(&format!("run {target} -- {}", run.command)),
        )?;
        let timeout = run.timeout;
        let request = Arc::new(Request::Job { id: job.clone(), task: Task::Run(run) });
        let run = |link: Arc<Link>| {
            let request = request.clone();
            async move {
                match link.request(&request, timeout.0 + GRACE, drop).await? {
                    Reply::Ran(ran) => Ok(result_of(ran, timeout)),
                    _ => Err(NoAnswer::unexpected()),
                }
            }
        };
        let report = self.on_each(target, job, run).await?;
        let record = |result: &NodeResult<Output>| {
            let (stdout, stderr) =
                (recorded(&result.details.stdout), recorded(&result.details.stderr));
            let details =
                Output { exit_code: result.details.exit_code, stdout, stderr, ..Output::default() };
            NodeResult {
                status: result.status,
                message: result.message.as_deref().map(recorded),
                details,
            }
        };
        self.record_results(
            &report.job,
            &report.nodes.iter().map(|(node, result)| (node.clone(), record(result))).collect(),
            caller,
        );
        Ok(report)
    }

    /// The work is done, so the operator gets its results even if the store cannot take them.
    pub(super) fn record_results(
        &self,
        job: &JobId,
        results: &BTreeMap<NodeId, impl serde::Serialize>,
        caller: &Caller,
    ) {
        if let Err(error) = self.store.add_results(job, results) {
            tracing::warn!("the results of {job} are not recorded: {error:#}");
            caller.tell(crate::control::Event::Note(format!(
                "the results are not recorded: {error:#}"
            )));
        }
    }
}

fn result_of(ran: Ran, timeout: Period) -> NodeResult<Output> {
    let cut = ran.stdout.cut.saturating_add(ran.stderr.cut);
    let text = |captured: Captured| match String::from_utf8(captured.bytes.0) {
        Ok(text) => (text, None),
        Err(error) => (
            String::from_utf8_lossy(error.as_bytes()).into_owned(),
            Some(Bytes(error.into_bytes())),
        ),
    };
    let ((stdout, stdout_base64), (stderr, stderr_base64)) = (text(ran.stdout), text(ran.stderr));
    let details = Output {
        exit_code: Some(ran.exit_code),
        stdout,
        stderr,
        stdout_base64,
        stderr_base64,
        cut,
    };
    match (ran.timed_out, ran.exit_code) {
        (true, _) => NodeResult {
            status: Status::TimedOut,
            message: Some(format!("it was killed after {timeout}")),
            details,
        },
        (_, 0) => NodeResult { status: Status::Ok, message: None, details },
        _ => NodeResult { status: Status::Failed, message: None, details },
    }
}
