//! Secrets.

use std::os::unix::fs::MetadataExt;

use crate::rig::Project;

const OLD: &str = "old-Zx81-quorum";
const NEW: &str = "new-Kq47-lantern";

fn set(project: &Project, value: &str, scope: &[&str]) {
    project
        .saltern_with_input(
            &[&["secret", "set", "password"], scope].concat(),
            &format!("{value}\n"),
        )
        .ok();
}

#[test]
fn a_secret_reaches_its_file_and_no_diff_log_error_or_record() {
    let project = Project::with_nodes(1);
    set(&project, OLD, &["--role", "app"]);
    let state = r#"
        [vars]
        url = "db://{{upper secrets.password}}"
        [file."/conf"]
        content = "password={{secrets.password}}\n"
        [file."/derived"]
        content = "{{vars.url}}"
        mode = "0644"
        [service.app]
        command = "exec sleep infinity"
        env.PASSWORD = "{{secrets.password}}"
        [cmd.fails]
        run = "echo {{vars.url}}; exit 3"
        [cmd.blabs]
        run = "cat conf"
    "#;
    project.write("states/app.toml", state);
    let mut seen = String::new();
    let mut look = |project: &Project| {
        for command in [
            &["plan"][..],
            &["apply", "--dry-run"],
            &["apply"],
            &["vars", "n-01"],
            &["render", "n-01"],
            &["status"],
            &["secret", "list"],
        ] {
            seen += &(project.saltern(command).text()
                + &project.saltern(&[&["--json"], command].concat()).text());
        }
    };
    look(&project);
    assert_eq!(project.read(project.on("n-01", "/conf")), format!("password={OLD}\n"));
    assert_eq!(
        ["/conf", "/derived"]
            .map(|path| project.on("n-01", path).metadata().unwrap().mode() & 0o777),
        [0o600, 0o644]
    );
    project.saltern(&["run", "*", "--", "cat conf"]).ok();

    set(&project, NEW, &[]);
    look(&project);
    assert_eq!(
        project.read(project.on("n-01", "/derived")),
        format!("db://{}", NEW.to_uppercase())
    );
    project.write(
        "states/app.toml",
        "[file.\"/port\"]\nmode = \"{{secrets.password}}\"\n[file.\"/{{secrets.password}}\"]\n",
    );
    look(&project);
    // With the secret gone from the project, only the node knows that the old side holds one.
    project.write(
        "states/app.toml",
        "[file.\"/conf\"]\ncontent = \"none\"\n[service.app]\ncommand = \"exec sleep 1000\"\n",
    );
    project.saltern(&["secret", "rm", "password"]).ok();
    look(&project);
    assert!(
        seen.contains("exit code 3")
            && seen.contains("password=[secret]")
            && seen.contains("cannot come from a secret")
    );

    let elsewhere = walkdir::WalkDir::new(project.path(""))
        .into_iter()
        .filter_entry(|entry| entry.file_name() != "root");
    for file in elsewhere.flatten().filter(|entry| entry.file_type().is_file()) {
        seen += &String::from_utf8_lossy(&std::fs::read(file.path()).unwrap_or_default());
    }
    for secret in [OLD, NEW] {
        let shown = seen
            .to_lowercase()
            .find(&secret.to_lowercase())
            .map(|at| seen.get(at.saturating_sub(200)..at + 20));
        assert_eq!(shown, None);
    }
}

#[test]
fn a_secret_is_only_for_its_scope() {
    let project = Project::with_nodes(2);
    project
        .saltern_with_input(&["secret", "set", "password"], OLD)
        .exits(2)
        .says("--role, --pool or --node");
    set(&project, OLD, &["--node", "n-01"]);
    project.write("states/app.toml", "[file.\"/f\"]\ncontent = \"{{secrets.password}}\"\n");
    project.saltern(&["check"]).exits(2).says("is not for n-02");
    project.write(
        "states/app.toml",
        "[file.\"/f\"]\ncontent = '{{default secrets.password \"none\"}}'\n",
    );
    project.saltern(&["apply"]).ok();
    assert_eq!(["n-01", "n-02"].map(|node| project.read(project.on(node, "/f"))), [OLD, "none"]);
}

#[test]
fn a_teammate_sets_and_checks_without_the_key_and_rekey_lets_them_in() {
    let (owner, teammate) = (Project::with_nodes(1), Project::empty());
    set(&owner, OLD, &["--pool", "n"]);
    owner.write("states/app.toml", "[file.\"/f\"]\ncontent = \"{{secrets.password}}\"\n");
    let copy = |from: &Project, to: &Project| {
        ["cluster.toml", "secrets.toml", "states/app.toml"]
            .map(|file| to.write(file, from.read(file)))
    };
    copy(&owner, &teammate);
    teammate.saltern(&["check"]).ok();
    set(&teammate, NEW, &[]);
    assert!(!teammate.path(".saltern").exists());
    teammate.saltern(&["up", "--yes"]).exits(2).says("cannot decrypt the secret `password`");

    copy(&teammate, &owner);
    owner.saltern(&["apply"]).ok();
    assert_eq!(owner.read(owner.on("n-01", "/f")), NEW);
    let recipient =
        |project: &Project| project.saltern(&["secret", "recipient"]).ok().stdout.trim().to_owned();
    owner.saltern(&["secret", "rekey", "--add", "age1nonsense"]).exits(2);
    owner
        .saltern(&[
            "secret",
            "rekey",
            "--add",
            &recipient(&teammate),
            "--remove",
            &recipient(&owner),
        ])
        .ok();
    owner.saltern(&["apply"]).exits(2).says("cannot decrypt");
    copy(&owner, &teammate);
    teammate.saltern(&["up", "--yes"]).ok();
    assert_eq!(teammate.read(teammate.on("n-01", "/f")), NEW);
}

#[test]
fn each_stack_has_its_own_secrets_and_key() {
    let project = Project::init("hello");
    project.write("cluster.prod.toml", "");
    set(&project, OLD, &["--role", "*"]);
    set(&project, NEW, &["--role", "*", "--stack", "prod"]);
    let recipients = |arguments: &[&str]| {
        project.json(&[&["secret", "list"], arguments].concat())["recipients"].clone()
    };
    assert_ne!(recipients(&[]), recipients(&["--stack", "prod"]));
    assert!(project.read("secrets.prod.toml").contains("[secret.password]"));
}
