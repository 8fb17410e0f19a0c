//! The project's folder: its files, and the master's data within it.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use saltern_common::durable;
use saltern_compile::cluster::ShortName;
use saltern_compile::files::{Snapshot, stack_file};
use saltern_compile::{Diagnostics, Project};

use crate::control::Usage;
use crate::providers;

pub struct Workspace {
    pub folder: PathBuf,
    pub stack: Option<String>,
    pub data_dir: PathBuf,
}

impl Workspace {
    pub fn open(folder: &Path, stack: Option<&ShortName>) -> Result<Self> {
        let given = Path::new(".").join(folder);
        let folder = given.canonicalize().map_err(|error| {
            Usage(format!("cannot open the folder {}: {error}", folder.display()))
        })?;
        let stack = stack.map(ToString::to_string);
        let data_dir = stack
            .iter()
            .fold(folder.join(".saltern"), |data, stack| data.join("stacks").join(stack));
        // A cluster whose file is gone can still be looked at and taken down.
        for file in [stack_file("cluster", None), stack_file("cluster", stack.as_deref())] {
            let hint = if stack.is_some() {
                ""
            } else {
                "; `saltern init` writes one, and -C DIR names another folder"
            };
            let is_there = folder.join(&file).exists() || data_dir.join("store.db").exists();
            ensure!(is_there, Usage(format!("there is no {file} in {}{hint}", folder.display())));
        }
        Ok(Self { folder, stack, data_dir })
    }

    pub fn file(&self, stem: &str) -> String {
        stack_file(stem, self.stack.as_deref())
    }

    /// Private, and ignored by git whatever the project's own rules say.
    pub fn make_data_dir(&self) -> Result<&Path> {
        let top = self.folder.join(".saltern");
        durable::private_folder(&self.data_dir)?;
        std::fs::set_permissions(&top, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        durable::read_or_make(&top.join(".gitignore"), || Ok("*\n".to_owned()))?;
        Ok(&self.data_dir)
    }

    pub fn snapshot(&self) -> Result<Snapshot, Diagnostics> {
        Snapshot::read(&self.folder, self.stack.as_deref())
    }

    pub fn project(&self, snapshot: &Snapshot) -> Result<Project, Diagnostics> {
        Project::load(snapshot.clone(), self.stack.as_deref())
    }

    /// The project, if nothing is wrong with it, and any warnings.
    pub fn checked(&self, snapshot: &Snapshot) -> Result<(Project, Diagnostics), Diagnostics> {
        let project = self.project(snapshot)?;
        let mut problems = project.check();
        problems.merge(providers::check(&project));
        problems.merge(providers::check_complete(&project));
        problems.clone().unless_errors((project, problems))
    }
}
