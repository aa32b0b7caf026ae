//! The growing delay after wrong passwords. It is in the leader's memory, so a new leader starts afresh.

use std::collections::BTreeMap;

use allot_domain::Time;
use allot_event_log::hash;

const FIRST_DELAY_MS: i64 = 1_000;

/// The tries that cost nothing, and the longest delay: for one name from one address, and for one name from anywhere.
/// The second is milder, since with it a stranger can keep the name's owner waiting.
const RULES: [(u32, i64); 2] = [(3, 15 * 60_000), (20, 60_000)];

const FORGOTTEN_AFTER_MS: i64 = 3_600_000;
const MAX_TRACKED: usize = 200_000;

/// Failures in a row, and the time of the last. Names that nobody has are counted alike, so a delay reveals nothing.
#[derive(Default)]
pub struct Delays(BTreeMap<[u8; 32], (u32, Time)>);

fn keys(name: &str, address: &str) -> [[u8; 32]; 2] {
    let name = name.trim().to_lowercase();
    [hash(format!("{address} {name}").as_bytes()), hash(format!("* {name}").as_bytes())]
}

impl Delays {
    /// Counts the try as a failure until [`Self::succeed`], so that tries at once gain nothing. The error is the wait.
    pub fn begin(&mut self, name: &str, address: &str, now: Time) -> Result<(), i64> {
        let keys = keys(name, address);
        let wait = |(key, (free, longest)): (&[u8; 32], (u32, i64))| {
            let (failures, last) = self.0.get(key)?;
            Some(last + (FIRST_DELAY_MS << failures.checked_sub(free)?.min(20)).min(longest) - now)
        };
        if let Some(wait) = keys.iter().zip(RULES).filter_map(wait).max().filter(|wait| *wait > 0) {
            return Err(wait);
        }
        if self.0.len() >= MAX_TRACKED {
            let mut times: Vec<_> = self.0.values().map(|(_, last)| *last).collect();
            let middle = *times.select_nth_unstable(MAX_TRACKED / 2).1;
            self.0.retain(|_, (_, last)| *last > middle);
        }
        for key in keys {
            let (failures, last) = self.0.entry(key).or_default();
            (*failures, *last) =
                (if now - *last < FORGOTTEN_AFTER_MS { *failures + 1 } else { 1 }, now);
        }
        Ok(())
    }

    pub fn succeed(&mut self, name: &str, address: &str) {
        for key in keys(name, address) {
            self.0.remove(&key);
        }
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
