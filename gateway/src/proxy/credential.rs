//! Finds out who sent a request for a workload.

use allot_bus_schemas::Refusal;
use allot_client::Config;
use axum::http::{Method, header, request::Parts};

use super::{
    signer::Claim,
    target::{Addressing, Target},
};
use crate::{Gateway, callers::bearer_token};

pub enum Credential {
    Anonymous,
    /// A bearer token, which the bus has not checked yet.
    Token(Box<Config>),
    /// The workload's cookie, whose signature has been checked.
    Cookie(Claim),
}

impl Credential {
    pub fn expires_at_ms(&self) -> Option<i64> {
        match self {
            Self::Anonymous => None,
            Self::Token(config) => config.expires_at,
            Self::Cookie(claim) => Some(claim.expires_at_ms),
        }
    }

    /// Returns a text that is equal only for equal credentials. For a token it is the whole token,
    /// so that a forged one cannot reuse the cached access check of a real token for the same user.
    pub fn cache_key(&self) -> String {
        match self {
            Self::Anonymous => String::new(),
            // `Config::with_token` always sets the JWT.
            Self::Token(config) => config.jwt.clone().unwrap_or_default(),
            Self::Cookie(claim) => format!("{} {}", claim.login, claim.expires_at_ms),
        }
    }
}

impl Gateway {
    /// Reads the request's credential. A token of Allot's is removed from the request, so that the
    /// workload cannot use it. Any other `Authorization` header is left for the workload.
    pub(super) fn take_credential(
        &self,
        target: &Target,
        parts: &mut Parts,
    ) -> Result<Credential, Refusal> {
        if let Some(token) = bearer_token(&parts.headers)
            && let Ok(config) = self.config_for_token(token)
        {
            parts.headers.remove(header::AUTHORIZATION);
            return Ok(Credential::Token(Box::new(config)));
        }
        let Addressing::WorkloadHost { authority } = &target.addressing else {
            return Ok(Credential::Anonymous);
        };
        let Some(claim) = self.read_workload_cookie(&target.visit, &parts.headers) else {
            return Ok(Credential::Anonymous);
        };
        if is_from_another_origin(parts, &format!("{}://{authority}", self.scheme())) {
            return Err(Refusal::forbidden(
                "that came from another site's page; open the workload's own URL",
            ));
        }
        Ok(Credential::Cookie(claim))
    }
}

/// Whether a page outside `workload_origin` made the request, other than by a plain link.
///
/// All workloads' hosts belong to one site, so `SameSite` does not stop a browser from sending one
/// workload's cookie with the requests of another's pages.
fn is_from_another_origin(parts: &Parts, workload_origin: &str) -> bool {
    let headers = &parts.headers;
    if headers.get(header::ORIGIN).is_some_and(|origin| origin != workload_origin) {
        return true;
    }
    let is_navigation = parts.method == Method::GET
        && headers.get("sec-fetch-dest").is_some_and(|destination| destination == "document");
    let is_cross_origin =
        headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none");
    is_cross_origin && !is_navigation
}
