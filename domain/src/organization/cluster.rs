//! A cluster's settings.

use allot_bus_schemas::{
    ActionResult, ApplyCluster, Cluster, ClusterSettings, OverPromise, Refusal, change::Kind, limits::HEARTBEAT_MS,
    units,
};

use super::save;
use crate::{ClusterId, State, Transaction, decide::result, names::check_word};

const MOST_FINISHED: u32 = 1_000_000;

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

    pub fn read(settings: &ClusterSettings) -> Result<Self, Refusal> {
        let default = Self::default();
        let most = settings.keep_finished_at_most;
        let rules = Self {
            keep_finished_for: duration(&settings.keep_finished_for, "keepFinishedFor", default.keep_finished_for)?,
            keep_finished_at_most: most.map_or(default.keep_finished_at_most, |most| most as usize),
            node_not_ready_after: duration(
                &settings.node_not_ready_after,
                "nodeNotReadyAfter",
                default.node_not_ready_after,
            )?,
            node_lost_after: duration(&settings.node_lost_after, "nodeLostAfter", default.node_lost_after)?,
            refuse_over_promise: check_word::<OverPromise>(settings.over_promise, "overPromise")?
                == OverPromise::Refuse,
        };
        if most.is_some_and(|most| most > MOST_FINISHED) {
            return Err(Refusal::invalid(format!("give at most {MOST_FINISHED}")).within("keepFinishedAtMost"));
        }
        let two_heartbeats = 2 * HEARTBEAT_MS as i64;
        if rules.node_not_ready_after < two_heartbeats {
            let least = units::format_duration(two_heartbeats);
            return Err(Refusal::invalid(format!("give at least two heartbeats, {least}")).within("nodeNotReadyAfter"));
        }
        if rules.node_lost_after < rules.node_not_ready_after {
            let least = units::format_duration(rules.node_not_ready_after);
            return Err(Refusal::invalid(format!("give at least nodeNotReadyAfter, {least}")).within("nodeLostAfter"));
        }
        Ok(rules)
    }
}

pub(super) fn duration(text: &Option<String>, field: &str, default: i64) -> Result<i64, Refusal> {
    text.as_deref().map_or(Ok(default), units::parse_duration).map_err(|refusal| refusal.within(field))
}

pub(crate) fn apply_cluster(tx: &mut Transaction, apply: &ApplyCluster) -> Result<ActionResult, Refusal> {
    let id = tx.state.find_cluster(&apply.name).map_err(|refusal| refusal.within("name"))?;
    let settings = apply.settings.clone().filter(|settings| *settings != ClusterSettings::default());
    settings.as_ref().map(ClusterRules::read).transpose().map_err(|refusal| refusal.within("settings"))?;
    let old = tx.state.clusters.get(&id).cloned().unwrap_or_default();
    let new = Cluster { settings, ..Cluster::clone(&old) };
    let outcome = save(tx, Some(&*old), new, Kind::ClusterCreated, Kind::ClusterUpdated)?;
    Ok(result("Cluster", &old.name, id.0, outcome))
}
