//! From what a node answered to what is stored and shown. No secret gets past here.

use saltern_common::values::Bytes;
use saltern_common::wire::{Captured, Killed, Ran, Reply};

use crate::cipher::Scrubber;
use crate::control::{Applied, NodeResult, Output, Record, Status};
use crate::daemon::links::NoAnswer;
use crate::daemon::revisions::Loaded;

pub fn record_of(reply: Reply, cancelled: bool, revision: Option<&Loaded>) -> Record {
    let none = Scrubber::default();
    let scrubber = revision.map_or(&none, |revision| &revision.scrubber);
    match reply {
        Reply::Done => Record::default(),
        Reply::Ran(ran) => output(ran, scrubber).to_record(),
        Reply::Applied { .. } => applied(reply, cancelled, scrubber).eventful().to_record(),
        other => without_details(other, cancelled, scrubber),
    }
}

pub fn applied(reply: Reply, was_cancelled: bool, scrubber: &Scrubber) -> NodeResult<Applied> {
    match reply {
        Reply::Applied { mut reports, cancelled } => {
            reports.iter_mut().for_each(|report| scrubber.scrub_report(report));
            NodeResult::applied(reports, cancelled)
        }
        other => without_details(other, was_cancelled, scrubber),
    }
}

fn without_details<T: Default>(
    reply: Reply,
    cancelled: bool,
    scrubber: &Scrubber,
) -> NodeResult<T> {
    match reply {
        Reply::Interrupted => {
            NodeResult::bare(Status::Interrupted, "its minion ended while the job was under way")
        }
        Reply::NeverStarted if cancelled => {
            NodeResult::bare(Status::Cancelled, "it was not started")
        }
        Reply::NeverStarted => NodeResult::bare(Status::Skipped, "the job never reached it"),
        Reply::Failed(mut why) => {
            scrubber.scrub(&mut why);
            NodeResult::bare(Status::Failed, why)
        }
        _ => NoAnswer::unexpected().into(),
    }
}

fn output(ran: Ran, scrubber: &Scrubber) -> NodeResult<Output> {
    let cut = ran.stdout.cut.saturating_add(ran.stderr.cut);
    let size = cut.saturating_add((ran.stdout.bytes.0.len() + ran.stderr.bytes.0.len()) as u64);
    let text = |Captured { bytes: Bytes(bytes), .. }| {
        let mut text = String::from_utf8_lossy(&bytes).into_owned();
        let exact =
            (text.as_bytes() != bytes && !scrubber.finds_secret_in(&text)).then_some(Bytes(bytes));
        scrubber.scrub(&mut text);
        (text, exact)
    };
    let ((stdout, stdout_base64), (stderr, stderr_base64)) = (text(ran.stdout), text(ran.stderr));
    let (status, message) = match (ran.killed, ran.exit_code) {
        (Some(Killed::After(timeout)), _) => {
            (Status::TimedOut, Some(format!("it was killed after {timeout}")))
        }
        (Some(Killed::Cancelled), _) => (Status::Cancelled, None),
        (None, 0) => (Status::Ok, None),
        (None, _) => (Status::Failed, None),
    };
    let details = Output {
        exit_code: Some(ran.exit_code),
        stdout,
        stderr,
        stdout_base64,
        stderr_base64,
        size,
        cut,
    };
    NodeResult { status, message, provisional: false, details }
}
