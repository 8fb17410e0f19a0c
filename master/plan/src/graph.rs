//! What depends on what, with each pool's nodes, and what each of them has, drawn once.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use crate::model::{Address, Desired, NODE};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Graph {
    pub things: BTreeSet<String>,
    /// The first comes before the second.
    pub edges: BTreeSet<(String, String)>,
}

impl Graph {
    pub fn of(desired: &Desired) -> Self {
        let pools: HashMap<_, _> =
            desired.nodes.keys().map(|slot| (slot.to_string(), &slot.pool)).collect();
        let label = |address: &Address| {
            let node = address.name.split('.').next().unwrap_or_default();
            match pools.get(node) {
                Some(pool) if address.kind == NODE => format!("pool {pool}"),
                Some(pool) => Address::new(
                    &address.kind,
                    address.name.replacen(node, &format!("{pool}-*"), 1),
                )
                .to_string(),
                None => address.to_string(),
            }
        };
        let mut graph = Self::default();
        let nodes = desired.nodes.iter().map(|(slot, wanted)| (slot.address(), wanted));
        for (address, wanted) in
            nodes.chain(desired.resources.iter().map(|(it, wanted)| (it.clone(), wanted)))
        {
            graph.add(label(&address), wanted.needs().map(label));
        }
        graph
    }

    pub fn add(&mut self, thing: String, needs: impl IntoIterator<Item = String>) {
        for need in needs {
            self.things.insert(need.clone());
            self.edges.insert((need, thing.clone()));
        }
        self.things.insert(thing);
    }

    /// No name of a thing has a quote or a backslash in it.
    pub fn dot(&self) -> String {
        let things = self.things.iter().map(|thing| format!("  \"{thing}\"\n"));
        let edges = self.edges.iter().map(|(from, to)| format!("  \"{from}\" -> \"{to}\"\n"));
        format!("digraph {{\n{}}}\n", things.chain(edges).collect::<String>())
    }

    pub fn mermaid(&self) -> String {
        let numbers: HashMap<_, _> = self.things.iter().zip(1..).collect();
        let things =
            self.things.iter().map(|thing| format!("  n{}[\"{thing}\"]\n", numbers[thing]));
        let edges = self
            .edges
            .iter()
            .map(|(from, to)| format!("  n{} --> n{}\n", numbers[from], numbers[to]));
        format!("flowchart TD\n{}", things.chain(edges).collect::<String>())
    }
}
