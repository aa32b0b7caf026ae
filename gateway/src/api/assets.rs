//! Routes for assets: compute resources, environments, data sources, credentials and templates.
//!
//! Run:ai has a path and a spec of its own for each kind of asset. In Allot, every asset but a
//! credential holds a part of a workload's spec, so the routes wrap and unwrap that part.

use allot_bus_schemas::{
    ApplyAsset, AssetName, AssetView, EntityType, Git, List, Refusal, S3, SetCredential, Storage,
    WorkloadSpec, action::Kind, units::format_time,
};
use allot_compat_runai::{
    access::{ScopeId, ScopeType},
    credentials::CredentialKind,
    spec::{Spec, read_asset_spec, read_flat_spec},
};
use allot_documents::Node;
use axum::http::{Method, StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    call::{Call, Unread, first, id_text, list_of, not_found},
    scopes::ScopeIds,
    table::{ListRoute, Outcome, Table},
};

/// A kind of asset, as Run:ai tells them apart.
#[derive(Clone, Copy)]
enum AssetKind {
    Compute,
    Environment,
    Template,
    DataSource(StorageKind),
    Credential(CredentialKind),
}

#[derive(Clone, Copy)]
enum StorageKind {
    HostPath,
    Nfs,
    Git,
    S3,
    Pvc,
}

const PATHS: [(&str, AssetKind); 15] = [
    ("/asset/compute", AssetKind::Compute),
    ("/asset/environment", AssetKind::Environment),
    ("/asset/datasource/host-path", AssetKind::DataSource(StorageKind::HostPath)),
    ("/asset/datasource/nfs", AssetKind::DataSource(StorageKind::Nfs)),
    ("/asset/datasource/git", AssetKind::DataSource(StorageKind::Git)),
    ("/asset/datasource/s3", AssetKind::DataSource(StorageKind::S3)),
    ("/asset/datasource/pvc", AssetKind::DataSource(StorageKind::Pvc)),
    ("/asset/credentials/generic-secret", AssetKind::Credential(CredentialKind::GenericSecret)),
    ("/asset/credentials/password", AssetKind::Credential(CredentialKind::Password)),
    ("/asset/credentials/docker-registry", AssetKind::Credential(CredentialKind::DockerRegistry)),
    ("/asset/credentials/access-key", AssetKind::Credential(CredentialKind::AccessKey)),
    ("/workload-templates/trainings", AssetKind::Template),
    ("/workload-templates/workspaces", AssetKind::Template),
    ("/workload-templates/distributed", AssetKind::Template),
    ("/workload-templates/inferences", AssetKind::Template),
];

const LIST_PARAMETERS: [&str; 5] = ["name", "scope", "clusterId", "departmentId", "projectId"];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewAsset {
    meta: NewAssetMeta,
    /// The fields of the matching part of `Spec`. An environment has those of `security` at
    /// its top level.
    #[serde(rename = "spec")]
    _spec: Unread,
}

/// An asset's name and place. Give `scope` only when creating an asset, not when replacing one.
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
    /// A credential's spec has only its keys. In the list of all data sources, a spec is the whole
    /// of `storage`.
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
    /// The value to send as `expectedVersion`.
    version: u64,
}

/// An asset that exists, with the cluster in which to change it.
struct Existing {
    cluster: String,
    view: AssetView,
}

pub fn add_routes(table: &mut Table) {
    for (path, entity_type) in [
        ("/asset/datasource", EntityType::DataSource),
        ("/asset/credentials", EntityType::Credential),
        ("/workload-templates", EntityType::Template),
    ] {
        let route = list_route(path, "all assets of this type", entity_type);
        table.list(route, move |call| list(call, entity_type, None));
    }
    table.add(Method::GET, "/workload-templates/{id}", "Get a template", |call| async move {
        get(&call, AssetKind::Template, call.id).await
    });

    for (path, kind) in PATHS {
        let one = format!("{path}/{{id}}");
        let route = list_route(path, "these assets", kind.entity_type());
        table.list(route, move |call| list(call, kind.entity_type(), Some(kind)));
        table.add(Method::GET, &one, "Get the asset", move |call| async move {
            get(&call, kind, call.id).await
        });
        table
            .with_body(Method::POST, path, "Create such an asset", move |call, new| {
                create(call, kind, new)
            })
            .status(StatusCode::CREATED);
        table
            .with_body(Method::PUT, &one, "Replace the asset", move |call, new| {
                replace(call, kind, new)
            })
            .versioned();
        table.add(Method::DELETE, &one, "Delete the asset", move |call| delete(call, kind));
    }
}

