//! Where the providers are registered: how each is checked, described and connected to.

#[cfg(feature = "ec2")]
mod ec2;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use saltern_common::facts::Facts;
use saltern_common::wire::DEFAULT_PORT;
use saltern_compile::cluster::{self, ProviderKind, ShortName};
use saltern_compile::custom::Outputs;
use saltern_compile::{Diagnostics, Project, schema};
use saltern_docker::Docker;
use saltern_plan::{Kind, NODE, Owner, Pool, Provider, Slot, Volume};
use saltern_sandbox::Sandbox;
use serde::de::DeserializeOwned;

use crate::control::Listen;

/// A provider's own table, and what it becomes for each pool.
struct Tables<T> {
    shared: T,
    pools: BTreeMap<String, T>,
}

impl<T: DeserializeOwned> Tables<T> {
    /// `None` if they read a resource that has yet to be made.
    fn read(
        project: &Project,
        kind: ProviderKind,
        resources: &Outputs,
    ) -> Result<Option<Self>, Diagnostics> {
        let mut problems = Diagnostics::default();
        let mut read = |pool| {
            project
                .settings(kind, pool, resources)
                .map_err(|found| problems.merge(found))
                .ok()
                .flatten()
        };
        let names = project.cluster().pool.keys();
        let pools: Vec<_> =
            names.map(|name| Some((name.to_string(), read(Some(name.as_str()))?))).collect();
        let both = read(None).zip(pools.into_iter().collect());
        problems.unless_errors(both.map(|(shared, pools)| Self { shared, pools }))
    }
}

/// What a provider is told beyond the project's files.
pub struct Surroundings<'a> {
    pub owner: Owner,
    pub data_dir: &'a Path,
    pub resources: &'a Outputs,
    pub homes: BTreeMap<Slot, IpAddr>,
}

type Pools<T> = BTreeMap<String, Pool<T>>;

impl Surroundings<'_> {
    fn pools<T: DeserializeOwned>(
        &self,
        project: &Project,
    ) -> Result<Option<(T, Pools<T>)>, Diagnostics> {
        let cluster = project.cluster();
        let Some(Tables { shared, pools }) =
            Tables::read(project, cluster.provider, self.resources)?
        else {
            return Ok(None);
        };
        let (mut ports, stable) = (project.ports()?, project.stable_pools()?);
        let pool = |((name, settings), declared): ((String, T), &cluster::Pool)| {
            let volume = |(name, it): (&ShortName, &cluster::Volume)| Volume {
                name: name.to_string(),
                path: it.path.clone(),
                size: it.size,
            };
            let homes = self.homes.iter().filter(|(slot, _)| slot.pool == name);
            let pool = Pool {
                slots: declared.indexes().map(|index| Slot { pool: name.clone(), index }).collect(),
                volumes: declared.volumes.iter().map(volume).collect(),
                ports: ports.remove(&name).unwrap_or_default(),
                homes: stable
                    .contains(&name)
                    .then(|| homes.map(|(slot, home)| (slot.clone(), *home)).collect()),
                settings,
            };
            (name, pool)
        };
        Ok(Some((shared, pools.into_iter().zip(cluster.pool.values()).map(pool).collect())))
    }
}

pub fn schemas() -> Vec<(&'static str, serde_json::Value)> {
    vec![
        ("sandbox", schema::of::<saltern_sandbox::Settings>()),
        ("docker", schema::of::<saltern_docker::Settings>()),
        #[cfg(feature = "ec2")]
        ("ec2", schema::of::<saltern_ec2::Settings>()),
    ]
}

