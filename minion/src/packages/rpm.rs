//! dnf and yum, which wait for their own locks.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::{Backend, Installed, Operation, TRANSACTION_TIMEOUT, Upgrade};
use crate::Host;
use crate::harness::Unknowable;
use crate::process::{Process, text};

pub struct Rpm(pub &'static str);

impl Rpm {
    fn tool<'a>(&self, host: &'a Host, arguments: &[&str]) -> Process<'a> {
        Process::tool(host, [self.0, "-y", "-q"].iter().chain(arguments))
            .timeout(TRANSACTION_TIMEOUT)
    }
}

impl Backend for Rpm {
    fn installed(&self, host: &Host) -> Result<HashMap<String, Installed>> {
        let format = "%{NAME}\t%|EPOCH?{%{EPOCH}:}|%{VERSION}-%{RELEASE}[\t%{PROVIDENAME}]\n";
        let mut all = HashMap::new();
        for line in Process::tool(host, ["rpm", "-qa", "--queryformat", format]).succeed()?.lines()
        {
            let [name, version, ref provides @ ..] = line.split('\t').collect::<Vec<_>>()[..]
            else {
                continue;
            };
            all.insert(name.to_owned(), Installed { version: Some(version.to_owned()) });
            for provided in provides.iter().filter(|provided| !provided.contains('(')) {
                all.entry(provided.to_string()).or_insert(Installed { version: None });
            }
        }
        Ok(all)
    }

    /// From the plugin's list, whose lines are `NAME-EPOCH:VERSION-RELEASE.*`, with yum's epoch in front.
    fn held(&self, _: &Host) -> Result<Vec<String>> {
        let path = if self.0 == "dnf" {
            "/etc/dnf/plugins/versionlock.list"
        } else {
            "/etc/yum/pluginconf.d/versionlock.list"
        };
        let list =
            saltern_common::durable::if_found(std::fs::read_to_string(path))?.unwrap_or_default();
        let name = |line: &str| Some(line.rsplitn(3, '-').nth(2)?.rsplit(':').next()?.to_owned());
        Ok(list.lines().filter(|line| !line.starts_with(['#', '!'])).filter_map(name).collect())
    }

    fn refresh(&self, host: &Host) -> Result<()> {
        self.tool(host, &["clean", "expire-cache"]).succeed()?;
        self.tool(host, &["makecache"]).succeed().map(drop)
    }

    fn upgrades(&self, host: &Host) -> Result<Vec<Upgrade>> {
        let listed = self.tool(host, &["--cacheonly", "check-update"]).expect(&[0, 100]);
        let listed = text(
            &listed.context(Unknowable("known once the lists of packages are fetched"))?.stdout,
        );
        // NAME.ARCHITECTURE VERSION REPOSITORY, wrapped if it is long
        let words: Vec<_> = listed
            .split_whitespace()
            .take_while(|word| !matches!(*word, "Obsoleting" | "Security:"))
            .collect();
        let upgrade = |row: &[&str]| {
            Some(Upgrade {
                name: row[0].rsplit_once('.')?.0.to_owned(),
                version: row[1].to_owned(),
            })
        };
        Ok(words.chunks_exact(3).filter_map(upgrade).collect())
    }

    fn carry_out(&self, operations: &[&Operation], host: &Host) -> Result<()> {
        let names = operations.iter().filter_map(|operation| match operation {
            Operation::Install(name, Some(version)) => Some(format!("{name}-{version}")),
            Operation::Release(name) if self.0 == "yum" => Some(format!("*:{name}-[0-9]*")),
            other => other.name().map(str::to_owned),
        });
        let mut process = self.tool(
            host,
            match operations[0] {
                Operation::Release(_) => &["versionlock", "delete"],
                Operation::Remove(_) => &["remove"],
                Operation::Install(..) => &["install"],
                Operation::Upgrade(_) | Operation::UpgradeAll => &["upgrade"],
                Operation::Hold(_) => &["versionlock", "add"],
            },
        );
        process.command.args(names);
        process.succeed().map(drop)
    }
}
