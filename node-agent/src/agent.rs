//! The agent's loop: it feeds the reconciler what happens, and carries out what it decides.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use allot_bus_schemas::{
    Answer, EndCause, GetAssignments, Heartbeat, HeartbeatReply, Inventory, Output, OutputRequest, Placements, PodEnd,
    PodReport, Refusal, action,
    limits::HEARTBEAT_MS,
    question,
    subjects::{self, Verb},
};
use allot_client::{Client, ConfigFile, new_command};
use anyhow::Context;
use futures_util::StreamExt;
use prost::Message;
use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    time::sleep,
};

use crate::{
    Pods,
    host::Progress,
    reconcile::{Effect, Reconciler, RunKey},
};

const REPORTS_PER_COMMAND: usize = 200;
const OUTPUT_READS_AT_ONCE: usize = 512;
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(1);

/// What becomes of the pods that are placed on the node.
#[derive(Clone)]
pub enum Runtime {
    Host(Pods),
    /// Every pod is reported as running, and nothing is started. For load tests.
    Hollow,
}

enum Input {
    Pod(RunKey, Progress),
    WholeSet(Option<Box<Answer>>),
    /// The reports, if they were taken.
    Reported(Vec<(RunKey, PodReport)>),
    Heartbeat(HeartbeatReply),
}

struct Agent {
    client: Client,
    runtime: Runtime,
    reconciler: Reconciler,
    /// Each task sends a bounded number of inputs, and there is at most one for each pod and each request in flight.
    inputs: mpsc::UnboundedSender<Input>,
    stops: BTreeMap<RunKey, oneshot::Sender<()>>,
    fetching: bool,
    reporting: bool,
}

/// Returns only with an error that waiting cannot mend, such as a login that the cluster does not know.
pub async fn run(config: ConfigFile, inventory: Inventory, runtime: Runtime) -> anyhow::Result<()> {
    let client = persist(|| Client::connect(config.clone())).await?;
    let mut feed = client.nats().subscribe(subjects::placements(client.login())).await?;
    let mut output_requests = client.nats().subscribe(subjects::output_requests(client.login())).await?;
    let (inputs, mut inbox) = mpsc::unbounded_channel();
    let (reconciler, stops) = Default::default();
    let mut agent =
        Agent { client: client.clone(), runtime, reconciler, inputs, stops, fetching: false, reporting: false };
    if let Runtime::Host(pods) = agent.runtime.clone() {
        for key in pods.unfinished()? {
            agent.reconciler.adopt(key);
            agent.take_up(key, None);
        }
    }
    let report = new_command([action::Kind::ReportNode(inventory)]);
    persist(|| client.send(&report)).await?;

    let output_reads = Arc::new(Semaphore::new(OUTPUT_READS_AT_ONCE));
    loop {
        agent.act();
        tokio::select! {
            message = feed.next() => {
                let payload = message.context("the bus closed the placement feed")?.payload;
                Placements::decode(payload).into_iter().for_each(|change| agent.reconciler.take_change(change));
            }
            Some(message) = output_requests.next() => agent.serve_output(message, &output_reads),
            Some(input) = inbox.recv() => {
                agent.take(input);
                while let Ok(input) = inbox.try_recv() {
                    agent.take(input);
                }
            }
        }
    }
}

async fn persist<T, F: Future<Output = Result<T, Refusal>>>(attempt: impl Fn() -> F) -> Result<T, Refusal> {
    loop {
        match attempt().await {
            Err(refusal) if refusal.is_transient() => tracing::warn!("still trying: {refusal}"),
            outcome => return outcome,
        }
    }
}

impl Agent {
    fn take(&mut self, input: Input) {
        match input {
            Input::Pod(key, Progress::Started) => self.reconciler.started(key),
            Input::Pod(key, Progress::Ended(end)) => {
                self.stops.remove(&key);
                self.reconciler.ended(key, end);
            }
            Input::WholeSet(answer) => {
                self.fetching = false;
                let Some(answer) = answer else { return };
                if !self.reconciler.has_a_set() {
                    tokio::spawn(send_heartbeats(self.client.clone(), self.inputs.clone()));
                }
                self.reconciler.take_whole_set(answer.generation.unwrap_or_default(), answer.assignments);
            }
            Input::Reported(reports) => {
                self.reporting = false;
                reports.iter().for_each(|(key, report)| self.reconciler.acknowledge(*key, report));
            }
            Input::Heartbeat(reply) => {
                reply.generation.into_iter().for_each(|generation| self.reconciler.hear_of(generation))
            }
        }
    }

