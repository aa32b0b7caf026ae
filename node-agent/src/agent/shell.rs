//! The async shell around [`Agent`]: it connects the state machine to the bus, the clock and the
//! node. It decides nothing about the order or the timing of the state machine's messages.

use std::{sync::Arc, time::Duration};

use allot_bus_schemas::{
    GetAssignments, Heartbeat, Inventory, NodeSample, Placements, VERSION,
    limits::SAMPLE_MS,
    question,
    subjects::{self, Format, Verb},
};
use allot_client::{Client, ConfigFile, new_command};
use anyhow::Context;
use futures_util::{StreamExt, future::BoxFuture};
use prost::Message;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until},
};

use super::{
    Agent, Effect, Input,
    hollow::HollowNode,
    inbound::Inbound,
    retry::{persist, random_seed},
    runs::{Runs, Runtime},
};
use crate::Node;

/// Runs the agent. This returns only with an error that waiting cannot fix, such as a login (the
/// node's public key) that the cluster does not know.
///
/// The future is boxed so that it is compiled with this crate, and not with the command line.
pub fn run(config: ConfigFile, runtime: Runtime) -> BoxFuture<'static, anyhow::Result<()>> {
    Box::pin(connect_and_serve(config, runtime))
}

async fn connect_and_serve(config: ConfigFile, runtime: Runtime) -> anyhow::Result<()> {
    let client = persist(|| Client::connect(config.clone())).await?;
    let nats = client.nats();
    let mut feed = nats.subscribe(subjects::placements(client.login())).await?;
    let mut output_requests = nats.subscribe(subjects::output_requests(client.login())).await?;
    let mut tunnel_requests = nats.subscribe(subjects::tunnel_requests(client.login())).await?;

    // The channel needs no bound, because its only senders are one task for each pod and one for
    // each request in flight, and the loop empties it at every turn.
    let (inputs, mut inbox) = mpsc::unbounded_channel();
    let inbound = Inbound::new(client.clone(), runtime.clone());
    let mut runs = Runs::new(client.clone(), runtime.clone(), inputs.clone());
    let mut inventory = runtime.inventory();
    let first_inventory = inventory.borrow_and_update().clone();
    let mut agent = Agent::new(first_inventory, runs.adopt_existing(), random_seed());
    spawn_background_tasks(&client, runtime);

    let origin = Instant::now();
    let now_ms = || origin.elapsed().as_millis() as u64;
    // Waiting on a receiver marks its value as seen, so the loop waits on a second one.
    let mut inventory_changes = inventory.clone();
    loop {
        // This comes after the inbox has been emptied, so that the state machine never reports the
        // end of a run ahead of an inventory that was published before it.
        if let Some(inventory) = changed_inventory(&mut inventory) {
            agent.handle(now_ms(), Input::Inventory(Box::new(inventory)))?;
        }
        for effect in agent.poll(now_ms()) {
            carry_out(effect, &client, &mut runs, &inputs);
        }
        let wake_at = agent.wake_at_ms().map(|time_ms| origin + Duration::from_millis(time_ms));

        tokio::select! {
            message = feed.next() => {
                let message = message.context("the bus closed the placement feed")?;
                // An unreadable change is treated as a lost one, which the next message reveals.
                if let Ok(change) = Placements::decode(message.payload) {
                    agent.handle(now_ms(), Input::Placements(change))?;
                }
            }
            Some(first) = inbox.recv() => {
                let mut next = Some(first);
                while let Some(input) = next {
                    if let Input::RunEnded { key, .. } = &input {
                        runs.forget(*key);
                    }
                    agent.handle(now_ms(), input)?;
                    next = inbox.try_recv().ok();
                }
            }
            Some(message) = output_requests.next() => inbound.serve_output(message),
            Some(message) = tunnel_requests.next() => inbound.serve_tunnel(message, &runs),
            Ok(()) = inventory_changes.changed() => {}
            () = sleep_until(wake_at.unwrap_or(origin)), if wake_at.is_some() => {}
        }
    }
}

fn changed_inventory(inventory: &mut watch::Receiver<Inventory>) -> Option<Inventory> {
    match inventory.has_changed() {
        Ok(true) => Some(inventory.borrow_and_update().clone()),
        // A hollow (simulated) node's inventory has no sender, and never changes.
        Ok(false) | Err(_) => None,
    }
}

fn carry_out(
    effect: Effect,
    client: &Client,
    runs: &mut Runs,
    inputs: &mpsc::UnboundedSender<Input>,
) {
    let client = client.clone();
    match effect {
        Effect::Run(effect) => runs.carry_out(effect),
        Effect::FetchAssignments => spawn_request(inputs, async move {
            let answer = client.ask_all(question::Kind::Assignments(GetAssignments {})).await;
            Input::FetchOutcome(answer.map(Box::new))
        }),
        Effect::Report(actions) => spawn_request(inputs, async move {
            let reply = client.send(&new_command(actions)).await;
            Input::ReportOutcome(reply.map(|_| ()))
        }),
        Effect::Heartbeat { timeout_ms } => spawn_request(inputs, async move {
            let heartbeat = Heartbeat { pid: std::process::id(), version: VERSION.into() };
            let payload = heartbeat.encode_to_vec().into();
            let timeout = Duration::from_millis(timeout_ms);
            Input::HeartbeatOutcome(client.request(Verb::Heartbeat, payload, timeout).await.ok())
        }),
    }
}

/// Runs a request in a task of its own, and passes its outcome to the loop.
fn spawn_request(
    inputs: &mpsc::UnboundedSender<Input>,
    request: impl Future<Output = Input> + Send + 'static,
) {
    let inputs = inputs.clone();
    tokio::spawn(async move {
        inputs.send(request.await).ok();
    });
}

fn spawn_background_tasks(client: &Client, runtime: Runtime) {
    match runtime {
        Runtime::Host(node) => {
            tokio::spawn(send_samples(client.clone(), node.clone()));
            tokio::spawn(node.clone().run_upkeep(client.clone()));
            tokio::spawn(node.monitor());
        }
        Runtime::Hollow(node) if node.sends_samples => {
            tokio::spawn(send_hollow_samples(client.clone(), node));
        }
        Runtime::Hollow(_) => {}
    }
}

async fn send_samples(client: Client, node: Arc<Node>) {
    let mut baseline = Default::default();
    loop {
        let (sample, next_baseline) = node.sample(baseline).await;
        baseline = next_baseline;
        publish_sample(&client, sample).await;
        sleep(Duration::from_millis(SAMPLE_MS)).await;
    }
}

async fn send_hollow_samples(client: Client, node: Arc<HollowNode>) {
    let mut random = fastrand::Rng::with_seed(random_seed());
    // Real nodes do not start at the same moment.
    sleep(Duration::from_millis(random.u64(..SAMPLE_MS))).await;
    loop {
        publish_sample(&client, node.sample(&mut random)).await;
        sleep(Duration::from_millis(SAMPLE_MS)).await;
    }
}

/// A lost sample only leaves a gap, so none is retried. None is sent while the connection is down,
/// because it would wait in the client's buffer and be taken for current when it arrived.
async fn publish_sample(client: &Client, sample: NodeSample) {
    if client.is_connected() {
        let subject = subjects::request(client.login(), Verb::Sample, Format::Protobuf);
        client.nats().publish(subject, sample.encode_to_vec().into()).await.ok();
    }
}