fn list_route<'a>(path: &'a str, noun: &'a str, entity_type: EntityType) -> ListRoute<'a> {
    let key = if entity_type == EntityType::Template { "templates" } else { "entries" };
    ListRoute::new(path, noun).under(key).takes(&LIST_PARAMETERS)
}

/// Lists the assets of one of Run:ai's kinds, or without a `kind` all those of `entity_type`.
async fn list(call: Call, entity_type: EntityType, kind: Option<AssetKind>) -> Outcome<Vec<Asset>> {
    let mut assets = Vec::new();
    for view in call.list_in_account(entity_type).await?.assets {
        if call.is_in_queried_scope(view.lineage)?
            && call.parameter("name").is_none_or(|name| name == view.name)
            && let Some(asset) = Asset::new(kind, view)
        {
            assets.push(asset);
        }
    }
    Ok(assets)
}

async fn find(call: &Call, kind: AssetKind, id: u64) -> Outcome<Existing> {
    let location = call.locate(kind.entity_type(), id).await?;
    let query = List { name: location.name, scope: location.scope, ..list_of(kind.entity_type()) };
    let views = call.list(&location.cluster, query).await?.assets;
    match views.into_iter().find(|view| view.id == id && show_spec(Some(kind), view).is_some()) {
        Some(view) => Ok(Existing { cluster: location.cluster, view }),
        None => Err(not_found()),
    }
}

async fn get(call: &Call, kind: AssetKind, id: u64) -> Outcome<Asset> {
    Asset::new(Some(kind), find(call, kind, id).await?.view).ok_or_else(not_found)
}

async fn create(call: Call, kind: AssetKind, NewAsset { meta, .. }: NewAsset) -> Outcome<Asset> {
    let Some(scope_type) = meta.scope else {
        return Err(invalid_meta("it has no scope; give tenant, cluster, department or project"));
    };
    let ids = ScopeIds {
        cluster_id: meta.cluster_id.as_deref(),
        department_id: meta.department_id.as_deref(),
        project_id: meta.project_id.as_deref(),
    };
    let location = call.resolve_scope(scope_type, ids).await?;
    let action = read_action(&call, kind, meta, location.scope, None).await?;
    let result = first(call.send_change(&location.cluster, vec![action], None).await?)?;
    get(&call, kind, result.id).await
}

async fn replace(call: Call, kind: AssetKind, NewAsset { meta, .. }: NewAsset) -> Outcome<Asset> {
    if meta.scope.is_some() {
        return Err(invalid_meta("its scope cannot be changed; leave it out"));
    }
    let Existing { cluster, view } = find(&call, kind, call.id).await?;
    if view.name != meta.name {
        return Err(invalid_meta("its name cannot be changed; create another"));
    }
    // A personal credential has no scope.
    let scope = view.scope.clone().unwrap_or_default();
    let action = read_action(&call, kind, meta, scope, Some(&view)).await?;
    let result = first(call.send_change(&cluster, vec![action], Some(view.version)).await?)?;
    get(&call, kind, result.id).await
}

