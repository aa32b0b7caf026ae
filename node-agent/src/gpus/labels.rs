//! Gives a node the labels that NVIDIA's GPU feature discovery gives a Kubernetes node, so that
//! affinities written for Kubernetes carry over.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Gpu,
    keys::{CLIQUE, GPU_PRODUCT, HARDWARE_PREFIX},
};

use super::messages::Survey;

/// `gpus` has the inventory's entry for each device of the survey, in the same order.
pub fn labels(survey: &Survey, gpus: &[Gpu]) -> BTreeMap<String, String> {
    let mut labels = BTreeMap::new();
    if gpus.is_empty() {
        return labels;
    }
    // The labels describe the first device that can be requested as a plain GPU, if there is one.
    let index = gpus.iter().position(|gpu| !gpu.only_by_profile).unwrap_or(0);
    let device = &survey.devices[index];
    let mut set = |key: &str, value: String| {
        labels.insert(format!("{HARDWARE_PREFIX}{key}"), value);
    };

    set("gpu.present", true.to_string());
    set("gpu.count", gpus.iter().filter(|gpu| !gpu.only_by_profile).count().to_string());
    let memory_mib = device.total_bytes >> 20;
    set("gpu.memory", memory_mib.to_string());
    if let Some(family) = &survey.family {
        set("gpu.family", family.to_lowercase());
    }
    if let Some((major, minor)) = survey.compute_capability {
        set("gpu.compute.major", major.to_string());
        set("gpu.compute.minor", minor.to_string());
    }

    if let Some((major, minor)) = survey.cuda_version {
        set("cuda.runtime-version.major", major.to_string());
        set("cuda.runtime-version.minor", minor.to_string());
        set("cuda.runtime-version.full", format!("{major}.{minor}"));
    }
    set("cuda.driver-version.full", survey.driver_version.clone());
    let numbers = survey.driver_version.split('.');
    for (part, number) in ["major", "minor", "revision"].into_iter().zip(numbers) {
        set(&format!("cuda.driver-version.{part}"), number.to_owned());
    }

    set("mig.capable", survey.mig_capable.to_string());
    let strategy = match gpus.iter().find(|gpu| !gpu.mig_profile.is_empty()) {
        Some(gpu) if gpu.only_by_profile => "mixed",
        Some(_) => "single",
        None => "none",
    };
    set("mig.strategy", strategy.to_owned());
    for gpu in gpus.iter().filter(|gpu| gpu.only_by_profile) {
        let count = gpus.iter().filter(|other| other.mig_profile == gpu.mig_profile).count();
        set(&format!("mig-{}.count", gpu.mig_profile), count.to_string());
    }

    let mut model = device.model.as_str();
    if gpus[index].only_by_profile
        && let Some((whole_gpu_model, _profile)) = model.split_once(" MIG ")
    {
        model = whole_gpu_model;
    }
    labels.insert(GPU_PRODUCT.to_owned(), model.replace(' ', "-"));
    if let Some(clique) = &survey.clique {
        labels.insert(CLIQUE.to_owned(), clique.clone());
    }
    labels
}
