//! Jobs while processes die, packets are lost and the disk fills.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use serde_json::Value as Json;

use crate::rig::{Project, Running, SALTERN, minion_program, run, wait_until};

const MINIONS: usize = 10;
/// The minions from this one on are never killed, so every result of theirs must arrive.
const FIRST_SPARED: usize = 5;

/// A network namespace, which lasts as long as the process that holds it.
struct Namespace(Running);

impl Namespace {
    fn new() -> Self {
        let mut holder = Command::new("unshare");
        let holder = holder.args(["--net", "sleep", "infinity"]).spawn().unwrap();
        let (namespace, ours) = (Self(Running(holder)), std::fs::read_link("/proc/self/ns/net"));
        let ours = ours.unwrap();
        wait_until("it has a network of its own", || Path::new(&namespace.name()) != ours);
        namespace
    }

    fn pid(&self) -> String {
        self.0.0.id().to_string()
    }

    fn name(&self) -> String {
        std::fs::read_link(format!("/proc/{}/ns/net", self.pid())).unwrap().display().to_string()
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &self.pid()]).arg(program.as_ref());
        command
    }

    fn sh(&self, script: &str) {
        run(self.command("sh").args(["-ec", script])).ok();
    }
}

/// A master and its minions, each in a namespace, on a bridge that leads nowhere else.
struct Fleet {
    master: Option<Running>,
    minions: Vec<Option<Running>>,
    arguments: [String; 4],
    hub: Namespace,
    nodes: Vec<Namespace>,
    project: Project,
}

impl Fleet {
    fn start() -> Self {
        let (project, hub) = (Project::empty(), Namespace::new());
        project.write("cluster.toml", "name = \"test\"\nmaster.listen = \"10.77.0.1:4510\"\n");
        hub.sh("ip link add name hub type bridge; ip address add 10.77.0.1/16 dev hub; ip link set dev hub up; ip link set dev lo up");
        let mut fleet = Self {
            master: None,
            minions: (0..MINIONS).map(|_| None).collect(),
            arguments: Default::default(),
            hub,
            nodes: (0..MINIONS).map(|_| Namespace::new()).collect(),
            project,
        };
        fleet.restart_master();
        fleet.arguments = fleet.project.minion_arguments();
        for node in 0..MINIONS {
            let pid = fleet.nodes[node].pid();
            fleet.hub.sh(&format!(
                "ip link add name port{node} type veth peer name wire netns {pid}; ip link set dev port{node} master hub up"
            ));
            fleet.move_minion(node, 1);
            fleet.restart_minion(node);
        }
        wait_until("all have asked", || fleet.project.keys().len() == MINIONS);
        fleet.project.saltern(&["key", "accept", "--yes", "*"]).ok();
        fleet
    }

    fn restart_master(&mut self) {
        self.master = None;
        let mut command = self.hub.command(SALTERN);
        command.arg("master").current_dir(self.project.path(""));
        self.master = Some(Running::start(&mut command, &self.project.path("master.log")));
        wait_until("the master listens", || self.project.read("master.log").contains("10.77.0.1"));
    }

    fn restart_minion(&mut self, node: usize) {
        self.minions[node] = None;
        let mut command = self.nodes[node].command(minion_program());
        command
            .args(&self.arguments)
            .args(["--config", "/dev/null", "--id", &format!("m{node}"), "--data-dir"])
            .arg(self.project.path(&format!("m{node}")));
        let log = self.project.path(&format!("m{node}.log"));
        self.minions[node] = Some(Running::start(&mut command, &log));
    }

    fn move_minion(&self, node: usize, host: u8) {
        self.nodes[node].sh(&format!(
            "ip address flush dev wire; ip address add 10.77.{}.{host}/16 dev wire; ip link set dev wire up",
            node + 1
        ));
    }

    fn lose_packets(&self, node: usize, share: f32) {
        self.nodes[node].sh(&format!(
            "iptables -F; for way in INPUT OUTPUT; do iptables -A $way -m statistic --mode random --probability {share} -j DROP; done"
        ));
    }

