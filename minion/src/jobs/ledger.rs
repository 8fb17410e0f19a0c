//! A file for each job: made before it starts, given its result, and kept until the master has that.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use saltern_common::wire::Reply;
use saltern_common::{JobId, durable};
use serde::{Deserialize, Serialize};

/// The master never sends a job again once it has said to forget it. This many are known all the same.
const MOST_FORGOTTEN: usize = 2000;
/// As many as fit in a hello. The rest are named the next time.
const MOST_LISTED: usize = 1000;
const FORGOTTEN: &str = "done";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// An empty file, which even a full disk has room for: the job may be the one that clears it.
    Started,
    /// From this boot of the machine.
    Rebooting(String),
    Finished(Reply),
    Forgotten,
}

pub struct Ledger {
    folder: PathBuf,
    forgotten: AtomicUsize,
}

impl Ledger {
    pub fn open(folder: PathBuf) -> Result<Self> {
        durable::private_folder(&folder)?;
        Ok(Self { folder, forgotten: AtomicUsize::new(0) })
    }

    fn path(&self, id: &JobId) -> PathBuf {
        self.folder.join(id.as_str())
    }

    pub fn read(&self, id: &JobId) -> Result<Option<Entry>> {
        Ok(match durable::read(&self.path(id))? {
            Some(bytes) => Some(serde_json::from_slice(&bytes).unwrap_or(Entry::Started)),
            None => self.path(id).with_extension(FORGOTTEN).exists().then_some(Entry::Forgotten),
        })
    }

    pub fn write(&self, id: &JobId, entry: &Entry) -> Result<()> {
        match entry {
            Entry::Started => File::create_new(self.path(id))
                .and_then(|_| File::open(&self.folder)?.sync_all())
                .context("the job was not started, since the node cannot record that"),
            _ => durable::write_json(&self.path(id), entry),
        }
    }

    pub fn forget(&self, id: &JobId) -> Result<()> {
        let tombstone = self.path(id).with_extension(FORGOTTEN);
        if durable::if_found(fs::rename(self.path(id), &tombstone))?.is_some() {
            File::create(tombstone)?;
        }
        if self.forgotten.fetch_add(1, Ordering::Relaxed).is_multiple_of(100) {
            // IDs sort by age.
            let forgotten = self.names()?.into_iter().filter(|name| name.ends_with(FORGOTTEN));
            forgotten
                .rev()
                .skip(MOST_FORGOTTEN)
                .try_for_each(|name| fs::remove_file(self.folder.join(name)))?;
        }
        Ok(())
    }

    pub fn kept(&self) -> Result<Vec<JobId>> {
        Ok(self.names()?.iter().filter_map(|name| name.parse().ok()).take(MOST_LISTED).collect())
    }

    fn names(&self) -> Result<Vec<String>> {
        let mut names: Vec<_> = self
            .folder
            .read_dir()?
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        names.sort();
        Ok(names)
    }
}
