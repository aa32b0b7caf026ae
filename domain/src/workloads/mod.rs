//! Workloads and their pods, from submission until they leave the live state.

pub(crate) mod apply;
mod compose;
mod container;
mod deadlines;
mod displace;
mod environment;
mod files;
mod gangs;
mod imex;
mod lifecycle;
mod needs;
mod networks;
mod oversee;
mod pod_needs;
mod privileges;
mod replicas;
mod report;
mod restrictions;
mod retire;
mod serving;
mod set;
mod shape;
mod steer;
mod storage;
mod submit;
mod sweeps;
mod templates;
pub(crate) mod trust;
mod update;

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

use allot_bus_schemas::{
    Actor, EndCause, EntityType, Eviction, Failure, Limit, Phase, Placement, PodEnd, PodRun,
    PodStatus, PosixUser, Readiness, Refusal, Reservation, WorkloadName, WorkloadSpec,
    WorkloadSubmitted,
};
pub use container::check_upload;
pub use deadlines::stop_overdue;
pub(crate) use displace::{displace_from, replace_replicas_on};
pub use files::PastRun;
pub(crate) use files::report_deletion;
pub use gangs::gang_of;
pub use imex::assign_imex_channels;
pub(crate) use needs::{
    DEFAULT_GRACE_SECONDS, DEFAULT_LONGEST_GRACE_SECONDS, check_part_of_spec, check_submission,
};
pub use oversee::oversee;
pub use pod_needs::{gpu_share, limits};
pub use privileges::posix_user_in;
pub(crate) use privileges::read_allowed;
pub use replicas::NeedsPlaceOf;
pub(crate) use replicas::scale;
pub(crate) use report::{record_report, report};
pub use retire::is_behind_in_retiring;
pub(crate) use retire::retire;
use serde::{Deserialize, Serialize};
pub(crate) use serving::is_open_to_outsiders;
pub use serving::{check_visitor, request_timeout_seconds};
pub use set::{Membership, Set};
pub use shape::{Role, Shape, gpu_bytes, gpu_charge, gpu_weight, is_fraction, may_use};
pub(crate) use steer::{delete, resume, suspend};
pub(crate) use submit::submit;
pub use templates::built_in_templates;
pub(crate) use update::update;

use crate::{
    Amounts, ClusterId, Corrupt, NodeId, PoolId, ProjectId, State, Time, WorkloadId, nodes::Node,
};

