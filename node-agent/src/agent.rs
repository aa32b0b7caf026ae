//! The agent's loop: it feeds the reconciler what happens, and carries out what it decides.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use allot_bus_schemas::{
    Answer, Assignment, EndCause, ErrorCode, GetAssignments, Heartbeat, HeartbeatReply, Inventory,
    Output, OutputRequest, Placements, PodEnd, PodReport, PodStatus, Refusal, Tunnel, TunnelReply,
    action,
    limits::{HEARTBEAT_MS, SAMPLE_MS},
    question,
    subjects::{self, Format, Verb},
};
use allot_client::{Client, ConfigFile, new_command, trace, tunnel::Entrance};
use anyhow::Context;
use futures_util::StreamExt;
use prost::Message;
use tokio::{
    sync::{Semaphore, mpsc, oneshot, watch},
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::Span;

use crate::{
    Node, lock,
    node::Supplies,
    pods::watch::Progress,
    reconcile::{Effect, Reconciler, RunKey},
    tunnels::{self, Destination},
};

const REPORTS_PER_COMMAND: usize = 200;
const OUTPUT_READS_AT_ONCE: usize = 512;

/// Only an end frees anything, so other news waits this long to share a commit with more.
const GATHER_REPORTS: Duration = Duration::from_millis(20);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(1);

/// On a hollow node, a pod with this command completes at once. There is no such program.
pub const HOLLOW_EXIT: &str = "exit";

/// What becomes of the pods that are placed on the node.
#[derive(Clone)]
pub enum Runtime {
    Host(Arc<Node>),
    /// Every pod is reported as running, and nothing is started. For load tests.
    Hollow(Arc<Inventory>),
}

enum Input {
    Pod(RunKey, Progress),
    WholeSet(Option<Box<Answer>>),
    /// The reports that were taken, and whether the inventory has yet to be.
    Reported(Vec<(RunKey, PodReport)>, bool),
    Heartbeat(HeartbeatReply),
}

struct Stop {
    signal: oneshot::Sender<()>,
    /// Each of the gateway's tunnels to the run holds a receiver.
    requests: watch::Sender<()>,
}

struct Agent {
    client: Client,
    runtime: Runtime,
    reconciler: Reconciler,
    /// Each task sends a bounded number of inputs, and there is at most one for each pod and each request in flight.
    inputs: mpsc::UnboundedSender<Input>,
    /// Of the runs that have not been told to stop.
    stops: BTreeMap<RunKey, Stop>,
    inventory: watch::Receiver<Inventory>,
    inventory_due: bool,
    fetching: bool,
    reporting: bool,
    /// While reports wait for others.
    gathering_until: Option<Instant>,
}

/// Returns only with an error that waiting cannot mend, such as a login that the cluster does not know.
pub async fn run(config: ConfigFile, runtime: Runtime) -> anyhow::Result<()> {
    let client = persist(|| Client::connect(config.clone())).await?;
    let mut feed = client.nats().subscribe(subjects::placements(client.login())).await?;
    let mut output_requests =
        client.nats().subscribe(subjects::output_requests(client.login())).await?;
    let mut tunnel_requests =
        client.nats().subscribe(subjects::tunnel_requests(client.login())).await?;
    let (inputs, mut inbox) = mpsc::unbounded_channel();
    let (reconciler, stops) = Default::default();
    let mut inventory = match &runtime {
        Runtime::Host(node) => node.inventory(),
        Runtime::Hollow(inventory) => watch::channel(Inventory::clone(inventory)).1,
    };
    let report = new_command([action::Kind::ReportNode(inventory.borrow_and_update().clone())]);
    let (mut changes, (inventory_due, fetching, reporting)) =
        (inventory.clone(), Default::default());
    let mut agent = Agent {
        client: client.clone(),
        runtime,
        reconciler,
        inputs,
        stops,
        inventory,
        inventory_due,
        fetching,
        reporting,
        gathering_until: None,
    };
    if let Runtime::Host(node) = agent.runtime.clone() {
        for key in node.adopted() {
            agent.reconciler.adopt(key);
            agent.take_up(key, None);
        }
        tokio::spawn(send_samples(client.clone(), node.clone()));
        tokio::spawn(node.clone().keep_up(client.clone()));
        tokio::spawn(node.keep_watch());
    }
    persist(|| client.send(&report)).await?;

    let output_reads = Arc::new(Semaphore::new(OUTPUT_READS_AT_ONCE));
    let tunnels = [tunnels::MAX_TUNNELS; 2].map(|most| Arc::new(Semaphore::new(most)));
    loop {
        agent.act();
        tokio::select! {
            message = feed.next() => {
                let payload = message.context("the bus closed the placement feed")?.payload;
                Placements::decode(payload).into_iter().for_each(|change| agent.reconciler.take_change(change));
            }
            Some(message) = output_requests.next() => agent.serve_output(message, &output_reads),
            Some(message) = tunnel_requests.next() => agent.take_tunnel(message, &tunnels),
            Ok(()) = changes.changed() => {}
            () = sleep_until(agent.gathering_until.unwrap_or_else(Instant::now)), if agent.gathering_until.is_some() => {}
            Some(input) = inbox.recv() => {
                agent.take(input);
                while let Ok(input) = inbox.try_recv() {
                    agent.take(input);
                }
            }
        }
    }
}

fn may_pass(refusal: &Refusal) -> bool {
    refusal.is_transient() || refusal.code() == ErrorCode::NoSpace
}

/// Tries again for as long as the refusal may pass, and so waits out an outage of the cluster.
pub(crate) async fn persist<T, F: Future<Output = Result<T, Refusal>>>(
    attempt: impl Fn() -> F,
) -> Result<T, Refusal> {
    loop {
        match attempt().await {
            Err(refusal) if refusal.is_transient() => tracing::warn!("still trying: {refusal}"),
            // The client does not wait for this one by itself.
            Err(refusal) if may_pass(&refusal) => {
                drop(pause_if_refused::<T>("go on", Err(refusal)).await)
            }
            outcome => return outcome,
        }
    }
}

impl Agent {
    fn take(&mut self, input: Input) {
        match input {
            Input::Pod(key, Progress::Stands { started, status }) => {
                self.reconciler.progressed(key, started, status)
            }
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
                self.reconciler
                    .take_whole_set(answer.generation.unwrap_or_default(), answer.assignments);
            }
            Input::Reported(reports, inventory_due) => {
                (self.reporting, self.inventory_due) = (false, inventory_due);
                reports.iter().for_each(|(key, report)| self.reconciler.acknowledge(*key, report));
            }
            Input::Heartbeat(reply) => self.reconciler.take_heartbeat(&reply),
        }
    }

    fn act(&mut self) {
        for effect in self.reconciler.effects() {
            match effect {
                Effect::Run(key, assignment) => self.take_up(key, Some(*assignment)),
                Effect::Stop(key) => self.stop(key),
                Effect::Regroup(key, gang) => {
                    if let (Runtime::Host(node), Some(stop)) =
                        (self.runtime.clone(), self.stops.get(&key))
                    {
                        let run = stop.requests.subscribe();
                        tokio::spawn(async move {
                            node.regroup(key, *gang, || run.has_changed().is_err()).await
                        });
                    }
                }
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
        if !self.reporting {
            self.report(client);
        }
    }

    /// The inventory goes first, so that a pod that its GPU's fault has ended is not taken to have failed.
    fn report(&mut self, client: Client) {
        let due = self.reconciler.restate_if_in_doubt()
            || self.inventory_due
            || self.inventory.has_changed().unwrap_or(false);
        let inventory = due.then(|| {
            new_command([action::Kind::ReportNode(self.inventory.borrow_and_update().clone())])
        });
        let reports: Vec<_> = self.reconciler.reports().take(REPORTS_PER_COMMAND).collect();
        let gathering_until =
            self.gathering_until.take().unwrap_or_else(|| Instant::now() + GATHER_REPORTS);
        if inventory.is_none() && reports.is_empty() {
            return;
        }
        if inventory.is_none()
            && reports.iter().all(|(_, own)| own.end.is_none())
            && Instant::now() < gathering_until
        {
            self.gathering_until = Some(gathering_until);
            return;
        }
        self.reporting = true;
        self.spawn(async move {
            if let Some(inventory) = inventory {
                let outcome = client.send(&inventory).await;
                let may_pass = outcome.as_ref().is_err_and(may_pass);
                if pause_if_refused("report its node", outcome).await.is_none() && may_pass {
                    return Input::Reported(Vec::new(), true);
                }
            }
            let command = new_command(
                reports.iter().map(|(_, report)| action::Kind::ReportPod(report.clone())),
            );
            let taken = reports.is_empty()
                || pause_if_refused("report", client.send(&command).await).await.is_some();
            Input::Reported(if taken { reports } else { Vec::new() }, false)
        });
    }

    fn spawn(&self, task: impl Future<Output = Input> + Send + 'static) {
        let inputs = self.inputs.clone();
        tokio::spawn(async move { inputs.send(task.await).ok() });
    }

    fn take_up(&mut self, key: RunKey, assignment: Option<Assignment>) {
        let (signal, mut stopped) = oneshot::channel();
        self.stops.insert(key, Stop { signal, requests: watch::Sender::default() });
        let (runtime, inputs, client) =
            (self.runtime.clone(), self.inputs.clone(), self.client.clone());
        let starting = Mutex::new(assignment.as_ref().and_then(trace_start));
        let tell = move |progress| {
            lock(&starting)
                .take_if(|_| !matches!(progress, Progress::Stands { started: false, .. }));
            drop(inputs.send(Input::Pod(key, progress)))
        };
        let ended = |cause: EndCause, exit_code| {
            Progress::Ended(PodEnd { cause: cause.into(), exit_code, ..PodEnd::default() })
        };
        match runtime {
            Runtime::Host(node) => tokio::spawn(async move {
                let notify = |notice| {
                    tell(Progress::Stands {
                        started: false,
                        status: PodStatus { notice: Some(notice), ..PodStatus::default() },
                    })
                };
                let gather = async {
                    match &assignment {
                        Some(assignment) => {
                            node.gather_supplies(&client, key, assignment, &notify).await
                        }
                        None => Ok(Supplies::default()),
                    }
                };
                tokio::select! {
                    biased;
                    supplies = gather => node.run(key, assignment, supplies, stopped, tell).await,
                    _ = &mut stopped => tell(ended(EndCause::Interrupted, None)),
                }
            }),
            Runtime::Hollow(_) => {
                tell(Progress::Stands { started: true, status: PodStatus::default() });
                if assignment
                    .and_then(|own| own.spec)
                    .is_some_and(|spec| spec.command == [HOLLOW_EXIT])
                {
                    return tell(ended(EndCause::Exited, Some(0)));
                }
                tokio::spawn(async move {
                    stopped.await.ok();
                    tell(ended(EndCause::Interrupted, None));
                })
            }
        };
    }

    /// The gateway hears of it too. It then sends no more requests, and ends its tunnel after the last.
    fn stop(&mut self, key: RunKey) {
        let Some(Stop { signal, requests }) = self.stops.remove(&key) else { return };
        match self.reconciler.drain_seconds(key) {
            0 => drop(signal.send(())),
            seconds => drop(tokio::spawn(async move {
                timeout(Duration::from_secs(seconds.into()), requests.closed()).await.ok();
                signal.send(()).ok();
            })),
        }
    }

    /// `turns` are the visitors', and the gateway's.
    fn take_tunnel(&self, message: async_nats::Message, turns: &[Arc<Semaphore>; 2]) {
        let (Some(reply), Ok(terms)) = (message.reply, Tunnel::decode(message.payload)) else {
            return;
        };
        let (key, is_gateway) =
            ((terms.placed_at, terms.run.unwrap_or_default()), terms.login == subjects::GATEWAY);
        let admitted = (|| {
            let Runtime::Host(node) = &self.runtime else {
                return Err(Refusal::conflict("a hollow node runs nothing to enter"));
            };
            let stopping = || Refusal::not_found("the pod is stopping");
            let request = is_gateway
                .then(|| {
                    self.stops.get(&key).map(|stop| stop.requests.subscribe()).ok_or_else(stopping)
                })
                .transpose()?;
            let turn = turns[usize::from(is_gateway)].clone().try_acquire_owned();
            Ok((
                node.clone(),
                request,
                turn.map_err(|_| {
                    Refusal::busy("its node has too many tunnels; close some, and try again")
                })?,
            ))
        })();
        let client = self.client.clone();
        tokio::spawn(async move {
            let opened = async {
                let (node, request, turn) = admitted?;
                let destination = match terms.files {
                    Some(_) => Destination::Files(Box::new(node.find_files(terms.clone()).await?)),
                    None => Destination::Pod(node.folder(key)),
                };
                Ok::<_, Refusal>((
                    (destination, request, turn),
                    Entrance::new(&client, &terms).await?,
                ))
            };
            let opened = opened.await;
            let answer = TunnelReply { refusal: opened.as_ref().err().cloned() };
            client.nats().publish(reply, answer.encode_to_vec().into()).await.ok();
            if let Ok(((destination, _request, _turn), entrance)) = opened {
                tunnels::serve(&client, entrance, terms, destination).await;
            }
        });
    }

    /// A request that finds no free turn goes unanswered, and is asked again.
    fn serve_output(&self, message: async_nats::Message, turns: &Arc<Semaphore>) {
        let (Ok(turn), Ok(request)) =
            (turns.clone().try_acquire_owned(), OutputRequest::decode(message.payload))
        else {
            return;
        };
        let Some(reply) = message.reply else { return };
        let (client, runtime) = (self.client.clone(), self.runtime.clone());
        tokio::spawn(async move {
            let output = match runtime {
                Runtime::Host(node) => node.read_output(request).await,
                Runtime::Hollow(_) => {
                    sleep(Duration::from_secs(request.wait.into())).await;
                    Output { offset: request.offset, complete: !request.wait, ..Output::default() }
                }
            };
            client.nats().publish(reply, output.encode_to_vec().into()).await.ok();
            drop(turn);
        });
    }
}

/// The span lasts until the pod's program has started, or the pod has ended.
fn trace_start(pod: &Assignment) -> Option<Span> {
    let parent = Some(pod.trace_parent.as_str())
        .filter(|own| !own.is_empty() && !pod.started && !pod.stop)?;
    let span = tracing::info_span!(
        "start pod",
        workload = pod.workload,
        pod = pod.pod_number,
        node = pod.node
    );
    trace::adopt(&span, Some(parent)).map(|_| span)
}

async fn pause_if_refused<T>(attempt: &str, outcome: Result<T, Refusal>) -> Option<T> {
    if let Err(refusal) = &outcome {
        tracing::warn!("the agent cannot {attempt}: {refusal}");
        sleep(PAUSE_AFTER_REFUSAL).await;
    }
    outcome.ok()
}

async fn send_heartbeats(client: Client, inputs: mpsc::UnboundedSender<Input>) {
    let payload = Heartbeat { pid: std::process::id(), version: allot_bus_schemas::VERSION.into() }
        .encode_to_vec();
    let interval = Duration::from_millis(HEARTBEAT_MS);
    let mut last_refusal = None;
    while !inputs.is_closed() {
        let (sent, mut pause) = (Instant::now(), interval);
        if let Ok(reply) = client
            .request::<HeartbeatReply>(Verb::Heartbeat, payload.clone().into(), interval)
            .await
        {
            if let Some(refusal) = reply.refusal.as_ref().filter(|_| reply.refusal != last_refusal)
            {
                tracing::error!("the cluster refuses this node: {refusal}");
            }
            last_refusal.clone_from(&reply.refusal);
            pause = pause.max(Duration::from_millis(reply.interval_ms));
            inputs.send(Input::Heartbeat(reply)).ok();
        }
        sleep(pause.saturating_sub(sent.elapsed())).await;
    }
}

/// One that is lost leaves a gap. None is sent without a connection, on which they would wait and arrive as news.
async fn send_samples(client: Client, node: Arc<Node>) {
    let (subject, mut earlier) =
        (subjects::request(client.login(), Verb::Sample, Format::Protobuf), Default::default());
    loop {
        let sample;
        (sample, earlier) = node.sample(earlier).await;
        if client.is_connected() {
            client.nats().publish(subject.clone(), sample.encode_to_vec().into()).await.ok();
        }
        sleep(Duration::from_millis(SAMPLE_MS)).await;
    }
}
