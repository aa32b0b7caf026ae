//! Explaining a workload that is within its quotas and limits and would fit in an empty pool, but
//! does not fit at present.
//!
//! The cause is found by trying the placement again with one obstacle removed at a time: the pods
//! that are stopping, the required topology level, and other workloads' reservations of nodes. If
//! none of those is the cause, running work is in the way, and [`super::blockers`] names it.

use std::collections::BTreeSet;

use allot_bus_schemas::{Needs, PodNeeds, PodPlacement, Resource};
use allot_domain::{Amounts, WorkloadId, format_amount, workloads::Shape};

use super::{
    Explainer,
    message::{Explanation, Message},
    requests::describe_request,
};
use crate::{
    index::{Horizon, Host, Pool, Queue, Queues},
    placement::{Overlay, Placer, nodes_of},
};

/// How many of a pool's nodes a pod cannot use, for each reason.
#[derive(Clone, Copy, Default)]
pub(super) struct UnusableNodes {
    unschedulable: usize,
    ruled_out: usize,
    reserved: usize,
}

impl Explainer<'_> {
    pub(super) fn explain_no_capacity(&self, placer: Placer<'_>, request: &Amounts) -> Explanation {
        let pool = placer.pool;
        let pool_name = self.state.pool_name(pool.id);
        let needs = placer.shape.0;

        if pool.hosts_with_stopping_pods > 0
            && let Some(pods) = try_placing(placer, needs, Horizon::Later)
        {
            let nodes = self.name_nodes(nodes_of(&pods));
            return Explanation::new(
                "waiting-for-eviction",
                format!("it will fit on {nodes} in pool {pool_name} once stopping pods have gone"),
                "nothing is needed, unless work ahead of it takes that capacity",
            );
        }

        let level = &needs.required_level;
        let anywhere = Needs { required_level: String::new(), ..needs.clone() };
        if !level.is_empty() && try_placing(placer, &anywhere, Horizon::Now).is_some() {
            let mut message = Message::from(format!(
                "pool {pool_name} has enough free for its {}, but not within one {level}",
                describe_request(placer.shape)
            ));
            message.append(self.describe_blockers(placer));
            let remedy = format!(
                "wait for a {level} to empty, or submit it again with \
                 --preferred-pod-topology-key in place of the required level"
            );
            return Explanation::new("topology", message, remedy);
        }

        let mut message = Message::from(self.describe_shortage(placer, request));
        let has_one_kind_of_pod = placer.shape.counts(1).count() == 1;
        if has_one_kind_of_pod && !placer.fits_empty_nodes(|host| host.is_schedulable) {
            let unschedulable = pool.hosts.values().filter(|host| {
                !host.is_schedulable && placer.fits_empty_node(host, placer.shape.pod(0))
            });
            let nodes = self.name_nodes(unschedulable.map(Host::id));
            let remedy = format!(
                "bring back or uncordon {nodes}; `allot node describe` says why a node takes no \
                 work"
            );
            return Explanation::new("no-room", message, remedy);
        }

        let preemptible = Needs { preemptible: true, ..needs.clone() };
        if let Some(pods) = try_placing(placer, &preemptible, Horizon::Now) {
            message.append(self.describe_reservations(&pods));
            let remedy = "wait until that has started, or submit it again with --preemptible so \
                          that it can backfill the reserved nodes";
            return Explanation::new("no-room", message, remedy);
        }

        let mut remedy = "wait for other work to end, or ask for less".to_owned();
        if let Some(queues) = pool.queues(placer.project) {
            if let Some((queue, resource)) = queue_beyond_its_share(pool, queues, request) {
                message.push(format!(
                    "; {}, so it may not preempt the work of other projects",
                    self.describe_share(pool, queue, resource)
                ));
                remedy = format!(
                    "wait for other work to end, submit it again with a higher --priority than its \
                     project's preemptible work, or raise the quota of {} to {}",
                    self.name_queue(queue.id),
                    format_amount(resource, (queue.held + *request)[resource])
                );
            } else {
                let share = self.describe_share(pool, queues.project, main_resource(request));
                message.push(format!("; {share}"));
            }
        }
        message.append(self.describe_blockers(placer));
        Explanation::new("no-room", message, remedy)
    }

    /// Compares the request with what is free, and counts the nodes that the workload cannot use.
    fn describe_shortage(&self, placer: Placer<'_>, request: &Amounts) -> String {
        let pool = placer.pool;
        let resource = request.above(&pool.free).unwrap_or(main_resource(request));
        let mut text = format!(
            "it needs {}, and pool {} has {} free",
            describe_request(placer.shape),
            self.state.pool_name(pool.id),
            format_amount(resource, pool.free[resource])
        );
        if resource == Resource::Gpu && pool.free.gpu() > 0 {
            let max_free = format_amount(resource, pool.by_free_gpu.max_free(None));
            text += &format!(", at most {max_free} on one node");
        }

        let counts = self.count_unusable_nodes(placer);
        let mut mention = |count: usize, description: &str| {
            if count > 0 {
                text += &format!(" ({count} of {} nodes {description})", pool.hosts.len());
            }
        };
        mention(counts.unschedulable, "down, cordoned, unfit or changing pool");
        mention(counts.ruled_out, "ruled out by its constraints");
        if !placer.shape.0.preemptible {
            mention(counts.reserved, "reserved");
        }
        text
    }

    /// The counts are the same for all pods with the same constraints, whatever their size.
    fn count_unusable_nodes(&self, placer: Placer<'_>) -> UnusableNodes {
        let constraints = PodNeeds {
            gpu_devices: 0,
            gpu_portion: 0,
            gpu_memory_bytes: 0,
            cpu_millicores: 0,
            memory_bytes: 0,
            ..placer.shape.pod(0).clone()
        };
        let mut cache = self.unusable_nodes.borrow_mut();
        *cache.entry((placer.pool.id, constraints)).or_insert_with_key(|(_, constraints)| {
            let mut counts = UnusableNodes::default();
            for host in placer.pool.hosts.values() {
                if !host.is_schedulable {
                    counts.unschedulable += 1;
                } else if host.node.mismatch(constraints).is_some() {
                    counts.ruled_out += 1;
                }
                counts.reserved += usize::from(host.reserved_by.is_some());
            }
            counts
        })
    }

    /// Names the reserved nodes that these pods would backfill, and the workloads that have
    /// reserved them.
    fn describe_reservations(&self, pods: &[PodPlacement]) -> Message {
        let backfill: Vec<_> = pods.iter().filter(|pod| pod.guest_of != 0).cloned().collect();
        let owners: BTreeSet<_> = backfill.iter().map(|pod| WorkloadId(pod.guest_of)).collect();
        let mut message = Message::default();
        if !owners.is_empty() {
            let nodes = self.name_nodes(nodes_of(&backfill));
            message.push(format!("; the free capacity on {nodes} is reserved for "));
            message.push_workloads(&Vec::from_iter(owners));
        }
        message
    }

    fn describe_share(&self, pool: &Pool, queue: &Queue, resource: Resource) -> String {
        format!(
            "{} holds {} of a fair share of {}",
            self.name_queue(queue.id),
            format_amount(resource, queue.held[resource]),
            format_amount(resource, queue.share.min(pool.capacity)[resource])
        )
    }
}

