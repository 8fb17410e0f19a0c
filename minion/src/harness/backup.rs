//! Copies of replaced files, bounded in size and number.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::time::SystemTime;

use anyhow::{Context, Result};
use saltern_common::durable;

use crate::Host;
use crate::disk::Entry;

const LARGEST: u64 = 16 << 20;

/// Keeps the last `keep` versions as `backups/PATH/TIME` in the minion's folder.
pub fn keep(host: &Host, old: &Entry, keep: u8) -> Result<()> {
    if keep == 0 || old.file.is_none() || old.metadata.len() > LARGEST {
        return Ok(());
    }
    let path = old.place.real_path();
    let folder = host.data_dir.join("backups").join(host.relative(&path));
    let copy = || {
        durable::private_folder(&folder)?;
        let name = humantime::format_rfc3339_nanos(SystemTime::now()).to_string();
        let mut copy =
            OpenOptions::new().write(true).create_new(true).mode(0o600).open(folder.join(name))?;
        std::io::copy(&mut old.reader()?, &mut copy)?;
        let mut versions: Vec<_> =
            folder.read_dir()?.flatten().map(|it| it.path()).filter(|it| it.is_file()).collect();
        versions.sort();
        versions.iter().rev().skip(keep.into()).try_for_each(fs::remove_file)?;
        anyhow::Ok(())
    };
    copy().with_context(|| format!("cannot back up {}", path.display()))
}
