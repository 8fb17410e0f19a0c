use super::*;

fn id(name: &str) -> NodeId {
    name.parse().unwrap()
}

struct Script {
    rollout: Rollout,
    now: Instant,
}

impl Script {
    /// A node's pool is its first letter. Pool `b` comes after `a`, `r` has a limit, and `s` switches with `t`.
    fn new(names: &[&str], at_once: usize) -> Self {
        let now = Instant::now();
        let participant = |name: &&str| Participant {
            node: id(name),
            pool: Some(name[..1].to_owned()),
            deadline: now + Duration::from_secs(60),
            switches: name.starts_with(['s', 't']),
            has_rules: name.starts_with('r'),
        };
        let limit = Limit {
            role: "role".to_owned(),
            nodes: ["r1", "r2", "r3"].map(id).into(),
            at_once,
            patience: Duration::from_secs(10),
        };
        let before = [("b", "a"), ("t", "s")]
            .map(|(pool, earlier)| (pool.to_owned(), vec![earlier.to_owned()]));
        Self {
            rollout: Rollout::new(
                names.iter().map(participant).collect(),
                before.into(),
                vec![limit],
            ),
            now,
        }
    }

    /// With all of them connected and staged.
    fn rolling(names: &[&str], at_once: usize) -> (Self, String) {
        let mut script = Self::new(names, at_once);
        names.iter().for_each(|name| assert_eq!(script.connect(name), format!("stage {name}")));
        let said = names.iter().map(|name| script.staged(name, true)).collect();
        (script, said)
    }

    fn on(&mut self, event: Event) -> String {
        let actions =
            [event, Event::Tick].into_iter().flat_map(|event| self.rollout.handle(event, self.now));
        let word = |action| match action {
            Action::Stage(node) => format!("stage {node}"),
            Action::Census(_) => "census".to_owned(),
            Action::Commit(node) => format!("commit {node}"),
            Action::Disturb { node, .. } => format!("disturb {node}"),
            Action::Abandon(node) => format!("abandon {node}"),
            Action::GiveUp(node) => format!("give up {node}"),
            Action::Skip(node, _) => format!("skip {node}"),
        };
        actions.map(word).collect::<Vec<_>>().join(", ")
    }

    fn connect(&mut self, name: &str) -> String {
        self.on(Event::Connected(id(name)))
    }

    fn staged(&mut self, name: &str, disturbs: bool) -> String {
        self.on(Event::Staged { node: id(name), disturbs })
    }

    fn finished(&mut self, name: &str, ok: bool) -> String {
        self.on(Event::Finished { node: id(name), ok })
    }

    fn unhealthy(&mut self, names: &[&str]) -> String {
        self.on(Event::Unhealthy(names.iter().map(|name| id(name)).collect()))
    }

    fn wait(&mut self, seconds: u64) -> String {
        self.now += Duration::from_secs(seconds);
        self.on(Event::Tick)
    }
}

#[test]
fn a_later_pool_stages_at_once_and_commits_when_the_earlier_is_healthy() {
    let mut it = Script::new(&["a1", "a2", "b1"], 1);
    assert_eq!(
        [it.connect("b1"), it.connect("a1"), it.connect("a1")],
        ["stage b1", "commit a1", ""]
    );
    assert_eq!(
        [it.staged("b1", false), it.finished("a1", true), it.connect("a2")],
        ["", "", "commit a2"]
    );
    assert_eq!([it.finished("a2", true), it.finished("b1", true)], ["commit b1", ""]);
    assert!(it.rollout.is_done());
}

#[test]
fn a_failure_skips_the_later_pool_and_not_its_own() {
    let mut it = Script::new(&["a1", "a2", "b1"], 1);
    assert_eq!(
        [it.connect("a1"), it.connect("b1"), it.finished("a1", false)],
        ["commit a1", "stage b1", ""]
    );
    assert_eq!([it.staged("b1", false), it.connect("a2")], ["skip b1", "commit a2"]);
}

