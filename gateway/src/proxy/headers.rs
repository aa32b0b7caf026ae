//! Rewrites the headers of a request for the workload, and those of its response for the client.
//!
//! Neither side is trusted. A client must not forge what a workload learns from the proxy. A
//! workload must not see the gateway's cookies, or affect any host but its own.

use allot_bus_schemas::{Refusal, sites::WORKLOAD_HEADER};
use axum::{
    extract::Request,
    http::{HeaderMap, HeaderValue, StatusCode, Uri, Version, header, request::Parts},
    response::Response,
};
use cookie::Cookie;

use super::target::{Addressing, authority_of};
use crate::{Gateway, browser::is_gateway_cookie};

/// These describe one connection, so a proxy does not pass them on.
const HOP_BY_HOP_HEADERS: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authorization",
    "proxy-authenticate",
    "transfer-encoding",
    "upgrade",
    "te",
];

/// A workload may believe that these come from a proxy, so any that a client sent are removed.
const FORWARDING_HEADERS: [&str; 6] = [
    "forwarded",
    "x-real-ip",
    "x-scheme",
    "x-forwarded-prefix",
    "x-forwarded-port",
    WORKLOAD_HEADER,
];

/// These change how a browser treats the whole origin, beyond the one response. A workload may not
/// send them from the gateway's own host.
const ORIGIN_WIDE_HEADERS: [&str; 6] = [
    "set-cookie",
    "clear-site-data",
    "service-worker-allowed",
    "alt-svc",
    "strict-transport-security",
    "nel",
];

pub fn rewrite_request(
    gateway: &Gateway,
    addressing: &Addressing,
    parts: &mut Parts,
) -> Result<(), Refusal> {
    let malformed = || {
        Refusal::invalid("the request's address cannot be passed on; check its path and its Host")
    };
    let client_address = gateway.origin_of(parts).address;
    let authority = HeaderValue::from_str(authority_of(parts)).map_err(|_| malformed())?;
    let headers = &mut parts.headers;

    let accepts_trailers = headers.get(header::TE).is_some_and(|value| value == "trailers");
    remove_hop_by_hop_except_upgrade(headers);
    // gRPC servers require this hop-by-hop header.
    if accepts_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    for name in FORWARDING_HEADERS {
        headers.remove(name);
    }

    let prefix = match addressing {
        Addressing::WorkloadHost { .. } => {
            remove_gateway_cookies(headers);
            ""
        }
        Addressing::GatewayHost { prefix } => {
            // No cookie on this host belongs to the workload.
            headers.remove(header::COOKIE);
            prefix.as_str()
        }
    };

    for (name, value) in [
        ("x-forwarded-for", client_address.as_str()),
        ("x-forwarded-proto", gateway.scheme()),
        ("x-forwarded-prefix", prefix),
    ] {
        if !value.is_empty()
            && let Ok(value) = HeaderValue::from_str(value)
        {
            headers.insert(name, value);
        }
    }
    headers.insert("x-forwarded-host", authority.clone());
    headers.insert(header::HOST, authority);
    parts.uri = strip_path_prefix(&parts.uri, prefix).ok_or_else(malformed)?;
    Ok(())
}

/// Returns the path and query of `uri`, without `prefix`.
fn strip_path_prefix(uri: &Uri, prefix: &str) -> Option<Uri> {
    let rest = uri.path_and_query()?.as_str().strip_prefix(prefix)?;
    let path = if rest.starts_with('/') { rest.to_owned() } else { format!("/{rest}") };
    Uri::builder().path_and_query(path).build().ok()
}

/// Removes the gateway's cookies from a request, and joins the others into one header. This works
/// on bytes, so that a cookie that is not UTF-8 reaches the workload unchanged.
fn remove_gateway_cookies(headers: &mut HeaderMap) {
    let workload_cookies: Vec<_> = headers
        .get_all(header::COOKIE)
        .iter()
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b';'))
        .filter(|cookie| !is_gateway_cookie(&String::from_utf8_lossy(cookie)))
        .map(<[u8]>::trim_ascii)
        .collect();
    let line = workload_cookies.join(b"; ".as_slice());
    headers.remove(header::COOKIE);
    if !line.is_empty()
        && let Ok(line) = HeaderValue::from_bytes(&line)
    {
        headers.insert(header::COOKIE, line);
    }
}

