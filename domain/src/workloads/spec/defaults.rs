//! The priority, category, pools and grace period of a workload that specifies none.

use allot_bus_schemas::{ClusterSettings, Preemptibility, Priority, Refusal, WorkloadSpec};

use crate::{
    ClusterId, PoolId, ProjectId, State,
    names::{check_count, check_label, check_word},
    organization::priority_value,
    within::Within,
    workloads::Workload,
};

/// How long a pod has to exit after it is told to stop. Kubernetes has the same default.
pub(crate) const DEFAULT_GRACE_SECONDS: u32 = 30;

/// The longest grace period that a spec may ask for, unless a policy allows more. A workload that
/// preempts a pod may have to wait this long for the pod's GPUs.
pub(crate) const DEFAULT_LONGEST_GRACE_SECONDS: u32 = 300;

/// No policy can allow a longer grace period than this.
const MAX_GRACE_SECONDS: usize = 3_600;

/// From this priority upwards, a workload is non-preemptible unless it says otherwise.
const MIN_NON_PREEMPTIBLE_PRIORITY: u32 = 100;

/// The defaults that come from a workload's cluster and project.
#[derive(Default)]
pub(crate) struct Defaults {
    pub(super) pools: Vec<String>,
    pub(super) settings: ClusterSettings,
}

impl Defaults {
    pub fn for_project(state: &State, cluster: ClusterId, project: ProjectId) -> Self {
        let pool_ids = match state.projects.get(&project) {
            Some(project) if !project.default_pool_ids.is_empty() => &project.default_pool_ids[..],
            _ => &[state.default_pool(cluster).0],
        };
        let pools = pool_ids.iter().map(|id| state.pool_name(PoolId(*id)).to_owned()).collect();
        Self { pools, settings: settings_of(state, cluster) }
    }

    /// An existing workload keeps its pools, even if its project's default has changed since.
    pub fn for_existing(state: &State, workload: &Workload) -> Self {
        let pools = workload.spec().node_pools.clone();
        Self { pools, settings: settings_of(state, workload.cluster) }
    }
}

fn settings_of(state: &State, cluster: ClusterId) -> ClusterSettings {
    let cluster = state.clusters.get(&cluster);
    cluster.and_then(|cluster| cluster.settings.clone()).unwrap_or_default()
}

/// Gives the spec these defaults wherever it specifies nothing, and checks what it does specify.
pub(super) fn fill(
    spec: &mut WorkloadSpec,
    priority: Priority,
    category: String,
    pools: &[String],
) -> Result<(), Refusal> {
    if check_word::<Priority>(spec.priority_class, "priorityClass")? == Priority::Unspecified {
        spec.set_priority_class(priority);
    }
    if spec.category.is_empty() {
        spec.category = category;
    }
    check_label("category", &spec.category).within("category")?;

    let preemptibility: Preemptibility = check_word(spec.preemptibility, "preemptibility")?;
    if preemptibility == Preemptibility::Unspecified {
        if priority_value(spec.priority_class()) >= MIN_NON_PREEMPTIBLE_PRIORITY {
            spec.set_preemptibility(Preemptibility::NonPreemptible);
        } else {
            spec.set_preemptibility(Preemptibility::Preemptible);
        }
    }
    if spec.node_pools.is_empty() {
        spec.node_pools = pools.to_vec();
    }
    let grace_seconds = spec.termination_grace_period_seconds() as usize;
    check_count(grace_seconds, MAX_GRACE_SECONDS, "seconds of grace")
        .within("terminationGracePeriodSeconds")
}
