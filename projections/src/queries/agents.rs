//! Answers an agent's questions about its own pods, and sends requests to agents.

use std::time::Duration;

use allot_bus_schemas::{Answer, PodRun, Refusal, subjects};
use allot_domain::{
    State, WorkloadId,
    access::Sender,
    assets::pod_secrets,
    heartbeats,
    workloads::{Pod, Workload},
};
use futures_util::StreamExt;
use prost::Message;

use super::{
    Sources, as_of,
    paging::{Page, next_page_token},
};
use crate::feed;

/// An agent may wait one second for output to appear before it answers, so this must be longer.
const AGENT_TIMEOUT: Duration = Duration::from_millis(2_500);

/// Returns the run's workload, provided that the sender is the node that has yet to start the run.
///
/// A run is one attempt of one pod. This check guards its secrets, its uploaded code and its
/// previous attempt's files, which nobody needs once the run has started.
pub(super) fn about_to_start<'a>(
    state: &'a State,
    sender: &Sender,
    run: PodRun,
) -> Result<&'a Workload, Refusal> {
    let awaits_start_there = |pod: &Pod| {
        Some(pod.node) == sender.node()
            && pod.attempt == run.attempt
            && pod.is_charged()
            && !pod.started
    };
    match state.workloads.get(&WorkloadId(run.workload_id)) {
        Some(workload) if workload.pod(run.index).is_some_and(awaits_start_there) => Ok(workload),
        _ => Err(Refusal::not_found("this node has no such pod to start")),
    }
}

impl Sources {
    pub(super) async fn assignments(
        &self,
        present: &State,
        sender: &Sender,
        mut page: Page,
    ) -> Result<Answer, Refusal> {
        let state = match page.cursor {
            Some(_) => self.state_for(present, None, page).await?.state.clone(),
            None => present.clone(),
        };
        let node = sender.node().and_then(|id| state.nodes.get(&id));
        let node = node.ok_or_else(|| {
            Refusal::not_found("this node was not enrolled then; ask for the first page")
        })?;
        let mut answer =
            Answer { generation: Some(heartbeats::generation(&state, node)), ..as_of(&state.head) };
        let pods = (0..).zip(state.pods_on(node)).skip(page.start().id as usize);
        let assignments =
            pods.map(|(index, (workload, pod))| (index, feed::assignment(&state, workload, pod)));
        let next = page.fill(&mut answer.assignments, assignments);
        answer.next_page = next_page_token(answer.position, next);
        if next.is_some() {
            self.past.keep(state.clone());
        }
        Ok(answer)
    }

    pub(super) fn pod_secrets(
        &self,
        state: &State,
        sender: &Sender,
        run: PodRun,
    ) -> Result<Answer, Refusal> {
        let workload = about_to_start(state, sender, run)?;
        Ok(Answer {
            pod_secrets: Some(pod_secrets(state, &self.vault(), workload, run.index)?),
            ..as_of(&state.head)
        })
    }

    /// Sends a request to an agent, and returns `None` if it does not answer in time.
    ///
    /// The answer comes on a subject that only this agent may publish to, so no other can forge it.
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
        public
            .publish_with_reply(subject(login), reply, request.encode_to_vec().into())
            .await
            .ok()?;
        let answer = tokio::time::timeout(AGENT_TIMEOUT, answers.next()).await.ok()??;
        // A message with a status comes from the bus itself, and says that nobody is listening.
        if answer.status.is_some() {
            return None;
        }
        R::decode(answer.payload).ok()
    }
}
