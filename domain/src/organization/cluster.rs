//! Creating and deleting clusters, and their settings.

use allot_bus_schemas::{
    ActionResult, ApplyCluster, Cluster, ClusterSettings, DEFAULT, Department, EntityType, Id,
    NodePool, NodePoolSettings, Outcome, OverPromise, Refusal, change::Kind, limits::HEARTBEAT_MS,
    units,
};

use super::{deleted, save};
use crate::{
    ClusterId, Corrupt, State, Transaction,
    access::rules,
    names::{check_count, check_name, check_word},
    outcome::result,
};

const MAX_CLUSTERS: usize = 100;
const MAX_FINISHED: u32 = 1_000_000;

/// Up to this many nodes, each sends a heartbeat every [`HEARTBEAT_MS`].
const NODES_AT_FULL_RATE: u64 = 1_000;

/// Spacing heartbeats out must leave at least this many within `nodeNotReadyAfter`.
const HEARTBEATS_PER_TIMEOUT: u64 = 3;

/// [`ClusterSettings`] in milliseconds, with the defaults filled in.
#[derive(Clone, Copy)]
pub struct ClusterRules {
    pub keep_finished_for: i64,
    pub keep_finished_at_most: usize,
    pub node_not_ready_after: i64,
    pub node_lost_after: i64,
    pub refuse_over_promise: bool,
}

impl Default for ClusterRules {
    fn default() -> Self {
        Self {
            keep_finished_for: 24 * 3_600_000,
            keep_finished_at_most: 10_000,
            node_not_ready_after: 20_000,
            // Long enough to ride out a switch's reboot, since giving up costs the work its progress.
            node_lost_after: 5 * 60_000,
            refuse_over_promise: false,
        }
    }
}

impl ClusterRules {
    pub fn of(state: &State, cluster: ClusterId) -> Self {
        let settings = state.clusters.get(&cluster).and_then(|cluster| cluster.settings.as_ref());
        settings.and_then(|settings| Self::read(settings).ok()).unwrap_or_default()
    }

    /// Returns how long an agent waits between heartbeats, given the number of nodes in all
    /// clusters together.
    ///
    /// Beyond [`NODES_AT_FULL_RATE`] the interval grows with the number of nodes, which keeps the
    /// leader's load level. It stops growing at a third of `node_not_ready_after`, so that a
    /// healthy node stays ready through a lost heartbeat without the timeout being extended. It is
    /// never shorter than [`HEARTBEAT_MS`].
    pub fn heartbeat_ms(self, nodes: usize) -> u64 {
        let scaled_ms = nodes as u64 * HEARTBEAT_MS / NODES_AT_FULL_RATE;
        let max_ms = self.node_not_ready_after.unsigned_abs() / HEARTBEATS_PER_TIMEOUT;
        scaled_ms.min(max_ms).max(HEARTBEAT_MS)
    }

    /// The stated settings, each as it was written, with the defaults filled in for the others.
    pub fn settings(self, stated: ClusterSettings) -> ClusterSettings {
        let plain = self.normalised(stated.clone());
        ClusterSettings {
            keep_finished_for: stated.keep_finished_for.or(plain.keep_finished_for.clone()),
            node_not_ready_after: stated
                .node_not_ready_after
                .or(plain.node_not_ready_after.clone()),
            node_lost_after: stated.node_lost_after.or(plain.node_lost_after.clone()),
            ..plain
        }
    }

    /// In the one form that all settings with this meaning share. The defaults of workloads are those of `stated`.
    fn normalised(self, stated: ClusterSettings) -> ClusterSettings {
        let over_promise =
            if self.refuse_over_promise { OverPromise::Refuse } else { OverPromise::Warn };
        ClusterSettings {
            keep_finished_for: Some(units::format_duration_exactly(self.keep_finished_for)),
            keep_finished_at_most: Some(self.keep_finished_at_most as u32),
            node_not_ready_after: Some(units::format_duration_exactly(self.node_not_ready_after)),
            node_lost_after: Some(units::format_duration_exactly(self.node_lost_after)),
            over_promise: over_promise.into(),
            ..stated
        }
    }