/// `faults` gives what is wrong with a table, beside the shared one: the key, and why.
fn check_tables<T: DeserializeOwned>(
    project: &Project,
    kind: ProviderKind,
    kinds: &[Kind],
    faults: impl Fn(&T, &T) -> Vec<(&'static str, &'static str)>,
) -> Diagnostics {
    let tables = Tables::<T>::read(project, kind, &Outputs::new());
    let mut problems = tables.as_ref().err().cloned().unwrap_or_default();
    if let Ok(Some(Tables { shared, pools })) = tables {
        let own = faults(&shared, &shared);
        own.iter()
            .for_each(|(key, why)| problems.push(project.error_at(&[kind.name(), key], *why)));
        for (pool, settings) in &pools {
            for (key, why) in faults(settings, &shared).into_iter().filter(|it| !own.contains(it)) {
                problems.push(project.error_at(&["pool", pool, kind.name(), key], why));
            }
        }
    }
    let known: Vec<_> = kinds
        .iter()
        .filter(|it| it.name == NODE)
        .flat_map(|it| it.effects)
        .map(|(key, _)| *key)
        .collect();
    for (name, pool) in project.cluster().pool.iter().filter(|_| project.cluster().provider == kind)
    {
        for key in pool
            .ignore_changes
            .iter()
            .filter(|key| !known.contains(&key.split('.').next().unwrap_or_default()))
        {
            let error = project.error_at(
                &["pool", name.as_str(), "ignore_changes"],
                format!("a node of {} has no setting `{key}`", kind.name()),
            );
            problems.push(error.help(format!("there are: {}", known.join(", "))));
        }
    }
    problems
}

/// What is wrong in the providers' tables, whichever provider is chosen.
pub fn check(project: &Project) -> Diagnostics {
    let none = |_: &saltern_sandbox::Settings, _: &_| Vec::new();
    let mut problems = check_tables(project, ProviderKind::Sandbox, saltern_sandbox::KINDS, none);
    problems.merge(check_tables(
        project,
        ProviderKind::Docker,
        saltern_docker::KINDS,
        saltern_docker::Settings::faults,
    ));
    #[cfg(feature = "ec2")]
    problems.merge(ec2::check(project));
    problems
}

/// What the chosen provider still needs.
pub fn check_complete(project: &Project) -> Diagnostics {
    match project.cluster().provider {
        ProviderKind::Sandbox | ProviderKind::Docker => Diagnostics::default(),
        #[cfg(feature = "ec2")]
        ProviderKind::Ec2 => ec2::check_complete(project),
        #[cfg(not(feature = "ec2"))]
        ProviderKind::Ec2 => {
            let help = "build it with its default features: cargo build --release".to_owned();
            project.error_at(&["provider"], "this saltern was built without EC2").help(help).into()
        }
    }
}

/// `None` if its settings read a resource that has yet to be made.
pub async fn connect(
    project: &Project,
    around: Surroundings<'_>,
) -> Result<Option<Box<dyn Provider>>> {
    let data_dir = around.data_dir.to_owned();
    match project.cluster().provider {
        ProviderKind::Sandbox => {
            Ok(around.pools(project)?.map(|(_, pools)| Box::new(Sandbox { data_dir, pools }) as _))
        }
        ProviderKind::Docker => {
            let Some((shared, pools)) = around.pools(project)? else { return Ok(None) };
            let setup = saltern_docker::Setup { owner: around.owner, shared, pools, data_dir };
            Ok(Some(Box::new(Docker::connect(setup).await?)))
        }
        #[cfg(feature = "ec2")]
        ProviderKind::Ec2 => ec2::connect(project, around).await,
        #[cfg(not(feature = "ec2"))]
        ProviderKind::Ec2 => Err(check_complete(project).into()),
    }
}

pub fn listen(project: &Project) -> Listen {
    let cluster = project.cluster();
    let is_sandbox = cluster.provider == ProviderKind::Sandbox;
    let port = cluster
        .master
        .address
        .as_ref()
        .and_then(|address| address.as_str().rsplit(':').next()?.parse().ok());
    let everywhere = (std::net::Ipv4Addr::UNSPECIFIED, port.unwrap_or(DEFAULT_PORT)).into();
    let is_local = is_sandbox && !cluster.pool.is_empty();
    cluster.master.listen.or((!is_local).then_some(everywhere))
}

/// A new node's facts, where they can be known before it exists.
pub fn foreseen_facts(project: &Project, pool: &str) -> Option<Facts> {
    let is_sandbox = project.cluster().provider == ProviderKind::Sandbox;
    let settings = project.settings(ProviderKind::Sandbox, Some(pool), &Outputs::new());
    let settings: saltern_sandbox::Settings = settings.ok().filter(|_| is_sandbox)??;
    let sandbox = saltern_minion::Sandbox {
        root: "/nonexistent".into(),
        address: [127, 0, 0, 1].into(),
        memory: settings.memory.0,
        allow_unconfined: false,
    };
    saltern_minion::facts::gather(&saltern_minion::Host::new(sandbox.root.clone(), Some(sandbox)))
        .ok()
}
