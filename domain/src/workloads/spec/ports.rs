//! Checks the ports that a pod publishes on its node, and its readiness probe.

use std::collections::BTreeSet;

use allot_bus_schemas::{Probe, ProbeHandler, Refusal, Scheme, ServiceType, WorkloadSpec};

use super::{fault::Fault, security::uses_host_network};
use crate::{
    names::{check_count, check_word},
    within::Within,
};

pub(crate) const MAX_PORTS: usize = 64;
const MAX_PROBE_PATH_BYTES: usize = 1_024;

/// The limit on a probe's times, which are in seconds, and on its thresholds, which are counts.
const MAX_PROBE_SETTING: u32 = 3_600;

pub(super) fn check_port(port: u32) -> Result<(), Refusal> {
    if !(1..=u16::MAX.into()).contains(&port) {
        return Err(Refusal::invalid("give a port from 1 to 65535"));
    }
    Ok(())
}

pub(super) fn normalise_published(
    spec: &mut WorkloadSpec,
    warnings: &mut Vec<String>,
) -> Result<(), Refusal> {
    check_count(spec.ports.len(), MAX_PORTS, "ports")?;
    if uses_host_network(spec) && !spec.ports.is_empty() {
        return Err(Refusal::invalid(
            "on the host's network a port needs no publishing; remove them",
        ));
    }
    let mut container_ports = BTreeSet::new();
    let mut external_ports = BTreeSet::new();
    for port in &mut spec.ports {
        check_port(port.container).within("container")?;
        if let Some(external) = port.external {
            check_port(external).within("external")?;
        }
        check_word::<ServiceType>(port.service_type, "serviceType")?;
        let mut is_new = container_ports.insert(port.container);
        if let Some(external) = port.external {
            port.set_service_type(ServiceType::NodePort);
            is_new &= external_ports.insert(external);
        }
        if !is_new {
            return Err(Refusal::invalid("a port is listed twice; list it once"));
        }
        if !port.is_public() {
            warnings.push(format!(
                "port {} is published only on its node's loopback address; service-type NodePort \
                 opens it to all who can reach the node",
                port.container
            ));
        }
    }
    Ok(())
}

/// Checks a readiness probe, and fills in the same defaults as Kubernetes.
pub(super) fn normalise_probe(probe: &mut Probe) -> Result<(), Fault> {
    check_setting(probe.initial_delay_seconds(), 0).within("initialDelaySeconds")?;
    check_setting(*probe.period_seconds.get_or_insert(10), 1).within("periodSeconds")?;
    check_setting(*probe.timeout_seconds.get_or_insert(1), 1).within("timeoutSeconds")?;
    check_setting(*probe.success_threshold.get_or_insert(1), 1).within("successThreshold")?;
    check_setting(*probe.failure_threshold.get_or_insert(3), 1).within("failureThreshold")?;
    normalise_handler(probe.handler.get_or_insert_default()).within("handler")
}

fn check_setting(value: u32, min: u32) -> Result<(), Refusal> {
    if !(min..=MAX_PROBE_SETTING).contains(&value) {
        return Err(Refusal::invalid(format!("give a number from {min} to {MAX_PROBE_SETTING}")));
    }
    Ok(())
}

fn normalise_handler(handler: &mut ProbeHandler) -> Result<(), Fault> {
    match (&mut handler.http_get, &handler.tcp_socket) {
        (None, None) => Err(Fault::incomplete("give httpGet or tcpSocket")),
        (Some(_), Some(_)) => Err(Fault::invalid("give one of httpGet and tcpSocket")),
        (None, Some(socket)) => Ok(check_port(socket.port)?),
        (Some(get), None) => {
            let is_printable = get.path.chars().all(|c| c.is_ascii_graphic());
            if get.path.len() > MAX_PROBE_PATH_BYTES || !is_printable {
                return Err(Fault::invalid(
                    "give a path such as /health, with spaces and other letters percent-encoded",
                ));
            }
            get.path = format!("/{}", get.path.trim_start_matches('/'));
            check_word::<Scheme>(get.scheme, "scheme")?;
            Ok(check_port(get.port)?)
        }
    }
}
