//! Reads Allot's own files into commands.
//!
//! A manifest file holds objects, each of which becomes one action. An object with an `apiVersion`
//! is a Kubernetes object, which `allot-compat-kubernetes` converts. Nothing here checks a rule:
//! the control service does that when it gets the action.

mod policy_file;

use std::io::Read;

use allot_bus_schemas::{
    Action, ApplyAsset, EntityType, Refusal, SubmitWorkload, Word, WorkloadKind,
    action::Kind,
    limits::{KIB, MIB, NAME_CHARACTERS, OBJECT_BYTES},
};
use allot_documents::{Node, Problem};
pub use policy_file::PolicyFile;
use uuid::Uuid;

const MAX_FILE_BYTES: usize = 64 * MIB;

const KINDS: &str = "Cluster, Department, Project, Topology, NodePool, Training, Workspace, \
    Distributed, Inference, Policy, Environment, ComputeResource, Template, DataSource, \
    ConfigMap, Volume, User, ServiceAccount, Role, AccessRule, IdentityProvider or Settings";

/// Fields of actions that only programs set, and that a manifest may therefore not have.
const HIDDEN_FIELDS: &[&str] =
    &["kind", "createOnly", "ifAbsent", "sourceKind", "masterNoPvcs", "workerOverrides"];

/// The hidden fields of assets, whose `type` follows from the manifest's `kind`.
const HIDDEN_ASSET_FIELDS: &[&str] = &["type", "createOnly"];

/// The keys of a manifest that are not fields of its action.
const KIND_AND_CLUSTER: &[&str] = &["kind", "cluster"];

/// Like [`KIND_AND_CLUSTER`], for the kinds that cannot name a cluster.
const KIND_ONLY: &[&str] = &["kind"];

/// One object of a manifest file.
pub struct Manifest {
    pub action: Action,
    /// The cluster that the object names, or empty if it names none.
    pub cluster: String,
    /// The parts of a Kubernetes object that Allot cannot honour.
    pub warnings: Vec<String>,
    /// The prefix from which the workload's name was generated, if it was. Such a workload gets a
    /// different name each time that the file is read.
    pub name_prefix: Option<String>,
    source: Node,
}

/// Reads a file that holds one object, several documents, or a list of objects.
pub fn read(source: impl Read) -> Result<Vec<Manifest>, Problem> {
    let documents = allot_documents::parse(source, MAX_FILE_BYTES)?;
    documents.iter().flat_map(Node::items).map(Manifest::read).collect()
}

/// Generates a workload's name: the prefix, a hyphen, and the last 8 digits of the command's id.
/// Repeating the command therefore gives the same name.
pub fn prefixed_name(prefix: &str, command_id: Uuid) -> String {
    format!("{prefix}-{:08x}", command_id.as_u128() as u32)
}

impl Manifest {
    pub fn read(node: &Node) -> Result<Self, Problem> {
        if node.size() > OBJECT_BYTES {
            let message = format!(
                "the object is over {} KiB with its aliases expanded; make it smaller",
                OBJECT_BYTES / KIB
            );
            return Err(Problem::too_large(node.line, message));
        }
        if node.get("apiVersion").is_some() {
            return Self::read_kubernetes(node);
        }
        let action = read_action(node)?.into();
        let cluster = match node.get("cluster") {
            Some(cluster) => cluster.read()?,
            None => String::new(),
        };
        Ok(Self { action, cluster, warnings: Vec::new(), name_prefix: None, source: node.clone() })
    }

    fn read_kubernetes(node: &Node) -> Result<Self, Problem> {
        let converted = allot_compat_kubernetes::convert(node)?;
        let mut submit = converted.submit;
        let name_prefix = converted.generate_name.as_deref().map(fitting_prefix);
        match &name_prefix {
            Some(prefix) => submit.name = prefixed_name(prefix, Uuid::now_v7()),
            None => submit.if_absent = true,
        }
        Ok(Self {
            action: Kind::SubmitWorkload(Box::new(submit)).into(),
            cluster: String::new(),
            warnings: converted.warnings,
            name_prefix,
            source: node.clone(),
        })
    }

