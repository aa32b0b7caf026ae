//! Keeping refusals and failed sign-ins from filling the log.
//!
//! Up to a rate, each gets an event. The rest are only counted, and recorded as one summary a
//! minute.

use std::collections::BTreeMap;

use allot_bus_schemas::{Actor, RefusalsSummarised, SignInFailuresSummarised};
use allot_domain::Time;

const WINDOW_MS: i64 = 60_000;
const RECORDED_PER_WINDOW: u64 = 60;
const SIGN_IN_FAILURES_PER_WINDOW: u64 = 20;

/// In a flood of failed sign-ins, this many users and addresses are counted separately.
const MAX_COUNTED: usize = 1_000;

/// The summary names this many of the most frequent users and addresses.
const MAX_NAMED: usize = 10;

/// The most summaries in one commit, which keeps that commit small. The rest go in the next commit.
const SUMMARIES_AT_ONCE: usize = 500;

/// Counts each sender's refusals in a one-minute window, keyed by the sender's type and id. Unknown
/// senders share one.
#[derive(Default)]
pub struct RefusalRate(BTreeMap<(i32, u64), Window>);

struct Window {
    since: Time,
    refusals: u64,
}

impl RefusalRate {
    /// Counts a refusal, and returns whether it gets a separate event.
    pub fn admit(&mut self, actor: Actor, now: Time) -> bool {
        let window =
            self.0.entry((actor.r#type, actor.id)).or_insert(Window { since: now, refusals: 0 });
        window.refusals += 1;
        window.refusals <= RECORDED_PER_WINDOW
    }

    /// Closes the windows that are over, and returns a summary for each that exceeded the rate.
    pub fn summaries(&mut self, now: Time) -> Vec<(Actor, RefusalsSummarised)> {
        let closed = self.0.extract_if(.., |_, window| now - window.since >= WINDOW_MS);
        let mut summaries = Vec::new();
        for ((r#type, id), window) in closed.take(SUMMARIES_AT_ONCE) {
            if window.refusals > RECORDED_PER_WINDOW {
                let count = window.refusals - RECORDED_PER_WINDOW;
                summaries.push((
                    Actor { r#type, id },
                    RefusalsSummarised { count, since: window.since },
                ));
            }
        }
        summaries
    }
}

/// Anyone can fail to sign in, under any name, so all failures share one rate.
#[derive(Default)]
pub struct SignInFailureRate {
    since: Time,
    failures: u64,
    /// The last window was over the rate, so in this one no failure gets a separate event. A flood
    /// then costs one event a minute.
    flooded: bool,
    unrecorded: SignInFailuresSummarised,
}

impl SignInFailureRate {
    /// Counts a failure, and returns whether it gets a separate event.
    pub fn admit(&mut self, target: Option<Actor>, address: &str, now: Time) -> bool {
        if self.failures == 0 && !self.flooded {
            self.since = now;
        }
        self.failures += 1;
        if self.failures <= SIGN_IN_FAILURES_PER_WINDOW && !self.flooded {
            return true;
        }
        self.unrecorded.count += 1;
        if let Some(target) = target {
            count(&mut self.unrecorded.targets, target.id);
        }
        count(&mut self.unrecorded.addresses, address.to_owned());
        false
    }

    /// Closes the window if it is over, and returns the summary of what it only counted.
    pub fn summary(&mut self, now: Time) -> Option<SignInFailuresSummarised> {
        if now - self.since < WINDOW_MS {
            return None;
        }
        let flooded = self.failures > SIGN_IN_FAILURES_PER_WINDOW;
        let Self { since, unrecorded, .. } =
            std::mem::replace(self, Self { since: now, flooded, ..Self::default() });
        if unrecorded.count == 0 {
            return None;
        }
        Some(SignInFailuresSummarised {
            count: unrecorded.count,
            since,
            targets: most_frequent(unrecorded.targets),
            addresses: most_frequent(unrecorded.addresses),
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
