//! What a control service answers while it is halted because the log has lost commits.
//!
//! People are told the reason at once. Agents and gateways are told that the service is
//! unavailable, so that they keep trying and do not take the answer as a verdict on their pods.

use allot_bus::requests::Incoming;
use allot_bus_schemas::{
    Command, Credentials, Refusal, Reply,
    subjects::{self, GATEWAY, Verb},
};
use allot_domain::receipts::needs_receipt;
use async_nats::Client;
use futures_util::StreamExt;

pub async fn refuse_commands_and_sign_ins(public: &Client, loss: &Refusal) -> anyhow::Result<()> {
    let mut commands = public.subscribe(subjects::requests("*", Verb::Command)).await?;
    let mut sign_ins = public.subscribe(subjects::requests(GATEWAY, Verb::Knock)).await?;
    loop {
        tokio::select! {
            Some(message) = commands.next() => refuse_command(public, message, loss).await,
            Some(message) = sign_ins.next() => refuse_sign_in(public, message, loss).await,
            else => anyhow::bail!("the bus closed the subscription"),
        }
    }
}

async fn refuse_command(public: &Client, message: async_nats::Message, loss: &Refusal) {
    let Some(request) = Incoming::from(message) else { return };
    let is_agents_report =
        request.decode::<Command>("Command").is_ok_and(|command| !needs_receipt(&command));
    let refusal = if is_agents_report { as_transient(loss) } else { loss.clone() };
    let refused = |refusal| Reply { refusal: Some(refusal), ..Reply::default() };
    request.reply.send(public, &refused(refusal), refused).await;
}

/// Answers every sign-in with `unavailable`, because a halted service has no state by which to tell
/// an agent from a person.
async fn refuse_sign_in(public: &Client, message: async_nats::Message, loss: &Refusal) {
    let Some(request) = Incoming::from(message) else { return };
    let refused = |refusal| Credentials { refusal: Some(refusal), ..Credentials::default() };
    request.reply.send(public, &refused(as_transient(loss)), refused).await;
}

fn as_transient(loss: &Refusal) -> Refusal {
    Refusal::unavailable(loss.message.clone())
}
