//! What a source of machines has to provide.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail};
use async_trait::async_trait;
use saltern_common::{Hash, InstanceId};

use crate::model::{Desired, Instance, Launch, Observed, Rule};

/// Whose machines these are. Two projects of one name still have two masters.
#[derive(Clone, Debug)]
pub struct Owner {
    pub cluster: String,
    pub master: Hash,
}

/// All that a new node needs to find its master and be let in.
#[derive(Clone, Debug)]
pub struct Bootstrap {
    pub master_address: String,
    pub master_fingerprint: Hash,
    pub token: String,
    pub minion: Option<MinionDownload>,
}

#[derive(Clone, Debug)]
pub struct MinionDownload {
    pub url: String,
    pub sha256: Hash,
}

impl Bootstrap {
    /// The start of the minion's TOML file. The provider adds the instance's ID.
    pub fn minion_settings(&self) -> String {
        let line =
            |(key, value): (&str, &str)| format!("{key} = {}\n", serde_json::Value::from(value));
        let fingerprint = self.master_fingerprint.to_string();
        [
            ("master", &*self.master_address),
            ("master_fingerprint", &fingerprint),
            ("token", &self.token),
        ]
        .map(line)
        .concat()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    /// The provider said no, so nothing was made.
    #[error(transparent)]
    Refused(anyhow::Error),
    /// Machines may or may not have been made.
    #[error(transparent)]
    Unsure(#[from] anyhow::Error),
}

#[async_trait]
pub trait Provider: Send + Sync {
    /// Where the machines are, such as a region and a network. It may not change while there are any.
    fn place(&self) -> String;

    /// How long a new instance may be missing from a listing.
    fn listing_lag(&self) -> Duration;

    fn desired(&self) -> Desired;

    /// All that has the owner's tags, and any of `known` that has lost them.
    async fn observe(&self, known: &[Instance]) -> Result<Observed>;

    /// Something of another master's cluster that has this one's name.
    async fn namesake(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// The exact request for a launch. It calls nothing that changes anything.
    async fn draft(
        &self,
        pool: &str,
        bootstrap: &Bootstrap,
        firewall: Option<&str>,
    ) -> Result<serde_json::Value>;

    /// Gives the same instances however often it is called with one launch. They may be fewer than asked for.
    async fn launch(&self, launch: &Launch) -> Result<Vec<Instance>, LaunchError>;

    async fn start(&self, instances: &[InstanceId]) -> Result<()>;

    /// Returns when they are gone.
    async fn terminate(&self, instances: &[InstanceId]) -> Result<()>;

    /// The last things that a machine printed as it booted.
    async fn console(&self, instance: &InstanceId) -> Result<String>;

    /// The processor that a pool's nodes have, if they are given a minion to download.
    async fn architecture(&self, _pool: &str) -> Result<Option<String>> {
        Ok(None)
    }

    /// Makes a firewall that allows nothing, and gives its ID.
    async fn create_firewall(&self) -> Result<String> {
        bail!("this provider has no firewall")
    }

    async fn change_firewall(
        &self,
        _id: &str,
        _allow: &BTreeSet<Rule>,
        _revoke: &[String],
    ) -> Result<()> {
        bail!("this provider has no firewall")
    }

    async fn delete_firewall(&self, _id: &str) -> Result<()> {
        bail!("this provider has no firewall")
    }
}
