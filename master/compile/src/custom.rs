//! `[resource.NAME]`: things that the user's own commands make, and when each one's turn comes.

use std::collections::BTreeMap;

use saltern_common::values::{Command, Env, Period};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::cluster::ShortName;
use crate::diagnostic::{Diagnostic, Diagnostics, suggest};
use crate::document::{Entry, Node};
use crate::fleet::Fleet;
use crate::project::Project;
use crate::scope::Missing;
use crate::template::Frame;
use crate::value::{Data, Reads, Value};

/// What each resource's commands last printed.
pub type Outputs = BTreeMap<String, serde_json::Value>;

/// Something that commands on the master look after.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Custom {
    /// Prints its outputs as JSON, or nothing if it does not exist. It also runs in a plan.
    pub read: Option<Command>,
    /// Makes it. Without this, it is only read.
    pub create: Option<Command>,
    /// Changes it. Without this, it is deleted and made again.
    pub update: Option<Command>,
    /// Removes it.
    pub delete: Option<Command>,
    /// Environment variables for all four.
    #[serde(default)]
    pub env: Env,
    /// Any value. It is changed or made again when this changes.
    #[serde(default)]
    pub triggers: serde_json::Value,
    /// `resource.NAME` for one that comes first, or `pool.NAME` for a pool that must be healthy.
    #[serde(default)]
    pub after: Vec<String>,
    /// Make the new one before the old one is deleted.
    #[serde(default)]
    pub create_before_destroy: bool,
    /// How long each command may take.
    #[serde(default = "ten_minutes")]
    pub timeout: Period,
}

fn ten_minutes() -> Period {
    Period::seconds(600)
}

/// When in an `up` a resource has its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Moment {
    BeforeMachines,
    AfterLaunch,
    AfterHealth,
}

/// What is known of a resource before anything has run.
#[derive(Clone, Debug)]
pub struct Outline {
    pub name: String,
    pub moment: Moment,
    /// The resources that it reads or comes after.
    pub needs: Vec<String>,
    /// Likewise, the pools.
    pub pools: Vec<String>,
}

/// The resources as a template sees them.
pub(crate) struct InView<'a> {
    pub declared: &'a [Entry],
    pub outputs: &'a Outputs,
    /// Those whose turn comes too late for this template.
    pub too_late: Vec<&'a str>,
    /// One that has not been made is a placeholder, and not a mistake.
    pub foresees: bool,
}

impl InView<'_> {
    pub fn declares(&self, name: &str) -> bool {
        self.declared.iter().any(|entry| &*entry.key == name)
    }

    pub fn get(&self, keys: &[String]) -> Result<Value, Missing> {
        let fatal = |message: String| Missing { fatal: true, ..Missing::new(message) };
        let Some((name, rest)) = keys.split_first() else {
            return Err(fatal("name one of the resources, as in `resources.NAME`".to_owned()));
        };
        match self.outputs.get(name) {
            _ if !self.declares(name) => Err(Missing {
                help: suggest(name, self.declared.iter().map(|entry| &*entry.key)),
                ..Missing::new(format!("there is no [resource.{name}]"))
            }),
            _ if self.too_late.contains(&name.as_str()) => Err(fatal(format!(
                "the resource {name} waits for the nodes, so it cannot be read here"
            ))),
            Some(outputs) => Missing::follow(&outputs.into(), &format!("resources.{name}"), rest),
            None if self.foresees => Ok(Data::Opaque.into()),
            None => Err(fatal(format!("the resource {name} has not been made; run `saltern up`"))),
        }
    }
}

impl Project {
    fn declared_resources(&self) -> &[Entry] {
        self.file.node.get("resource").map_or(&[], Node::entries)
    }

