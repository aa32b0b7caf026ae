//! What a cluster's settings mean once they are parsed and the defaults are filled in.

use allot_bus_schemas::{ClusterSettings, OverPromise, Refusal, limits::HEARTBEAT_MS, units};

use super::duration_or;
use crate::{ClusterId, State, names::check_word};

/// The largest `keepFinishedAtMost`. Finished workloads stay in every service's memory.
const MAX_FINISHED: u32 = 1_000_000;

/// Up to this many nodes, each sends a heartbeat every [`HEARTBEAT_MS`].
const NODES_AT_FULL_RATE: u64 = 1_000;

/// However long the interval grows, at least this many heartbeats must fit within
/// `nodeNotReadyAfter`.
const HEARTBEATS_PER_TIMEOUT: u64 = 3;

/// The parsed form of [`ClusterSettings`]. Durations are in milliseconds.
#[derive(Clone, Copy)]
pub struct ClusterRules {
    pub keep_finished_for: i64,
    pub keep_finished_at_most: usize,
    pub node_not_ready_after: i64,
    pub node_lost_after: i64,
    /// Whether quotas that add up to more than the department or the pool has are refused, rather
    /// than warned about.
    pub refuse_over_promise: bool,
}

impl Default for ClusterRules {
    fn default() -> Self {
        Self {
            keep_finished_for: 24 * 3_600_000,
            keep_finished_at_most: 10_000,
            node_not_ready_after: 20_000,
            // This is long enough for a network switch to reboot. Declaring a node lost costs its
            // workloads their progress.
            node_lost_after: 5 * 60_000,
            refuse_over_promise: false,
        }
    }
}

impl ClusterRules {
    pub fn of(state: &State, cluster: ClusterId) -> Self {
        let settings = state.clusters.get(&cluster).and_then(|cluster| cluster.settings.as_ref());
        // Settings are checked before they are stored, so reading them again does not fail.
        settings.and_then(|settings| Self::read(settings).ok()).unwrap_or_default()
    }

    /// Returns how long an agent waits between heartbeats, given the number of nodes in all
    /// clusters together.
    ///
    /// Beyond a thousand nodes the interval grows with their number, which keeps the load on the
    /// control service constant. It stops growing at a third of `node_not_ready_after`, so that a
    /// healthy node stays ready even if one heartbeat is lost. It is never shorter than
    /// [`HEARTBEAT_MS`].
    pub fn heartbeat_ms(self, nodes: usize) -> u64 {
        let scaled_ms = nodes as u64 * HEARTBEAT_MS / NODES_AT_FULL_RATE;
        let max_ms = self.node_not_ready_after.unsigned_abs() / HEARTBEATS_PER_TIMEOUT;
        scaled_ms.min(max_ms).max(HEARTBEAT_MS)
    }

    /// Fills in the defaults for display. Specified durations keep the spelling they were given.
    pub fn settings(self, specified: ClusterSettings) -> ClusterSettings {
        let filled = self.normalised(specified.clone());
        ClusterSettings {
            keep_finished_for: specified.keep_finished_for.or(filled.keep_finished_for),
            node_not_ready_after: specified.node_not_ready_after.or(filled.node_not_ready_after),
            node_lost_after: specified.node_lost_after.or(filled.node_lost_after),
            ..filled
        }
    }

    /// Writes these rules in one canonical spelling, so that `60s` and `1m` compare as equal.
    /// The fields that hold defaults for workloads are copied from `specified`.
    pub(super) fn normalised(self, specified: ClusterSettings) -> ClusterSettings {
        let over_promise =
            if self.refuse_over_promise { OverPromise::Refuse } else { OverPromise::Warn };
        ClusterSettings {
            keep_finished_for: Some(units::format_duration_exactly(self.keep_finished_for)),
            keep_finished_at_most: Some(self.keep_finished_at_most as u32),
            node_not_ready_after: Some(units::format_duration_exactly(self.node_not_ready_after)),
            node_lost_after: Some(units::format_duration_exactly(self.node_lost_after)),
            over_promise: over_promise.into(),
            ..specified
        }
    }

    /// Parses and checks the settings.
    pub fn read(settings: &ClusterSettings) -> Result<Self, Refusal> {
        let default = Self::default();
        let rules = Self {
            keep_finished_for: duration_or(
                &settings.keep_finished_for,
                "keepFinishedFor",
                default.keep_finished_for,
            )?,
            keep_finished_at_most: settings
                .keep_finished_at_most
                .map_or(default.keep_finished_at_most, |count| count as usize),
            node_not_ready_after: duration_or(
                &settings.node_not_ready_after,
                "nodeNotReadyAfter",
                default.node_not_ready_after,
            )?,
            node_lost_after: duration_or(
                &settings.node_lost_after,
                "nodeLostAfter",
                default.node_lost_after,
            )?,
            refuse_over_promise: check_word::<OverPromise>(settings.over_promise, "overPromise")?
                == OverPromise::Refuse,
        };
        if rules.keep_finished_at_most > MAX_FINISHED as usize {
            return Err(Refusal::invalid(format!("give at most {MAX_FINISHED}"))
                .within("keepFinishedAtMost"));
        }
        let two_heartbeats_ms = 2 * HEARTBEAT_MS as i64;
        if rules.node_not_ready_after < two_heartbeats_ms {
            let min = units::format_duration(two_heartbeats_ms);
            return Err(Refusal::invalid(format!("give at least two heartbeats, {min}"))
                .within("nodeNotReadyAfter"));
        }
        if rules.node_lost_after < rules.node_not_ready_after {
            let min = units::format_duration_exactly(rules.node_not_ready_after);
            return Err(Refusal::invalid(format!("give at least nodeNotReadyAfter, {min}"))
                .within("nodeLostAfter"));
        }
        Ok(rules)
    }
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
