//! The parts of Kubernetes objects that the conversion looks at.
//!
//! Every field is optional, so that the conversion can take its value out. The structs are
//! serialized afterwards, to find what was not taken. A field of the type `Value` is one whose
//! presence alone matters, since Allot refuses it.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The fields of a mapping that its struct does not declare.
pub type OtherFields = Map<String, Value>;

/// A mapping whose keys the user chooses, in the order of the file.
pub type TextByKey = IndexMap<String, Option<String>>;

/// The pods of a Kubeflow job, by a role such as `Master` or `Worker`.
pub type ReplicasByRole = IndexMap<String, Option<ReplicaSpec>>;

/// A number of pods or runs. It stays text until `values::take_count` checks that it is positive.
pub type Count = Option<String>;

/// A command or its arguments. Kubernetes takes only a list, but Allot's manifests take both forms.
#[derive(Deserialize, Serialize)]
#[serde(untagged, expecting = "give a command line, or a list of words")]
pub enum Words {
    Line(String),
    /// An item is `None` where the file has the unquoted word `null`.
    List(Vec<Option<String>>),
}

/// A whole object, whose kind decides the type `S` of its spec.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Object<S: Default> {
    pub metadata: Metadata,
    pub spec: S,
    #[serde(flatten)]
    pub other: OtherFields,
}

