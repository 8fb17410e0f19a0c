//! One command at a time changes machines. The lock is in memory, so it never outlives its holder.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::daemon::operator::Caller;

#[derive(Default)]
pub struct Operations {
    lock: Arc<Mutex<()>>,
    /// Who had the lock last, in words, and whether that was the master itself.
    holder: parking_lot::Mutex<(String, bool)>,
}

impl Operations {
    pub fn is_idle(&self) -> bool {
        self.lock.try_lock().is_ok()
    }

    fn sign(&self, who: &str, command: &str, is_unasked: bool) {
        let time = humantime::format_rfc3339_seconds(std::time::SystemTime::now());
        let words = format!("{who} began `{command}` at {time}");
        tracing::info!("{words}");
        *self.holder.lock() = (words, is_unasked);
    }

    /// Waits for the master's own work, and tells of another operator's.
    pub async fn wait(&self, caller: &Caller) -> Result<OwnedMutexGuard<()>> {
        if let Ok(guard) = self.lock.clone().try_lock_owned() {
            return Ok(guard);
        }
        match self.holder.lock().clone() {
            (words, true) => caller.note(format!(
                "{words}; waiting for that, which `saltern job list` shows and `job cancel` ends"
            )),
            (words, false) => {
                bail!("{words}, and it is still under way; `saltern status` shows how far it is")
            }
        }
        Ok(self.lock.clone().lock_owned().await)
    }

    pub async fn begin(&self, command: &str, caller: &Caller) -> Result<OwnedMutexGuard<()>> {
        self.wait(caller).await.inspect(|_| self.sign(&caller.name, command, false))
    }

    pub fn begin_unasked(&self, command: &str) -> Result<OwnedMutexGuard<()>> {
        let guard =
            self.lock.clone().try_lock_owned().context("an operator is changing the machines");
        guard.inspect(|_| self.sign("the master", command, true))
    }
}
