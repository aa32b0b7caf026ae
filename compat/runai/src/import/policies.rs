//! Converts policies.
//!
//! Allot reads policies in Run:ai's form, so little changes here. The rules that Allot cannot
//! enforce are found, and removed, when the manifest is tried on an in-memory cluster (see
//! `rehearsal`).

use allot_bus_schemas::{Refusal, Word, WorkloadKind};
use serde_json::{Value, json};

use super::{
    importer::{Conversion, Converted, Importer, manifest},
    json::{fields_mut, into_items, take},
    object::{ObjectKind, RunaiObject},
    report::Status,
    secrets, specs,
};

pub fn policy(importer: &mut Importer, object: &mut RunaiObject) -> Conversion {
    let scope = importer.take_scope(object)?;
    let workload_kind = read_workload_kind(&object.take_text("type"))?;
    let mut sections = object.take("policy");
    if sections.is_null() {
        return Err(Refusal::invalid(
            "it is empty, or only its entry in the list was saved; save the policy itself",
        ));
    }
    remove_rule_sources(&mut sections);

    let mut defaults = take(&mut sections, "defaults");
    specs::adapt(importer, object, "defaults", &mut defaults);
    let mut rules = take(&mut sections, "rules");
    secrets::remove(object, "rules", &mut rules);

    let mut imposed_assets = Vec::new();
    for id in into_items(take(&mut sections, "imposedAssets")) {
        match importer.name_of(ObjectKind::DataSource, &id) {
            Ok(name) => imposed_assets.push(name),
            Err(refusal) => object.note(Status::LeftOut, "imposedAssets", &refusal.message),
        }
    }
    take(&mut sections, "status");
    object.report_left_out("policy", &sections);

    let policy = json!({
        "scope": scope,
        "workloadKind": workload_kind.word(),
        "defaults": defaults,
        "rules": rules,
        "imposedAssets": imposed_assets,
    });
    Ok(Converted::Manifest(manifest(ObjectKind::Policy, None, &policy)))
}

fn read_workload_kind(policy_type: &str) -> Result<WorkloadKind, Refusal> {
    if policy_type.is_empty() {
        return Err(Refusal::invalid(
            "its answer does not say which workloads it is for; save /api/v2/policy too",
        ));
    }
    WorkloadKind::from_word(policy_type).map_err(|_| {
        Refusal::invalid(format!(
            "Allot has no policies for {policy_type}; put its rules in one for inference or \
             training"
        ))
    })
}

/// Removes `sourceOfRule`, the field in which Run:ai names the scope that a rule comes from.
fn remove_rule_sources(value: &mut Value) {
    take(value, "sourceOfRule");
    for (_, child) in fields_mut(value) {
        remove_rule_sources(child);
    }
}