#[test]
fn a_cancel_starts_nothing_more() {
    let mut it = Script::new(&["a1", "a2", "b1"], 1);
    assert_eq!([it.connect("a1"), it.connect("b1")], ["commit a1", "stage b1"]);
    assert_eq!([it.on(Event::Cancelled), it.staged("b1", false)], ["abandon a2", "abandon b1"]);
}

#[test]
fn a_node_that_never_connects_is_given_up_once_at_its_deadline() {
    let mut it = Script::new(&["a1", "a2", "b1"], 1);
    assert_eq!(
        [it.connect("a1"), it.wait(59), it.wait(1), it.wait(1)],
        ["commit a1", "", "give up a2, give up b1", ""]
    );
}

#[test]
fn disturbing_changes_keep_to_the_limit_and_halt_at_a_failure() {
    let (mut it, said) = Script::rolling(&["r1", "r2", "r3"], 1);
    assert_eq!([said, it.unhealthy(&[]), it.wait(100)], ["census", "disturb r1", ""]);
    assert_eq!(
        [it.finished("r1", true), it.unhealthy(&[]), it.finished("r2", false)],
        ["census", "disturb r2", "skip r3"]
    );
    let (mut it, _) = Script::rolling(&["r1", "r2", "r3"], 2);
    assert_eq!(
        [it.unhealthy(&[]), it.finished("r2", true), it.unhealthy(&[])],
        ["disturb r1, disturb r2", "census", "disturb r3"]
    );
}

#[test]
fn a_change_that_disturbs_nothing_goes_at_once_and_others_wait_for_what_comes_of_it() {
    let mut it = Script::new(&["r1", "r2", "r3"], 1);
    ["r1", "r2", "r3"].iter().for_each(|name| drop(it.connect(name)));
    assert_eq!(
        [it.staged("r1", false), it.staged("r2", true), it.staged("r3", false)],
        ["commit r1", "", "commit r3"]
    );
    assert_eq!([it.finished("r3", true), it.finished("r1", false)], ["", "skip r2"]);
}

#[test]
fn an_unhealthy_node_counts_against_the_limit_and_is_mended_first() {
    let (mut it, _) = Script::rolling(&["r1", "r2", "r3"], 1);
    assert_eq!(
        [it.unhealthy(&["r2", "r3"]), it.finished("r2", true), it.unhealthy(&["r3"])],
        ["disturb r2", "census", "disturb r3"]
    );

    let (mut it, _) = Script::rolling(&["r1", "r2"], 1);
    assert_eq!(
        [it.unhealthy(&["r3"]), it.wait(5), it.unhealthy(&[])],
        ["", "census", "disturb r1"]
    );
    assert_eq!(
        [it.finished("r1", true), it.unhealthy(&["r3"]), it.wait(10), it.unhealthy(&["r3"])],
        ["census", "", "census", "skip r2"]
    );
}

#[test]
fn a_census_that_a_node_has_outrun_is_taken_again() {
    let (mut it, _) = Script::rolling(&["r1", "r2", "r3"], 2);
    assert_eq!(
        [it.unhealthy(&[]), it.finished("r1", true), it.finished("r2", true)],
        ["disturb r1, disturb r2", "census", ""]
    );
    assert_eq!([it.unhealthy(&[]), it.unhealthy(&[])], ["census", "disturb r3"]);
}

#[test]
fn a_switch_is_made_everywhere_once_all_are_staged_or_nowhere() {
    let (_, said) = Script::rolling(&["s1", "t1", "t2"], 1);
    assert_eq!(said, "commit s1, commit t1, commit t2");
    let mut it = Script::new(&["s1", "t1"], 1);
    assert_eq!(
        [it.connect("s1"), it.staged("s1", true), it.wait(60), it.finished("t1", false)],
        ["stage s1", "", "give up t1", "skip s1"]
    );
}
