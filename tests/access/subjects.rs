//! What becomes of users and service accounts when things around them change.

use allot_bus_schemas::{ActorType, ErrorCode};
use allot_domain::{
    Context, Transaction,
    access::{Grants, check::Attempt, install_administrator},
    decide,
};
use serde_json::json;

use super::{Account, PASSWORD_HASH, login, rule, secret_hash};

#[test]
fn restoring_the_administrator_gives_nothing_to_whoever_took_the_name() {
    let mut tx = Transaction::by(ActorType::Control, Account::new().0, 0);
    let (rule, user) = (
        *tx.state.access.rules.keys().next().unwrap(),
        tx.state.user_named("admin").unwrap().subject.id,
    );
    tx.emit(allot_bus_schemas::change::Kind::AccessRuleDeleted(allot_bus_schemas::Id { id: rule }))
        .unwrap();
    install_administrator(&mut tx, &login('B')).unwrap();
    assert_ne!(tx.state.user_named("admin").unwrap().subject.id, user);
    assert_eq!(tx.state.access.logins.keys().collect::<Vec<_>>(), [&login('B')]);
}

#[test]
fn join_tokens_end_with_their_makers_access() {
    for ending in [
        json!({"resetPassword": {"name": "u", "hash": PASSWORD_HASH}}),
        json!({"updateUser": {"name": "u", "disabled": true}}),
        json!({"deleteUser": {"name": "u"}}),
    ] {
        let mut account = Account::new();
        account.add_user("u", "system-administrator", "account");
        account
            .send("u", json!({"createJoinToken": {"hash": secret_hash(), "validForSeconds": 60}}))
            .unwrap();
        account.set_up(ending);
        assert!(account.0.access.join_tokens.is_empty());
    }
}

#[test]
fn an_administrator_can_shut_out_their_own_people_whatever_others_do() {
    let mut account = Account::new();
    account.add_user("lead", "department-administrator", "department/d");
    account.send("lead", json!({"applyUser": {"name": "bob", "scope": "project/p"}})).unwrap();
    let granted = account.send("admin", rule("bob", "viewer", "project/q")).unwrap();
    assert!(granted[0].notes[0].contains("may know the secret"));
    account.set_up(json!({"deleteProject": {"name": "p"}}));

    let switch = |disabled: bool| json!({"updateUser": {"name": "bob", "disabled": disabled}});
    account.send("lead", switch(true)).unwrap();
    assert_eq!(account.send("lead", switch(false)).unwrap_err().code(), ErrorCode::Forbidden);
    account.set_up(json!([switch(false), rule("bob", "system-administrator", "account")]));
    assert_eq!(account.send("lead", switch(true)).unwrap_err().code(), ErrorCode::Forbidden);
}

#[test]
fn applying_again_enables_nothing_unless_it_says_so() {
    let mut account = Account::new();
    let role = json!({"applyRole": {"name": "r", "permissionSets": ["nodesReadAccess"]}});
    let declared = json!([{"applyUser": {"name": "u"}}, role]);
    account.set_up(declared.clone());
    account.set_up(
        json!([{"updateUser": {"name": "u", "disabled": true}}, {"updateRole": {"name": "r", "disabled": true}}]),
    );
    account.set_up(declared);
    assert!(account.0.user_named("u").unwrap().subject.disabled);
    assert!(account.0.access.roles.values().all(|role| role.disabled));
    account.set_up(json!({"applyUser": {"name": "u", "disabled": false}}));
    assert!(!account.0.user_named("u").unwrap().subject.disabled);
}

#[test]
fn a_user_who_only_held_a_rule_goes_with_it() {
    let mut account = Account::new();
    account.set_up(json!({"applyIdentityProvider": {"name": "idp", "issuer": "https://id.example", "clientId": "c"}}));
    account.set_up(json!({"applyUser": {"name": "declared@example.com", "sso": true}}));
    account.set_up(
        ["new@example.com", "declared@example.com"]
            .map(|user| rule(user, "viewer", "project/p"))
            .into(),
    );
    account.set_up(json!({"deleteProject": {"name": "p"}}));
    assert!(
        account.0.user_named("new@example.com").is_none()
            && account.0.user_named("declared@example.com").is_some()
    );
}

#[test]
fn a_service_account_cannot_pass_for_a_user() {
    let refusal = Account::new()
        .send("admin", json!({"applyServiceAccount": {"name": "admin"}}))
        .unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::Conflict);
}

#[test]
fn creating_a_scope_is_judged_in_the_one_above_and_scopes_name_their_cluster() {
    let account = Account::new();
    let (state, cluster) = (&account.0, account.0.find_cluster("").unwrap());
    let asker = Grants::of(state, &account.sender("admin"));
    let attempt = Attempt::read(state, &asker, cluster, "create", "project/p").unwrap();
    assert_eq!(state.scope_text(attempt.place), "department/default/d");
}

#[test]
fn one_cluster_cannot_use_up_the_pools_of_another() {
    let mut account = Account::new();
    let pool = |number: u32| json!({"applyNodePool": {"name": format!("n{number}"), "label": {"key": "k", "value": format!("{number}")}}});
    account.set_up((1..256).map(pool).collect());
    assert_eq!(account.send("admin", pool(256)).unwrap_err().code(), ErrorCode::TooLarge);
    account.set_up(pool(1));
    let command = serde_json::from_value(json!({"cluster": "west", "actions": [pool(1)]})).unwrap();
    decide(&account.0, &command, Context::unsealed(0, account.sender("admin"))).unwrap();
}