    /// For a template that is rendered once the resources of `latest` have had their turn.
    pub(crate) fn resources_in_view<'a>(
        &'a self,
        outputs: &'a Outputs,
        foresees: bool,
        latest: Moment,
    ) -> InView<'a> {
        let outlines =
            if latest < Moment::AfterHealth { self.resources().unwrap_or_default() } else { &[] };
        let too_late = outlines.iter().filter(|it| it.moment > latest).map(|it| it.name.as_str());
        InView {
            declared: self.declared_resources(),
            outputs,
            too_late: too_late.collect(),
            foresees,
        }
    }

    /// Each after all that it needs.
    pub fn resources(&self) -> Result<&[Outline], Diagnostics> {
        let outline = || {
            if self.declared_resources().is_empty() {
                return Ok(Vec::new());
            }
            let (fleet, mut problems) = (self.stand_in_fleet(), Diagnostics::default());
            let all = self.declared_resources().iter().map(|entry| self.outline(entry, &fleet));
            let all = all.filter_map(|it| it.map_err(|found| problems.merge(found)).ok()).collect();
            self.in_order(problems.unless_errors(all)?)
        };
        self.outlines.get_or_init(outline).as_deref().map_err(Clone::clone)
    }

    /// `None` if it reads something that is not known yet.
    pub fn resource(&self, name: &str, fleet: &Fleet) -> Result<Option<Custom>, Diagnostics> {
        let entry = self.declared_resources().iter().find(|entry| &*entry.key == name);
        let entry = entry
            .ok_or_else(|| self.error_at(&["resource"], format!("there is no resource {name}")))?;
        self.for_the_cluster(fleet, |scope| {
            let value = scope.evaluate(&entry.node, &Frame::default()).ok()?;
            scope
                .decode(&value, &entry.node)
                .ok()
                .filter(|_| !value.all_reads().has(Reads::PLACEHOLDER))
        })
    }

    fn outline(
        &self,
        Entry { key, key_span, node }: &Entry,
        fleet: &Fleet,
    ) -> Result<Outline, Diagnostics> {
        key.parse::<ShortName>().map_err(|why| Diagnostic::at(key_span, why))?;
        let (reads, mut needs) = self.for_the_cluster(fleet, |scope| {
            let value = scope.evaluate(node, &Frame::default()).ok();
            if let Some(value) = &value {
                scope.decode::<Custom>(value, node).ok();
            }
            (
                value.map(|it| it.all_reads()).unwrap_or_default(),
                Vec::from_iter(scope.resources_read.take()),
            )
        })?;
        let has = |key| node.get(key).is_some();
        let faults = [
            (!has("read") && !has("create"), "a resource needs `read`, `create` or both"),
            (
                !has("create") && (has("update") || has("delete")),
                "without `create`, a resource is only read",
            ),
            (
                has("delete") && !has("read"),
                "a resource with `delete` needs `read`, so that it is never made twice",
            ),
        ];
        if let Some((_, why)) = faults.iter().find(|(is_wrong, _)| *is_wrong) {
            return Err(Diagnostic::at(key_span, *why).into());
        }

        let all_pools = || self.cluster().pool.keys().map(ToString::to_string);
        let resources = self.declared_resources().iter().map(|it| format!("resource.{}", it.key));
        let known: Vec<_> =
            resources.chain(all_pools().map(|pool| format!("pool.{pool}"))).collect();
        let mut pools = Vec::new();
        for item in node.get("after").into_iter().flat_map(Node::items) {
            let text = item.literal().unwrap_or_default();
            match text.split_once('.').filter(|_| known.iter().any(|it| it == text)) {
                Some(("pool", pool)) => pools.push(pool.to_owned()),
                Some((_, resource)) => needs.push(resource.to_owned()),
                None => {
                    let error = Diagnostic::at(
                        &item.span,
                        "this is not `resource.NAME` or `pool.NAME` of this file",
                    );
                    return Err(error.help(suggest(text, known.iter().map(String::as_str))).into());
                }
            }
        }
        let moment = if !pools.is_empty() {
            Moment::AfterHealth
        } else if reads.has(Reads::MEMBERS) {
            pools.extend(all_pools());
            Moment::AfterLaunch
        } else {
            Moment::BeforeMachines
        };
        Ok(Outline { name: key.to_string(), moment, needs, pools })
    }

    /// None comes at an earlier moment than one that it needs.
    fn in_order(&self, mut left: Vec<Outline>) -> Result<Vec<Outline>, Diagnostics> {
        let mut ordered: Vec<Outline> = Vec::new();
        let mut moments = BTreeMap::new();
        while !left.is_empty() {
            let is_ready =
                |it: &mut Outline| it.needs.iter().all(|need| moments.contains_key(need));
            let ready: Vec<_> = left.extract_if(.., is_ready).collect();
            if ready.is_empty() {
                let names: Vec<_> = left.iter().map(|it| it.name.as_str()).collect();
                let message = format!("these resources wait for one another: {}", names.join(", "));
                return Err(self.error_at(&["resource", names[0]], message).into());
            }
            for mut next in ready {
                next.moment =
                    next.needs.iter().map(|need| moments[need]).fold(next.moment, Moment::max);
                moments.insert(next.name.clone(), next.moment);
                ordered.push(next);
            }
        }
        ordered.sort_by_key(|it| it.moment);
        Ok(ordered)
    }
}
