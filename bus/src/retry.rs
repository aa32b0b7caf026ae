//! Pauses between attempts.
//!
//! When the bus comes back after an outage, every agent and client retries. If their pauses were
//! equal they would all arrive at the same moments, so each pause is shortened at random.

use std::time::Duration;

/// Returns a random duration between half of `delay` and all of it.
pub fn with_jitter(delay: Duration) -> Duration {
    delay.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// Sleeps before the next attempt, for at most `delay`.
pub async fn pause(delay: Duration) {
    tokio::time::sleep(with_jitter(delay)).await;
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn pauses_differ_and_stay_within_their_bounds() {
        fastrand::seed(1);
        let delay = Duration::from_secs(2);
        let pauses: BTreeSet<_> = (0..100).map(|_| with_jitter(delay)).collect();
        assert!(pauses.len() > 90);
        assert!(pauses.iter().all(|pause| (delay / 2..=delay).contains(pause)));
    }
}
