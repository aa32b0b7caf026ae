//! What a project holds in a pool, and what it has held over time.

use allot_bus_schemas::Resource;
use imbl::Vector;
use serde::{Deserialize, Serialize};

use crate::{Amounts, Time};

/// Beyond this many marks the older ones are thinned, which leaves at most about 400 for ten years.
const MAX_MARKS: usize = 512;

/// After thinning, two marks are no farther apart than this fraction of their age, unless nothing changed between.
const AGE_PER_GAP: i64 = 12;

const FINEST_GAP_MS: i64 = 60_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Usage {
    /// By pods that are placed and have not been told to stop.
    pub held: Amounts,
    /// The part of `held` that is not preemptible.
    pub protected: Amounts,
    /// The integral of `held`, in amount-milliseconds, at times when `held` changed.
    marks: Vector<(Time, Amounts)>,
}

impl Usage {
    /// The integral of what was held, from the beginning until this time.
    pub fn until(&self, time: Time) -> Amounts {
        let (Ok(after) | Err(after)) =
            self.marks.binary_search_by(|(mark, _)| mark.cmp(&time).then(std::cmp::Ordering::Less));
        let Some(&(start, before)) = after.checked_sub(1).and_then(|index| self.marks.get(index))
        else {
            return Amounts::ZERO;
        };
        let rate = self.marks.get(after).map_or(self.held, |&(end, total)| {
            Amounts::from_fn(|r: Resource| (total[r] - before[r]) / u128::from(end.abs_diff(start)))
        });
        before + rate.times(time.abs_diff(start))
    }

    pub(crate) fn change(
        &mut self,
        time: Time,
        taken: Amounts,
        released: Amounts,
        protected: bool,
    ) {
        if self.marks.back().is_none_or(|(last, _)| *last < time) {
            self.marks.push_back((time, self.until(time)));
            if self.marks.len() > MAX_MARKS {
                self.thin(time);
            }
        }
        self.held = self.held + taken - released;
        if protected {
            self.protected = self.protected + taken - released;
        }
    }

    fn thin(&mut self, now: Time) {
        let mut kept: Vector<(Time, Amounts)> = Vector::new();
        for (index, mark) in self.marks.iter().enumerate() {
            let gap = kept
                .back()
                .zip(self.marks.get(index + 1))
                .map(|(before, after)| after.0 - before.0);
            if gap.is_none_or(|gap| gap > ((now - mark.0) / AGE_PER_GAP).max(FINEST_GAP_MS)) {
                kept.push_back(*mark);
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