    pub fn read(settings: &ClusterSettings) -> Result<Self, Refusal> {
        let default = Self::default();
        let most = settings.keep_finished_at_most;
        let rules = Self {
            keep_finished_for: duration(
                &settings.keep_finished_for,
                "keepFinishedFor",
                default.keep_finished_for,
            )?,
            keep_finished_at_most: most.map_or(default.keep_finished_at_most, |most| most as usize),
            node_not_ready_after: duration(
                &settings.node_not_ready_after,
                "nodeNotReadyAfter",
                default.node_not_ready_after,
            )?,
            node_lost_after: duration(
                &settings.node_lost_after,
                "nodeLostAfter",
                default.node_lost_after,
            )?,
            refuse_over_promise: check_word::<OverPromise>(settings.over_promise, "overPromise")?
                == OverPromise::Refuse,
        };
        if most.is_some_and(|most| most > MAX_FINISHED) {
            return Err(Refusal::invalid(format!("give at most {MAX_FINISHED}"))
                .within("keepFinishedAtMost"));
        }
        let two_heartbeats = 2 * HEARTBEAT_MS as i64;
        if rules.node_not_ready_after < two_heartbeats {
            let least = units::format_duration(two_heartbeats);
            return Err(Refusal::invalid(format!("give at least two heartbeats, {least}"))
                .within("nodeNotReadyAfter"));
        }
        if rules.node_lost_after < rules.node_not_ready_after {
            let least = units::format_duration_exactly(rules.node_not_ready_after);
            return Err(Refusal::invalid(format!("give at least nodeNotReadyAfter, {least}"))
                .within("nodeLostAfter"));
        }
        Ok(rules)
    }
}

pub(super) fn duration(text: &Option<String>, field: &str, default: i64) -> Result<i64, Refusal> {
    text.as_deref()
        .map_or(Ok(default), units::parse_duration)
        .map_err(|refusal| refusal.within(field))
}

pub(crate) fn check_cluster(apply: &ApplyCluster) -> Result<(), Refusal> {
    if !apply.name.is_empty() {
        check_name(&apply.name)?;
    }
    let check = |settings| {
        ClusterRules::read(settings).and_then(|_| super::defaults::check_defaults(settings))
    };
    apply.settings.iter().try_for_each(check).map_err(|refusal| refusal.within("settings"))
}

pub(crate) fn apply_cluster(
    tx: &mut Transaction,
    apply: &ApplyCluster,
) -> Result<ActionResult, Refusal> {
    check_cluster(apply)?;
    let settings =
        apply.settings.clone().filter(|settings| *settings != ClusterSettings::default());
    let Some(old) =
        tx.state.find_cluster(&apply.name).ok().and_then(|id| tx.state.clusters.get(&id).cloned())
    else {
        check_count(tx.state.clusters.len() + 1, MAX_CLUSTERS, "clusters")?;
        return Ok(result(
            "Cluster",
            &apply.name,
            add_cluster(tx, &apply.name, settings)?,
            Outcome::Created,
        ));
    };
    if apply.create_only {
        return Err(Refusal::conflict(format!("cluster {} exists; choose another name", old.name)));
    }
    // Views fill in the defaults, so what was shown must count as no change when it comes back.
    let meaning = |settings: &Option<ClusterSettings>| {
        let settings = settings.clone().unwrap_or_default();
        ClusterRules::read(&settings).map(|rules| rules.normalised(settings))
    };
    if meaning(&settings) == meaning(&old.settings) {
        return Ok(result("Cluster", &old.name, old.id, Outcome::Unchanged));
    }
    let new = Cluster { settings, ..Cluster::clone(&old) };
    let outcome = save(tx, Some(&*old), new, Kind::ClusterCreated, Kind::ClusterUpdated)?;
    Ok(result("Cluster", &old.name, old.id, outcome))
}

