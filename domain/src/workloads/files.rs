//! Where each pod's files are, and when a node may delete them.
//!
//! A *run* is one attempt of one pod. A pod's files are wherever the latest run that started left
//! them. The log says which run that is, and on which node it ran. The agents do the rest, and
//! report only what users must know: that a pod started without its files, or that results were
//! deleted early.

use std::{collections::BTreeMap, sync::Arc};

use allot_bus_schemas::{
    EndCause, PlacedRun, PodFiles, PodRun, Refusal, ResultsDeleted, RunRetention, WorkloadKind,
    change::Kind,
};
use serde::{Deserialize, Serialize};

use super::{Pod, Stage, Workload};
use crate::{
    NodeId, State, Time, Transaction, WorkloadId, names::shorten_to_line, nodes::Node,
    organization::ClusterRules,
};

/// What is remembered of an earlier run: enough to find its output and its files.
#[derive(Clone, Serialize, Deserialize)]
pub struct PastRun {
    pub attempt: u32,
    pub placed_at: Time,
    pub node: NodeId,
    pub node_name: Arc<str>,
    /// Whether the run was given up because its node fell silent.
    pub was_lost: bool,
}

impl Pod {
    pub fn as_past_run(&self) -> PastRun {
        PastRun {
            attempt: self.attempt,
            placed_at: self.placed_at,
            node: self.node,
            node_name: self.node_name.clone(),
            was_lost: self.end.as_ref().is_some_and(|end| end.cause() == EndCause::Lost),
        }
    }
}

impl Workload {
    /// Returns the run whose files the pod's next attempt would continue with.
    pub fn last_started_run(&self, index: u32) -> Option<PastRun> {
        match self.pod(index) {
            Some(pod) if pod.started => Some(pod.as_past_run()),
            _ => self.previous_runs.get(&index).cloned(),
        }
    }

    /// Remembers where the files of the chosen pods are. Call it before they leave `pods`.
    pub(super) fn remember_runs(&mut self, is_leaving: impl Fn(&Pod) -> bool) {
        for pod in self.pods.iter().filter(|pod| pod.started && is_leaving(pod)) {
            self.previous_runs.insert(pod.index, pod.as_past_run());
        }
    }

    pub fn keeps_files(&self, index: u32) -> bool {
        self.spec_of(index).is_some_and(|spec| spec.keeps_files(self.submitted.kind()))
    }

    /// Returns the name of the folder for a pod's files. The name includes the time of submission,
    /// because another workload may have the same id, from before a restore of the log or in
    /// another account.
    pub fn files_folder(&self, index: u32) -> String {
        format!("{}-{}-{index}", self.submitted_at, self.id().0)
    }

    /// Returns what a pod's agent needs to know about its files, or `None` if it keeps none.
    pub fn files_of(&self, state: &State, pod: &Pod) -> Option<PodFiles> {
        if !self.keeps_files(pod.index) {
            return None;
        }
        let file_system =
            state.nodes.get(&pod.node).and_then(|node| state.shared_file_systems(node).next());
        let mut files = PodFiles {
            folder: self.files_folder(pod.index),
            file_system: file_system.cloned().unwrap_or_default(),
            kind: self.submitted.kind,
            ..PodFiles::default()
        };
        if let Some(previous) = self.previous_runs.get(&pod.index) {
            let run = PodRun { attempt: previous.attempt, ..self.run_of(pod) };
            files.previous = Some(PlacedRun { run: Some(run), placed_at: previous.placed_at });
            files.previous_node = previous.node_name.to_string();
            // A replica should serve again at once. Other workloads wait for their files for up to
            // the cluster's `nodeLostAfter`.
            if self.submitted.kind() != WorkloadKind::Inference {
                let wait_ms = ClusterRules::of(state, self.cluster).node_lost_after;
                files.wait_seconds = u32::try_from(wait_ms / 1000).unwrap_or(u32::MAX);
            }
        }
        Some(files)
    }
}

impl State {
    /// Returns the ids of the node's file systems that at least one other node has too.
    pub fn shared_file_systems<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a String> {
        let is_shared =
            |id: &&String| self.nodes_with_file_system.get(*id).is_some_and(|count| *count > 1);
        node.inventory.storage_classes.values().filter(is_shared)
    }

    /// Returns, by pod index, the node on whose local disk each pod's files are. It covers only the
    /// pods that must start together.
    pub fn nodes_with_files(&self, workload: &Workload) -> BTreeMap<u32, NodeId> {
        if workload.last_attempt == 0 {
            return BTreeMap::new();
        }
        let node_of = |index| {
            let node = self.nodes.get(&workload.last_started_run(index)?.node)?;
            let is_on_its_disk =
                workload.keeps_files(index) && self.shared_file_systems(node).next().is_none();
            if is_on_its_disk { Some((index, node.id)) } else { None }
        };
        workload.shape().minimum().filter_map(node_of).collect()
    }

    /// Returns what a node needs to know to decide whether it may delete what a run left behind.
    pub fn retention_of(&self, placed: PlacedRun) -> RunRetention {
        let run = placed.run.unwrap_or_default();
        let Some(workload) = self.workloads.get(&WorkloadId(run.workload_id)) else {
            return RunRetention::default();
        };
        // The run belongs to an earlier workload that had the same id before a restore.
        if placed.placed_at < workload.submitted_at {
            return RunRetention::default();
        }
        let is_superseded =
            workload.last_started_run(run.index).is_some_and(|last| last.attempt > run.attempt);
        let can_run_again =
            !matches!(workload.stage, Stage::Completed | Stage::Failed | Stage::Deleting);
        RunRetention {
            is_live: workload
                .pod(run.index)
                .is_some_and(|pod| pod.attempt == run.attempt && pod.is_live()),
            is_needed: can_run_again && !is_superseded,
            is_superseded,
        }
    }
}

/// Records that a node is about to delete a run's output or files early. If the report is refused,
/// the node must keep them.
pub(crate) fn report_deletion(
    tx: &mut Transaction,
    report: &ResultsDeleted,
) -> Result<(), Refusal> {
    let retention =
        tx.state.retention_of(PlacedRun { run: report.run, placed_at: report.placed_at });
    if retention.is_live || (retention.is_needed && report.files) {
        return Err(Refusal::conflict("that workload can still run, so its files must be kept"));
    }
    let mut deleted = report.clone();
    shorten_to_line(&mut deleted.reason);
    Ok(tx.emit(Kind::ResultsDeleted(deleted))?)
}
