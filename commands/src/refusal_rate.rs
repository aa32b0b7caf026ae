//! Keeps one sender's refusals from filling the log: beyond a rate they are only counted.

use std::collections::BTreeMap;

use allot_bus_schemas::{Actor, RefusalsSummarised};
use allot_domain::Time;

const WINDOW_MS: i64 = 60_000;
const RECORDED_PER_WINDOW: u64 = 60;

/// Keeps the commit that holds them small. The rest go in the next.
const SUMMARIES_AT_ONCE: usize = 500;

/// When each sender's window began, and its refusals since. Unknown senders share one.
#[derive(Default)]
pub struct RefusalRate(BTreeMap<(i32, u64), (Time, u64)>);

impl RefusalRate {
    /// Counts a refusal, and says whether it gets an event of its own.
    pub fn admit(&mut self, actor: Actor, now: Time) -> bool {
        let (_, count) = self.0.entry((actor.r#type, actor.id)).or_insert((now, 0));
        *count += 1;
        *count <= RECORDED_PER_WINDOW
    }

    /// Closes the windows that are over.
    pub fn summaries(&mut self, now: Time) -> Vec<(Actor, RefusalsSummarised)> {
        let over = self.0.extract_if(.., |_, (since, _)| now - *since >= WINDOW_MS).take(SUMMARIES_AT_ONCE);
        over.filter(|(_, (_, count))| *count > RECORDED_PER_WINDOW)
            .map(|((r#type, id), (since, count))| {
                (Actor { r#type, id }, RefusalsSummarised { count: count - RECORDED_PER_WINDOW, since })
            })
            .collect()
    }
}
