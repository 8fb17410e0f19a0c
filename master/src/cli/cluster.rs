//! `plan`, `up` and `down`.

use anyhow::{Result, bail, ensure};
use saltern_common::Hash;
use serde_json::json;

use super::client::Client;
use super::show::{self, Printer, Progress};
use super::workspace::Workspace;
use super::{Exit, master};
use crate::control::{Info, KeyList, KeyState, PlanReport, Request, UpReport, Usage, Verb};
use crate::providers;

pub async fn plan(workspace: &Workspace, exit_code: bool, printer: Printer) -> Result<Exit> {
    let snapshot = workspace.snapshot()?;
    show::warnings(&workspace.checked(&snapshot)?.1);
    let client = Client::of_any(workspace).await?;
    let plan: PlanReport =
        client.ask(Request::Plan { revision: client.upload(&snapshot).await? }).await?;
    printer.answer(&plan, show::plan);
    Ok(if exit_code && !plan.actions.is_empty() { Exit::ChangesPending } else { Exit::Success })
}

pub async fn up(
    workspace: &Workspace,
    yes: bool,
    allow_destroy: bool,
    printer: Printer,
) -> Result<Exit> {
    let snapshot = workspace.snapshot()?;
    let (project, warnings) = workspace.checked(&snapshot)?;
    show::warnings(&warnings);
    // A master that listens the old way must first have its say on a change of name or provider.
    let revision = {
        let client = Client::of_any(workspace).await?;
        let revision = client.upload(&snapshot).await?;
        let () = client.ask(Request::CheckIdentity { revision }).await?;
        client.close().await;
        revision
    };
    let started = master::ensure_running(workspace, providers::listen(&project)).await?;
    let client = Client::of_running(workspace);
    let plan = match approved_plan(&client, revision, yes, allow_destroy, printer).await {
        Err(error) if started => return master::shut_down(workspace).await.and(Err(error)),
        plan => plan?,
    };
    let mut progress = Progress::new(false);
    let report: UpReport = client
        .follow(Request::Up { revision, approved: plan.steps }, |event| progress.show(event))
        .await?;
    let took = progress.finish();
    printer.answer(&report, |report| show::up(report, &plan.cluster, took));
    Ok(Exit::of(report.job.ok))
}

async fn approved_plan(
    client: &Client<'_>,
    revision: Hash,
    yes: bool,
    allow_destroy: bool,
    printer: Printer,
) -> Result<PlanReport> {
    let plan: PlanReport = client.ask(Request::Plan { revision }).await?;
    printer.aside(&show::plan(&plan));
    let doomed: Vec<_> = plan
        .actions
        .iter()
        .filter(|row| row.action == Verb::Destroy && row.kind == "node")
        .map(|row| row.name.as_str())
        .collect();
    if yes {
        let refusal = || {
            Usage(format!(
                "this would remove {}; to allow that with --yes, add --allow-destroy",
                show::fold_names(&doomed)
            ))
        };
        ensure!(doomed.is_empty() || allow_destroy, refusal());
    } else if !plan.actions.is_empty() || !show::can_ask() {
        show::confirm("Go ahead?")?;
    }
    Ok(plan)
}

pub async fn down(workspace: &Workspace, yes: bool, printer: Printer) -> Result<Exit> {
    let client = Client::of_any(workspace).await?;
    // Broken files must not keep a cluster running.
    let usable = workspace.snapshot().and_then(|snapshot| {
        providers::check_complete(&workspace.project(&snapshot)?).unless_errors(snapshot)
    });
    let revision = match &usable {
        Ok(snapshot) => Some(client.upload(snapshot).await?),
        Err(_) => None,
    };
    let plan =
        match (client.ask::<Option<PlanReport>>(Request::PlanDown { revision }).await?, usable) {
            (Some(plan), _) => plan,
            (None, Err(problems)) => bail!(problems),
            (None, Ok(_)) => PlanReport::default(),
        };
    if !plan.actions.is_empty() {
        printer.aside(&show::plan(&plan));
        if !yes {
            show::confirm("Remove all of this, with the data on it?")?;
        }
    }
    let mut progress = Progress::new(false);
    let () = client
        .follow(Request::Down { revision, approved: plan.steps }, |event| progress.show(event))
        .await?;
    progress.finish();

    let (info, keys): (Info, KeyList) =
        (client.ask(Request::Info).await?, client.ask(Request::Keys).await?);
    let others = keys.keys.iter().filter(|key| key.state == KeyState::Accepted).count();
    if info.background && others == 0 {
        master::shut_down(workspace).await?;
    }
    printer.answer(&json!({"ok": true, "actions": plan.actions}), |_| {
        let done = if plan.actions.is_empty() {
            "There was nothing to remove.".to_owned()
        } else {
            format!("{} is down.", plan.cluster)
        };
        match info.background && others > 0 {
            true => format!(
                "{done} The master keeps running for {}; `saltern master stop` stops it.",
                show::count(others, "other node")
            ),
            false => done,
        }
    });
    Ok(Exit::Success)
}
