//! The questions that involve a node's agent: its own desired set, its pods' secrets, and a pod's output.

use std::{sync::Arc, time::Duration};

use allot_bus_schemas::{
    Answer, EndCause, Output, OutputRequest, PodRun, ReadOutput, Refusal, WorkloadName, features, subjects,
};
use allot_domain::{
    ClusterId, State, WorkloadId,
    access::Sender,
    assets::pod_secrets,
    nodes::Node,
    workloads::{Pod, Workload},
};
use futures_util::StreamExt;
use prost::Message;

use super::{
    Sources, as_of,
    paging::{Cursor, Page},
};
use crate::{feed, past::Cutoff};

/// An agent waits a second at most for output to appear.
const AGENT_PATIENCE: Duration = Duration::from_millis(2_500);

/// What a run starts with is only for the node that holds it, and only until it has started.
pub(super) fn about_to_start<'a>(state: &'a State, sender: &Sender, run: PodRun) -> Result<&'a Workload, Refusal> {
    let is_due =
        |pod: &Pod| Some(pod.node) == sender.node() && pod.attempt == run.attempt && pod.is_held() && !pod.started;
    let workload =
        state.workloads.get(&WorkloadId(run.workload_id)).filter(|own| own.pod(run.index).is_some_and(is_due));
    workload.map(|own| &**own).ok_or_else(|| Refusal::not_found("this node has no such pod to start"))
}

impl Sources {
    pub(super) async fn assignments(
        &self,
        present: &State,
        sender: &Sender,
        mut page: Page,
    ) -> Result<Answer, Refusal> {
        let state = match page.cursor {
            Some(cursor) => {
                self.past.state_at(Cutoff::at(cursor.position, &present.head)?, present).await?.state.clone()
            }
            None => present.clone(),
        };
        let node = sender.node().and_then(|id| state.nodes.get(&id));
        let node = node.ok_or_else(|| Refusal::not_found("this node was not enrolled then; ask for the first page"))?;
        let mut answer = Answer { generation: Some(feed::generation(&state, node)), ..as_of(&state.head) };
        let pods = (0..).zip(state.pods_on(node)).skip(page.start().id as usize);
        let assignments = pods.map(|(place, (workload, pod))| (place, feed::assignment(&state, workload, pod)));
        if let Some(id) = page.fill(&mut answer.assignments, assignments) {
            answer.next_page = Cursor { position: answer.position, id, part: 0 }.token();
            self.past.keep(state.clone());
        }
        Ok(answer)
    }

    pub(super) fn pod_secrets(&self, state: &State, sender: &Sender, run: PodRun) -> Result<Answer, Refusal> {
        let workload = about_to_start(state, sender, run)?;
        Ok(Answer { pod_secrets: Some(pod_secrets(state, &self.vault(), workload, run.index)?), ..as_of(&state.head) })
    }

    pub(super) async fn read_output(
        &self,
        state: &State,
        cluster: ClusterId,
        read: ReadOutput,
    ) -> Result<Answer, Refusal> {
        let workload = state.find_workload(cluster, &WorkloadName { project: read.project, name: read.name })?;
        let name = workload.name();
        if ![0, workload.id().0].contains(&read.workload_id) {
            return Err(Refusal::not_found(format!("that workload was deleted, and another is now called {name}")));
        }
        let first = || Some((state.parts(&workload).next()?, 0));
        let (workload, index) =
            read.pod.map_or_else(first, |number| state.part_with(&workload, number)).ok_or_else(|| {
                Refusal::not_found(format!(
                    "workload {name} has no such pod now; `allot workload describe` shows those that it has"
                ))
            })?;
        let mut runs = workload.earlier_pods.iter().filter(|pod| pod.index == index).chain(workload.pod(index));
        let pod = match read.attempt {
            Some(attempt) => runs.find(|pod| pod.attempt >= attempt),
            None => runs.nth_back(read.previous.into()),
        };
        let pod = pod.ok_or_else(|| match workload.pods.len() {
            0 => Refusal::not_found(format!("workload {name} has not run yet; `allot workload why {name}` says why")),
            _ => Refusal::not_found(format!(
                "workload {name} has no such pod or attempt; `allot workload describe` shows the latest"
            )),
        })?;
        let run = workload.run_of(pod);
        let offset = if read.attempt.is_none_or(|attempt| attempt == run.attempt) { read.offset } else { 0 };
        let request = OutputRequest {
            run: Some(run),
            offset,
            wait: read.wait && pod.is_live(),
            placed_at: pod.placed_at,
            tail: read.tail,
            project: state.project_name(workload.project()).to_owned(),
            workload: name.to_owned(),
        };
        let mut output = self.fetch_output(state, cluster, pod, &request).await?;
        if let Some(refusal) = output.refusal.take() {
            return Err(refusal);
        }
        output.run = Some(run);
        if let Some(end) = pod.end.as_ref().filter(|_| output.data.is_empty() && !output.complete) {
            if pod.started && end.cause() != EndCause::Lost {
                return Err(Refusal::not_found(format!(
                    "{} no longer keeps the output of attempt {}",
                    pod.node_name, run.attempt
                )));
            }
            output.complete = true;
        }
        Ok(Answer { output: Some(output), ..as_of(&state.head) })
    }

    /// From the pod's node, or else from the copy on shared storage by way of another.
    async fn fetch_output(
        &self,
        state: &State,
        cluster: ClusterId,
        pod: &Pod,
        request: &OutputRequest,
    ) -> Result<Output, Refusal> {
        let own = state.nodes.get(&pod.node);
        let copies = |node: &&Arc<Node>| node.has_feature(features::SHARED_OUTPUT);
        let other = || {
            state
                .nodes
                .values()
                .filter(copies)
                .find(|node| node.cluster == cluster && node.ready && node.id != pod.node)
        };
        let other = own.is_none_or(|own| copies(&own)).then(other).flatten();
        for node in own.filter(|own| own.ready || other.is_none()).into_iter().chain(other) {
            if let Some(output) = self.ask_agent(&node.login, subjects::output_requests, request).await {
                return Ok(output);
            }
        }
        let name = &pod.node_name;
        Err(match own {
            Some(_) => Refusal::unavailable(format!(
                "the output is on {name}, whose agent does not answer; try again when it does"
            )),
            None => Refusal::not_found(format!("the output was on {name}, which is deleted")),
        })
    }

    /// The answer comes on a subject that only this agent may publish to.
    pub(super) async fn ask_agent<R: Message + Default>(
        &self,
        login: &str,
        subject: fn(&str) -> String,
        request: &impl Message,
    ) -> Option<R> {
        let public = &self.bus.public;
        let inbox = public.new_inbox();
        let reply = subjects::answer(login, inbox.rsplit('.').next()?);
        let mut answers = public.subscribe(reply.clone()).await.ok()?;
        public.publish_with_reply(subject(login), reply, request.encode_to_vec().into()).await.ok()?;
        let answer = tokio::time::timeout(AGENT_PATIENCE, answers.next()).await.ok()??;
        R::decode(answer.payload).ok().filter(|_| answer.status.is_none())
    }
}
