//! Minting the JWTs that NATS authenticates by: those that set up a bus, and each login's
//! short-lived one. A login is a public key that stands for a user, a service account or a node.

use allot_bus::clock::{self, wall_clock};
use allot_bus_schemas::{
    ActorType, Credentials, Refusal, RenewCredentials,
    limits::COMMAND_MEMORY_MS,
    subjects::{self, GATEWAY},
};
use allot_domain::{
    State, Time,
    access::{authenticate, credentials_end},
};
use allot_event_log::hash;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use nkeys::{KeyPair, KeyPairType, XKey};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const SUBSCRIPTIONS_PER_CONNECTION: i64 = 256;

/// Agents and the gateway get more, because they need one subscription for each tunnel.
const SUBSCRIPTIONS_FOR_TUNNELS: i64 = 16_384;

/// The seeds of all the keys of one bus.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BusKeys {
    operator: String,
    system_account: String,
    /// This account has JetStream, and only the services are in it.
    services_account: String,
    /// Users, agents and the gateway are in this account.
    pub clients_account: String,
    pub service: String,
    pub gateway: String,
    /// The key that decrypts the secrets in the log. Such encrypted secrets are called sealed.
    pub sealing: String,
    /// The sealing keys that have been rotated out, newest first.
    #[serde(default)]
    pub earlier_sealing: Vec<String>,
}

/// What the server's configuration needs in order to trust the keys.
pub struct ServerTrust {
    pub operator_jwt: String,
    pub system_account: String,
    pub accounts: Vec<Account>,
    /// Whoever has this password can join the servers' cluster, and so read and write everything.
    pub route_password: String,
}

pub struct Account {
    pub name: &'static str,
    /// The account's public key.
    pub key: String,
    pub jwt: String,
}

fn account(
    operator: &KeyPair,
    name: &'static str,
    seed: &str,
    storage: i64,
) -> anyhow::Result<Account> {
    // A limit that is left out is zero.
    let limits = json!({
        "conn": -1, "subs": -1, "payload": -1, "data": -1,
        "disk_storage": storage, "mem_storage": storage, "streams": storage, "consumer": storage,
    });
    let key = KeyPair::from_seed(seed)?.public_key();
    Ok(Account {
        name,
        jwt: sign(operator, &key, name, None, json!({"type": "account", "limits": limits}))?,
        key,
    })
}

impl BusKeys {
    pub fn generate() -> anyhow::Result<Self> {
        Ok(Self {
            operator: KeyPair::new_operator().seed()?,
            system_account: KeyPair::new_account().seed()?,
            services_account: KeyPair::new_account().seed()?,
            clients_account: KeyPair::new_account().seed()?,
            service: KeyPair::new_user().seed()?,
            gateway: KeyPair::new_user().seed()?,
            sealing: XKey::new().seed()?,
            earlier_sealing: Vec::new(),
        })
    }

    pub fn rotate_sealing_key(&mut self) -> anyhow::Result<()> {
        self.earlier_sealing.insert(0, std::mem::replace(&mut self.sealing, XKey::new().seed()?));
        Ok(())
    }

    pub fn server_trust(&self) -> anyhow::Result<ServerTrust> {
        let operator = KeyPair::from_seed(&self.operator)?;
        let system = account(&operator, "allot-system", &self.system_account, 0)?;
        let claims = json!({"type": "operator", "system_account": system.key});
        Ok(ServerTrust {
            operator_jwt: sign(&operator, &operator.public_key(), "allot", None, claims)?,
            system_account: system.key.clone(),
            accounts: [system].into_iter().chain(self.accounts(&self.operator)?).collect(),
            route_password: hex::encode(hash(format!("routes {}", self.operator).as_bytes())),
        })
    }

    /// Returns the services' account and the clients' account, signed with an operator's seed.
    pub fn accounts(&self, operator: &str) -> anyhow::Result<[Account; 2]> {
        let operator = KeyPair::from_seed(operator)?;
        anyhow::ensure!(
            operator.key_pair_type() == KeyPairType::Operator,
            "it is not an operator's"
        );
        Ok([
            account(&operator, "allot-services", &self.services_account, -1)?,
            account(&operator, "allot-clients", &self.clients_account, 0)?,
        ])
    }

