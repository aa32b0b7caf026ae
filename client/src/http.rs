//! The one way in which Allot makes HTTP requests.

use std::{sync::Arc, time::Duration};

use ureq::{
    Agent, Proxy,
    tls::{RootCerts, TlsConfig, TlsConfigBuilder},
};

pub fn is_on_this_machine(url: &str) -> bool {
    let uri: Option<ureq::http::Uri> = url.parse().ok();
    uri.as_ref().and_then(|uri| uri.host()).is_some_and(|host| {
        host == "localhost"
            || host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
    })
}

fn tls() -> TlsConfigBuilder {
    #[allow(deprecated, reason = "the bus client uses ring too, and one cryptography library is enough")]
    TlsConfig::builder().unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
}

/// It trusts the system's certificates, and uses the environment's proxy unless `url` is on this machine.
pub fn agent_for(url: &str, timeout: Duration) -> Agent {
    Agent::config_builder()
        .timeout_global(Some(timeout))
        .proxy(if is_on_this_machine(url) { None } else { Proxy::try_from_env() })
        .tls_config(tls().root_certs(RootCerts::PlatformVerifier).build())
        .build()
        .into()
}

/// For probes. It follows no redirect, and takes any certificate.
#[doc(hidden)]
pub fn status_on_loopback(scheme: &str, port: u16, path: &str, timeout: Duration) -> Result<u16, ureq::Error> {
    let config =
        Agent::config_builder().timeout_global(Some(timeout)).proxy(None).max_redirects(0).http_status_as_error(false);
    let agent = Agent::from(config.tls_config(tls().disable_verification(true).build()).build());
    Ok(agent.get(format!("{scheme}://127.0.0.1:{port}/{}", path.trim_start_matches('/'))).call()?.status().as_u16())
}
