//! For an incident: alerts, holds, and services' logs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use saltern_common::NodeId;
use saltern_common::wire::{self, Log, Progress};
use saltern_compile::cluster::Alert;
use saltern_compile::target::Target;
use saltern_minion::{Host, Process};

use super::Master;
use super::jobs::record_of;
use super::links::Link;
use super::operator::Caller;
use crate::control::{Event, Happening, Hold, JobReport, NodeResult, Output, word};

impl Master {
    /// Also calls the user's commands for it.
    pub(super) fn alert(self: &Arc<Self>, alert: Alert, node: Option<&NodeId>, detail: String) {
        let happening = Happening::new(&word(alert), node, detail);
        self.announce(happening.clone());
        let master = self.clone();
        tokio::task::spawn_blocking(move || {
            master
                .call_hooks(alert, happening)
                .inspect_err(|error| tracing::warn!("[[on]]: {error:#}"))
        });
    }

    fn call_hooks(
        &self,
        alert: Alert,
        Happening { event, node, mut detail, .. }: Happening,
    ) -> Result<()> {
        let Some(revision) = self.latest_revision()? else { return Ok(()) };
        revision.scrubber.scrub(&mut detail);
        let host = Host::new(self.project_folder().to_owned(), None);
        for hook in revision.project.cluster().on.iter().filter(|it| it.events.contains(&alert)) {
            let mut process = Process::new(&host, hook.run.argv());
            let about = [
                ("SALTERN_EVENT", &*event),
                ("SALTERN_NODE", node.as_ref().map_or("", NodeId::as_str)),
                ("SALTERN_DETAIL", &detail),
            ];
            process
                .command
                .current_dir(self.project_folder())
                .envs(self.environment_for_commands(&revision)?)
                .envs(about);
            process
                .succeed()
                .inspect_err(|error| tracing::warn!("the command for `{event}`: {error:#}"))
                .ok();
        }
        Ok(())
    }

    /// With no `hold`, it releases them. Gives the nodes.
    pub(super) async fn hold(
        self: &Arc<Self>,
        target: &Target,
        hold: Option<Hold>,
    ) -> Result<Vec<NodeId>> {
        let selection =
            self.select(target, &self.fleet(self.latest_revision()?.as_deref())?).await?;
        selection.ensure_all_known()?;
        self.store.set_hold(&selection.nodes, hold.as_ref())?;
        for node in &selection.nodes {
            self.announce(Happening::new(
                if hold.is_some() { "held" } else { "released" },
                Some(node),
                String::new(),
            ));
            tokio::spawn(self.clone().catch_up(node.clone()));
        }
        Ok(selection.nodes)
    }

    /// It is no job, and ends when the caller leaves.
    pub(super) async fn logs(
        self: &Arc<Self>,
        target: &Target,
        log: Log,
        caller: &Caller,
    ) -> Result<JobReport<Output>> {
        let revision = self.latest_revision()?;
        let read = |link: Arc<Link>| {
            let (request, caller, revision) =
                (wire::Request::Log(log.clone()), caller.clone(), revision.clone());
            async move {
                let relay = |progress| {
                    if let Progress::Output(stream, bytes) = progress {
                        let mut text = String::from_utf8_lossy(&bytes.0).into_owned();
                        if let Some(revision) = &revision {
                            revision.scrubber.scrub(&mut text);
                        }
                        caller.tell(Event::Output {
                            node: link.node.clone(),
                            stream,
                            text,
                            size: bytes.0.len() as u64,
                        });
                    }
                };
                tokio::select! {
                    reply = link.request(&request, Duration::from_secs(86_400), relay) => Ok(record_of(reply?, false, revision.as_deref()).recast()),
                    () = caller.left() => Ok(NodeResult::default()),
                }
            }
        };
        let results =
            self.on_each::<NodeResult<Output>, _>(self.targeted(target).await?, read).await?;
        let flat = |(node, outer): (NodeId, NodeResult<NodeResult<Output>>)| match outer.message {
            Some(why) => (node, NodeResult::bare(outer.status, why)),
            None => (node, outer.details),
        };
        Ok(JobReport::new(
            saltern_common::JobId::generate(),
            results.into_iter().map(flat).collect(),
        ))
    }
}
