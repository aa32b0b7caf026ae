//! Having a control service open sealed values, once a caller has been found to have a right to them.

use std::time::Duration;

use allot_bus::vault::{OPEN_SEALED, Opened};
use allot_bus_schemas::{Refusal, Sealed, Values};
use allot_domain::secrets::{Unsealed, Vault};
use async_nats::Client;
use prost::Message;
use tokio::{runtime::Handle, task::block_in_place, time::timeout};

const TIMEOUT: Duration = Duration::from_secs(2);

/// It blocks its thread while it asks. What it is given to seal is only a dry run's, and is never stored.
pub(crate) struct RemoteVault(pub Client);

impl Vault for RemoteVault {
    fn seal(&self, values: &Values) -> Result<Sealed, Refusal> {
        Unsealed.seal(values)
    }

    fn open(&self, sealed: &Sealed) -> Result<Values, Refusal> {
        Unsealed.open(sealed).or_else(|_| {
            let asking = async {
                timeout(TIMEOUT, self.0.request(OPEN_SEALED, sealed.encode_to_vec().into())).await
            };
            let answer =
                block_in_place(|| Handle::current().block_on(asking)).ok().and_then(Result::ok);
            let opened = answer.and_then(|answer| Opened::decode(answer.payload).ok());
            let opened = opened.ok_or_else(|| {
                Refusal::busy("no control service is there to open a sealed value; try again")
            })?;
            opened.refusal.map_or(Ok(opened.values), Err)
        })
    }
}
