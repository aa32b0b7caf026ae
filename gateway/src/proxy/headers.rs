//! What of a request reaches the workload, and what of its reply reaches the client.

use allot_bus_schemas::{Refusal, sites::WORKLOAD_HEADER};
use axum::{
    extract::Request,
    http::{HeaderMap, HeaderValue, StatusCode, Uri, Version, header, request::Parts},
    response::Response,
};
use cookie::Cookie;

use super::{Way, authority_of};
use crate::Gateway;

const OF_ONE_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authorization",
    "proxy-authenticate",
    "transfer-encoding",
    "upgrade",
    "te",
];

/// A workload may believe these, so they are the gateway's to set.
const OF_PROXIES: [&str; 6] = [
    "forwarded",
    "x-real-ip",
    "x-scheme",
    "x-forwarded-prefix",
    "x-forwarded-port",
    WORKLOAD_HEADER,
];

/// On the gateway's own host, these would reach beyond the one reply.
const OF_THE_ORIGIN: [&str; 6] = [
    "set-cookie",
    "clear-site-data",
    "service-worker-allowed",
    "alt-svc",
    "strict-transport-security",
    "nel",
];

fn is_allots(cookie: &str) -> bool {
    cookie.trim_start().trim_start_matches("__Host-").starts_with("allot-")
}

fn drop_those_of_one_hop(headers: &mut HeaderMap, keeps_upgrade: bool) {
    let upgrade =
        headers.get(header::UPGRADE).filter(|own| keeps_upgrade && *own != "h2c").cloned();
    let lists = headers.get_all(header::CONNECTION).iter().filter_map(|list| list.to_str().ok());
    let named: Vec<_> =
        lists.flat_map(|list| list.split(',')).map(|name| name.trim().to_owned()).collect();
    for name in OF_ONE_HOP.into_iter().chain(named.iter().map(String::as_str)) {
        headers.remove(name);
    }
    if let Some(protocol) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

pub fn for_workload(
    gateway: &Gateway,
    way: &Way,
    client_address: &str,
    parts: &mut Parts,
) -> Result<(), Refusal> {
    let malformed = || {
        Refusal::invalid("the request's address cannot be passed on; check its path and its Host")
    };
    let authority = HeaderValue::from_str(authority_of(parts)).map_err(|_| malformed())?;
    let headers = &mut parts.headers;
    let takes_trailers = headers.get(header::TE).filter(|own| *own == "trailers").cloned();
    drop_those_of_one_hop(headers, true);
    headers.extend(takes_trailers.map(|value| (header::TE, value)));
    for name in OF_PROXIES {
        headers.remove(name);
    }

    let cookies = headers
        .get_all(header::COOKIE)
        .iter()
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
    let is_own = |cookie: &&[u8]| {
        matches!(way, Way::OwnHost(_)) && !is_allots(&String::from_utf8_lossy(cookie))
    };
    let kept = cookies.filter(is_own).map(<[u8]>::trim_ascii).collect::<Vec<_>>().join(&b"; "[..]);
    headers.remove(header::COOKIE);
    headers.extend(
        HeaderValue::from_bytes(&kept)
            .ok()
            .filter(|line| !line.is_empty())
            .map(|line| (header::COOKIE, line)),
    );

    let prefix = if let Way::Shared(prefix) = way { prefix.as_str() } else { "" };
    for (name, value) in [
        ("x-forwarded-for", client_address),
        ("x-forwarded-proto", gateway.scheme()),
        ("x-forwarded-prefix", prefix),
    ] {
        if let Some(value) = HeaderValue::from_str(value).ok().filter(|value| !value.is_empty()) {
            headers.insert(name, value);
        }
    }
    headers.insert("x-forwarded-host", authority.clone());
    headers.insert(header::HOST, authority);
    let rest = parts
        .uri
        .path_and_query()
        .and_then(|whole| whole.as_str().strip_prefix(prefix))
        .ok_or_else(malformed)?;
    let path = if rest.starts_with('/') { rest.to_owned() } else { format!("/{rest}") };
    parts.uri = Uri::builder().path_and_query(path).build().map_err(|_| malformed())?;
    Ok(())
}

/// HTTP/2 has the host in the address.
pub fn for_version(request: &mut Request, is_http2: bool) {
    *request.version_mut() = if is_http2 { Version::HTTP_2 } else { Version::HTTP_11 };
    let host = is_http2.then(|| request.headers_mut().remove(header::HOST)).flatten();
    let whole = host
        .and_then(|host| format!("http://{}{}", host.to_str().ok()?, request.uri()).parse().ok());
    whole.into_iter().for_each(|whole| *request.uri_mut() = whole);
}

pub fn for_client(way: &Way, response: &mut Response) {
    let has_switched = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    // Or the reply of an HTTP/1.0 server would close the client's connection.
    *response.version_mut() = Version::HTTP_11;
    let headers = response.headers_mut();
    drop_those_of_one_hop(headers, has_switched);
    let Way::Shared(prefix) = way else {
        // A cookie for the whole domain would reach other people's workloads.
        let is_harmless = |line: &&HeaderValue| {
            let line = String::from_utf8_lossy(line.as_bytes());
            !is_allots(&line) && Cookie::parse(line).is_ok_and(|cookie| cookie.domain().is_none())
        };
        let kept: Vec<_> =
            headers.get_all(header::SET_COOKIE).iter().filter(is_harmless).cloned().collect();
        headers.remove(header::SET_COOKIE);
        headers.extend(kept.into_iter().map(|line| (header::SET_COOKIE, line)));
        headers.append(
            header::CONTENT_SECURITY_POLICY,
            HeaderValue::from_static("frame-ancestors 'self'"),
        );
        return;
    };
    for name in OF_THE_ORIGIN {
        headers.remove(name);
    }
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    let path = headers
        .get(header::LOCATION)
        .and_then(|own| own.to_str().ok())
        .filter(|own| own.starts_with('/') && !own.starts_with("//"));
    if let Some(moved) = path
        .filter(|path| !path.starts_with(prefix))
        .and_then(|path| format!("{prefix}{path}").parse().ok())
    {
        headers.insert(header::LOCATION, moved);
    }
}
