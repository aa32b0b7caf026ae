//! Assets. Run:ai has a path and a flat spec for each sort, where Allot's hold a part of a workload's spec.

use allot_bus_schemas::{
    ApplyAsset, AssetName, AssetView, EntityType, List, Location, Refusal, Security, Storage,
    WorkloadSpec, action::Kind, fields, units::format_time,
};
use allot_documents::Node;
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    call::{Call, list_of, only},
    credentials::Credential,
    scopes::{SCOPE_PARAMETERS, ScopeType, Stated, id_text},
    spec::{Spec, Unread},
    table::{Outcome, Table},
};

#[derive(Clone, Copy, PartialEq)]
enum Sort {
    Compute,
    Environment,
    Template,
    /// With its field under `storage`.
    DataSource(&'static str),
    Credential(Credential),
}

const SORTS: [(&str, Sort); 15] = [
    ("/asset/compute", Sort::Compute),
    ("/asset/environment", Sort::Environment),
    ("/asset/datasource/host-path", Sort::DataSource("hostPath")),
    ("/asset/datasource/nfs", Sort::DataSource("nfs")),
    ("/asset/datasource/git", Sort::DataSource("git")),
    ("/asset/datasource/s3", Sort::DataSource("s3")),
    ("/asset/datasource/pvc", Sort::DataSource("pvc")),
    ("/asset/credentials/generic-secret", Sort::Credential(Credential::GenericSecret)),
    ("/asset/credentials/password", Sort::Credential(Credential::Password)),
    ("/asset/credentials/docker-registry", Sort::Credential(Credential::DockerRegistry)),
    ("/asset/credentials/access-key", Sort::Credential(Credential::AccessKey)),
    ("/workload-templates/trainings", Sort::Template),
    ("/workload-templates/workspaces", Sort::Template),
    ("/workload-templates/distributed", Sort::Template),
    ("/workload-templates/inferences", Sort::Template),
];

const FILTERS: [&str; 5] =
    ["name", SCOPE_PARAMETERS[0], SCOPE_PARAMETERS[1], SCOPE_PARAMETERS[2], SCOPE_PARAMETERS[3]];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewAsset {
    meta: NewAssetMeta,
    /// Its fields are those of the same part of `Spec`. An environment has those of `security` beside its others.
    #[serde(rename = "spec")]
    _spec: Unread,
}

/// The scope is only for a new asset.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NewAssetMeta {
    name: String,
    description: Option<String>,
    scope: Option<ScopeType>,
    cluster_id: Option<String>,
    department_id: Option<String>,
    project_id: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Asset {
    meta: AssetMeta,
    /// A credential's has only its keys. In the list of all data sources, it is the whole of `storage`.
    spec: Value,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct AssetMeta {
    id: String,
    name: String,
    description: String,
    /// Unset for a personal credential.
    scope: Option<ScopeType>,
    cluster_id: Option<String>,
    department_id: Option<String>,
    project_id: Option<u64>,
    created_by: String,
    created_at: String,
    updated_at: String,
    /// For `expectedVersion`.
    version: u64,
}

pub fn add(table: &mut Table) {
    for (path, kind) in [
        ("/asset/datasource", EntityType::DataSource),
        ("/asset/credentials", EntityType::Credential),
        ("/workload-templates", EntityType::Template),
    ] {
        table.list(path, key_of(kind), ("all assets of this type", &FILTERS), move |call| {
            list(call, kind, None)
        });
    }
    table.add("GET /workload-templates/{id}", "Get a template", |call| async move {
        get(&call, Sort::Template, call.id).await
    });
    for (path, sort) in SORTS {
        table.list(path, key_of(sort.kind()), ("these assets", &FILTERS), move |call| {
            list(call, sort.kind(), Some(sort))
        });
        table.add(&format!("GET {path}/{{id}}"), "Get the asset", move |call| async move {
            get(&call, sort, call.id).await
        });
        table
            .with_body(&format!("POST {path}"), "Create such an asset", move |call, new| {
                put(call, sort, new, true)
            })
            .status(StatusCode::CREATED);
        table
            .with_body(&format!("PUT {path}/{{id}}"), "Replace the asset", move |call, new| {
                put(call, sort, new, false)
            })
            .versioned();
        table.add(&format!("DELETE {path}/{{id}}"), "Delete the asset", move |call| async move {
            let (Location { cluster, .. }, view) = describe(&call, sort, call.id).await?;
            let name = AssetName {
                r#type: view.r#type,
                name: view.name,
                scope: view.scope.unwrap_or_default(),
            };
            call.send(&cluster, Kind::DeleteAsset(name)).await.map(drop)
        });
    }
}

fn key_of(kind: EntityType) -> &'static str {
    if kind == EntityType::Template { "templates" } else { "entries" }
}

fn names(path: &str) -> Vec<&'static str> {
    fields::find(fields::SPEC, path)
        .map_or(fields::SPEC, |own| own.shape.fields())
        .iter()
        .map(|own| own.name)
        .collect()
}

