use anyhow::{Result, ensure};
use saltern_common::resources::Pkg;

use crate::Host;
use crate::harness::{Cue, Deferred, Lane, Resource, Run, Step};
use crate::packages::{Installed, Operation, Upgrade};

pub enum Found {
    /// There is nothing for the package manager to do.
    Moot,
    One {
        installed: Option<Installed>,
        upgrade: Option<Upgrade>,
        held: bool,
    },
    Upgrades(Vec<Upgrade>),
}

impl Resource for Pkg {
    type Found = Found;
    type Action = Operation;

    fn lane(&self) -> Lane {
        Lane::Packages
    }

    fn skipped_in_sandbox(&self) -> bool {
        self.absent || self.name.is_none()
    }

    fn observe(&self, run: &mut Run) -> Result<Found> {
        let Some(name) = &self.name else {
            return Ok(Found::Upgrades(run.packages.upgrades()?.to_vec()));
        };
        if self.provides.as_ref().is_some_and(|program| Host::has_program(program.as_str())) {
            return Ok(Found::Moot);
        }
        if run.host.sandbox.is_some() {
            if !run.packages.is_supported() {
                run.note = Some("not checked: this machine has neither dpkg nor rpm".to_owned());
            } else {
                ensure!(
                    run.packages.installed(name)?.is_some(),
                    "{name} is not installed on this machine, and a sandbox node installs nothing"
                );
            }
            return Ok(Found::Moot);
        }
        let installed = run.packages.installed(name)?;
        let upgrade = match installed.is_some() && self.wants_latest() {
            true => run
                .packages
                .upgrades()?
                .iter()
                .find(|upgrade| upgrade.name == name.as_str())
                .cloned(),
            false => None,
        };
        Ok(Found::One {
            installed,
            upgrade,
            held: self.hold.is_some() && run.packages.is_held(name)?,
        })
    }

    fn diff(&self, found: &Found, _: Cue) -> Result<Vec<Step<Operation>>> {
        let (name, installed, upgrade, held) = match (found, &self.name) {
            (Found::One { installed, upgrade, held }, Some(name)) => {
                (name, installed, upgrade, *held)
            }
            (Found::Upgrades(upgrades), _) => {
                let step = |it: &Upgrade| {
                    Step::new(Operation::UpgradeAll, format!("upgrade {} to", it.name))
                        .to(&it.version)
                };
                return Ok(upgrades.iter().map(step).collect());
            }
            _ => return Ok(Vec::new()),
        };
        let exact = self.version.as_ref().filter(|_| !self.wants_latest());
        let install = |what| Step::new(Operation::Install(name.clone(), exact.cloned()), what);
        let change = match (installed, exact, upgrade) {
            (Some(old), _, _) if self.absent => old
                .version
                .as_ref()
                .map(|old| Step::new(Operation::Remove(name.clone()), "remove").was(old)),
            (None, _, _) if self.absent => None,
            (None, None, _) => Some(install("install")),
            (None, Some(new), _) => Some(install("install").to(new)),
            (Some(old), Some(new), _) if !old.is(new) => Some(install("version").was(old).to(new)),
            (Some(old), _, Some(new)) => Some(
                Step::new(Operation::Upgrade(name.clone()), "version").was(old).to(&new.version),
            ),
            _ => None,
        };
        // A hold is lifted for a change that the state itself asks for, and then put back.
        let lift = held && (self.hold == Some(false) || change.is_some());
        let hold = self.hold == Some(true) && !self.absent && (!held || lift);
        let lift = lift.then(|| Step::new(Operation::Release(name.clone()), "release"));
        let hold = hold.then(|| Step::new(Operation::Hold(name.clone()), "hold"));
        Ok([lift, change, hold].into_iter().flatten().collect())
    }

    fn apply(&self, _: Found, operations: Vec<Operation>, run: &mut Run) -> Result<()> {
        run.announce();
        run.deferred = Some(Deferred::Packages(operations));
        Ok(())
    }
}