const MAX_INTERRUPTIONS: usize = 10;
const LONG_RUN_MS: i64 = 10 * 60_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Waiting,
    /// It does not queue yet: it waits for other workloads, or pauses before a restart.
    Held,
    Placed,
    /// A set's members come and go.
    Supervising,
    Suspended,
    Completed,
    Failed,
    Deleting,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Workload {
    id: WorkloadId,
    project: ProjectId,
    pub submitted: Arc<WorkloadSubmitted>,
    pub cluster: ClusterId,
    pub creator: Actor,
    /// It stays with the workload, which may outlast its creator.
    pub creator_name: Arc<str>,
    /// Of the command that last submitted, resumed or updated it. A member has none of its own.
    trace_parent: Option<Arc<str>>,
    pub stage: Stage,
    pub set: Option<Box<Set>>,
    pub member_of: Option<Membership>,
    /// Its dependencies that have yet to complete.
    pub awaited: Vec<WorkloadId>,
    pub held_until: Option<Time>,
    /// The latest attempt's, by index. In any stage but `Placed` they have ended or are stopping.
    pub pods: Vec<Pod>,
    /// The last few pods of earlier attempts, oldest first, so that their output can be found.
    pub earlier_pods: Vec<Pod>,
    /// For each pod, by index, the latest run that started and is no longer in `pods`. It has the pod's files.
    previous_runs: BTreeMap<u32, PastRun>,
    /// When one of its pods last started without its files, and the sentence that says so.
    pub fresh_start: Option<(Time, Arc<str>)>,
    /// Of the latest attempt.
    pub pool: Option<PoolId>,
    pub topology_level: Option<Arc<str>>,
    pub last_attempt: u32,

    pub submitted_at: Time,
    /// When it last began to wait.
    pub waiting_since: Time,
    /// Earlier waits, in milliseconds.
    pub waited: i64,
    /// When its latest attempt was placed.
    pub placed_at: Time,
    pub first_started_at: Option<Time>,
    pub finished_at: Option<Time>,
    /// When the first pod of the running attempt started, and for how long earlier attempts ran.
    pub running_since: Option<Time>,
    pub ran: i64,
    /// If that is why it is suspended.
    stopped_by: i32,

    pub preemptions: u32,
    pub retries: u32,
    /// Those since it last ran for long.
    quick_retries: u32,
    /// When it was first placed after it last ran with every pod ready.
    unready_since: Option<Time>,
    /// When its last few runs that ended unasked and without an exit status did so.
    pub interrupted_at: Vec<Time>,
    pub last_failure: Option<Arc<Failure>>,
    pub last_eviction: Option<Arc<PastEviction>>,
    /// When consolidation last restarted it.
    pub consolidated_at: Option<Time>,
    /// Set on a replica whose node was drained. It serves until its replacement is ready, or until this time.
    pub replace_by: Option<Time>,

    /// Where it will start once others have left.
    pub room: Option<Arc<Placement>>,
    pub reservation: Option<Arc<Reservation>>,
    pub room_making: RoomMaking,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Pod {
    pub index: u32,
    pub attempt: u32,
    pub node: NodeId,
    /// The name and the UUIDs stay with the pod, which may outlast its node.
    pub node_name: Arc<str>,
    pub gpu_uuids: Vec<Arc<str>>,
    pub simulated: bool,
    pub shares_user: bool,
    pub gpus: Vec<u32>,
    pub gpu_charge: u32,
    pub guest_of: Option<WorkloadId>,
    pub imex_channel: u32,
    pub placed_at: Time,
    pub started: bool,
    pub status: Option<Box<PodStatus>>,
    pub stopping: bool,
    /// The workload shrank and goes on without it.
    pub dropped: bool,
    pub end: Option<Box<PodEnd>>,
}

/// An eviction, with the names that its ids had then.
#[derive(Serialize, Deserialize)]
pub struct PastEviction {
    pub time: Time,
    pub eviction: Eviction,
    /// The workload that room was made for, or the node at fault.
    pub cause: String,
    /// The project of the workload that room was made for.
    pub for_project: Option<ProjectId>,
    /// The department or project that held too much.
    pub queue: String,
}

/// What the scheduler needs to know to keep workloads from evicting each other for ever.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RoomMaking {
    /// The state's count of inputs, and the time, when it last made room.
    pub last: Option<(u64, Time)>,
    /// It made room for its latest attempt.
    pub for_this_attempt: bool,
    /// How often it has been evicted after making room, and when last.
    pub losses: u32,
    pub last_loss_at: Time,
}

impl Pod {
    /// It occupies its node.
    pub fn is_live(&self) -> bool {
        self.end.is_none()
    }

    /// It counts against its project.
    pub fn is_held(&self) -> bool {
        self.is_live() && !self.stopping
    }

    pub fn phase(&self) -> Phase {
        match (&self.end, self.status.as_ref().map(|status| status.readiness())) {
            (None, _) if !self.started => Phase::Initializing,
            (None, Some(Readiness::Starting)) => Phase::Initializing,
            (None, Some(Readiness::Unready)) => Phase::Degraded,
            (None, _) => Phase::Running,
            (Some(end), _) if end.is_success() => Phase::Completed,
            (Some(end), _) if end.cause() == EndCause::Exited => Phase::Failed,
            (Some(_), _) => Phase::Stopped,
        }
    }

    pub fn succeeded(&self) -> bool {
        self.end.as_ref().is_some_and(|end| end.is_success())
    }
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

    /// Of the workers, with all that describes the whole.
    pub fn spec(&self) -> &WorkloadSpec {
        static NONE: LazyLock<WorkloadSpec> = LazyLock::new(WorkloadSpec::default);
        self.submitted.spec.as_deref().unwrap_or_else(|| &NONE)
    }

    pub fn stopped_by(&self) -> Limit {
        Limit::try_from(self.stopped_by).unwrap_or_default()
    }

