//! Checks the fields about the ports that the gateway serves, and about autoscaling.

use allot_bus_schemas::{
    Audience, Autoscaling, Metric, Protocol, Refusal, ServingPort, WorkloadSpec,
};

use super::{
    fault::{Fault, incomplete, invalid},
    ports::{MAX_PORTS, check_port},
};
use crate::{
    names::{check_count, check_text, check_word},
    within::Within,
};

const MAX_REPLICAS: usize = 1_000;
const MAX_AUTHORIZED_NAMES: usize = 256;
const DEFAULT_REQUEST_TIMEOUT_SECONDS: u32 = 600;
const DEFAULT_SCALE_DOWN_DELAY_SECONDS: u32 = 60;

/// The autoscaler aims to load each replica to this percentage of the metric's threshold.
const DEFAULT_THRESHOLD_PERCENTAGE: f64 = 70.0;

/// No timeout or delay in this file may be longer than a day.
const MAX_SECONDS: u32 = 24 * 3_600;

pub fn request_timeout_seconds(spec: &WorkloadSpec) -> u32 {
    spec.serving_configuration
        .and_then(|configuration| configuration.request_timeout_seconds)
        .unwrap_or(DEFAULT_REQUEST_TIMEOUT_SECONDS)
}

pub(super) fn normalise_exposed_urls(spec: &mut WorkloadSpec) -> Result<(), Fault> {
    let serving_port = spec.serving_port.as_ref().map(|port| port.container);
    check_count(spec.exposed_urls.len(), MAX_PORTS, "exposed ports")?;
    for exposed in &mut spec.exposed_urls {
        check_port(exposed.container).within("container")?;
        if serving_port == Some(exposed.container) {
            return invalid("container", "it is the serving port, which has a URL already");
        }
        check_text(&exposed.tool_type).within("toolType")?;
        check_text(&exposed.tool_name).within("toolName")?;
        normalise_authorized(&mut exposed.authorized_users, &exposed.authorized_groups)?;
    }
    Ok(())
}

fn normalise_authorized(users: &mut [String], groups: &[String]) -> Result<(), Refusal> {
    check_count(users.len() + groups.len(), MAX_AUTHORIZED_NAMES, "users and groups")?;
    for name in users.iter_mut() {
        *name = name.trim().to_lowercase();
    }
    users.iter().chain(groups).try_for_each(|name| check_text(name))
}

/// Returns whether an inference workload has replicas. If it has none, the workload is one pod that
/// gets no requests.
pub(super) fn has_replicas(spec: &WorkloadSpec, has_leader: bool) -> bool {
    has_leader
        || spec.serving_port.is_some()
        || spec.autoscaling.is_some()
        || spec.serving_configuration.is_some()
}

/// Checks the spec of an inference workload that has replicas.
pub(super) fn normalise(spec: &mut WorkloadSpec) -> Result<(), Fault> {
    if let Some(configuration) = spec.serving_configuration {
        check_timeout(configuration.request_timeout_seconds)
            .within("servingConfiguration.requestTimeoutSeconds")?;
        check_timeout(configuration.initialization_timeout_seconds)
            .within("servingConfiguration.initializationTimeoutSeconds")?;
    }
    if let Some(port) = &mut spec.serving_port {
        normalise_serving_port(port).within("servingPort")?;
    }
    let autoscaling = spec.autoscaling.get_or_insert_default();
    normalise_autoscaling(autoscaling).within("autoscaling")?;
    if spec.serving_port.is_none() && autoscaling.min_replicas != autoscaling.max_replicas {
        let problem = "autoscaling counts the requests to the serving port; give that port";
        return incomplete("servingPort", problem);
    }
    Ok(())
}

fn check_timeout(seconds: Option<u32>) -> Result<(), Refusal> {
    if seconds.is_some_and(|seconds| !(1..=MAX_SECONDS).contains(&seconds)) {
        return Err(Refusal::invalid("give from 1 second to a day"));
    }
    Ok(())
}

fn normalise_serving_port(port: &mut ServingPort) -> Result<(), Fault> {
    if port.container == 0 {
        return incomplete("container", "give the port that it listens on");
    }
    check_port(port.container).within("container")?;
    if check_word::<Protocol>(port.protocol, "protocol")? == Protocol::Unspecified {
        port.set_protocol(Protocol::Http);
    }
    let audience: Audience = check_word(port.authorization_type, "authorizationType")?;
    if !port.authorized_users.is_empty() || !port.authorized_groups.is_empty() {
        match audience {
            Audience::Unspecified | Audience::AuthorizedUsersOrGroups => {
                port.set_authorization_type(Audience::AuthorizedUsersOrGroups);
            }
            Audience::Public | Audience::AuthenticatedUsers | Audience::ProjectMembers => {
                return invalid(
                    "authorizationType",
                    "that lets in more than those who are named; make it authorizedUsersOrGroups, \
                     or name nobody",
                );
            }
        }
    }
    Ok(normalise_authorized(&mut port.authorized_users, &port.authorized_groups)?)
}

