//! What goes through all the members is worked out for one node, and taken over by the others that
//! would read the same values on the way. Otherwise it would cost the square of the fleet.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Frame;
use crate::diagnostic::Span;
use crate::scope::{Reported, Scope};
use crate::value::{Data, Reads, Value};

/// Below this weight, working it out again is as quick.
const WORTH_SHARING: usize = 2048;

/// A name that was looked up, and what it gave.
pub type Lookup = (String, Vec<String>, Option<Value>);

struct Entry {
    /// Keeps the template's file, and so the key, from being used again.
    _span: Span,
    inputs: Vec<Value>,
    lookups: Vec<Lookup>,
    result: Value,
}

/// By the addresses of a template's file and of a place in that template.
#[derive(Default)]
pub struct Shared(Mutex<HashMap<(usize, usize), Arc<Entry>>>);

fn is_same(a: &Value, b: &Value) -> bool {
    let is_shared =
        matches!((&a.data, &b.data), (Data::List(a), Data::List(b)) if Arc::ptr_eq(a, b));
    (a.reads, a.within) == (b.reads, b.within) && (is_shared || a == b)
}

impl Scope<'_> {
    /// `work` may go only by `inputs`, by `frame`, and by what it looks up.
    pub(super) fn shared(
        &self,
        span: &Span,
        inputs: &[Value],
        frame: Option<&Frame>,
        work: impl FnOnce() -> Result<Value, Reported>,
    ) -> Result<Value, Reported> {
        let is_large =
            inputs.iter().any(|it| it.reads.has(Reads::MEMBERS) && it.weight >= WORTH_SHARING);
        let Some(fleet) =
            self.fleet.filter(|it| is_large && !it.foresees && self.lookups.borrow().is_none())
        else {
            return work();
        };
        let around = frame.into_iter().flat_map(Frame::outwards).flat_map(|it| {
            let names =
                it.names.iter().flat_map(|(name, value)| [Value::from(*name), value.clone()]);
            names.chain(it.item.clone()).chain([Value::from(Data::Null).reading(it.control)])
        });
        let inputs: Vec<_> = inputs.iter().cloned().chain(around).collect();
        let key = (Arc::as_ptr(&span.file).addr(), std::ptr::from_ref(span).addr());
        let known = fleet.shared.0.lock().get(&key).cloned();
        // In order, and no further than the first difference, so that nothing is looked up that would not be.
        let holds = |(name, keys, old): &Lookup| match (self.root(name, keys, span), old) {
            (Ok(Some(Ok(new))), Some(old)) => is_same(&new, old),
            (new, old) => matches!(new, Ok(None)) && old.is_none(),
        };
        let fits = |it: &Arc<Entry>| {
            it.inputs.len() == inputs.len()
                && it.inputs.iter().zip(&inputs).all(|(a, b)| is_same(a, b))
        };
        if let Some(known) = known.filter(|it| fits(it) && it.lookups.iter().all(holds)) {
            return Ok(known.result.clone());
        }
        self.lookups.replace(Some(Vec::new()));
        let result = work();
        let (lookups, result) = (self.lookups.take().unwrap_or_default(), result?);
        fleet.shared.0.lock().insert(
            key,
            Arc::new(Entry { _span: span.clone(), inputs, lookups, result: result.clone() }),
        );
        Ok(result)
    }
}
