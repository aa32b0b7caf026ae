//! Requests from clients and agents: who sent a request, what it says, and where the answer may go.

use std::sync::LazyLock;

use allot_bus_schemas::{
    DESCRIPTORS, Refusal,
    subjects::{self, Format},
};
use async_nats::{Client, Subject};
use bytes::Bytes;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, Value};
use serde::{Serialize, de::DeserializeOwned};

use crate::trace;

/// The descriptors were encoded by the build, so decoding them does not fail.
static POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).unwrap_or_default());

pub struct Incoming {
    /// The sender's login, which is its public key. It is taken from the subject, on which the bus
    /// lets only that login publish.
    pub login: String,
    pub payload: Bytes,
    pub reply: ReplyTo,
    /// The `traceparent` header as it was sent. It has not been validated.
    pub trace_parent: Option<String>,
}

pub struct ReplyTo {
    pub format: Format,
    /// The reply subject. It is `None` if the sender named none, or one outside its inbox.
    subject: Option<Subject>,
}

impl Incoming {
    /// Returns `None` if the subject is not that of a request.
    pub fn from(message: async_nats::Message) -> Option<Self> {
        let (login, format) = subjects::sender(&message.subject)?;
        let subject = message.reply.clone().filter(|reply| subjects::is_inbox_of(login, reply));
        let trace_parent = message
            .headers
            .as_ref()
            .and_then(|all| all.get(trace::HEADER))
            .map(ToString::to_string);
        Some(Self {
            login: login.to_owned(),
            payload: message.payload.clone(),
            reply: ReplyTo { format, subject },
            trace_parent,
        })
    }

    /// Decodes the payload. `name` is the message type's name in the protobuf package `allot.v1`.
    pub fn decode<T: Message + Default + DeserializeOwned>(
        &self,
        name: &str,
    ) -> Result<T, Refusal> {
        let malformed =
            |problem: String| Refusal::invalid(format!("this is not a valid {name}: {problem}"));
        if self.reply.format == Format::Json {
            return serde_json::from_slice(&self.payload)
                .map_err(|error| malformed(error.to_string()));
        }
        let message =
            T::decode(self.payload.clone()).map_err(|error| malformed(error.to_string()))?;
        // Decoding silently drops unknown fields, and a field must either work or be refused.
        // Reflection is slow, so it is used only if the length shows that something was dropped.
        if message.encoded_len() != self.payload.len()
            && let Some(descriptor) = POOL.get_message_by_name(&format!("allot.v1.{name}"))
            && DynamicMessage::decode(descriptor, self.payload.clone())
                .is_ok_and(|dynamic| has_unknown_fields(&dynamic))
        {
            return Err(malformed(
                "it has a field that this version does not know; upgrade the services".into(),
            ));
        }
        Ok(message)
    }
}

fn has_unknown_fields(message: &DynamicMessage) -> bool {
    fn within(value: &Value) -> bool {
        match value {
            Value::Message(message) => has_unknown_fields(message),
            Value::List(values) => values.iter().any(within),
            Value::Map(entries) => entries.values().any(within),
            _ => false,
        }
    }
    message.unknown_fields().next().is_some() || message.fields().any(|(_, value)| within(value))
}

impl ReplyTo {
    /// Sends the reply. If it is too large for the bus, a refusal is sent instead, which `refused`
    /// turns into a reply.
    pub async fn send<T: Message + Serialize>(
        &self,
        client: &Client,
        reply: &T,
        refused: impl FnOnce(Refusal) -> T,
    ) {
        let Some(subject) = self.subject.clone() else { return };
        let mut payload = self.encode(reply);
        if payload.len() > client.max_payload() {
            payload = self.encode(&refused(Refusal::too_large(
                "the answer is over 1 MiB; ask for less at a time",
            )));
        }
        if let Err(error) = client.publish(subject, payload.into()).await {
            tracing::warn!("cannot send a reply: {error}");
        }
    }

    fn encode<T: Message + Serialize>(&self, reply: &T) -> Vec<u8> {
        match self.format {
            Format::Protobuf => reply.encode_to_vec(),
            // Serializing the generated messages to JSON does not fail.
            Format::Json => serde_json::to_vec(reply).unwrap_or_default(),
        }
    }
}
