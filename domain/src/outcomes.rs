//! The sentences that say why a workload was evicted or failed.
//!
//! The history, a workload's status and notifications all use them, so that they agree.

use allot_bus_schemas::{EndCause, Eviction, EvictionRule, Failure, PodEnd, codes};

use crate::format_amount;

/// Stands in for the name of a workload that the caller may not see.
pub const HIDDEN_WORKLOAD: &str = "another project's workload";

/// Says why a workload was evicted. `cause` is the preempting workload, or the node at fault.
/// `queue` is the project or department that was above its quota or its fair share.
pub fn eviction_sentence(eviction: &Eviction, cause: &str, queue: &str) -> String {
    let what_happened = match eviction.pods.len() {
        0 if eviction.replace_within_seconds > 0 => "due to be replaced".to_owned(),
        0 => "evicted".to_owned(),
        1 => "gave up 1 pod".to_owned(),
        pods => format!("gave up {pods} pods"),
    };
    let excess = |bound: &str| {
        let excess = eviction.excess.unwrap_or_default();
        let amount = |amount: u64| format_amount(excess.resource(), amount);
        format!(
            "{what_happened} for {cause}: {queue} held {}, above its {bound} of {}",
            amount(excess.held),
            amount(excess.bound)
        )
    };
    match eviction.rule() {
        EvictionRule::Consolidation => format!("restarted elsewhere, to free a node for {cause}"),
        EvictionRule::AboveFairShare => excess("fair share"),
        EvictionRule::AboveQuota => excess("quota"),
        EvictionRule::Priority => {
            format!("{what_happened} for {cause}, which has a higher priority")
        }
        EvictionRule::Guest => format!("{what_happened} for {cause}, which had reserved the node"),
        EvictionRule::NodeDrained => format!("{what_happened} because {cause} was drained"),
        EvictionRule::NodeTainted => {
            format!("{what_happened} because {cause} got a taint that it does not tolerate")
        }
        EvictionRule::GpuFault => format!("{what_happened} because its GPU on {cause} has a fault"),
        EvictionRule::NodeLost => format!("{what_happened} because {cause} was lost"),
        EvictionRule::Interrupted | EvictionRule::Unspecified => {
            format!("{what_happened} because its run on {cause} was interrupted")
        }
    }
}

pub fn failure_sentence(failure: &Failure) -> String {
    match (&failure.reason, &failure.end) {
        (Some(reason), None) => reason.message.clone(),
        (Some(reason), end) => format!("{}, which {}", reason.message, ending(end.as_ref())),
        (None, end) => format!("pod {} {}", failure.pod, ending(end.as_ref())),
    }
}

/// Says how a pod ended, as the rest of a sentence whose subject is the pod.
pub fn ending(end: Option<&PodEnd>) -> String {
    let Some(end) = end else { return "ended".into() };
    let how = match (end.cause(), end.exit_code) {
        _ if [codes::IMAGE_PULL, codes::NOT_STARTED].contains(&end.code.as_str()) => {
            "did not start".into()
        }
        (EndCause::Exited, Some(code)) => format!("exited with status {code}"),
        (EndCause::Lost, _) => "was given up with its node".into(),
        _ => "was stopped".into(),
    };
    if end.message.is_empty() { how } else { format!("{how}: {}", end.message) }
}
