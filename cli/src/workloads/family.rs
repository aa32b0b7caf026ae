//! Which workloads a command such as `allot training mpi` is for.

use allot_bus_schemas::{ErrorCode, Framework, Refusal, WorkloadKind, WorkloadView};

use super::Target;
use crate::{objects::At, session::Session};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    All,
    Workspace,
    /// Standard ones and gangs.
    Training,
    Standard,
    Gang(Framework),
    /// With a leader or without.
    Inference,
    Led,
}

impl Family {
    /// The narrowest that has it.
    fn of(workload: &WorkloadView) -> Self {
        match workload.kind() {
            WorkloadKind::Unspecified => Self::All,
            WorkloadKind::Workspace => Self::Workspace,
            WorkloadKind::Training => Self::Standard,
            WorkloadKind::Distributed => Self::Gang(
                workload.spec.as_ref().map(|spec| spec.distributed_framework()).unwrap_or_default(),
            ),
            WorkloadKind::Inference if workload.leader_spec.is_some() => Self::Led,
            WorkloadKind::Inference => Self::Inference,
        }
    }

    pub fn has(self, workload: &WorkloadView) -> bool {
        match (self, Self::of(workload)) {
            (Self::All, _)
            | (Self::Training, Self::Standard | Self::Gang(_))
            | (Self::Inference, Self::Led) => true,
            (_, its) => self == its,
        }
    }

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
            Self::Led => "inference distributed",
        }
    }

    /// Refuses a workload of another family.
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
        match workload.describe(session, at).await {
            Ok(view) if self.has(&view) => Ok(()),
            Ok(view) => Err(Refusal::conflict(format!(
                "{}/{} is not of the kind that `allot {}` is for; if it is the one you mean, use `allot {} {verb}`",
                view.project,
                view.name,
                self.command(),
                Self::of(&view).command(),
            ))),
            // The verb has its own answer, which for a deletion that is repeated under its id is the first one's.
            Err(refusal)
                if matches!(refusal.code(), ErrorCode::NotFound | ErrorCode::Forbidden) =>
            {
                Ok(())
            }
            Err(refusal) => Err(refusal),
        }
    }
}
