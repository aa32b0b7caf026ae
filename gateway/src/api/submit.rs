//! Submitting and steering workloads, by their kind.

use allot_bus_schemas::{
    Audience, Autoscaling, EntityType, Framework, Location, Preemptibility, Priority, Protocol,
    Refusal, ServingPort, SubmitWorkload, UpdateWorkload, Word, WorkloadKind, WorkloadName,
    WorkloadSpec, WorkloadView, action::Kind, units::format_time,
};
use allot_manifests::{Manifest, prefixed_name};
use axum::http::StatusCode;
use base64::{Engine, engine::general_purpose::STANDARD};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::{Call, only, parse},
    scopes::id_text,
    spec::{Spec, Unread},
    table::{Outcome, Table},
    workloads::view,
};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "New{S}")]
struct NewWorkload<S> {
    name: String,
    use_given_name_as_prefix: Option<bool>,
    project_id: String,
    cluster_id: Option<String>,
    template_id: Option<String>,
    spec: Option<S>,
    /// These two are for a distributed workload.
    master_spec: Option<Spec>,
    master_spec_same_as_worker: Option<bool>,
}

/// A model on several nodes.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct LedSpec {
    leader: Option<Spec>,
    worker: Option<Spec>,
    workers: Option<u32>,
    replicas: Option<u32>,
    serving_port: Option<LedPort>,
    category: Option<String>,
    node_pools: Option<Vec<String>>,
    preemptibility: Option<String>,
    priority_class: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct LedPort {
    port: u32,
    protocol: Option<String>,
    authorization_type: Option<String>,
    authorized_users: Option<Vec<String>>,
    authorized_groups: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Update {
    spec: Spec,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NewManifest {
    metadata: Metadata,
    /// A Kubernetes object or a manifest of Allot's. Or else:
    manifest: Option<Unread>,
    manifest_base64_encoded: Option<String>,
}

/// These override the manifest.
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
struct Submitted {
    /// Unset after a dry run, as are the phases.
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
    warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct Accepted {
    code: u16,
    message: &'static str,
}

pub fn add(table: &mut Table) {
    use WorkloadKind::{Distributed, Inference, Training, Workspace};
    let steering = [
        ("DELETE", "", "Delete", Kind::DeleteWorkload as fn(_) -> _),
        ("POST", "/suspend", "Suspend", Kind::SuspendWorkload),
        ("POST", "/resume", "Resume", Kind::ResumeWorkload),
    ];
    for (word, kind) in [
        ("trainings", Training),
        ("workspaces", Workspace),
        ("distributed", Distributed),
        ("inferences", Inference),
        ("distributed-inferences", Inference),
    ] {
        let (path, summary) =
            (format!("/workloads/{word}"), |verb| format!("{verb} one of the {word}"));
        let line = format!("POST {path}");
        let route = match word {
            "distributed-inferences" => table.with_body(&line, &summary("Submit"), submit_led),
            _ => table.with_body(&line, &summary("Submit"), move |call, new| {
                submit_plain(call, kind, new)
            }),
        };
        route.status(StatusCode::ACCEPTED).takes(&["dryRun"]);
        table.add(&format!("GET {path}/{{id}}"), &summary("Get"), move |call| async move {
            of_kind(&call, Some(kind)).await.map(shown)
        });
        for (method, ending, verb, action) in steering {
            table
                .add(&format!("{method} {path}/{{id}}{ending}"), &summary(verb), move |call| {
                    steer(call, Some(kind), action)
                })
                .status(StatusCode::ACCEPTED);
        }
    }
    table
        .with_body("PATCH /workloads/inferences/{id}", "Change an inference workload", update)
        .status(StatusCode::ACCEPTED);
    table
        .with_body("POST /api/v2/workloads", "Submit a manifest", submit_manifest)
        .status(StatusCode::ACCEPTED)
        .takes(&["dryRun"]);
    table
        .add("DELETE /api/v2/workloads/{id}", "Delete a workload", |call| {
            steer(call, None, Kind::DeleteWorkload)
        })
        .status(StatusCode::ACCEPTED);
}

async fn of_kind(call: &Call, kind: Option<WorkloadKind>) -> Outcome<WorkloadView> {
    only(Some(view(call, call.id).await?).filter(|own| kind.is_none_or(|kind| own.kind() == kind)))
}

fn shown(view: WorkloadView) -> Submitted {
    let (phase, lineage) = (view.phase().word(), view.lineage.unwrap_or_default());
    Submitted {
        workload_id: Some(view.id.to_string()),
        name: view.name,
        project_id: id_text(lineage.project_id),
        department_id: id_text(lineage.department_id),
        cluster_id: id_text(lineage.cluster_id),
        created_by: Some(view.created_by),
        created_at: Some(format_time(view.submitted_at)),
        desired_phase: Some(match phase {
            "Stopped" => "Stopped",
            "Deleting" => "Deleted",
            _ => "Running",
        }),
        actual_phase: Some(phase),
        spec: view.spec.map(Spec),
        master_spec: view.master_spec.map(Spec),
        leader_spec: view.leader_spec.map(Spec),
        warnings: Vec::new(),
    }
}

async fn found(call: &Call, kind: Option<WorkloadKind>) -> Outcome<Location> {
    of_kind(call, kind).await?;
    call.locate(EntityType::Workload, call.id).await
}

async fn steer(
    call: Call,
    kind: Option<WorkloadKind>,
    action: fn(WorkloadName) -> Kind,
) -> Outcome<Accepted> {
    let Location { name, project, cluster, .. } = found(&call, kind).await?;
    call.send(&cluster, action(WorkloadName { project, name })).await?;
    Ok(Accepted { code: StatusCode::ACCEPTED.as_u16(), message: "accepted" })
}

async fn update(call: Call, Update { spec }: Update) -> Outcome<Submitted> {
    let Location { name, project, cluster, .. } =
        found(&call, Some(WorkloadKind::Inference)).await?;
    let update = UpdateWorkload { project, name, spec: Some(spec.0) };
    let warnings = call.send(&cluster, Kind::UpdateWorkload(Box::new(update))).await?.notes;
    Ok(Submitted { warnings, ..shown(view(&call, call.id).await?) })
}

/// `place` has the ids of its project and its cluster.
async fn send(
    call: &Call,
    mut submit: SubmitWorkload,
    is_prefix: Option<bool>,
    place: (&str, Option<&str>),
) -> Outcome<Submitted> {
    let project = call.locate_stated(EntityType::Project, "projectId", place.0).await?;
    call.check_cluster(place.1, &project).await?;
    if is_prefix == Some(true) {
        submit.name = prefixed_name(&submit.name, uuid::Uuid::now_v7());
    }
    let action = Kind::SubmitWorkload(Box::new(SubmitWorkload {
        project: project.name,
        if_absent: false,
        ..submit
    }));
    let is_dry = call.flag("dryRun")?;
    let done = if is_dry {
        call.try_out(&project.cluster, action).await?
    } else {
        call.send(&project.cluster, action).await?
    };
    let bare = Submitted {
        workload_id: (!is_dry).then(|| done.id.to_string()),
        name: done.name,
        spec: done.spec.map(Spec),
        master_spec: done.master_spec.map(Spec),
        leader_spec: done.leader_spec.map(Spec),
        ..Submitted::default()
    };
    // It has been accepted, even if it can no longer be described.
    let whole = if is_dry { bare } else { view(call, done.id).await.map_or(bare, shown) };
    Ok(Submitted { warnings: done.notes, ..whole })
}

impl<S> NewWorkload<S> {
    async fn send(self, call: &Call, mut submit: SubmitWorkload) -> Outcome<Submitted> {
        if let Some(id) = &self.template_id {
            submit.template =
                call.locate_stated(EntityType::Template, "templateId", id).await?.name;
        }
        submit.master_spec = match (self.master_spec, self.master_spec_same_as_worker) {
            (Some(_), Some(true)) => {
                return Err(Refusal::invalid("give it or masterSpecSameAsWorker, not both")
                    .within("masterSpec"));
            }
            (_, Some(true)) => Some(Box::new(
                submit.spec.as_deref().map(WorkloadSpec::placed_alike).unwrap_or_default(),
            )),
            (stated, _) => stated.map(|own| own.0),
        };
        submit.name = self.name;
        send(
            call,
            submit,
            self.use_given_name_as_prefix,
            (&self.project_id, self.cluster_id.as_deref()),
        )
        .await
    }
}

async fn submit_plain(
    call: Call,
    kind: WorkloadKind,
    mut new: NewWorkload<Spec>,
) -> Outcome<Submitted> {
    let mut spec = new.spec.take().map(|own| own.0);
    // Run:ai has it only for MPI, but its clients send 1 for every framework.
    for own in spec.iter_mut().filter(|own| own.distributed_framework() != Framework::Mpi) {
        own.slots_per_worker.take_if(|slots| *slots == 1);
    }
    new.send(&call, SubmitWorkload { kind: kind.into(), spec, ..SubmitWorkload::default() }).await
}

fn word<W: Word>(field: &str, text: Option<String>) -> Outcome<Option<i32>> {
    text.map(|text| {
        W::from_word(&text)
            .map(Into::into)
            .map_err(|problem| Refusal::invalid(problem).within(field))
    })
    .transpose()
}

fn set_standing(
    spec: &mut WorkloadSpec,
    priority: Option<String>,
    category: Option<String>,
    preemptibility: Option<String>,
) -> Outcome<()> {
    spec.priority_class = word::<Priority>("priority", priority)?.unwrap_or(spec.priority_class);
    spec.preemptibility =
        word::<Preemptibility>("preemptibility", preemptibility)?.unwrap_or(spec.preemptibility);
    category.into_iter().for_each(|own| spec.category = own);
    Ok(())
}

async fn submit_led(call: Call, mut new: NewWorkload<LedSpec>) -> Outcome<Submitted> {
    let own = new.spec.take().unwrap_or_default();
    let (leader, workers) =
        (own.leader.map(|own| own.0).unwrap_or_default(), own.workers.filter(|count| *count > 0));
    let (mut spec, leader_spec) = match (workers, own.worker) {
        (None, None) => (leader, None),
        (Some(_), Some(worker)) => {
            (Box::new(WorkloadSpec { num_workers: workers, ..*worker.0 }), Some(leader))
        }
        _ => {
            return Err(Refusal::invalid("give both workers and worker, or neither").within("spec"));
        }
    };
    set_standing(&mut spec, own.priority_class, own.category, own.preemptibility)
        .map_err(|refusal| refusal.within("spec"))?;
    own.node_pools.into_iter().for_each(|own| spec.node_pools = own);
    spec.autoscaling = Some(Autoscaling {
        min_replicas: own.replicas,
        max_replicas: own.replicas,
        ..Autoscaling::default()
    });
    if let Some(port) = own.serving_port {
        spec.serving_port = Some(ServingPort {
            container: port.port,
            protocol: word::<Protocol>("spec.servingPort.protocol", port.protocol)?.unwrap_or(0),
            authorization_type: word::<Audience>(
                "spec.servingPort.authorizationType",
                port.authorization_type,
            )?
            .unwrap_or(0),
            authorized_users: port.authorized_users.unwrap_or_default(),
            authorized_groups: port.authorized_groups.unwrap_or_default(),
        });
    }
    new.send(
        &call,
        SubmitWorkload {
            kind: WorkloadKind::Inference.into(),
            spec: Some(spec),
            leader_spec,
            ..SubmitWorkload::default()
        },
    )
    .await
}

async fn submit_manifest(call: Call, new: NewManifest) -> Outcome<Submitted> {
    let node = match (new.manifest, new.manifest_base64_encoded) {
        (Some(_), None) => only(call.body()?.get("manifest").cloned())?,
        (None, Some(text)) => parse(&STANDARD.decode(text).map_err(|_| {
            Refusal::invalid("it is not base64; encode it").within("manifestBase64Encoded")
        })?)?,
        _ => return Err(Refusal::invalid("give one of manifest and manifestBase64Encoded")),
    };
    let Manifest { action, mut warnings, .. } =
        Manifest::read(&node).map_err(|problem| problem.refusal.within("manifest"))?;
    let Some(Kind::SubmitWorkload(mut submit)) = action.kind else {
        return Err(
            Refusal::invalid("it is no workload; use the route for its kind").within("manifest")
        );
    };
    let own = new.metadata;
    own.name.into_iter().for_each(|name| submit.name = name);
    set_standing(
        submit.spec.get_or_insert_default(),
        own.priority,
        own.category,
        own.preemptibility,
    )
    .map_err(|refusal| refusal.within("metadata"))?;
    let mut done = send(
        &call,
        *submit,
        own.use_given_name_as_prefix,
        (&own.project_id, own.cluster_id.as_deref()),
    )
    .await?;
    done.warnings.append(&mut warnings);
    Ok(done)
}