async fn delete(call: Call, kind: AssetKind) -> Outcome<()> {
    let Existing { cluster, view } = find(&call, kind, call.id).await?;
    let name =
        AssetName { r#type: view.r#type, name: view.name, scope: view.scope.unwrap_or_default() };
    call.send(&cluster, Kind::DeleteAsset(name)).await?;
    Ok(())
}

fn invalid_meta(message: &str) -> Refusal {
    Refusal::invalid(message).within("meta")
}

/// Reads the body's `spec` into the action that creates an asset, or replaces the `existing` one.
async fn read_action(
    call: &Call,
    kind: AssetKind,
    meta: NewAssetMeta,
    scope: String,
    existing: Option<&AssetView>,
) -> Outcome<Kind> {
    let node = call.body_field("spec")?;
    let description = meta.description.unwrap_or_default();
    let spec = match kind {
        AssetKind::Template => read_asset_spec(&node, &[])?,
        AssetKind::Environment => read_flat_spec(&node)?,
        AssetKind::Compute => {
            WorkloadSpec { compute: Some(read_asset_spec(&node, &[])?), ..WorkloadSpec::default() }
        }
        AssetKind::DataSource(storage_kind) => {
            let storage = read_storage(call, storage_kind, &node).await?;
            WorkloadSpec { storage: Some(Box::new(storage)), ..WorkloadSpec::default() }
        }
        AssetKind::Credential(credential_kind) => {
            return Ok(Kind::SetCredential(SetCredential {
                name: meta.name,
                scope,
                description: Some(description),
                ..credential_kind.read(&node, existing)?
            }));
        }
    };
    Ok(Kind::ApplyAsset(Box::new(ApplyAsset {
        r#type: kind.entity_type().into(),
        name: meta.name,
        scope,
        description,
        spec: Some(Box::new(spec)),
        create_only: existing.is_none(),
        ..ApplyAsset::default()
    })))
}

/// Reads a data source's spec, which is one item of storage.
async fn read_storage(call: &Call, kind: StorageKind, spec: &Node) -> Outcome<Storage> {
    let mut storage = Storage::default();
    match kind {
        StorageKind::HostPath => storage.host_path.push(read_asset_spec(spec, &[])?),
        StorageKind::Nfs => storage.nfs.push(read_asset_spec(spec, &[])?),
        StorageKind::Pvc => storage.pvc.push(read_asset_spec(spec, &[])?),
        StorageKind::Git => {
            let credential = credential_name(call, spec, "passwordAssetId").await?;
            let git: Git = read_asset_spec(spec, &["passwordAssetId"])?;
            let password_secret = credential.unwrap_or(git.password_secret);
            storage.git.push(Git { password_secret, ..git });
        }
        StorageKind::S3 => {
            let credential = credential_name(call, spec, "accessKeyAssetId").await?;
            let s3: S3 = read_asset_spec(spec, &["accessKeyAssetId"])?;
            let access_key_secret = credential.unwrap_or(s3.access_key_secret);
            storage.s3.push(S3 { access_key_secret, ..s3 });
        }
    }
    Ok(storage)
}

/// Returns the name of the credential whose id is in a spec's `id_field`, if the spec has that.
async fn credential_name(call: &Call, spec: &Node, id_field: &str) -> Outcome<Option<String>> {
    let Some(id) = spec.get(id_field).and_then(Node::text) else { return Ok(None) };
    Ok(Some(call.locate_field(EntityType::Credential, id_field, id).await?.name))
}

/// Returns an asset's spec in Run:ai's form, or `None` if the asset is not of the given kind.
fn show_spec(kind: Option<AssetKind>, view: &AssetView) -> Option<Value> {
    let mut spec = json!(Spec(view.spec.clone().unwrap_or_default()));
    match (view.r#type(), kind) {
        (_, Some(AssetKind::Credential(kind))) if !kind.includes(view) => None,
        (EntityType::Credential, _) => Some(json!({"keys": view.keys})),
        (_, Some(AssetKind::DataSource(kind))) => only_item(&spec["storage"], kind),
        (EntityType::DataSource, _) => Some(spec["storage"].take()),
        (EntityType::ComputeResource, _) => Some(spec["compute"].take()),
        (EntityType::Environment, _) => {
            let fields = spec.as_object_mut()?;
            if let Some(Value::Object(security)) = fields.shift_remove("security") {
                fields.extend(security);
            }
            Some(spec)
        }
        _ => Some(spec),
    }
}

/// Returns the item of `storage`, if it has exactly one and that is of the given kind. Allot's data
/// sources can have several items, but Run:ai's cannot.
fn only_item(storage: &Value, kind: StorageKind) -> Option<Value> {
    let field = match kind {
        StorageKind::HostPath => "hostPath",
        StorageKind::Nfs => "nfs",
        StorageKind::Git => "git",
        StorageKind::S3 => "s3",
        StorageKind::Pvc => "pvc",
    };
    let lists = storage.as_object()?;
    match lists.get(field)?.as_array()?.as_slice() {
        [item] if lists.len() == 1 => Some(item.clone()),
        _ => None,
    }
}

impl AssetKind {
    fn entity_type(self) -> EntityType {
        match self {
            Self::Compute => EntityType::ComputeResource,
            Self::Environment => EntityType::Environment,
            Self::Template => EntityType::Template,
            Self::DataSource(_) => EntityType::DataSource,
            Self::Credential(_) => EntityType::Credential,
        }
    }
}

impl Asset {
    /// Returns `None` if the asset is not of the given kind.
    fn new(kind: Option<AssetKind>, view: AssetView) -> Option<Self> {
        let spec = show_spec(kind, &view)?;
        let lineage = view.lineage.unwrap_or_default();
        let scope_type = ScopeId::of(view.lineage).scope_type;
        let meta = AssetMeta {
            id: view.id.to_string(),
            name: view.name,
            description: view.description,
            scope: if view.scope.is_some() { Some(scope_type) } else { None },
            cluster_id: id_text(lineage.cluster_id),
            department_id: id_text(lineage.department_id),
            project_id: lineage.project_id,
            created_by: view.created_by,
            created_at: format_time(view.created_at),
            updated_at: format_time(view.updated_at),
            version: view.version,
        };
        Some(Self { meta, spec })
    }
}
