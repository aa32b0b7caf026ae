//! How much each device is used. Rates and profiling counters are differences between two readings.

use std::{
    collections::BTreeMap,
    time::{Instant, SystemTime},
};

use allot_bus_schemas::{
    Measure,
    limits::{KIB, MIB},
};
use nvml_wrapper::{
    Device,
    enums::gpm::GpmMetricId,
    gpm::{GpmSample, gpm_metrics_get},
};

use super::{Watched, busy_processes, processes, raw};
use crate::gpus::messages::Measured;

/// Hopper and later GPUs have these. Each is with what the driver's figure must be multiplied by.
const PROFILED: [(GpmMetricId, Measure, usize); 10] = [
    (GpmMetricId::GraphicsUtil, Measure::GraphicsActivity, 1),
    (GpmMetricId::SmUtil, Measure::SmActivity, 1),
    (GpmMetricId::SmOccupancy, Measure::SmOccupancy, 1),
    (GpmMetricId::AnyTensorUtil, Measure::TensorActivity, 1),
    (GpmMetricId::Fp64Util, Measure::Fp64Activity, 1),
    (GpmMetricId::Fp32Util, Measure::Fp32Activity, 1),
    (GpmMetricId::Fp16Util, Measure::Fp16Activity, 1),
    (GpmMetricId::DramBwUtil, Measure::MemoryBandwidthUtilization, 1),
    (GpmMetricId::PcieTxPerSec, Measure::PcieSentBytesPerSecond, MIB),
    (GpmMetricId::PcieRxPerSec, Measure::PcieReceivedBytesPerSecond, MIB),
];

/// Each device's last reading.
#[derive(Default)]
pub struct Meters<'a>(BTreeMap<String, Reading<'a>>);

struct Reading<'a> {
    taken: (Instant, SystemTime),
    nvlink_kib: Option<[u64; 2]>,
    profile: Option<GpmSample<'a>>,
}

impl<'a> Meters<'a> {
    pub(super) fn read(&mut self, gpus: &[Watched<'a>]) -> Vec<Measured> {
        let before = std::mem::take(&mut self.0);
        let devices =
            gpus.iter().flat_map(|gpu| gpu.devices.iter().map(|own| (own.0 == gpu.uuid, own)));
        let measure = |(is_whole, (uuid, device)): (bool, &(String, Device<'a>))| {
            let now = Reading {
                taken: (Instant::now(), SystemTime::now()),
                nvlink_kib: is_whole.then(|| raw::nvlink_kib(device)).flatten(),
                profile: (is_whole && device.gpm_support().unwrap_or(false))
                    .then(|| device.gpm_sample().ok())
                    .flatten(),
            };
            let (last, mut values) = (before.get(uuid), Vec::new());
            values.extend(
                device
                    .memory_info()
                    .map(|memory| (Measure::GpuMemoryUsedBytes, memory.used as f64)),
            );
            values.extend(
                device.utilization_rates().map(|rates| (Measure::GpuUtilization, rates.gpu.into())),
            );
            values.extend(
                last.into_iter()
                    .flat_map(|last| now.traffic_since(last).chain(now.profile_since(last))),
            );
            self.0.insert(uuid.clone(), now);
            Measured {
                uuid: uuid.clone(),
                values: values.into_iter().map(|(metric, value)| (metric.into(), value)).collect(),
                processes: processes(device),
                working: last.and_then(|last| busy_processes(device, last.taken.1)),
            }
        };
        devices.map(measure).collect()
    }
}

impl<'a> Reading<'a> {
    /// A counter that has gone back was reset, and gives nothing this time.
    fn traffic_since(&self, last: &Self) -> impl Iterator<Item = (Measure, f64)> {
        let seconds = (self.taken.0 - last.taken.0).as_secs_f64();
        let ways = [Measure::NvlinkSentBytesPerSecond, Measure::NvlinkReceivedBytesPerSecond]
            .into_iter()
            .enumerate();
        ways.filter_map(move |(way, metric)| {
            Some((
                metric,
                self.nvlink_kib?[way].checked_sub(last.nvlink_kib?[way])? as f64 * KIB as f64
                    / seconds,
            ))
        })
    }

    fn profile_since(&self, last: &Self) -> Vec<(Measure, f64)> {
        let Some((last, now)) = last.profile.as_ref().zip(self.profile.as_ref()) else {
            return Vec::new();
        };
        let results = gpm_metrics_get(now.nvml(), last, now, &PROFILED.map(|(id, ..)| id))
            .unwrap_or_default();
        let known = results.into_iter().zip(PROFILED);
        let known = known.filter_map(|(result, (_, metric, unit))| {
            Some((metric, result.ok()?.value * unit as f64))
        });
        known.filter(|(_, value)| value.is_finite()).collect()
    }
}
