//! `plan`, `up`, `down` and the `node` commands: one plan, from the instance to the config line.

mod report;
mod rounds;
mod survey;

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use saltern_common::Hash;
use saltern_plan::graph::Graph;

use self::survey::Survey;
use super::Master;
use super::links::Cleanup;
use super::operator::Caller;
use crate::control::{Intent, PlanReport, UpReport};

impl Master {
    pub(super) async fn plan(
        self: &Arc<Self>,
        intent: Intent,
        caller: &Caller,
    ) -> Result<PlanReport> {
        Survey::take(self, intent, caller).await?.preview().await
    }

    pub(super) async fn graph(self: &Arc<Self>, intent: Intent, caller: &Caller) -> Result<Graph> {
        Survey::take(self, intent, caller).await?.graph()
    }

    /// `approved` are the promises of the plan that the operator saw.
    pub(super) async fn carry_out(
        self: &Arc<Self>,
        intent: Intent,
        approved: &[Hash],
        caller: &Caller,
    ) -> Result<UpReport> {
        let _operation = self.begin_operation(&intent.goal.to_string(), caller)?;
        let (survey, approved) =
            (Survey::take(self, intent, caller).await?, HashSet::<_>::from_iter(approved));
        ensure!(
            survey.steps().all(|step| approved.contains(&step.promise())),
            "the cluster has changed since the plan was shown, so nothing was done; run the command again"
        );
        survey.carry_out().await
    }

    fn begin_operation(
        &self,
        command: &str,
        caller: &Caller,
    ) -> Result<Cleanup<impl FnMut() + use<'_>>> {
        let mut operation = self.operation.lock();
        if let Some(other) = &*operation {
            bail!("{other}, and it is still under way; `saltern status` shows how far it is");
        }
        let time = humantime::format_rfc3339_seconds(std::time::SystemTime::now());
        tracing::info!(
            "{}",
            operation.insert(format!("{} began `{command}` at {time}", caller.name))
        );
        Ok(Cleanup(|| *self.operation.lock() = None))
    }
}
