//! The keys that open what is sealed in the log. Only the control service has them.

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
    /// They only open.
    earlier: Vec<XKey>,
}

impl Default for Sealer {
    /// With a new key.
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

    /// Of all that it opens with.
    pub fn public_keys(&self) -> Vec<String> {
        self.keys().map(XKey::public_key).collect()
    }

    fn keys(&self) -> impl Iterator<Item = &XKey> {
        [&self.current].into_iter().chain(&self.earlier)
    }

    pub fn unseal(&self, purpose: Purpose, sealed: &Sealed) -> Option<Vec<u8>> {
        self.keys().find_map(|key| secrets::unseal(key, purpose, sealed))
    }

    /// It gives a new box for what an earlier key opens, and nothing for the rest.
    pub fn resealer(&self) -> impl Fn(&Sealed) -> Option<Sealed> {
        let current = self.public_key();
        move |sealed| {
            let earlier = self.earlier.iter().take_while(|_| sealed.recipient != current);
            earlier.filter_map(|key| secrets::reseal(key, sealed, &current)).next()
        }
    }

    pub fn has_earlier_keys(&self) -> bool {
        !self.earlier.is_empty()
    }

    /// Answers the projections, which decide who may see what. It never opens the identity provider's secrets.
    pub async fn serve(&self, internal: Client) -> anyhow::Result<()> {
        let mut requests = internal.queue_subscribe(OPEN_SEALED, "control".into()).await?;
        while let Some(request) = requests.next().await {
            let Some((reply, sealed)) = request.reply.zip(Sealed::decode(request.payload).ok())
            else {
                continue;
            };
            internal
                .publish(reply, Opened::from(self.open(&sealed)).encode_to_vec().into())
                .await
                .ok();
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
        let lost = "a value was sealed for a key that the control service lacks; give it that key, or set the value again";
        values.ok_or_else(|| Refusal::conflict(lost))
    }
}
