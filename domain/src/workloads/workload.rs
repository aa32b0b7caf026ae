//! A workload, as the state holds it.
//!
//! Each time that the scheduler places a workload, a new *attempt* begins, with new pods. One pod
//! in one attempt is a *run*. The workload's [`Stage`] says what the control plane intends for it,
//! and the [`Phase`] that users see is derived from the stage and the pods.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

use allot_bus_schemas::{
    Actor, EntityType, Eviction, Failure, Limit, Phase, Placement, PodRun, PosixUser, Refusal,
    Reservation, WorkloadName, WorkloadSpec, WorkloadSubmitted,
};
use serde::{Deserialize, Serialize};

use super::{Membership, PastRun, Pod, Pods, Set, Shape, privileges};
use crate::{Amounts, ClusterId, Corrupt, PoolId, ProjectId, State, Time, WorkloadId, nodes::Node};

/// How many interruptions a workload remembers. One more than this within a minute is a failure.
pub(super) const MAX_INTERRUPTIONS: usize = 10;

/// An attempt that lasts this long before it fails resets the pause before the next retry.
const LONG_ATTEMPT_MS: i64 = 10 * 60_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// The workload is in the scheduler's queue.
    #[default]
    Waiting,
    /// The workload is not queued yet. It waits for its dependencies, or pauses before a retry.
    Held,
    /// The workload's pods have been given nodes.
    Placed,
    /// The workload is a set: a sweep, or an inference workload with replicas. Each of its runs or
    /// replicas is a workload of its own, called a member.
    Supervising,
    Suspended,
    Completed,
    Failed,
    /// The workload will be removed as soon as its pods have ended.
    Deleting,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Workload {
    pub(super) id: WorkloadId,
    pub(super) project: ProjectId,
    /// The event that submitted or last updated the workload, with its specs and needs.
    pub submitted: Arc<WorkloadSubmitted>,
    pub cluster: ClusterId,
    pub creator: Actor,
    /// The name is copied here because the workload may outlast its creator.
    pub creator_name: Arc<str>,
    /// The trace of the command that last submitted, resumed or updated the workload. A member of a
    /// set uses its set's.
    pub(super) trace_parent: Option<Arc<str>>,
    pub stage: Stage,
    /// The workload's members, if it is a set.
    pub set: Option<Box<Set>>,
    pub member_of: Option<Membership>,
    /// The dependencies that have not completed yet.
    pub awaited: Vec<WorkloadId>,
    /// When the pause before the next retry ends.
    pub held_until: Option<Time>,
    /// The pods of the latest attempt, sorted by index. In any stage but `Placed`, they have ended
    /// or are stopping.
    pub pods: Pods,
    /// The last few pods of earlier attempts, oldest first, so that their output can be found.
    pub earlier_pods: Vec<Pod>,
    /// For each pod index, the latest run that started and is no longer in `pods`. That run has the
    /// pod's files.
    pub(super) previous_runs: BTreeMap<u32, PastRun>,
    /// When a pod last started without the files of its previous run, and a sentence saying why.
    pub fresh_start: Option<(Time, Arc<str>)>,
    /// The pool of the latest attempt.
    pub pool: Option<PoolId>,
    /// The topology level within which the latest attempt was placed.
    pub topology_level: Option<Arc<str>>,
    /// The number of the latest attempt, or 0 before the first.
    pub last_attempt: u32,

    pub submitted_at: Time,
    /// When the workload entered its current stage. For a waiting workload, this is when the wait
    /// began.
    pub waiting_since: Time,
    /// How long the workload waited before `waiting_since`.
    #[serde(rename = "waited")]
    pub waited_ms: i64,
    /// When the latest attempt was placed.
    pub placed_at: Time,
    pub first_started_at: Option<Time>,
    pub finished_at: Option<Time>,
    /// When the first pod of the running attempt started.
    pub running_since: Option<Time>,
    /// How long earlier attempts ran. This counts towards the time limit.
    #[serde(rename = "ran")]
    pub ran_ms: i64,
    /// The [`Limit`] that suspended the workload, as its protobuf number, or 0 if none did.
    pub(super) stopped_by: i32,

    pub preemptions: u32,
    pub retries: u32,
    /// The number of retries since the last attempt that lasted for `LONG_ATTEMPT_MS`.
    pub(super) quick_retries: u32,
    /// When a member of a set was placed, if it has not been ready since. The initialization
    /// timeout counts from here, across retries.
    pub(super) unready_since: Option<Time>,
    /// The times of the last few interruptions. A run is interrupted when it ends without having
    /// been told to stop and without an exit status, as when its node restarts.
    pub interrupted_at: Vec<Time>,
    pub last_failure: Option<Arc<Failure>>,
    pub last_eviction: Option<Arc<PastEviction>>,
    /// When the workload was last restarted on other nodes so that a larger one would fit.
    pub consolidated_at: Option<Time>,
    /// Set on a replica whose node was drained. It serves until its replacement is ready, or until
    /// this time.
    pub replace_by: Option<Time>,

    /// The capacity that is held for the workload. It starts there once other pods have left.
    #[serde(rename = "room")]
    pub held_placement: Option<Arc<Placement>>,
    /// The nodes that are reserved for the workload while it waits.
    pub reservation: Option<Arc<Reservation>>,
    #[serde(rename = "room_making")]
    pub preemption_history: PreemptionHistory,
}

