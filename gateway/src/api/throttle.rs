//! Limits how much of the API its callers may use, each by themselves and all together.

use std::{
    collections::HashMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use allot_bus_schemas::Refusal;
use tokio::sync::{Semaphore, SemaphorePermit};

const MAX_CONCURRENT_REQUESTS: usize = 256;
const MAX_REQUESTS_PER_LOGIN_PER_SECOND: u32 = 100;

/// A heavy request is one that needs much memory, so this limit bounds the gateway's memory. A list
/// is held whole while it is filtered and sorted, and hashing a password takes 19 MiB.
const MAX_CONCURRENT_HEAVY_REQUESTS: usize = 4;

pub struct Throttle {
    requests: Semaphore,
    heavy_requests: Semaphore,
    window: Mutex<Window>,
}

/// The requests of the current second.
struct Window {
    started: Instant,
    count_by_login: HashMap<String, u32>,
}

impl Window {
    fn new(started: Instant) -> Self {
        Self { started, count_by_login: HashMap::new() }
    }
}

impl Default for Throttle {
    fn default() -> Self {
        Self {
            requests: Semaphore::new(MAX_CONCURRENT_REQUESTS),
            heavy_requests: Semaphore::new(MAX_CONCURRENT_HEAVY_REQUESTS),
            window: Mutex::new(Window::new(Instant::now())),
        }
    }
}

impl Throttle {
    /// Admits a request, which must hold the permit until it is answered. `login` is the public key
    /// that identifies the caller's sign-in. This never waits.
    pub fn admit(&self, login: &str) -> Result<SemaphorePermit<'_>, Refusal> {
        self.count_request(login, Instant::now())?;
        self.requests
            .try_acquire()
            .map_err(|_| Refusal::busy("the gateway has too many requests; try again shortly"))
    }

    /// Waits for a permit to do work that needs much memory. The semaphore is never closed, so the
    /// result is always `Some`.
    pub async fn wait_for_heavy_permit(&self) -> Option<SemaphorePermit<'_>> {
        self.heavy_requests.acquire().await.ok()
    }

    fn count_request(&self, login: &str, now: Instant) -> Result<(), Refusal> {
        let mut window = crate::lock(&self.window);
        if now - window.started >= Duration::from_secs(1) {
            *window = Window::new(now);
        }
        let count = window.count_by_login.entry(login.to_owned()).or_default();
        *count += 1;
        if *count > MAX_REQUESTS_PER_LOGIN_PER_SECOND {
            return Err(Refusal::busy(format!(
                "a sign-in may make {MAX_REQUESTS_PER_LOGIN_PER_SECOND} requests a second; \
                 slow down"
            )));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_login_has_its_own_rate_and_a_new_second_starts_afresh() {
        let throttle = Throttle::default();
        let start = crate::lock(&throttle.window).started;
        let admitted =
            |login, now| (0..150).filter(|_| throttle.count_request(login, now).is_ok()).count();
        assert_eq!(admitted("a", start), 100);
        assert_eq!(admitted("b", start), 100);
        assert_eq!(admitted("a", start), 0);
        assert_eq!(admitted("a", start + Duration::from_secs(1)), 100);
    }
}
