//! What has been done to each GPU's pods since the agent started, for its samples.

use std::{collections::BTreeMap, sync::Mutex};

use allot_bus_schemas::{Measure, NodeSample};

use crate::{lock, reconcile::RunKey};

/// A run of `None` stands for the whole GPU.
type Key = (Option<RunKey>, String, Measure);

#[derive(Default)]
pub struct Counts(Mutex<BTreeMap<Key, f64>>);

impl Counts {
    pub fn add(&self, run: RunKey, uuid: &str, counter: Measure, amount: f64) {
        for whose in [Some(run), None] {
            *lock(&self.0).entry((whose, uuid.to_owned(), counter)).or_default() += amount;
        }
    }

    pub fn forget(&self, run: RunKey) {
        lock(&self.0).retain(|(whose, ..), _| *whose != Some(run));
    }

    pub fn add_to(&self, sample: &mut NodeSample) {
        lock(&self.0).iter().for_each(|((run, uuid, counter), amount)| {
            add_value(sample, *run, uuid, *counter, *amount)
        });
    }
}

pub fn add_value(
    sample: &mut NodeSample,
    run: Option<RunKey>,
    uuid: &str,
    metric: Measure,
    amount: f64,
) {
    let gpus = match run {
        Some((_, run)) => {
            sample.pods.iter_mut().find(|pod| pod.run == Some(run)).map(|pod| &mut pod.gpus)
        }
        None => Some(&mut sample.gpus),
    };
    if let Some(gpu) = gpus.into_iter().flatten().find(|gpu| gpu.uuid == uuid) {
        let sum = gpu.values.entry(metric.into()).or_default();
        // Rounding must not take a percentage past the whole.
        *sum = (*sum + amount).min(if metric == Measure::GpuLeaseShare { 100.0 } else { f64::MAX });
    }
}
