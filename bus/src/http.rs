//! The one way in which Allot makes HTTP requests.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use ureq::{
    Agent,
    http::Uri,
    tls::{Certificate, ClientCert, RootCerts, TlsConfig, TlsConfigBuilder},
};

pub fn is_on_this_machine(url: &str) -> bool {
    let Ok(uri) = url.parse::<Uri>() else { return false };
    let Some(host) = uri.host() else { return false };
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.is_loopback())
}

fn tls() -> TlsConfigBuilder {
    TlsConfig::builder().unversioned_rustls_crypto_provider(crate::tls::provider())
}

/// Returns an HTTP client that trusts the system's certificates. It uses the environment's proxy
/// unless `url` is on this machine.
pub fn agent_for(url: &str, timeout: Duration) -> Agent {
    agent_trusting("", url, timeout)
}

/// Returns a client like [`agent_for`] that also trusts `ca`, which is PEM or empty.
pub fn agent_trusting(ca: &str, url: &str, timeout: Duration) -> Agent {
    agent_as(None, ca, url, timeout)
}

/// Returns a client like [`agent_trusting`] that presents `identity` to a server that asks for one.
#[doc(hidden)]
pub fn agent_as(identity: Option<ClientCert>, ca: &str, url: &str, timeout: Duration) -> Agent {
    let roots = match ca {
        "" => RootCerts::PlatformVerifier,
        ca => {
            crate::tls::roots(ca).iter().map(|root| Certificate::from_der(root).to_owned()).into()
        }
    };
    Agent::config_builder()
        .timeout_global(Some(timeout))
        .proxy(crate::proxy::for_requests(url))
        .tls_config(tls().root_certs(roots).client_cert(identity).build())
        .build()
        .into()
}

/// Sends a health probe, and returns its status. It follows no redirect and accepts any
/// certificate.
#[doc(hidden)]
pub fn probe(
    scheme: &str,
    address: SocketAddr,
    path: &str,
    timeout: Duration,
) -> Result<u16, ureq::Error> {
    let config = Agent::config_builder()
        .timeout_global(Some(timeout))
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false);
    let agent = Agent::from(config.tls_config(tls().disable_verification(true).build()).build());
    let url = format!("{scheme}://{address}/{}", path.trim_start_matches('/'));
    Ok(agent.get(url).call()?.status().as_u16())
}
