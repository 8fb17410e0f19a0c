//! The ec2 provider, through the real SDK, against the stand-in.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::path::Path;

use saltern_ec2_standin::{IMAGE, StandIn};

use crate::rig::{Project, SALTERN, node_image, static_minion};

pub fn on_ec2(mut project: Project, stand_in: &StandIn, minion: &Path) -> Project {
    project.environment = stand_in.environment();
    let address = format!("{}:4510", stand_in.cloud().host_address());
    // With no containers, nothing dials the master.
    let listen = if address.starts_with("10.") { &address } else { "127.0.0.1:0" };
    let settings = [
        format!("ec2.image={IMAGE}"),
        format!("master.address={address}"),
        format!("master.listen={listen}"),
        format!("master.minion={}", minion.display()),
    ];
    let fixed = ["set", "provider=ec2", "ec2.region=us-east-1", "ec2.instance_type=t3.small"];
    project
        .saltern(&fixed.into_iter().chain(settings.iter().map(String::as_str)).collect::<Vec<_>>())
        .ok();
    project
}

/// Three nodes that are only records, so every `up` ends with their not connecting.
fn of_records(stand_in: &StandIn) -> Project {
    let project = Project::init("hello");
    project.write("minion", &std::fs::read(SALTERN).unwrap()[..64]);
    let minion = project.path("minion");
    let project = on_ec2(project, stand_in, &minion);
    project.saltern(&["set", "master.boot_timeout=0"]).ok();
    project
}

fn up(project: &Project) {
    project
        .saltern(&["up", "--yes", "--allow-destroy"])
        .exits(1)
        .says("has not connected")
        .says("its console ends:");
}

fn node_names(project: &Project) -> Vec<String> {
    project.json(&["status"])["nodes"].as_object().unwrap().keys().cloned().collect()
}

fn machine_steps(project: &Project) -> Vec<String> {
    let describe = |row: &serde_json::Value| {
        format!("{} {}", row["action"].as_str().unwrap(), row["name"].as_str().unwrap())
    };
    project.json(&["plan"])["actions"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["action"] != "unknown")
        .map(describe)
        .collect()
}

#[test]
fn a_pool_is_one_tagged_launch_with_safe_defaults() {
    let stand_in = StandIn::start(0, None).unwrap();
    let project = of_records(&stand_in);
    stand_in.cloud().page_size = 2;
    project.saltern(&["plan"]).ok().says("security group").says("node-[01-03]");
    assert!(stand_in.cloud().calls.iter().all(|call| call.starts_with("Describe")));
    up(&project);
    assert_eq!(machine_steps(&project), [""; 0]);

    let cloud = stand_in.cloud();
    assert_eq!((cloud.count_calls("RunInstances"), cloud.live_instances().len()), (1, 3));
    let (instance, (group_id, group)) =
        (&cloud.instances[2], cloud.groups.first_key_value().unwrap());
    assert_eq!(
        (&*instance.tags["saltern:pool"], &*instance.tags["saltern:nodes"]),
        ("node", "1-3")
    );
    assert_eq!(instance.parameter("ClientToken"), Some(&*instance.tags["saltern:launch"]));
    assert_eq!(instance.parameter("MetadataOptions.HttpTokens"), Some("required"));
    assert_eq!(instance.parameter("BlockDeviceMapping.1.Ebs.Encrypted"), Some("true"));
    assert_eq!(
        group.rules.values().map(|rule| &rule.source).collect::<Vec<_>>(),
        [group_id],
        "nothing is open but among the nodes"
    );
    assert_eq!(project.json(&["status"])["nodes"]["node-03"]["instance"], instance.id);
}

