//! Output, exit codes and errors.

use serde_json::json;

use crate::rig::{Local, Project, fingerprint_of, processes_of, wait_until};

#[test]
fn a_misspelt_key_or_variable_gives_its_place_and_a_suggestion_and_nothing_is_launched() {
    let slips = [
        ("cluster.toml", "count =", "cuont =", "cluster.toml:11", "did you mean `count`?"),
        (
            "cluster.toml",
            "vars.nodes",
            "vars.nodez",
            "cluster.toml:11",
            "did you mean `vars.nodes`?",
        ),
        ("cluster.toml", "[\"hello\"]", "[\"helo\"]", "cluster.toml:12", "did you mean `hello`?"),
        (
            "cluster.toml",
            "hello.greeting",
            "hello.greting",
            "cluster.toml:7",
            "did you mean `hello.greeting`?",
        ),
        (
            "cluster.toml",
            "[outputs]",
            "[sandbox]\nmemroy = 1\n[outputs]",
            "cluster.toml:15",
            "did you mean `memory`?",
        ),
        (
            "states/hello/init.toml",
            "template =",
            "templat =",
            "states/hello/init.toml:8",
            "did you mean `template`?",
        ),
        (
            "states/hello/init.toml",
            "[dir.",
            "[dri.",
            "states/hello/init.toml:10",
            "did you mean `dir`?",
        ),
        (
            "states/hello/init.toml",
            "dir:/var/lib/hello",
            "dir:/var/lib/helo",
            "states/hello/init.toml:15",
            "did you mean `dir:/var/lib/hello`?",
        ),
        (
            "states/hello/greeting.hbs",
            "{{address}}",
            "{{adress}}",
            "states/hello/greeting.hbs:3",
            "did you mean `address`?",
        ),
    ];
    for (file, right, wrong, place, suggestion) in slips {
        let project = Project::init("hello");
        project.write(file, project.read(file).replace(right, wrong));
        let before = fingerprint_of(&project.path(""));
        for command in [&["check"][..], &["plan"], &["up", "--yes"], &["apply"]] {
            project.saltern(command).exits(2).says(place).says(suggestion);
        }
        let error = &project.saltern(&["--json", "check"]).json()["errors"][0];
        assert_eq!(format!("{}:{}", error["file"].as_str().unwrap(), error["line"]), place);
        assert_eq!(fingerprint_of(&project.path("")), before);
    }
}

#[test]
fn up_and_down_need_a_yes_off_a_terminal() {
    let project = Project::init("hello");
    project.saltern(&["up"]).exits(2).says("node-[01-03]").says("--yes");
    assert_eq!(processes_of(&project.path(".saltern")), [].into());
    assert_eq!(project.master()["address"], json!(null));
    project.saltern(&["up", "--yes"]).ok();
    project.saltern(&["down"]).exits(2).says("--yes");
    project.saltern(&["ping"]).ok().says("node-[01-03]: ok");
    assert_eq!(
        project.saltern(&["output", "nodes"]).ok().stdout,
        "[\"node-01\",\"node-02\",\"node-03\"]\n"
    );
    project.saltern(&["output", "nodse"]).exits(2).says("did you mean `nodes`?");
}

#[test]
fn every_targeted_node_gets_a_status_and_the_exit_code_tells_the_truth() {
    let project = Project::with_nodes(2);
    let ran = project
        .saltern(&[
            "--json",
            "run",
            "*",
            "--",
            "echo out; echo err >&2; case $PWD in *n-02*) exit 7;; esac",
        ])
        .exits(1)
        .json();
    assert_eq!(
        ran["nodes"]["n-01"],
        json!({"status": "ok", "exit_code": 0, "size": 8, "stdout": "out\n", "stderr": "err\n"})
    );
    assert_eq!(
        (&ran["ok"], &ran["nodes"]["n-02"]["status"], &ran["nodes"]["n-02"]["exit_code"]),
        (&json!(false), &json!("failed"), &json!(7))
    );
    assert!(ran["job"].is_string());
    assert_eq!(
        project.json(&["run", "n-01", "--", "echo", "$HOME", "a;b"])["nodes"]["n-01"]["stdout"],
        "$HOME a;b\n"
    );

    project.saltern(&["ping", "pool=other"]).exits(1).says("No node matches");
    project.saltern(&["ping", "n-01,n-03"]).exits(1).says("n-03: offline");
    project.saltern(&["ping", "pol=n"]).exits(2).says("did you mean `pool`?");
    let picked = project.json(&["ping", "(role=app and not n-01) and facts.init=none"]);
    assert_eq!(picked["nodes"].as_object().unwrap().keys().collect::<Vec<_>>(), ["n-02"]);

    project
        .saltern(&["run", "n-01", "--timeout", "100ms", "--", "sleep 1001 & sleep 1001"])
        .exits(1)
        .says("timed out");
    wait_until("its whole group is gone", || {
        !processes_of(&project.path("")).values().any(|command| command.contains("1001"))
    });

    project.saltern(&["run", "n-02", "--async", "--", "kill $PPID"]).ok();
    project.wait_for_status("n-02", "offline");
    assert_eq!(
        project.saltern(&["--json", "ping"]).exits(1).json()["nodes"]["n-02"]["status"],
        "offline"
    );
}

