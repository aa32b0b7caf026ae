//! The allowlist of fields that a support bundle may contain. A field that is added to a query's
//! answer stays out of bundles until it is listed here.
//!
//! Each list is a string of dotted paths, separated by spaces. A path includes everything beneath
//! it. A free-text message is included only if Allot builds it from names and numbers. The messages
//! of pods and refusals are left out, because they can quote a command, a URL or a value.

use allot_bus_schemas::{AuditResult, HistoryEntry, WorkloadView};
use serde::Serialize;
use serde_json::{Value, json};

pub const STATUS: &str = "position logVersion components.kind components.name components.pid \
    components.leader \
    components.cluster components.version components.logVersion";

pub const READINGS: &str = "kind name readings.name readings.labels readings.value readings.counts";

pub const CLUSTER: &str = "id name status settings lastConnectedAt nodes readyNodes createdAt";

pub const NODE: &str = "id name ready cordoned simulated pool movingTo labels taints gpus \
    cpuCores cpuCoresAllocated \
    memoryBytes memoryBytesAllocated extendedResources features pods reservedFor allow networks \
    gpuMemoryEnforcement \
    findings takesNoWork storageClasses address";

pub const POOL: &str = "id name settings nodes readyNodes gpus gpusHeld";

pub const TOPOLOGY: &str = "id name levels nodePools";

pub const QUEUE: &str = "id name department defaultNodePools quota queues allow schedulingRules";

const WORKLOAD: &str = "id name project department kind sourceKind phase reason.code preemptions \
    retries exitCode \
    nodePool topologyLevel gpusRequested gpusHeld simulated submittedAt firstStartedAt \
    waitedSeconds members traffic \
    timeLimitSeconds idleGpuLimitSeconds lastEviction spec.compute spec.priorityClass \
    spec.preemptibility \
    spec.nodePools spec.nodeType spec.nodeAffinityRequired spec.tolerations spec.numWorkers \
    spec.minReplicas \
    spec.maxReplicas spec.distributedFramework spec.autoscaling masterSpec.compute \
    leaderSpec.compute pods.name \
    pods.index pods.attempt pods.node pods.phase pods.stopping pods.gpus pods.exitCode \
    pods.readiness";

/// Only this many of a workload's pods are included, to keep the bundle small.
const MAX_PODS: usize = 20;

/// The reasons for waiting whose messages are safe to include.
const SAFE_REASONS: &str = "never-fits no-room over-limit over-quota reserved topology \
    waiting-for-eviction \
    dependency node-not-ready scaled-to-zero stopping suspended";

const ENTRY: &str = "id position time type subjectType entityType entityId result action cluster";

/// These fields are included only for requests that succeeded. A failed request can have anything
/// in place of a name, such as a password that was typed at the wrong prompt.
const ENTRY_NAMES: &str = "subject entityName project";

/// The events whose messages are safe to include.
const SAFE_EVENTS: &str = "writer-elected node-inventoried node-moved gpu-withheld gpu-restored \
    workload-placed \
    workload-grown workload-evicted workload-shrunk workload-scaled room-held nodes-reserved";

/// Returns a view as JSON, with only the listed paths.
pub fn keep(view: &impl Serialize, paths: &str) -> Value {
    select(json!(view), &paths.split_whitespace().collect::<Vec<_>>())
}

fn select(value: Value, paths: &[&str]) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(|item| select(item, paths)).collect(),
        Value::Object(fields) => {
            let mut selected = serde_json::Map::new();
            for (key, field) in fields {
                let paths_beneath: Vec<_> = paths
                    .iter()
                    .filter_map(|path| path.strip_prefix(&key)?.strip_prefix('.'))
                    .collect();
                if paths.contains(&key.as_str()) {
                    selected.insert(key, field);
                } else if !paths_beneath.is_empty() {
                    selected.insert(key, select(field, &paths_beneath));
                }
            }
            Value::Object(selected)
        }
        // The paths expected an object here, so this value is not on the list.
        _ => Value::Null,
    }
}

fn is_listed(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

pub fn workload(mut view: WorkloadView) -> Value {
    view.pods.truncate(MAX_PODS);
    let mut paths = vec![WORKLOAD];
    if view.reason.as_ref().is_some_and(|reason| is_listed(SAFE_REASONS, &reason.code)) {
        paths.push("reason");
    }
    keep(&view, &paths.join(" "))
}

pub fn entry(entry: &HistoryEntry) -> Value {
    let mut paths = vec![ENTRY];
    if entry.result() == AuditResult::Succeeded {
        paths.push(ENTRY_NAMES);
    }
    if is_listed(SAFE_EVENTS, &entry.r#type) {
        paths.push("message");
    }
    keep(entry, &paths.join(" "))
}
