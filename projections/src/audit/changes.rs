//! The values before and after an event. The index keeps each object's last values beside its name.

use allot_bus_schemas::{FieldDifference, change::Kind, units};
use allot_domain::access::settings;
use serde_json::{Value, json};

use super::names::Names;
use crate::facts::{self, Fields, Namer};

/// These keep an entry small enough for a page. The event has the rest.
const MAX_FIELDS: usize = 100;
const VALUE_BYTES: usize = 1_000;

enum Update {
    Whole(Value),
    /// Replaces the top-level fields that it has.
    Part(Value),
}

pub fn changes(kind: &Kind, id: u64, names: &mut Names) -> Vec<FieldDifference> {
    let Some(update) = update(kind, names) else { return Vec::new() };
    let mut record = names.get(id).clone();
    let after = match update {
        Update::Whole(value) => facts::flatten(&value),
        Update::Part(value) => {
            let is_replaced =
                |field: &str| value.get(field.split('.').next().unwrap_or_default()).is_some();
            let kept = record.fields.iter().filter(|(field, _)| !is_replaced(field));
            kept.map(|(field, value)| (field.clone(), value.clone()))
                .chain(facts::flatten(&value))
                .collect::<Fields>()
        }
    };
    let mut changes =
        facts::differences(&std::mem::replace(&mut record.fields, after), &record.fields);
    names.learn(id, record);
    changes.truncate(MAX_FIELDS);
    for value in
        changes.iter_mut().flat_map(|change| [&mut change.before, &mut change.after]).flatten()
    {
        if value.len() > VALUE_BYTES {
            value.replace_range(value.floor_char_boundary(VALUE_BYTES).., "…");
        }
    }
    changes
}

fn update(kind: &Kind, names: &mut Names) -> Option<Update> {
    use Update::{Part, Whole};
    Some(match kind {
        Kind::LogStarted(_) => Whole(json!(settings::effective(&Default::default()))),
        Kind::SettingsUpdated(stated) => Whole(json!(settings::effective(stated))),
        Kind::ClusterCreated(cluster) | Kind::ClusterUpdated(cluster) => {
            Whole(json!({"settings": cluster.settings}))
        }
        Kind::DepartmentCreated(own) | Kind::DepartmentUpdated(own) => {
            Whole(facts::department(own, names))
        }
        Kind::ProjectCreated(own) | Kind::ProjectUpdated(own) => Whole(facts::project(own, names)),
        Kind::NodePoolCreated(pool) | Kind::NodePoolUpdated(pool) => Whole(json!(pool.settings)),
        Kind::TopologyCreated(own) | Kind::TopologyUpdated(own) => {
            Whole(json!({"levels": own.levels}))
        }

        Kind::NodeEnrolled(node) => {
            Whole(json!({"pool": names.name(node.pool_id), "ready": false, "cordoned": false}))
        }
        Kind::NodeInventoried(change) => {
            let inventory = change.inventory.as_ref()?;
            let (cores, memory) =
                (units::to_decimal(inventory.cpu_millicores, units::CORE), inventory.memory_bytes);
            Part(
                json!({"gpus": inventory.gpus.len(), "cpuCores": cores, "memory": units::format_bytes(memory), "allow": inventory.allow}),
            )
        }
        Kind::NodeReady(_) | Kind::NodeNotReady(_) => {
            Part(json!({"ready": matches!(kind, Kind::NodeReady(_))}))
        }
        Kind::NodeCordoned(_) | Kind::NodeUncordoned(_) => {
            Part(json!({"cordoned": matches!(kind, Kind::NodeCordoned(_))}))
        }
        Kind::NodeLabelled(change) => Part(json!({"labels": change.labels})),
        Kind::NodeTainted(change) => Part(json!({"taints": facts::taints(&change.taints)})),
        Kind::NodeMoved(change) => Part(json!({"pool": names.name(change.pool_id)})),
        Kind::JoinTokenCreated(token) => Whole(facts::join_token(token)),

        Kind::UserCreated(own)
        | Kind::UserUpdated(own)
        | Kind::ServiceAccountCreated(own)
        | Kind::ServiceAccountUpdated(own) => Part(facts::subject(own, names)),
        Kind::ClaimsChanged(claims) => Part(json!({"claims": facts::claims(claims)})),
        Kind::AccessKeyCreated(key) => Whole(facts::key(key, names)),
        Kind::RoleCreated(role) | Kind::RoleUpdated(role) => Whole(facts::role(role)),
        Kind::AccessRuleCreated(rule) => Whole(facts::rule(rule, names)),
        Kind::IdentityProviderCreated(own) | Kind::IdentityProviderUpdated(own) => {
            Whole(json!(own.settings))
        }

        Kind::AssetCreated(own) | Kind::AssetUpdated(own) => Whole(facts::asset(own, names)),

        Kind::WorkloadDeleted(_) => return None,
        _ if kind.word().ends_with("-deleted") => Whole(Value::Null),
        _ => return None,
    })
}
