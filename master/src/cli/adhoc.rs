//! `ping`, `run` and `facts`.

use anyhow::{Result, ensure};
use saltern_common::values::{Command, Period};
use saltern_common::wire::Run;
use saltern_compile::target::Target;
use serde::de::DeserializeOwned;

use super::Exit;
use super::client::Client;
use super::show::{self, Printer};
use super::workspace::Workspace;
use crate::control::{Gathered, JobReport, Output, Request, Usage};

async fn on_nodes<T: DeserializeOwned>(
    workspace: &Workspace,
    target: &Target,
    request: Request,
) -> Result<JobReport<T>> {
    let report: JobReport<T> =
        Client::of_running(workspace).follow(request, |event| show::note_only(&event)).await?;
    if report.nodes.is_empty() {
        show::no_match(target);
    }
    Ok(report)
}

pub async fn ping(
    workspace: &Workspace,
    target: Target,
    timeout: Period,
    printer: Printer,
) -> Result<Exit> {
    let report: JobReport<Output> =
        on_nodes(workspace, &target, Request::Ping { target: target.clone(), timeout }).await?;
    printer.answer(&report, show::outputs_of_nodes);
    Ok(Exit::of(report.ok))
}

pub async fn run(
    workspace: &Workspace,
    target: Target,
    timeout: Period,
    mut words: Vec<String>,
    printer: Printer,
) -> Result<Exit> {
    let command =
        if words.len() == 1 { Command::Shell(words.remove(0)) } else { Command::Exec(words) };
    ensure!(!command.to_string().trim().is_empty(), Usage("the command is empty".to_owned()));
    let report: JobReport<Output> = on_nodes(
        workspace,
        &target,
        Request::Run { target: target.clone(), run: Run { command, timeout } },
    )
    .await?;
    printer.answer(&report, show::outputs_of_nodes);
    Ok(Exit::of(report.ok))
}

pub async fn facts(
    workspace: &Workspace,
    target: Target,
    path: Option<String>,
    printer: Printer,
) -> Result<Exit> {
    let report: JobReport<Gathered> =
        on_nodes(workspace, &target, Request::Facts { target: target.clone() }).await?;
    printer.answer(&report, |report| {
        show::facts(report, path.as_deref().map(|path| path.trim_start_matches("facts.")))
    });
    Ok(Exit::of(report.ok))
}
