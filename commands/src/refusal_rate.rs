//! Keeps refusals and failed sign-ins from filling the log: beyond a rate they are only counted.

use std::collections::BTreeMap;

use allot_bus_schemas::{Actor, RefusalsSummarised, SignInFailuresSummarised};
use allot_domain::Time;

const WINDOW_MS: i64 = 60_000;
const RECORDED_PER_WINDOW: u64 = 60;
const SIGN_IN_FAILURES_PER_WINDOW: u64 = 20;

/// Of the subjects and of the addresses in a flood: how many are counted apart, and how many the summary names.
const MAX_COUNTED: usize = 1_000;
const MAX_NAMED: usize = 10;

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
        let over = self
            .0
            .extract_if(.., |_, (since, _)| now - *since >= WINDOW_MS)
            .take(SUMMARIES_AT_ONCE);
        over.filter(|(_, (_, count))| *count > RECORDED_PER_WINDOW)
            .map(|((r#type, id), (since, count))| {
                (
                    Actor { r#type, id },
                    RefusalsSummarised { count: count - RECORDED_PER_WINDOW, since },
                )
            })
            .collect()
    }
}

/// Anyone can fail to sign in, under any name, so there is one rate for all.
#[derive(Default)]
pub struct SignInFailureRate {
    since: Time,
    failures: u64,
    /// The last window was over the rate, so this one records none singly. A flood then costs one event a minute.
    flooded: bool,
    unrecorded: SignInFailuresSummarised,
}

impl SignInFailureRate {
    /// Counts a failure, and says whether it gets an event of its own.
    pub fn admit(&mut self, target: Option<Actor>, address: &str, now: Time) -> bool {
        if self.failures == 0 && !self.flooded {
            self.since = now;
        }
        self.failures += 1;
        if self.failures <= SIGN_IN_FAILURES_PER_WINDOW && !self.flooded {
            return true;
        }
        self.unrecorded.count += 1;
        target.into_iter().for_each(|target| count(&mut self.unrecorded.targets, target.id));
        count(&mut self.unrecorded.addresses, address.to_owned());
        false
    }

    /// Closes the window if it is over.
    pub fn summary(&mut self, now: Time) -> Option<SignInFailuresSummarised> {
        if now - self.since < WINDOW_MS {
            return None;
        }
        let flooded = self.failures > SIGN_IN_FAILURES_PER_WINDOW;
        let Self { since, unrecorded, .. } =
            std::mem::replace(self, Self { since: now, flooded, ..Self::default() });
        let (targets, addresses) =
            (most_frequent(unrecorded.targets), most_frequent(unrecorded.addresses));
        (unrecorded.count > 0).then_some(SignInFailuresSummarised {
            count: unrecorded.count,
            since,
            targets,
            addresses,
        })
    }
}

fn count<K: Ord>(counts: &mut BTreeMap<K, u64>, key: K) {
    if counts.len() < MAX_COUNTED || counts.contains_key(&key) {
        *counts.entry(key).or_default() += 1;
    }
}

fn most_frequent<K: Ord>(counts: BTreeMap<K, u64>) -> BTreeMap<K, u64> {
    let mut all: Vec<_> = counts.into_iter().collect();
    all.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    all.into_iter().take(MAX_NAMED).collect()
}
