//! A command can say which version of its object it expects.

use allot_bus_schemas::{ActionResult, Command, ErrorCode, Refusal};
use allot_domain::{Context, decide};

use super::Account;

impl Account {
    /// Applies a manifest only if its object has this version. Version 0 means that it must not
    /// exist.
    fn apply_expecting(&mut self, version: u64, manifest: &str) -> Result<ActionResult, Refusal> {
        let actions = vec![allot_manifests::read(manifest.as_bytes()).unwrap().remove(0).action];
        // Expected versions are keyed by the action's index, and there is only action 0.
        let command =
            Command { actions, expected_versions: [(0, version)].into(), ..Command::default() };
        // The command is decided at time 0, and `unsealed` leaves its secrets unencrypted.
        let mut decision =
            decide(&self.state, &command, Context::unsealed(0, self.sender("admin")))?;
        self.state = decision.transaction.state;
        Ok(decision.results.remove(0))
    }
}

#[test]
fn a_second_creation_or_a_second_edit_of_the_same_version_is_refused() {
    for manifest in [
        "{kind: Cluster, name: x, settings: {keepFinishedAtMost: VALUE}}",
        "{kind: Department, name: x, quota: {default: {gpu: {limit: VALUE}}}}",
        "{kind: Project, name: x, quota: {default: {gpu: {limit: VALUE}}}}",
        "{kind: NodePool, name: x, label: {key: a, value: VALUE}}",
        "{kind: Topology, name: x, levels: [level-VALUE]}",
        "{kind: Template, name: x, scope: account, description: VALUE}",
        "{kind: Policy, scope: account, workloadKind: Training, \
         rules: {backoffLimit: {max: VALUE}}}",
        "{kind: Role, name: x, description: VALUE, permissionSets: [workloadReadAccess]}",
        "{kind: User, name: x, description: VALUE}",
    ] {
        let with_value = |value: &str| manifest.replace("VALUE", value);
        let mut account = Account::new();
        let id = account.apply_expecting(0, &with_value("1")).unwrap().id;
        let refusal = account.apply_expecting(0, &with_value("2")).unwrap_err();
        assert!(refusal.message.contains("is taken"), "{manifest}");

        let version_read = account.state.version_of(id);
        account.apply_expecting(version_read, &with_value("2")).unwrap();
        assert!(
            account.apply_expecting(version_read, &with_value("3")).unwrap_err().is_stale(),
            "{manifest}"
        );
        account.apply_expecting(account.state.version_of(id), &with_value("3")).unwrap();
    }
}

#[test]
fn an_edit_neither_brings_back_a_deleted_object_nor_lands_on_another() {
    let mut account = Account::new();
    let id = account.apply_expecting(0, "{kind: Project, name: x}").unwrap().id;
    let version_read = account.state.version_of(id);
    assert!(
        account.apply_expecting(version_read, "{kind: Project, name: p}").unwrap_err().is_stale()
    );

    account.set_up(serde_json::json!({"deleteProject": {"name": "x"}}));
    let refusal = account.apply_expecting(version_read, "{kind: Project, name: x}").unwrap_err();
    assert!(refusal.message.contains("deleted"));
}

#[test]
fn a_version_is_refused_for_an_object_that_has_none() {
    let refusal =
        Account::new().apply_expecting(7, "{kind: Settings, tokenLifetime: 1h}").unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::Invalid);
}
