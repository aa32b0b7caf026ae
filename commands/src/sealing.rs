//! The keys that encrypt ("seal") and decrypt ("open") the secrets in the log. Only the control
//! service has them.

use allot_bus::vault::{OPEN_SEALED, Opened};
use allot_bus_schemas::{Refusal, Sealed, Values};
use allot_client::secrets::{self, Purpose};
use allot_domain::secrets::Vault;
use anyhow::Context;
use async_nats::Client;
use futures_util::StreamExt;
use nkeys::XKey;
use prost::Message;

pub struct Sealer {
    current: XKey,
    /// These keys have been rotated out. They open old values, and seal nothing.
    earlier: Vec<XKey>,
}

impl Default for Sealer {
    /// Generates a new key.
    fn default() -> Self {
        Self { current: XKey::new(), earlier: Vec::new() }
    }
}

impl Sealer {
    pub fn new(current: &str, earlier: &[String]) -> anyhow::Result<Self> {
        let read =
            |seed: &str| XKey::from_seed(seed).context("a sealing key is not a NATS curve key");
        Ok(Self {
            current: read(current)?,
            earlier: earlier.iter().map(|seed| read(seed)).collect::<Result<_, _>>()?,
        })
    }

    pub fn public_key(&self) -> String {
        self.current.public_key()
    }

    /// Returns the public keys of the current key and the earlier ones.
    pub fn public_keys(&self) -> Vec<String> {
        self.keys().map(XKey::public_key).collect()
    }

    fn keys(&self) -> impl Iterator<Item = &XKey> {
        [&self.current].into_iter().chain(&self.earlier)
    }

    pub fn unseal(&self, purpose: Purpose, sealed: &Sealed) -> Option<Vec<u8>> {
        self.keys().find_map(|key| secrets::unseal(key, purpose, sealed))
    }

    /// Returns a function that seals a value again for the current key, if an earlier key opens it.
    pub fn resealer(&self) -> impl Fn(&Sealed) -> Option<Sealed> {
        let current = self.public_key();
        move |sealed| {
            if sealed.recipient == current {
                return None;
            }
            self.earlier.iter().find_map(|key| secrets::reseal(key, sealed, &current))
        }
    }

    pub fn has_earlier_keys(&self) -> bool {
        !self.earlier.is_empty()
    }

    /// Opens values for the projections service, which decides who may see them. The identity
    /// provider's secrets are sealed for another purpose, so this never opens them.
    pub async fn serve(&self, internal: Client) -> anyhow::Result<()> {
        let mut requests = internal.queue_subscribe(OPEN_SEALED, "control".into()).await?;
        while let Some(request) = requests.next().await {
            let Some(inbox) = request.reply else { continue };
            let Ok(sealed) = Sealed::decode(request.payload) else { continue };
            let opened = Opened::from(self.open(&sealed));
            // If this is lost, the projections service times out.
            internal.publish(inbox, opened.encode_to_vec().into()).await.ok();
        }
        Ok(())
    }
}

impl Vault for Sealer {
    fn seal(&self, values: &Values) -> Result<Sealed, Refusal> {
        secrets::seal(&self.public_key(), Purpose::Values, values.encode_to_vec())
    }

    fn new_secret(&self) -> Result<String, Refusal> {
        secrets::new_secret("")
    }

    fn open(&self, sealed: &Sealed) -> Result<Values, Refusal> {
        let values = self
            .unseal(Purpose::Values, sealed)
            .and_then(|bytes| Values::decode(bytes.as_slice()).ok());
        values.ok_or_else(|| {
            Refusal::conflict(
                "a value was sealed for a key that the control service lacks; give it that key, or \
                 set the value again",
            )
        })
    }
}
