//! The one way in which Allot makes HTTP requests.

use std::{net::SocketAddr, time::Duration};

use ureq::{
    Agent,
    tls::{Certificate, ClientCert, RootCerts, TlsConfig, TlsConfigBuilder},
};

pub fn is_on_this_machine(url: &str) -> bool {
    let uri: Option<ureq::http::Uri> = url.parse().ok();
    uri.as_ref().and_then(|uri| uri.host()).is_some_and(|host| {
        host == "localhost"
            || host
                .trim_matches(['[', ']'])
                .parse::<std::net::IpAddr>()
                .is_ok_and(|ip| ip.is_loopback())
    })
}

fn tls() -> TlsConfigBuilder {
    TlsConfig::builder().unversioned_rustls_crypto_provider(crate::tls::provider())
}

/// It trusts the system's certificates, and uses the environment's proxy unless `url` is on this machine.
pub fn agent_for(url: &str, timeout: Duration) -> Agent {
    agent_trusting("", url, timeout)
}

/// It trusts this authority as well, which is in PEM or empty.
pub fn agent_trusting(ca: &str, url: &str, timeout: Duration) -> Agent {
    agent_as(None, ca, url, timeout)
}

/// It also shows this certificate to a server that asks for one.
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

/// For probes. It follows no redirect, and takes any certificate.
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
    Ok(agent
        .get(format!("{scheme}://{address}/{}", path.trim_start_matches('/')))
        .call()?
        .status()
        .as_u16())
}
