//! The values of an object's fields before and after an event.
//!
//! An event has only the new values, so the audit index keeps each object's last values beside its
//! name.

use allot_bus_schemas::{FieldDifference, change::Kind, units};
use allot_domain::access::settings;
use serde_json::{Value, json};

use super::names::Names;
use crate::facts::{self, Namer};

// These limits keep an entry small enough for a page. The event itself has everything.
const MAX_FIELDS: usize = 100;
const MAX_VALUE_BYTES: usize = 1_000;

/// What an event does to its object's fields.
enum Update {
    /// Replaces all of the fields.
    Whole(Value),
    /// Replaces only the top-level fields that it has.
    Part(Value),
}

/// Stores the object's new values in `names`, and returns how they differ from the old ones.
pub fn changes(kind: &Kind, id: u64, names: &mut Names) -> Vec<FieldDifference> {
    let Some(update) = update(kind, names) else { return Vec::new() };
    let mut object = names.get(id).clone();
    let after = match update {
        Update::Whole(value) => facts::flatten(&value),
        Update::Part(value) => {
            let mut fields = object.fields.clone();
            fields.retain(|path, _| {
                let top_level_field = path.split('.').next().unwrap_or(path);
                value.get(top_level_field).is_none()
            });
            fields.extend(facts::flatten(&value));
            fields
        }
    };
    let mut changes = facts::differences(&object.fields, &after);
    object.fields = after;
    names.learn(id, object);

    changes.truncate(MAX_FIELDS);
    for change in &mut changes {
        shorten(&mut change.before);
        shorten(&mut change.after);
    }
    changes
}

fn shorten(value: &mut Option<String>) {
    if let Some(value) = value
        && value.len() > MAX_VALUE_BYTES
    {
        value.replace_range(value.floor_char_boundary(MAX_VALUE_BYTES).., "…");
    }
}

fn update(kind: &Kind, names: &mut Names) -> Option<Update> {
    use Update::{Part, Whole};
    Some(match kind {
        Kind::LogStarted(_) => Whole(json!(settings::effective(&Default::default()))),
        Kind::SettingsUpdated(specified) => Whole(json!(settings::effective(specified))),
        Kind::ClusterCreated(cluster) | Kind::ClusterUpdated(cluster) => {
            Whole(json!({"settings": cluster.settings}))
        }
        Kind::DepartmentCreated(department) | Kind::DepartmentUpdated(department) => {
            Whole(facts::department(department, names))
        }
        Kind::ProjectCreated(project) | Kind::ProjectUpdated(project) => {
            Whole(facts::project(project, names))
        }
        Kind::NodePoolCreated(pool) | Kind::NodePoolUpdated(pool) => Whole(json!(pool.settings)),
        Kind::TopologyCreated(topology) | Kind::TopologyUpdated(topology) => {
            Whole(json!({"levels": topology.levels}))
        }

        Kind::NodeEnrolled(node) => {
            Whole(json!({"pool": names.name(node.pool_id), "ready": false, "cordoned": false}))
        }
        Kind::NodeInventoried(change) => {
            let inventory = change.inventory.as_ref()?;
            Part(json!({
                "gpus": inventory.gpus.len(),
                "cpuCores": units::to_decimal(inventory.cpu_millicores, units::CORE),
                "memory": units::format_bytes(inventory.memory_bytes),
                "allow": inventory.allow,
            }))
        }
        Kind::NodeReady(_) => Part(json!({"ready": true})),
        Kind::NodeNotReady(_) => Part(json!({"ready": false})),
        Kind::NodeCordoned(_) => Part(json!({"cordoned": true})),
        Kind::NodeUncordoned(_) => Part(json!({"cordoned": false})),
        Kind::NodeLabelled(change) => Part(json!({"labels": change.labels})),
        Kind::NodeTainted(change) => Part(json!({"taints": facts::taints(&change.taints)})),
        Kind::NodeMoved(change) => Part(json!({"pool": names.name(change.pool_id)})),
        Kind::JoinTokenCreated(token) => Whole(facts::join_token(token)),

        Kind::UserCreated(subject)
        | Kind::UserUpdated(subject)
        | Kind::ServiceAccountCreated(subject)
        | Kind::ServiceAccountUpdated(subject) => Part(facts::subject(subject, names)),
        Kind::ClaimsChanged(claims) => Part(json!({"claims": facts::claims(claims)})),
        Kind::AccessKeyCreated(key) => Whole(facts::key(key, names)),
        Kind::RoleCreated(role) | Kind::RoleUpdated(role) => Whole(facts::role(role)),
        Kind::AccessRuleCreated(rule) => Whole(facts::rule(rule, names)),
        Kind::IdentityProviderCreated(provider) | Kind::IdentityProviderUpdated(provider) => {
            Whole(json!(provider.settings))
        }

        Kind::AssetCreated(asset) | Kind::AssetUpdated(asset) => Whole(facts::asset(asset, names)),

        // No values are kept for workloads, so deleting one changes none.
        Kind::WorkloadDeleted(_) => return None,
        _ if kind.word().ends_with("-deleted") => Whole(Value::Null),
        _ => return None,
    })
}
