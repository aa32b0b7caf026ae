//! Signs and verifies tickets and workloads' cookies, with the `cookie` crate's signed jar. A
//! ticket is the short-lived text in a link that a browser exchanges for a workload's cookie.
//!
//! The jar signs a cookie's value but not its name or host. So the value itself holds all that the
//! signature must bind: `PURPOSE.WORKLOAD_ID.PORT.LOGIN.EXPIRY`. The key is derived from the
//! private key (the seed) with which gateways connect to the bus. All gateways share that seed, so
//! each accepts what another has signed.

use allot_bus_schemas::{Refusal, Visit};
use allot_client::Config;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use cookie::{Cookie, CookieJar, Key};

/// The jar needs a name for each value. This one never leaves the gateway.
const NAME_IN_JAR: &str = "claim";

/// What a signed text is for. A ticket is not valid as a cookie, nor a cookie as a ticket.
#[derive(Clone, Copy)]
pub enum Purpose {
    Ticket,
    Cookie,
}

/// What a ticket or a cookie says about its holder.
#[derive(Debug, PartialEq)]
pub struct Claim {
    pub login: String,
    pub expires_at_ms: i64,
}

pub struct Signer {
    key: Key,
}

impl Signer {
    pub fn new(config: &Config) -> Result<Self, Refusal> {
        // This checks the seed. A valid one is longer than the 32 bytes that `derive_from` needs.
        config.key()?;
        Ok(Self { key: Key::derive_from(config.seed.as_bytes()) })
    }

    /// Returns a text that needs no escaping, either in a URL or in a cookie.
    pub(super) fn sign(&self, purpose: Purpose, visit: &Visit, claim: &Claim) -> String {
        let value = format!("{}{}.{}", scope(purpose, visit), claim.login, claim.expires_at_ms);
        let mut jar = CookieJar::new();
        jar.signed_mut(&self.key).add((NAME_IN_JAR, value));
        // The jar always has the cookie that was just added.
        URL_SAFE_NO_PAD.encode(jar.get(NAME_IN_JAR).map_or("", Cookie::value))
    }

    /// Returns the claim in `text`, if it was signed for this purpose, workload and port, and has
    /// not expired.
    pub(super) fn verify(
        &self,
        purpose: Purpose,
        visit: &Visit,
        text: &str,
        now_ms: i64,
    ) -> Option<Claim> {
        let signed = String::from_utf8(URL_SAFE_NO_PAD.decode(text).ok()?).ok()?;
        let cookie = CookieJar::new().signed(&self.key).verify(Cookie::new(NAME_IN_JAR, signed))?;
        let (login, expiry) =
            cookie.value().strip_prefix(&scope(purpose, visit))?.split_once('.')?;
        let claim = Claim { login: login.to_owned(), expires_at_ms: expiry.parse().ok()? };
        if now_ms < claim.expires_at_ms { Some(claim) } else { None }
    }
}

/// Returns the start of a signed value. Its last dot keeps port 80 from matching port 8080.
fn scope(purpose: Purpose, visit: &Visit) -> String {
    let purpose = match purpose {
        Purpose::Ticket => "ticket",
        Purpose::Cookie => "cookie",
    };
    format!("{purpose}.{}.{}.", visit.workload_id, visit.port)
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXPIRY_MS: i64 = 1_000;

    fn new_config() -> Config {
        Config::with_new_key(Vec::new(), String::new())
    }

    fn visit(workload_id: u64, port: u32) -> Visit {
        Visit { workload_id, port, ..Visit::default() }
    }

    fn claim() -> Claim {
        Claim { login: "ANN".into(), expires_at_ms: EXPIRY_MS }
    }

    #[test]
    fn a_ticket_is_valid_at_every_gateway_of_its_cluster_until_it_expires() {
        let config = new_config();
        let ticket = Signer::new(&config).unwrap().sign(Purpose::Ticket, &visit(7, 80), &claim());
        let verify = |config: &Config, now_ms| {
            Signer::new(config).unwrap().verify(Purpose::Ticket, &visit(7, 80), &ticket, now_ms)
        };
        assert_eq!(verify(&config, EXPIRY_MS - 1), Some(claim()));
        assert_eq!(verify(&config, EXPIRY_MS), None);
        assert_eq!(verify(&new_config(), 0), None);
    }

    #[test]
    fn a_ticket_is_bound_to_its_purpose_workload_and_port() {
        let signer = Signer::new(&new_config()).unwrap();
        let ticket = signer.sign(Purpose::Ticket, &visit(7, 8080), &claim());
        assert_eq!(signer.verify(Purpose::Cookie, &visit(7, 8080), &ticket, 0), None);
        assert_eq!(signer.verify(Purpose::Ticket, &visit(8, 8080), &ticket, 0), None);
        assert_eq!(signer.verify(Purpose::Ticket, &visit(7, 80), &ticket, 0), None);
    }

    #[test]
    fn an_altered_or_malformed_ticket_is_refused() {
        let signer = Signer::new(&new_config()).unwrap();
        let ticket = signer.sign(Purpose::Ticket, &visit(7, 80), &claim());
        let signed = String::from_utf8(URL_SAFE_NO_PAD.decode(ticket).unwrap()).unwrap();
        let altered = URL_SAFE_NO_PAD.encode(signed.replace(".ANN.", ".BOB."));
        for text in [altered.as_str(), "", "AAAA", "not base64"] {
            assert_eq!(signer.verify(Purpose::Ticket, &visit(7, 80), text, 0), None);
        }
    }

    #[test]
    fn a_signer_needs_a_seed() {
        assert!(Signer::new(&Config::default()).is_err());
    }
}
