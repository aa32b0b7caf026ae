//! The metrics of one object, and how those of its parts add up to them.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Measure, Resource,
    units::{CORE, GPU, to_decimal},
};
use allot_domain::{Amounts, UNLIMITED};

const SAMPLED: std::ops::Range<i32> = 1..40;
const PERCENTAGES: std::ops::Range<i32> = 20..40;

/// No machine has this much of anything. The sums of a whole cluster over years stay finite.
const LARGEST: f64 = 1e18;

/// Each is a sum, and how many parts it is of.
#[derive(Clone, Default)]
pub struct Values(Vec<(Measure, f64, u32)>);

impl Values {
    /// What an agent may not report, or cannot have measured, is left out.
    pub fn sampled(reported: &BTreeMap<i32, f64>) -> Self {
        let is_sound = |metric: &i32, value: &f64| {
            SAMPLED.contains(metric)
                && (0.0..=if PERCENTAGES.contains(metric) { 100.0 } else { LARGEST })
                    .contains(value)
        };
        let sound = reported.iter().filter(|(metric, value)| is_sound(metric, value));
        Self(
            sound
                .filter_map(|(metric, value)| Some((Measure::try_from(*metric).ok()?, *value, 1)))
                .collect(),
        )
    }

    pub fn put(&mut self, metric: Measure, value: f64) {
        self.join(metric, value, 1);
    }

    /// GPUs, cores and bytes, under these three names.
    pub fn put_amounts(&mut self, metrics: [Measure; 3], amounts: Amounts) {
        let units = [(Resource::Gpu, GPU), (Resource::Cpu, CORE), (Resource::Memory, 1)];
        for (metric, (resource, unit)) in metrics.into_iter().zip(units) {
            if amounts[resource] != UNLIMITED {
                self.put(metric, to_decimal(amounts[resource], unit));
            }
        }
    }

    pub fn add(&mut self, part: &Self) {
        part.0.iter().for_each(|(metric, sum, count)| self.join(*metric, *sum, *count));
    }

    fn join(&mut self, metric: Measure, sum: f64, count: u32) {
        match self.0.iter_mut().find(|own| own.0 == metric) {
            Some(own) if metric == Measure::GpuIdleSeconds => own.1 = own.1.min(sum),
            Some(own) => (own.1, own.2) = (own.1 + sum, own.2 + count),
            None => self.0.push((metric, sum, count)),
        }
    }

    pub fn get(&self, metric: Measure) -> Option<f64> {
        self.iter().find(|(own, _)| *own == metric).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Measure, f64)> {
        let is_mean = |metric: Measure| {
            metric == Measure::WaitingSeconds || PERCENTAGES.contains(&metric.into())
        };
        self.0.iter().map(move |&(metric, sum, count)| {
            (metric, if is_mean(metric) { sum / f64::from(count) } else { sum })
        })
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
