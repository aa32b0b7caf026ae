//! A hollow node, which reports its pods as running and starts no processes. It is for load tests.

use std::{collections::BTreeMap, sync::Mutex};

use allot_bus_schemas::{GpuSample, Inventory, Measure, NodeSample, PodSample};

use crate::{lock, reconcile::RunKey};

/// On a hollow node, a pod with this command completes at once. There is no such program.
pub const HOLLOW_EXIT: &str = "exit";

const HOST_MEASURES: [Measure; 2] = [Measure::CpuUsedCores, Measure::MemoryUsedBytes];

/// What an agent measures on a recent data-center GPU.
const GPU_MEASURES: [Measure; 15] = [
    Measure::GpuUtilization,
    Measure::GpuMemoryUsedBytes,
    Measure::GpuIdleSeconds,
    Measure::GraphicsActivity,
    Measure::SmActivity,
    Measure::SmOccupancy,
    Measure::TensorActivity,
    Measure::Fp64Activity,
    Measure::Fp32Activity,
    Measure::Fp16Activity,
    Measure::MemoryBandwidthUtilization,
    Measure::PcieSentBytesPerSecond,
    Measure::PcieReceivedBytesPerSecond,
    Measure::NvlinkSentBytesPerSecond,
    Measure::NvlinkReceivedBytesPerSecond,
];

pub struct HollowNode {
    pub(super) inventory: Inventory,
    pub(super) sends_samples: bool,
    /// The UUIDs of the GPUs of each run that has not ended.
    runs: Mutex<BTreeMap<RunKey, Vec<String>>>,
}

impl HollowNode {
    /// With `sends_samples`, the node sends samples as large and as often as a real one does. Their
    /// values are random.
    pub fn new(inventory: Inventory, sends_samples: bool) -> Self {
        Self { inventory, sends_samples, runs: Mutex::default() }
    }

    pub(super) fn add_run(&self, key: RunKey, gpu_uuids: Vec<String>) {
        lock(&self.runs).insert(key, gpu_uuids);
    }

    pub(super) fn remove_run(&self, key: RunKey) {
        lock(&self.runs).remove(&key);
    }

    pub(super) fn sample(&self, random: &mut fastrand::Rng) -> NodeSample {
        let mut values = |measures: &[Measure]| -> BTreeMap<i32, f64> {
            measures.iter().map(|measure| ((*measure).into(), 100.0 * random.f64())).collect()
        };
        let mut gpus = Vec::new();
        for gpu in &self.inventory.gpus {
            gpus.push(GpuSample { uuid: gpu.uuid.clone(), values: values(&GPU_MEASURES) });
        }
        let mut pods = Vec::new();
        for (key, uuids) in lock(&self.runs).iter() {
            pods.push(PodSample {
                run: Some(key.1),
                values: values(&HOST_MEASURES),
                gpus: gpus.iter().filter(|gpu| uuids.contains(&gpu.uuid)).cloned().collect(),
            });
        }
        NodeSample { values: values(&HOST_MEASURES), gpus, pods }
    }
}
