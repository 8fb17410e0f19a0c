//! EC2's token buckets: one for each action's requests, and one for the instances that it names.

use std::collections::HashMap;
use std::time::Instant;

use crate::cloud::is_read_only;
use crate::query::{Fault, Query};

#[derive(Default)]
pub struct Throttle {
    pub is_off: bool,
    pub refused: usize,
    /// The tokens that each had at a time.
    buckets: HashMap<(String, usize), (f64, Instant)>,
}

impl Throttle {
    pub(crate) fn admit(&mut self, action: &str, query: &Query) -> Result<(), Fault> {
        let named = query.number("MaxCount").unwrap_or(query.list("InstanceId").len()) as f64;
        // The cost, the burst, and the refill in a second.
        let limits: &[(f64, f64, f64)] = match action {
            _ if self.is_off => &[],
            "RunInstances" | "StartInstances" => &[(1., 5., 2.), (named, 1000., 2.)],
            "TerminateInstances" => &[(1., 100., 5.), (named, 1000., 20.)],
            "CreateTags" => &[(1., 100., 10.)],
            _ if is_read_only(action) => &[(1., 100., 20.)],
            _ => &[(1., 50., 5.)],
        };
        let (now, mut left) = (Instant::now(), Vec::new());
        for (place, (cost, burst, refill)) in limits.iter().enumerate() {
            let key = (action.to_owned(), place);
            let tokens = self.buckets.get(&key).map_or(*burst, |(had, then)| {
                burst.min(had + refill * (now - *then).as_secs_f64())
            });
            if tokens < *cost {
                self.refused += 1;
                return Err(Fault::new("RequestLimitExceeded", "Request limit exceeded"));
            }
            left.push((key, (tokens - cost, now)));
        }
        self.buckets.extend(left);
        Ok(())
    }
}