    /// Returns the services' JWTs for their account and for the clients' account. Both allow every
    /// subject, and never expire.
    pub fn service_jwts(&self) -> anyhow::Result<[String; 2]> {
        let key = KeyPair::from_seed(&self.service)?.public_key();
        let claims = json!({"type": "user", "subs": -1, "payload": -1, "data": -1});
        let jwt = |account: &str| {
            sign(&KeyPair::from_seed(account)?, &key, "service", None, claims.clone())
        };
        Ok([jwt(&self.services_account)?, jwt(&self.clients_account)?])
    }

    /// Returns the gateway's JWT, which lets it forward requests to the services and to workloads.
    /// It must not expire, because all renewals go through the gateway.
    pub fn gateway_jwt(&self) -> anyhow::Result<String> {
        let key = KeyPair::from_seed(&self.gateway)?.public_key();
        confined_jwt(&KeyPair::from_seed(&self.clients_account)?, &key, GATEWAY, None)
    }
}

/// Returns a JWT that allows only the login's subjects, and sending into tunnels whose ids it
/// knows.
pub fn confined_jwt(
    account: &KeyPair,
    key: &str,
    login: &str,
    expires_at: Option<Time>,
) -> anyhow::Result<String> {
    sign(account, key, login, expires_at, confinement(login, login == GATEWAY))
}

fn confinement(login: &str, has_many_tunnels: bool) -> Value {
    let subscriptions =
        if has_many_tunnels { SUBSCRIPTIONS_FOR_TUNNELS } else { SUBSCRIPTIONS_PER_CONNECTION };
    json!({
        "type": "user", "subs": subscriptions, "payload": -1, "data": -1,
        "pub": {"allow": [subjects::outbox(login), subjects::tunnel("*", "*")]},
        "sub": {"allow": [
            format!("{}.>", subjects::inbox_prefix(login)),
            subjects::tunnel(login, "*"),
        ]},
    })
}

fn sign(
    issuer: &KeyPair,
    subject: &str,
    name: &str,
    expires_at: Option<Time>,
    mut nats: Value,
) -> anyhow::Result<String> {
    nats["version"] = 2.into();
    let mut claims =
        json!({"iss": issuer.public_key(), "sub": subject, "name": name, "nats": nats});
    // A JWT that never expires has no dates, so that it is the same each time it is signed. A
    // server refuses to reload a configuration in which the operator's JWT has changed.
    if let Some(time) = expires_at {
        claims["iat"] = (wall_clock() / 1000).into();
        claims["exp"] = (clock::to_bus_time(time) / 1000).into();
    }
    claims["jti"] = hex::encode(hash(claims.to_string().as_bytes())).into();
    let [header, claims] = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), claims]
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
    let signed = format!("{header}.{claims}");
    Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes())?)))
}

/// What the leader needs in order to mint JWTs and to decrypt secrets.
pub(crate) struct Keys {
    pub account: KeyPair,
    pub sealing: std::sync::Arc<crate::Sealer>,
}

impl Keys {
    /// Mints a login's short-lived JWT. Unless it is a bearer token, it is useless without the
    /// login's key.
    pub fn mint(
        &self,
        state: &State,
        login: &str,
        bearer: bool,
        now: Time,
    ) -> Result<Credentials, Refusal> {
        let record = authenticate(state, login, now)?.login.unwrap_or_default();
        let expires_at = credentials_end(state, &record, bearer, now);
        let mut claims =
            confinement(login, record.actor.is_some_and(|actor| actor.r#type() == ActorType::Node));
        claims["bearer_token"] = bearer.into();
        let jwt = sign(&self.account, login, login, Some(expires_at), claims).map_err(|error| {
            Refusal::unavailable(format!("cannot sign ({error}); check the control service's key"))
        })?;
        Ok(Credentials { jwt, expires_at, ..Credentials::default() })
    }
}

/// Checks a renewal request's signature and time. Call this before looking at the state, so that a
/// stranger cannot learn which logins exist.
pub(crate) fn check_signature(request: &RenewCredentials, now: Time) -> Result<(), Refusal> {
    let key = KeyPair::from_public_key(&request.login);
    if key.and_then(|key| key.verify(request.signed_text().as_bytes(), &request.signature)).is_err()
    {
        return Err(Refusal::unauthenticated(
            "the signature is not this login's; sign with its key",
        ));
    }
    // The sender may run on this host, so the host's clock is accepted even while the service does
    // not trust it.
    let is_near = |time: Time| request.time.abs_diff(time) <= COMMAND_MEMORY_MS.unsigned_abs();
    if !is_near(now) && !is_near(clock::system_time()) {
        return Err(Refusal::unauthenticated(
            "the request's time is over 15 minutes off; set the sender's clock right",
        ));
    }
    Ok(())
}
