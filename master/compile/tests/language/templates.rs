use crate::*;

#[test]
fn strictness_has_no_holes() {
    let holes = [
        ("{{#if vars.enabeld}}x{{/if}}", "did you mean `vars.enabled`?"),
        ("{{#unless vars.enabeld}}x{{/unless}}", "did you mean `vars.enabled`?"),
        ("{{#each vars.lsit}}x{{else}}none{{/each}}", "did you mean `vars.list`?"),
        ("{{#with vars.tabel}}x{{/with}}", "did you mean `vars.table`?"),
        ("{{#each vars.enabled}}x{{/each}}", "needs a list or a table"),
        ("{{vars.table}}", "this is a table"),
        ("{{vars.list}}", "this is a list"),
        ("{{vars.list.2}}", "a list of 2"),
        ("{{lookup vars.table \"b\"}}", "there is no entry for b"),
        ("{{enabled}}", "did you mean `vars.enabled`?"),
        ("{{uper \"a\"}}", "did you mean `upper`?"),
        ("{{upper \"a\" \"b\"}}", "is written (upper TEXT)"),
        ("{{#if vars.quoted}}x{{/if}}", "write false, without quotes"),
        ("{{div 1 0}}", "divides by zero"),
        ("{{mul 9223372036854775807 2}}", "too large"),
        ("{{fail \"no \" vars.enabled}}", "no true"),
        ("{{#each (peers \"ap\")}}{{/each}}", "did you mean `app`?"),
        ("{{#if vars.enabled}}x", "is not closed"),
        ("{{vars.circle}}", "in terms of itself"),
    ];
    let vars = "enabled = true\nquoted = 'False'\nlist = [1, 2]\ntable.a = 1\ncircle = '{{vars.round}}'\nround = '{{vars.circle}}'";
    for (template, why) in holes {
        assert_says(
            &render(vars, &format!("first line\n{template}")).unwrap_err(),
            &[why, if template.contains("circle") { "app.toml:" } else { "t.hbs:2" }],
        );
    }
    let unpooled = Member {
        address: Some([10, 0, 0, 1].into()),
        roles: vec!["app".into()],
        ..Member::new("web".parse().unwrap())
    };
    let project =
        load(&[("states/app.toml", "[file.'/f']\ncontent = 'pool {{node.pool}}'")], None).unwrap();
    assert_says(
        &project.compile(&launched(&project), &unpooled, Some(&facts()), None).unwrap_err(),
        &["this is nothing"],
    );
}

#[test]
fn nothing_is_escaped_and_data_is_never_rendered_again() {
    let vars = "a = \"<a href='x'>&=\"\nbraces = '\\{{vars.a}}'\nhidden = 'shown'";
    assert_eq!(
        render(vars, "{{vars.a}} {{vars.braces}} {{facts.custom.tag}}").unwrap(),
        "<a href='x'>&= {{vars.a}} {{vars.hidden}}"
    );
    assert_eq!(render("", "{{{{raw}}}}{{.Go}}{{{{/raw}}}}").unwrap(), "{{.Go}}");
}

#[test]
fn blocks_see_their_items_and_everything_around_them() {
    let vars = "sep = '-'\nt = { b = [1, 2], a = [] }";
    let template = "{{#each vars.t as |numbers name|}}\n{{@index}}{{@key}}:{{#each numbers}}{{name}}{{vars.sep}}{{this}}{{#unless @last}},{{/unless}}{{else}}none{{/each}}\n{{/each}}\n";
    assert_eq!(render(vars, template).unwrap(), "0a:none\n1b:b-1,b-2\n");
    assert_eq!(render("", "{{#each pools.n}}{{#each roles}}{{../id}}@{{@root.node.id}}/{{this}} {{/each}}{{/each}}").unwrap(), "n-01@n-01/app n-02@n-01/app ");
    assert_eq!(
        render("n = 2", "{{#if (eq vars.n 1)}}one{{else if (eq vars.n 2)}}two{{else}}many{{/if}}")
            .unwrap(),
        "two"
    );
}

#[test]
fn partials_take_arguments_and_keep_their_indent() {
    let files = [
        ("states/app.toml", "[file.'/f']\ntemplate = 'web/t.hbs'"),
        ("states/web/t.hbs", "a {\n  {{> parts/listen port=80}}\n}\n"),
        ("states/web/parts/listen.hbs", "listen {{port}};\nname {{node.id}};\n"),
    ];
    assert_eq!(
        content(&compile_files(&files).unwrap(), "file:/f"),
        "a {\n  listen 80;\n  name n-01;\n}\n"
    );
}

#[test]
fn variables_derive_from_one_another_and_from_the_system() {
    let vars = r#"
        half = "{{div vars.whole 2}}"
        whole = '{{bytes facts.memory "GB"}}'
        names = { debian = "apache2", redhat = "httpd" }
        name = "{{lookup vars.names facts.os.id facts.os.family}}"
        unread = "{{fail 'never rendered'}}"
    "#;
    assert_eq!(render(vars, "{{add vars.half 1}} {{vars.name}}").unwrap(), "5 apache2");
}

#[test]
fn encoders_keep_text_as_text() {
    let vars = "t = { no = \"no\", \"a b\" = \"x\\ny: é\", n = 1.10, list = [{ k = true }, []], sub = { \"#\" = \" \\\\\" } }";
    let yaml = "\"a b\": \"x\\ny: é\"\nlist:\n  - k: true\n  - []\n\"n\": 1.10\n\"no\": \"no\"\nsub:\n  \"#\": \" \\\\\"\n";
    assert_eq!(render(vars, "{{yaml vars.t}}").unwrap(), yaml);
    assert_eq!(
        render(&vars.replace("{ k = true }, []", "1, 2"), "{{properties vars.t}}").unwrap(),
        "a\\ b=x\\ny: \\u00e9\nlist=1,2\nn=1.10\nno=no\nsub.\\#=\\ \\\\\n"
    );
}

#[test]
fn what_nodes_share_of_a_long_render_is_only_what_they_would_each_make_alike() {
    let cluster = "name = 't'\nvars.port = 1\npool.a = { count = 40, roles = ['app'] }\npool.b = { count = 2, roles = ['app'], vars.port = 2 }";
    let state = r#"
[file."/f"]
for_each = ["x", "y"]
path = "/{{item}}"
content = '{{#each (peers "app")}}{{#if (eq id node.id)}}{{@index}}{{/if}}{{/each}} {{#each (peers "app")}}{{#if @last}}{{vars.port}}{{item}}{{/if}}{{/each}}'
"#;
    let project = load(&[("cluster.toml", cluster), ("states/app.toml", state)], None).unwrap();
    let fleet = launched(&project);
    for (place, member) in fleet.members().iter().enumerate() {
        let compiled = project.compile(&fleet, member, Some(&facts()), None).unwrap();
        let wanted = ["x", "y"]
            .map(|item| saltern_common::Hash::of(format!("{place} {}{item}", 1 + place / 40)));
        assert_eq!(Vec::from_iter(compiled.catalog.contents().map(|it| it.hash)), wanted);
    }
}
