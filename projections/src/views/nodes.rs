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

use super::{Objects, gpus};

impl Objects<'_> {
    pub fn nodes(&self) -> impl Iterator<Item = (u64, NodeView)> {
        let nodes = self.explainer.state().nodes.range(self.range(NodeId));
        nodes
            .filter(|(_, node)| node.cluster == self.cluster)
            .map(|(id, node)| (id.0, self.node(node)))
    }

    fn node(&self, node: &Node) -> NodeView {
        let (state, inventory) = (self.explainer.state(), &node.inventory);
        let mut charged: BTreeMap<u32, (u64, Vec<GpuHolder>)> = BTreeMap::new();
        let (mut cpu, mut memory) = (0, 0);
        for (workload, pod) in state.pods_on(node) {
            let needs = workload.shape().pod(pod.index);
            (cpu, memory) = (cpu + needs.cpu_millicores, memory + needs.memory_bytes);
            for gpu in &pod.gpus {
                let (share, (total, holders)) = (
                    u64::from(pod.gpu_charge) / pod.gpus.len() as u64,
                    charged.entry(*gpu).or_default(),
                );
                let seen = self.sees(workload.id().0).then(|| {
                    (state.project_name(workload.project()).to_owned(), workload.name().to_owned())
                });
                let (project, workload) = seen.unzip();
                holders.push(GpuHolder {
                    project,
                    workload,
                    share: to_decimal(share.min(GPU), GPU),
                });
                *total += share;
            }
        }
        let gpus = inventory.gpus.iter().map(|gpu| GpuView {
            uuid: gpu.uuid.clone(),
            model: gpu.model.clone(),
            memory_bytes: gpu.memory_bytes,
            allocated: to_decimal(
                charged.get(&gpu.number).map_or(0, |(share, _)| GPU.min(*share)),
                GPU,
            ),
            number: gpu.number,
            holders: charged.remove(&gpu.number).unwrap_or_default().1,
            withheld: gpu.withheld.clone(),
            mig_profile: Some(gpu.mig_profile.clone()).filter(|profile| !profile.is_empty()),
            numa_node: gpu.numa_node,
            link_group: Some(gpu.link_group).filter(|group| *group != 0),
            pcie_group: Some(gpu.pcie_group).filter(|group| *group != 0),
        });
        NodeView {
            id: node.id.0,
            name: node.name.to_string(),
            ready: node.ready,
            cordoned: node.cordoned,
            takes_no_work: inventory.takes_no_work,
            address: Some(node.inventory.address.clone()).filter(|address| !address.is_empty()),
            storage_classes: inventory.storage_classes.keys().cloned().collect(),
            simulated: inventory.simulated,
            pool: state.pool_name(node.pool).to_owned(),
            moving_to: Some(pool_for(state, node))
                .filter(|pool| *pool != node.pool)
                .map(|pool| state.pool_name(pool).to_owned()),
            labels: (*node.labels).clone(),
            taints: (*node.taints).clone(),
            gpus: gpus.collect(),
            cpu_cores: to_decimal(inventory.cpu_millicores, CORE),
            cpu_cores_allocated: to_decimal(cpu, CORE),
            memory_bytes: inventory.memory_bytes,
            memory_bytes_allocated: memory,
            extended_resources: inventory.extended_resources.clone(),
            features: inventory.features.clone(),
            allow: inventory.allow.clone(),
            networks: inventory.networks.clone(),
            gpu_memory_enforcement: inventory.gpu_memory_enforcement,
            findings: inventory.findings.iter().cloned().chain(self.lack_of(node)).collect(),
            pods: node.pods.len() as u64,
            reserved_for: self.explainer.reserved_by(node.id).map(|holder| {
                if self.sees(holder.id().0) {
                    state.full_name(holder)
                } else {
                    HIDDEN_WORKLOAD.to_owned()
                }
            }),
        }
    }

    /// A way of sharing is amiss only where the pool asks for it.
    fn lack_of(&self, node: &Node) -> Option<Finding> {
        let feature = PoolRules::of(self.explainer.state(), node.pool).sharing_feature()?;
        let lack = node
            .inventory
            .lacks
            .iter()
            .find(|lack| lack.code == feature && !node.inventory.gpus.is_empty())?;
        let message = format!(
            "it takes no fractions, since its pool asks for {feature} and {}",
            lack.message
        );
        Some(Finding::new(&format!("no-{feature}"), message, &lack.remedy))
    }

    pub fn pools(&self) -> impl Iterator<Item = (u64, NodePoolView)> {
        let state = self.explainer.state();
        let pools = state
            .pools
            .range(self.range(PoolId))
            .filter(|(_, pool)| pool.cluster_id == self.cluster.0);
        pools.map(|(id, pool)| {
            let nodes = || state.nodes.values().filter(|node| node.pool == *id);
            let (capacity, held) = self.explainer.pool_totals(*id);
            let mut view = NodePoolView {
                id: id.0,
                name: state.pool_name(*id).to_owned(),
                ..NodePoolView::default()
            };
            if self.sees(id.0) {
                view.settings.clone_from(&pool.settings);
                view.version = state.version_of(id.0);
                view.topology_id = (pool.topology_id != 0).then_some(pool.topology_id);
                view.nodes = Some(nodes().count() as u64);
                view.ready_nodes = Some(nodes().filter(|node| node.ready).count() as u64);
                (view.gpus, view.gpus_held) = (Some(gpus(capacity)), Some(gpus(held)));
            }
            (id.0, view)
        })
    }

    pub fn topologies(&self) -> impl Iterator<Item = (u64, TopologyView)> {
        let state = self.explainer.state();
        let own = state
            .topologies
            .range(self.range(TopologyId))
            .filter(|(_, topology)| topology.cluster_id == self.cluster.0);
        own.map(|(id, topology)| {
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