#[test]
fn a_launch_whose_answer_is_lost_is_replayed_and_never_doubled() {
    let stand_in = StandIn::start(0, None).unwrap();
    let project = of_records(&stand_in);
    stand_in.cloud().lost_replies.extend([
        ("RunInstances", 3),
        ("CreateSecurityGroup", 1),
        ("AuthorizeSecurityGroupIngress", 1),
    ]);
    stand_in.cloud().listings_lag = true;
    project.saltern(&["up", "--yes"]).exits(1).says("may or may not have been launched");
    crate::rig::kill(project.master()["pid"].as_u64().unwrap());
    // Even with other settings, the journal's request is what is sent again.
    project.saltern(&["set", "ec2.instance_type=t3.medium"]).ok();
    up(&project);
    assert_eq!(machine_steps(&project), [""; 0], "what is new is trusted over a listing");
    assert_eq!(stand_in.cloud().instances_and_groups(), (3, 1));
    stand_in.cloud().listings_lag = false;
    project.saltern(&["plan"]).ok().says("3 of pool node keep instance_type t3.small");
}

#[test]
fn down_finds_what_an_interrupted_launch_made() {
    let stand_in = StandIn::start(0, None).unwrap();
    let project = of_records(&stand_in);
    stand_in.cloud().lost_replies.insert("RunInstances", 3);
    stand_in.cloud().listings_lag = true;
    project.saltern(&["up", "--yes"]).exits(1);
    project.saltern(&["master", "stop"]).ok();
    project.saltern(&["down", "--yes"]).ok();
    assert_eq!(stand_in.cloud().instances_and_groups(), (0, 0));
}

#[test]
fn a_lack_of_capacity_shows_at_once_and_what_launched_is_kept() {
    let stand_in = StandIn::start(0, None).unwrap();
    let project = of_records(&stand_in);
    stand_in.cloud().capacity = 2;
    project.saltern(&["up", "--yes"]).exits(1).says("only 2 of pool node's 3");
    project.saltern(&["up", "--yes"]).exits(1).says("InsufficientInstanceCapacity");
    assert_eq!(stand_in.cloud().count_calls("RunInstances"), 2);
    stand_in.cloud().capacity = 5;
    stand_in
        .cloud()
        .refusals
        .insert("RunInstances", ["RequestLimitExceeded", "InvalidGroup.NotFound"].into());
    up(&project);
    assert_eq!((node_names(&project).len(), stand_in.cloud().instances.len()), (3, 3));
}

#[test]
fn what_is_changed_by_hand_is_put_right_and_nothing_else_is_touched() {
    let stand_in = StandIn::start(0, None).unwrap();
    let (project, namesake) = (of_records(&stand_in), of_records(&stand_in));
    project.saltern(&["set", "name=same"]).ok();
    project.saltern(&["set", "ec2.allow=[{ port = 22, from = \"10.0.0.0/8\" }]"]).ok();
    up(&project);
    up(&namesake);
    // As if the two had started at the same moment.
    let rename = |tags: &mut BTreeMap<_, _>| tags.insert("saltern:cluster".into(), "same".into());
    stand_in.cloud().instances.iter_mut().for_each(|instance| drop(rename(&mut instance.tags)));
    stand_in.cloud().groups.values_mut().for_each(|group| drop(rename(&mut group.tags)));

    stand_in.cloud().instances[0].set_state("stopped").unwrap();
    stand_in.cloud().instances[1].set_state("terminated").unwrap();
    stand_in.cloud().instances[2].tags.clear();
    assert_eq!(machine_steps(&project), ["start node-01", "create node-02"]);

    project.saltern(&["set", "nodes=2", "ec2.allow=[{ port = 80, from = \"fd00::1/64\" }]"]).ok();
    project
        .saltern(&["plan"])
        .says("allow TCP 80 from fd00::/64; stop allowing TCP 22 from 10.0.0.0/8");
    up(&project);
    assert_eq!((machine_steps(&project).len(), node_names(&project).len()), (0, 2));
    project.saltern(&["down", "--yes"]).ok();
    assert_eq!(stand_in.cloud().instances_and_groups(), (3, 1));
    assert_eq!(machine_steps(&namesake), [""; 0]);
}

