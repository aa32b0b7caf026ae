//! Works out what one pod needs from a node: resources, labels, tolerated taints and features.

use allot_bus_schemas::{
    MatchExpression, MatchOperator, NetworkAttachment, NodeSelectorTerm, PodLimits, PodNeeds,
    Refusal, Source, TaintEffect, Toleration, TolerationOperator, WorkloadSpec, features, keys,
};

use super::{
    compute::{self, MAX_CONSTRAINTS},
    fault::{Fault, invalid},
    security::uses_host_network,
};
use crate::{
    names::{check_count, check_label, check_label_key, check_word},
    organization::Ratios,
    within::Within,
};

/// Returns the pod's needs, and writes the cluster's default limits into the spec. `ratios` are the
/// cluster's defaults for CPU and for memory, in that order.
pub(super) fn pod_needs(
    spec: &mut WorkloadSpec,
    networks: &[NetworkAttachment],
    ratios: [Ratios; 2],
) -> Result<PodNeeds, Fault> {
    let mut needs = compute::resources(spec.compute.as_mut(), ratios).within("compute")?;
    needs.affinity = affinity(spec)?;
    needs.tolerations = tolerations(&spec.tolerations).within("tolerations")?;
    needs.networks = networks.to_vec();
    if !networks.is_empty() && uses_host_network(spec) {
        return invalid(
            "security.hostNetwork",
            "a pod on the host's network cannot have further ones; remove this, or the annotation",
        );
    }
    needs.features = node_features(spec, &needs);
    Ok(needs)
}

/// Returns the features that a node's agent must offer in order to run the pod.
fn node_features(spec: &WorkloadSpec, needs: &PodNeeds) -> Vec<String> {
    let is_container = !spec.image.is_empty();
    let mounts = spec.mounts();
    let sources = || mounts.iter().map(|mount| &mount.source);
    let mut required = Vec::new();
    let mut require_if = |is_needed: bool, feature: &str| {
        if is_needed {
            required.push(feature.to_owned());
        }
    };
    require_if(!is_container, features::HOST_PROCESSES);
    require_if(is_container, features::CONTAINERS);
    require_if(is_container && needs.gpu_devices > 0, features::CONTAINER_GPUS);
    require_if(!is_container && !mounts.is_empty(), features::HOST_VOLUMES);
    require_if(is_container && !mounts.is_empty(), features::CONTAINER_MOUNTS);
    require_if(sources().any(|source| matches!(source, Source::Git(_))), features::GIT);
    require_if(sources().any(|source| matches!(source, Source::S3(_))), features::S3);
    require_if(sources().any(|source| matches!(source, Source::Nfs(_))), features::NFS);
    require_if(is_container && spec.readiness_probe().is_some(), features::CONTAINER_PROBES);
    require_if(!spec.ports.is_empty(), features::CONTAINER_PORTS);
    require_if(is_container && !needs.networks.is_empty(), features::CONTAINER_NETWORKS);
    require_if(compute::limits(spec) != PodLimits::default(), features::LIMITS);
    required
}

fn affinity(spec: &WorkloadSpec) -> Result<Vec<NodeSelectorTerm>, Refusal> {
    let mut terms = spec.node_affinity_required.clone().unwrap_or_default().node_selector_terms;
    check_terms(&terms).within("nodeAffinityRequired")?;
    if !spec.node_type.is_empty() {
        check_label(keys::NODE_TYPE, &spec.node_type).within("nodeType")?;
        require_node_types(&mut terms, std::slice::from_ref(&spec.node_type));
    }
    Ok(terms)
}

/// Narrows an affinity to nodes of the given types. A node has to match only one of the terms, so
/// the condition is added to every term.
pub(crate) fn require_node_types(terms: &mut Vec<NodeSelectorTerm>, types: &[String]) {
    if terms.is_empty() {
        terms.push(NodeSelectorTerm::default());
    }
    for term in terms {
        term.match_expressions.push(MatchExpression {
            key: keys::NODE_TYPE.into(),
            operator: MatchOperator::In.into(),
            values: types.to_vec(),
        });
    }
}

fn check_terms(terms: &[NodeSelectorTerm]) -> Result<(), Refusal> {
    if terms.iter().any(|term| term.match_expressions.is_empty()) {
        return Err(Refusal::invalid("a term has no matchExpressions; give it some, or remove it"));
    }
    let expressions = || terms.iter().flat_map(|term| &term.match_expressions);
    check_count(expressions().count(), MAX_CONSTRAINTS, "match expressions")?;
    expressions().try_for_each(check_expression)
}

fn check_expression(expression: &MatchExpression) -> Result<(), Refusal> {
    use MatchOperator::{DoesNotExist, Exists, Gt, In, Lt, NotIn, Unspecified};
    check_label_key(&expression.key)?;
    let values = expression.values.as_slice();
    let is_one_number = matches!(values, [value] if value.parse::<i64>().is_ok());
    let wanted = match check_word(expression.operator, "operator")? {
        Unspecified => "an operator",
        In | NotIn if values.is_empty() => "at least one value",
        Exists | DoesNotExist if !values.is_empty() => "no values",
        Gt | Lt if !is_one_number => "one whole number as its value",
        In | NotIn | Exists | DoesNotExist | Gt | Lt => return Ok(()),
    };
    Err(Refusal::invalid(format!("give the expression on {} {wanted}", expression.key)))
}

/// Checks the tolerations, and returns them without their names. The scheduler groups pods with
/// equal needs, and names would keep such pods apart.
fn tolerations(specified: &[Toleration]) -> Result<Vec<Toleration>, Refusal> {
    check_count(specified.len(), MAX_CONSTRAINTS, "tolerations")?;
    let mut unnamed = Vec::new();
    for toleration in specified {
        check_word::<TaintEffect>(toleration.effect, "effect")?;
        let operator: TolerationOperator = check_word(toleration.operator, "operator")?;
        let matches_any_value = operator == TolerationOperator::Exists;
        if matches_any_value && !toleration.value.is_empty() {
            return Err(Refusal::invalid(
                "the operator Exists takes no value; remove it, or use Equal",
            ));
        }
        let matches_any_taint = matches_any_value && toleration.key.is_empty();
        if !matches_any_taint {
            check_label(&toleration.key, &toleration.value)?;
        }
        unnamed.push(Toleration { name: String::new(), ..toleration.clone() });
    }
    Ok(unnamed)
}
