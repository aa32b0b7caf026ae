//! The growing delay after wrong passwords.
//!
//! Failures are counted for each name from each address, and for each name from anywhere. Names
//! that do not exist are counted too, so a delay does not reveal whether a user exists. The counts
//! are kept only in the memory of the leading control service, so a new leader starts afresh.

use std::collections::BTreeMap;

use allot_domain::Time;
use allot_event_log::hash;

/// The delay doubles from here with each further failure.
const FIRST_DELAY_MS: i64 = 1_000;

const PER_ADDRESS: Rule = Rule { free_attempts: 3, max_delay_ms: 15 * 60_000 };

/// This rule is milder, because a stranger can use it to keep the name's owner waiting.
const FROM_ANYWHERE: Rule = Rule { free_attempts: 20, max_delay_ms: 60_000 };

const FORGOTTEN_AFTER_MS: i64 = 3_600_000;

/// At this many counters, the older half is dropped.
const MAX_TRACKED: usize = 200_000;

struct Rule {
    free_attempts: u32,
    max_delay_ms: i64,
}

/// Identifies a counter. The key is a hash, so that a long name takes no more memory than a short
/// one.
type Key = [u8; 32];

#[derive(Default)]
struct Failures {
    in_a_row: u32,
    last_at: Time,
}

#[derive(Default)]
pub struct Delays(BTreeMap<Key, Failures>);

fn counters(name: &str, address: &str) -> [(Key, Rule); 2] {
    let name = name.trim().to_lowercase();
    [
        (hash(format!("{address} {name}").as_bytes()), PER_ADDRESS),
        (hash(format!("* {name}").as_bytes()), FROM_ANYWHERE),
    ]
}

impl Delays {
    /// Begins an attempt, or returns how many milliseconds the caller must still wait.
    ///
    /// The attempt counts as a failure until [`Self::succeed`], so parallel attempts gain nothing.
    pub fn begin(&mut self, name: &str, address: &str, now: Time) -> Result<(), i64> {
        let counters = counters(name, address);
        let allowed_at = counters.iter().filter_map(|(key, rule)| self.allowed_at(key, rule)).max();
        if let Some(allowed_at) = allowed_at
            && allowed_at > now
        {
            return Err(allowed_at - now);
        }
        if self.0.len() >= MAX_TRACKED {
            self.forget_older_half();
        }
        for (key, _) in counters {
            let failures = self.0.entry(key).or_default();
            if now - failures.last_at >= FORGOTTEN_AFTER_MS {
                failures.in_a_row = 0;
            }
            failures.in_a_row += 1;
            failures.last_at = now;
        }
        Ok(())
    }

    pub fn succeed(&mut self, name: &str, address: &str) {
        for (key, _) in counters(name, address) {
            self.0.remove(&key);
        }
    }

    /// Returns `None` while the counter has free attempts left.
    fn allowed_at(&self, key: &Key, rule: &Rule) -> Option<Time> {
        let failures = self.0.get(key)?;
        let doublings = failures.in_a_row.checked_sub(rule.free_attempts)?.min(20);
        Some(failures.last_at + (FIRST_DELAY_MS << doublings).min(rule.max_delay_ms))
    }

    fn forget_older_half(&mut self) {
        let mut times: Vec<_> = self.0.values().map(|failures| failures.last_at).collect();
        let median = *times.select_nth_unstable(MAX_TRACKED / 2).1;
        self.0.retain(|_, failures| failures.last_at > median);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_its_longest_and_a_success_ends_it() {
        let (mut delays, mut now, mut waits) = (Delays::default(), 0, Vec::new());
        for _ in 0..15 {
            if let Err(wait) = delays.begin("Ann", "a", now) {
                waits.push(wait / 1_000);
                now += wait;
                delays.begin("ann", "a", now).unwrap();
            }
        }
        assert_eq!(waits, [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 900, 900]);
        assert_eq!(delays.begin("ann", "elsewhere", now), Ok(()));
        delays.succeed("ann", "a");
        assert_eq!(delays.begin("ann", "a", now), Ok(()));
    }

    #[test]
    fn guessing_from_many_addresses_is_delayed_too() {
        let mut delays = Delays::default();
        let tries: Vec<_> =
            (0..21).map(|address| delays.begin("ann", &address.to_string(), 0)).collect();
        assert_eq!((tries[19], tries[20]), (Ok(()), Err(1_000)));
    }
}
