//! Reads each commit as it is stored, and checks the invariants of the log, of the answers to
//! commands, and of the agents.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{
    Commit, EndCause, Event, EvictionRule, PodEnd, PodReport, PodRun, Reply, change::Kind,
};
use allot_domain::{
    NodeId, State, WorkloadId,
    workloads::{Pod, gpu_bytes},
};
use bytes::Bytes;
use prost::Message;
use serde_json::json;

use super::{network::Network, stream::Stream};

#[derive(Default)]
pub struct Oracle {
    /// The state after the newest commit.
    pub state: State,
    /// The log position at which each of the users' commands took effect.
    applied: BTreeMap<String, u64>,
    /// The answer that each command was given, by the command's id. Later answers must equal it.
    answers: BTreeMap<String, Reply>,
    /// The node that an answer has named for each workload, by the workload's id.
    nodes_named: BTreeMap<u64, String>,
    /// Every run (one attempt of one pod) that was placed, with the name of its node.
    pub placed: BTreeMap<PodRun, String>,
    started: BTreeSet<PodRun>,
    pub ended: BTreeMap<PodRun, PodEnd>,
}

impl Oracle {
    pub fn follow(&mut self, stream: &Stream, commit: &Bytes, network: &mut Network) {
        let epoch_before = self.state.head.epoch;
        let touched = stream.read_next(&mut self.state);
        let commit = Commit::decode(commit.clone()).unwrap();
        let mut elections = 0;
        for event in &commit.events {
            network.trace(|| format!("log {}: {}", commit.position, json!(event.change)));
            let kind = event.change.as_ref().unwrap().kind.as_ref().unwrap();
            elections += u64::from(matches!(kind, Kind::WriterElected(_)));
            self.check_happens_once(event, kind);
            milestone(kind).into_iter().for_each(|what| network.note(what));
        }
        assert_eq!(commit.epoch, epoch_before + elections, "a writer has not said that it leads");
        touched.occupied.into_iter().for_each(|node| self.check_owners(node));
    }

    fn check_happens_once(&mut self, event: &Event, kind: &Kind) {
        let is_first = match kind {
            Kind::Exported(_) => {
                let id = &event.command_id;
                assert!(
                    self.answers.get(id).is_none_or(|reply| reply.refusal.is_none()),
                    "{id} was refused, and then applied"
                );
                self.applied.insert(id.clone(), self.state.head.position).is_none()
            }
            Kind::WorkloadPlaced(placement) | Kind::WorkloadGrown(placement) => {
                placement.pods.iter().all(|pod| {
                    let run = PodRun {
                        workload_id: placement.workload_id,
                        index: pod.index,
                        attempt: placement.attempt,
                    };
                    self.placed
                        .insert(run, self.state.nodes[&NodeId(pod.node_id)].name.to_string())
                        .is_none()
                })
            }
            Kind::PodStarted(run) => self.started.insert(*run) && !self.ended.contains_key(run),
            Kind::PodEnded(ended) => {
                self.ended.insert(ended.run.unwrap(), ended.end.clone().unwrap()).is_none()
            }
            _ => true,
        };
        assert!(is_first, "this was applied twice: {}", json!(event));
    }

    fn check_owners(&self, node: NodeId) {
        let node = &self.state.nodes[&node];
        for gpu in &node.inventory.gpus {
            let owners = self.state.pods_on(node).filter(|(_, pod)| pod.gpus.contains(&gpu.number));
            let taken: u64 = owners
                .map(|(workload, pod)| gpu_bytes(workload.shape().pod(pod.index), gpu.memory_bytes))
                .sum();
            assert!(
                taken <= gpu.memory_bytes,
                "the log gives GPU {} of {} to two owners",
                gpu.number,
                node.name
            );
        }
    }

    pub fn check_answer(&mut self, id: &str, reply: &Reply, network: &mut Network) {
        match reply.refusal {
            None => {
                assert_eq!(
                    self.applied.get(id),
                    Some(&reply.position),
                    "{id} was acknowledged, and is not in the log"
                )
            }
            Some(_) => assert_eq!(self.applied.get(id), None, "{id} was applied, and then refused"),
        }
        // Specs and nodes are looked up anew for each answer, and are missing once the workload has
        // been deleted or has left its node. But no two answers may name different nodes.
        let mut reply = reply.clone();
        for result in &mut reply.results {
            result.spec = None;
            if let Some(placed) = result.placed.take() {
                let first = self.nodes_named.entry(result.id).or_insert(placed.node.clone());
                assert_eq!(*first, placed.node, "{id} was answered with two nodes");
            }
        }
        if let Some(earlier) = self.answers.insert(id.to_owned(), reply) {
            network.note("a command was answered more than once");
            assert_eq!(earlier, self.answers[id], "{id} got two answers");
        }
    }

    pub fn check_acknowledged_report(&self, report: &PodReport) {
        let run = report.run.unwrap();
        let is_recorded = self.ended.contains_key(&run)
            || (report.end.is_none() && (!report.started || self.started.contains(&run)));
        assert!(is_recorded, "this was acknowledged, and is not in the log: {report:?}");
    }

    pub fn check_start(&self, run: PodRun, node: &str) {
        assert_eq!(
            self.placed.get(&run).map(String::as_str),
            Some(node),
            "{run:?} is not for this node"
        );
    }

    pub fn check_stop(&self, run: PodRun, network: &mut Network) {
        assert!(
            !self.pod(run).is_some_and(Pod::is_charged),
            "{run:?} was stopped, and the log wants it to run"
        );
        if self.ended.get(&run).is_some_and(|end| end.cause() == EndCause::Lost) {
            network.note("a node came back with pods that had been given up");
        }
    }

    pub fn pod(&self, run: PodRun) -> Option<&Pod> {
        self.state
            .workloads
            .get(&WorkloadId(run.workload_id))?
            .pod(run.index)
            .filter(|pod| pod.attempt == run.attempt)
    }
}

fn milestone(kind: &Kind) -> Option<&'static str> {
    Some(match kind {
        Kind::PodEnded(ended) if ended.end.as_ref()?.cause() == EndCause::Lost => {
            "a node was given up"
        }
        Kind::WorkloadEvicted(eviction) if eviction.rule().is_preemption() => {
            "a workload was preempted"
        }
        Kind::WorkloadEvicted(eviction) if eviction.rule() == EvictionRule::NodeDrained => {
            "a workload was drained off a node"
        }
        Kind::WorkloadPlaced(placement) if placement.pods.len() > 1 => "a gang was placed",
        Kind::WorkloadGrown(_) => "a gang grew",
        Kind::WorkloadShrunk(_) => "a gang shrank",
        Kind::MemberAdded(_) => "a set got a member",
        Kind::WorkloadCompleted(_) => "a workload completed",
        Kind::WorkloadRetried(_) => "a workload was retried",
        Kind::WorkloadResumed(_) => "a workload was resumed",
        Kind::WorkloadDeleting(_) => "a running workload was deleted",
        _ => return None,
    })
}
