//! Routes for policies. A scope has at most one policy for each kind of workload.

use allot_bus_schemas::{
    ApplyPolicy, AssetName, EntityType, ErrorCode, List, Location, PolicyView, Refusal, Word,
    WorkloadKind, action::Kind, units::format_time,
};
use allot_compat_runai::access::{ScopeId, ScopeType};
use axum::http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    call::{Call, EXPECTED_VERSION, first, id_text, list_of, not_found},
    scopes::{SCOPE_PARAMETERS, ScopeIds},
    table::{ListRoute, Outcome, Table, UpdateMode},
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewPolicy {
    meta: NewPolicyMeta,
    #[serde(default)]
    policy: Parts,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NewPolicyMeta {
    /// Run:ai's clients must send a name. Allot does not keep it, since a policy is identified by
    /// its scope and its kind of workload.
    #[serde(rename = "name")]
    _name: Option<String>,
    scope: ScopeType,
    cluster_id: Option<String>,
    department_id: Option<String>,
    project_id: Option<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Parts {
    defaults: Option<Map<String, Value>>,
    rules: Option<Map<String, Value>>,
    /// The ids of data sources.
    imposed_assets: Option<Vec<String>>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct PolicyMeta {
    /// Unset if the scope has no policy of its own.
    id: Option<String>,
    scope: ScopeType,
    cluster_id: Option<String>,
    department_id: Option<String>,
    project_id: Option<u64>,
    created_by: Option<String>,
    updated_at: Option<String>,
    /// The value to send as `expectedVersion`. It is 0 if the scope has no policy of its own.
    version: u64,
}

#[derive(Serialize, JsonSchema)]
struct Policy {
    meta: PolicyMeta,
    policy: Option<Parts>,
    /// The scope's policy, merged with those of the scopes above it.
    effective: Parts,
    warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct PolicyEntry {
    r#type: String,
    meta: PolicyMeta,
}

pub fn add_routes(table: &mut Table) {
    let policies = ListRoute::new("/api/v2/policy", "policies");
    table.list(policies.under("policies").takes(&SCOPE_PARAMETERS), list);
    add_routes_for(table, "trainings", WorkloadKind::Training);
    add_routes_for(table, "workspaces", WorkloadKind::Workspace);
    add_routes_for(table, "distributed", WorkloadKind::Distributed);
    add_routes_for(table, "inferences", WorkloadKind::Inference);
}

fn add_routes_for(table: &mut Table, segment: &str, kind: WorkloadKind) {
    let path = format!("/api/v2/policy/{segment}");
    let summary = |verb| format!("{verb} a scope's policy for {segment}");
    table
        .add(Method::GET, &path, &summary("Get"), move |call| async move {
            get(&call, &call.queried_scope().await?, kind).await
        })
        .takes(&SCOPE_PARAMETERS);
    for (method, verb, mode) in [
        (Method::PUT, "Replace", UpdateMode::Replace),
        (Method::PATCH, "Change", UpdateMode::Merge),
    ] {
        table
            .with_body(method, &path, &summary(verb), move |call, new| set(call, kind, new, mode))
            .takes(&["validateOnly"])
            .versioned();
    }
    table
        .add(Method::DELETE, &path, &summary("Delete"), move |call| delete(call, kind))
        .takes(&SCOPE_PARAMETERS);
}

/// On the bus, a policy is named after its kind of workload.
fn policy_name(kind: WorkloadKind) -> String {
    kind.word().to_lowercase()
}

async fn list(call: Call) -> Outcome<Vec<PolicyEntry>> {
    let mut entries = Vec::new();
    for view in call.list_in_account(EntityType::Policy).await?.policies {
        if call.is_in_queried_scope(view.lineage)? {
            let r#type = policy_name(view.workload_kind());
            entries.push(PolicyEntry { r#type, meta: PolicyMeta::new(&view) });
        }
    }
    Ok(entries)
}

async fn get(call: &Call, scope: &Location, kind: WorkloadKind) -> Outcome<Policy> {
    let effective_query = List { effective: true, ..policy_query(scope, kind) };
    let effective = find(call, scope, effective_query).await?.ok_or_else(not_found)?;
    let local = find(call, scope, policy_query(scope, kind)).await?;
    let policy = match &local {
        Some(view) => Some(parts_of(call, scope, view).await?),
        None => None,
    };
    Ok(Policy {
        meta: PolicyMeta::new(local.as_ref().unwrap_or(&effective)),
        policy,
        effective: parts_of(call, scope, &effective).await?,
        warnings: Vec::new(),
    })
}

fn policy_query(scope: &Location, kind: WorkloadKind) -> List {
    List { name: policy_name(kind), scope: scope.scope.clone(), ..list_of(EntityType::Policy) }
}

async fn find(call: &Call, scope: &Location, query: List) -> Outcome<Option<PolicyView>> {
    match call.list(&scope.cluster, query).await {
        Ok(mut answer) => Ok(answer.policies.pop()),
        Err(refusal) if refusal.code() == ErrorCode::NotFound => Ok(None),
        Err(refusal) => Err(refusal),
    }
}

/// Converts a policy's contents, and looks up the ids of the data sources that it imposes.
async fn parts_of(call: &Call, scope: &Location, view: &PolicyView) -> Outcome<Parts> {
    let mut asset_ids = Vec::new();
    for name in &view.imposed_assets {
        let query = List {
            name: name.clone(),
            scope: scope.scope.clone(),
            ..list_of(EntityType::DataSource)
        };
        let asset = first(call.list(&scope.cluster, query).await?.assets)?;
        asset_ids.push(asset.id.to_string());
    }
    Ok(Parts {
        defaults: read_section(&view.defaults),
        rules: read_section(&view.rules),
        imposed_assets: Some(asset_ids),
    })
}

/// Reads a policy's `defaults` or `rules`. The bus has them as JSON text, which is empty if the
/// policy has none.
fn read_section(json: &str) -> Option<Map<String, Value>> {
    serde_json::from_str(json).ok()
}

async fn set(call: Call, kind: WorkloadKind, new: NewPolicy, mode: UpdateMode) -> Outcome<Policy> {
    let NewPolicy { meta, policy } = new;
    let ids = ScopeIds {
        cluster_id: meta.cluster_id.as_deref(),
        department_id: meta.department_id.as_deref(),
        project_id: meta.project_id.as_deref(),
    };
    let scope = call.resolve_scope(meta.scope, ids).await?;

    // Replacing a policy is the same as merging into an empty one, and needs no check of the stored
    // policy's version.
    let mut old = PolicyView::default();
    let mut read_version = None;
    if mode == UpdateMode::Merge {
        old = find(&call, &scope, policy_query(&scope, kind)).await?.unwrap_or_default();
        read_version = Some(old.version);
    }
    let mut imposed_assets = old.imposed_assets;
    if let Some(ids) = &policy.imposed_assets {
        imposed_assets.clear();
        for id in ids {
            let asset =
                call.locate_field(EntityType::DataSource, "policy.imposedAssets", id).await?;
            imposed_assets.push(asset.name);
        }
    }
    let action = Kind::ApplyPolicy(ApplyPolicy {
        scope: scope.scope.clone(),
        workload_kind: kind.into(),
        defaults: patched_section(&old.defaults, policy.defaults),
        rules: patched_section(&old.rules, policy.rules),
        imposed_assets,
    });

    let result = if call.flag("validateOnly")? {
        if call.parameter(EXPECTED_VERSION).is_some() {
            let refusal = Refusal::invalid("a check changes nothing; leave it out");
            return Err(refusal.within(EXPECTED_VERSION));
        }
        call.dry_run(&scope.cluster, action).await?
    } else {
        first(call.send_change(&scope.cluster, vec![action], read_version).await?)?
    };
    Ok(Policy { warnings: result.notes, ..get(&call, &scope, kind).await? })
}

fn patched_section(old_json: &str, patch: Option<Map<String, Value>>) -> String {
    let mut section = read_section(old_json).unwrap_or_default();
    merge_patch(&mut section, patch.unwrap_or_default());
    Value::Object(section).to_string()
}

/// Applies a JSON merge patch, in which a null removes a field.
///
/// A policy's settings are stored and shown in the order in which they were written. That rules out
/// the `json-patch` crate, which moves a mapping's last field into the place of a removed one.
fn merge_patch(fields: &mut Map<String, Value>, patch: Map<String, Value>) {
    for (name, value) in patch {
        match (fields.get_mut(&name), value) {
            (_, Value::Null) => {
                fields.shift_remove(&name);
            }
            (Some(Value::Object(old)), Value::Object(inner_patch)) => merge_patch(old, inner_patch),
            // Merging into an empty object drops the patch's nulls.
            (_, Value::Object(inner_patch)) => {
                let mut new = Map::new();
                merge_patch(&mut new, inner_patch);
                fields.insert(name, new.into());
            }
            (_, value) => {
                fields.insert(name, value);
            }
        }
    }
}

async fn delete(call: Call, kind: WorkloadKind) -> Outcome<()> {
    let Location { scope, cluster, .. } = call.queried_scope().await?;
    let name = AssetName { r#type: EntityType::Policy.into(), name: policy_name(kind), scope };
    call.send(&cluster, Kind::DeleteAsset(name)).await?;
    Ok(())
}

impl PolicyMeta {
    fn new(view: &PolicyView) -> Self {
        let lineage = view.lineage.unwrap_or_default();
        Self {
            id: id_text(view.id),
            scope: ScopeId::of(view.lineage).scope_type,
            cluster_id: id_text(lineage.cluster_id),
            department_id: id_text(lineage.department_id),
            project_id: lineage.project_id,
            created_by: view.created_by.clone(),
            updated_at: view.updated_at.map(format_time),
            version: view.version,
        }
    }
}
