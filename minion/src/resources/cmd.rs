use anyhow::Result;
use saltern_common::resources::Cmd;
use saltern_common::values::Command;

use crate::Host;
use crate::harness::{Cue, Resource, Run, Step};
use crate::process::Process;

pub struct Found {
    /// What `creates` and `unless` say, if there is either.
    done: Option<bool>,
    /// What `onlyif` says.
    allowed: bool,
}

fn process<'a>(cmd: &Cmd, command: &Command, host: &'a Host) -> Process<'a> {
    Process::new(host, command.argv())
        .user(cmd.user.as_ref())
        .cwd(cmd.cwd.as_ref())
        .env(&cmd.env)
        .timeout(cmd.timeout)
}

impl Resource for Cmd {
    type Found = Found;
    type Action = ();

    fn observe(&self, run: &mut Run) -> Result<Found> {
        let succeeds =
            |guard| process(self, guard, run.host).finish().map(|ran| ran.exit_code == 0);
        let mut done =
            self.creates.as_ref().map(|path| run.host.locate(path).try_exists()).transpose()?;
        if let Some(unless) = self.unless.as_ref().filter(|_| done != Some(true)) {
            done = Some(succeeds(unless)?);
        }
        Ok(Found { done, allowed: self.onlyif.as_ref().map_or(Ok(true), succeeds)? })
    }

    fn diff(&self, found: &Found, cue: Cue) -> Result<Vec<Step<()>>> {
        let due = (cue.watching && cue.triggered) || !found.done.unwrap_or(cue.watching);
        let first_line = || self.run.to_string().lines().next().unwrap_or_default().to_owned();
        Ok(Vec::from_iter(
            (due && found.allowed)
                .then(|| Step::new((), "run").to(first_line()).disrupting(self.disrupts)),
        ))
    }

    fn apply(&self, _: Found, _: Vec<()>, run: &mut Run) -> Result<()> {
        run.announce();
        let output = process(self, &self.run, run.host).succeed()?;
        if !run.sensitive && !output.trim().is_empty() {
            run.note = Some(crate::process::last_lines(&output));
        }
        Ok(())
    }
}