#[test]
fn what_would_waste_money_or_lose_track_of_it_is_refused() {
    let stand_in = StandIn::start(0, None).unwrap();
    let project = of_records(&stand_in);
    let original = project.read("cluster.toml");
    let refused = |setting: &str, code, why: &str| {
        project.saltern(&["set", setting]).ok();
        project.saltern(&["up", "--yes"]).exits(code).says(why);
        project.write("cluster.toml", &original);
    };
    refused("master.address=127.0.0.1:4510", 2, "would reach itself");
    refused("master.minion=/no/such/minion", 2, "packaging/static-minion.sh");
    refused("master.minion=/etc/os-release", 2, "is for something else");
    refused("ec2.image=ami-0", 1, "InvalidAMIID.NotFound");
    stand_in.cloud().refusals.insert("DescribeInstances", ["UnauthorizedOperation"].into());
    refused("nodes=3", 1, "ec2:DescribeInstances");
    assert!(stand_in.cloud().calls.iter().all(|call| call.starts_with("Describe")));

    up(&project);
    refused("ec2.region=eu-west-1", 2, "in us-east-1, but");
    refused("provider=sandbox", 2, "with the provider ec2");
    let vpc = std::mem::replace(&mut stand_in.cloud().vpc, "vpc-of-another-account".to_owned());
    project.saltern(&["down", "--yes"]).exits(2).says("vpc-of-another-account");
    stand_in.cloud().vpc = vpc;
}

#[test]
fn over_http_the_master_serves_its_minion_and_nothing_else() {
    let stand_in = StandIn::start(0, None).unwrap();
    let project = of_records(&stand_in);
    up(&project);
    let get = |path: String| {
        let mut stream =
            std::net::TcpStream::connect(project.master()["address"].as_str().unwrap()).unwrap();
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        let mut start = [0; 12];
        stream.read_exact(&mut start).unwrap();
        start.ends_with(b"200")
    };
    let hash = |file| saltern_common::Hash::of(std::fs::read(project.path(file)).unwrap());
    assert!(get(format!("/minion/{}", hash("minion"))));
    assert!(
        ![
            format!("/minion/{}", hash("cluster.toml")),
            "/minion/..%2Fca%2Fkey.pem".to_owned(),
            "/".to_owned()
        ]
        .map(get)
        .contains(&true)
    );
}

#[test]
#[ignore = "needs root and Podman"]
fn an_instance_does_not_run_a_minion_with_the_wrong_hash() {
    let stand_in = StandIn::start(0, Some(node_image())).unwrap();
    let project = on_ec2(Project::init("hello"), &stand_in, &static_minion());
    project
        .saltern(&["set", "nodes=1", "master.minion_url=file:///bin/true", "master.boot_timeout=0"])
        .ok();
    project.saltern(&["up", "--yes"]).exits(1);
    let instance = |script: &str| {
        stand_in.cloud().instances[0].container.as_ref().unwrap().shell(script).unwrap()
    };
    assert_eq!(
        instance(
            "cloud-init status --wait >/dev/null || true; ls -A /usr/bin | grep saltern || true"
        ),
        ""
    );
    project.saltern(&["up", "--yes"]).exits(1).says("is not the minion that the master named");
    assert_eq!(node_names(&project), ["node-01"]);
}

#[test]
fn a_project_without_the_clusters_authority_neither_doubles_nor_destroys_it() {
    let stand_in = StandIn::start(0, None).unwrap();
    let (first, second) = (of_records(&stand_in), of_records(&stand_in));
    first.saltern(&["set", "name=shop"]).ok();
    up(&first);
    second.saltern(&["set", "name=shop"]).ok();
    for command in [&["plan"][..], &["up", "--yes"]] {
        second.saltern(command).exits(1).says("another master has a cluster called shop");
    }
    second.saltern(&["down", "--yes"]).ok();
    assert_eq!(stand_in.cloud().instances_and_groups(), (3, 1));
    second.saltern(&["set", "name=other"]).ok();
    up(&second);
    assert_eq!(stand_in.cloud().instances_and_groups(), (6, 2));
}
