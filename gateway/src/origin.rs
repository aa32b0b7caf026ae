//! Finds out where a request came from.

use std::{
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use allot_bus_schemas::Origin;
use axum::{
    extract::{ConnectInfo, FromRequestParts},
    http::request::Parts,
};

use crate::{Gateway, listener::is_in_networks};

/// Extracts a request's [`Origin`]: the client's address, the method and the path. This has nothing
/// to do with HTTP's `Origin` header.
pub struct RequestOrigin(pub Origin);

impl FromRequestParts<Arc<Gateway>> for RequestOrigin {
    type Rejection = Infallible;

    async fn from_request_parts(
        parts: &mut Parts,
        gateway: &Arc<Gateway>,
    ) -> Result<Self, Infallible> {
        Ok(Self(gateway.origin_of(parts)))
    }
}

impl Gateway {
    pub fn origin_of(&self, parts: &Parts) -> Origin {
        let address = self.client_address(parts);
        Origin {
            address: address.map(|address| address.to_string()).unwrap_or_default(),
            http_method: parts.method.to_string(),
            url: parts.uri.path().to_owned(),
        }
    }

    /// Each proxy appends its peer to `X-Forwarded-For`, and the client can put anything before
    /// that. So this walks back from the end, only as long as a trusted proxy wrote the entry.
    fn client_address(&self, parts: &Parts) -> Option<IpAddr> {
        let peer = parts.extensions.get::<ConnectInfo<SocketAddr>>()?;
        let mut address = peer.ip().to_canonical();
        let lines = parts.headers.get_all("x-forwarded-for");
        let lists = lines.iter().filter_map(|line| line.to_str().ok());
        for hop in lists.flat_map(|list| list.split(',')).rev() {
            if !is_in_networks(&self.trusted_proxies, address) {
                break;
            }
            let Ok(hop) = hop.trim().parse::<IpAddr>() else { break };
            address = hop.to_canonical();
        }
        Some(address)
    }
}
