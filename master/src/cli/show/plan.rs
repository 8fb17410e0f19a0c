//! The plan, with like rows folded together.

use console::style;

use super::text::{self, group, harmless, one_line};
use crate::control::{PlanReport, PlanRow, Verb, word};

fn marked(verb: Verb) -> String {
    let text = |sign: char| style(format!("{sign} {:7}", word(verb)));
    match verb {
        Verb::Create | Verb::Start => text('+').green(),
        Verb::Change | Verb::Restart => text('~').yellow(),
        Verb::Unknown => text('?').cyan(),
        Verb::Forget | Verb::Destroy => text('-').red(),
    }
    .to_string()
}

pub fn plan(plan: &PlanReport) -> String {
    let mut out =
        format!("{}\n", style(format!("Plan for {} ({})", plan.cluster, plan.provider)).bold());
    let machines = plan.actions.iter().filter(|row| row.node.is_none());
    for (names, (verb, kind, reason)) in
        group(machines.map(|row| (row.name.as_str(), (row.action, &row.kind, &row.reason))))
    {
        out += &format!(
            "  {} {} {names}  {}\n",
            marked(verb),
            kind.replace('_', " "),
            style(one_line(reason)).dim()
        );
    }
    let resources: Vec<_> = plan.actions.iter().filter(|row| row.node.is_some()).collect();
    let by_node = resources.chunk_by(|a, b| a.node == b.node);
    let of_node = |rows: &[&PlanRow]| rows.iter().map(|row| resource(row)).collect::<String>();
    for (names, rows) in
        group(by_node.filter_map(|rows| Some((rows[0].node.as_ref()?.as_str(), of_node(rows)))))
    {
        out += &format!("  on {names}\n{rows}");
    }
    plan.notes.iter().for_each(|note| out += &format!("  note: {}\n", harmless(note)));

    let mut verbs: Vec<_> = plan.actions.iter().map(|row| row.action).collect();
    verbs.sort();
    let total = |same: &[Verb]| match same[0] {
        Verb::Unknown => format!("{} not known yet", same.len()),
        verb => format!("{} to {}", same.len(), word(verb)),
    };
    let totals: Vec<_> = verbs.chunk_by(|a, b| a == b).map(total).collect();
    out + &if totals.is_empty() {
        "Nothing to change.\n\n".to_owned()
    } else {
        format!("{}.\n\n", totals.join(", "))
    }
}

fn resource(row: &PlanRow) -> String {
    let reason = if row.reason == word(row.action) {
        String::new()
    } else {
        format!("  {}", style(one_line(&row.reason)).dim())
    };
    format!(
        "    {} {}{reason}\n{}",
        marked(row.action),
        one_line(&format!("{}:{}", row.kind, row.name)),
        text::diff(row.diff.as_deref().unwrap_or(""), 8)
    )
}
