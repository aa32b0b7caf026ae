//! The flags that make up a workload's spec, in groups. A submission or a template takes all of the
//! groups, and each other type of asset (a named, reusable part of a spec) takes some.

mod container;
mod fields;
pub mod kinds;
mod lifecycle;
mod program;
mod resources;
mod scheduling;
pub mod serving;
mod storage;
mod traits;

use allot_bus_schemas::WorkloadSpec;
use clap::Args;
pub use resources::Resources;
pub use storage::Mounts;
pub use traits::{KindFlags, SpecFlags};

#[derive(Args)]
pub struct Environment {
    #[command(flatten)]
    program: program::Program,
    #[command(flatten)]
    container: container::Container,
}

impl SpecFlags for Environment {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        self.program.fill(spec)?;
        self.container.fill(spec)
    }
}

#[derive(Args)]
pub struct AllFlags {
    #[command(flatten)]
    environment: Environment,
    #[command(flatten)]
    resources: Resources,
    #[command(flatten)]
    mounts: Mounts,
    #[command(flatten)]
    scheduling: scheduling::Scheduling,
    #[command(flatten)]
    lifecycle: lifecycle::Lifecycle,
}

impl SpecFlags for AllFlags {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        self.environment.fill(spec)?;
        self.resources.fill(spec)?;
        self.mounts.fill(spec)?;
        self.scheduling.fill(spec)?;
        self.lifecycle.fill(spec)
    }
}
