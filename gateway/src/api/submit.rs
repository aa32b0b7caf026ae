//! Submits workloads, from each of the three forms of body that Run:ai has.

use allot_bus_schemas::{
    Audience, Autoscaling, EntityType, Framework, Preemptibility, Priority, Protocol, Refusal,
    ServingPort, SubmitWorkload, Word, WorkloadKind, WorkloadSpec, WorkloadView, action::Kind,
    limits::OBJECT_BYTES, units::format_time,
};
use allot_compat_runai::spec::Spec;
use allot_documents::Node;
use allot_manifests::{Manifest, prefixed_name};
use base64::{Engine, engine::general_purpose::STANDARD};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::{Call, Unread, id_text},
    table::Outcome,
    workloads::find_workload,
};

/// The size to which the aliases of an encoded manifest may expand while it is parsed.
const MAX_MANIFEST_BYTES: usize = 4 * OBJECT_BYTES;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "New{S}")]
pub struct NewWorkload<S> {
    name: String,
    use_given_name_as_prefix: Option<bool>,
    project_id: String,
    cluster_id: Option<String>,
    template_id: Option<String>,
    spec: Option<S>,
    /// `masterSpec` and `masterSpecSameAsWorker` are only for a distributed workload.
    master_spec: Option<Spec>,
    master_spec_same_as_worker: Option<bool>,
}

/// A model whose every replica is a leader and its workers, on several nodes.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "LedSpec")]
pub struct DistributedInferenceSpec {
    leader: Option<Spec>,
    worker: Option<Spec>,
    workers: Option<u32>,
    replicas: Option<u32>,
    serving_port: Option<DistributedInferencePort>,
    category: Option<String>,
    node_pools: Option<Vec<String>>,
    preemptibility: Option<String>,
    priority_class: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "LedPort")]
struct DistributedInferencePort {
    port: u32,
    protocol: Option<String>,
    authorization_type: Option<String>,
    authorized_users: Option<Vec<String>>,
    authorized_groups: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewManifest {
    metadata: Metadata,
    /// A Kubernetes object, or one of Allot's manifests.
    manifest: Option<Unread>,
    /// The manifest as YAML or JSON text, encoded in Base64. Give either this or `manifest`.
    manifest_base64_encoded: Option<String>,
}

/// These fields override those of the manifest.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Metadata {
    name: Option<String>,
    use_given_name_as_prefix: Option<bool>,
    project_id: String,
    cluster_id: Option<String>,
    priority: Option<String>,
    category: Option<String>,
    preemptibility: Option<String>,
}

#[derive(Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Submitted {
    /// Unset after a dry run, as are `desiredPhase` and `actualPhase`.
    workload_id: Option<String>,
    name: String,
    project_id: Option<String>,
    department_id: Option<String>,
    cluster_id: Option<String>,
    created_by: Option<String>,
    created_at: Option<String>,
    desired_phase: Option<&'static str>,
    actual_phase: Option<&'static str>,
    spec: Option<Spec>,
    master_spec: Option<Spec>,
    leader_spec: Option<Spec>,
    pub warnings: Vec<String>,
}

/// Where a workload goes and how it is named, which every form of body specifies.
struct Target {
    project_id: String,
    cluster_id: Option<String>,
    name_is_prefix: bool,
}

/// The fields with which a body can override how a spec is scheduled.
struct SchedulingOverrides {
    priority: Option<String>,
    category: Option<String>,
    preemptibility: Option<String>,
}

pub async fn workload(
    call: Call,
    kind: WorkloadKind,
    mut new: NewWorkload<Spec>,
) -> Outcome<Submitted> {
    let mut spec = new.spec.take().map(|spec| spec.0);
    // Run:ai uses `slotsPerWorker` only for MPI, but its clients send 1 for every framework.
    if let Some(spec) = &mut spec
        && spec.distributed_framework() != Framework::Mpi
        && spec.slots_per_worker == Some(1)
    {
        spec.slots_per_worker = None;
    }
    new.send(&call, SubmitWorkload { kind: kind.into(), spec, ..SubmitWorkload::default() }).await
}

