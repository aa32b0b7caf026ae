//! Policies, by scope and by kind of workload.

use allot_bus_schemas::{
    ApplyPolicy, AssetName, EntityType, ErrorCode, List, Location, PolicyView, Refusal, Word,
    WorkloadKind, action::Kind, units::format_time,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    call::{Call, EXPECTED_VERSION, list_of, only},
    scopes::{SCOPE_PARAMETERS, ScopeType, Stated, id_text},
    table::{Outcome, Table},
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
    /// Run:ai's clients must send one. A policy is known by its scope and kind, so it is not kept.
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
    /// For `expectedVersion`. It is 0 if the scope has no policy of its own.
    version: u64,
}

#[derive(Serialize, JsonSchema)]
struct Policy {
    meta: PolicyMeta,
    policy: Option<Parts>,
    /// With the policies above it.
    effective: Parts,
    warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct PolicyEntry {
    r#type: String,
    meta: PolicyMeta,
}

pub fn add(table: &mut Table) {
    use WorkloadKind::{Distributed, Inference, Training, Workspace};
    table.list("/api/v2/policy", "policies", ("policies", &SCOPE_PARAMETERS), |call| async move {
        let mut all = Vec::new();
        for view in call.list("", list_of(EntityType::Policy)).await?.policies {
            if call.is_in_queried_scope(view.lineage)? {
                all.push(PolicyEntry {
                    r#type: view.workload_kind().word().to_lowercase(),
                    meta: meta(&view),
                });
            }
        }
        Ok(all)
    });
    for (word, kind) in [
        ("trainings", Training),
        ("workspaces", Workspace),
        ("distributed", Distributed),
        ("inferences", Inference),
    ] {
        let line = |method| format!("{method} /api/v2/policy/{word}");
        let summary = |verb| format!("{verb} a scope's policy for {word}");
        let read = move |call: Call| async move { get(&call, &queried(&call).await?, kind).await };
        table.add(&line("GET"), &summary("Get"), read).takes(&SCOPE_PARAMETERS);
        table
            .with_body(&line("PUT"), &summary("Replace"), move |call, new| {
                set(call, kind, new, true)
            })
            .takes(&["validateOnly"])
            .versioned();
        table
            .with_body(&line("PATCH"), &summary("Change"), move |call, new| {
                set(call, kind, new, false)
            })
            .takes(&["validateOnly"])
            .versioned();
        let delete = move |call: Call| async move {
            let Location { scope, cluster, .. } = queried(&call).await?;
            let name = AssetName {
                r#type: EntityType::Policy.into(),
                name: kind.word().to_lowercase(),
                scope,
            };
            call.send(&cluster, Kind::DeleteAsset(name)).await.map(drop)
        };
        table.add(&line("DELETE"), &summary("Delete"), delete).takes(&SCOPE_PARAMETERS);
    }
}

async fn queried(call: &Call) -> Outcome<Location> {
    let missing = || {
        Refusal::invalid("it is missing; give tenant, cluster, department or project")
            .within("scope")
    };
    call.stated_scope(call.scope_in_query()?.ok_or_else(missing)?).await
}

fn meta(view: &PolicyView) -> PolicyMeta {
    let lineage = view.lineage.unwrap_or_default();
    PolicyMeta {
        id: id_text(view.id),
        scope: ScopeType::of(view.lineage).0,
        cluster_id: id_text(lineage.cluster_id),
        department_id: id_text(lineage.department_id),
        project_id: lineage.project_id,
        created_by: view.created_by.clone(),
        updated_at: view.updated_at.map(format_time),
        version: view.version,
    }
}

async fn describe(
    call: &Call,
    place: &Location,
    kind: WorkloadKind,
    effective: bool,
) -> Outcome<Option<PolicyView>> {
    let list = List {
        name: kind.word().to_lowercase(),
        scope: place.scope.clone(),
        effective,
        ..list_of(EntityType::Policy)
    };
    match call.list(&place.cluster, list).await {
        Err(refusal) if refusal.code() == ErrorCode::NotFound => Ok(None),
        answer => Ok(answer?.policies.pop()),
    }
}

async fn parts(call: &Call, place: &Location, view: &PolicyView) -> Outcome<Parts> {
    let mut ids = Vec::new();
    for name in &view.imposed_assets {
        let list = List {
            name: name.clone(),
            scope: place.scope.clone(),
            ..list_of(EntityType::DataSource)
        };
        ids.push(only(call.list(&place.cluster, list).await?.assets)?.id.to_string());
    }
    let [defaults, rules] =
        [&view.defaults, &view.rules].map(|text| serde_json::from_str(text).ok());
    Ok(Parts { defaults, rules, imposed_assets: Some(ids) })
}

async fn get(call: &Call, place: &Location, kind: WorkloadKind) -> Outcome<Policy> {
    let (effective, own) = (
        only(describe(call, place, kind, true).await?)?,
        describe(call, place, kind, false).await?,
    );
    Ok(Policy {
        meta: meta(own.as_ref().unwrap_or(&effective)),
        policy: match &own {
            Some(own) => Some(parts(call, place, own).await?),
            None => None,
        },
        effective: parts(call, place, &effective).await?,
        warnings: Vec::new(),
    })
}

/// As in a JSON merge patch, `null` takes a field away.
fn merge(all: &mut Map<String, Value>, change: Map<String, Value>) {
    for (name, value) in change {
        match (all.get_mut(&name), value) {
            (_, Value::Null) => drop(all.shift_remove(&name)),
            (Some(Value::Object(old)), Value::Object(new)) => merge(old, new),
            (_, Value::Object(new)) => {
                let mut own = Map::new();
                merge(&mut own, new);
                all.insert(name, own.into());
            }
            (_, value) => drop(all.insert(name, value)),
        }
    }
}

async fn set(
    call: Call,
    kind: WorkloadKind,
    NewPolicy { meta, policy }: NewPolicy,
    is_whole: bool,
) -> Outcome<Policy> {
    let [cluster_id, department_id, project_id] =
        [&meta.cluster_id, &meta.department_id, &meta.project_id].map(Option::as_deref);
    let place = call
        .stated_scope(Stated { scope: meta.scope, cluster_id, department_id, project_id })
        .await?;
    let old = if is_whole { None } else { describe(&call, &place, kind, false).await? }
        .unwrap_or_default();
    let merged = |old: &str, change: Option<Map<_, _>>| {
        let mut all = serde_json::from_str(old).unwrap_or_default();
        merge(&mut all, change.unwrap_or_default());
        Value::Object(all).to_string()
    };
    let (defaults, rules) =
        (merged(&old.defaults, policy.defaults), merged(&old.rules, policy.rules));
    let mut imposed_assets =
        if policy.imposed_assets.is_some() { Vec::new() } else { old.imposed_assets };
    for id in policy.imposed_assets.iter().flatten() {
        imposed_assets.push(
            call.locate_stated(EntityType::DataSource, "policy.imposedAssets", id).await?.name,
        );
    }
    let action = Kind::ApplyPolicy(ApplyPolicy {
        scope: place.scope.clone(),
        workload_kind: kind.into(),
        defaults,
        rules,
        imposed_assets,
    });
    let done = if call.flag("validateOnly")? {
        if call.parameter(EXPECTED_VERSION).is_some() {
            return Err(
                Refusal::invalid("a check changes nothing; leave it out").within(EXPECTED_VERSION)
            );
        }
        call.try_out(&place.cluster, action).await
    } else {
        call.send_change(&place.cluster, vec![action], (!is_whole).then_some(old.version))
            .await
            .and_then(only)
    };
    Ok(Policy { warnings: done?.notes, ..get(&call, &place, kind).await? })
}
