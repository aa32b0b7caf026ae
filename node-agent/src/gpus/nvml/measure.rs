//! Measures how much each device is used. Rates and profiling metrics come from the difference
//! between two readings, so the first measurement of a device has none.

use std::{
    collections::BTreeMap,
    mem,
    time::{Instant, SystemTime},
};

use allot_bus_schemas::{
    Measure,
    limits::{KIB, MIB},
};
use nvml_wrapper::{
    Device as Handle,
    enums::gpm::GpmMetricId,
    gpm::{GpmSample, gpm_metrics_get},
};

use super::{
    DeviceHandle, GpuHandles,
    poll::{busy_percent, process_bytes},
    raw::{self, NvlinkTraffic},
};
use crate::gpus::messages::DeviceUsage;

/// The profiling metrics of Hopper and later GPUs. Each entry has the driver's metric, the measure
/// that it becomes, and the scale factor from the driver's unit to the measure's.
const PROFILING_METRICS: [(GpmMetricId, Measure, usize); 10] = [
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

type Values = BTreeMap<i32, f64>;

/// The last reading of each device, by UUID.
#[derive(Default)]
pub struct Meters<'a>(BTreeMap<String, Reading<'a>>);

struct Reading<'a> {
    taken_at: Instant,
    /// The driver dates its samples of processes by the wall clock.
    wall_time: SystemTime,
    nvlink: Option<NvlinkTraffic>,
    profile: Option<GpmSample<'a>>,
}

impl<'a> Meters<'a> {
    pub(super) fn read(&mut self, gpus: &[GpuHandles<'a>]) -> Vec<DeviceUsage> {
        let previous = mem::take(&mut self.0);
        let mut usage = Vec::new();
        for gpu in gpus {
            for device in &gpu.devices {
                let mut reading = Reading::now();
                // Only a whole GPU has these counters.
                if device.uuid == gpu.uuid {
                    reading.read_counters(&device.handle);
                }
                usage.push(measure(device, &reading, previous.get(&device.uuid)));
                self.0.insert(device.uuid.clone(), reading);
            }
        }
        usage
    }
}

fn measure<'a>(
    DeviceHandle { uuid, handle }: &DeviceHandle<'a>,
    reading: &Reading<'a>,
    previous: Option<&Reading<'a>>,
) -> DeviceUsage {
    let mut values = Values::new();
    if let Ok(memory) = handle.memory_info() {
        values.insert(Measure::GpuMemoryUsedBytes.into(), memory.used as f64);
    }
    if let Ok(rates) = handle.utilization_rates() {
        values.insert(Measure::GpuUtilization.into(), rates.gpu.into());
    }
    if let Some(previous) = previous {
        reading.add_nvlink_rates(previous, &mut values);
        reading.add_profiling_metrics(previous, &mut values);
    }
    DeviceUsage {
        uuid: uuid.clone(),
        values,
        process_bytes: process_bytes(handle),
        busy_percent: previous.and_then(|previous| busy_percent(handle, previous.wall_time)),
    }
}

impl<'a> Reading<'a> {
    fn now() -> Self {
        Self { taken_at: Instant::now(), wall_time: SystemTime::now(), nvlink: None, profile: None }
    }

    fn read_counters(&mut self, gpu: &Handle<'a>) {
        self.nvlink = raw::nvlink_traffic(gpu);
        if gpu.gpm_support().unwrap_or(false) {
            self.profile = gpu.gpm_sample().ok();
        }
    }

    fn add_nvlink_rates(&self, previous: &Self, values: &mut Values) {
        let (Some(now), Some(before)) = (self.nvlink, previous.nvlink) else { return };
        let seconds = (self.taken_at - previous.taken_at).as_secs_f64();
        let mut add = |measure: Measure, now_kib: u64, before_kib: u64| {
            // A counter that has gone down was reset, and gives no rate this time.
            if let Some(kib) = now_kib.checked_sub(before_kib) {
                values.insert(measure.into(), kib as f64 * KIB as f64 / seconds);
            }
        };
        add(Measure::NvlinkSentBytesPerSecond, now.sent_kib, before.sent_kib);
        add(Measure::NvlinkReceivedBytesPerSecond, now.received_kib, before.received_kib);
    }

    fn add_profiling_metrics(&self, previous: &Self, values: &mut Values) {
        let (Some(now), Some(before)) = (&self.profile, &previous.profile) else { return };
        let ids = PROFILING_METRICS.map(|(id, ..)| id);
        let Ok(results) = gpm_metrics_get(now.nvml(), before, now, &ids) else { return };
        for (result, (_, measure, scale)) in results.into_iter().zip(PROFILING_METRICS) {
            let Ok(metric) = result else { continue };
            let value = metric.value * scale as f64;
            if value.is_finite() {
                values.insert(measure.into(), value);
            }
        }
    }
}