pub async fn distributed_inference(
    call: Call,
    mut new: NewWorkload<DistributedInferenceSpec>,
) -> Outcome<Submitted> {
    let spec = new.spec.take().unwrap_or_default();
    let submit = spec.into_submission().map_err(|refusal| refusal.within("spec"))?;
    new.send(&call, submit).await
}

pub async fn manifest(call: Call, new: NewManifest) -> Outcome<Submitted> {
    let node = match (new.manifest, new.manifest_base64_encoded) {
        (Some(_), None) => call.body_field("manifest")?,
        (None, Some(encoded)) => decode_manifest(&encoded)?,
        _ => return Err(Refusal::invalid("give one of manifest and manifestBase64Encoded")),
    };
    let manifest = Manifest::read(&node).map_err(|problem| problem.refusal.within("manifest"))?;
    let Some(Kind::SubmitWorkload(mut submit)) = manifest.action.kind else {
        let refusal = Refusal::invalid("it is not a workload; use the route for its kind");
        return Err(refusal.within("manifest"));
    };

    let metadata = new.metadata;
    if let Some(name) = metadata.name {
        submit.name = name;
    }
    let overrides = SchedulingOverrides {
        priority: metadata.priority,
        category: metadata.category,
        preemptibility: metadata.preemptibility,
    };
    overrides
        .apply_to(submit.spec.get_or_insert_default())
        .map_err(|refusal| refusal.within("metadata"))?;
    let target = Target {
        project_id: metadata.project_id,
        cluster_id: metadata.cluster_id,
        name_is_prefix: metadata.use_given_name_as_prefix == Some(true),
    };
    let mut reply = send(&call, *submit, target).await?;
    reply.warnings.extend(manifest.warnings);
    Ok(reply)
}

/// Reads `manifestBase64Encoded`. It holds a file, so unlike the body around it, it may be YAML.
fn decode_manifest(encoded: &str) -> Outcome<Node> {
    const FIELD: &str = "manifestBase64Encoded";
    let Ok(bytes) = STANDARD.decode(encoded) else {
        return Err(Refusal::invalid("it is not base64; encode it").within(FIELD));
    };
    let documents = allot_documents::parse(bytes.as_slice(), MAX_MANIFEST_BYTES)
        .map_err(|problem| problem.in_file("the manifest"))?;
    match documents.as_slice() {
        [only] => Ok(only.clone()),
        _ => Err(Refusal::invalid("give exactly one document").within(FIELD)),
    }
}

async fn send(call: &Call, mut submit: SubmitWorkload, target: Target) -> Outcome<Submitted> {
    let project = call.locate_field(EntityType::Project, "projectId", &target.project_id).await?;
    call.check_cluster(target.cluster_id.as_deref(), &project).await?;
    if target.name_is_prefix {
        submit.name = prefixed_name(&submit.name, uuid::Uuid::now_v7());
    }
    submit.project = project.name;
    submit.if_absent = false;
    let action = Kind::SubmitWorkload(Box::new(submit));

    let is_dry_run = call.flag("dryRun")?;
    let result = if is_dry_run {
        call.dry_run(&project.cluster, action).await?
    } else {
        call.send(&project.cluster, action).await?
    };
    let mut reply = Submitted {
        name: result.name,
        spec: result.spec.map(Spec),
        master_spec: result.master_spec.map(Spec),
        leader_spec: result.leader_spec.map(Spec),
        ..Submitted::default()
    };
    if !is_dry_run {
        // The workload has been accepted, so failing to describe it must not fail the request.
        match find_workload(call, result.id).await {
            Ok(view) => reply = Submitted::new(view),
            Err(_) => reply.workload_id = Some(result.id.to_string()),
        }
    }
    reply.warnings = result.notes;
    Ok(reply)
}

