//! A node pool's settings, as Run:ai writes them.

use allot_bus_schemas::{NodePoolSettings, Refusal, Strategy, Word};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PoolFields {
    /// Only for a new pool.
    pub name: Option<String>,
    /// Only for a new pool.
    pub cluster_id: Option<String>,
    label_key: Option<String>,
    label_value: Option<String>,
    placement_strategy: Option<Placement>,
    scheduling_configuration: Option<Scheduling>,
    gpu_resource_optimization: Option<Optimization>,
    pub network_topology_id: Option<String>,
}

/// Each strategy is `binpack` or `spread`. For GPUs there is also `least-waste`.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Placement {
    cpu: Option<String>,
    gpu: Option<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Scheduling {
    placement_strategy: Option<Placement>,
    min_guaranteed_runtime: Option<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Optimization {
    swap_enabled: Option<bool>,
    cpu_swap_memory_size: Option<String>,
    reserved_gpu_memory_for_swap_operations: Option<String>,
}

impl PoolFields {
    /// Changes the settings that these fields specify, and keeps the others. The caller must apply
    /// the name and the ids.
    pub fn apply_to(self, settings: &mut NodePoolSettings) -> Result<(), Refusal> {
        if let Some(key) = self.label_key {
            settings.label.get_or_insert_default().key = key;
        }
        if let Some(value) = self.label_value {
            settings.label.get_or_insert_default().value = value;
        }

        // Run:ai has the placement strategy in two places.
        let scheduling = self.scheduling_configuration.unwrap_or_default();
        if let (Some(inner), Some(outer)) =
            (&scheduling.placement_strategy, &self.placement_strategy)
            && inner != outer
        {
            let message = "it differs from that in schedulingConfiguration; give only one";
            return Err(Refusal::invalid(message).within("placementStrategy"));
        }
        if let Some(placement) = scheduling.placement_strategy.or(self.placement_strategy) {
            let strategies = settings.placement.get_or_insert_default();
            if let Some(word) = placement.cpu {
                strategies.set_cpu(read_strategy(&word)?);
            }
            if let Some(word) = placement.gpu {
                strategies.set_gpu(read_strategy(&word)?);
            }
        }
        if scheduling.min_guaranteed_runtime.is_some() {
            settings.min_runtime = scheduling.min_guaranteed_runtime;
        }

        if let Some(optimization) = self.gpu_resource_optimization {
            optimization.apply_to(settings);
        }
        Ok(())
    }
}

fn read_strategy(word: &str) -> Result<Strategy, Refusal> {
    Strategy::from_word(word)
        .map_err(|message| Refusal::invalid(message).within("placementStrategy"))
}

impl Placement {
    /// Shows a pool's strategies, with the default strategy spelled out.
    pub fn of(settings: &NodePoolSettings) -> Self {
        let word = |strategy| match strategy {
            Strategy::Unspecified => Some(Strategy::Binpack.word().to_owned()),
            strategy => Some(strategy.word().to_owned()),
        };
        let strategies = settings.placement.unwrap_or_default();
        Self { cpu: word(strategies.cpu()), gpu: word(strategies.gpu()) }
    }
}

impl Scheduling {
    pub fn of(settings: &NodePoolSettings) -> Self {
        Self {
            placement_strategy: Some(Placement::of(settings)),
            min_guaranteed_runtime: settings.min_runtime.clone(),
        }
    }
}

impl Optimization {
    pub fn of(settings: &NodePoolSettings) -> Self {
        let swap = settings.swap.clone().unwrap_or_default();
        Self {
            swap_enabled: Some(settings.swap.is_some()),
            cpu_swap_memory_size: swap.cpu_memory,
            reserved_gpu_memory_for_swap_operations: swap.reserved_gpu_memory,
        }
    }

    fn apply_to(self, settings: &mut NodePoolSettings) {
        if !self.swap_enabled.unwrap_or(settings.swap.is_some()) {
            settings.swap = None;
            return;
        }
        let swap = settings.swap.get_or_insert_default();
        if self.cpu_swap_memory_size.is_some() {
            swap.cpu_memory = self.cpu_swap_memory_size;
        }
        if self.reserved_gpu_memory_for_swap_operations.is_some() {
            swap.reserved_gpu_memory = self.reserved_gpu_memory_for_swap_operations;
        }
    }
}
