//! Reads `cluster.toml`, lays a stack's file over it, and finds what is wrong across its keys.

use std::collections::BTreeSet;

use saltern_common::values::Period;

use super::{Cluster, ProviderKind, ShortName, Volume};
use crate::declarations;
use crate::diagnostic::{Diagnostic, Diagnostics, suggest};
use crate::document::{Kind, Node};
use crate::library::Library;
use crate::scope::{Reported, Scope};
use crate::template::Frame;
use crate::vars::Var;

const LARGEST_POOL: u32 = 50_000;

/// The file as it is written, and typed.
pub(crate) struct ClusterFile {
    pub node: Node,
    pub cluster: Cluster,
}

impl ClusterFile {
    pub fn load(library: &Library, stack: Option<&str>) -> Result<Self, Diagnostics> {
        let mut node = library.document(&crate::files::stack_file("cluster", None))?;
        if stack.is_some() {
            node.overlay(&library.document(&crate::files::stack_file("cluster", stack))?);
        }
        let mut vars = Var::default();
        if let Some(table) = node.get("vars").filter(|vars| vars.is_table()) {
            vars.lay(table, false);
        }
        declarations::check(&node, library, &vars).unless_errors(())?;
        let scope = Scope::new(library, &vars);
        let cluster = render(&node, &scope).map_err(|_| scope.problems())?;
        let file = Self { cluster, node };
        file.validate(library).unless_errors(file)
    }

    /// A provider's table as it is written, with a pool's own keys laid over it.
    pub fn settings(&self, provider: ProviderKind, pool: Option<&str>) -> Node {
        let span = self.node.locate(&["provider".to_owned()], true).clone();
        let empty = Node { span, kind: Kind::Table(Vec::new()) };
        let mut node = self.node.get(provider.name()).cloned().unwrap_or(empty);
        let own = pool.and_then(|pool| self.node.get("pool")?.get(pool)?.get(provider.name()));
        if let Some(own) = own {
            node.overlay(own);
        }
        node
    }

    pub fn error(&self, path: &[&str], message: impl Into<String>) -> Diagnostic {
        let path: Vec<_> = path.iter().map(|key| key.to_string()).collect();
        Diagnostic::at(self.node.locate(&path, false), message)
    }

    fn validate(&self, library: &Library) -> Diagnostics {
        let mut problems = Diagnostics::default();
        let cluster = &self.cluster;
        let mut check_roles = |owner: [&str; 2], roles: &[String]| {
            for (place, role) in roles.iter().enumerate() {
                if let Err(why) = library.state_path(role) {
                    problems
                        .push(self.error(&[owner[0], owner[1], "roles", &place.to_string()], why));
                }
            }
        };
        cluster
            .pool
            .iter()
            .for_each(|(name, pool)| check_roles(["pool", name.as_str()], &pool.roles));
        cluster
            .assign
            .iter()
            .enumerate()
            .for_each(|(place, it)| check_roles(["assign", &place.to_string()], &it.roles));
        for (name, pool) in &cluster.pool {
            let error = |key, message: String| self.error(&["pool", name.as_str(), key], message);
            if pool.count > LARGEST_POOL {
                problems.push(error("count", format!("a pool may have {LARGEST_POOL} nodes")));
            }
            for earlier in pool.after.iter().filter(|earlier| !cluster.pool.contains_key(earlier)) {
                let help = suggest(earlier.as_str(), cluster.pool.keys().map(ShortName::as_str));
                problems.push(error("after", format!("there is no pool `{earlier}`")).help(help));
            }
            if pool.create_before_destroy && !pool.volumes.is_empty() {
                let why = "a volume can be on only one instance, so the old one must go first";
                problems.push(error("create_before_destroy", why.to_owned()));
            }
            let mut paths = BTreeSet::new();
            for (volume, Volume { path, size }) in &pool.volumes {
                let error = |key, why: &str| {
                    self.error(&["pool", name.as_str(), "volumes", volume.as_str(), key], why)
                };
                if path.as_str() == "/" || !paths.insert(path) {
                    problems.push(error("path", "a volume needs a folder of its own"));
                }
                if size.0 < 1 << 30 {
                    problems.push(error("size", "give a size of 1GB or more, with its unit"));
                }
            }
            if cluster.pools_before(name).contains(&name) {
                problems.push(error("after", format!("the pool `{name}` comes after itself")));
            }
        }
        for (place, assignment) in cluster.assign.iter().enumerate() {
            if assignment.target.reads_facts() || assignment.target.reads_roles() {
                let error = self.error(
                    &["assign", &place.to_string(), "target"],
                    "facts and roles cannot choose an assignment",
                );
                problems.push(error.help(
                    "a node could claim any fact; use its ID, its pool or a label".to_owned(),
                ));
            }
        }
        if cluster.drift.is_some_and(|drift| drift.every < Period::seconds(1)) {
            problems.push(self.error(&["drift", "every"], "`every` must be a second or more"));
        }
        problems
    }
}

fn render(whole: &Node, scope: &Scope) -> Result<Cluster, Reported> {
    fn strip(node: &mut Node, keys: &[&str]) {
        for key in keys {
            if node.get(key).is_some_and(Node::is_table) {
                node.take(key);
            }
        }
    }
    let providers = ProviderKind::ALL.map(ProviderKind::name);
    let mut node = whole.clone();
    strip(&mut node, &["vars", "outputs", "resource"]);
    strip(&mut node, &providers);
    if let Kind::Table(entries) = &mut node.kind {
        for entry in entries {
            match (&*entry.key, &mut entry.node.kind) {
                ("pool", Kind::Table(pools)) => {
                    for pool in pools {
                        strip(&mut pool.node, &["vars"]);
                        strip(&mut pool.node, &providers);
                    }
                }
                ("assign", Kind::List(all)) => all.iter_mut().for_each(|one| strip(one, &["vars"])),
                ("assign", Kind::Table(_)) => {
                    return Err(scope.report(Diagnostic::at(
                        &entry.key_span,
                        "each assignment is headed [[assign]], with two brackets",
                    )));
                }
                _ => {}
            }
        }
    }
    scope.decode(&scope.evaluate(&node, &Frame::default())?, &node)
}
