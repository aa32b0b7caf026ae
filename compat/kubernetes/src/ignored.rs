//! The fields of Kubernetes objects that are dropped without a warning, because nothing is lost
//! with them.

use crate::objects::OtherFields;

/// The part of an object in which a field stands.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Object,
    /// The metadata of the object or of a pod template.
    Metadata,
    /// The annotations of the object or of a pod template.
    Annotations,
    /// The annotations of the object only.
    ObjectAnnotations,
    JobSpec,
    DeploymentSpec,
    LeaderWorkerTemplate,
    PodSpec,
    Container,
    FieldReference,
}

const IGNORED: &[(Part, &str)] = &[
    // These only say how to read the rest.
    (Part::Object, "apiVersion"),
    (Part::Object, "kind"),
    (Part::FieldReference, "apiVersion"),
    // Kubernetes writes these itself, so they are in the output of `kubectl get`.
    (Part::Object, "status"),
    (Part::Metadata, "creationTimestamp"),
    (Part::Metadata, "generation"),
    (Part::Metadata, "managedFields"),
    (Part::Metadata, "resourceVersion"),
    (Part::Metadata, "uid"),
    (Part::ObjectAnnotations, "kubectl.kubernetes.io/last-applied-configuration"),
    // A pod has one container, which needs no name.
    (Part::Container, "name"),
    (Part::Annotations, "gpu-fraction-container-name"),
    // These steer Kubernetes' scheduler and controllers, whose work Allot does in its own way.
    (Part::PodSpec, "schedulerName"),
    (Part::DeploymentSpec, "selector"),
    (Part::JobSpec, "completionMode"),
    (Part::LeaderWorkerTemplate, "restartPolicy"),
];

pub fn is_ignored(part: Part, field: &str) -> bool {
    IGNORED.contains(&(part, field))
}

/// Removes the ignored fields of a part, so that they get no warning.
pub fn discard(part: Part, fields: &mut OtherFields) {
    fields.retain(|field, _| !is_ignored(part, field));
}
