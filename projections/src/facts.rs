//! The fields of each kind of object that `allot diff` and the audit history compare.
//!
//! A function for each kind picks the fields as JSON, [`flatten`] turns that into text by path, and
//! [`differences`] compares two such maps. Users see the result, so no function here may include a
//! hash or a secret.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{
    AccessKey, AccessRule, Asset, Claims, Department, FieldDifference, JoinToken, PolicySetting,
    Project, Quota, Role, Subject, Taint, Word, units::format_time,
};
use serde_json::{Value, json};

/// An object's values as text, keyed by a path such as `quota.default.gpu.deserved`.
pub type Fields = BTreeMap<String, String>;

/// Turns the ids in an object into what people call them.
pub trait Namer {
    fn name(&mut self, id: u64) -> String;
    fn scope(&mut self, id: u64) -> String;
}

pub fn department(department: &Department, names: &mut impl Namer) -> Value {
    json!({
        "quota": quotas(&department.quota, names),
        "schedulingRules": department.scheduling_rules,
    })
}

pub fn project(project: &Project, names: &mut impl Namer) -> Value {
    let pools: Vec<_> = project.default_pool_ids.iter().map(|id| names.name(*id)).collect();
    json!({
        "department": names.name(project.department_id),
        "defaultNodePools": pools,
        "quota": quotas(&project.quota, names),
        "allow": project.allow,
        "schedulingRules": project.scheduling_rules,
    })
}

pub fn asset(asset: &Asset, names: &mut impl Namer) -> Value {
    // An asset that has an owner is private, and so is shared with no scope.
    let scope = if asset.owner_id == 0 { Some(names.scope(asset.scope_id)) } else { None };
    let imposed_assets: Value = asset.imposed_asset_ids.iter().map(|id| names.name(*id)).collect();
    json!({
        "scope": scope,
        "description": asset.description,
        "spec": asset.spec,
        "type": asset.credential_type().word(),
        "keys": asset.keys,
        "data": asset.data,
        "volume": asset.volume,
        "channel": asset.channel,
        "policy": asset.settings.iter().map(policy_setting).collect::<Value>(),
        "imposedAssets": imposed_assets,
    })
}

/// Returns the setting's path and its value.
fn policy_setting(setting: &PolicySetting) -> (String, Value) {
    let mut path = vec![
        setting.section().word(),
        &setting.field,
        &setting.item,
        &setting.attribute,
        setting.keyword().word(),
    ];
    path.retain(|part| !part.is_empty());
    let value = if setting.value.is_empty() { "(sealed)" } else { &setting.value };
    (path.join("."), json!(value))
}

fn quotas(quotas: &BTreeMap<u64, Quota>, names: &mut impl Namer) -> Value {
    quotas.iter().map(|(pool, quota)| (names.name(*pool), json!(quota))).collect()
}

pub fn taints(taints: &[Taint]) -> Value {
    taints
        .iter()
        .map(|taint| format!("{}={}:{}", taint.key, taint.value, taint.effect().word()))
        .collect()
}

pub fn subject(subject: &Subject, names: &mut impl Namer) -> Value {
    json!({
        "scope": names.scope(subject.scope_id),
        "sso": if subject.sso { Some(true) } else { None },
        "disabled": subject.disabled,
        "firstName": subject.first_name,
        "lastName": subject.last_name,
        "description": subject.description,
        "uid": subject.uid,
        "gid": subject.gid,
        "supplementalGroups": subject.supplemental_groups,
    })
}

pub fn claims(claims: &Claims) -> Value {
    json!(Claims { user_id: 0, ..claims.clone() })
}

pub fn key(key: &AccessKey, names: &mut impl Namer) -> Value {
    json!({"user": names.name(key.user_id), "expiresAt": format_time(key.expires_at)})
}

pub fn role(role: &Role) -> Value {
    json!({
        "description": role.description,
        "permissionSets": role.permission_sets,
        "disabled": role.disabled,
    })
}

/// Returns the name of the user, service account or group to which the rule gives its role.
pub fn holder_of(rule: &AccessRule, names: &mut impl Namer) -> String {
    if rule.subject_id == 0 { rule.group.clone() } else { names.name(rule.subject_id) }
}

pub fn role_of(rule: &AccessRule, names: &mut impl Namer) -> String {
    if rule.role_id == 0 {
        rule.predefined_role().word().to_owned()
    } else {
        names.name(rule.role_id)
    }
}

pub fn rule(rule: &AccessRule, names: &mut impl Namer) -> Value {
    let holder = if rule.subject_id == 0 { "group" } else { "subject" };
    json!({
        holder: holder_of(rule, names),
        "role": role_of(rule, names),
        "scope": names.scope(rule.scope_id),
    })
}

pub fn join_token(token: &JoinToken) -> Value {
    json!({"uses": token.uses, "labels": token.labels, "expiresAt": format_time(token.expires_at)})
}

/// Turns nested JSON into text by path, leaving out what is unset. A list becomes a single value.
pub fn flatten(value: &Value) -> Fields {
    let mut fields = Fields::new();
    flatten_into(&mut fields, String::new(), value);
    fields
}

fn flatten_into(fields: &mut Fields, path: String, value: &Value) {
    match value {
        Value::Null => {}
        Value::Object(children) => {
            for (name, child) in children {
                let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
                flatten_into(fields, path, child);
            }
        }
        Value::Array(items) if items.is_empty() => {}
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(to_text).collect();
            fields.insert(path, items.join(", "));
        }
        // An empty top-level field is unset. A nested one may be a label whose value is empty.
        Value::String(text) if text.is_empty() && !path.contains('.') => {}
        scalar => {
            fields.insert(path, to_text(scalar));
        }
    }
}

fn to_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        // Going through `f64` prints 2.0 as "2". Every JSON number converts to an `f64`.
        Value::Number(number) => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    }
}

/// Returns the fields that were added, removed or changed, in order of path.
pub fn differences(before: &Fields, after: &Fields) -> Vec<FieldDifference> {
    let paths: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    paths
        .into_iter()
        .filter(|path| before.get(*path) != after.get(*path))
        .map(|path| FieldDifference {
            field: path.clone(),
            before: before.get(path).cloned(),
            after: after.get(path).cloned(),
        })
        .collect()
}