    /// Finds the line that a refusal of this action is about.
    pub fn locate(&self, refusal: Refusal) -> Problem {
        Problem { line: Some(self.source.line_of(&refusal.field)), refusal }
    }
}

/// Cuts a `generateName` so that the generated name is not too long, as Kubernetes does.
fn fitting_prefix(generate_name: &str) -> String {
    let max_characters = NAME_CHARACTERS - prefixed_name("", Uuid::nil()).len();
    let prefix: String = generate_name.chars().take(max_characters).collect();
    prefix.trim_end_matches('-').to_owned()
}

fn read_action(node: &Node) -> Result<Kind, Problem> {
    let Some(kind) = node.get("kind").and_then(Node::text) else {
        let message = format!("this has no `kind`; give one of {KINDS}");
        return Err(Problem::invalid(node.line, message));
    };
    let normalized_kind = kind.trim().to_ascii_lowercase().replace(['-', '_', ' '], "");
    Ok(match normalized_kind.as_str() {
        "cluster" => Kind::ApplyCluster(node.read_part(KIND_ONLY, HIDDEN_FIELDS)?),
        "settings" => Kind::ApplySettings(node.read_part(KIND_ONLY, HIDDEN_FIELDS)?),
        "role" => Kind::ApplyRole(node.read_part(KIND_ONLY, HIDDEN_FIELDS)?),
        "identityprovider" => {
            Kind::ApplyIdentityProvider(node.read_part(KIND_ONLY, HIDDEN_FIELDS)?)
        }
        "user" => Kind::ApplyUser(read_fields(node)?),
        "serviceaccount" => Kind::ApplyServiceAccount(read_fields(node)?),
        "accessrule" => Kind::ApplyAccessRule(read_fields(node)?),
        "department" => Kind::ApplyDepartment(read_fields(node)?),
        "project" => Kind::ApplyProject(read_fields(node)?),
        "topology" => Kind::ApplyTopology(read_fields(node)?),
        "nodepool" => Kind::ApplyNodePool(read_fields(node)?),
        "policy" => Kind::ApplyPolicy(read_fields(node)?),
        "environment" => read_asset(node, EntityType::Environment)?,
        "computeresource" => read_asset(node, EntityType::ComputeResource)?,
        "template" => read_asset(node, EntityType::Template)?,
        "datasource" => read_asset(node, EntityType::DataSource)?,
        "configmap" => read_asset(node, EntityType::ConfigMap)?,
        "volume" => read_asset(node, EntityType::Volume)?,
        "credential" => {
            return Err(Problem::invalid(
                node.line_of("kind"),
                "secrets are never in files like this; make it with `allot credential create`",
            ));
        }
        other => {
            let Ok(workload_kind) = WorkloadKind::from_word(other) else {
                let message = format!("the kind {kind:?} is not known; use {KINDS}");
                return Err(Problem::invalid(node.line_of("kind"), message));
            };
            Kind::SubmitWorkload(Box::new(SubmitWorkload {
                kind: workload_kind.into(),
                if_absent: true,
                ..read_fields(node)?
            }))
        }
    })
}

fn read_fields<T: serde::de::DeserializeOwned>(node: &Node) -> Result<T, Problem> {
    node.read_part(KIND_AND_CLUSTER, HIDDEN_FIELDS)
}

fn read_asset(node: &Node, asset_type: EntityType) -> Result<Kind, Problem> {
    let asset = node.read_part(KIND_AND_CLUSTER, HIDDEN_ASSET_FIELDS)?;
    Ok(Kind::ApplyAsset(Box::new(ApplyAsset { r#type: asset_type.into(), ..asset })))
}
