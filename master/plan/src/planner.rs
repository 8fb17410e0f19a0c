//! Desired and observed in, steps with reasons out. Nothing here calls anything.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use crate::model::{Action, Desired, Instance, Launch, Observed, Plan, Rule, Slot, State, Step};

/// What the journal knows, which a listing may not show yet.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub instances: Vec<Remembered>,
    /// Launches with no recorded answer, recent enough that the listing may not show them.
    pub unanswered: Vec<Launch>,
}

#[derive(Clone, Debug)]
pub struct Remembered {
    pub instance: Instance,
    /// It is new or connected, so its absence from a listing proves nothing.
    pub surely_there: bool,
}

pub fn plan(desired: &Desired, observed: &Observed, memory: &Memory) -> Plan {
    let mut plan =
        Plan { firewall: observed.firewall.as_ref().map(|it| it.id.clone()), ..Plan::default() };
    let mut steps = Vec::from_iter(firewall_step(desired, observed));
    let mut add = |action, reason: String| steps.push(Step { action, reason });
    let size = |pool: &str| desired.pools.get(pool).map(|pool| pool.count);
    let why_unwanted = |slot: &Slot| match size(&slot.pool) {
        Some(count) if slot.index <= count => None,
        Some(count) => Some(format!("pool {} has count = {count}", slot.pool)),
        None if desired.pools.is_empty() => Some("the cluster is taken down".to_owned()),
        None => Some(format!("there is no pool {} any more", slot.pool)),
    };

    let mut taken = BTreeSet::new();
    let mut lost = BTreeMap::new();
    let instances = everything(observed, memory);
    for (instance, remembered) in &instances {
        let (slot, id) = (instance.slot.clone(), instance.id.clone());
        if let State::Gone(why) = &instance.state {
            if *remembered {
                lost.insert(slot.clone(), format!("{id} is gone: {why}"));
                add(Action::Forget { slot, instance: id }, why.clone());
            }
            continue;
        }
        let twin = (!taken.insert(slot.clone()))
            .then(|| format!("{id} is a second instance for this node"));
        if let Some(reason) = why_unwanted(&slot).or(twin) {
            add(Action::Terminate { slot, instance: Some(id) }, reason);
            continue;
        }
        if instance.state == State::Stopped {
            add(Action::Start { slot, instance: id }, "it is stopped".to_owned());
        }
        plan.kept.push(instance.clone());
    }
    for launch in &memory.unanswered {
        // Those of its instances that are listed already have been seen to above.
        let listed: HashSet<_> = instances
            .iter()
            .filter(|(it, _)| it.launch == launch.id)
            .map(|(it, _)| &it.slot)
            .collect();
        for slot in launch.slots() {
            add(
                Action::Resume { launch: launch.id.clone(), slot: slot.clone() },
                "its launch was interrupted".to_owned(),
            );
            if listed.contains(&slot) {
                continue;
            }
            let twin = (!taken.insert(slot.clone()))
                .then(|| "this node has an instance already".to_owned());
            if let Some(reason) = why_unwanted(&slot).or(twin) {
                add(Action::Terminate { slot, instance: None }, reason);
            }
        }
    }
    for (pool, wanted) in &desired.pools {
        for slot in (1..=wanted.count)
            .map(|index| Slot { pool: pool.clone(), index })
            .filter(|slot| !taken.contains(slot))
        {
            let reason = lost
                .remove(&slot)
                .unwrap_or_else(|| format!("pool {pool} has count = {}", wanted.count));
            add(Action::Create { slot }, reason);
        }
    }
    steps.sort_by(|a, b| a.action.cmp(&b.action));
    plan.notes = shape_notes(desired, &plan.kept);
    Plan { steps, ..plan }
}

/// Each instance with whether it is remembered. Those come first, and so win their slots.
fn everything(observed: &Observed, memory: &Memory) -> Vec<(Instance, bool)> {
    let listed: HashSet<_> = observed.instances.iter().map(|instance| &instance.id).collect();
    let remembered: HashSet<_> = memory.instances.iter().map(|it| &it.instance.id).collect();
    let unlisted =
        memory.instances.iter().filter(|it| !listed.contains(&it.instance.id)).map(|it| {
            match it.surely_there {
                true => it.instance.clone(),
                false => Instance {
                    state: State::Gone("it is no longer listed".to_owned()),
                    ..it.instance.clone()
                },
            }
        });
    let all = observed.instances.iter().cloned().chain(unlisted);
    let mut all: Vec<_> = all
        .map(|instance| (remembered.contains(&instance.id), instance))
        .map(|(known, instance)| (instance, known))
        .collect();
    all.sort_by(|(a, a_known), (b, b_known)| {
        (&a.slot, !a_known, &a.id).cmp(&(&b.slot, !b_known, &b.id))
    });
    all
}

fn firewall_step(desired: &Desired, observed: &Observed) -> Option<Step> {
    let list = |verb: &str, rules: Vec<&Rule>| {
        let rules: Vec<_> = rules.into_iter().map(Rule::to_string).collect();
        (!rules.is_empty()).then(|| format!("{verb} {}", rules.join(", ")))
    };
    let (action, reason) = match (&desired.firewall, &observed.firewall) {
        (None, None) => return None,
        (None, Some(found)) => {
            (Action::DeleteFirewall { id: found.id.clone() }, "no node needs it".to_owned())
        }
        (Some(rules), None) => (
            Action::CreateFirewall { rules: rules.clone() },
            list("allows", rules.iter().collect()).unwrap_or_default(),
        ),
        (Some(rules), Some(found)) => {
            let allow: BTreeSet<_> =
                rules.iter().filter(|rule| !found.rules.contains_key(rule)).cloned().collect();
            let (extra, revoke): (Vec<_>, Vec<_>) = found
                .rules
                .iter()
                .filter(|(rule, _)| !rules.contains(rule))
                .map(|(rule, id)| (rule, id.clone()))
                .unzip();
            let reasons: Vec<_> =
                [list("allow", allow.iter().collect()), list("stop allowing", extra)]
                    .into_iter()
                    .flatten()
                    .collect();
            if reasons.is_empty() {
                return None;
            }
            (Action::UpdateFirewall { id: found.id.clone(), allow, revoke }, reasons.join("; "))
        }
    };
    Some(Step { action, reason })
}

/// A running node is never replaced because a setting changed.
fn shape_notes(desired: &Desired, kept: &[Instance]) -> Vec<String> {
    let mut counts = BTreeMap::new();
    for instance in kept {
        for (key, wanted) in
            desired.pools.get(&instance.slot.pool).into_iter().flat_map(|pool| &pool.shape)
        {
            if let Some(found) = instance.shape.get(key).filter(|found| *found != wanted) {
                *counts.entry((&instance.slot.pool, key, found, wanted)).or_insert(0) += 1;
            }
        }
    }
    let note = |((pool, key, found, wanted), count)| {
        format!("{count} of pool {pool} keep {key} {found}; {wanted} is for new nodes only")
    };
    counts.into_iter().map(note).collect()
}
