//! The one way in which Allot makes HTTP requests.

use std::{sync::Arc, time::Duration};

use ureq::{
    Agent, Proxy,
    tls::{RootCerts, TlsConfig},
};

pub fn is_on_this_machine(url: &str) -> bool {
    let uri: Option<ureq::http::Uri> = url.parse().ok();
    uri.as_ref().and_then(|uri| uri.host()).is_some_and(|host| {
        host == "localhost"
            || host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
    })
}

/// It trusts the system's certificates, and uses the environment's proxy unless `url` is on this machine.
pub fn agent_for(url: &str, timeout: Duration) -> Agent {
    #[allow(deprecated, reason = "the bus client uses ring too, and one cryptography library is enough")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Agent::config_builder()
        .timeout_global(Some(timeout))
        .proxy(if is_on_this_machine(url) { None } else { Proxy::try_from_env() })
        .tls_config(tls.build())
        .build()
        .into()
}
