//! Reads which workload a request is for, from its host name, a header or its path.

use allot_bus_schemas::{
    Visit,
    sites::{SERVE_PATH, WORKLOAD_HEADER, parse_label},
};
use axum::http::{header, request::Parts};

use crate::Gateway;

pub struct Target {
    pub addressing: Addressing,
    /// The cluster's name, which is empty unless the request specifies it.
    pub cluster: String,
    /// The workload and its port, in the form in which the projections service is asked about them.
    pub visit: Visit,
}

/// How a request names its workload.
pub enum Addressing {
    /// The request came to the workload's host name. `authority` is that host and its port, as the
    /// client spelled them.
    WorkloadHost { authority: String },
    /// The request came to the gateway's own host. `prefix` is the part of the path that named the
    /// workload, and is empty if a header did.
    GatewayHost { prefix: String },
}

/// Returns the host and port that a request is for. HTTP/2 has them in the URI, and HTTP/1.1
/// usually in `Host`.
pub fn authority_of(parts: &Parts) -> &str {
    match parts.uri.authority() {
        Some(authority) => authority.as_str(),
        None => parts.headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or(""),
    }
}

impl Gateway {
    /// Returns `None` if the request is for the gateway itself.
    pub(super) fn target_of(&self, parts: &Parts) -> Option<Target> {
        let authority = authority_of(parts);
        if let Some(visit) = self.workload_at(authority) {
            let addressing = Addressing::WorkloadHost { authority: authority.to_owned() };
            return Some(Target { addressing, cluster: String::new(), visit });
        }
        if let Some(value) = parts.headers.get(WORKLOAD_HEADER) {
            // A value that is not text names no workload, and is refused as an unknown one.
            let names = value.to_str().unwrap_or_default().splitn(3, '/').collect();
            return Some(on_gateway_host(String::new(), names));
        }
        let names: Vec<_> = parts.uri.path().strip_prefix(SERVE_PATH)?.split('/').take(3).collect();
        let prefix = format!("{SERVE_PATH}{}", names.join("/"));
        Some(on_gateway_host(prefix, names))
    }

    /// Returns the workload and port that a host name beneath the workload domain stands for.
    pub(super) fn workload_at(&self, authority: &str) -> Option<Visit> {
        let host = authority.split(':').next()?.to_ascii_lowercase();
        let (label, domain) = host.split_once('.')?;
        if self.workload_domain.as_deref() != Some(domain) {
            return None;
        }
        parse_label(label)
    }
}

/// `names` is the cluster, the project and the workload. Those at the front may be missing.
fn on_gateway_host(prefix: String, mut names: Vec<&str>) -> Target {
    let name = names.pop().unwrap_or_default().to_owned();
    let project = names.pop().unwrap_or_default().to_owned();
    let cluster = names.pop().unwrap_or_default().to_owned();
    Target {
        addressing: Addressing::GatewayHost { prefix },
        cluster,
        visit: Visit { project, name, ..Visit::default() },
    }
}
