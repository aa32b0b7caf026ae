//! The flags that say when and where a workload is scheduled, and how it is labelled.

use allot_bus_schemas::{
    MatchExpression, MatchOperator, NamedValue, NodeAffinity, NodeSelectorTerm, Preemptibility,
    Priority, TaintEffect, Toleration, TolerationOperator, WorkloadSpec, keys,
};
use clap::Args;

use super::{fields::Fields, traits::SpecFlags};
use crate::parsers::{key_value, word};

#[derive(Args)]
#[command(next_help_heading = "Scheduling")]
pub struct Scheduling {
    /// The priority, which decides what starts first and what may preempt what: very-low, low,
    /// medium-low, medium, medium-high, high or very-high [default: depends on the kind of
    /// workload]
    #[arg(long, value_parser = word::<Priority>)]
    priority: Option<Priority>,
    /// Whether the workload may borrow beyond its project's quota and be preempted: preemptible or
    /// non-preemptible [default: preemptible if the priority is below high]
    #[arg(long, value_parser = word::<Preemptibility>)]
    preemptibility: Option<Preemptibility>,
    /// The node pools to try, in order, separated by commas [default: the project's default pools]
    #[arg(long, value_name = "POOLS", value_delimiter = ',')]
    node_pools: Vec<String>,
    /// Run only on nodes whose label run.ai/type has this value
    #[arg(long, value_name = "TYPE")]
    node_type: Option<String>,
    /// Allow nodes that have this taint, such as key=team,value=vision,effect=NoSchedule or
    /// key=team,operator=Exists
    #[arg(long, value_name = "FIELDS", value_parser = toleration)]
    toleration: Vec<Toleration>,
    /// Do not run on these nodes, separated by commas
    #[arg(long, value_name = "NODES", value_delimiter = ',')]
    exclude_node: Vec<String>,
    /// Place all pods in one domain at this level of the pool's topology, such as in one rack
    #[arg(long, value_name = "LABEL")]
    required_pod_topology_key: Option<String>,
    /// Place all pods in one domain at this level if possible, and spread them out otherwise
    #[arg(long, value_name = "LABEL")]
    preferred_pod_topology_key: Option<String>,
    /// Add a label, which you can use to find the workload and which policies can check
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    label: Vec<(String, String)>,
    /// Add an annotation, such as one that asks for a topology level or additional networks
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    annotation: Vec<(String, String)>,
    /// The category under which reports count the workload [default: Build, Train or Deploy,
    /// depending on its kind]
    #[arg(long)]
    category: Option<String>,
}

fn toleration(text: &str) -> Result<Toleration, String> {
    let fields = Fields::parse(text, "key=team,operator=Equal,value=vision,effect=NoSchedule")?;
    Ok(Toleration {
        key: fields.text("key"),
        value: fields.text("value"),
        operator: fields.word::<TolerationOperator>("operator")?,
        effect: fields.word::<TaintEffect>("effect")?,
        ..Toleration::default()
    })
}

fn named_values(pairs: Vec<(String, String)>) -> Vec<NamedValue> {
    pairs.into_iter().map(|(name, value)| NamedValue { name, value, exclude: false }).collect()
}

fn affinity_excluding(nodes: Vec<String>) -> Option<NodeAffinity> {
    if nodes.is_empty() {
        return None;
    }
    let match_expressions = vec![MatchExpression {
        key: keys::HOSTNAME.into(),
        operator: MatchOperator::NotIn.into(),
        values: nodes,
    }];
    Some(NodeAffinity { node_selector_terms: vec![NodeSelectorTerm { match_expressions }] })
}

impl SpecFlags for Scheduling {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        let mut annotations = self.annotation;
        if let Some(level) = self.required_pod_topology_key {
            annotations.push((keys::REQUIRED_LEVEL.to_owned(), level));
        }
        if let Some(level) = self.preferred_pod_topology_key {
            annotations.push((keys::PREFERRED_LEVEL.to_owned(), level));
        }
        *spec = WorkloadSpec {
            node_affinity_required: affinity_excluding(self.exclude_node),
            node_type: self.node_type.unwrap_or_default(),
            tolerations: self.toleration,
            priority_class: self.priority.unwrap_or_default().into(),
            preemptibility: self.preemptibility.unwrap_or_default().into(),
            node_pools: self.node_pools,
            annotations: named_values(annotations),
            labels: named_values(self.label),
            category: self.category.unwrap_or_default(),
            ..std::mem::take(spec)
        };
        Ok(())
    }
}
