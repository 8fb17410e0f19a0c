use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use saltern_common::resources::Dir;
use wildmatch::WildMatch;

use super::access;
use crate::disk::{Attributes, Folder, TEMPORARY_PREFIX};
use crate::harness::{Cue, Lane, Resource, Run, Step};

pub struct Found {
    folder: Option<(Arc<Folder>, Metadata)>,
    unclaimed: Vec<OsString>,
    wanted: Attributes,
}

pub enum Action {
    Create,
    SetAccess,
    Purge(OsString),
    Remove,
}

impl Resource for Dir {
    type Found = Found;
    type Action = Action;

    fn lane(&self) -> Lane {
        Lane::Files
    }

    fn observe(&self, run: &mut Run) -> Result<Found> {
        let folder = match run.disk.entry(&self.path)? {
            None => None,
            Some(entry) if self.absent && !entry.metadata.is_dir() => {
                bail!("{} is a {}, not a folder", self.path, entry.kind())
            }
            Some(_) => {
                let folder = run.disk.folder(self.path.as_path())?;
                let folder =
                    folder.with_context(|| format!("{} is a link to nothing", self.path))?;
                Some((folder.clone(), folder.metadata()?))
            }
        };
        let unclaimed = match folder.as_ref().zip(self.purge.as_ref()) {
            Some(((folder, _), claimed)) => unclaimed(folder, claimed, &self.exclude)?,
            None => Vec::new(),
        };
        Ok(Found { folder, unclaimed, wanted: run.attributes(&self.access)? })
    }

    fn diff(&self, found: &Found, _: Cue) -> Result<Vec<Step<Action>>> {
        Ok(match &found.folder {
            None if self.absent => Vec::new(),
            None => vec![Step::new(Action::Create, "create")],
            Some(_) if self.absent => vec![Step::new(Action::Remove, "remove")],
            Some((_, metadata)) => {
                let purge = |name: &OsString| {
                    Step::new(Action::Purge(name.clone()), "remove").was(name.display())
                };
                let mut steps =
                    access::differences(&self.access, found.wanted, metadata, || Action::SetAccess);
                steps.extend(found.unclaimed.iter().map(purge));
                steps
            }
        })
    }

    fn apply(&self, found: Found, actions: Vec<Action>, run: &mut Run) -> Result<()> {
        let folder = match found.folder {
            Some((folder, _)) => folder,
            None => run.disk.make_place(&self.path)?.make_private_folder()?,
        };
        for action in actions {
            match action {
                Action::Remove => return run.remove(&self.path),
                Action::Create => {
                    let mode = found.wanted.mode.or(Some(0o755));
                    Attributes { mode, ..found.wanted }.set_on(&File::open(folder.path())?)?;
                }
                Action::SetAccess => found.wanted.set_on(&File::open(folder.path())?)?,
                Action::Purge(name) => {
                    run.disk.forget();
                    folder.place(name).clear()?;
                }
            }
        }
        run.disk.touch(&folder)
    }
}

fn unclaimed(folder: &Folder, claimed: &[String], exclude: &[String]) -> Result<Vec<OsString>> {
    let claimed: HashSet<&str> = claimed.iter().map(String::as_str).collect();
    let exclude: Vec<_> = exclude.iter().map(|glob| WildMatch::new(glob)).collect();
    let mut names = Vec::new();
    for entry in folder.path().read_dir()? {
        let name = entry?.file_name();
        let text = name.to_string_lossy();
        let kept = claimed.contains(&*text) || text.starts_with(TEMPORARY_PREFIX);
        if !kept && !holds_excluded(&folder.path().join(&name), &exclude) {
            names.push(name);
        }
    }
    names.sort();
    Ok(names)
}

/// A folder is spared if anything in it is, or might be.
fn holds_excluded(path: &Path, exclude: &[WildMatch]) -> bool {
    let excluded = |entry: walkdir::DirEntry| {
        exclude.iter().any(|glob| glob.matches(&entry.file_name().to_string_lossy()))
    };
    let mut entries = walkdir::WalkDir::new(path).follow_root_links(false).into_iter();
    !exclude.is_empty() && entries.any(|entry| entry.map_or(true, excluded))
}
