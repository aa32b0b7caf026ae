//! The subscriptions of the leading control service. Each runs as a task of its own, so that a slow
//! commit delays none of them.

use allot_bus::{
    clock::{monotonic_ms, wall_clock},
    requests::Incoming,
    service::AUDIT_REPORTS,
    trace, traffic,
};
use allot_bus_schemas::{
    Command, Event, action,
    change::Kind,
    limits::ACTIONS_PER_COMMAND,
    subjects::{self, Verb},
};
use allot_domain::State;
use async_nats::Client;
use futures_util::StreamExt;
use prost::Message;
use tokio::sync::watch;
use tracing::{Span, field::Empty};

use crate::{
    autoscaler::Autoscaler,
    liveness::{SharedWatch, refused_heartbeat},
    queue::{Caller, Queue},
    writer::{Request, refused},
};

/// Queues the commands of users and agents.
pub async fn take_commands(public: Client, queue: Queue) -> anyhow::Result<()> {
    let mut commands = public.subscribe(subjects::requests("*", Verb::Command)).await?;
    while let Some(message) = commands.next().await {
        let Some(incoming) = Incoming::from(message) else { continue };
        let reservation = match queue.reserve(incoming.payload.len()) {
            Ok(reservation) => reservation,
            Err(busy) => {
                incoming.reply.send(&public, &refused(busy), refused).await;
                continue;
            }
        };
        let command = incoming.decode::<Command>("Command");
        let span = commit_span(command.as_ref().ok());
        let trace_parent = trace::adopt(&span, incoming.trace_parent.as_deref());
        let request = Request::Client { command, login: incoming.login, trace_parent };
        let caller = Caller::new(public.clone(), incoming.reply, span);
        queue.push_from_bus(request, caller, reservation);
    }
    Ok(())
}

/// Starts a tracing span that lasts from the command's arrival to its reply.
fn commit_span(command: Option<&Command>) -> Span {
    let first_action =
        command.and_then(|command| command.actions.iter().find_map(|action| action.kind.as_ref()));
    tracing::info_span!(
        "commit",
        otel.kind = "server",
        action = first_action.map(|kind| kind.word()),
        position = Empty,
        refusal = Empty
    )
}

/// Records what the projections services report for the audit trail, since they cannot write the
/// log: whose query they refused, and whom they let into a pod or a volume.
pub async fn take_audit_reports(internal: Client, queue: Queue) -> anyhow::Result<()> {
    let mut reports = internal.subscribe(AUDIT_REPORTS).await?;
    while let Some(message) = reports.next().await {
        let Some(request) = read_audit_report(&message.payload) else { continue };
        let queue = queue.clone();
        let internal = internal.clone();
        // A full queue refuses at once, so its size bounds the number of these tasks.
        tokio::spawn(async move {
            let problem = match queue.ask(request).await {
                Ok(_) => String::new(),
                Err(refusal) => refusal.message,
            };
            if let Some(inbox) = message.reply {
                // If this is lost, the projections service times out.
                internal.publish(inbox, problem.into()).await.ok();
            }
        });
    }
    Ok(())
}

fn read_audit_report(payload: &[u8]) -> Option<Request> {
    let event = Event::decode(payload).ok()?;
    let kind = event.change?.kind?;
    if !matches!(kind, Kind::CommandRefused(_) | Kind::PodEntered(_) | Kind::VolumeOpened(_)) {
        return None;
    }
    let origin = event.origin.map(|origin| *origin);
    Some(Request::AuditReport { actor: event.actor?, origin, kind: Box::new(kind) })
}

/// Scales inference workloads by the gateways' load reports. Without reports nothing is scaled.
pub async fn autoscale(
    public: Client,
    state: watch::Receiver<State>,
    queue: Queue,
) -> anyhow::Result<()> {
    let mut reports = traffic::reports(&public).await?;
    let mut autoscaler = Autoscaler::default();
    while let Some(report) = reports.next().await {
        let state = state.borrow().clone();
        let changes = autoscaler.take(report, &state, wall_clock());
        for chunk in changes.chunks(ACTIONS_PER_COMMAND) {
            let actions = chunk.iter().cloned().map(action::Kind::ScaleWorkload);
            let actions = actions.map(Into::into).collect();
            // If this fails, the next report leads to the same changes again.
            queue.ask(Request::Internal(Command { actions, ..Command::default() })).await.ok();
        }
    }
    Ok(())
}

pub async fn answer_heartbeats(
    public: Client,
    state: watch::Receiver<State>,
    watch: SharedWatch,
) -> anyhow::Result<()> {
    let mut heartbeats = public.subscribe(subjects::requests("*", Verb::Heartbeat)).await?;
    while let Some(message) = heartbeats.next().await {
        let Some(incoming) = Incoming::from(message) else { continue };
        let reply = watch.lock().answer_heartbeat(
            &state.borrow(),
            &incoming.login,
            wall_clock(),
            monotonic_ms(),
        );
        if let Some(reply) = reply {
            incoming.reply.send(&public, &reply, refused_heartbeat).await;
        }
    }
    Ok(())
}
