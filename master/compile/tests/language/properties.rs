//! Seeded property tests.

use std::collections::BTreeMap;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use saltern_compile::target::Target;
use serde_json::Value as Json;

use crate::*;

fn any_value() -> impl Strategy<Value = Json> {
    let text = || {
        "[ -~\\n\\t\\r\\x01\\x7f\u{85}é😀\u{2028}]{0,8}"
            .prop_filter("a template", |text| !text.contains("{{"))
    };
    let leaf = prop_oneof![
        any::<bool>().prop_map(Json::from),
        any::<i64>().prop_map(Json::from),
        text().prop_map(Json::from)
    ];
    leaf.prop_recursive(3, 16, 4, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Json::from),
            btree_map(text(), inner, 0..4).prop_map(Json::from_iter)
        ]
    })
}

fn as_vars(value: &Json) -> String {
    format!("v = {}", toml::Value::try_from(value).unwrap())
}

/// Keys at the top, and in the table `t`.
fn any_layer() -> impl Strategy<Value = BTreeMap<&'static str, u8>> {
    btree_map(prop::sample::select(&["a", "b", "t.a", "t.b", "t.u.a"][..]), any::<u8>(), 0..4)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(4510), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn values_survive_json_and_toml(value in any_value()) {
        let vars = as_vars(&json!({"x": value}));
        prop_assert_eq!(&serde_json::from_str::<Json>(&render(&vars, "{{json vars.v.x}}").unwrap()).unwrap(), &value);
        prop_assert_eq!(&toml::from_str::<Json>(&render(&vars, "{{toml vars.v}}").unwrap()).unwrap()["x"], &value);
    }

    #[test]
    fn words_survive_the_shell(words in vec("[ -z\\n\\té]{0,6}", 1..4)) {
        let script = render(&as_vars(&json!(words)), "printf '%s\\0' {{shell vars.v}}").unwrap();
        let printed = std::process::Command::new("sh").args(["-c", &script]).output().unwrap().stdout;
        prop_assert_eq!(String::from_utf8(printed).unwrap(), words.join("\0") + "\0");
    }

    #[test]
    fn the_highest_layer_that_sets_a_variable_wins(layers in vec(any_layer(), 6)) {
        let text = |layer: usize| layers[layer].iter().map(|(key, value)| format!("vars.{key} = {value}\n")).collect::<String>();
        let files = [
            ("states/base.toml", text(0)),
            ("states/app.toml", format!("include = ['base']\n{}", text(1))),
            ("cluster.toml", format!("{}{CLUSTER}{}[[assign]]\ntarget = 'n-01'\n{}[[assign]]\ntarget = 'n-02'\nvars.a = 'no'", text(2), text(4), text(5))),
            ("cluster.prod.toml", text(3)),
        ];
        let project = load(&files, Some("prod")).unwrap();
        let fleet = launched(&project);
        let found = project.variables(&fleet, &fleet.members()[0], None).unwrap();
        let expected: BTreeMap<_, _> = layers.iter().flatten().map(|(key, value)| (key.to_string(), json!(value))).collect();
        prop_assert_eq!(found.into_iter().map(|(key, it)| (key, it.value)).collect::<BTreeMap<_, _>>(), expected);
    }

    #[test]
    fn every_edge_holds_and_the_rest_keep_the_order_of_the_file(
        ranks in Just((0..12usize).collect::<Vec<_>>()).prop_shuffle(),
        edges in vec((0..12usize, 0..12usize, 0..5usize), 0..14),
    ) {
        // An edge goes from a lower rank to a higher one, so there is no cycle.
        let edges: Vec<_> = edges.into_iter().filter(|(first, then, _)| ranks[*first] < ranks[*then]).collect();
        let mut keys = vec![BTreeMap::<_, Vec<_>>::new(); 12];
        for &(first, then, kind) in &edges {
            let (owner, other) = if kind < 3 { (then, first) } else { (first, then) };
            keys[owner].entry(["require", "watch", "onchanges", "before", "notify"][kind]).or_default().push(format!("cmd:c{other}"));
        }
        let declare = |(number, keys): (usize, &BTreeMap<_, _>)| format!("[cmd.c{number}]\nrun = 'x'\n{}", toml::to_string(keys).unwrap());
        let compiled = compile(&keys.iter().enumerate().map(declare).collect::<String>());
        let place = |number: usize| ids(&compiled).iter().position(|id| *id == format!("cmd:c{number}")).unwrap();
        prop_assert_eq!(ids(&compiled).len(), 12);
        for &(first, then, _) in &edges {
            prop_assert!(place(first) < place(then) && compiled.catalog.resources[place(then)].needs.contains(&place(first)));
        }
        prop_assert!((0..12).filter(|number| edges.iter().all(|(first, ..)| first != number)).map(place).is_sorted());
    }

    #[test]
    fn no_template_panics(pieces in vec(prop::sample::select(&[
        "{{", "}}", "{{#if ", "{{#each ", "{{/if}}", "{{/each}}", "{{else}}", "{{> ", "(", ")", " ", "\n", "é", "\"", "'", "\\", "[", "]",
        "vars", ".", "this", "../", "@index", "len ", "format ", "\"%é\"", "1", "-", "~", "{{{{", "}}}}", "{{!", "=", "true", "1.E", "as |a|",
    ][..]), 0..14)) {
        if let Err(problems) = render("", &pieces.concat()) {
            prop_assert!(problems.to_string().contains("t.hbs"));
        }
    }

    #[test]
    fn a_target_and_its_negation_split_the_nodes(words in vec(prop::sample::select(&[
        "a*", "b", "a,b", "pool=p", "role=r", "and", "or", "not", "(", ")", ",", "=", "é",
    ][..]), 0..7)) {
        if let Ok(target) = words.join(" ").parse::<Target>() {
            let opposite: Target = format!("not ({target})").parse().unwrap();
            for id in ["a", "ab", "b"] {
                let member = Member { pool: (id == "b").then(|| "p".to_owned()), ..Member::new(id.parse().unwrap()) };
                prop_assert_ne!(target.matches(&member, None), opposite.matches(&member, None));
            }
        }
    }
}
