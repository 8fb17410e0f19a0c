//! What the master does unasked.

use serde_json::json;

use crate::rig::{Project, wait_until};

fn with_file(project: &Project, content: &str) {
    project.write("states/app.toml", format!("[file.\"/f\"]\ncontent = \"{content}\"\n"));
}

#[test]
fn a_schedule_reports_drift_and_changes_nothing() {
    let project = Project::with_nodes(2);
    with_file(&project, "right");
    project.saltern(&["set", "drift.every=1s"]).ok();
    project.saltern(&["apply"]).ok();
    std::fs::write(project.on("n-02", "/f"), "wrong").unwrap();
    project.wait_for_status("n-02", "drifted");
    project.saltern(&["status"]).ok().says("n-02 drifted: file:/f");
    assert_eq!(project.json(&["status"])["nodes"]["n-01"]["drift"], json!([]));
    assert_eq!(project.read(project.on("n-02", "/f")), "wrong");
}

#[test]
fn enforcing_uses_each_nodes_approved_revision_and_spreads_no_trial_or_unsent_edit() {
    let project = Project::with_nodes(2);
    with_file(&project, "approved");
    project.saltern(&["set", "drift.every=1s", "drift.mode=enforce"]).ok();
    project.saltern(&["apply"]).ok();
    with_file(&project, "on trial");
    project.saltern(&["apply", "n-01"]).ok();
    with_file(&project, "only previewed");
    project.saltern(&["apply", "--dry-run"]).ok();
    for (node, wanted) in [("n-01", "on trial"), ("n-02", "approved")] {
        std::fs::write(project.on(node, "/f"), "wrong").unwrap();
        wait_until("the file is repaired", || project.read(project.on(node, "/f")) != "wrong");
        assert_eq!(project.read(project.on(node, "/f")), wanted);
    }
}

#[test]
fn refresh_looks_now() {
    let project = Project::with_nodes(1);
    with_file(&project, "right");
    project.saltern(&["apply"]).ok();
    std::fs::remove_file(project.on("n-01", "/f")).unwrap();
    assert_eq!(
        project.json(&["status", "--refresh"])["nodes"]["n-01"]["drift"],
        json!(["file:/f"])
    );
}

#[test]
fn a_node_that_was_offline_for_an_apply_catches_up_unless_that_failed_elsewhere() {
    let project = Project::plain_master("127.0.0.1:0");
    let (_here, away) =
        (project.start_minion("here", "here"), project.start_minion("away", "away"));
    ["here", "away"].iter().for_each(|id| project.wait_for_key(&format!("{id} pending")));
    project.saltern(&["key", "accept", "here,away"]).ok();
    project.saltern(&["run", "away", "--async", "--", "kill $PPID"]).ok();
    project.wait_for_status("away", "offline");
    drop(away);

    let state = |content: &str| {
        format!(
            "[file.\"{}/{{{{node.id}}}}.out\"]\ncontent = \"{content}\"\n",
            project.path("").display()
        )
    };
    project.write("states/app.toml", state("good"));
    project.saltern(&["apply"]).exits(1).says("away: offline");
    project.write("states/app.toml", state("bad") + "[cmd.broken]\nrun = \"false\"\n");
    project.saltern(&["apply"]).exits(1).says("here: failed");

    let _back = project.start_minion("away", "away");
    project.wait_for_status("away", "healthy");
    assert_eq!(project.read("away.out"), "good");
}
