//! Workloads and their pods, from submission until they are retired from the live state.
//!
//! - `workload.rs`, `pod.rs`, `shape.rs` and `set.rs` have the types.
//! - `submit.rs`, `update.rs` and `suspend.rs` decide users' commands. `resolve.rs` turns a
//!   submission into the specs that will run, with the checks in `spec/`.
//! - `report.rs` decides what follows from an agent's report that a pod started or ended.
//! - `reconcile.rs`, `deadlines.rs` and `retire.rs` decide what happens without anybody asking.
//! - `apply/` applies the resulting events to the state.

pub(crate) mod apply;
mod audience;
mod deadlines;
mod dependencies;
mod displace;
mod ending;
mod files;
mod fingerprint;
mod gangs;
mod imex;
mod layers;
mod pod;
mod pods;
mod privileges;
mod reconcile;
mod replicas;
mod report;
mod resolve;
mod restrictions;
mod retire;
mod set;
mod shape;
mod spec;
mod submit;
mod suspend;
mod sweeps;
mod templates;
pub(crate) mod trust;
mod update;
mod workload;

use allot_bus_schemas::{ActionResult, Outcome, Word, WorkloadSubmitted};
pub use audience::check_caller;
pub(crate) use audience::is_open_to_outsiders;
pub use deadlines::stop_overdue;
pub(crate) use displace::{displace_from, replace_replicas_on};
pub use files::PastRun;
pub(crate) use files::report_deletion;
pub use gangs::gang_of;
pub use imex::assign_imex_channels;
pub use pod::Pod;
pub use pods::Pods;
pub use privileges::posix_user_in;
pub(crate) use privileges::read_allowed;
pub use reconcile::reconcile;
pub use replicas::WouldFitInsteadOf;
pub(crate) use replicas::scale;
pub(crate) use report::{record_report, report};
pub use retire::is_behind_in_retiring;
pub(crate) use retire::retire;
pub use set::{Membership, Set};
pub use shape::{Shape, gpu_bytes, gpu_charge, gpu_weight, is_fraction, may_use};
pub(crate) use spec::{
    DEFAULT_GRACE_SECONDS, DEFAULT_LONGEST_GRACE_SECONDS, check_part_of_spec, check_submission,
};
pub use spec::{check_upload, gpu_share, limits, request_timeout_seconds};
pub(crate) use submit::submit;
pub(crate) use suspend::{delete, resume, suspend};
pub use templates::built_in_templates;
pub(crate) use update::update;
use workload::MAX_INTERRUPTIONS;
pub use workload::{PastEviction, PreemptionHistory, Stage, Workload};

use crate::outcome::result;
pub use crate::role::Role;

/// Builds the result of an action on a workload. It leaves out the spec, because results are stored
/// in the log to answer retries, and the event already has the spec.
fn result_for(submitted: &WorkloadSubmitted, outcome: Outcome) -> ActionResult {
    result(submitted.kind().word(), &submitted.name, submitted.id, outcome)
}
