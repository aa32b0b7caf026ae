//! Converts a container: its command, variables, ports and readiness probe. To "take" a value is to
//! remove it from the Kubernetes object. Values that nothing takes are reported in warnings.

use allot_bus_schemas::{
    EnvironmentVariable, HttpGet, KeyOf, PodField, Port, Probe, ProbeHandler, Probes, Protocol,
    PullPolicy, Refusal, Scheme, ServingPort, TcpSocket, WorkloadSpec,
};
use serde_json::json;

use crate::{
    ignored::{self, Part},
    leftovers::is_empty,
    metadata::GpuFraction,
    objects::{Container, ContainerPort, KeyReference, Variable},
    resources,
    values::{read_number, refuse_if_present, take_text, take_word, take_words},
};

/// Run:ai reads the limit of a GPU fraction from this variable.
const GPU_LIMIT_VARIABLE: &str = "RUNAI_GPU_MEMORY_LIMIT";

/// Converts all of a container but its mounts and its security context, which need the pod too.
pub fn convert(
    container: &mut Container,
    gpu_fraction: &GpuFraction,
    warnings: &mut Vec<String>,
) -> Result<WorkloadSpec, Refusal> {
    ignored::discard(Part::Container, &mut container.other);
    refuse_if_present(
        &container.env_from,
        "envFrom",
        "name each variable under env, with a secretKeyRef or a configMapKeyRef",
    )?;
    let mut compute = resources::convert(&mut container.resources, gpu_fraction)
        .map_err(|refusal| refusal.within("resources"))?;

    let mut environment_variables = Vec::new();
    for variable in &mut container.env {
        let variable = take_variable(variable).map_err(|refusal| refusal.within("env"))?;
        if variable.name != GPU_LIMIT_VARIABLE {
            environment_variables.push(variable);
        } else if let Some(limit) = variable.value {
            // The limit is either a portion of a GPU or an amount of memory.
            match limit.parse::<f64>() {
                Ok(portion) if portion <= 1.0 => {
                    compute.gpu_portion_limit = Some(read_number(&limit, "env")?);
                }
                _ => compute.gpu_memory_limit = Some(limit),
            }
        }
    }

    // The probe may refer to a port by name, so it must be read before the ports are taken.
    let probes = take_probes(container).map_err(|refusal| refusal.within("readinessProbe"))?;
    let ports = take_host_ports(&mut container.ports)?;
    let spec = WorkloadSpec {
        image: take_text(&mut container.image),
        image_pull_policy: take_word::<PullPolicy>(
            &mut container.image_pull_policy,
            "imagePullPolicy",
        )?,
        command: take_words(&mut container.command, "command")?,
        args: take_words(&mut container.args, "args")?,
        working_dir: take_text(&mut container.working_dir),
        compute: Some(compute),
        environment_variables,
        probes,
        ports,
        ..WorkloadSpec::default()
    };
    warn_of_variable_references(&spec, warnings);
    Ok(spec)
}

fn take_variable(variable: &mut Variable) -> Result<EnvironmentVariable, Refusal> {
    let mut converted = EnvironmentVariable {
        name: take_text(&mut variable.name),
        value: variable.value.take(),
        ..EnvironmentVariable::default()
    };
    let source = &mut variable.value_from;
    if is_empty(&json!(source)) {
        // In Kubernetes, a variable without a value is set and empty.
        converted.value.get_or_insert_default();
    } else if let Some(secret) = &mut source.secret_key_ref {
        converted.secret = Some(take_key(secret));
    } else if let Some(config_map) = &mut source.config_map_key_ref {
        converted.config_map = Some(take_key(config_map));
    } else if let Some(field) = &mut source.field_ref {
        ignored::discard(Part::FieldReference, &mut field.other);
        converted.pod_field_ref = Some(PodField { path: take_text(&mut field.field_path) });
    } else {
        return Err(Refusal::invalid(
            "give a value, a secretKeyRef, a configMapKeyRef or a fieldRef",
        ));
    }
    Ok(converted)
}

fn take_key(reference: &mut KeyReference) -> KeyOf {
    KeyOf { name: take_text(&mut reference.name), key: take_text(&mut reference.key) }
}

