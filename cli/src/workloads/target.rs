//! The arguments that name a workload or one of its pods.

use allot_bus_schemas::{List, Refusal, WorkloadName, WorkloadView};
use clap::Args;

use crate::{
    objects::{self, At},
    parsers::non_empty,
    session::Session,
};

#[derive(Args, Clone)]
pub struct Target {
    /// The workload's name
    #[arg(value_parser = non_empty())]
    pub name: String,
    /// The workload's project. `allot project set` changes the default
    #[arg(short, long, default_value_t = Session::default_project())]
    pub project: String,
}

impl Target {
    /// Fetches the workload's current state.
    pub async fn fetch(&self, session: &Session) -> Result<WorkloadView, Refusal> {
        self.fetch_at(session, At::default()).await
    }

    pub async fn fetch_at(
        &self,
        session: &Session,
        At { at }: At,
    ) -> Result<WorkloadView, Refusal> {
        let filter =
            List { name: self.name.clone(), project: self.project.clone(), at, ..List::default() };
        objects::describe(session, filter).await
    }
}

impl From<Target> for WorkloadName {
    fn from(Target { name, project }: Target) -> Self {
        Self { project, name }
    }
}

/// Parses a pod's number, or its name, which ends in a hyphen and that number.
pub fn pod_number(text: &str) -> Result<u32, &'static str> {
    let number = text.rsplit_once('-').map_or(text, |(_, number)| number);
    number.parse().map_err(|_| "give a pod's name or number, such as train-0 or 0")
}