/// Places the workload as if it had these needs.
fn try_placing(placer: Placer<'_>, needs: &Needs, horizon: Horizon) -> Option<Vec<PodPlacement>> {
    let placer = Placer::new(placer.pool, Shape(needs), placer.project, placer.workload);
    placer.place(&mut Overlay::new(horizon), &placer.min_pods(), None)
}

/// Returns the resource that a message reports by default: GPU, or CPU if the request has no GPUs.
fn main_resource(request: &Amounts) -> Resource {
    if request.gpu() > 0 { Resource::Gpu } else { Resource::Cpu }
}

/// Returns the first of the queues that the request would take beyond its fair share, and the
/// resource in which it would.
fn queue_beyond_its_share<'a>(
    pool: &Pool,
    queues: Queues<'a>,
    request: &Amounts,
) -> Option<(&'a Queue, Resource)> {
    let Queues { project, department } = queues;
    if let Some(resource) = project.held.exceeded_with(request, &project.share) {
        return Some((project, resource));
    }
    // A department's share matters only against other departments that hold something.
    let is_rival = |other: &Queue| other.id != department.id && other.held != Amounts::ZERO;
    if !pool.departments.values().any(is_rival) {
        return None;
    }
    Some((department, department.held.exceeded_with(request, &department.share)?))
}
