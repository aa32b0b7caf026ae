//! The flags that say when and where a workload runs, and what it is filed under.

use allot_bus_schemas::{
    MatchExpression, MatchOperator, NamedValue, NodeAffinity, NodeSelectorTerm, Preemptibility,
    Priority, TaintEffect, Toleration, TolerationOperator, WorkloadSpec, keys,
};
use clap::Args;

use super::{Fields, Flags, stated};
use crate::arguments::{key_value, word};

#[derive(Args)]
#[command(next_help_heading = "Scheduling")]
pub struct Scheduling {
    /// very-low, low, medium-low, medium, medium-high, high or very-high [default: by its kind]
    #[arg(long, value_parser = word::<Priority>)]
    priority: Option<Priority>,
    /// preemptible or non-preemptible [default: preemptible below the priority high]
    #[arg(long, value_parser = word::<Preemptibility>)]
    preemptibility: Option<Preemptibility>,
    /// The pools to try, in order [default: the project's]
    #[arg(long, value_name = "POOLS", value_delimiter = ',')]
    node_pools: Vec<String>,
    /// Only nodes whose label run.ai/type has this value
    #[arg(long, value_name = "TYPE")]
    node_type: Option<String>,
    /// A taint that it tolerates, such as key=team,value=vision,effect=NoSchedule or key=team,operator=Exists
    #[arg(long, value_name = "FIELDS", value_parser = toleration)]
    toleration: Vec<Toleration>,
    /// Not on these nodes
    #[arg(long, value_name = "NODES", value_delimiter = ',')]
    exclude_node: Vec<String>,
    /// All its pods must be within one domain of this level of its pool's topology, such as a rack
    #[arg(long, value_name = "LABEL")]
    required_pod_topology_key: Option<String>,
    /// They are if they can be
    #[arg(long, value_name = "LABEL")]
    preferred_pod_topology_key: Option<String>,
    /// For you to find it by, and for policies
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    label: Vec<(String, String)>,
    /// Such as a topology level, or further networks
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    annotation: Vec<(String, String)>,
    /// What it counts as in reports [default: Build, Train or Deploy]
    #[arg(long)]
    category: Option<String>,
}

fn toleration(text: &str) -> Result<Toleration, String> {
    let own = Fields::read(text, "key=team,operator=Equal,value=vision,effect=NoSchedule")?;
    let (operator, effect) =
        (own.word::<TolerationOperator>("operator")?, own.word::<TaintEffect>("effect")?);
    Ok(Toleration {
        key: own.text("key"),
        value: own.text("value"),
        operator,
        effect,
        ..Toleration::default()
    })
}

impl Flags for Scheduling {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        let named = |pairs: Vec<_>| {
            pairs
                .into_iter()
                .map(|(name, value)| NamedValue { name, value, exclude: false })
                .collect()
        };
        let levels = [
            (keys::REQUIRED_LEVEL, self.required_pod_topology_key),
            (keys::PREFERRED_LEVEL, self.preferred_pod_topology_key),
        ];
        let levels = levels.into_iter().filter_map(|(key, level)| Some((key.to_owned(), level?)));
        let elsewhere = stated(self.exclude_node).map(|values| {
            let match_expressions = vec![MatchExpression {
                key: keys::HOSTNAME.into(),
                operator: MatchOperator::NotIn.into(),
                values,
            }];
            NodeAffinity { node_selector_terms: vec![NodeSelectorTerm { match_expressions }] }
        });
        *spec = WorkloadSpec {
            node_affinity_required: elsewhere,
            node_type: self.node_type.unwrap_or_default(),
            tolerations: self.toleration,
            priority_class: self.priority.unwrap_or_default().into(),
            preemptibility: self.preemptibility.unwrap_or_default().into(),
            node_pools: self.node_pools,
            annotations: named(self.annotation.into_iter().chain(levels).collect()),
            labels: named(self.label),
            category: self.category.unwrap_or_default(),
            ..std::mem::take(spec)
        };
        Ok(())
    }
}
