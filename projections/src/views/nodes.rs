//! The views of nodes, pools and topologies.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Finding, GpuHolder, GpuView, NodePoolView, NodeView, TopologyView,
    units::{CORE, GPU, to_decimal},
};
use allot_domain::{
    NodeId, PoolId, TopologyId,
    nodes::Node,
    organization::{PoolRules, pool_for},
    outcomes::HIDDEN_WORKLOAD,
};

use super::{Objects, gpus, non_empty, non_zero};

/// The pods that hold one GPU, and the sum of their shares of it.
#[derive(Default)]
struct GpuAllocation {
    total: u64,
    holders: Vec<GpuHolder>,
}

impl Objects<'_> {
    pub fn nodes(&self) -> impl Iterator<Item = (u64, NodeView)> {
        let nodes = self.state().nodes.range(self.range(NodeId));
        nodes
            .filter(|(_, node)| node.cluster == self.cluster)
            .map(|(id, node)| (id.0, self.node(node)))
    }

    fn node(&self, node: &Node) -> NodeView {
        let state = self.state();
        let inventory = &node.inventory;
        let mut allocated_millicores = 0;
        let mut allocated_bytes = 0;
        for (workload, pod) in state.pods_on(node) {
            let needs = workload.shape().pod(pod.index);
            allocated_millicores += needs.cpu_millicores;
            allocated_bytes += needs.memory_bytes;
        }
        let target_pool = pool_for(state, node);
        let moving_to = if target_pool == node.pool {
            None
        } else {
            Some(state.pool_name(target_pool).to_owned())
        };
        let mut findings = inventory.findings.clone();
        findings.extend(self.missing_sharing_feature(node));
        NodeView {
            id: node.id.0,
            name: node.name.to_string(),
            ready: node.ready,
            cordoned: node.cordoned,
            takes_no_work: inventory.takes_no_work,
            address: non_empty(inventory.address.clone()),
            storage_classes: inventory.storage_classes.keys().cloned().collect(),
            simulated: inventory.simulated,
            pool: state.pool_name(node.pool).to_owned(),
            moving_to,
            labels: (*node.labels).clone(),
            taints: (*node.taints).clone(),
            gpus: self.gpu_views(node),
            cpu_cores: to_decimal(inventory.cpu_millicores, CORE),
            cpu_cores_allocated: to_decimal(allocated_millicores, CORE),
            memory_bytes: inventory.memory_bytes,
            memory_bytes_allocated: allocated_bytes,
            extended_resources: inventory.extended_resources.clone(),
            features: inventory.features.clone(),
            allow: inventory.allow.clone(),
            networks: inventory.networks.clone(),
            gpu_memory_enforcement: inventory.gpu_memory_enforcement,
            findings,
            pods: node.pods.len() as u64,
            reserved_for: self.explainer.reserved_by(node.id).map(|workload| {
                if self.sees(workload.id().0) {
                    state.full_name(workload)
                } else {
                    HIDDEN_WORKLOAD.to_owned()
                }
            }),
        }
    }

    fn gpu_views(&self, node: &Node) -> Vec<GpuView> {
        let mut allocations = self.gpu_allocations(node);
        let views = node.inventory.gpus.iter().map(|gpu| {
            let allocation = allocations.remove(&gpu.number).unwrap_or_default();
            GpuView {
                uuid: gpu.uuid.clone(),
                model: gpu.model.clone(),
                memory_bytes: gpu.memory_bytes,
                allocated: to_decimal(allocation.total.min(GPU), GPU),
                number: gpu.number,
                holders: allocation.holders,
                withheld: gpu.withheld.clone(),
                mig_profile: non_empty(gpu.mig_profile.clone()),
                numa_node: gpu.numa_node,
                link_group: non_zero(gpu.link_group),
                pcie_group: non_zero(gpu.pcie_group),
            }
        });
        views.collect()
    }

    /// Returns the allocations by GPU number. If the caller may not see a holder's workload, its
    /// project and workload names are left out.
    fn gpu_allocations(&self, node: &Node) -> BTreeMap<u32, GpuAllocation> {
        let state = self.state();
        let mut allocations: BTreeMap<u32, GpuAllocation> = BTreeMap::new();
        for (workload, pod) in state.pods_on(node) {
            for number in &pod.gpus {
                let share = u64::from(pod.gpu_charge) / pod.gpus.len() as u64;
                let mut holder =
                    GpuHolder { share: to_decimal(share.min(GPU), GPU), ..GpuHolder::default() };
                if self.sees(workload.id().0) {
                    holder.project = Some(state.project_name(workload.project()).to_owned());
                    holder.workload = Some(workload.name().to_owned());
                }
                let allocation = allocations.entry(*number).or_default();
                allocation.total += share;
                allocation.holders.push(holder);
            }
        }
        allocations
    }

    /// Reports that the node cannot share GPUs in the way that its pool asks for.
    ///
    /// The agent lists every feature that it lacks, since it does not know which ones matter.
    fn missing_sharing_feature(&self, node: &Node) -> Option<Finding> {
        if node.inventory.gpus.is_empty() {
            return None;
        }
        let feature = PoolRules::of(self.state(), node.pool).sharing_feature()?;
        let lack = node.inventory.lacks.iter().find(|lack| lack.code == feature)?;
        let message = format!(
            "it takes no fractions, since its pool asks for {feature} and {}",
            lack.message
        );
        Some(Finding::new(&format!("no-{feature}"), message, &lack.remedy))
    }

    /// Lists every pool of the cluster. One that the caller may not see has only its id and name.
    pub fn pools(&self) -> impl Iterator<Item = (u64, NodePoolView)> {
        let state = self.state();
        let pools = state
            .pools
            .range(self.range(PoolId))
            .filter(|(_, pool)| pool.cluster_id == self.cluster.0);
        pools.map(|(id, pool)| {
            let mut view = NodePoolView {
                id: id.0,
                name: state.pool_name(*id).to_owned(),
                ..NodePoolView::default()
            };
            if self.sees(id.0) {
                let nodes = || state.nodes.values().filter(|node| node.pool == *id);
                let (capacity, held) = self.explainer.pool_totals(*id);
                view.settings.clone_from(&pool.settings);
                view.version = state.version_of(id.0);
                view.topology_id = non_zero(pool.topology_id);
                view.nodes = Some(nodes().count() as u64);
                view.ready_nodes = Some(nodes().filter(|node| node.ready).count() as u64);
                view.gpus = Some(gpus(capacity));
                view.gpus_held = Some(gpus(held));
            }
            (id.0, view)
        })
    }

    pub fn topologies(&self) -> impl Iterator<Item = (u64, TopologyView)> {
        let state = self.state();
        let topologies = state
            .topologies
            .range(self.range(TopologyId))
            .filter(|(_, topology)| topology.cluster_id == self.cluster.0);
        topologies.map(|(id, topology)| {
            let pools = state.pools.iter().filter(|(_, pool)| pool.topology_id == id.0);
            let node_pools = pools.map(|(pool, _)| state.pool_name(*pool).to_owned()).collect();
            let view = TopologyView {
                id: id.0,
                name: topology.name.clone(),
                levels: topology.levels.clone(),
                node_pools,
                version: state.version_of(id.0),
            };
            (id.0, view)
        })
    }
}