/// Warns of each `$(NAME)` that Kubernetes would replace by a variable's value.
fn warn_of_variable_references(spec: &WorkloadSpec, warnings: &mut Vec<String>) {
    let values = spec.environment_variables.iter().filter_map(|variable| variable.value.as_ref());
    let texts: Vec<_> = spec.command.iter().chain(&spec.args).chain(values).collect();
    for variable in &spec.environment_variables {
        let reference = format!("$({})", variable.name);
        if texts.iter().any(|text| text.contains(&reference)) {
            warnings.push(format!(
                "{reference} is not expanded; have the program, or a shell, read the variable"
            ));
        }
    }
}

fn is_tcp(port: &ContainerPort) -> bool {
    matches!(port.protocol.as_deref(), None | Some("TCP"))
}

/// Takes the ports that are published on the node.
fn take_host_ports(ports: &mut [ContainerPort]) -> Result<Vec<Port>, Refusal> {
    let mut published = Vec::new();
    for port in ports.iter_mut().filter(|port| port.host_port.is_some()) {
        if !is_tcp(port) {
            let refusal = Refusal::invalid("only TCP is published; remove the others");
            return Err(refusal.within("ports"));
        }
        let external = port.host_port.take();
        published.push(Port { container: take_port_number(port), external, ..Port::default() });
    }
    Ok(published)
}

/// Takes the port on which a Deployment serves requests. It is the first TCP port whose name tells
/// its protocol, or else the first TCP port.
pub fn take_serving_port(container: &mut Container) -> Option<ServingPort> {
    let port = container
        .ports
        .iter_mut()
        .filter(|port| port.container_port.is_some() && is_tcp(port))
        .min_by_key(|port| protocol_in_name(port) == Protocol::Unspecified)?;
    let protocol = protocol_in_name(port).into();
    Some(ServingPort { container: take_port_number(port), protocol, ..ServingPort::default() })
}

/// Reads the protocol from a port's name, such as `http` or `grpc-api`.
fn protocol_in_name(port: &ContainerPort) -> Protocol {
    let first_word = port.name.as_deref().and_then(|name| name.split('-').next());
    match first_word {
        Some("http" | "http1") => Protocol::Http,
        Some("grpc" | "h2c") => Protocol::Grpc,
        _ => Protocol::Unspecified,
    }
}

/// Takes the number of a TCP port, and with it the name and the protocol, which are not needed.
fn take_port_number(port: &mut ContainerPort) -> u32 {
    port.name = None;
    port.protocol = None;
    port.container_port.take().unwrap_or(0)
}

/// Takes a readiness probe that uses HTTP or TCP. Any other kind is left in `container`, and is
/// later reported in a warning as left out.
fn take_probes(container: &mut Container) -> Result<Option<Box<Probes>>, Refusal> {
    let probe = &mut container.readiness_probe;
    let mut handler = ProbeHandler::default();
    if let Some(http_get) = &mut probe.http_get {
        handler.http_get = Some(HttpGet {
            path: take_text(&mut http_get.path),
            port: probed_port(http_get.port.take(), &container.ports)?,
            scheme: take_word::<Scheme>(&mut http_get.scheme, "scheme")?,
        });
    } else if let Some(tcp_socket) = &mut probe.tcp_socket {
        let port = probed_port(tcp_socket.port.take(), &container.ports)?;
        handler.tcp_socket = Some(TcpSocket { port });
    } else {
        return Ok(None);
    }
    let readiness = Probe {
        initial_delay_seconds: probe.initial_delay_seconds.take(),
        period_seconds: probe.period_seconds.take(),
        timeout_seconds: probe.timeout_seconds.take(),
        success_threshold: probe.success_threshold.take(),
        failure_threshold: probe.failure_threshold.take(),
        handler: Some(handler),
    };
    Ok(Some(Box::new(Probes { readiness: Some(readiness) })))
}

/// Returns the number of a probe's port, or 0 if it has none.
fn probed_port(name_or_number: Option<String>, ports: &[ContainerPort]) -> Result<u32, Refusal> {
    let Some(text) = name_or_number else { return Ok(0) };
    match ports.iter().find(|port| port.name.as_ref() == Some(&text)) {
        Some(port) => Ok(port.container_port.unwrap_or(0)),
        None => read_number(&text, "port"),
    }
}
