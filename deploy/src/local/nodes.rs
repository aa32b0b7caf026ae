//! The nodes of a cluster on one machine.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Nodes {
    /// One node with the machine's real GPUs.
    ThisMachine,
    /// `count` nodes with `gpus` simulated GPUs each. They run workloads as real processes, unless
    /// they are `hollow`. Hollow nodes only report their pods as running.
    Simulated { count: u32, gpus: u32, hollow: bool },
}

impl Nodes {
    pub fn names(self) -> Vec<String> {
        match self {
            Self::ThisMachine => vec!["local".into()],
            Self::Simulated { count, .. } => {
                (1..=count).map(|number| format!("node-{number}")).collect()
            }
        }
    }

    pub fn are_hollow(self) -> bool {
        matches!(self, Self::Simulated { hollow: true, .. })
    }
}

impl fmt::Display for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Simulated { count, gpus, hollow } = *self else {
            return f.write_str("this machine's GPUs");
        };
        let plural = |count| if count == 1 { "" } else { "s" };
        let kind = if hollow { "hollow" } else { "simulated" };
        write!(f, "{count} {kind} node{} of {gpus} GPU{}", plural(count), plural(gpus))
    }
}
