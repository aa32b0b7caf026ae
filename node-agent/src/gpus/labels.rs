//! The labels that NVIDIA's GPU feature discovery gives a Kubernetes node, so that affinities carry over.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Gpu,
    keys::{CLIQUE, GPU_PRODUCT, HARDWARE_PREFIX},
};

use super::messages::Survey;

pub fn labels(survey: &Survey, gpus: &[Gpu]) -> BTreeMap<String, String> {
    let mut labels = BTreeMap::new();
    let plain = || survey.devices.iter().zip(gpus).filter(|(_, gpu)| !gpu.only_by_profile);
    let Some((first, first_gpu)) = plain().next().or(survey.devices.iter().zip(gpus).next()) else {
        return labels;
    };
    let mut set =
        |key: &str, value: String| labels.insert(format!("{HARDWARE_PREFIX}{key}"), value);

    set("gpu.present", true.to_string());
    set("gpu.count", plain().count().to_string());
    set("gpu.memory", (first.total_bytes >> 20).to_string());
    survey.family.as_ref().map(|family| set("gpu.family", family.to_lowercase()));
    for (key, version) in
        [("gpu.compute", survey.compute_capability), ("cuda.runtime-version", survey.cuda_version)]
    {
        let Some((major, minor)) = version else { continue };
        set(&format!("{key}.major"), major.to_string());
        set(&format!("{key}.minor"), minor.to_string());
    }
    survey
        .cuda_version
        .map(|(major, minor)| set("cuda.runtime-version.full", format!("{major}.{minor}")));
    set("cuda.driver-version.full", survey.driver_version.clone());
    for (part, number) in
        ["major", "minor", "revision"].into_iter().zip(survey.driver_version.split('.'))
    {
        set(&format!("cuda.driver-version.{part}"), number.to_owned());
    }

    set("mig.capable", survey.mig_capable.to_string());
    let strategy = gpus
        .iter()
        .find(|gpu| !gpu.mig_profile.is_empty())
        .map(|gpu| if gpu.only_by_profile { "mixed" } else { "single" });
    set("mig.strategy", strategy.unwrap_or("none").to_owned());
    for gpu in gpus.iter().filter(|gpu| gpu.only_by_profile) {
        let count = gpus.iter().filter(|other| other.mig_profile == gpu.mig_profile).count();
        set(&format!("mig-{}.count", gpu.mig_profile), count.to_string());
    }

    let model = if first_gpu.only_by_profile {
        first.model.split(" MIG ").next().unwrap_or_default()
    } else {
        &first.model
    };
    labels.insert(GPU_PRODUCT.to_owned(), model.replace(' ', "-"));
    labels.extend(survey.clique.clone().map(|clique| (CLIQUE.to_owned(), clique)));
    labels
}
