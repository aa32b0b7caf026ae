//! What becomes of users and service accounts when things around them change.

use allot_bus_schemas::{ActorType, ErrorCode, Id, change::Kind};
use allot_domain::{
    Context, Transaction,
    access::{Grants, check::Attempt, install_administrator},
    decide,
};
use serde_json::json;

use super::{Account, PASSWORD_HASH, login, rule, secret_hash};

#[test]
fn restoring_the_administrator_gives_nothing_to_whoever_took_the_name() {
    // Without its access rule, `admin` is an ordinary user who happens to have that name.
    let mut tx = Transaction::by(ActorType::Control, Account::new().state, 0);
    let rule_id = *tx.state.access.rules.keys().next().unwrap();
    let old_user_id = tx.state.user_named("admin").unwrap().subject.id;
    tx.emit(Kind::AccessRuleDeleted(Id { id: rule_id })).unwrap();

    install_administrator(&mut tx, &login('B')).unwrap();
    assert_ne!(tx.state.user_named("admin").unwrap().subject.id, old_user_id);
    assert_eq!(tx.state.access.logins.keys().collect::<Vec<_>>(), [&login('B')]);
}

#[test]
fn join_tokens_are_deleted_when_their_creator_loses_access() {
    for revocation in [
        json!({"resetPassword": {"name": "u", "hash": PASSWORD_HASH}}),
        json!({"updateUser": {"name": "u", "disabled": true}}),
        json!({"deleteUser": {"name": "u"}}),
    ] {
        let mut account = Account::new();
        account.add_user("u", "system-administrator", "account");
        account
            .send("u", json!({"createJoinToken": {"hash": secret_hash(), "validForSeconds": 60}}))
            .unwrap();
        account.set_up(revocation);
        assert!(account.state.access.join_tokens.is_empty());
    }
}

#[test]
fn an_administrator_can_disable_their_users_unless_one_administers_the_account() {
    let mut account = Account::new();
    account.add_user("lead", "department-administrator", "department/d");
    account.send("lead", json!({"applyUser": {"name": "bob", "scope": "project/p"}})).unwrap();
    let granted = account.send("admin", rule("bob", "viewer", "project/q")).unwrap();
    assert!(granted[0].notes[0].contains("may know the secret"));
    account.set_up(json!({"deleteProject": {"name": "p"}}));

    let set_disabled =
        |disabled: bool| json!({"updateUser": {"name": "bob", "disabled": disabled}});
    // Bob's role in another department stops the lead from enabling him, but not from disabling.
    account.send("lead", set_disabled(true)).unwrap();
    assert_eq!(account.send("lead", set_disabled(false)).unwrap_err().code(), ErrorCode::Forbidden);

    account.set_up(json!([set_disabled(false), rule("bob", "system-administrator", "account")]));
    assert_eq!(account.send("lead", set_disabled(true)).unwrap_err().code(), ErrorCode::Forbidden);
}

#[test]
fn applying_again_enables_nothing_unless_it_says_so() {
    let mut account = Account::new();
    let role = json!({"applyRole": {"name": "r", "permissionSets": ["nodesReadAccess"]}});
    let declared = json!([{"applyUser": {"name": "u"}}, role]);
    account.set_up(declared.clone());
    account.set_up(json!([
        {"updateUser": {"name": "u", "disabled": true}},
        {"updateRole": {"name": "r", "disabled": true}},
    ]));

    account.set_up(declared);
    assert!(account.state.user_named("u").unwrap().subject.disabled);
    assert!(account.state.access.roles.values().all(|role| role.disabled));

    account.set_up(json!({"applyUser": {"name": "u", "disabled": false}}));
    assert!(!account.state.user_named("u").unwrap().subject.disabled);
}

#[test]
fn a_user_who_exists_only_for_an_access_rule_is_deleted_with_it() {
    let mut account = Account::new();
    let provider = json!({"name": "idp", "issuer": "https://id.example", "clientId": "c"});
    account.set_up(json!({"applyIdentityProvider": provider}));
    account.set_up(json!({"applyUser": {"name": "declared@example.com", "sso": true}}));
    let users = ["new@example.com", "declared@example.com"];
    account.set_up(users.map(|user| rule(user, "viewer", "project/p")).into());

    account.set_up(json!({"deleteProject": {"name": "p"}}));
    assert!(account.state.user_named("new@example.com").is_none());
    assert!(account.state.user_named("declared@example.com").is_some());
}

#[test]
fn a_service_account_cannot_take_a_users_name() {
    let refusal = Account::new()
        .send("admin", json!({"applyServiceAccount": {"name": "admin"}}))
        .unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::Conflict);
}

#[test]
fn creating_a_project_is_checked_in_its_department_whose_scope_names_the_cluster() {
    let account = Account::new();
    let state = &account.state;
    let cluster = state.find_cluster("").unwrap();
    let asker = Grants::of(state, &account.sender("admin"));
    let attempt = Attempt::read(state, &asker, cluster, "create", "project/p").unwrap();
    assert_eq!(state.scope_text(attempt.place), "department/default/d");
}

#[test]
fn one_cluster_cannot_use_up_the_pools_of_another() {
    let mut account = Account::new();
    let pool = |number: u32| {
        json!({"applyNodePool": {
            "name": format!("n{number}"),
            "label": {"key": "k", "value": format!("{number}")},
        }})
    };
    // With `default`, this makes the 256 pools that a cluster may have.
    account.set_up((1..256).map(pool).collect());
    assert_eq!(account.send("admin", pool(256)).unwrap_err().code(), ErrorCode::TooLarge);

    // An existing pool can still be applied, and another cluster can still get a new one.
    account.set_up(pool(1));
    let command = serde_json::from_value(json!({"cluster": "west", "actions": [pool(1)]})).unwrap();
    decide(&account.state, &command, Context::unsealed(0, account.sender("admin"))).unwrap();
}