/// Sets the version of HTTP that the pod speaks. HTTP/2 has the host in the URI, not in `Host`.
pub fn set_version(request: &mut Request, version: Version) {
    *request.version_mut() = version;
    if version == Version::HTTP_2
        && let Some(host) = request.headers_mut().remove(header::HOST)
        && let Ok(host) = host.to_str()
        && let Ok(uri) = format!("http://{host}{}", request.uri()).parse()
    {
        *request.uri_mut() = uri;
    }
}

pub fn rewrite_response(addressing: &Addressing, response: &mut Response) {
    // A response that said HTTP/1.0, as the pod's may, would close the client's connection.
    *response.version_mut() = Version::HTTP_11;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        remove_hop_by_hop_except_upgrade(response.headers_mut());
    } else {
        remove_hop_by_hop(response.headers_mut());
    }
    match addressing {
        Addressing::WorkloadHost { .. } => confine_to_workload_host(response.headers_mut()),
        Addressing::GatewayHost { prefix } => {
            sandbox(response.headers_mut());
            add_prefix_to_redirect(response.headers_mut(), prefix);
        }
    }
}

/// Lets a response set only its own host's cookies, and keeps other hosts from framing it.
fn confine_to_workload_host(headers: &mut HeaderMap) {
    let set_cookies: Vec<_> = headers.get_all(header::SET_COOKIE).iter().cloned().collect();
    headers.remove(header::SET_COOKIE);
    for line in set_cookies {
        if may_set_cookie(&String::from_utf8_lossy(line.as_bytes())) {
            headers.append(header::SET_COOKIE, line);
        }
    }
    let policy = HeaderValue::from_static("frame-ancestors 'self'");
    headers.append(header::CONTENT_SECURITY_POLICY, policy);
}

/// A cookie with a `Domain` is refused, because it could reach other people's workloads.
fn may_set_cookie(line: &str) -> bool {
    !is_gateway_cookie(line) && Cookie::parse(line).is_ok_and(|cookie| cookie.domain().is_none())
}

/// Keeps a response on the gateway's own host from running scripts or changing that origin.
fn sandbox(headers: &mut HeaderMap) {
    for name in ORIGIN_WIDE_HEADERS {
        headers.remove(name);
    }
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
}

/// A workload that ignores `X-Forwarded-Prefix` redirects to paths without the prefix, which would
/// lead to the gateway's own routes.
fn add_prefix_to_redirect(headers: &mut HeaderMap, prefix: &str) {
    let Some(Ok(location)) = headers.get(header::LOCATION).map(HeaderValue::to_str) else { return };
    let is_absolute_path = location.starts_with('/') && !location.starts_with("//");
    if is_absolute_path
        && !location.starts_with(prefix)
        && let Ok(location) = format!("{prefix}{location}").parse()
    {
        headers.insert(header::LOCATION, location);
    }
}

/// Removes the standard hop-by-hop headers, and any others that `Connection` names.
fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named_in_connection: Vec<_> = headers
        .get_all(header::CONNECTION)
        .iter()
        .filter_map(|list| list.to_str().ok())
        .flat_map(|list| list.split(','))
        .map(|name| name.trim().to_owned())
        .collect();
    for name in HOP_BY_HOP_HEADERS {
        headers.remove(name);
    }
    for name in named_in_connection {
        headers.remove(name.as_str());
    }
}

/// Removes the hop-by-hop headers, but keeps an upgrade unless it is to `h2c`. Such a connection
/// would carry further HTTP requests, whose headers the proxy could not rewrite.
fn remove_hop_by_hop_except_upgrade(headers: &mut HeaderMap) {
    let upgrade = headers.get(header::UPGRADE).cloned();
    remove_hop_by_hop(headers);
    if let Some(protocol) = upgrade
        && protocol.to_str().is_ok_and(|offer| !offer.to_ascii_lowercase().contains("h2c"))
    {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upgrade_to_h2c_is_dropped_however_it_is_written() {
        for (offer, is_kept) in
            [("websocket", true), ("h2c", false), ("H2C", false), ("websocket, h2c", false)]
        {
            let mut headers =
                HeaderMap::from_iter([(header::UPGRADE, HeaderValue::from_static(offer))]);
            remove_hop_by_hop_except_upgrade(&mut headers);
            assert_eq!(headers.contains_key(header::UPGRADE), is_kept, "{offer}");
        }
    }
}