#[test]
fn a_nodes_output_survives_whole_and_cannot_drive_the_terminal() {
    let project = Project::with_nodes(1);
    let command = ["run", "*", "--", r"printf '\033[2J\377'"];
    assert!(!project.saltern(&command).ok().says("[2J").stdout.contains('\x1b'));
    assert_eq!(project.json(&command)["nodes"]["n-01"]["stdout_base64"], "G1sySv8=");
}

#[test]
fn set_keeps_comments_and_line_ends_and_refuses_what_would_break() {
    let project = Project::empty();
    let before = "\u{feff}name = \"t\" # ours\r\n\r\n[vars]\r\n# how many\r\nn = 1 # few\r\n\r\n[pool.a]\r\ncount = \"{{vars.n}}\"\r\n";
    project.write("cluster.toml", before);
    project
        .saltern(&["set", "n=many"])
        .exits(2)
        .says("cluster.toml is unchanged")
        .says("the value comes from cluster.toml:5");
    project.saltern(&["set", "pool.a.cuont=2"]).exits(2).says("did you mean `count`?");
    assert_eq!(project.read("cluster.toml"), before);
    project.saltern(&["set", "n=3"]).ok();
    assert_eq!(project.read("cluster.toml"), before.replace("n = 1", "n = 3"));
    project.saltern(&["init"]).exits(2).says("exists already");
}

#[test]
fn values_arrive_byte_for_byte_from_a_file_and_from_the_command_line() {
    let values = [
        "3006.10",
        "007",
        "1e3",
        "0x1F",
        "1_000",
        "no",
        "2027-01-02",
        " a=b&<c> ",
        "é\"\\",
        "+1",
        "a # b",
    ];
    let project = Project::with_nodes(1);
    project.write(
        "states/app.toml",
        "[vars]\nbare = 3006.10\nv = 0\n[file.\"/v\"]\ncontent = \"{{vars.v}}|{{vars.bare}}\"\n",
    );
    let local = Local::new("[file.\"@/v\"]\ncontent = \"{{vars.v}}\"\n");
    for value in values {
        project.saltern(&["set", &format!("v={value}")]).ok();
        project.saltern(&["apply"]).ok();
        assert_eq!(project.read(project.on("n-01", "/v")), format!("{value}|3006.10"));
    }
    for value in values.into_iter().chain(["{{facts.hostname}}"]) {
        local.apply(&["--var", &format!("v={value}")]).ok();
        assert_eq!(local.read("v"), value);
    }
}

#[test]
fn vars_and_render_show_a_node_even_before_it_exists() {
    let project = Project::init("hello");
    project.write("cluster.prod.toml", "vars.hello.greeting = \"Good day\"\n");
    let greeting = |arguments: &[&str]| {
        project.json(&[arguments, &["vars", "node-01"]].concat())["vars"]["hello.greeting"].clone()
    };
    assert_eq!(greeting(&[]), json!({"value": "Hello", "file": "cluster.toml", "line": 7}));
    assert_eq!(
        greeting(&["--stack", "prod"]),
        json!({"value": "Good day", "file": "cluster.prod.toml", "line": 1})
    );
    project.saltern(&["vars", "node-1"]).exits(2).says("did you mean `node-01`?");
    project
        .saltern(&["render", "node-01"])
        .ok()
        .says("known after launch")
        .says("watch = [\"file:/etc/hello/greeting\"]");
    project.saltern(&["up", "--yes"]).ok();
    project.saltern(&["render", "node-02"]).ok().says("Hello from node-02");
}

