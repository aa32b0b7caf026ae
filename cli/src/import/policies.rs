//! Policies. Allot reads them in Run:ai's form, and the rehearsal sheds the rules that it cannot keep.

use allot_bus_schemas::{Refusal, Word, WorkloadKind};
use serde_json::{Value, json};

use super::{
    draft::{Draft, items, take},
    export::Sort,
    importer::{Importer, Made, Outcome, document},
    report::Status,
    secrets, specs,
};

pub fn policy(all: &mut Importer, draft: &mut Draft) -> Outcome {
    let scope = all.scope_of(draft)?;
    let kind = match draft.take_text("type").as_str() {
        "" => {
            Err("its answer does not say which workloads it is for; save /api/v2/policy too".into())
        }
        stated => WorkloadKind::from_word(stated).map_err(|_| {
            format!(
                "Allot has no policies for {stated}; put its rules in one for inference or training"
            )
        }),
    };
    let kind = kind.map_err(Refusal::invalid)?;
    let mut parts = draft.take("policy");
    if parts.is_null() {
        return Err(Refusal::invalid(
            "it is empty, or only its entry in the list was saved; save the policy itself",
        ));
    }
    forget_sources(&mut parts);
    let (mut defaults, mut rules) = (take(&mut parts, "defaults"), take(&mut parts, "rules"));
    specs::adapt(all, draft, "defaults", &mut defaults);
    secrets::remove(draft, "rules", &mut rules);
    let mut imposed = Vec::new();
    for id in items(take(&mut parts, "imposedAssets")) {
        match all.name_of(Sort::DataSource, &id) {
            Ok(name) => imposed.push(name),
            Err(refusal) => draft.note(Status::LeftOut, "imposedAssets", &refusal.message),
        }
    }
    take(&mut parts, "status");
    draft.leave("policy", &parts);
    let own = json!({
        "scope": scope,
        "workloadKind": kind.word(),
        "defaults": defaults,
        "rules": rules,
        "imposedAssets": imposed,
    });
    Ok(Made::Document(document(Sort::Policy, None, &own)))
}

/// Run:ai adds to each rule the scope that it comes from.
fn forget_sources(value: &mut Value) {
    take(value, "sourceOfRule");
    value.as_object_mut().into_iter().flat_map(|all| all.values_mut()).for_each(forget_sources);
}