    fn jobs(&self) -> Vec<Json> {
        self.project.json(&["job", "list", "--limit", "100000"])["jobs"].as_array().unwrap().clone()
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

#[test]
#[ignore = "needs root, iproute2 and iptables"]
fn no_job_runs_twice_or_loses_its_result() {
    let (jobs, seed) = (setting("FAULT_JOBS", 100), setting("FAULT_SEED", 1));
    let (mut fleet, mut random) = (Fleet::start(), fastrand::Rng::with_seed(seed));
    let (effects, mut acknowledged) = (fleet.project.path("effects"), BTreeMap::new());
    let mut faults = BTreeMap::<_, usize>::new();
    for number in 0..jobs {
        // The pause is the job's work, which gives the faults something to hit.
        let command = format!(
            "echo {number} $(readlink /proc/self/ns/net) >>{effects:?}; sleep 0.{}; echo {number}",
            random.u8(0..4)
        );
        let batch = if random.u8(0..5) == 0 { "3" } else { "100%" };
        let arguments = ["run", "*", "--async", "--batch", batch, "--", &command];
        acknowledged
            .insert(number, fleet.project.saltern(&arguments).ok().stdout.trim().to_owned());
        let (node, host) = (random.usize(0..MINIONS), random.u8(1..250));
        let fault = match random.u8(0..40) {
            0..=1 => ("master killed", fleet.restart_master()),
            2..=3 => ("minion killed", fleet.restart_minion(node % FIRST_SPARED)),
            4..=5 => ("partition", fleet.lose_packets(node, 1.0)),
            6..=7 => ("loss", fleet.lose_packets(node, 0.2)),
            8..=9 => ("new address", fleet.move_minion(node, host)),
            10..=11 => ("mended", (0..MINIONS).for_each(|node| fleet.lose_packets(node, 0.0))),
            _ => continue,
        };
        *faults.entry(fault.0).or_default() += 1;
    }
    (0..MINIONS).for_each(|node| fleet.lose_packets(node, 0.0));
    wait_until("every job is over", || fleet.jobs().iter().all(|job| job["finished"].is_u64()));

    let mut reports = BTreeMap::new();
    for (number, job) in &acknowledged {
        wait_until(&format!("every result of {job} is final"), || {
            let shown = fleet.project.saltern(&["--json", "job", "show", job]);
            reports.insert(number, shown.json());
            !shown.stdout.contains("provisional")
        });
    }
    let effects = fleet.project.read("effects");
    let distinct: BTreeSet<_> = effects.lines().collect();
    assert_eq!(distinct.len(), effects.lines().count(), "a job ran twice");
    let mut statuses = BTreeMap::<_, usize>::new();
    for (number, report) in &reports {
        for (node, namespace) in fleet.nodes.iter().enumerate() {
            let result = &report["nodes"][format!("m{node}")];
            let has_run = distinct.contains(&*format!("{number} {}", namespace.name()));
            let status = result["status"].as_str().unwrap();
            let is_true = match status {
                "ok" => has_run && result["stdout"] == format!("{number}\n"),
                "offline" | "skipped" => !has_run,
                "interrupted" => node < FIRST_SPARED,
                _ => false,
            };
            assert!(is_true, "job {number} on m{node}, which ran: {has_run}: {result}");
            *statuses.entry(status).or_default() += 1;
        }
    }
    println!("seed {seed}, {jobs} jobs\nfaults: {faults:?}\nresults: {statuses:?}");
    assert_eq!(faults.len(), 6, "too few jobs for every kind of fault");
    assert!(statuses["ok"] as u64 > jobs, "too little ran to show anything");
}

struct SmallDisk(std::path::PathBuf);

impl Drop for SmallDisk {
    fn drop(&mut self) {
        run(Command::new("umount").arg("--lazy").arg(&self.0));
    }
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_refuses_new_jobs_and_loses_no_result() {
    let project = Project::empty();
    let disk = SmallDisk(project.path(".saltern"));
    std::fs::create_dir(&disk.0).unwrap();
    run(Command::new("mount")
        .args(["-t", "tmpfs", "-o", "size=8m,mode=700", "tmpfs"])
        .arg(&disk.0))
    .ok();
    project.write("cluster.toml", "name = \"test\"\nmaster.listen = \"127.0.0.1:0\"\n");
    let _master = project.start(&["master"], "master.log");
    wait_until("the master listens", || project.read("master.log").contains("127.0.0.1"));
    let _web = project.start_minion("web", "web");
    project.wait_for_key("web pending");
    project.saltern(&["key", "accept", "web"]).ok();

    let (began, go) = (project.path("began"), project.path("go"));
    let held = format!("touch {began:?}; until test -e {go:?}; do sleep 0.02; done; seq 100000");
    let job = project.saltern(&["run", "web", "--async", "--", &held]).ok().stdout;
    wait_until("it has begun", || began.exists());
    assert!(std::fs::write(disk.0.join("filler"), vec![0; 8 << 20]).is_err());
    let refused = project.saltern(&["run", "web", "--", "rm", began.to_str().unwrap()]);
    refused.exits(1).says("was not started").says("disk is full");
    project.write("go", "");
    wait_until("the result waits", || project.read("master.log").contains("wait on their nodes"));
    std::fs::remove_file(disk.0.join("filler")).unwrap();
    project.saltern(&["job", "attach", job.trim()]).ok().says("\n  100000\n");
    assert!(began.exists());
}
