//! For any wanted and observed cluster, carrying out the plan and planning again gives nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use parking_lot::Mutex;
use proptest::collection::{btree_map, btree_set, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use saltern_common::{Hash, InstanceId};
use saltern_plan::*;

/// A cloud and a journal in memory.
#[derive(Default)]
struct World {
    cloud: Mutex<Observed>,
    known: Mutex<BTreeMap<InstanceId, Instance>>,
    unanswered: Mutex<BTreeMap<String, Launch>>,
}

fn instance(id: &str, slot: Slot, launch: &str, state: State) -> Instance {
    Instance {
        id: id.parse().unwrap(),
        slot,
        launch: launch.to_owned(),
        state,
        addresses: Vec::new(),
        root: None,
        shape: Shape::new(),
    }
}

impl World {
    fn plan(&self, desired: &Desired) -> Plan {
        let instances = self
            .known
            .lock()
            .values()
            .map(|instance| Remembered { instance: instance.clone(), surely_there: false })
            .collect();
        plan(
            desired,
            &self.cloud.lock(),
            &Memory { instances, unanswered: self.unanswered.lock().values().cloned().collect() },
        )
    }

    fn set_state(&self, ids: &[InstanceId], state: &State) -> Result<()> {
        self.cloud
            .lock()
            .instances
            .iter_mut()
            .filter(|it| ids.contains(&it.id))
            .for_each(|it| it.state = state.clone());
        Ok(())
    }
}

#[async_trait]
impl Provider for World {
    fn place(&self) -> String {
        "memory".to_owned()
    }

    fn listing_lag(&self) -> Duration {
        Duration::ZERO
    }

    fn desired(&self) -> Desired {
        Desired::default()
    }

    async fn observe(&self, _: &[Instance]) -> Result<Observed> {
        Ok(self.cloud.lock().clone())
    }

    async fn draft(&self, _: &str, _: &Bootstrap, _: Option<&str>) -> Result<serde_json::Value> {
        Ok(serde_json::Value::Null)
    }

    async fn launch(&self, launch: &Launch) -> Result<Vec<Instance>, LaunchError> {
        assert!(
            self.unanswered.lock().contains_key(&launch.id),
            "the intent comes before the call"
        );
        let instances = &mut self.cloud.lock().instances;
        if !instances.iter().any(|it| it.launch == launch.id) {
            instances.extend(launch.slots().map(|slot| {
                instance(&format!("{}-{}", launch.id, slot.index), slot, &launch.id, State::Running)
            }));
        }
        Ok(instances.iter().filter(|it| it.launch == launch.id).cloned().collect())
    }

    async fn start(&self, instances: &[InstanceId]) -> Result<()> {
        self.set_state(instances, &State::Running)
    }

    async fn terminate(&self, instances: &[InstanceId]) -> Result<()> {
        self.set_state(instances, &State::Gone(String::new()))
    }

    async fn console(&self, _: &InstanceId) -> Result<String> {
        Ok(String::new())
    }

    async fn create_firewall(&self) -> Result<String> {
        Ok(self
            .cloud
            .lock()
            .firewall
            .insert(Firewall { id: "new".to_owned(), rules: BTreeMap::new() })
            .id
            .clone())
    }

    async fn change_firewall(
        &self,
        _: &str,
        allow: &BTreeSet<Rule>,
        revoke: &[String],
    ) -> Result<()> {
        let mut cloud = self.cloud.lock();
        let rules = &mut cloud.firewall.as_mut().context("no firewall")?.rules;
        rules.retain(|_, id| !revoke.contains(id));
        rules.extend(allow.iter().map(|rule| (rule.clone(), rule.to_string())));
        Ok(())
    }

    async fn delete_firewall(&self, _: &str) -> Result<()> {
        self.cloud.lock().firewall.take().map(drop).context("no firewall")
    }
}

impl Journal for World {
    fn intend(&self, _: &[Step]) -> Result<()> {
        Ok(())
    }

    fn intend_launch(&self, launch: &Launch, _: &str) -> Result<()> {
        self.unanswered.lock().insert(launch.id.clone(), launch.clone());
        Ok(())
    }

    fn launch(&self, id: &str) -> Result<Launch> {
        self.unanswered.lock().get(id).cloned().context("no such launch")
    }

    fn launched(&self, id: &str, instances: &[Instance]) -> Result<()> {
        self.known.lock().extend(instances.iter().map(|it| (it.id.clone(), it.clone())));
        self.unanswered.lock().remove(id).map(drop).context("no such launch")
    }

    fn forget(&self, instances: &[InstanceId]) -> Result<()> {
        self.known.lock().retain(|id, _| !instances.contains(id));
        Ok(())
    }
}

fn any_rules() -> impl Strategy<Value = Option<BTreeSet<Rule>>> {
    prop::option::of(btree_set(
        (1..4u16).prop_map(|port| Rule::Tcp { port, from: "10.0.0.0/8".parse().unwrap() }),
        0..3,
    ))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(4510), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_plan_once_carried_out_leaves_nothing_to_plan(
        counts in btree_map("[abc]", 0..5u32, 0..3),
        found in vec(("[abc]", 1..6u32, 0..3usize, any::<bool>(), prop::bool::weighted(0.9)), 0..8),
        interrupted in prop::option::of((btree_set(1..6u32, 1..3), any::<bool>())),
        (wanted_rules, found_rules) in (any_rules(), any_rules()),
    ) {
        let world = World::default();
        for (number, (pool, index, state, known, listed)) in found.into_iter().enumerate() {
            let state = [State::Running, State::Stopped, State::Gone(String::new())][state].clone();
            let instance = instance(&format!("i-{number}"), Slot { pool, index }, "old", state);
            world.known.lock().extend(known.then(|| (instance.id.clone(), instance.clone())));
            world.cloud.lock().instances.extend(listed.then_some(instance));
        }
        world.cloud.lock().firewall = found_rules.map(|rules| Firewall { id: "old".to_owned(), rules: rules.into_iter().map(|it| (it.clone(), it.to_string())).collect() });
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        if let Some((indexes, took_effect)) = interrupted {
            let launch = Launch { id: "open".to_owned(), pool: "a".to_owned(), indexes: indexes.into_iter().collect(), request: serde_json::Value::Null };
            world.intend_launch(&launch, "").unwrap();
            if took_effect {
                runtime.block_on(Provider::launch(&world, &launch)).unwrap();
            }
        }
        let bootstrap = Bootstrap { master_address: String::new(), master_fingerprint: Hash::of(""), token: String::new(), minion: None };
        let bootstraps = counts.keys().map(|pool| (pool.clone(), bootstrap.clone())).collect();
        let pools = counts.iter().map(|(pool, count)| (pool.clone(), WantedPool { count: *count, shape: Shape::new() })).collect();
        let desired = Desired { pools, firewall: wanted_rules };

        let plan = world.plan(&desired);
        runtime.block_on(Executor { provider: &world, journal: &world, bootstraps: &bootstraps }.execute(&plan)).unwrap();
        prop_assert_eq!(world.plan(&desired).steps, []);

        let cloud = world.cloud.lock();
        let mut running: Vec<_> = cloud.instances.iter().filter(|it| it.state == State::Running).collect();
        running.sort_by_key(|it| &it.slot);
        let wanted = counts.iter().flat_map(|(pool, count)| (1..=*count).map(|index| Slot { pool: pool.clone(), index }));
        prop_assert!(running.iter().map(|it| it.slot.clone()).eq(wanted));
        prop_assert!(plan.kept.iter().all(|kept| running.iter().any(|it| it.id == kept.id)));
    }
}
