//! The set of workloads that a command such as `allot training mpi` applies to.

use allot_bus_schemas::{ErrorCode, Framework, Refusal, WorkloadKind, WorkloadView};

use super::target::Target;
use crate::{objects::At, session::Session};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    All,
    Workspace,
    /// Every training workload: both `Standard` and `Gang`.
    Training,
    /// A training workload with one pod, or a sweep, which runs one command many times.
    Standard,
    Gang(Framework),
    /// Every inference workload, including `DistributedInference`.
    Inference,
    /// An inference workload in which each replica is a leader with workers.
    DistributedInference,
}

impl Family {
    /// Returns the narrowest family that contains the workload.
    fn of(workload: &WorkloadView) -> Self {
        match workload.kind() {
            WorkloadKind::Unspecified => Self::All,
            WorkloadKind::Workspace => Self::Workspace,
            WorkloadKind::Training => Self::Standard,
            WorkloadKind::Distributed => Self::Gang(
                workload.spec.as_ref().map(|spec| spec.distributed_framework()).unwrap_or_default(),
            ),
            WorkloadKind::Inference if workload.leader_spec.is_some() => Self::DistributedInference,
            WorkloadKind::Inference => Self::Inference,
        }
    }

    pub fn contains(self, workload: &WorkloadView) -> bool {
        match (self, Self::of(workload)) {
            (Self::All, _)
            | (Self::Training, Self::Standard | Self::Gang(_))
            | (Self::Inference, Self::DistributedInference) => true,
            (_, narrowest) => self == narrowest,
        }
    }

    /// Returns the words after `allot` that select this family.
    fn command(self) -> &'static str {
        match self {
            Self::All => "workload",
            Self::Workspace => "workspace",
            Self::Training | Self::Gang(Framework::Unspecified) => "training",
            Self::Standard => "training standard",
            Self::Gang(Framework::Pytorch) => "training pytorch",
            Self::Gang(Framework::Mpi) => "training mpi",
            Self::Gang(Framework::Tf) => "training tensorflow",
            Self::Gang(Framework::Xgboost) => "training xgboost",
            Self::Gang(Framework::Jax) => "training jax",
            Self::Inference => "inference",
            Self::DistributedInference => "inference distributed",
        }
    }

    /// Refuses a workload of another family, and names the command that would accept it.
    pub async fn check(
        self,
        session: &Session,
        verb: &str,
        workload: &Target,
        at: At,
    ) -> Result<(), Refusal> {
        if self == Self::All {
            return Ok(());
        }
        match workload.fetch_at(session, at).await {
            Ok(view) if self.contains(&view) => Ok(()),
            Ok(view) => Err(Refusal::conflict(format!(
                "{}/{} is not of the kind that `allot {}` is for; if it is the one you mean, use \
                 `allot {} {verb}`",
                view.project,
                view.name,
                self.command(),
                Self::of(&view).command(),
            ))),
            // The subcommand reports these cases itself. It may even succeed: a deletion that is
            // repeated with `--command-id` gets the first deletion's result.
            Err(refusal)
                if matches!(refusal.code(), ErrorCode::NotFound | ErrorCode::Forbidden) =>
            {
                Ok(())
            }
            Err(refusal) => Err(refusal),
        }
    }
}
