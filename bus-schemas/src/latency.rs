//! The buckets of the latency histogram that gateways report.
//!
//! Each range from one power of two to the next is split into five equal buckets, so a bucket's
//! upper bound is at most a fifth above any latency in it.

const BUCKETS_PER_DOUBLING: u64 = 5;

/// Shorter latencies count as this. It is the first power of two whose range is wide enough for
/// five buckets.
const MIN_MICROSECONDS: u64 = 8;

/// Longer latencies count as 2 to the power of this, in microseconds, which is about 13 days.
const MAX_DOUBLINGS: u64 = 40;

pub fn bucket_of(microseconds: u64) -> u32 {
    let latency = microseconds.clamp(MIN_MICROSECONDS, 1 << MAX_DOUBLINGS);
    let doublings = latency.ilog2();
    let range_start = 1 << doublings;
    let position = (latency - range_start) * BUCKETS_PER_DOUBLING / range_start;
    doublings * BUCKETS_PER_DOUBLING as u32 + position as u32
}

/// Returns a bucket's upper bound, in microseconds. No latency in the bucket is above it.
pub fn bound_of(bucket: u32) -> u64 {
    // The bucket comes from a message, so it is capped to keep the shift from overflowing.
    let doublings = (u64::from(bucket) / BUCKETS_PER_DOUBLING).min(MAX_DOUBLINGS + 1);
    let position = u64::from(bucket) % BUCKETS_PER_DOUBLING;
    let range_start = 1_u64 << doublings;
    range_start + range_start * (position + 1) / BUCKETS_PER_DOUBLING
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
