//! Converts a pod's spec, which must have exactly one container.

use std::mem;

use allot_bus_schemas::{
    MatchExpression, MatchOperator, NodeAffinity, NodeSelectorTerm, PullSecret, Refusal,
    SeccompProfile, Security, TaintEffect, Toleration, TolerationOperator, WorkloadSpec,
};

use crate::{
    Converter, container,
    ignored::{self, Part},
    metadata::GpuFraction,
    objects::{self, PodSpec, SecurityContext},
    values::{refuse_if_present, take_text, take_word},
    volumes,
};

impl Converter {
    pub(crate) fn pod(
        &mut self,
        pod: &mut PodSpec,
        gpu_fraction: &GpuFraction,
    ) -> Result<WorkloadSpec, Refusal> {
        ignored::discard(Part::PodSpec, &mut pod.other);
        refuse_if_present(
            &pod.init_containers,
            "initContainers",
            "a pod has one container; put these steps in its command, or mount git",
        )?;
        let container = match pod.containers.as_mut_slice() {
            [only] if only.image.is_some() => only,
            _ => {
                let refusal = Refusal::invalid("give one container, with an image");
                return Err(refusal.within("containers"));
            }
        };

        let mut spec = container::convert(container, gpu_fraction, &mut self.warnings)
            .map_err(|refusal| refusal.within("containers"))?;
        spec.storage =
            volumes::convert(&mut pod.volumes, &mut container.volume_mounts, &mut self.warnings)?;
        spec.security = Some(Box::new(Security {
            host_network: pod.host_network.take(),
            host_ipc: pod.host_ipc.take(),
            ..take_security(&mut pod.security_context, &mut container.security_context)?
        }));

        self.take_restart_policy(&mut pod.restart_policy);
        self.metadata.take_priority_class(&mut pod.priority_class_name);
        spec.termination_grace_period_seconds = pod.termination_grace_period_seconds.take();
        for secret in &mut pod.image_pull_secrets {
            spec.image_pull_secrets.push(PullSecret { name: take_text(&mut secret.name) });
        }
        for toleration in &mut pod.tolerations {
            spec.tolerations.push(take_toleration(toleration)?);
        }
        spec.node_affinity_required = take_node_affinity(pod)?;
        Ok(spec)
    }
}

/// Merges the two security contexts. Where both have a field, the container's wins, as in
/// Kubernetes.
fn take_security(
    pod: &mut SecurityContext,
    container: &mut SecurityContext,
) -> Result<Security, Refusal> {
    let mut seccomp = container.seccomp_profile.r#type.take().or(pod.seccomp_profile.r#type.take());
    Ok(Security {
        run_as_uid: container.run_as_user.take().or(pod.run_as_user.take()),
        run_as_gid: container.run_as_group.take().or(pod.run_as_group.take()),
        run_as_non_root: container.run_as_non_root.take().or(pod.run_as_non_root.take()),
        seccomp_profile_type: take_word::<SeccompProfile>(
            &mut seccomp,
            "securityContext.seccompProfile.type",
        )?,
        supplemental_groups: mem::take(&mut pod.supplemental_groups).join(","),
        privileged: container.privileged.take(),
        allow_privilege_escalation: container.allow_privilege_escalation.take(),
        read_only_root_filesystem: container.read_only_root_filesystem.take(),
        capabilities: mem::take(&mut container.capabilities.add),
        ..Security::default()
    })
}

fn take_toleration(toleration: &mut objects::Toleration) -> Result<Toleration, Refusal> {
    Ok(Toleration {
        key: take_text(&mut toleration.key),
        operator: take_word::<TolerationOperator>(
            &mut toleration.operator,
            "tolerations.operator",
        )?,
        value: take_text(&mut toleration.value),
        effect: take_word::<TaintEffect>(&mut toleration.effect, "tolerations.effect")?,
        ..Toleration::default()
    })
}

/// Combines `nodeName`, `nodeSelector` and the required node affinity.
///
/// A node must match any one term of an affinity. `nodeName` and `nodeSelector` must always hold,
/// so they are added to every term.
fn take_node_affinity(pod: &mut PodSpec) -> Result<Option<NodeAffinity>, Refusal> {
    let mut always_required = Vec::new();
    if let Some(name) = pod.node_name.take() {
        always_required.push(label_equals("kubernetes.io/hostname", name));
    }
    for (label, value) in &mut pod.node_selector {
        if let Some(value) = value.take() {
            always_required.push(label_equals(label, value));
        }
    }

    let mut terms = Vec::new();
    for term in &mut pod.affinity.node_affinity.required.node_selector_terms {
        refuse_if_present(
            &term.match_fields,
            "affinity.matchFields",
            "match the label kubernetes.io/hostname instead",
        )?;
        let mut match_expressions = Vec::new();
        for expression in &mut term.match_expressions {
            match_expressions.push(MatchExpression {
                key: take_text(&mut expression.key),
                operator: take_word::<MatchOperator>(
                    &mut expression.operator,
                    "affinity.operator",
                )?,
                values: mem::take(&mut expression.values),
            });
        }
        match_expressions.extend_from_slice(&always_required);
        terms.push(NodeSelectorTerm { match_expressions });
    }

    if terms.is_empty() {
        if always_required.is_empty() {
            return Ok(None);
        }
        terms.push(NodeSelectorTerm { match_expressions: always_required });
    }
    Ok(Some(NodeAffinity { node_selector_terms: terms }))
}

fn label_equals(label: &str, value: String) -> MatchExpression {
    MatchExpression { key: label.into(), operator: MatchOperator::In.into(), values: vec![value] }
}