pub fn read<T: DeserializeOwned>(node: &Node, elsewhere: &[&str]) -> Outcome<T> {
    node.read_part(elsewhere, &[]).map_err(|problem| problem.refusal.within("spec"))
}

/// Of an environment, which has the fields of `security` beside its others.
pub fn flat_spec(node: &Node) -> Outcome<WorkloadSpec> {
    let (spec, security): (WorkloadSpec, Security) =
        (read(node, &names("security"))?, read(node, &names(""))?);
    let security = Some(security)
        .filter(|own| *own != Security::default())
        .map(Box::new)
        .or(spec.security.clone());
    Ok(WorkloadSpec { security, ..spec })
}

impl Sort {
    fn kind(self) -> EntityType {
        match self {
            Self::Compute => EntityType::ComputeResource,
            Self::Environment => EntityType::Environment,
            Self::Template => EntityType::Template,
            Self::DataSource(_) => EntityType::DataSource,
            Self::Credential(_) => EntityType::Credential,
        }
    }

    /// `None` if it is of another sort.
    fn show(sort: Option<Self>, view: &AssetView) -> Option<Value> {
        let mut spec = json!(Spec(view.spec.clone().unwrap_or_default()));
        Some(match (sort, view.r#type()) {
            (Some(Self::Credential(own)), _) if !own.includes(view) => return None,
            (_, EntityType::Credential) => json!({"keys": view.keys}),
            (Some(Self::DataSource(field)), _) => {
                let storage = spec["storage"].as_object().filter(|all| all.len() == 1)?;
                storage.get(field)?.as_array().filter(|items| items.len() == 1)?[0].clone()
            }
            (_, EntityType::DataSource) => spec["storage"].take(),
            (_, EntityType::ComputeResource) => spec["compute"].take(),
            (_, EntityType::Environment) => {
                let all = spec.as_object_mut()?;
                let security =
                    all.shift_remove("security").and_then(|own| own.as_object().cloned());
                all.extend(security.unwrap_or_default());
                spec
            }
            _ => spec,
        })
    }
}

async fn storage(call: &Call, field: &str, node: &Node) -> Outcome<Storage> {
    let (mut all, id_field) =
        (Storage::default(), if field == "git" { "passwordAssetId" } else { "accessKeyAssetId" });
    let credential = match node.get(id_field).and_then(Node::text) {
        Some(id) => Some(call.locate_stated(EntityType::Credential, id_field, id).await?.name),
        None => None,
    };
    match field {
        "hostPath" => all.host_path.push(read(node, &[])?),
        "nfs" => all.nfs.push(read(node, &[])?),
        "pvc" => all.pvc.push(read(node, &[])?),
        "git" => {
            let own = all.git.push_mut(read(node, &[id_field])?);
            credential.into_iter().for_each(|name| own.password_secret = name);
        }
        _ => {
            let own = all.s3.push_mut(read(node, &[id_field])?);
            credential.into_iter().for_each(|name| own.access_key_secret = name);
        }
    }
    Ok(all)
}

