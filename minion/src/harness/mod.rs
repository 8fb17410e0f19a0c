//! Runs a catalog. Dry runs, order, retries, redaction and reports live here, so that no resource
//! can forget them.

mod backup;
mod memory;
mod pass;
mod resource;
mod run;
mod spool;

use std::fs::File;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use saltern_common::catalog::Catalog;
use saltern_common::durable;
use saltern_common::report::ResourceReport;
use saltern_common::wire::{Phase, Progress};
use tokio_util::sync::CancellationToken;

pub(crate) use self::pass::LARGEST_DIFFED_FILE;
use self::pass::Pass;
pub(crate) use self::resource::{Cue, Lane, Resource, Step, Texts, Unknowable};
pub(crate) use self::run::{Deferred, Run};
pub use self::spool::{Source, Spool};
use crate::Host;

pub struct Engine {
    pub host: Host,
    /// What a stage phase has left for the commit.
    staged: Mutex<Option<Spool>>,
}

impl Engine {
    pub fn new(host: Host) -> Self {
        Self { host, staged: Mutex::new(None) }
    }

    /// Blocks, and must be called from a blocking thread of a Tokio runtime.
    pub fn run(
        &self,
        catalog: &Catalog,
        phase: Phase,
        source: &dyn Source,
        progress: &dyn Fn(Progress),
        cancel: CancellationToken,
    ) -> Result<Vec<ResourceReport>> {
        let host = Host { cancel, ..self.host.clone() };
        for (position, resource) in catalog.resources.iter().enumerate() {
            let mut edges = resource
                .needs
                .iter()
                .chain(&resource.watches)
                .chain(resource.gates.iter().flatten());
            ensure!(
                edges.all(|edge| *edge < position),
                "{} is out of order in the catalog",
                resource.id
            );
        }
        let fresh = || Spool::new(self.spool_folder());
        if phase == Phase::Preview {
            return Pass::new(catalog, Run::new(&host, phase, source, fresh(), progress)?).finish();
        }
        let _turn = self.wait_for_turn(progress)?;
        let spool = self.staged.lock().take().unwrap_or_else(fresh);
        let pass = Pass::new(catalog, Run::new(&host, phase, source, spool, progress)?);
        if phase == Phase::Commit {
            return pass.finish();
        }
        let (spool, failures) = pass.stage_only();
        *self.staged.lock() = Some(spool);
        Ok(failures)
    }

    /// Removes content that a killed minion had fetched.
    pub(crate) fn discard_leftovers(&self) -> Result<()> {
        durable::if_found(std::fs::remove_dir_all(self.spool_folder()))?;
        Ok(())
    }

    fn spool_folder(&self) -> std::path::PathBuf {
        self.host.data_dir.join("spool")
    }

    fn wait_for_turn(&self, progress: &dyn Fn(Progress)) -> Result<File> {
        durable::private_folder(&self.host.data_dir)?;
        let path = self.host.data_dir.join("apply.lock");
        let lock =
            File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
        if lock.try_lock().is_err() {
            progress(Progress::Queued);
            lock.lock()?;
        }
        Ok(lock)
    }
}
