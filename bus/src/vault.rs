//! The request by which a projections service has a control service decrypt a sealed value, which
//! is a secret that is stored encrypted in the log.

use allot_bus_schemas::{Refusal, Values};
use prost::Message;

/// A `Sealed` that is sent to this subject, in the services' NATS account, is answered with an
/// [`Opened`].
pub const OPEN_SEALED: &str = "allot.open";

#[derive(Message)]
pub struct Opened {
    #[prost(message, required, tag = 1)]
    pub values: Values,
    #[prost(message, optional, tag = 2)]
    pub refusal: Option<Refusal>,
}

impl From<Result<Values, Refusal>> for Opened {
    fn from(outcome: Result<Values, Refusal>) -> Self {
        match outcome {
            Ok(values) => Self { values, refusal: None },
            Err(refusal) => Self { values: Values::default(), refusal: Some(refusal) },
        }
    }
}
