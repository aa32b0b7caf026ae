//! What a project holds in a pool now, and what it has held over time.
//!
//! Usage over a period is the difference between two values of one running integral. The integral
//! is stored as *marks*, one for each time at which the held amount changed, and is linear between
//! them. To bound memory, old marks are thinned out. Those that remain stay exact, so only a value
//! between two old marks is approximate.

use imbl::Vector;
use serde::{Deserialize, Serialize};

use crate::{Amounts, Time};

/// When there are more marks than this, they are thinned. Thinning leaves at most about 400 marks
/// for ten years of changes.
const MAX_MARKS: usize = 512;

/// Thinning drops a mark only if the gap that this leaves is at most a twelfth of the mark's age.
const AGE_PER_GAP: i64 = 12;

/// A gap of up to a minute is acceptable however recent the mark is.
const MIN_ALLOWED_GAP_MS: i64 = 60_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Usage {
    /// What is held by pods that are placed and have not been told to stop.
    pub held: Amounts,
    /// The part of `held` that is not preemptible.
    pub protected: Amounts,
    /// The integral of `held` up to each time at which it changed, in amount-milliseconds.
    marks: Vector<(Time, Amounts)>,
}

impl Usage {
    /// Returns the integral of what was held, from the beginning until `time`.
    pub fn until(&self, time: Time) -> Amounts {
        // `next` is the index of the first mark that is later than `time`.
        let next = match self.marks.binary_search_by_key(&time, |(marked_at, _)| *marked_at) {
            Ok(index) => index + 1,
            Err(index) => index,
        };
        if next == 0 {
            return Amounts::ZERO;
        }
        let (start, at_start) = self.marks[next - 1];
        let rate = match self.marks.get(next) {
            Some(&(end, at_end)) => {
                let duration_ms = u128::from(end.abs_diff(start));
                Amounts::from_fn(|resource| (at_end[resource] - at_start[resource]) / duration_ms)
            }
            None => self.held,
        };
        at_start + rate.times(time.abs_diff(start))
    }

    /// Records that pods took or released these amounts at `time`.
    pub(crate) fn change(
        &mut self,
        time: Time,
        taken: Amounts,
        released: Amounts,
        is_protected: bool,
    ) {
        if self.marks.back().is_none_or(|(marked_at, _)| *marked_at < time) {
            self.marks.push_back((time, self.until(time)));
            if self.marks.len() > MAX_MARKS {
                self.thin(time);
            }
        }
        self.held = self.held + taken - released;
        if is_protected {
            self.protected = self.protected + taken - released;
        }
    }

    /// Drops the marks whose neighbours are close enough together. The first and last always stay.
    fn thin(&mut self, now: Time) {
        let mut kept: Vector<(Time, Amounts)> = Vector::new();
        for (index, &(marked_at, integral)) in self.marks.iter().enumerate() {
            let allowed_gap_ms = ((now - marked_at) / AGE_PER_GAP).max(MIN_ALLOWED_GAP_MS);
            let can_be_dropped = match (kept.back(), self.marks.get(index + 1)) {
                (Some((previous, _)), Some((next, _))) => next - previous <= allowed_gap_ms,
                _ => false,
            };
            if !can_be_dropped {
                kept.push_back((marked_at, integral));
            }
        }
        self.marks = kept;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: i64 = 3_600_000;

    #[test]
    fn the_integral_is_exact_between_changes() {
        let mut usage = Usage::default();
        usage.change(10, Amounts::new(4, 0, 0), Amounts::ZERO, false);
        usage.change(20, Amounts::ZERO, Amounts::new(3, 0, 0), false);
        assert_eq!([5, 10, 15, 20, 30].map(|time| usage.until(time).gpu()), [0, 0, 20, 40, 50]);
    }

    #[test]
    fn a_year_of_changes_keeps_few_marks_and_the_last_week_within_a_percent() {
        let mut usage = Usage::default();
        let gpus = Amounts::new(1_000_000, 0, 0);
        for hour in (0..24 * 365).step_by(2) {
            usage.change(hour * HOUR, gpus, Amounts::ZERO, false);
            usage.change((hour + 1) * HOUR, Amounts::ZERO, gpus, false);
        }
        assert!(usage.marks.len() <= MAX_MARKS);
        let week = (usage.until(365 * 24 * HOUR) - usage.until(358 * 24 * HOUR)).gpu();
        let exact = gpus.times(84 * HOUR.unsigned_abs()).gpu();
        assert!(week.abs_diff(exact) <= exact / 100, "{week} against {exact}");
    }
}
