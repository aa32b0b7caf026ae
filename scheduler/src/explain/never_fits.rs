//! Explaining a workload that would not fit in a pool even if every node were empty.

use allot_bus_schemas::{PodNeeds, Resource, features, units::format_bytes};
use allot_domain::{format_amount, nodes::Mismatch, workloads::may_use};

use super::{
    Explainer,
    message::Explanation,
    requests::{describe_gpus, describe_request},
};
use crate::{
    index::{Horizon, Host},
    placement::Placer,
};

impl Explainer<'_> {
    pub(super) fn explain_never_fits(&self, placer: Placer<'_>) -> Explanation {
        let pool = self.state.pool_name(placer.pool.id);
        if placer.pool.hosts.is_empty() {
            if self.index.misplaced_nodes.values().any(|wanted| *wanted == placer.pool.id) {
                return never_fits(
                    format!("pool {pool} has no nodes yet"),
                    "wait until its nodes are empty and move there, or drain them",
                );
            }
            return never_fits(
                format!("pool {pool} has no nodes"),
                "add nodes to the pool, or submit it to another pool",
            );
        }

        let level = &placer.shape.0.required_level;
        if placer.required_depth().is_none() {
            return never_fits(
                format!("the topology of pool {pool} has no level {level}"),
                "submit it again with one of the pool's levels, or add that level to its topology",
            );
        }
        for (pod, _) in placer.shape.counts(placer.shape.0.min_replicas) {
            if let Some(explanation) = explain_pod(placer, pod, pool) {
                return explanation;
            }
        }

        let request = describe_request(placer.shape);
        let domain = match level.as_str() {
            "" => format!("pool {pool}"),
            _ => format!("any one {level} of pool {pool}"),
        };
        never_fits(
            format!("it needs {request}, more than {domain} holds when empty"),
            "ask for fewer pods, or add nodes",
        )
    }
}

fn never_fits(cause: String, remedy: &str) -> Explanation {
    Explanation::new("never-fits", cause, remedy)
}

/// Explains why no node of the pool could ever hold this pod. Returns `None` if one could.
fn explain_pod(placer: Placer<'_>, pod: &PodNeeds, pool: &str) -> Option<Explanation> {
    let hosts = || placer.pool.hosts.values();
    if hosts().any(|host| placer.fits_empty_node(host, pod)) {
        return None;
    }
    for name in pod.extended_resources.keys() {
        if !hosts().any(|host| host.node.inventory.extended_resources.contains_key(name)) {
            return Some(never_fits(
                format!("no node of pool {pool} offers {name}"),
                "check its name against `allot node describe`",
            ));
        }
    }

    let admitting: Vec<_> =
        hosts().filter(|host| placer.admits(host, pod, Horizon::Empty)).collect();
    let size = |host: &&&Host| (host.devices.len(), host.free(Horizon::Empty).cpu_millicores);
    if let Some(largest) = admitting.iter().max_by_key(size) {
        let cause = describe_too_large(pod, largest, pool);
        return Some(never_fits(cause, remedy_for_too_large(pod, &admitting)));
    }

    // `Mismatch` is ordered so that the maximum belongs to the node that came closest to admitting
    // the pod.
    let mismatches = hosts().filter_map(|host| {
        let missing_feature = placer.missing_sharing_feature(host, pod);
        host.node.mismatch(pod).or(missing_feature.map(Mismatch::Feature))
    });
    Some(explain_mismatch(mismatches.max()?, pool))
}

fn describe_too_large(pod: &PodNeeds, largest: &Host, pool: &str) -> String {
    let total = largest.free(Horizon::Empty);
    let extended: String =
        pod.extended_resources.iter().map(|(name, amount)| format!(", {amount} {name}")).collect();
    format!(
        "a pod needs {}, {}{extended} and {}, which no node of pool {pool} that it may use has; \
         the largest has {} of {}, {} and {}",
        describe_gpus(pod),
        format_amount(Resource::Cpu, pod.cpu_millicores),
        format_amount(Resource::Memory, pod.memory_bytes),
        format_amount(Resource::Gpu, largest.free_gpu(total)),
        format_bytes(largest.devices.first().map_or(0, |device| device.usable_bytes)),
        format_amount(Resource::Cpu, total.usable_millicores()),
        format_amount(Resource::Memory, total.memory_bytes.max(0) as u64),
    )
}

fn remedy_for_too_large(pod: &PodNeeds, admitting: &[&Host]) -> &'static str {
    let gpus = || admitting.iter().flat_map(|host| &host.node.inventory.gpus);
    let lacks_cpu =
        |host: &&Host| host.free(Horizon::Empty).cpu_millicores < pod.cpu_millicores as i64;
    if pod.gpu_devices > 0 && gpus().any(|gpu| gpu.withheld.is_some()) {
        "some GPUs are withheld, and `allot node describe` says why; restore them, or ask for less \
         in each pod"
    } else if pod.gpu_devices > 0 && gpus().any(|gpu| !may_use(pod, gpu)) {
        "a MIG device has no fractions, and under the mixed strategy is asked for by its profile; \
         ask for what the nodes have"
    } else if admitting.iter().all(lacks_cpu) {
        "ask for fewer cores in each pod (the default grows with its GPUs), or add a larger node"
    } else {
        "ask for less in each pod, or add a larger node"
    }
}

fn explain_mismatch(mismatch: Mismatch<'_>, pool: &str) -> Explanation {
    match mismatch {
        Mismatch::Feature(feature) => {
            let cause = format!("no agent in pool {pool} has the feature {feature}");
            if feature == features::HOST_PROCESSES {
                let remedy = "give it an image, or start an agent with --host-processes";
                return never_fits(cause, remedy);
            }
            let remedy = format!(
                "submit it without what needs {feature}; `allot node describe` says why a node \
                 lacks it"
            );
            never_fits(cause, &remedy)
        }
        Mismatch::Network(network) => never_fits(
            format!("no node of pool {pool} has the network {network}"),
            "name another network or pool, or give the nodes its CNI configuration",
        ),
        Mismatch::Privilege(privilege) => never_fits(
            format!("no node of pool {pool} allows {privilege}"),
            "name another pool, or submit it again once an administrator has allowed that in its \
             project",
        ),
        Mismatch::Volume => never_fits(
            format!("no node of pool {pool} has all of its volumes"),
            "`allot volume describe` shows where each is; name that pool, or use volumes that are \
             in one place",
        ),
        Mismatch::Affinity => never_fits(
            format!("no node of pool {pool} matches its affinity"),
            "submit it again with another node type or affinity, or label a node to match",
        ),
        Mismatch::Taint(key) => never_fits(
            format!("the nodes that it could use in pool {pool} have the taint {key}"),
            "submit it again with a --toleration for that taint, or remove the taint",
        ),
    }
}
