//! Naming the nodes and the workloads that are in a waiting workload's way.
//!
//! In a full pool everything is in the way, so this picks the nodes on which the workload is
//! closest to fitting. For the workloads there it adds what protects them from preemption, where
//! that is a plain fact about the workload or its project.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::units::format_duration;
use allot_domain::{WorkloadId, workloads::Workload};

use super::{Explainer, message::Message};
use crate::{
    index::{Horizon, Host},
    placement::{Overlay, Placer},
};

/// An explanation describes this many nodes, and counts the rest.
const MAX_NODES_DESCRIBED: usize = 2;

/// What keeps the waiting workload from preempting a running one.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Protection {
    NonPreemptible,
    /// It is in the same project, and its priority is not lower.
    Priority,
    /// Its project and its department hold no more than their quotas.
    Quota,
    MinRuntime,
    /// None of the above applies, but evicting it is not allowed or would not be enough.
    Unknown,
}

/// The workloads that are in the way on one node.
type Blockers = BTreeMap<Protection, BTreeSet<WorkloadId>>;

impl Explainer<'_> {
    /// Returns clauses such as "; n-1 is held by vision/lab, which cannot be preempted".
    pub(super) fn describe_blockers(&self, placer: Placer<'_>) -> Message {
        let mut message = Message::default();
        let is_schedulable = |host: &Host| host.is_schedulable;
        let Some(hosts) = placer.emptiest_nodes_that_suffice(Horizon::Empty, is_schedulable) else {
            return message;
        };
        // The overlay shows what the workload would take of each of these nodes.
        let mut overlay = Overlay::new(Horizon::Empty);
        placer.first_fit(&mut overlay, || hosts.iter().copied());

        let mut blocked_count = 0;
        for host in hosts {
            let blockers = self.blockers_on(placer, host, &overlay);
            if blockers.is_empty() {
                continue;
            }
            blocked_count += 1;
            if blocked_count > MAX_NODES_DESCRIBED {
                continue;
            }
            message.push(format!("; {} is held by ", host.node.name));
            for (position, (protection, workloads)) in blockers.into_iter().enumerate() {
                if position > 0 {
                    message.push(", and by ");
                }
                message.push_workloads(&Vec::from_iter(workloads));
                message.push(describe_protection(protection, placer.pool.rules.min_runtime));
            }
        }
        if blocked_count > MAX_NODES_DESCRIBED {
            let more = blocked_count - MAX_NODES_DESCRIBED;
            message.push(format!("; other work holds {more} more of the nodes that it needs"));
        }
        message
    }

    /// Lists the workloads on a node that leave too little for what `overlay` has placed there.
    fn blockers_on(&self, placer: Placer<'_>, host: &Host, overlay: &Overlay) -> Blockers {
        let mut blockers = Blockers::new();
        let Some(node) = self.state.nodes.get(&host.id()) else { return blockers };
        let total = host.amounts(host.free(Horizon::Empty));
        let needed = total - host.amounts(overlay.free(host));
        let free = host.free(Horizon::Later);
        let lacks_nothing = needed.above(&host.amounts(free)).is_none()
            && placer.shape.counts(1).any(|(pod, _)| placer.fits(host, free, pod));
        if lacks_nothing {
            return blockers;
        }

        // If there are too few GPUs, the pods without any are not worth naming.
        let lacks_gpus = needed.gpu() > host.amounts(free).gpu();
        for (workload, pod) in self.state.pods_on(node) {
            if pod.is_charged() && (!lacks_gpus || !pod.gpus.is_empty()) {
                let protection = self.protection_of(workload, placer);
                blockers.entry(protection).or_default().insert(workload.id());
            }
        }
        blockers
    }

    fn protection_of(&self, running: &Workload, waiting: Placer<'_>) -> Protection {
        let pool = waiting.pool;
        let needs = running.shape().0;
        let is_same_project = running.project() == waiting.project;
        let is_within_quotas = pool.queues(running.project()).is_some_and(|queues| {
            queues.both().iter().all(|queue| {
                !queue.has_unlimited_gpus() && queue.held.above(&queue.terms.quota).is_none()
            })
        });
        if !needs.preemptible {
            Protection::NonPreemptible
        } else if is_same_project && needs.priority >= waiting.shape.0.priority {
            Protection::Priority
        } else if !is_same_project && is_within_quotas {
            Protection::Quota
        } else if self.now < running.placed_at + pool.rules.min_runtime {
            Protection::MinRuntime
        } else {
            Protection::Unknown
        }
    }
}

/// Each clause is worded so that it can follow one workload's name or several.
fn describe_protection(protection: Protection, min_runtime_ms: i64) -> String {
    match protection {
        Protection::NonPreemptible => ", which cannot be preempted".to_owned(),
        Protection::Priority => ", which only a higher priority can preempt".to_owned(),
        Protection::Quota => ", which a quota protects".to_owned(),
        Protection::MinRuntime => format!(
            ", which cannot be preempted before running for {}",
            format_duration(min_runtime_ms)
        ),
        Protection::Unknown => String::new(),
    }
}
