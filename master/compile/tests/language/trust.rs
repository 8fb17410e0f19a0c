//! What a fact may not choose, and where a secret's mark goes.

use crate::*;

#[test]
fn a_fact_cannot_choose_what_the_master_hands_out() {
    let with = |state: &str| {
        compile_files(&[
            ("states/app/init.toml", state),
            ("states/app/x86_64", "mine"),
            ("states/other/private", ""),
            ("states/other.toml", ""),
        ])
    };
    let refused = |state: &str, why: &str| assert_says(&with(state).unwrap_err(), &[why]);
    refused("[file.'/f']\nsource = '{{facts.custom.claim}}'", "a fact may choose a file only");
    refused("[file.'/f']\ntemplate = '{{facts.custom.claim}}'", "a fact may choose a file only");
    refused(
        "[file.'/f']\nsource = 'http://host/f'\nsha256 = '{{facts.custom.sum}}'",
        "checksums that are written out",
    );
    refused("[file.'/f']\nsource = 'http://{{facts.hostname}}/f'", "needs its `sha256`");
    refused("include = ['{{facts.custom.role}}']", "no template in it");
    refused(
        "[file.'/f']\ncontent = '{{len (peers facts.custom.role)}}'",
        "a fact cannot choose the role",
    );
    refused("[file.'/f']\nsource = '../../secrets.toml'", "outside the states folder");
    assert_eq!(
        content(&with("[file.'/f']\nsource = '{{facts.arch}}'").unwrap(), "file:/f"),
        "mine"
    );
    let assigned = [("cluster.toml", "name = 't'\n[[assign]]\ntarget = 'web-* or facts.os.id=x'")];
    assert_says(&load(&assigned, None).err().unwrap(), &["cannot choose an assignment"]);
}

#[test]
fn what_is_derived_from_a_secret_is_secret_and_its_neighbours_are_not() {
    let state = r#"
        [vars.catalogs]
        closed = { password = "{{secrets.s}}" }
        open = { user = "anyone" }
        [file."/catalog/{{key}}"]
        for_each = "{{vars.catalogs}}"
        content = "{{properties item}}"
        [file."/length"]
        content = "{{len secrets.s}}"
        [file."/branch"]
        content = '{{#if (eq secrets.s "x")}}a{{else}}b{{/if}}'
        [file."/names"]
        content = '{{join (keys vars.catalogs) ","}}'
    "#;
    let compiled = compile_files(&[
        ("states/app.toml", state),
        ("secrets.toml", "[secret.s]\nroles = ['app']\nvalue = ''"),
    ])
    .unwrap();
    let sensitive: Vec<_> =
        compiled.catalog.resources.iter().filter(|it| it.sensitive).map(|it| &it.id).collect();
    assert_eq!(sensitive, ["file:/catalog/closed", "file:/length", "file:/branch"]);
}
