//! The only fields that enter a bundle. One that is added to a view stays out until it is named here.
//!
//! A path keeps all that is beneath it. Messages are kept only where Allot makes them of names and numbers: those of a
//! pod or a refusal can quote a command, a URL or a value.

use allot_bus_schemas::{AuditResult, HistoryEntry, WorkloadView};
use serde::Serialize;
use serde_json::{Value, json};

pub const STATUS: &str = "position logVersion components.kind components.name components.pid components.leader \
    components.cluster components.version components.logVersion";

pub const READINGS: &str = "kind name readings.name readings.labels readings.value readings.counts";

pub const CLUSTER: &str = "id name status settings lastConnectedAt nodes readyNodes createdAt";

pub const NODE: &str = "id name ready cordoned simulated pool movingTo labels taints gpus cpuCores cpuCoresAllocated \
    memoryBytes memoryBytesAllocated extendedResources features pods reservedFor allow networks gpuMemoryEnforcement \
    findings takesNoWork storageClasses address";

pub const POOL: &str = "id name settings nodes readyNodes gpus gpusHeld";

pub const TOPOLOGY: &str = "id name levels nodePools";

pub const QUEUE: &str = "id name department defaultNodePools quota queues allow schedulingRules";

const WORKLOAD: &str = "id name project department kind sourceKind phase reason.code preemptions retries exitCode \
    nodePool topologyLevel gpusRequested gpusHeld simulated submittedAt firstStartedAt waitedSeconds members traffic \
    timeLimitSeconds idleGpuLimitSeconds lastEviction spec.compute spec.priorityClass spec.preemptibility \
    spec.nodePools spec.nodeType spec.nodeAffinityRequired spec.tolerations spec.numWorkers spec.minReplicas \
    spec.maxReplicas spec.distributedFramework spec.autoscaling masterSpec.compute leaderSpec.compute pods.name \
    pods.index pods.attempt pods.node pods.phase pods.stopping pods.gpus pods.exitCode pods.readiness";

const MAX_PODS: usize = 20;

const EXPLAINED_REASONS: &str = "never-fits no-room over-limit over-quota reserved topology waiting-for-eviction \
    dependency node-not-ready scaled-to-zero stopping suspended";

const ENTRY: &str = "id position time type subjectType entityType entityId result action cluster";

/// A request that failed may have had anything in place of a name, such as a password typed one line too early.
const ENTRY_NAMES: &str = "subject entityName project";

const EXPLAINED_EVENTS: &str = "writer-elected node-inventoried node-moved gpu-withheld gpu-restored workload-placed \
    workload-grown workload-evicted workload-shrunk workload-scaled room-held nodes-reserved";

pub fn keep(view: &impl Serialize, paths: &str) -> Value {
    pick(json!(view), &paths.split_whitespace().collect::<Vec<_>>())
}

fn pick(value: Value, paths: &[&str]) -> Value {
    let field = |(key, own): (String, Value)| {
        if paths.contains(&key.as_str()) {
            return Some((key, own));
        }
        let beneath: Vec<_> =
            paths.iter().filter_map(|path| path.strip_prefix(&key)?.strip_prefix('.')).collect();
        (!beneath.is_empty()).then(|| (key, pick(own, &beneath)))
    };
    match value {
        Value::Array(all) => all.into_iter().map(|own| pick(own, paths)).collect(),
        Value::Object(all) => Value::Object(all.into_iter().filter_map(field).collect()),
        _ => Value::Null,
    }
}

fn lists(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|own| own == word)
}

pub fn workload(mut view: WorkloadView) -> Value {
    view.pods.truncate(MAX_PODS);
    let is_explained =
        view.reason.as_ref().is_some_and(|reason| lists(EXPLAINED_REASONS, &reason.code));
    keep(&view, &format!("{WORKLOAD} {}", if is_explained { "reason" } else { "" }))
}

pub fn entry(entry: &HistoryEntry) -> Value {
    let names = if entry.result() == AuditResult::Succeeded { ENTRY_NAMES } else { "" };
    keep(
        entry,
        &format!(
            "{ENTRY} {names} {}",
            if lists(EXPLAINED_EVENTS, &entry.r#type) { "message" } else { "" }
        ),
    )
}
