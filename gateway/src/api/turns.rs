//! How much of the API callers may use at once.

use std::{
    collections::HashMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use allot_bus_schemas::Refusal;
use tokio::sync::{Semaphore, SemaphorePermit};

const AT_ONCE: usize = 256;
const OF_A_LOGIN_EACH_SECOND: u32 = 100;

/// A list is held whole while it is filtered and sorted, and hashing a password takes 19 MiB.
const HEAVY_AT_ONCE: usize = 4;

pub struct Turns {
    requests: Semaphore,
    heavy: Semaphore,
    /// Since when, and by login.
    counts: Mutex<(Instant, HashMap<String, u32>)>,
}

impl Default for Turns {
    fn default() -> Self {
        let counts = Mutex::new((Instant::now(), HashMap::new()));
        Self { requests: Semaphore::new(AT_ONCE), heavy: Semaphore::new(HEAVY_AT_ONCE), counts }
    }
}

impl Turns {
    pub fn take(&self, login: &str) -> Result<SemaphorePermit<'_>, Refusal> {
        self.count(login, Instant::now())?;
        self.requests
            .try_acquire()
            .map_err(|_| Refusal::busy("the gateway has too many requests; try again shortly"))
    }

    fn count(&self, login: &str, now: Instant) -> Result<(), Refusal> {
        let mut counts = crate::lock(&self.counts);
        if now - counts.0 >= Duration::from_secs(1) {
            *counts = (now, HashMap::new());
        }
        let count = counts.1.entry(login.to_owned()).or_default();
        *count += 1;
        if *count > OF_A_LOGIN_EACH_SECOND {
            return Err(Refusal::busy(format!(
                "a sign-in may make {OF_A_LOGIN_EACH_SECOND} requests a second; slow down"
            )));
        }
        Ok(())
    }

    pub async fn for_heavy_work(&self) -> Option<SemaphorePermit<'_>> {
        self.heavy.acquire().await.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_login_has_its_own_rate_and_a_new_second_starts_afresh() {
        let turns = Turns::default();
        let start = crate::lock(&turns.counts).0;
        let passed = |login, now| (0..150).filter(|_| turns.count(login, now).is_ok()).count();
        assert_eq!([passed("a", start), passed("b", start), passed("a", start)], [100, 100, 0]);
        assert_eq!(passed("a", start + Duration::from_secs(1)), 100);
    }
}