    pub fn shape(&self) -> Shape<'_> {
        Shape::of(&self.submitted)
    }

    /// In order of preference. Some may have been deleted since.
    pub fn pools(&self) -> impl Iterator<Item = PoolId> {
        self.shape().pools()
    }

    pub fn pod(&self, index: u32) -> Option<&Pod> {
        self.pods.binary_search_by_key(&index, |pod| pod.index).ok().map(|place| &self.pods[place])
    }

    pub fn run_of(&self, pod: &Pod) -> PodRun {
        PodRun { workload_id: self.submitted.id, index: pod.index, attempt: pod.attempt }
    }

    /// The spec that says what this pod runs.
    pub fn spec_of(&self, index: u32) -> Option<&WorkloadSpec> {
        match self.shape().role(index) {
            Role::Master => self.submitted.master_spec.as_deref(),
            Role::Leader => self.submitted.leader_spec.as_deref(),
            Role::Worker => self.submitted.spec.as_deref(),
        }
    }

    pub fn user_of(&self, pod: &Pod) -> PosixUser {
        let stated = self.spec_of(pod.index).zip(self.submitted.user.as_ref());
        stated.map(|(spec, own)| privileges::user_of(spec, own)).unwrap_or_default()
    }

    pub fn charge_of(&self, pod: &Pod) -> Amounts {
        self.shape().charge(pod.index, pod.gpu_charge.into())
    }

    pub fn held(&self) -> Amounts {
        self.pods.iter().filter(|pod| pod.is_held()).map(|pod| self.charge_of(pod)).sum()
    }

    /// Pods mostly start and end in order, so searching from the back ends soon.
    pub fn has_live_pods(&self) -> bool {
        self.pods.iter().rev().any(Pod::is_live)
            || self.set.as_ref().is_some_and(|set| set.has_live_pods())
    }

    /// How many replicas the running attempt has, counting those that have ended well.
    pub fn replicas(&self) -> u32 {
        self.shape().replicas_in(self.pods.iter().filter(|pod| !pod.dropped).count())
    }

    /// How many members it has had, counting those that are gone.
    pub fn members_ever_added(&self) -> u32 {
        self.set.as_ref().map_or(0, |set| set.next_number)
    }

    /// It has finished, and none of its processes remains.
    pub fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Completed | Stage::Failed) && !self.has_live_pods()
    }

    pub fn phase(&self) -> Phase {
        let has_a_pod = |phase| self.pods.iter().any(|pod| pod.is_held() && pod.phase() == phase);
        match self.stage {
            Stage::Waiting | Stage::Held => Phase::Pending,
            Stage::Supervising => self.set.as_ref().map_or(Phase::Running, |set| set.phase()),
            Stage::Placed if has_a_pod(Phase::Initializing) => Phase::Initializing,
            Stage::Placed if has_a_pod(Phase::Degraded) => Phase::Degraded,
            Stage::Placed => Phase::Running,
            // `Stopped` promises that the GPUs are free.
            Stage::Suspended if self.has_live_pods() => Phase::Running,
            Stage::Suspended => Phase::Stopped,
            Stage::Completed => Phase::Completed,
            Stage::Failed => Phase::Failed,
            Stage::Deleting => Phase::Deleting,
        }
    }

    fn quick_retries_at(&self, now: Time) -> u32 {
        if now - self.placed_at < LONG_RUN_MS { self.quick_retries } else { 0 }
    }

    /// The whole time spent waiting until now, in milliseconds.
    pub fn waited_until(&self, now: Time) -> i64 {
        self.waited
            + if self.stage == Stage::Waiting { (now - self.waiting_since).max(0) } else { 0 }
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
        let project = self.find(EntityType::Project, cluster.0, &name.project)?;
        let id = self.names.get(EntityType::Workload, project, &name.name).ok_or_else(|| {
            let project = self.project_name(ProjectId(project));
            Refusal::not_found(format!(
                "project {project} has no workload {:?}; `allot workload list -A` shows those that exist, \
                 and `allot history` those that did",
                name.name
            ))
        })?;
        Ok(self.workload(WorkloadId(id))?.clone())
    }

    /// The trace that its placements and starts belong to.
    pub fn trace_parent(&self, workload: &Workload) -> Option<&str> {
        self.workloads.get(&workload.named_id())?.trace_parent.as_deref()
    }

    /// `PROJECT/NAME`.
    pub fn full_name(&self, workload: &Workload) -> String {
        format!("{}/{}", self.project_name(workload.project()), workload.name())
    }

    /// The pods that occupy the node.
    pub fn pods_on<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = (&'a Workload, &'a Pod)> {
        node.pods.iter().filter_map(|(id, index)| {
            let workload = self.workloads.get(id)?;
            Some((&**workload, workload.pod(*index)?))
        })
    }
}
