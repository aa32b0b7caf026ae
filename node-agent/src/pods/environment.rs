//! The environment variables of a pod's program and of its exec sessions.

use std::collections::BTreeMap;

use allot_bus_schemas::GANG_SECRET;

use super::{gang::Peers, hook, secrets, shim::Pod, starter, upload};

pub type Variables = BTreeMap<String, Vec<u8>>;

/// Returns the pod's variables. The spec's variables override those that describe the pod's gang
/// (the pods that start together with it), but not `PORT` and `PORT_N`.
pub fn of(pod: &Pod) -> anyhow::Result<Variables> {
    let launch = &pod.launch;
    let mut variables = Variables::new();
    let mut set = |name: &str, value: String| variables.insert(name.to_owned(), value.into_bytes());
    for (name, value) in launch.environment() {
        set(name, value);
    }
    set("ALLOT_POD", launch.pod_name());
    if let Some(number) = launch.assignment.member_number {
        set("ALLOT_INDEX", number.to_string());
        set("JOB_COMPLETION_INDEX", number.to_string());
    }
    if launch.spec().upload.is_some() {
        set("ALLOT_UPLOAD", upload::path(pod));
    }
    if let Some(peers) = Peers::of(launch) {
        for (name, value) in peers.variables(|file| starter::path(pod, file)) {
            set(name, value);
        }
    }
    if let Some(secret) = pod.secrets.environment.get(GANG_SECRET) {
        variables.insert(GANG_SECRET.to_owned(), secret.clone());
    }
    variables.extend(secrets::environment(launch, &pod.secrets)?);
    hook::preload(pod, &mut variables);

    for (index, declared) in launch.assignment.served_ports.iter().enumerate() {
        let actual = pod.ports.actual(*declared).to_string().into_bytes();
        if index == 0 {
            variables.insert("PORT".to_owned(), actual.clone());
        }
        variables.insert(format!("PORT_{declared}"), actual);
    }
    Ok(variables)
}
