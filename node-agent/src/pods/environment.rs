//! The variables of a pod's program, and of those that visitors start in it.

use std::collections::BTreeMap;

use allot_bus_schemas::GANG_SECRET;

use super::{gang::Peers, hook, secrets, shim::Pod, starter, upload};

pub type Variables = BTreeMap<String, Vec<u8>>;

/// The spec's own override those of the gang, but not its ports.
pub fn of(pod: &Pod) -> anyhow::Result<Variables> {
    let (launch, mut texts) = (&pod.launch, Vec::new());
    texts.extend(launch.environment().map(|(name, value)| (name.to_owned(), value)));
    texts.push(("ALLOT_POD".into(), launch.pod_name()));
    for name in ["ALLOT_INDEX", "JOB_COMPLETION_INDEX"] {
        texts.extend(
            launch.assignment.member_number.map(|number| (name.into(), number.to_string())),
        );
    }
    texts.extend(launch.spec().upload.map(|_| ("ALLOT_UPLOAD".into(), upload::path(pod))));
    let of_gang = Peers::of(launch).map(|peers| peers.variables(|name| starter::path(pod, name)));
    texts.extend(of_gang.into_iter().flatten().map(|(name, value)| (name.to_owned(), value)));

    let mut all: Variables =
        texts.into_iter().map(|(name, value)| (name, value.into_bytes())).collect();
    all.extend(
        pod.secrets
            .environment
            .get_key_value(GANG_SECRET)
            .map(|(name, value)| (name.clone(), value.clone())),
    );
    all.extend(secrets::environment(launch, &pod.secrets)?);
    hook::preload(pod, &mut all);
    let served = &launch.assignment.served_ports;
    let ports = served
        .first()
        .map(|first| ("PORT".into(), first))
        .into_iter()
        .chain(served.iter().map(|own| (format!("PORT_{own}"), own)));
    all.extend(
        ports.map(|(name, declared)| (name, pod.ports.actual(*declared).to_string().into_bytes())),
    );
    Ok(all)
}
