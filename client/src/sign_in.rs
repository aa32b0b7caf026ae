//! Signing in and renewing credentials. These requests use HTTP, because the bus needs credentials.

use std::time::Duration;

use allot_bus_schemas::{
    BeginSso, Credentials, Refusal, RenewCredentials, SignIn, WorkloadLink,
    credentials::{BEGIN_SSO_PATH, RENEW_PATH, SIGN_IN_PATH},
    proof,
    sites::LINKS_PATH,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Config, connect::now, http};

/// A little longer than the gateway itself waits for an identity provider.
const TIMEOUT: Duration = Duration::from_secs(25);

/// Renewing a key that does not belong to a person's sign-in session involves no identity provider,
/// so it is quick.
const KEY_TIMEOUT: Duration = Duration::from_secs(3);

/// Registers the configuration's key as a login, which stands for the caller on the bus. Stores the
/// JWT and the bus's address in `config`.
pub async fn sign_in(config: &mut Config, proof: proof::Kind) -> Result<(), Refusal> {
    let request = SignIn { login: config.login()?, proof: Some(proof.into()) };
    config.take(post(config, SIGN_IN_PATH, request, None, TIMEOUT).await?);
    Ok(())
}

/// Returns the identity provider's URL at which the user signs in with a browser.
pub async fn begin_sso(config: &Config, begin: BeginSso) -> Result<String, Refusal> {
    Ok(post::<Credentials>(config, BEGIN_SSO_PATH, begin, None, TIMEOUT).await?.authorization_url)
}

/// Asks for a fresh JWT, proving that the sender holds the login's key.
pub async fn fetch_credentials(config: &Config) -> Result<Credentials, Refusal> {
    renew(config, false).await
}

/// Asks for a JWT that works without the key, for `Authorization: Bearer`.
pub async fn fetch_token(config: &Config) -> Result<Credentials, Refusal> {
    renew(config, true).await
}

/// Returns a link that signs a browser in to the workload at this URL.
pub async fn workload_link(config: &Config, url: &str) -> Result<WorkloadLink, Refusal> {
    let token = fetch_token(config).await?.jwt;
    post(config, LINKS_PATH, WorkloadLink { url: url.to_owned() }, Some(token), TIMEOUT).await
}

async fn renew(config: &Config, bearer: bool) -> Result<Credentials, Refusal> {
    let time_limit = if config.session { TIMEOUT } else { KEY_TIMEOUT };
    post(config, RENEW_PATH, renewal(config, bearer)?, None, time_limit).await
}

/// Makes a renewal request, signed with the login's key.
pub fn renewal(config: &Config, bearer: bool) -> Result<RenewCredentials, Refusal> {
    let mut request =
        RenewCredentials { login: config.login()?, time: now(), bearer, signature: Vec::new() };
    // Signing fails only without a seed, and `key` has made this key from one.
    request.signature = config.key()?.sign(request.signed_text().as_bytes()).unwrap_or_default();
    Ok(request)
}

async fn post<T: DeserializeOwned + Send + 'static>(
    config: &Config,
    path: &'static str,
    body: impl Serialize + Send + 'static,
    token: Option<String>,
    time_limit: Duration,
) -> Result<T, Refusal> {
    let gateway = config.url.as_str();
    let ca = config.ca.clone();
    if !gateway
        .parse::<ureq::http::Uri>()
        .is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")))
    {
        return Err(Refusal::invalid(format!(
            "{gateway:?} is not a gateway's address; start it with https:// or http://"
        )));
    }
    let url = format!("{}{path}", gateway.trim_end_matches('/'));
    let unreachable = |problem: String| {
        Refusal::unavailable(format!(
            "cannot get credentials from {gateway} ({problem}); check the address, and that the \
             cluster is up"
        ))
    };
    let post = move || -> Result<Result<T, Refusal>, ureq::Error> {
        // A redirect would take a password somewhere that the user did not name.
        let post = http::agent_trusting(&ca, &url, time_limit)
            .post(&url)
            .config()
            .max_redirects(0)
            .http_status_as_error(false);
        let mut post = post.build();
        if let Some(token) = &token {
            post = post.header("authorization", format!("Bearer {token}"));
        }
        let mut response = post.send_json(&body)?;
        match response.status() {
            status if status.is_success() => response.body_mut().read_json().map(Ok),
            status => response
                .body_mut()
                .read_json()
                .map(Err)
                .map_err(|_| ureq::Error::StatusCode(status.as_u16())),
        }
    };
    let answer =
        tokio::task::spawn_blocking(post).await.map_err(|error| unreachable(error.to_string()))?;
    answer.map_err(|error| match certificate_fault(&error) {
        Some(fault) => Refusal::invalid(format!(
            "the certificate of {gateway} cannot be trusted ({fault}); if its authority is \
             private, give that with --ca-file, and if it has expired, renew it"
        )),
        None => unreachable(error.to_string()),
    })?
}

fn certificate_fault(error: &ureq::Error) -> Option<&rustls::CertificateError> {
    let ureq::Error::Io(error) = error else { return None };
    match error.get_ref()?.downcast_ref()? {
        rustls::Error::InvalidCertificate(fault) => Some(fault),
        _ => None,
    }
}
