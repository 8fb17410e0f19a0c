//! The record of what an archive put where.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Result;
use saltern_common::values::AbsPath;
use saltern_common::{Hash, durable};
use serde::{Deserialize, Serialize};

use crate::Host;
use crate::disk::Entry;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// Missing while files are being moved in.
    pub origin: Option<Origin>,
    pub entries: BTreeMap<String, Kind>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub hash: Hash,
    pub strip_components: u8,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Folder,
    Link(PathBuf),
    File { hash: Hash, stamp: Stamp },
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    mode: u32,
    size: u64,
    /// No program can set this time, so while it is the same the content is too.
    changed: (i64, i64),
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        Self {
            mode: metadata.mode(),
            size: metadata.len(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

impl Kind {
    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder)
    }

    pub fn stamp(&mut self, metadata: &Metadata) {
        if let Self::File { stamp, .. } = self {
            *stamp = Stamp::of(metadata);
        }
    }

    pub fn matches(&self, entry: Option<Entry>) -> Result<bool> {
        let Some(entry) = entry else { return Ok(false) };
        Ok(match self {
            Self::Folder => entry.metadata.is_dir(),
            Self::Link(target) => {
                entry.place.path().read_link().is_ok_and(|found| found == *target)
            }
            Self::File { hash, stamp } => {
                let now = Stamp::of(&entry.metadata);
                (now.mode, now.size) == (stamp.mode, stamp.size)
                    && (now.changed == stamp.changed
                        || Hash::of_reader(entry.reader()?)?.0 == *hash)
            }
        })
    }
}

impl Manifest {
    fn file(host: &Host, target: &AbsPath) -> PathBuf {
        host.data_dir.join("archives").join(format!("{}.json", Hash::of(target.as_str())))
    }

    pub fn load(host: &Host, target: &AbsPath) -> Result<Option<Self>> {
        durable::read_json(&Self::file(host, target))
    }

    pub fn save(&self, host: &Host, target: &AbsPath) -> Result<()> {
        durable::write_json(&Self::file(host, target), self)
    }

    pub fn forget(host: &Host, target: &AbsPath) -> Result<()> {
        Ok(std::fs::remove_file(Self::file(host, target))?)
    }
}
