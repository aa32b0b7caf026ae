//! What is compared of an object, by `diff` and for the history's values before and after. No hash or secret is.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{
    AccessKey, AccessRule, Asset, Claims, Department, FieldDifference, JoinToken, PolicySetting,
    Project, Quota, Role, Subject, Taint, Word, units::format_time,
};
use serde_json::{Value, json};

/// By path, such as `quota.default.gpu.deserved`.
pub type Fields = BTreeMap<String, String>;

/// Turns the ids in an object into what people call them.
pub trait Namer {
    fn name(&mut self, id: u64) -> String;
    fn scope(&mut self, id: u64) -> String;
}

pub fn department(department: &Department, names: &mut impl Namer) -> Value {
    json!({"quota": quotas(&department.quota, names), "schedulingRules": department.scheduling_rules})
}

pub fn project(project: &Project, names: &mut impl Namer) -> Value {
    let pools: Vec<_> = project.default_pool_ids.iter().map(|id| names.name(*id)).collect();
    json!({"department": names.name(project.department_id), "defaultNodePools": pools, "quota": quotas(&project.quota, names), "allow": project.allow, "schedulingRules": project.scheduling_rules})
}

pub fn asset(asset: &Asset, names: &mut impl Namer) -> Value {
    let setting = |own: &PolicySetting| {
        let path =
            [own.section().word(), &own.field, &own.item, &own.attribute, own.keyword().word()];
        let path = path.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(".");
        (path, json!(if own.value.is_empty() { "(sealed)" } else { &own.value }))
    };
    json!({
        "scope": (asset.owner_id == 0).then(|| names.scope(asset.scope_id)),
        "description": asset.description,
        "spec": asset.spec,
        "type": asset.credential_type().word(),
        "keys": asset.keys,
        "data": asset.data,
        "volume": asset.volume,
        "channel": asset.channel,
        "policy": asset.settings.iter().map(setting).collect::<Value>(),
        "imposedAssets": asset.imposed_asset_ids.iter().map(|id| names.name(*id)).collect::<Value>(),
    })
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
        "sso": subject.sso.then_some(true),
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
    json!({"description": role.description, "permissionSets": role.permission_sets, "disabled": role.disabled})
}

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
    json!({holder: holder_of(rule, names), "role": role_of(rule, names), "scope": names.scope(rule.scope_id)})
}

pub fn join_token(token: &JoinToken) -> Value {
    json!({"uses": token.uses, "labels": token.labels, "expiresAt": format_time(token.expires_at)})
}

pub fn flatten(value: &Value) -> Fields {
    fn add(path: String, value: &Value, into: &mut Fields) {
        let text = |value: &Value| match value {
            Value::String(text) => text.clone(),
            Value::Number(number) => number.as_f64().unwrap_or_default().to_string(),
            other => other.to_string(),
        };
        match value {
            Value::Null => {}
            Value::Object(fields) => {
                for (name, value) in fields {
                    add(
                        if path.is_empty() { name.clone() } else { format!("{path}.{name}") },
                        value,
                        into,
                    );
                }
            }
            Value::Array(items) if items.is_empty() => {}
            Value::Array(items) => {
                drop(into.insert(path, items.iter().map(text).collect::<Vec<_>>().join(", ")))
            }
            // A label may be there with an empty value, but a field that is empty is not stated.
            Value::String(text) if text.is_empty() && !path.contains('.') => {}
            scalar => drop(into.insert(path, text(scalar))),
        }
    }
    let mut fields = Fields::new();
    add(String::new(), value, &mut fields);
    fields
}

pub fn differences(before: &Fields, after: &Fields) -> Vec<FieldDifference> {
    let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    let compared = names.into_iter().map(|field| FieldDifference {
        field: field.clone(),
        before: before.get(field).cloned(),
        after: after.get(field).cloned(),
    });
    compared.filter(|field| field.before != field.after).collect()
}
