//! Reads the `nodes` of a scenario, which are groups of identical machines.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{
    Inventory, Refusal,
    units::{self, CORE},
};
use allot_documents::{Node, Problem};
use allot_node_agent::Simulated;
use serde::Deserialize;

use crate::step::{Change, Step};

// These limits keep a mistyped count from using up all memory.
const MAX_NODES: u32 = 50_000;
const MAX_GPUS: u32 = 1_000_000;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeGroup {
    name: Option<String>,
    count: Option<u32>,
    gpus: Option<u32>,
    gpu_memory: Option<String>,
    gpu_model: Option<String>,
    cpu: Option<f64>,
    memory: Option<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    resources: BTreeMap<String, String>,
    #[serde(default)]
    networks: Vec<String>,
    /// The GPUs are divided evenly, in order, among this many NUMA nodes.
    numa_nodes: Option<u32>,
    /// The GPUs are divided evenly, in order, among this many NVLink groups.
    nvlink_groups: Option<u32>,
}

/// Returns a step at time 0 for each node of each group.
pub fn read_nodes(groups: &Node) -> Result<Vec<Step>, Problem> {
    let mut steps: Vec<Step> = Vec::new();
    let mut names = BTreeSet::new();
    let mut total_gpus = 0_u32;
    for document in groups.items() {
        let group: NodeGroup = document.read().map_err(|problem| problem.within("nodes"))?;
        let add_line = |refusal: Refusal| Problem {
            line: Some(document.line_of(&refusal.field)),
            refusal: refusal.within("nodes"),
        };
        let machine = group.machine().map_err(add_line)?;
        let count = group.count.unwrap_or(1);
        total_gpus = total_gpus.saturating_add(count.saturating_mul(machine.gpus));
        if count.saturating_add(steps.len() as u32) > MAX_NODES || total_gpus > MAX_GPUS {
            let message = format!("keep to {MAX_NODES} nodes and {MAX_GPUS} GPUs in all");
            return Err(add_line(Refusal::too_large(message)));
        }
        for number in 1..=count {
            let name = format!("{}-{number}", group.name.as_deref().unwrap_or("n"));
            if !names.insert(name.clone()) {
                let message =
                    format!("two nodes would be called {name}; give each group its own name");
                return Err(add_line(Refusal::invalid(message)));
            }
            let inventory = group.inventory(&machine, &name).map_err(add_line)?;
            let change = Change::NodeJoins(name, inventory);
            steps.push(Step { at: 0, change, line: Some(document.line) });
        }
    }
    Ok(steps)
}

impl NodeGroup {
    fn machine(&self) -> Result<Simulated, Refusal> {
        let mut machine = Simulated::default();
        if let Some(gpus) = self.gpus {
            machine.gpus = gpus;
        }
        if let Some(model) = &self.gpu_model {
            machine.gpu_model.clone_from(model);
        }
        if let Some(size) = &self.gpu_memory {
            machine.gpu_memory_bytes =
                units::parse_memory(size).map_err(|refusal| refusal.within("gpuMemory"))?;
        }
        if let Some(cores) = self.cpu {
            machine.cpu_millicores =
                units::from_decimal(cores, CORE).map_err(|refusal| refusal.within("cpu"))?;
        }
        if let Some(size) = &self.memory {
            machine.memory_bytes =
                units::parse_memory(size).map_err(|refusal| refusal.within("memory"))?;
        }
        Ok(machine)
    }

    fn inventory(&self, machine: &Simulated, name: &str) -> Result<Inventory, Refusal> {
        let mut inventory = machine.hollow_inventory(name);
        inventory.networks.clone_from(&self.networks);
        inventory.labels.extend(self.labels.clone());
        for (resource, amount) in &self.resources {
            let amount =
                units::parse_bytes(amount).map_err(|refusal| refusal.within("resources"))?;
            inventory.extended_resources.insert(resource.clone(), amount);
        }
        for (index, gpu) in (0_u64..).zip(&mut inventory.gpus) {
            let group_among =
                |groups: u32| (index * u64::from(groups) / u64::from(machine.gpus)) as u32;
            gpu.numa_node = self.numa_nodes.map_or(0, group_among);
            // Link groups count from 1, because 0 means that the GPU has no links.
            gpu.link_group = match self.nvlink_groups {
                None | Some(0) => 0,
                Some(groups) => group_among(groups) + 1,
            };
        }
        Ok(inventory)
    }
}
