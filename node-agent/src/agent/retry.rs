//! Which refusals the agent retries, and how long it pauses first.

use std::{ops::RangeInclusive, time::Duration};

use allot_bus_schemas::{ErrorCode, Refusal};
use fastrand::Rng;

/// The pause after a refusal is a second on average. Its length is random, so that agents which an
/// outage has struck at the same moment do not all retry at the same moment.
pub(super) const PAUSE_MS: RangeInclusive<u64> = 500..=1_500;

/// A timer that holds back the next request after a refusal.
#[derive(Default)]
pub(super) struct Pause {
    ends_at_ms: Option<u64>,
}

impl Pause {
    pub fn start(&mut self, now_ms: u64, jitter: &mut Rng) {
        self.ends_at_ms = Some(now_ms + jitter.u64(PAUSE_MS));
    }

    /// Ends the pause if its time is up, and returns whether it still lasts.
    pub fn poll(&mut self, now_ms: u64) -> bool {
        if self.ends_at_ms.is_some_and(|end_ms| end_ms <= now_ms) {
            self.ends_at_ms = None;
        }
        self.ends_at_ms.is_some()
    }

    pub fn ends_at_ms(&self) -> Option<u64> {
        self.ends_at_ms
    }
}

/// Whether the same request may succeed later. Unlike other clients, the agent also waits for the
/// cluster's event log to get more space if it is full.
pub(super) fn is_retryable(refusal: &Refusal) -> bool {
    refusal.is_transient() || refusal.code() == ErrorCode::NoSpace
}

/// Returns a seed that differs between agents.
pub(super) fn random_seed() -> u64 {
    uuid::Uuid::new_v4().as_u64_pair().1
}

/// Repeats `attempt` for as long as its refusal is retryable, and so waits out an outage of the
/// cluster. This is for requests outside the main loop, on whose order nothing depends.
pub(crate) async fn persist<T, F: Future<Output = Result<T, Refusal>>>(
    attempt: impl Fn() -> F,
) -> Result<T, Refusal> {
    loop {
        match attempt().await {
            Err(refusal) if is_retryable(&refusal) => tracing::warn!("still trying: {refusal}"),
            outcome => return outcome,
        }
        let pause_ms = Rng::with_seed(random_seed()).u64(PAUSE_MS);
        tokio::time::sleep(Duration::from_millis(pause_ms)).await;
    }
}
