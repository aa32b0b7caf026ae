//! Reading the output of a run (one attempt of one pod) from the node that keeps it.

use std::sync::Arc;

use allot_bus_schemas::{
    Answer, Output, OutputRequest, PodRun, ReadOutput, Refusal, WorkloadName, features, subjects,
};
use allot_domain::{ClusterId, State, nodes::Node, workloads::PastRun};

use super::{
    Sources, as_of,
    runs::{Found, FoundRun},
};

impl Sources {
    pub(super) async fn read_output(
        &self,
        state: &State,
        cluster: ClusterId,
        read: &ReadOutput,
    ) -> Result<Answer, Refusal> {
        let name = WorkloadName { project: read.project.clone(), name: read.name.clone() };
        let named = self.find_workload_ever(state, cluster, &name, read.workload_id).await?;
        let (part, index) = self.find_part(state, &named, read.pod).await?;
        let found = self.choose_run(state, &part, index, read).await?;
        let run = PodRun { workload_id: part.workload.id().0, index, attempt: found.past.attempt };
        // An offset into one attempt's output means nothing in another's.
        let is_other_attempt = read.attempt.is_some_and(|attempt| attempt != run.attempt);
        let request = OutputRequest {
            run: Some(run),
            offset: if is_other_attempt { 0 } else { read.offset },
            wait: read.wait && found.is_live,
            placed_at: found.past.placed_at,
            tail: read.tail,
            project: state.project_name(part.workload.project()).to_owned(),
            workload: name.name,
        };
        let output = match self.output_of(state, cluster, &found, &request).await {
            Ok(output) => output,
            // A client that follows the output is told what it has missed, and goes on to the next
            // attempt rather than waiting for a dead node.
            Err(refusal)
                if read.wait
                    && !found.is_live
                    && (!refusal.is_transient() || is_down(state, &found.past)) =>
            {
                Output {
                    offset: request.offset,
                    complete: true,
                    missing: refusal.message,
                    ..Output::default()
                }
            }
            Err(refusal) => return Err(refusal),
        };
        Ok(Answer { output: Some(Output { run: Some(run), ..output }), ..as_of(&state.head) })
    }

    async fn choose_run(
        &self,
        state: &State,
        part: &Found,
        index: u32,
        read: &ReadOutput,
    ) -> Result<FoundRun, Refusal> {
        let latest = part.recent_runs(index).next_back();
        let found = match (read.attempt, latest) {
            (Some(attempt), _) => self.find_run(state, part, index, attempt).await?,
            (None, Some(latest)) if read.previous => match part.recent_runs(index).nth_back(1) {
                Some(previous) => Some(previous),
                None => {
                    let found = self.find_run(state, part, index, latest.past.attempt - 1).await?;
                    found.filter(|found| found.past.attempt < latest.past.attempt)
                }
            },
            (None, latest) => latest,
        };
        let name = part.workload.name();
        found.ok_or_else(|| {
            Refusal::not_found(if part.workload.last_attempt == 0 {
                format!("workload {name} has not run yet; `allot workload why {name}` says why")
            } else {
                format!(
                    "workload {name} has no such pod or attempt; `allot workload describe` shows \
                     the latest"
                )
            })
        })
    }

    async fn output_of(
        &self,
        state: &State,
        cluster: ClusterId,
        found: &FoundRun,
        request: &OutputRequest,
    ) -> Result<Output, Refusal> {
        let PastRun { attempt, node_name, was_lost, .. } = &found.past;
        let mut output = self.fetch_output(state, cluster, &found.past, request).await?;
        if let Some(refusal) = output.refusal.take() {
            return Err(refusal);
        }
        // The run is over, and yet the node has no record of its end.
        if !found.is_live && output.data.is_empty() && !output.complete {
            if *was_lost {
                output.missing =
                    format!("{node_name} was lost, and what it had not yet stored is unknown");
            } else if found.may_have_started {
                return Err(Refusal::not_found(format!(
                    "{node_name} no longer keeps the output of attempt {attempt}; `allot history` \
                     says if it was deleted early"
                )));
            }
            output.complete = true;
        }
        Ok(output)
    }

    /// Asks the run's node, or else another node that can read the copy on shared storage.
    async fn fetch_output(
        &self,
        state: &State,
        cluster: ClusterId,
        run: &PastRun,
        request: &OutputRequest,
    ) -> Result<Output, Refusal> {
        let its_node = state.nodes.get(&run.node);
        let copies_output = |node: &Arc<Node>| node.has_feature(features::SHARED_OUTPUT);
        let can_stand_in = |node: &&Arc<Node>| {
            copies_output(node) && node.cluster == cluster && node.ready && node.id != run.node
        };
        let stand_in = if its_node.is_none_or(copies_output) {
            state.nodes.values().find(can_stand_in)
        } else {
            None
        };
        // A node that is not ready is still worth asking if there is no other.
        let first_choice = its_node.filter(|node| node.ready || stand_in.is_none());
        for node in [first_choice, stand_in].into_iter().flatten() {
            if let Some(output) =
                self.ask_agent(&node.login, subjects::output_requests, request).await
            {
                return Ok(output);
            }
        }
        let name = &run.node_name;
        Err(match its_node {
            Some(_) => Refusal::unavailable(format!(
                "the output is on {name}, whose agent does not answer; try again when it does"
            )),
            None => Refusal::not_found(format!("the output was on {name}, which is deleted")),
        })
    }
}

fn is_down(state: &State, run: &PastRun) -> bool {
    state.nodes.get(&run.node).is_none_or(|node| !node.ready)
}
