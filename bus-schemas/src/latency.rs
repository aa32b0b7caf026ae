//! The buckets in which latencies are counted: five to each doubling, so a bound is at most a fifth too high.

const STEPS: u64 = 5;

pub fn bucket_of(microseconds: u64) -> u32 {
    let value = microseconds.clamp(8, 1 << 40);
    let doublings = value.ilog2();
    doublings * STEPS as u32 + (((value - (1 << doublings)) * STEPS) >> doublings) as u32
}

/// In microseconds. No latency in the bucket is above it.
pub fn bound_of(bucket: u32) -> u64 {
    let base = 1_u64 << (u64::from(bucket) / STEPS).min(41);
    base + base * (u64::from(bucket) % STEPS + 1) / STEPS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_is_never_below_its_latency_and_at_most_a_fifth_above() {
        for latency in (8..5_000).chain([999_999, 1 << 30, 3_600_000_000]) {
            let bound = bound_of(bucket_of(latency));
            assert!(latency <= bound && bound * 5 <= latency * 6, "{latency} {bound}");
        }
    }
}