fn asset(sort: Option<Sort>, view: AssetView) -> Option<Asset> {
    let (spec, lineage) = (Sort::show(sort, &view)?, view.lineage.unwrap_or_default());
    let meta = AssetMeta {
        id: view.id.to_string(),
        name: view.name,
        description: view.description,
        scope: view.scope.map(|_| ScopeType::of(view.lineage).0),
        cluster_id: id_text(lineage.cluster_id),
        department_id: id_text(lineage.department_id),
        project_id: lineage.project_id,
        created_by: view.created_by,
        created_at: format_time(view.created_at),
        updated_at: format_time(view.updated_at),
        version: view.version,
    };
    Some(Asset { meta, spec })
}

async fn list(call: Call, kind: EntityType, sort: Option<Sort>) -> Outcome<Vec<Asset>> {
    let mut all = Vec::new();
    for view in call.list("", list_of(kind)).await?.assets {
        if call.is_in_queried_scope(view.lineage)?
            && call.parameter("name").is_none_or(|name| name == view.name)
        {
            all.extend(asset(sort, view));
        }
    }
    Ok(all)
}

async fn describe(call: &Call, sort: Sort, id: u64) -> Outcome<(Location, AssetView)> {
    let found = call.locate(sort.kind(), id).await?;
    let list =
        List { name: found.name.clone(), scope: found.scope.clone(), ..list_of(sort.kind()) };
    let views = call.list(&found.cluster, list).await?.assets.into_iter();
    only(views.filter(|own| own.id == id && Sort::show(Some(sort), own).is_some()))
        .map(|view| (found, view))
}

async fn get(call: &Call, sort: Sort, id: u64) -> Outcome<Asset> {
    only(asset(Some(sort), describe(call, sort, id).await?.1))
}

async fn put(
    call: Call,
    sort: Sort,
    NewAsset { meta, .. }: NewAsset,
    is_new: bool,
) -> Outcome<Asset> {
    let wrong = |problem: &str| Err(Refusal::invalid(problem).within("meta"));
    let [cluster_id, department_id, project_id] =
        [&meta.cluster_id, &meta.department_id, &meta.project_id].map(Option::as_deref);
    let (place, old) = match meta.scope {
        Some(scope) if is_new => (
            call.stated_scope(Stated { scope, cluster_id, department_id, project_id }).await?,
            None,
        ),
        None if is_new => {
            return wrong("it has no scope; give tenant, cluster, department or project");
        }
        Some(_) => return wrong("its scope cannot be changed; leave it out"),
        None => describe(&call, sort, call.id).await.map(|(place, view)| (place, Some(view)))?,
    };
    if old.as_ref().is_some_and(|old| old.name != meta.name) {
        return wrong("its name cannot be changed; create another");
    }
    let scope = old.as_ref().map_or(place.scope, |old| old.scope.clone().unwrap_or_default());
    let (node, description) =
        (only(call.body()?.get("spec").cloned())?, meta.description.unwrap_or_default());
    let apply = |spec| {
        let own = ApplyAsset {
            r#type: sort.kind().into(),
            name: meta.name.clone(),
            scope: scope.clone(),
            description: description.clone(),
            spec: Some(spec),
            create_only: is_new,
            ..ApplyAsset::default()
        };
        Kind::ApplyAsset(Box::new(own))
    };
    let action = match sort {
        Sort::Template => apply(read(&node, &[])?),
        Sort::Compute => apply(Box::new(WorkloadSpec {
            compute: Some(read(&node, &[])?),
            ..WorkloadSpec::default()
        })),
        Sort::DataSource(field) => apply(Box::new(WorkloadSpec {
            storage: Some(storage(&call, field, &node).await?.into()),
            ..WorkloadSpec::default()
        })),
        Sort::Environment => apply(Box::new(flat_spec(&node)?)),
        Sort::Credential(own) => {
            let set = own.read(&node, old.as_ref())?;
            Kind::SetCredential(allot_bus_schemas::SetCredential {
                name: meta.name.clone(),
                scope: scope.clone(),
                description: Some(description.clone()),
                ..set
            })
        }
    };
    let done =
        only(call.send_change(&place.cluster, vec![action], old.map(|old| old.version)).await?)?;
    get(&call, sort, done.id).await
}
