//! What the service answers while it is halted because the log has lost commits.
//!
//! People get the reason at once. Agents and gateways are told that the service is unavailable, so
//! that they keep retrying and do not take the refusal for a decision about their pods.

use allot_bus::requests::Incoming;
use allot_bus_schemas::{Query, Refusal, question::Kind};
use async_nats::Client;
use futures_util::StreamExt;

use crate::service::{refused, subscribe_to_queries};

pub(crate) async fn refuse_queries(public: &Client, loss: &Refusal) -> anyhow::Result<()> {
    let mut queries = subscribe_to_queries(public).await?;
    while let Some(message) = queries.next().await {
        let Some(request) = Incoming::from(message) else { continue };
        let kind = request.decode::<Query>("Query").ok().and_then(|query| query.question?.kind);
        let is_from_a_person = matches!(
            kind,
            Some(
                Kind::Status(_)
                    | Kind::Replay(_)
                    | Kind::List(_)
                    | Kind::History(_)
                    | Kind::Identity(_)
            )
        );
        let refusal =
            if is_from_a_person { loss.clone() } else { Refusal::unavailable(&loss.message) };
        request.reply.send(public, &refused(refusal), refused).await;
    }
    anyhow::bail!("the bus closed the subscription")
}