/// With its `default` pool and department.
pub(crate) fn add_cluster(
    tx: &mut Transaction,
    name: &str,
    settings: Option<ClusterSettings>,
) -> Result<u64, Corrupt> {
    let cluster_id = tx.state.next_id();
    tx.emit(Kind::ClusterCreated(Cluster { id: cluster_id, name: name.into(), settings }))?;
    let settings = Some(NodePoolSettings { name: DEFAULT.into(), ..NodePoolSettings::default() });
    tx.emit(Kind::NodePoolCreated(NodePool {
        id: tx.state.next_id(),
        cluster_id,
        topology_id: 0,
        settings,
    }))?;
    let department = Department {
        id: tx.state.next_id(),
        name: DEFAULT.into(),
        cluster_id,
        ..Department::default()
    };
    tx.emit(Kind::DepartmentCreated(department))?;
    Ok(cluster_id)
}

/// Its departments, pools, topologies, join tokens and rules go with it.
pub(crate) fn delete_cluster(tx: &mut Transaction, name: &str) -> Result<ActionResult, Refusal> {
    check_name(name)?;
    let state = tx.state.clone();
    let id = state.find_cluster(name)?.0;
    if name == DEFAULT {
        return Err(Refusal::conflict(
            "the cluster `default` takes the commands that name no other, so it stays",
        ));
    }
    let children = |kind| state.names.children(kind, id).map(|id| Id { id });
    let [projects, nodes] =
        [EntityType::Project, EntityType::Node].map(|kind| children(kind).count());
    if projects + nodes > 0 {
        return Err(Refusal::conflict(format!(
            "cluster {name} still has projects or nodes; delete those first"
        )));
    }
    for department in children(EntityType::Department) {
        rules::leave_scope(tx, department.id)?;
        tx.emit(Kind::DepartmentDeleted(department))?;
    }
    let tokens = state.access.join_tokens.values().filter(|token| token.cluster_id == id);
    let mut events = (children(EntityType::NodePool).map(Kind::NodePoolDeleted))
        .chain(children(EntityType::Topology).map(Kind::TopologyDeleted))
        .chain(tokens.map(|token| Kind::JoinTokenDeleted(Id { id: token.id })));
    events.try_for_each(|event| tx.emit(event))?;
    rules::leave_scope(tx, id)?;
    tx.emit(Kind::ClusterDeleted(Id { id }))?;
    let note =
        "its departments, pools, topologies, join tokens and access rules are deleted with it";
    Ok(deleted("Cluster", name, id, vec![note.into()]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_timeout(node_not_ready_after: i64) -> ClusterRules {
        ClusterRules { node_not_ready_after, ..ClusterRules::default() }
    }

    #[test]
    fn heartbeats_are_spaced_out_beyond_a_thousand_nodes() {
        let intervals = |timeout_ms| {
            [1, 1_000, 2_000, 10_000].map(|nodes| with_timeout(timeout_ms).heartbeat_ms(nodes))
        };
        assert_eq!(intervals(120_000), [3_000, 3_000, 6_000, 30_000]);
        assert_eq!(intervals(20_000), [3_000, 3_000, 6_000, 6_666]);
        assert_eq!(intervals(6_000), [3_000; 4]);
    }

    #[test]
    fn three_heartbeats_fit_within_the_timeout_at_any_size() {
        for timeout_ms in [9_000, 10_000, 20_000, 60_000, 600_000] {
            for nodes in [0, 1, 1_001, 3_000, 10_000, 50_000] {
                let interval_ms = with_timeout(timeout_ms).heartbeat_ms(nodes);
                assert!(3 * interval_ms <= timeout_ms.unsigned_abs(), "{nodes}, {timeout_ms} ms");
            }
        }
    }
}
