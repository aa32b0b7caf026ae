//! The questions that a node's agent asks about its own pods, and asking an agent in turn.

use std::time::Duration;

use allot_bus_schemas::{Answer, PodRun, Refusal, subjects};
use allot_domain::{
    State, WorkloadId,
    access::Sender,
    assets::pod_secrets,
    heartbeats,
    workloads::{Pod, Workload},
};
use allot_event_log::past::Cutoff;
use futures_util::StreamExt;
use prost::Message;

use super::{
    Sources, as_of,
    paging::{Cursor, Page},
};
use crate::feed;

/// An agent waits a second at most for output to appear.
const AGENT_TIMEOUT: Duration = Duration::from_millis(2_500);

/// What a run starts with is only for the node that holds it, and only until it has started.
pub(super) fn about_to_start<'a>(
    state: &'a State,
    sender: &Sender,
    run: PodRun,
) -> Result<&'a Workload, Refusal> {
    let is_due = |pod: &Pod| {
        Some(pod.node) == sender.node()
            && pod.attempt == run.attempt
            && pod.is_held()
            && !pod.started
    };
    let workload = state
        .workloads
        .get(&WorkloadId(run.workload_id))
        .filter(|own| own.pod(run.index).is_some_and(is_due));
    workload
        .map(|own| &**own)
        .ok_or_else(|| Refusal::not_found("this node has no such pod to start"))
}

impl Sources {
    pub(super) async fn assignments(
        &self,
        present: &State,
        sender: &Sender,
        mut page: Page,
    ) -> Result<Answer, Refusal> {
        let state = match page.cursor {
            Some(cursor) => self
                .past
                .state_at(Cutoff::at(cursor.position, &present.head)?, present)
                .await?
                .state
                .clone(),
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
            pods.map(|(place, (workload, pod))| (place, feed::assignment(&state, workload, pod)));
        if let Some(id) = page.fill(&mut answer.assignments, assignments) {
            answer.next_page = Cursor { position: answer.position, id, part: 0 }.token();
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
        public
            .publish_with_reply(subject(login), reply, request.encode_to_vec().into())
            .await
            .ok()?;
        let answer = tokio::time::timeout(AGENT_TIMEOUT, answers.next()).await.ok()??;
        R::decode(answer.payload).ok().filter(|_| answer.status.is_none())
    }
}
