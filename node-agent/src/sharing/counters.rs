//! Counts, for each pod and each GPU, the kills over GPU memory and the bytes swapped out. The
//! counts go into the node's utilization samples. The counters start again when the agent does.

use std::{collections::BTreeMap, sync::Mutex};

use allot_bus_schemas::{Measure, NodeSample};

use crate::{lock, reconcile::RunKey};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// `None` stands for the whole GPU.
    run: Option<RunKey>,
    gpu_uuid: String,
    measure: Measure,
}

#[derive(Default)]
pub struct Counters(Mutex<BTreeMap<Key, f64>>);

impl Counters {
    /// Adds to the counter of the run (one attempt of a pod), and to that of the whole GPU.
    pub fn add(&self, run: RunKey, gpu_uuid: &str, measure: Measure, amount: f64) {
        for run in [Some(run), None] {
            let key = Key { run, gpu_uuid: gpu_uuid.to_owned(), measure };
            *lock(&self.0).entry(key).or_default() += amount;
        }
    }

    pub fn forget(&self, run: RunKey) {
        lock(&self.0).retain(|key, _| key.run != Some(run));
    }

    pub fn add_to(&self, sample: &mut NodeSample) {
        for (key, amount) in lock(&self.0).iter() {
            add_value(sample, key.run, &key.gpu_uuid, key.measure, *amount);
        }
    }
}

/// Adds to one value in a sample: that of a run's share of a GPU, or with `None` that of the whole
/// GPU. This does nothing if the sample lacks the run or the GPU.
pub fn add_value(
    sample: &mut NodeSample,
    run: Option<RunKey>,
    gpu_uuid: &str,
    measure: Measure,
    amount: f64,
) {
    let gpus = match run {
        Some((_, run)) => match sample.pods.iter_mut().find(|pod| pod.run == Some(run)) {
            Some(pod) => &mut pod.gpus,
            None => return,
        },
        None => &mut sample.gpus,
    };
    let Some(gpu) = gpus.iter_mut().find(|gpu| gpu.uuid == gpu_uuid) else { return };
    // Rounding must not take a percentage past 100.
    let max = if measure == Measure::GpuLeaseShare { 100.0 } else { f64::MAX };
    let value = gpu.values.entry(measure.into()).or_default();
    *value = (*value + amount).min(max);
}