/// An eviction, with the names that its ids stood for at the time.
#[derive(Serialize, Deserialize)]
pub struct PastEviction {
    pub time: Time,
    pub eviction: Eviction,
    /// The name of the preempting workload, or else of the node at fault.
    pub cause: String,
    /// The project of the preempting workload.
    pub for_project: Option<ProjectId>,
    /// The department or project that was above its quota or its fair share.
    pub queue: String,
}

/// A workload's history of preempting others. The scheduler uses it to keep workloads from evicting
/// each other for ever.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PreemptionHistory {
    /// The value of [`State::inputs`], and the time, when the workload last preempted others.
    pub last: Option<(u64, Time)>,
    /// Whether it preempted others in order to start its latest attempt.
    pub for_this_attempt: bool,
    /// How often the workload was itself preempted in an attempt that it started by preempting
    /// others.
    pub losses: u32,
    pub last_loss_at: Time,
}

impl Workload {
    pub fn id(&self) -> WorkloadId {
        self.id
    }

    pub fn name(&self) -> &str {
        &self.submitted.name
    }

    pub fn project(&self) -> ProjectId {
        self.project
    }

    /// Returns the workers' spec, which also has the fields that describe the whole workload.
    pub fn spec(&self) -> &WorkloadSpec {
        static EMPTY: LazyLock<WorkloadSpec> = LazyLock::new(WorkloadSpec::default);
        self.submitted.spec.as_deref().unwrap_or_else(|| &EMPTY)
    }

    /// Returns the limit that suspended the workload, or `Unspecified` if none did.
    pub fn stopped_by(&self) -> Limit {
        Limit::try_from(self.stopped_by).unwrap_or(Limit::Unspecified)
    }

