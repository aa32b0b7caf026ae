//! Putting a request into words, and why no node could ever hold one of its pods.

use allot_bus_schemas::{PodNeeds, Resource, features, units};
use allot_domain::{
    format_amount,
    nodes::Mismatch,
    workloads::{Shape, is_fraction, may_use},
};

use crate::{index::Horizon, placement::Placer};

/// The cause and the remedy, if no node of the pool could ever hold this pod.
pub fn unplaceable(placer: Placer<'_>, pod: &PodNeeds, pool: &str) -> Option<(String, String)> {
    let hosts = || placer.pool.hosts.values();
    let admitting = || hosts().filter(|host| placer.admits(host, pod, Horizon::Empty));
    if admitting().any(|host| placer.fits(host, host.room(Horizon::Empty), pod)) {
        return None;
    }
    let is_offered = |name: &&String| {
        hosts().any(|host| host.node.inventory.extended_resources.contains_key(*name))
    };
    if let Some(name) = pod.extended_resources.keys().find(|name| !is_offered(name)) {
        return Some((
            format!("no node of pool {pool} offers {name}"),
            "check its name against `allot node describe`".into(),
        ));
    }
    if let Some(largest) =
        admitting().max_by_key(|host| (host.devices.len(), host.room(Horizon::Empty).cpu))
    {
        let room = largest.room(Horizon::Empty);
        let missing = pod
            .extended_resources
            .iter()
            .map(|(name, amount)| format!(", {amount} {name}"))
            .collect::<String>();
        let cause = format!(
            "a pod needs {}, {}{missing} and {}, which no node of pool {pool} that it may use has; \
             the largest has {} of {}, {} and {}",
            describe_gpus(pod),
            format_amount(Resource::Cpu, pod.cpu_millicores),
            format_amount(Resource::Memory, pod.memory_bytes),
            format_amount(Resource::Gpu, largest.free_gpu(room)),
            units::format_bytes(largest.devices.first().map_or(0, |device| device.offered)),
            format_amount(Resource::Cpu, room.cpu.max(0) as u64),
            format_amount(Resource::Memory, room.memory.max(0) as u64),
        );
        let gpus = || admitting().flat_map(|host| &host.node.inventory.gpus);
        let remedy = if pod.gpu_devices > 0 && gpus().any(|gpu| gpu.withheld.is_some()) {
            "some GPUs are withheld, and `allot node describe` says why; restore them, or ask for less in each pod"
        } else if pod.gpu_devices > 0 && gpus().any(|gpu| !may_use(pod, gpu)) {
            "a MIG device has no fractions, and under the mixed strategy is asked for by its profile; ask for what the nodes have"
        } else if admitting().all(|host| host.room(Horizon::Empty).cpu < pod.cpu_millicores as i64)
        {
            "ask for fewer cores in each pod (the default grows with its GPUs), or add a larger node"
        } else {
            "ask for less in each pod, or add a larger node"
        };
        return Some((cause, remedy.into()));
    }
    // The node that came closest says most.
    let mismatches = hosts().filter_map(|host| {
        host.node.mismatch(pod).or(placer.missing_sharing_feature(host, pod).map(Mismatch::Feature))
    });
    Some(match mismatches.max()? {
        Mismatch::Feature(feature) => (
            format!("no agent in pool {pool} has the feature {feature}"),
            match feature {
                features::HOST_PROCESSES => "give it an image, or start an agent with --host-processes".into(),
                _ => format!("submit it without what needs {feature}; `allot node describe` says why a node lacks it"),
            },
        ),
        Mismatch::Network(network) => (
            format!("no node of pool {pool} has the network {network}"),
            "name another network or pool, or give the nodes its CNI configuration".into(),
        ),
        Mismatch::Privilege(privilege) => (
            format!("no node of pool {pool} allows {privilege}"),
            "name another pool, or submit it again once an administrator has allowed that in its project".into(),
        ),
        Mismatch::Volume => (
            format!("no node of pool {pool} has all of its volumes"),
            "`allot volume describe` shows where each is; name that pool, or use volumes that are in one place".into(),
        ),
        Mismatch::Affinity => {
            (format!("no node of pool {pool} matches its affinity"), "change its affinity, or label a node".into())
        }
        Mismatch::Taint(key) => (
            format!("the nodes that it could use in pool {pool} have the taint {key}"),
            "tolerate the taint, or remove it".into(),
        ),
    })
}

pub fn describe(shape: Shape<'_>) -> String {
    let parts = shape.counts(shape.0.min_replicas).map(|(pod, count)| {
        let each = if pod.gpu_devices == 0 {
            format_amount(Resource::Cpu, pod.cpu_millicores)
        } else {
            describe_gpus(pod)
        };
        match (count, shape.minimum().len()) {
            (1, 1) => each,
            (1, _) => format!("1 pod of {each}"),
            _ => format!("{count} pods of {each}"),
        }
    });
    parts.collect::<Vec<_>>().join(" and ")
}

fn describe_gpus(pod: &PodNeeds) -> String {
    let devices = format_amount(Resource::Gpu, u64::from(pod.gpu_devices) * units::GPU);
    let each = if pod.gpu_devices > 1 { "each of " } else { "" };
    match pod.gpu_portion {
        _ if !pod.mig_profile.is_empty() => {
            format!("{} of the MIG profile {}", pod.gpu_devices, pod.mig_profile)
        }
        _ if !is_fraction(pod) => devices,
        0 => format!("{} of {each}{devices}", units::format_bytes(pod.gpu_memory_bytes)),
        portion => format!("{} of {each}{devices}", units::to_decimal(portion, units::GPU)),
    }
}