#[test]
fn facts_describe_the_machine_and_include_the_operators_own() {
    let project = Project::with_nodes(1);
    project.write(
        ".saltern/nodes/n-01/root/etc/saltern/facts.d/site.toml",
        "\u{feff}rack = \"r7\"\r\n",
    );
    let facts = &project.json(&["facts"])["nodes"]["n-01"]["facts"];
    assert_eq!(facts["kernel"], project.read("/proc/sys/kernel/osrelease").trim());
    assert_eq!(
        (&facts["arch"], &facts["memory"], &facts["init"]),
        (&json!(std::env::consts::ARCH), &json!(1536 << 20), &json!("none"))
    );
    assert_eq!(facts["addresses"][0], project.json(&["status"])["nodes"]["n-01"]["address"]);
    assert!(
        facts["cpu"]["count"].as_u64() > Some(0)
            && facts["disks"].is_array()
            && facts["package_manager"].is_string()
    );
    assert!(project.read("/etc/os-release").contains(facts["os"]["name"].as_str().unwrap()));
    project.saltern(&["ping", "facts.custom.site.rack=r7"]).ok();

    project.write(".saltern/nodes/n-01/root/etc/saltern/facts.d/site.toml", "rack = ");
    project.saltern(&["apply"]).exits(1).says("facts.d/site.toml");
}

#[test]
fn a_node_whose_catalog_does_not_compile_is_left_as_it_is() {
    let project = Project::with_nodes(2);
    project.write(".saltern/nodes/n-01/root/etc/saltern/facts.d/site.json", "{\"rack\": 7}");
    project.write(
        "states/app.toml",
        "[file.\"/first\"]\n[file.\"/rack\"]\ncontent = \"{{facts.custom.site.rack}}\"\n",
    );
    let before = fingerprint_of(&project.on("n-02", ""));
    project.saltern(&["apply"]).exits(1).says("n-02: failed").says("states/app.toml:3");
    project.saltern(&["apply", "n-02"]).exits(2).says("`facts.custom.site` is not defined");
    assert_eq!(fingerprint_of(&project.on("n-02", "")), before);
    assert_eq!(project.read(project.on("n-01", "/rack")), "7");
}

#[test]
fn a_dry_run_shows_diffs_and_a_resource_that_is_taken_out_stays() {
    let project = Project::with_nodes(1);
    project.write("states/app.toml", "[file.\"/a\"]\ncontent = \"one\\ntwo\\n\"\n[file.\"/b\"]\n");
    project.saltern(&["apply"]).ok();
    project.write("states/app.toml", "[file.\"/a\"]\ncontent = \"one\\nthree\\n\"\n");
    for command in [&["apply", "--dry-run", "--exit-code"][..], &["plan", "--exit-code"]] {
        project
            .saltern(command)
            .exits(3)
            .says("-two\n")
            .says("+three\n")
            .says("no longer managed, and left as it is: file:/b");
    }
    assert_eq!(project.read(project.on("n-01", "/a")), "one\ntwo\n");
    project.saltern(&["apply"]).ok();
    assert!(project.on("n-01", "/b").exists());
}

#[test]
fn one_state_alone_spares_what_the_nodes_roles_claim() {
    let project = Project::with_nodes(1);
    project.write("states/app.toml", "[file.\"/etc/d/role\"]\n");
    project.saltern(&["apply"]).ok();
    project.write("states/app.toml", "[file.\"/etc/d/role\"]\ncontent = \"not yet\"\n");
    project.write("states/tidy.toml", "[dir.\"/etc/d\"]\npurge = true\n");
    project.write(".saltern/nodes/n-01/root/etc/d/stray", "");
    project.saltern(&["apply", "--state", "tidi"]).exits(2).says("did you mean `tidy`?");
    project.saltern(&["apply", "--state", "tidy"]).ok();
    assert_eq!(std::fs::read(project.on("n-01", "/etc/d/role")).unwrap(), b"");
    assert!(!project.on("n-01", "/etc/d/stray").exists());
}

#[test]
fn the_schemas_describe_the_files() {
    let schemas = Project::empty().json(&["schema"]);
    let file =
        &schemas["state"]["properties"]["file"]["anyOf"][0]["additionalProperties"]["anyOf"][0];
    assert_eq!(file["additionalProperties"], false);
    assert!(
        file["properties"]["mode"]["description"].is_string()
            && file["properties"]["require"].is_object()
    );
    assert_eq!(schemas["cluster"]["required"], json!(["name"]));
    assert!(
        schemas["cluster"]["properties"]["sandbox"]["anyOf"][0]["properties"]["memory"].is_object()
    );
}
