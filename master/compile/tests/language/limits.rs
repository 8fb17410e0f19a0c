//! No template can crash or hang the master.

use crate::*;

#[track_caller]
fn assert_stopped(vars: &str, template: &str, why: &str) {
    assert_says(&render(vars, template).unwrap_err(), &[why]);
}

#[test]
fn nesting_is_limited() {
    assert_stopped("", &("{{#if true}}".repeat(3000) + &"{{/if}}".repeat(3000)), "nest 64 deep");
    assert_stopped(
        "",
        &format!("{{{{not {}true{}}}}}", "(not ".repeat(5000), ")".repeat(5000)),
        "nest 64 deep",
    );
    assert_stopped("", &format!("{{{{not {}", "(not ".repeat(5000)), "bad template");
    assert_stopped("", &format!("{{{{len {}{}}}}}", "[".repeat(5000), "]".repeat(5000)), "t.hbs:1");
    assert_stopped("", &"{{#if true}}".repeat(50_000), "10000 tags");
    assert_stopped("", "{{> t}}", "deep within one another");
    assert_stopped(
        &(0..5000)
            .map(|number| format!("v{number} = '{{{{vars.v{}}}}}'\n", number + 1))
            .collect::<String>(),
        "{{vars.v0}}",
        "deep within one another",
    );
    assert_refused(&format!("vars.a = {}{}", "[".repeat(5000), "]".repeat(5000)), &["app.toml:1"]);
    assert_refused(&format!("vars{} = 1", ".a".repeat(5000)), &["app.toml:1"]);
    let recursive = [
        ("states/app.toml", "[t.a]"),
        ("states/types/t.toml", "[t.'{{params.id}}a']\n[t.'{{params.id}}b']"),
    ];
    assert_says(&compile_files(&recursive).unwrap_err(), &["deep within one another"]);
}

#[test]
fn growth_is_limited() {
    let doubling = |form: &str| {
        (0..40)
            .map(|number| {
                format!(
                    "v{number} = {}\n",
                    form.replace('@', &format!("{{{{vars.v{}}}}}", number + 1))
                )
            })
            .collect::<String>()
            + "v40 = 'x'"
    };
    assert_stopped(&doubling("'@@'"), "{{vars.v0}}", "16 MiB");
    assert_stopped(&doubling("['@', '@']"), "{{json vars.v0}}", "16 MiB");
    assert_stopped(
        "n = '{{range 1 99999}}'",
        "{{#each vars.n}}{{#each vars.n}}{{/each}}{{/each}}",
        "steps in all",
    );
    assert_stopped(
        "n = '{{range 1 99999}}'",
        "{{#each vars.n}}{{#each vars.n}}{{typo}}{{/each}}{{/each}}",
        "`typo` is not defined",
    );
    assert_stopped("", "{{join (range 1 99999) (format \"%1000s\" 1)}}", "16 MiB");
    assert_stopped("", "{{len (range 0 9223372036854775807)}}", "a range may have");
    assert_stopped("", "{{format \"%999999999999d\" 1}}", "a field may be");
    assert_stopped("", &"x".repeat((1 << 20) + 1), "larger than 1 MiB");
    assert_refused(
        "[dir.'/a/{{item}}']\nfor_each = '{{concat (range 1 60000) (range 60001 120000)}}'",
        &["100000 resources"],
    );
    assert_refused(
        "[dir.'/a/{{item}}']\nfor_each = '{{range 1 3000}}'\nrequire = 'dir:*'",
        &["links in all"],
    );
}
