//! The flags that say when and where a workload runs, and what it is filed under.

use allot_bus_schemas::{
    NamedValue, Preemptibility, Priority, TaintEffect, Toleration, TolerationOperator, WorkloadSpec,
};
use clap::Args;

use super::{Fields, Flags};
use crate::arguments::{key_value, seconds, word};

#[derive(Args)]
#[command(next_help_heading = "Scheduling")]
pub struct Scheduling {
    /// very-low, low, medium-low, medium, medium-high, high or very-high [default: low]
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
    /// How often to run it again if it fails [default: 0]
    #[arg(long, value_name = "COUNT")]
    backoff_limit: Option<u32>,
    /// The time between SIGTERM and SIGKILL when it is stopped [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    termination_grace_period: Option<u32>,
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    label: Vec<(String, String)>,
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    annotation: Vec<(String, String)>,
    /// What it counts as in reports [default: Train]
    #[arg(long)]
    category: Option<String>,
}

fn toleration(text: &str) -> Result<Toleration, String> {
    let own = Fields::read(text, "key=team,operator=Equal,value=vision,effect=NoSchedule")?;
    let (operator, effect) = (own.word::<TolerationOperator>("operator")?, own.word::<TaintEffect>("effect")?);
    Ok(Toleration { key: own.text("key"), value: own.text("value"), operator, effect, ..Toleration::default() })
}

impl Flags for Scheduling {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        let named =
            |pairs: Vec<_>| pairs.into_iter().map(|(name, value)| NamedValue { name, value, exclude: false }).collect();
        *spec = WorkloadSpec {
            node_type: self.node_type.unwrap_or_default(),
            tolerations: self.toleration,
            priority_class: self.priority.unwrap_or_default().into(),
            preemptibility: self.preemptibility.unwrap_or_default().into(),
            node_pools: self.node_pools,
            annotations: named(self.annotation),
            labels: named(self.label),
            category: self.category.unwrap_or_default(),
            backoff_limit: self.backoff_limit,
            termination_grace_period_seconds: self.termination_grace_period,
            ..std::mem::take(spec)
        };
        Ok(())
    }
}
