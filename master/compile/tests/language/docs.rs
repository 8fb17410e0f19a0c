//! The manual's examples compile, and its references are complete.

use saltern_compile::schema;

use crate::*;

fn page(name: &str) -> String {
    std::fs::read_to_string(format!("{}/../../docs/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// What the examples take for granted.
const AROUND: [(&str, &str); 8] = [
    ("states/app.toml", ""),
    ("states/app.conf.hbs", "port={{vars.app.port}}"),
    ("states/app.tar.gz", ""),
    ("states/www/index.html", ""),
    ("states/nginx.asc", ""),
    ("states/nginx.toml", ""),
    ("states/base.toml", ""),
    ("secrets.toml", "[secret.db_password]\nroles = ['*']\nvalue = ''"),
];

/// An example is a state, unless its first line is a comment that names its file. Those files stay for the rest of the page.
#[test]
fn every_example_compiles() {
    let mut count = 0;
    for name in [
        "states.md",
        "resources.md",
        "templates.md",
        "secrets.md",
        "cluster.md",
        "presto.md",
        "ec2.md",
        "machines.md",
        "rollouts.md",
        "zookeeper.md",
        "dcos.md",
        "operations.md",
    ] {
        let text = page(name);
        let mut files = AROUND.to_vec();
        for example in text.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap())
        {
            let path = example
                .lines()
                .next()
                .and_then(|line| line.strip_prefix("# "))
                .filter(|path| path.ends_with(".toml"));
            files.push((path.unwrap_or("states/app.toml"), example));
            let outcome = load(&files, None)
                .and_then(|project| project.check().unless_errors(()))
                .and_then(|()| compile_files(&files));
            assert!(outcome.is_ok(), "in {name}:\n{example}\n{}", outcome.unwrap_err());
            count += 1;
        }
    }
    assert!(count > schema::resources().len());
}

#[test]
fn every_resource_type_and_key_is_in_the_reference() {
    let text = page("resources.md");
    for (name, schema) in schema::resources() {
        let section = text
            .split(&format!("\n## {name}\n"))
            .nth(1)
            .unwrap_or_else(|| panic!("no section for {name}"))
            .split("\n## ")
            .next()
            .unwrap();
        assert!(section.contains(&format!("\n[{name}.")), "{name} has no example");
        for key in schema["properties"].as_object().unwrap().keys() {
            assert!(section.contains(&format!("| `{key}` |")), "{name} lacks {key}");
        }
    }
}

/// The rows are ``| `{{EXAMPLE}}` | `RESULT` | MEANING |``, with ⏎ for a line end.
#[test]
fn every_helper_is_in_the_reference_and_gives_what_it_says() {
    let text = page("templates.md");
    let vars = text
        .split("## Helpers")
        .nth(1)
        .unwrap()
        .split("```toml\n[vars]\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let rows: Vec<_> =
        text.lines().filter_map(|line| line.strip_prefix("| `{{")?.split_once("` | ")).collect();
    for (example, rest) in &rows {
        let (example, result) = (format!("{{{{{example}"), rest.split('`').nth(1).unwrap());
        match render(vars, &example) {
            Ok(rendered) => assert_eq!(rendered.replace('\n', "⏎"), result, "{example}"),
            Err(problems) => assert!(
                result.starts_with("error: ") && problems.to_string().contains(result),
                "{example}: {problems}"
            ),
        }
    }
    for helper in schema::helpers() {
        let calls = |example: &str| {
            example.starts_with(&format!("{helper} ")) || example.contains(&format!("({helper} "))
        };
        assert!(rows.iter().any(|(example, _)| calls(example)), "the helper {helper} has no row");
    }
}
