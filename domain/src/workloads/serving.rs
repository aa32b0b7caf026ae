//! The ports that the gateway reaches: checking what a spec says of them, and who may visit.

use allot_bus_schemas::{
    Audience, Autoscaling, Metric, Protocol, Refusal, ServingPort, WorkloadSpec,
};

use super::{
    Workload,
    container::{MAX_PORTS, check_port},
    needs::{check_faults, incomplete},
};
use crate::{
    State, SubjectId,
    access::{Grants, Holder, Noun, Permission, Sender, Verb},
    names::{check_count, check_text, check_word},
};

const MAX_REPLICAS: usize = 1_000;
const MAX_NAMED: usize = 256;
const DEFAULT_REQUEST_TIMEOUT_SECONDS: u32 = 600;
const DEFAULT_SCALE_DOWN_DELAY_SECONDS: u32 = 60;
const DEFAULT_PERCENTAGE: f64 = 70.0;
const MAX_SECONDS: u32 = 24 * 3_600;

pub fn request_timeout_seconds(spec: &WorkloadSpec) -> u32 {
    spec.serving_configuration
        .and_then(|own| own.request_timeout_seconds)
        .unwrap_or(DEFAULT_REQUEST_TIMEOUT_SECONDS)
}

pub(super) fn normalise_exposed(spec: &mut WorkloadSpec) -> Result<(), Refusal> {
    let served = spec.serving_port.as_ref().map(|own| own.container);
    let mut check = || {
        check_count(spec.exposed_urls.len(), MAX_PORTS, "exposed ports")?;
        spec.exposed_urls.iter_mut().try_for_each(|own| {
            check_port(own.container).map_err(|refusal| refusal.within("container"))?;
            check_faults(
                &[(
                    served == Some(own.container),
                    "container",
                    "it is the serving port, which has a URL already",
                )],
                &[],
            )?;
            for (field, text) in [("toolType", &own.tool_type), ("toolName", &own.tool_name)] {
                Some(text)
                    .filter(|text| !text.is_empty())
                    .map_or(Ok(()), |text| check_text(text))
                    .map_err(|r| r.within(field))?;
            }
            normalise_names(&mut own.authorized_users, &own.authorized_groups)
        })
    };
    check().map_err(|refusal: Refusal| refusal.within("exposedUrls"))
}

fn normalise_names(users: &mut [String], groups: &[String]) -> Result<(), Refusal> {
    check_count(users.len() + groups.len(), MAX_NAMED, "users and groups")?;
    users.iter_mut().for_each(|name| *name = name.trim().to_lowercase());
    users.iter().chain(groups).try_for_each(|name| check_text(name))
}

/// Of an inference workload. Returns whether it has replicas, rather than being one pod that nothing is routed to.
pub(super) fn normalise(spec: &mut WorkloadSpec, has_leader: bool) -> Result<bool, Refusal> {
    if spec.serving_port.is_none()
        && spec.autoscaling.is_none()
        && spec.serving_configuration.is_none()
        && !has_leader
    {
        return Ok(false);
    }
    let times = spec.serving_configuration.unwrap_or_default();
    let is_wrong =
        |seconds: Option<u32>| seconds.is_some_and(|seconds| !(1..=MAX_SECONDS).contains(&seconds));
    let faults = [
        (
            is_wrong(times.request_timeout_seconds),
            "requestTimeoutSeconds",
            "give from 1 second to a day",
        ),
        (
            is_wrong(times.initialization_timeout_seconds),
            "initializationTimeoutSeconds",
            "give from 1 second to a day",
        ),
    ];
    check_faults(&faults, &[]).map_err(|refusal| refusal.within("servingConfiguration"))?;
    spec.serving_port
        .iter_mut()
        .try_for_each(normalise_port)
        .map_err(|refusal| refusal.within("servingPort"))?;
    let scaling = spec.autoscaling.get_or_insert_default();
    normalise_scaling(scaling).map_err(|refusal| refusal.within("autoscaling"))?;
    if spec.serving_port.is_none() && scaling.min_replicas != scaling.max_replicas {
        return Err(
            incomplete("it is scaled by its requests, so give it one").within("servingPort")
        );
    }
    Ok(true)
}

fn normalise_port(port: &mut ServingPort) -> Result<(), Refusal> {
    check_faults(&[], &[(port.container == 0, "container", "give the port that it listens on")])?;
    check_port(port.container).map_err(|refusal| refusal.within("container"))?;
    if check_word::<Protocol>(port.protocol, "protocol")? == Protocol::Unspecified {
        port.set_protocol(Protocol::Http);
    }
    let names_some = !(port.authorized_users.is_empty() && port.authorized_groups.is_empty());
    match check_word::<Audience>(port.authorization_type, "authorizationType")? {
        Audience::Unspecified if names_some => {
            port.set_authorization_type(Audience::AuthorizedUsersOrGroups)
        }
        Audience::Public | Audience::AuthenticatedUsers | Audience::ProjectMembers
            if names_some =>
        {
            let problem = "that lets in more than those who are named; make it authorizedUsersOrGroups, or name nobody";
            return Err(Refusal::invalid(problem).within("authorizationType"));
        }
        _ => {}
    }
    normalise_names(&mut port.authorized_users, &port.authorized_groups)
}