/// `initialReplicas` and `activationReplicas` get no default here, so that they follow the bounds
/// when an update changes those.
fn normalise_autoscaling(scaling: &mut Autoscaling) -> Result<(), Fault> {
    let max_is_specified = scaling.max_replicas.is_some();
    let min = *scaling.min_replicas.get_or_insert(1);
    let max = *scaling.max_replicas.get_or_insert(min.max(1));
    check_count(max as usize, MAX_REPLICAS, "replicas").within("maxReplicas")?;
    let metric: Metric = check_word(scaling.metric, "metric")?;
    if uses_threshold_percentage(metric) {
        scaling.metric_threshold_percentage.get_or_insert(DEFAULT_THRESHOLD_PERCENTAGE);
    }
    scaling.scale_down_delay_seconds.get_or_insert(DEFAULT_SCALE_DOWN_DELAY_SECONDS);
    check_autoscaling_ranges(scaling)?;

    // If the maximum is only our default, a template or a policy may still supply a higher one.
    let above_max = if max_is_specified { invalid } else { incomplete };
    if scaling.initial_replicas() > max {
        return above_max("initialReplicas", "give at most maxReplicas");
    }
    if scaling.activation_replicas() > max {
        return above_max("activationReplicas", "give from 1 to maxReplicas");
    }
    if metric == Metric::Unspecified {
        if can_grow(scaling) || scaling.metric_threshold.is_some() {
            let remedy = "say what to scale by: concurrency, throughput or latency";
            return incomplete("metric", remedy);
        }
    } else if scaling.metric_threshold.is_none() {
        let remedy = "give the highest value of the metric that one replica should handle";
        return incomplete("metricThreshold", remedy);
    } else if !max_is_specified {
        let remedy = "with a metric, give the most replicas that it may grow to";
        return incomplete("maxReplicas", remedy);
    }
    Ok(())
}

fn check_autoscaling_ranges(scaling: &Autoscaling) -> Result<(), Fault> {
    if scaling.max_replicas() < scaling.min_replicas().max(1) {
        return invalid("maxReplicas", "give at least 1, and at least minReplicas");
    }
    if scaling.activation_replicas == Some(0) {
        return invalid("activationReplicas", "give from 1 to maxReplicas");
    }
    if scaling.metric_threshold == Some(0) {
        return invalid("metricThreshold", "give a number from 1");
    }
    if scaling.metric_threshold_percentage.is_some_and(|share| !(1.0..=100.0).contains(&share)) {
        return invalid("metricThresholdPercentage", "give from 1 to 100");
    }
    if scaling.scale_down_delay_seconds() > MAX_SECONDS {
        return invalid("scaleDownDelaySeconds", "give at most a day");
    }
    if scaling.scale_to_zero_retention_seconds() > MAX_SECONDS {
        return invalid("scaleToZeroRetentionSeconds", "give at most a day");
    }
    Ok(())
}

/// Returns whether the bounds leave a metric anything to decide. Scaling between zero replicas and
/// one needs no metric, because it depends only on whether there are requests.
pub(crate) fn can_grow(scaling: &Autoscaling) -> bool {
    scaling.max_replicas() > scaling.min_replicas().max(1)
}

/// Warns of autoscaling settings that have no effect. They are not refused, because somebody who
/// asks for a constant number of replicas cannot remove what a template, a policy or the spec
/// before an update says about scaling.
pub(super) fn warn_of_unused_settings(scaling: &Autoscaling, warnings: &mut Vec<String>) {
    let mut warn = |field: &str, condition: &str| {
        warnings.push(format!("autoscaling.{field} has no effect unless {condition}"));
    };
    let metric = scaling.metric();
    if metric != Metric::Unspecified && !can_grow(scaling) {
        warn("metric", "maxReplicas is above minReplicas and 1");
    }
    if scaling.metric_threshold_percentage.is_some() && !uses_threshold_percentage(metric) {
        warn("metricThresholdPercentage", "the metric is concurrency or throughput");
    }
    if scaling.min_replicas() > 0 {
        if scaling.activation_replicas.is_some() {
            warn("activationReplicas", "minReplicas is 0");
        }
        if scaling.scale_to_zero_retention_seconds() > 0 {
            warn("scaleToZeroRetentionSeconds", "minReplicas is 0");
        }
    }
}

fn uses_threshold_percentage(metric: Metric) -> bool {
    matches!(metric, Metric::Concurrency | Metric::Throughput)
}
