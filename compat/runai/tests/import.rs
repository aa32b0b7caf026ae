//! The conversion of an export, with a stand-in for the rules. The system tests use the real ones.

#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

use allot_bus_schemas::{ActionResult, Refusal};
use allot_compat_runai::import::{Export, Imported, Rehearsal, Status, TargetCluster, convert};
use serde_json::{Value, json};

/// Accepts every manifest but one that has the permission set `unknownSet`.
struct Rules;

impl Rehearsal for Rules {
    fn check(&self, yaml: &str) -> Result<(), Refusal> {
        if yaml.contains("unknownSet") {
            return Err(Refusal::invalid("it is not known; remove it").within("permissionSets"));
        }
        Ok(())
    }

    fn apply(&mut self, yaml: &str) -> Result<ActionResult, Refusal> {
        self.check(yaml)?;
        Ok(ActionResult::default())
    }
}

fn import(response: &Value) -> Imported {
    let mut export = Export::default();
    export.add_file("saved.json", response.to_string().as_bytes()).unwrap();
    convert(export, TargetCluster { specified: None, current: None }, Box::new(Rules)).unwrap()
}

fn left_out(imported: &Imported) -> Vec<&str> {
    let notes = imported.report.notes.iter().filter(|note| note.status == Status::LeftOut);
    notes.map(|note| note.field.as_str()).collect()
}

#[test]
fn a_field_that_allot_lacks_is_reported_unless_its_value_loses_nothing() {
    let data_source = |name: &str, propagation: &str| {
        json!({
            "meta": {"id": name, "name": name, "kind": "hostPath", "scope": "tenant"},
            "spec": {"path": "/data", "mountPath": "/data", "mountPropagation": propagation},
        })
    };
    assert_eq!(left_out(&import(&data_source("a", "None"))), [""; 0]);
    assert_eq!(
        left_out(&import(&data_source("b", "HostToContainer"))),
        ["spec.storage.hostPath.mountPropagation"]
    );
}

#[test]
fn only_the_refused_item_of_a_list_is_left_out() {
    let sets = json!([{"name": "goodSet"}, {"name": "unknownSet"}]);
    let imported = import(&json!({"id": 1, "name": "r", "custom": true, "permissionSets": sets}));
    assert_eq!(imported.manifests, "---\nkind: Role\nname: r\npermissionSets:\n- goodSet\n");
    assert_eq!(left_out(&imported), ["permissionSets[unknownSet]"]);
}