    pub fn shape(&self) -> Shape<'_> {
        Shape::of(&self.submitted)
    }

    /// Returns the pools that the workload may run in, in order of preference. Some may have been
    /// deleted.
    pub fn pools(&self) -> impl Iterator<Item = PoolId> {
        self.shape().pools()
    }

    pub fn pod(&self, index: u32) -> Option<&Pod> {
        Some(&self.pods[self.pods.position_of(index)?])
    }

    pub fn run_of(&self, pod: &Pod) -> PodRun {
        PodRun { workload_id: self.submitted.id, index: pod.index, attempt: pod.attempt }
    }

    /// Returns the spec that says what the pod with this index runs.
    pub fn spec_of(&self, index: u32) -> Option<&WorkloadSpec> {
        self.shape().role(index).spec(&self.submitted)
    }

    pub fn user_of(&self, pod: &Pod) -> PosixUser {
        match (self.spec_of(pod.index), &self.submitted.user) {
            (Some(spec), Some(submitter)) => privileges::user_of(spec, submitter),
            _ => PosixUser::default(),
        }
    }

    /// Returns how much the pod counts against its project's quota.
    pub fn charge_of(&self, pod: &Pod) -> Amounts {
        self.shape().charge(pod.index, pod.gpu_charge.into())
    }

    /// Returns how much the whole workload counts against its project's quota now.
    pub fn held(&self) -> Amounts {
        self.pods.iter().filter(|pod| pod.is_charged()).map(|pod| self.charge_of(pod)).sum()
    }

    pub fn has_live_pods(&self) -> bool {
        // Pods mostly end in order of index, so a search from the back finds a live one soonest.
        self.pods.iter().rev().any(Pod::is_live)
            || self.set.as_ref().is_some_and(|set| set.has_live_pods())
    }

    /// Returns how many replicas the running attempt has, including those that have succeeded.
    pub fn replicas(&self) -> u32 {
        self.shape().replicas_in(self.pods.iter().filter(|pod| !pod.dropped).count())
    }

    /// Returns how many members a set has had, including those that are gone.
    pub fn members_ever_added(&self) -> u32 {
        self.set.as_ref().map_or(0, |set| set.next_number)
    }

    /// Returns whether the workload has finished and none of its processes remains.
    pub fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Completed | Stage::Failed) && !self.has_live_pods()
    }

    pub fn phase(&self) -> Phase {
        let has_pod_in =
            |phase| self.pods.iter().any(|pod| pod.is_charged() && pod.phase() == phase);
        match self.stage {
            Stage::Waiting | Stage::Held => Phase::Pending,
            Stage::Supervising => self.set.as_ref().map_or(Phase::Running, |set| set.phase()),
            Stage::Placed if has_pod_in(Phase::Initializing) => Phase::Initializing,
            Stage::Placed if has_pod_in(Phase::Degraded) => Phase::Degraded,
            Stage::Placed => Phase::Running,
            // `Stopped` promises that the GPUs are free, so it is shown only once the pods have
            // ended.
            Stage::Suspended if self.has_live_pods() => Phase::Running,
            Stage::Suspended => Phase::Stopped,
            Stage::Completed => Phase::Completed,
            Stage::Failed => Phase::Failed,
            Stage::Deleting => Phase::Deleting,
        }
    }

    /// Returns `quick_retries` for an attempt that ends at `now`: 0 if the attempt was long enough
    /// to reset the count.
    pub(super) fn quick_retries_at(&self, now: Time) -> u32 {
        if now - self.placed_at < LONG_ATTEMPT_MS { self.quick_retries } else { 0 }
    }

    /// Returns the total time that the workload has spent in the queue, in milliseconds.
    pub fn waited_until(&self, now: Time) -> i64 {
        if self.stage != Stage::Waiting {
            return self.waited_ms;
        }
        self.waited_ms + (now - self.waiting_since).max(0)
    }
}

impl State {
    pub fn workload(&self, id: WorkloadId) -> Result<&Arc<Workload>, Corrupt> {
        self.workloads.get(&id).ok_or(Corrupt::Missing("workload", id.0))
    }

    pub fn find_workload(
        &self,
        cluster: ClusterId,
        name: &WorkloadName,
    ) -> Result<Arc<Workload>, Refusal> {
        let project_id = self.find(EntityType::Project, cluster.0, &name.project)?;
        let Some(id) = self.names.get(EntityType::Workload, project_id, &name.name) else {
            return Err(Refusal::not_found(format!(
                "project {} has no workload {:?}; `allot workload list -A` shows those that exist, \
                 and `allot history` those that did",
                self.project_name(ProjectId(project_id)),
                name.name
            )));
        };
        Ok(self.workload(WorkloadId(id))?.clone())
    }

    /// Returns the trace that the workload's placements and starts belong to.
    pub fn trace_parent(&self, workload: &Workload) -> Option<&str> {
        self.workloads.get(&workload.named_id())?.trace_parent.as_deref()
    }

    /// Returns the workload's name in the form `PROJECT/NAME`.
    pub fn full_name(&self, workload: &Workload) -> String {
        format!("{}/{}", self.project_name(workload.project()), workload.name())
    }

    /// Returns the pods that occupy the node, each with its workload.
    pub fn pods_on<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = (&'a Workload, &'a Pod)> {
        node.pods.iter().filter_map(|(id, index)| {
            let workload = self.workloads.get(id)?;
            Some((&**workload, workload.pod(*index)?))
        })
    }
}
