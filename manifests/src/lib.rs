//! Manifests: files of objects, each of which becomes one action.

mod policy_file;

use std::io::Read;

use allot_bus_schemas::{
    Action, ApplyAsset, EntityType, Refusal, SubmitWorkload, Word, WorkloadKind,
    action::Kind,
    limits::{KIB, MIB, OBJECT_BYTES},
};
use allot_compat_kubernetes as kubernetes;
use allot_documents::{Node, Problem};
pub use policy_file::PolicyFile;

const FILE_BYTES: usize = 64 * MIB;

const KINDS: &str = "Cluster, Department, Project, Topology, NodePool, Training, Workspace, Distributed, Inference, \
                     Policy, Environment, ComputeResource, Template, DataSource, ConfigMap, Volume, \
                     User, ServiceAccount, Role, AccessRule, IdentityProvider or Settings";

pub struct Manifest {
    pub action: Action,
    /// Empty unless the document names one.
    pub cluster: String,
    /// On what of a Kubernetes object could not be honoured.
    pub warnings: Vec<String>,
    /// Set if the workload's name was made up from this, so that it has another each time it is read.
    pub name_prefix: Option<String>,
    source: Node,
}

/// One document, several, or a list of them.
pub fn read(source: impl Read) -> Result<Vec<Manifest>, Problem> {
    allot_documents::parse(source, FILE_BYTES)?
        .iter()
        .flat_map(Node::items)
        .map(Manifest::read)
        .collect()
}

/// The prefix, a hyphen, and the last 8 digits of a command's id, so that repeating the command gives the same name.
pub fn prefixed_name(prefix: &str, command_id: uuid::Uuid) -> String {
    format!("{prefix}-{:08x}", command_id.as_u128() as u32)
}

impl Manifest {
    pub fn read(node: &Node) -> Result<Self, Problem> {
        if node.size() > OBJECT_BYTES {
            let message = format!(
                "the object is over {} KiB with its aliases expanded; make it smaller",
                OBJECT_BYTES / KIB
            );
            return Err(Problem { line: Some(node.line), refusal: Refusal::too_large(message) });
        }
        if node.get("apiVersion").is_some() {
            let kubernetes::Read { submit, warnings, name_prefix } = kubernetes::read(node)?;
            let name = name_prefix
                .as_ref()
                .map_or(submit.name, |prefix| prefixed_name(prefix, uuid::Uuid::now_v7()));
            let submit = SubmitWorkload { name, if_absent: name_prefix.is_none(), ..submit };
            let action = Kind::SubmitWorkload(Box::new(submit)).into();
            return Ok(Self {
                action,
                cluster: String::new(),
                warnings,
                name_prefix,
                source: node.clone(),
            });
        }
        let kind = node.get("kind").and_then(Node::text);
        let kind = kind.ok_or_else(|| {
            Problem::invalid(node.line, format!("this has no `kind`; give one of {KINDS}"))
        })?;
        let (only_kind, elsewhere, hidden) = (
            &["kind"],
            &["kind", "cluster"],
            &["kind", "createOnly", "ifAbsent", "sourceKind", "masterNoPvcs", "workerOverrides"],
        );
        let asset = |kind: EntityType| {
            let stated = node.read_part(elsewhere, &["type", "createOnly"])?;
            Ok::<_, Problem>(Kind::ApplyAsset(Box::new(ApplyAsset {
                r#type: kind.into(),
                ..stated
            })))
        };
        let action = match kind.trim().to_ascii_lowercase().replace(['-', '_', ' '], "").as_str() {
            "cluster" => Kind::ApplyCluster(node.read_part(only_kind, hidden)?),
            "settings" => Kind::ApplySettings(node.read_part(only_kind, hidden)?),
            "role" => Kind::ApplyRole(node.read_part(only_kind, hidden)?),
            "identityprovider" => Kind::ApplyIdentityProvider(node.read_part(only_kind, hidden)?),
            "user" => Kind::ApplyUser(node.read_part(elsewhere, hidden)?),
            "serviceaccount" => Kind::ApplyServiceAccount(node.read_part(elsewhere, hidden)?),
            "accessrule" => Kind::ApplyAccessRule(node.read_part(elsewhere, hidden)?),
            "department" => Kind::ApplyDepartment(node.read_part(elsewhere, hidden)?),
            "project" => Kind::ApplyProject(node.read_part(elsewhere, hidden)?),
            "topology" => Kind::ApplyTopology(node.read_part(elsewhere, hidden)?),
            "nodepool" => Kind::ApplyNodePool(node.read_part(elsewhere, hidden)?),
            "policy" => Kind::ApplyPolicy(node.read_part(elsewhere, hidden)?),
            "environment" => asset(EntityType::Environment)?,
            "computeresource" => asset(EntityType::ComputeResource)?,
            "template" => asset(EntityType::Template)?,
            "datasource" => asset(EntityType::DataSource)?,
            "configmap" => asset(EntityType::ConfigMap)?,
            "volume" => asset(EntityType::Volume)?,
            "credential" => {
                let problem =
                    "secrets are never in files like this; make it with `allot credential create`";
                return Err(Problem::invalid(node.line_of("kind"), problem));
            }
            other => {
                let unknown = |_| {
                    Problem::invalid(
                        node.line_of("kind"),
                        format!("the kind {kind:?} is not known; use {KINDS}"),
                    )
                };
                let kind = WorkloadKind::from_word(other).map_err(unknown)?.into();
                Kind::SubmitWorkload(Box::new(SubmitWorkload {
                    kind,
                    if_absent: true,
                    ..node.read_part(elsewhere, hidden)?
                }))
            }
        };
        let cluster = node
            .get("cluster")
            .map(Node::read::<Option<String>>)
            .transpose()?
            .flatten()
            .unwrap_or_default();
        Ok(Self {
            action: action.into(),
            cluster,
            warnings: Vec::new(),
            name_prefix: None,
            source: node.clone(),
        })
    }

    /// Finds the line that a refusal of this action is about.
    pub fn locate(&self, refusal: Refusal) -> Problem {
        Problem { line: Some(self.source.line_of(&refusal.field)), refusal }
    }
}