    fn act(&mut self) {
        for effect in self.reconciler.effects() {
            match effect {
                Effect::Run(key, assignment) => self.take_up(key, Some(*assignment)),
                Effect::Stop(key) => drop(self.stops.remove(&key).map(|stop| stop.send(()))),
            }
        }
        let client = self.client.clone();
        if self.reconciler.needs_whole_set() && !std::mem::replace(&mut self.fetching, true) {
            let client = client.clone();
            self.spawn(async move {
                let answer = client.ask_all(question::Kind::Assignments(GetAssignments {})).await;
                Input::WholeSet(pause_if_refused("fetch its pods", answer).await.map(Box::new))
            });
        }
        let reports: Vec<_> =
            self.reconciler.reports().take(if self.reporting { 0 } else { REPORTS_PER_COMMAND }).collect();
        if !reports.is_empty() {
            self.reporting = true;
            self.spawn(async move {
                let command = new_command(reports.iter().map(|(_, report)| action::Kind::ReportPod(report.clone())));
                let taken = pause_if_refused("report", client.send(&command).await).await;
                Input::Reported(taken.map(|_| reports).unwrap_or_default())
            });
        }
    }

    fn spawn(&self, task: impl Future<Output = Input> + Send + 'static) {
        let inputs = self.inputs.clone();
        tokio::spawn(async move { inputs.send(task.await).ok() });
    }

    fn take_up(&mut self, key: RunKey, assignment: Option<allot_bus_schemas::Assignment>) {
        let (stop, stopped) = oneshot::channel();
        self.stops.insert(key, stop);
        let (runtime, inputs) = (self.runtime.clone(), self.inputs.clone());
        let tell = move |progress| drop(inputs.send(Input::Pod(key, progress)));
        tokio::spawn(async move {
            match runtime {
                Runtime::Host(pods) => pods.run(key, assignment, stopped, tell).await,
                Runtime::Hollow => {
                    tell(Progress::Started);
                    stopped.await.ok();
                    tell(Progress::Ended(PodEnd { cause: EndCause::Interrupted.into(), ..PodEnd::default() }));
                }
            }
        });
    }

    /// A request that finds no free turn goes unanswered, and is asked again.
    fn serve_output(&self, message: async_nats::Message, turns: &Arc<Semaphore>) {
        let (Ok(turn), Ok(request)) = (turns.clone().try_acquire_owned(), OutputRequest::decode(message.payload))
        else {
            return;
        };
        let Some(reply) = message.reply else { return };
        let (client, runtime) = (self.client.clone(), self.runtime.clone());
        tokio::spawn(async move {
            let output = match runtime {
                Runtime::Host(pods) => pods.read_output(&request).await,
                Runtime::Hollow => {
                    sleep(Duration::from_secs(request.wait.into())).await;
                    Output { offset: request.offset, complete: !request.wait, ..Output::default() }
                }
            };
            client.nats().publish(reply, output.encode_to_vec().into()).await.ok();
            drop(turn);
        });
    }
}

async fn pause_if_refused<T>(attempt: &str, outcome: Result<T, Refusal>) -> Option<T> {
    if let Err(refusal) = &outcome {
        tracing::warn!("the agent cannot {attempt}, and will try again: {refusal}");
        sleep(PAUSE_AFTER_REFUSAL).await;
    }
    outcome.ok()
}

async fn send_heartbeats(client: Client, inputs: mpsc::UnboundedSender<Input>) {
    let payload = Heartbeat { pid: std::process::id() }.encode_to_vec();
    let interval = Duration::from_millis(HEARTBEAT_MS);
    let mut last_refusal = None;
    while !inputs.is_closed() {
        let next = sleep(interval);
        if let Ok(reply) = client.request::<HeartbeatReply>(Verb::Heartbeat, payload.clone().into(), interval).await {
            if let Some(refusal) = reply.refusal.as_ref().filter(|_| reply.refusal != last_refusal) {
                tracing::error!("the cluster refuses this node: {refusal}");
            }
            last_refusal.clone_from(&reply.refusal);
            inputs.send(Input::Heartbeat(reply)).ok();
        }
        next.await;
    }
}
