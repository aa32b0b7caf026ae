//! The routes that Run:ai has for each kind of workload: submit, get, suspend, resume and delete.

use allot_bus_schemas::{
    EntityType, Location, UpdateWorkload, WorkloadKind, WorkloadName, WorkloadView, action::Kind,
};
use allot_compat_runai::spec::Spec;
use axum::http::{Method, StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::{Call, not_found},
    submit::{self, Submitted},
    table::{Outcome, Table},
    workloads::find_workload,
};

/// Each kind's segment of the path. Allot has one kind for both of Run:ai's kinds of inference.
const KINDS: [(&str, WorkloadKind); 5] = [
    ("trainings", WorkloadKind::Training),
    ("workspaces", WorkloadKind::Workspace),
    ("distributed", WorkloadKind::Distributed),
    ("inferences", WorkloadKind::Inference),
    (DISTRIBUTED_INFERENCES, WorkloadKind::Inference),
];

const DISTRIBUTED_INFERENCES: &str = "distributed-inferences";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Update {
    spec: Spec,
}

#[derive(Serialize, JsonSchema)]
struct Accepted {
    code: u16,
    message: &'static str,
}

pub fn add_routes(table: &mut Table) {
    for (segment, kind) in KINDS {
        add_routes_for(table, segment, kind);
    }
    let summary = "Change an inference workload";
    table
        .with_body(Method::PATCH, "/workloads/inferences/{id}", summary, update_inference)
        .status(StatusCode::ACCEPTED);
    table
        .with_body(Method::POST, "/api/v2/workloads", "Submit a manifest", submit::manifest)
        .status(StatusCode::ACCEPTED)
        .takes(&["dryRun"]);
    table
        .add(Method::DELETE, "/api/v2/workloads/{id}", "Delete a workload", |call| {
            send_action(call, None, Kind::DeleteWorkload)
        })
        .status(StatusCode::ACCEPTED);
}

fn add_routes_for(table: &mut Table, segment: &str, kind: WorkloadKind) {
    let all = format!("/workloads/{segment}");
    let one = format!("{all}/{{id}}");
    let summary = |verb| format!("{verb} one of the {segment}");

    let submit_route = if segment == DISTRIBUTED_INFERENCES {
        table.with_body(Method::POST, &all, &summary("Submit"), submit::distributed_inference)
    } else {
        table.with_body(Method::POST, &all, &summary("Submit"), move |call, new| {
            submit::workload(call, kind, new)
        })
    };
    submit_route.status(StatusCode::ACCEPTED).takes(&["dryRun"]);

    table.add(Method::GET, &one, &summary("Get"), move |call| async move {
        find_of_kind(&call, Some(kind)).await.map(Submitted::new)
    });
    for (method, suffix, verb, action) in [
        (Method::DELETE, "", "Delete", Kind::DeleteWorkload as fn(WorkloadName) -> Kind),
        (Method::POST, "/suspend", "Suspend", Kind::SuspendWorkload),
        (Method::POST, "/resume", "Resume", Kind::ResumeWorkload),
    ] {
        let handler = move |call| send_action(call, Some(kind), action);
        table
            .add(method, &format!("{one}{suffix}"), &summary(verb), handler)
            .status(StatusCode::ACCEPTED);
    }
}

/// Finds the workload whose id is in the path. If `kind` is given, a workload of any other kind
/// counts as not found.
async fn find_of_kind(call: &Call, kind: Option<WorkloadKind>) -> Outcome<WorkloadView> {
    let view = find_workload(call, call.id).await?;
    if kind.is_some_and(|kind| view.kind() != kind) {
        return Err(not_found());
    }
    Ok(view)
}

async fn locate_of_kind(call: &Call, kind: Option<WorkloadKind>) -> Outcome<Location> {
    find_of_kind(call, kind).await?;
    call.locate(EntityType::Workload, call.id).await
}

/// Deletes, suspends or resumes the workload whose id is in the path.
async fn send_action(
    call: Call,
    kind: Option<WorkloadKind>,
    action: fn(WorkloadName) -> Kind,
) -> Outcome<Accepted> {
    let Location { name, project, cluster, .. } = locate_of_kind(&call, kind).await?;
    call.send(&cluster, action(WorkloadName { project, name })).await?;
    Ok(Accepted { code: StatusCode::ACCEPTED.as_u16(), message: "accepted" })
}

async fn update_inference(call: Call, Update { spec }: Update) -> Outcome<Submitted> {
    let Location { name, project, cluster, .. } =
        locate_of_kind(&call, Some(WorkloadKind::Inference)).await?;
    let update = UpdateWorkload { project, name, spec: Some(spec.0) };
    let result = call.send(&cluster, Kind::UpdateWorkload(Box::new(update))).await?;
    let mut reply = Submitted::new(find_workload(&call, call.id).await?);
    reply.warnings = result.notes;
    Ok(reply)
}
