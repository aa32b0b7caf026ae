//! The metrics of one object, and how they are added up from the metrics of its parts.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Measure, Resource,
    units::{CORE, GPU, to_decimal},
};
use allot_domain::{Amounts, UNLIMITED};

// `Measure` is numbered so that these ranges are the metrics that agents sample, and the
// percentages among those.
const SAMPLED: std::ops::Range<i32> = 1..40;
const PERCENTAGES: std::ops::Range<i32> = 20..40;

/// No machine has this much of anything. The bound keeps a whole cluster's sums over years finite.
const MAX_SAMPLED_VALUE: f64 = 1e18;

#[derive(Clone, Default)]
pub struct Values(Vec<Total>);

#[derive(Clone, Copy)]
struct Total {
    metric: Measure,
    sum: f64,
    /// How many values make up `sum`, for the metrics that are shown as a mean.
    count: u32,
}

impl Total {
    fn value(&self) -> f64 {
        let is_mean =
            self.metric == Measure::WaitingSeconds || PERCENTAGES.contains(&self.metric.into());
        if is_mean { self.sum / f64::from(self.count) } else { self.sum }
    }
}

impl Values {
    /// Reads an agent's sample, leaving out what it may not report or cannot have measured.
    pub fn sampled(reported: &BTreeMap<i32, f64>) -> Self {
        let mut totals = Vec::new();
        for (&number, &value) in reported {
            let max = if PERCENTAGES.contains(&number) { 100.0 } else { MAX_SAMPLED_VALUE };
            if SAMPLED.contains(&number)
                && (0.0..=max).contains(&value)
                && let Ok(metric) = Measure::try_from(number)
            {
                totals.push(Total { metric, sum: value, count: 1 });
            }
        }
        Self(totals)
    }

    /// Combines the value with any that the metric already has.
    pub fn put(&mut self, metric: Measure, value: f64) {
        self.combine(Total { metric, sum: value, count: 1 });
    }

    /// Puts GPUs, cores and bytes under these three metrics. An unlimited amount is left out.
    pub fn put_amounts(&mut self, metrics: [Measure; 3], amounts: Amounts) {
        let units = [(Resource::Gpu, GPU), (Resource::Cpu, CORE), (Resource::Memory, 1)];
        for (metric, (resource, unit)) in metrics.into_iter().zip(units) {
            if amounts[resource] != UNLIMITED {
                self.put(metric, to_decimal(amounts[resource], unit));
            }
        }
    }

    pub fn add(&mut self, part: &Self) {
        for total in &part.0 {
            self.combine(*total);
        }
    }

    pub fn add_only(&mut self, metrics: &[Measure], part: &Self) {
        for &metric in metrics {
            if let Some(value) = part.get(metric) {
                self.put(metric, value);
            }
        }
    }

    fn combine(&mut self, more: Total) {
        match self.0.iter_mut().find(|total| total.metric == more.metric) {
            // A group of GPUs is idle only while all are, so its idle time is the shortest one.
            Some(total) if more.metric == Measure::GpuIdleSeconds => {
                total.sum = total.sum.min(more.sum);
            }
            Some(total) => {
                total.sum += more.sum;
                total.count += more.count;
            }
            None => self.0.push(more),
        }
    }

    pub fn get(&self, metric: Measure) -> Option<f64> {
        self.0.iter().find(|total| total.metric == metric).map(Total::value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Measure, f64)> {
        self.0.iter().map(|total| (total.metric, total.value()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_cannot_report_allocations_or_impossible_values() {
        let reported = [
            (Measure::GpuUtilization, 101.0),
            (Measure::CpuUsedCores, f64::NAN),
            (Measure::GpuMemoryUsedBytes, -1.0),
            (Measure::GpusAllocated, 1.0),
            (Measure::MemoryUsedBytes, 7.0),
        ];
        let values =
            Values::sampled(&reported.map(|(metric, value)| (metric.into(), value)).into());
        assert_eq!(values.iter().collect::<Vec<_>>(), [(Measure::MemoryUsedBytes, 7.0)]);
    }
}
