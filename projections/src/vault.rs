//! Decrypts sealed values, which are the secrets in the log. It asks a control service to do so,
//! since only control services have the key.
//!
//! The control service does not check permissions, so a query must do that first.

use std::time::Duration;

use allot_bus::vault::{OPEN_SEALED, Opened};
use allot_bus_schemas::{Refusal, Sealed, Values};
use allot_domain::secrets::{Unsealed, Vault};
use async_nats::Client;
use prost::Message;
use tokio::{runtime::Handle, task::block_in_place, time::timeout};

const TIMEOUT: Duration = Duration::from_secs(2);

/// A vault that blocks its thread while it waits for a control service.
pub(crate) struct RemoteVault(pub Client);

impl Vault for RemoteVault {
    /// Encrypts nothing. Only dry runs seal values here, and their results are never stored.
    fn seal(&self, values: &Values) -> Result<Sealed, Refusal> {
        Unsealed.seal(values)
    }

    fn open(&self, sealed: &Sealed) -> Result<Values, Refusal> {
        if let Ok(values) = Unsealed.open(sealed) {
            return Ok(values);
        }
        let opened = block_in_place(|| Handle::current().block_on(self.ask_to_open(sealed)));
        let Some(opened) = opened else {
            return Err(Refusal::busy(
                "no control service is there to open a sealed value; try again",
            ));
        };
        match opened.refusal {
            Some(refusal) => Err(refusal),
            None => Ok(opened.values),
        }
    }
}

impl RemoteVault {
    async fn ask_to_open(&self, sealed: &Sealed) -> Option<Opened> {
        let request = self.0.request(OPEN_SEALED, sealed.encode_to_vec().into());
        let reply = timeout(TIMEOUT, request).await.ok()?.ok()?;
        Opened::decode(reply.payload).ok()
    }
}
