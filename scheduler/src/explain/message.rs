//! An explanation of why a workload waits, before it is shown to a particular caller.
//!
//! Explanations are cached, and they name workloads that not every caller may see. So a message
//! keeps those workloads as ids, and the names are filled in or withheld when it is rendered.

use allot_bus_schemas::Reason;
use allot_domain::{State, WorkloadId, access::Grants, outcomes::HIDDEN_WORKLOAD};

/// A list names this many workloads, and counts the rest.
const MAX_NAMED_WORKLOADS: usize = 3;

#[derive(Clone)]
pub struct Explanation {
    pub code: &'static str,
    pub message: Message,
    pub remedy: String,
}

impl Explanation {
    pub fn new(code: &'static str, message: impl Into<Message>, remedy: impl Into<String>) -> Self {
        Self { code, message: message.into(), remedy: remedy.into() }
    }

    /// Fills in the names of the workloads that `grants` may see. Without `grants`, nothing is
    /// hidden.
    pub fn render(self, state: &State, grants: Option<&Grants>) -> Reason {
        let mut message = String::new();
        for part in &self.message.0 {
            match part {
                Part::Text(text) => message += text,
                Part::Workloads { first, total } => {
                    message += &name_workloads(first, *total, state, grants);
                }
            }
        }
        Reason { code: self.code.to_owned(), message, remedy: self.remedy }
    }
}

#[derive(Clone, Default)]
pub struct Message(Vec<Part>);

#[derive(Clone)]
enum Part {
    Text(String),
    Workloads { first: Vec<WorkloadId>, total: usize },
}

impl Message {
    pub fn push(&mut self, text: impl Into<String>) {
        self.0.push(Part::Text(text.into()));
    }

    /// Adds a list of workloads, which must not be empty.
    pub fn push_workloads(&mut self, workloads: &[WorkloadId]) {
        let first = workloads.iter().copied().take(MAX_NAMED_WORKLOADS).collect();
        self.0.push(Part::Workloads { first, total: workloads.len() });
    }

    pub fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }
}

impl From<String> for Message {
    fn from(text: String) -> Self {
        Self(vec![Part::Text(text)])
    }
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

/// Names those of the `first` workloads that the caller may see, and counts all others.
fn name_workloads(
    first: &[WorkloadId],
    total: usize,
    state: &State,
    grants: Option<&Grants>,
) -> String {
    let mut names: Vec<String> = first
        .iter()
        .filter_map(|id| state.workloads.get(id))
        .filter(|workload| grants.is_none_or(|grants| grants.sees_workload(state, workload)))
        .map(|workload| state.full_name(workload))
        .collect();
    if names.len() < first.len() {
        names.push(HIDDEN_WORKLOAD.to_owned());
    }
    if names.len() < total {
        names.push(format!("{} more", total - names.len()));
    }
    match names.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => names.concat(),
    }
}
