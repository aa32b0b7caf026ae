//! Choosing a proxy from the environment's variables, as curl does.
//!
//! Addresses on this machine are always reached directly.

pub mod bridge;

use std::env;

use base64::{Engine, engine::general_purpose::STANDARD};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use ureq::{Proxy, ProxyProtocol};

use crate::http::is_on_this_machine;

/// Curl assumes this port for a proxy that is not reached by HTTPS.
const DEFAULT_PORT: u16 = 1080;

fn for_url(url: &str) -> Option<Intercept> {
    choose(url, |name| env::var(name).ok())
}

fn choose(url: &str, variable: impl Fn(&str) -> Option<String>) -> Option<Intercept> {
    let first_of = |names: &[&str]| {
        names
            .iter()
            .filter_map(|name| variable(name))
            .find(|value| !value.is_empty())
            .unwrap_or_default()
    };
    let exceptions = first_of(&["no_proxy", "NO_PROXY"]);
    if is_on_this_machine(url) || exceptions.trim() == "*" {
        return None;
    }
    let matcher = Matcher::builder()
        // A web server sets `HTTP_PROXY` from a request's header, so curl never reads the
        // upper-case variable.
        .http(first_of(&["http_proxy"]))
        .https(first_of(&["https_proxy", "HTTPS_PROXY"]))
        .all(first_of(&["all_proxy", "ALL_PROXY"]))
        .no(exceptions);
    matcher.build().intercept(&url.parse().ok()?)
}

fn port_of(proxy: &Intercept) -> u16 {
    let is_https = proxy.uri().scheme_str() == Some("https");
    let default_port = if is_https { 443 } else { DEFAULT_PORT };
    proxy.uri().port_u16().unwrap_or(default_port)
}

/// Returns the proxy's user name and password, without their percent-encoding.
fn credentials_of(proxy: &Intercept) -> Option<(String, String)> {
    if let Some((user, password)) = proxy.raw_auth() {
        return Some((user.to_owned(), password.to_owned()));
    }
    let encoded = proxy.basic_auth()?.to_str().ok()?.strip_prefix("Basic ")?;
    let pair = String::from_utf8(STANDARD.decode(encoded).ok()?).ok()?;
    pair.split_once(':').map(|(user, password)| (user.to_owned(), password.to_owned()))
}

/// Returns the proxy that HTTP requests to the URL should use.
pub fn for_requests(url: &str) -> Option<Proxy> {
    let proxy = for_url(url)?;
    let protocol = ProxyProtocol::try_from(proxy.uri().scheme_str()?).ok()?;
    let mut builder = Proxy::builder(protocol).host(proxy.uri().host()?).port(port_of(&proxy));
    if let Some((user, password)) = credentials_of(&proxy) {
        builder = builder.username(&user).password(&password);
    }
    builder.build().ok()
}

#[cfg(test)]
mod tests {
    fn proxy_for(url: &str, variables: &[(&str, &str)]) -> Option<String> {
        let variable = |name: &str| {
            variables.iter().find(|(set, _)| *set == name).map(|(_, value)| value.to_string())
        };
        super::choose(url, variable).map(|proxy| proxy.uri().host().unwrap().to_owned())
    }

    #[test]
    fn each_scheme_has_its_own_variable_and_lower_case_wins() {
        let https = "https://allot.example.com";
        assert_eq!(proxy_for(https, &[("http_proxy", "a:1"), ("HTTP_PROXY", "a:1")]), None);
        assert_eq!(proxy_for("http://allot.example.com", &[("HTTP_PROXY", "a:1")]), None);
        assert_eq!(proxy_for("http://allot.example.com", &[("http_proxy", "a:1")]).unwrap(), "a");
        assert_eq!(
            proxy_for(https, &[("HTTPS_PROXY", "a:1"), ("https_proxy", "b:1")]).unwrap(),
            "b"
        );
        assert_eq!(proxy_for(https, &[("ALL_PROXY", "a:1"), ("HTTPS_PROXY", "b:1")]).unwrap(), "b");
        assert_eq!(proxy_for(https, &[("ALL_PROXY", "a:1"), ("https_proxy", "")]).unwrap(), "a");
    }

    #[test]
    fn exceptions_cover_subdomains_and_networks() {
        let is_direct =
            |url, list| proxy_for(url, &[("https_proxy", "a:1"), ("NO_PROXY", list)]).is_none();
        assert!(is_direct("https://allot.Example.com", "other.org, example.com"));
        assert!(is_direct("https://example.com:8443", ".example.com"));
        assert!(
            is_direct("https://192.0.2.7", "192.0.2.0/24") && is_direct("https://192.0.2.7", "*")
        );
        assert!(is_direct("https://localhost", ""));
        assert!(
            !is_direct("https://notexample.com", "example.com")
                && !is_direct("https://198.51.100.1", "192.0.2.0/24")
        );
    }
}
