//! When members change, exactly the nodes whose catalogs change are brought up to date.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use saltern_common::NodeId;
use saltern_compile::{Fleet, Member};

use super::{Configuration, Purpose, Results};
use crate::daemon::Master;
use crate::daemon::operator::Caller;

impl Master {
    /// `before` are the members as they were. Each node stays on the revision that is approved for it.
    pub(in crate::daemon) async fn follow_members(
        self: &Arc<Self>,
        before: Vec<Member>,
        except: &[NodeId],
        caller: &Caller,
    ) -> Result<Results> {
        let (mut results, holds) = (Results::new(), self.store.holds()?);
        if before == self.current_members()? {
            return Ok(results);
        }
        let mut by_revision: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (node, record) in
            self.store.nodes()?.into_iter().filter(|(node, _)| !except.contains(node))
        {
            if let Some(revision) = record.revision {
                by_revision.entry(revision).or_default().push(node);
            }
        }
        for (hash, mut nodes) in by_revision {
            let revision = self.revision(hash)?;
            let new = self.fleet(Some(&revision))?;
            let old = Fleet::new(Some(revision.project.cluster()), before.clone())
                .with_resources(new.resources.clone());
            nodes.retain(|node| {
                let facts = self.store.facts(node).ok().flatten();
                let catalog = |fleet: &Fleet| {
                    Some(
                        revision
                            .project
                            .compile(fleet, fleet.member(node)?, facts.as_ref(), None)
                            .ok()?
                            .catalog,
                    )
                };
                new.member(node).is_some() && catalog(&old) != catalog(&new)
            });
            // One that is away or held catches up later.
            self.store.owe(&nodes)?;
            nodes.retain(|node| self.links.get(node).is_some() && !holds.contains_key(node));
            if !nodes.is_empty() {
                let configuration =
                    Configuration::new(self, revision, new.into(), Purpose::Upkeep, caller);
                results.extend(
                    configuration.into_job("follow the members", &nodes)?.commit(&nodes).await?,
                );
            }
        }
        Ok(results)
    }
}
