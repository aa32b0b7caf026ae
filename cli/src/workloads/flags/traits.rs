//! The two ways in which a group of flags contributes to a submission.

use allot_bus_schemas::{SubmitWorkload, WorkloadKind, WorkloadSpec};
use clap::Args;

/// Flags that set some of the fields of a spec.
pub trait SpecFlags: Args {
    /// Sets this group's fields, and leaves all others unchanged.
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()>;

    fn into_spec(self) -> anyhow::Result<WorkloadSpec> {
        let mut spec = WorkloadSpec::default();
        self.fill(&mut spec)?;
        Ok(spec)
    }
}

/// Flags that only one kind of workload has.
pub trait KindFlags: Args {
    const KIND: WorkloadKind;

    /// Completes a submission whose spec has already been filled from all the other flags.
    fn apply_to(self, submit: &mut SubmitWorkload) -> anyhow::Result<()>;
}