impl<S> NewWorkload<S> {
    /// Copies the body's remaining fields into `submit`, which already has its kind and its spec,
    /// and sends it.
    async fn send(self, call: &Call, mut submit: SubmitWorkload) -> Outcome<Submitted> {
        if let Some(id) = &self.template_id {
            submit.template = call.locate_field(EntityType::Template, "templateId", id).await?.name;
        }
        submit.master_spec = self.master_spec.map(|spec| spec.0);
        if self.master_spec_same_as_worker == Some(true) {
            if submit.master_spec.is_some() {
                let refusal = Refusal::invalid("give it or masterSpecSameAsWorker, not both");
                return Err(refusal.within("masterSpec"));
            }
            let master = submit.spec.as_deref().map(WorkloadSpec::placement_fields);
            submit.master_spec = Some(Box::new(master.unwrap_or_default()));
        }
        submit.name = self.name;
        let target = Target {
            project_id: self.project_id,
            cluster_id: self.cluster_id,
            name_is_prefix: self.use_given_name_as_prefix == Some(true),
        };
        send(call, submit, target).await
    }
}

impl DistributedInferenceSpec {
    fn into_submission(self) -> Outcome<SubmitWorkload> {
        let leader = self.leader.map(|spec| spec.0).unwrap_or_default();
        // Allot's main spec describes the workers, or the only pod of a replica that has none.
        let (mut spec, leader_spec) = match (self.workers, self.worker) {
            (None | Some(0), None) => (leader, None),
            (Some(count @ 1..), Some(Spec(mut worker))) => {
                worker.num_workers = Some(count);
                (worker, Some(leader))
            }
            _ => return Err(Refusal::invalid("give both workers and worker, or neither")),
        };

        let overrides = SchedulingOverrides {
            priority: self.priority_class,
            category: self.category,
            preemptibility: self.preemptibility,
        };
        overrides.apply_to(&mut spec)?;
        if let Some(node_pools) = self.node_pools {
            spec.node_pools = node_pools;
        }
        spec.autoscaling = Some(Autoscaling {
            min_replicas: self.replicas,
            max_replicas: self.replicas,
            ..Autoscaling::default()
        });
        if let Some(port) = self.serving_port {
            let port = port.into_serving_port().map_err(|refusal| refusal.within("servingPort"))?;
            spec.serving_port = Some(port);
        }
        Ok(SubmitWorkload {
            kind: WorkloadKind::Inference.into(),
            spec: Some(spec),
            leader_spec,
            ..SubmitWorkload::default()
        })
    }
}

impl DistributedInferencePort {
    fn into_serving_port(self) -> Outcome<ServingPort> {
        let mut port = ServingPort {
            container: self.port,
            authorized_users: self.authorized_users.unwrap_or_default(),
            authorized_groups: self.authorized_groups.unwrap_or_default(),
            ..ServingPort::default()
        };
        if let Some(word) = self.protocol {
            port.set_protocol(read_word::<Protocol>("protocol", &word)?);
        }
        if let Some(word) = self.authorization_type {
            port.set_authorization_type(read_word::<Audience>("authorizationType", &word)?);
        }
        Ok(port)
    }
}

impl SchedulingOverrides {
    fn apply_to(self, spec: &mut WorkloadSpec) -> Outcome<()> {
        if let Some(word) = self.priority {
            spec.set_priority_class(read_word::<Priority>("priority", &word)?);
        }
        if let Some(word) = self.preemptibility {
            spec.set_preemptibility(read_word::<Preemptibility>("preemptibility", &word)?);
        }
        if let Some(category) = self.category {
            spec.category = category;
        }
        Ok(())
    }
}

fn read_word<W: Word>(field: &str, word: &str) -> Outcome<W> {
    W::from_word(word).map_err(|message| Refusal::invalid(message).within(field))
}

impl Submitted {
    pub fn new(view: WorkloadView) -> Self {
        let phase = view.phase().word();
        let desired_phase = match phase {
            "Stopped" => "Stopped",
            "Deleting" => "Deleted",
            _ => "Running",
        };
        let lineage = view.lineage.unwrap_or_default();
        Self {
            workload_id: Some(view.id.to_string()),
            name: view.name,
            project_id: id_text(lineage.project_id),
            department_id: id_text(lineage.department_id),
            cluster_id: id_text(lineage.cluster_id),
            created_by: Some(view.created_by),
            created_at: Some(format_time(view.submitted_at)),
            desired_phase: Some(desired_phase),
            actual_phase: Some(phase),
            spec: view.spec.map(Spec),
            master_spec: view.master_spec.map(Spec),
            leader_spec: view.leader_spec.map(Spec),
            warnings: Vec::new(),
        }
    }
}