/// The initial and activation replicas stay unstated, so that they follow the bounds through an update.
fn normalise_scaling(own: &mut Autoscaling) -> Result<(), Refusal> {
    let has_most = own.max_replicas.is_some();
    let least = *own.min_replicas.get_or_insert(1);
    let most = *own.max_replicas.get_or_insert(least.max(1));
    check_count(most as usize, MAX_REPLICAS, "replicas")
        .map_err(|refusal| refusal.within("maxReplicas"))?;
    let metric = check_word::<Metric>(own.metric, "metric")?;
    let has_metric = metric != Metric::Unspecified;
    if aims_at_share(metric) {
        own.metric_threshold_percentage.get_or_insert(DEFAULT_PERCENTAGE);
    }
    let delay = *own.scale_down_delay_seconds.get_or_insert(DEFAULT_SCALE_DOWN_DELAY_SECONDS);
    let beyond_most = [
        (own.initial_replicas() > most, "initialReplicas", "give at most maxReplicas"),
        (own.activation_replicas() > most, "activationReplicas", "give from 1 to maxReplicas"),
    ];
    let wrong = [
        (most == 0 || most < least, "maxReplicas", "give at least 1, and at least minReplicas"),
        (own.activation_replicas == Some(0), "activationReplicas", "give from 1 to maxReplicas"),
        (own.metric_threshold == Some(0), "metricThreshold", "give a number from 1"),
        (
            own.metric_threshold_percentage.is_some_and(|share| !(1.0..=100.0).contains(&share)),
            "metricThresholdPercentage",
            "give from 1 to 100",
        ),
        (delay > MAX_SECONDS, "scaleDownDelaySeconds", "give at most a day"),
        (
            own.scale_to_zero_retention_seconds() > MAX_SECONDS,
            "scaleToZeroRetentionSeconds",
            "give at most a day",
        ),
    ];
    let lacking = [
        (
            !has_metric && (can_grow(own) || own.metric_threshold.is_some()),
            "metric",
            "say what to scale by: concurrency, throughput or latency",
        ),
        (
            has_metric && own.metric_threshold.is_none(),
            "metricThreshold",
            "give the most that one replica should have of the metric",
        ),
        (
            has_metric && !has_most,
            "maxReplicas",
            "with a metric, give the most replicas that it may grow to",
        ),
    ];
    check_faults(&wrong, &[])?;
    check_faults(if has_most { &beyond_most } else { &[] }, &[&beyond_most[..], &lacking].concat())
}

/// Whether its bounds leave a metric anything to decide. Requests alone decide between none and one.
pub(super) fn can_grow(own: &Autoscaling) -> bool {
    own.max_replicas() > own.min_replicas().max(1)
}

/// Warnings rather than refusals: whoever fixes the number of replicas cannot take back what a template, a policy or
/// the spec before an update says of scaling.
pub(super) fn without_effect(own: &Autoscaling) -> impl Iterator<Item = String> {
    let stays_up = own.min_replicas() > 0;
    let fields = [
        (
            own.metric() != Metric::Unspecified && !can_grow(own),
            "metric",
            "maxReplicas is above minReplicas and 1",
        ),
        (
            own.metric_threshold_percentage.is_some() && !aims_at_share(own.metric()),
            "metricThresholdPercentage",
            "the metric is concurrency or throughput",
        ),
        (own.activation_replicas.is_some() && stays_up, "activationReplicas", "minReplicas is 0"),
        (
            own.scale_to_zero_retention_seconds() > 0 && stays_up,
            "scaleToZeroRetentionSeconds",
            "minReplicas is 0",
        ),
    ];
    let idle = fields.into_iter().filter(|(is_idle, ..)| *is_idle);
    idle.map(|(_, field, condition)| {
        format!("autoscaling.{field} has no effect unless {condition}")
    })
}

fn aims_at_share(metric: Metric) -> bool {
    matches!(metric, Metric::Concurrency | Metric::Throughput)
}

/// Whether a serving port is open to people outside its project whom nobody has named.
pub(crate) fn is_open_to_outsiders(port: &ServingPort) -> bool {
    matches!(port.authorization_type(), Audience::Public | Audience::AuthenticatedUsers)
}

/// No role opens an exposed port: a notebook is as good as a shell, and only its owner knows who should have that.
pub fn check_visitor(
    state: &State,
    workload: &Workload,
    port: u32,
    visitor: Option<&Sender>,
) -> Result<(), Refusal> {
    let spec = workload.spec();
    let (audience, users, groups) = match (
        &spec.serving_port,
        spec.exposed_urls.iter().find(|own| own.container == port),
    ) {
        (_, Some(own)) => {
            (Audience::AuthorizedUsersOrGroups, &own.authorized_users, &own.authorized_groups)
        }
        (Some(own), None) if own.container == port => {
            (own.authorization_type(), &own.authorized_users, &own.authorized_groups)
        }
        _ => {
            return Err(Refusal::not_found(
                "the workload does not serve that port; `allot workload describe` shows its URLs",
            ));
        }
    };
    if audience == Audience::Public {
        return Ok(());
    }
    let known = visitor
        .and_then(|sender| Some((sender, state.access.members.get(&SubjectId(sender.actor.id))?)));
    let (sender, member) = known.ok_or_else(Refusal::wants_token)?;
    let is_named = |holder| match holder {
        Holder::Member(_) => users.iter().any(|name| *name == *member.name),
        Holder::Group(name) => groups.contains(&name),
    };
    if audience == Audience::AuthenticatedUsers
        || workload.creator == sender.actor
        || member.holders(sender.has_groups()).any(is_named)
    {
        return Ok(());
    }
    if audience == Audience::AuthorizedUsersOrGroups {
        let problem =
            "this workload is open only to its creator and to those whom they have named; ask them";
        return Err(Refusal::forbidden(problem));
    }
    let place = state.place_or_account(workload.project().0);
    if Grants::of(state, sender).allows(Permission(Noun::Workloads, Verb::Output), place) {
        return Ok(());
    }
    Err(Refusal::forbidden(
        "this model is open only to the members of its project; ask for a role there, or ask its creator to open it",
    ))
}
