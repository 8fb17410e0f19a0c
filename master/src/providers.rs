//! Where the providers are registered: how each is checked, described and connected to.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use saltern_common::facts::Facts;
use saltern_common::wire::DEFAULT_PORT;
use saltern_compile::cluster::ProviderKind;
use saltern_compile::{Diagnostics, Project, schema};
use saltern_plan::{Owner, Provider};
use serde::de::DeserializeOwned;

use crate::control::Listen;

type Pools<T> = BTreeMap<String, (u32, T)>;

/// A provider's own table, and each pool's count and settings.
fn settings<T: DeserializeOwned>(
    project: &Project,
    kind: ProviderKind,
) -> Result<(T, Pools<T>), Diagnostics> {
    let (mut pools, mut problems) = (BTreeMap::new(), Diagnostics::default());
    for (name, pool) in &project.cluster().pool {
        match project.settings(kind, Some(name.as_str())) {
            Ok(settings) => drop(pools.insert(name.to_string(), (pool.count, settings))),
            Err(found) => problems.merge(found),
        }
    }
    problems.unless_errors(())?;
    Ok((project.settings(kind, None)?, pools))
}

pub fn schemas() -> Vec<(&'static str, serde_json::Value)> {
    vec![
        ("sandbox", schema::of::<saltern_sandbox::Settings>()),
        #[cfg(feature = "ec2")]
        ("ec2", schema::of::<saltern_ec2::Settings>()),
    ]
}

/// What is wrong in the providers' tables, whichever provider is chosen.
pub fn check(project: &Project) -> Diagnostics {
    let mut problems = settings::<saltern_sandbox::Settings>(project, ProviderKind::Sandbox)
        .err()
        .unwrap_or_default();
    problems.merge(ec2::check(project));
    problems
}

/// What the chosen provider still needs.
pub fn check_complete(project: &Project) -> Diagnostics {
    match project.cluster().provider {
        ProviderKind::Sandbox => Diagnostics::default(),
        ProviderKind::Ec2 => ec2::check_complete(project),
    }
}

pub async fn connect(
    project: &Project,
    owner: Owner,
    data_dir: &Path,
) -> Result<Box<dyn Provider>> {
    match project.cluster().provider {
        ProviderKind::Sandbox => {
            let (_, pools) = settings(project, ProviderKind::Sandbox)?;
            Ok(Box::new(saltern_sandbox::Sandbox { folder: data_dir.join("nodes"), pools }))
        }
        ProviderKind::Ec2 => ec2::connect(project, owner).await,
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
    let settings: saltern_sandbox::Settings =
        project.settings(ProviderKind::Sandbox, Some(pool)).ok().filter(|_| is_sandbox)?;
    let sandbox = saltern_minion::Sandbox {
        root: "/nonexistent".into(),
        address: [127, 0, 0, 1].into(),
        memory: settings.memory.0,
        allow_unconfined: false,
    };
    saltern_minion::facts::gather(&saltern_minion::Host::new(sandbox.root.clone(), Some(sandbox)))
        .ok()
}

#[cfg(feature = "ec2")]
mod ec2 {
    use saltern_ec2::{Ec2, Settings};

    use super::*;

    pub fn check(project: &Project) -> Diagnostics {
        let (shared, pools) = match settings::<Settings>(project, ProviderKind::Ec2) {
            Ok(found) => found,
            Err(problems) => return problems,
        };
        let mut problems = Diagnostics::default();
        shared
            .faults(&shared)
            .into_iter()
            .for_each(|(key, why)| problems.push(project.error_at(&["ec2", key], why)));
        for (pool, (_, settings)) in pools.iter().filter(|_| shared.faults(&shared).is_empty()) {
            settings.faults(&shared).into_iter().for_each(|(key, why)| {
                problems.push(project.error_at(&["pool", pool, "ec2", key], why))
            });
        }
        problems
    }

    pub fn check_complete(project: &Project) -> Diagnostics {
        let mut problems = Diagnostics::default();
        let pools = settings::<Settings>(project, ProviderKind::Ec2)
            .map(|(_, pools)| pools)
            .unwrap_or_default();
        let mut lacks = |table: &str, key: &str, example: &str| {
            let help = format!("for example: saltern set {table}.{key}={example}");
            problems.push(
                project
                    .error_at(&[table], format!("the ec2 provider needs `{table}.{key}`"))
                    .help(help),
            );
        };
        for key in pools.values().flat_map(|(_, settings)| settings.missing()) {
            lacks(
                "ec2",
                key,
                match key {
                    "region" => "us-east-1",
                    "image" => "ami-0123456789abcdef0",
                    _ => "m6i.xlarge",
                },
            );
        }
        let address = project.cluster().master.address.as_ref().map(|address| address.as_str());
        let is_local = |address: &str| {
            let ip = address.parse::<std::net::SocketAddr>().map(|it| it.ip());
            address.starts_with("localhost:")
                || ip.is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
        };
        match address {
            None => lacks("master", "address", "10.0.0.5:4510"),
            Some(address) if is_local(address) => {
                let help =
                    "give an address of this machine's that the instances can reach".to_owned();
                problems.push(
                    project
                        .error_at(
                            &["master", "address"],
                            "an instance that dialled this would reach itself",
                        )
                        .help(help),
                );
            }
            Some(_) => {}
        }
        problems
    }

    pub async fn connect(project: &Project, owner: Owner) -> Result<Box<dyn Provider>> {
        let (shared, pools) = settings(project, ProviderKind::Ec2)?;
        Ok(Box::new(Ec2::connect(owner, shared, pools).await?))
    }
}

#[cfg(not(feature = "ec2"))]
mod ec2 {
    use super::*;

    pub fn check(_: &Project) -> Diagnostics {
        Diagnostics::default()
    }

    pub fn check_complete(project: &Project) -> Diagnostics {
        let help = "build it with its default features: cargo build --release".to_owned();
        project.error_at(&["provider"], "this saltern was built without EC2").help(help).into()
    }

    pub async fn connect(project: &Project, _: Owner) -> Result<Box<dyn Provider>> {
        Err(check_complete(project).into())
    }
}