/// Defines structs that are read from camel-case fields, all optional, and that keep any further
/// fields in `other`.
macro_rules! objects {
    ($(
        $(#[$attribute:meta])*
        pub struct $name:ident { $($(#[$field_attribute:meta])* pub $field:ident: $type:ty,)* }
    )*) => {$(
        $(#[$attribute])*
        #[derive(Default, Deserialize, Serialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name {
            $($(#[$field_attribute])* pub $field: $type,)*
            #[serde(flatten)]
            pub other: OtherFields,
        }
    )*};
}

// The specs of the kinds of workload.
objects! {
    pub struct JobSpec {
        pub template: PodTemplate,
        pub parallelism: Count,
        pub completions: Count,
        pub backoff_limit: Option<u32>,
        pub active_deadline_seconds: Option<u32>,
        pub ttl_seconds_after_finished: Option<u32>,
        pub suspend: Option<bool>,
    }

    pub struct DeploymentSpec {
        pub template: PodTemplate,
        pub replicas: Count,
    }

    pub struct LeaderWorkerSetSpec {
        pub replicas: Count,
        pub leader_worker_template: LeaderWorkerTemplate,
    }

    pub struct LeaderWorkerTemplate {
        /// How many pods a replica has, its leader included.
        pub size: Count,
        pub leader_template: Option<PodTemplate>,
        pub worker_template: PodTemplate,
    }

    /// The spec of any of Kubeflow's training jobs. Each kind uses one of the replica fields.
    pub struct KubeflowJobSpec {
        pub pytorch_replica_specs: ReplicasByRole,
        pub tf_replica_specs: ReplicasByRole,
        pub mpi_replica_specs: ReplicasByRole,
        pub xgb_replica_specs: ReplicasByRole,
        pub jax_replica_specs: ReplicasByRole,
        pub run_policy: RunPolicy,
        pub elastic_policy: ElasticPolicy,
        pub slots_per_worker: Option<String>,
        pub nproc_per_node: Option<String>,
    }

    pub struct ReplicaSpec {
        pub replicas: Count,
        pub template: PodTemplate,
        pub restart_policy: Option<String>,
    }

    pub struct RunPolicy {
        pub backoff_limit: Option<u32>,
        pub active_deadline_seconds: Option<u32>,
        pub ttl_seconds_after_finished: Option<u32>,
        pub clean_pod_policy: Option<String>,
        pub suspend: Option<bool>,
    }

    pub struct ElasticPolicy {
        pub min_replicas: Option<u32>,
        pub max_replicas: Option<u32>,
    }
}

// Pods.
objects! {
    pub struct Metadata {
        pub name: Option<String>,
        pub generate_name: Option<String>,
        pub namespace: Option<String>,
        pub labels: TextByKey,
        pub annotations: TextByKey,
    }

    pub struct PodTemplate {
        pub metadata: Metadata,
        pub spec: PodSpec,
    }

    pub struct PodSpec {
        pub containers: Vec<Container>,
        pub init_containers: Value,
        pub volumes: Vec<Volume>,
        pub security_context: SecurityContext,
        pub host_network: Option<bool>,
        #[serde(rename = "hostIPC")]
        pub host_ipc: Option<bool>,
        pub restart_policy: Option<String>,
        pub priority_class_name: Option<String>,
        pub termination_grace_period_seconds: Option<u32>,
        pub image_pull_secrets: Vec<Reference>,
        pub tolerations: Vec<Toleration>,
        pub node_name: Option<String>,
        pub node_selector: TextByKey,
        pub affinity: Affinity,
    }

    /// A secret or a config map, by name.
    pub struct Reference {
        pub name: Option<String>,
    }

    /// The security context of a pod or of a container.
    pub struct SecurityContext {
        pub run_as_user: Option<u32>,
        pub run_as_group: Option<u32>,
        pub run_as_non_root: Option<bool>,
        pub seccomp_profile: SeccompProfile,
        pub supplemental_groups: Vec<String>,
        pub privileged: Option<bool>,
        pub allow_privilege_escalation: Option<bool>,
        pub read_only_root_filesystem: Option<bool>,
        pub capabilities: Capabilities,
    }

    pub struct SeccompProfile {
        pub r#type: Option<String>,
    }

    pub struct Capabilities {
        pub add: Vec<String>,
    }

    pub struct Toleration {
        pub key: Option<String>,
        pub operator: Option<String>,
        pub value: Option<String>,
        pub effect: Option<String>,
    }

    pub struct Affinity {
        pub node_affinity: NodeAffinity,
    }

    pub struct NodeAffinity {
        #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
        pub required: NodeSelector,
    }

    pub struct NodeSelector {
        pub node_selector_terms: Vec<NodeSelectorTerm>,
    }

    pub struct NodeSelectorTerm {
        pub match_expressions: Vec<MatchExpression>,
        pub match_fields: Value,
    }

    pub struct MatchExpression {
        pub key: Option<String>,
        pub operator: Option<String>,
        pub values: Vec<String>,
    }
}

// Containers.
objects! {
    pub struct Container {
        pub image: Option<String>,
        pub image_pull_policy: Option<String>,
        pub working_dir: Option<String>,
        pub command: Option<Words>,
        pub args: Option<Words>,
        pub env: Vec<Variable>,
        pub env_from: Value,
        pub resources: Resources,
        pub ports: Vec<ContainerPort>,
        pub readiness_probe: Probe,
        pub security_context: SecurityContext,
        pub volume_mounts: Vec<VolumeMount>,
    }

    pub struct Variable {
        pub name: Option<String>,
        pub value: Option<String>,
        pub value_from: VariableSource,
    }

    pub struct VariableSource {
        pub secret_key_ref: Option<KeyReference>,
        pub config_map_key_ref: Option<KeyReference>,
        pub field_ref: Option<FieldReference>,
    }

    pub struct KeyReference {
        pub name: Option<String>,
        pub key: Option<String>,
    }

    pub struct FieldReference {
        pub field_path: Option<String>,
    }

    pub struct Resources {
        pub limits: TextByKey,
        pub requests: TextByKey,
    }

    pub struct ContainerPort {
        pub name: Option<String>,
        pub protocol: Option<String>,
        pub container_port: Option<u32>,
        pub host_port: Option<u32>,
    }

    pub struct Probe {
        pub http_get: Option<HttpGet>,
        pub tcp_socket: Option<TcpSocket>,
        pub initial_delay_seconds: Option<u32>,
        pub period_seconds: Option<u32>,
        pub timeout_seconds: Option<u32>,
        pub success_threshold: Option<u32>,
        pub failure_threshold: Option<u32>,
    }

    pub struct HttpGet {
        pub path: Option<String>,
        pub scheme: Option<String>,
        /// A number, or the name of one of the container's ports.
        pub port: Option<String>,
    }

    pub struct TcpSocket {
        /// A number, or the name of one of the container's ports.
        pub port: Option<String>,
    }
}

// Volumes.
objects! {
    pub struct VolumeMount {
        pub name: Option<String>,
        pub mount_path: Option<String>,
        pub sub_path: Option<String>,
        pub sub_path_expr: Option<String>,
        pub read_only: Option<bool>,
    }

    /// A volume has a name and one source. A source that Allot lacks ends up in `other`.
    pub struct Volume {
        pub name: Option<String>,
        pub host_path: Option<HostPathSource>,
        pub empty_dir: Option<EmptyDirSource>,
        pub nfs: Option<NfsSource>,
        pub config_map: Option<ConfigMapSource>,
        pub secret: Option<SecretSource>,
        pub persistent_volume_claim: Option<ClaimSource>,
    }

    pub struct HostPathSource {
        pub path: Option<String>,
        pub r#type: Option<String>,
    }

    pub struct EmptyDirSource {
        pub medium: Option<String>,
        pub size_limit: Option<String>,
    }

    pub struct NfsSource {
        pub server: Option<String>,
        pub path: Option<String>,
        pub read_only: Option<bool>,
    }

    pub struct ConfigMapSource {
        pub name: Option<String>,
        pub items: Value,
    }

    pub struct SecretSource {
        pub secret_name: Option<String>,
        pub items: Value,
    }

    pub struct ClaimSource {
        pub claim_name: Option<String>,
        pub read_only: Option<bool>,
    }
}
