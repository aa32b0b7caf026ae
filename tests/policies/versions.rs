//! A command can say which version of its object it expects.

use allot_bus_schemas::{ActionResult, Command, ErrorCode, Refusal};
use allot_domain::{Context, decide};

use super::Account;

impl Account {
    fn apply_expecting(&mut self, version: u64, manifest: &str) -> Result<ActionResult, Refusal> {
        let actions = vec![allot_manifests::read(manifest.as_bytes()).unwrap().remove(0).action];
        let command =
            Command { actions, expected_versions: [(0, version)].into(), ..Command::default() };
        let mut decision = decide(&self.0, &command, Context::unsealed(0, self.sender("admin")))?;
        self.0 = decision.transaction.state;
        Ok(decision.results.remove(0))
    }
}

#[test]
fn of_two_edits_of_one_version_the_second_is_refused_and_so_is_a_second_creation() {
    for manifest in [
        "{kind: Cluster, name: x, settings: {keepFinishedAtMost: VALUE}}",
        "{kind: Department, name: x, quota: {default: {gpu: {limit: VALUE}}}}",
        "{kind: Project, name: x, quota: {default: {gpu: {limit: VALUE}}}}",
        "{kind: NodePool, name: x, label: {key: a, value: VALUE}}",
        "{kind: Topology, name: x, levels: [level-VALUE]}",
        "{kind: Template, name: x, scope: account, description: VALUE}",
        "{kind: Policy, scope: account, workloadKind: Training, rules: {backoffLimit: {max: VALUE}}}",
        "{kind: Role, name: x, description: VALUE, permissionSets: [workloadReadAccess]}",
        "{kind: User, name: x, description: VALUE}",
    ] {
        let with = |value: &str| manifest.replace("VALUE", value);
        let mut account = Account::new();
        let id = account.apply_expecting(0, &with("1")).unwrap().id;
        assert!(
            account.apply_expecting(0, &with("2")).unwrap_err().message.contains("is taken"),
            "{manifest}"
        );

        let read = account.0.version_of(id);
        account.apply_expecting(read, &with("2")).unwrap();
        assert!(account.apply_expecting(read, &with("3")).unwrap_err().is_stale(), "{manifest}");
        account.apply_expecting(account.0.version_of(id), &with("3")).unwrap();
    }
}

#[test]
fn an_edit_neither_brings_back_a_deleted_object_nor_lands_on_another() {
    let mut account = Account::new();
    let id = account.apply_expecting(0, "{kind: Project, name: x}").unwrap().id;
    let read = account.0.version_of(id);
    assert!(account.apply_expecting(read, "{kind: Project, name: p}").unwrap_err().is_stale());
    account.set_up(serde_json::json!({"deleteProject": {"name": "x"}}));
    assert!(
        account
            .apply_expecting(read, "{kind: Project, name: x}")
            .unwrap_err()
            .message
            .contains("deleted")
    );
}

#[test]
fn a_version_is_refused_for_an_object_that_has_none() {
    let refusal =
        Account::new().apply_expecting(7, "{kind: Settings, tokenLifetime: 1h}").unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::Invalid);
}
