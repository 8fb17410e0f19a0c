//! `set`: edits `cluster.toml` or a stack's file, unless the result would be wrong.

use std::collections::HashSet;

use anyhow::Result;
use saltern_compile::Diagnostics;
use saltern_compile::files::Snapshot;
use serde_json::json;

use super::Exit;
use super::edit::{Assignment, Editable};
use super::show::{self, Printer};
use super::workspace::Workspace;
use crate::providers;

/// What is not a variable, unless there is a variable of that name.
const TOP_KEYS: [&str; 9] =
    ["name", "provider", "vars", "master", "pool", "drift", "outputs", "sandbox", "ec2"];

pub fn set(workspace: &Workspace, settings: &[Assignment], printer: Printer) -> Result<Exit> {
    let name = workspace.file("cluster");
    let (base, mut file) = (
        Editable::open(workspace.folder.join("cluster.toml"))?,
        Editable::open(workspace.folder.join(&name))?,
    );
    let mut done = serde_json::Map::new();
    for setting in settings {
        let mut keys: Vec<_> = setting.keys.iter().map(String::as_str).collect();
        let is_variable = [&base, &file].iter().any(|file| file.get(&["vars", keys[0]]).is_some());
        if is_variable || !TOP_KEYS.contains(&keys[0]) {
            keys.insert(0, "vars");
        }
        file.set(&keys, setting.value.clone(), if keys[0] == "pool" { 2 } else { 1 })?;
        done.insert(keys.join("."), setting.as_json());
    }

    // Mistakes that were there before do not stand in the way of mending another.
    let mut snapshot = workspace.snapshot()?;
    let (loaded_before, before) = problems(workspace, &snapshot);
    let before: HashSet<_> = before.iter().map(|problem| problem.message.clone()).collect();
    snapshot.put(&name, file.text().as_bytes());
    let (loads, after) = problems(workspace, &snapshot);
    let mut new = Diagnostics::default();
    after
        .iter()
        .filter(|problem| !before.contains(&problem.message))
        .for_each(|problem| new.push(problem.clone()));
    // A variable that nothing reads, and that is a letter away from one that is read, is a slip.
    new.harden(|problem| problem.help.is_some());
    if new.has_errors() && (loaded_before || !loads) {
        show::say(&format!("{name} is unchanged, since it would not be valid:"));
        return Err(new.into());
    }
    file.save()?;
    show::warnings(&new);
    printer.answer(&json!({"ok": true, "file": name, "set": done}), |_| {
        done.iter().map(|(key, value)| format!("{name}: {key} = {value}\n")).collect()
    });
    Ok(Exit::Success)
}

/// Whether the project loads, and what is wrong with it. What a provider lacks can be set next.
fn problems(workspace: &Workspace, snapshot: &Snapshot) -> (bool, Diagnostics) {
    match workspace.project(snapshot) {
        Err(problems) => (false, problems),
        Ok(project) => {
            let mut problems = project.check();
            problems.merge(providers::check(&project));
            (true, problems)
        }
    }
}
