//! Nobody gives or gains more than they hold, and somebody always holds everything.

use allot_bus_schemas::{ErrorCode, Word};
use allot_domain::{
    State,
    access::{Grants, Holder, PERMISSION_SETS, PREDEFINED_ROLES, Place},
};
use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{Account, PASSWORD_HASH, rule, secret_hash};

#[track_caller]
fn assert_refused(
    account: &mut Account,
    sender: &str,
    action: Value,
    code: ErrorCode,
    cause: &str,
) {
    let refusal = account.send(sender, action).unwrap_err();
    assert!(refusal.code() == code && refusal.message.contains(cause), "{refusal:?}");
}

fn role(name: &str, sets: &[&str]) -> Value {
    json!({"applyRole": {"name": name, "permissionSets": sets}})
}

#[test]
fn editing_a_role_gives_only_what_the_editor_holds() {
    let mut account = Account::new();
    account
        .set_up(json!([role("maker", &["rolesEditAccess"]), role("strong", &["nodesEditAccess"])]));
    account.add_user("u", "maker", "account");
    account.send("u", role("reader", &["rolesReadAccess"])).unwrap();
    assert_refused(
        &mut account,
        "u",
        role("maker", &["rolesEditAccess", "usersEditAccess"]),
        ErrorCode::Forbidden,
        "users:",
    );
    assert_refused(
        &mut account,
        "u",
        json!({"updateRole": {"name": "strong", "disabled": true}}),
        ErrorCode::Forbidden,
        "nodes:",
    );
    assert_refused(
        &mut account,
        "admin",
        role("viewer", &["nodesEditAccess"]),
        ErrorCode::Conflict,
        "predefined",
    );
}

#[test]
fn a_disabled_role_gives_nothing_but_still_protects_its_holder() {
    let mut account = Account::new();
    account.set_up(role("strong", &["trainingEditAccess", "nodesEditAccess"]));
    account.add_user("holder", "strong", "account");
    account.add_user("manager", "department-administrator", "account");
    let (submit, delete) = (
        json!({"submitWorkload": {"name": "w", "project": "p", "spec": {"command": "true"}}}),
        json!({"deleteRole": {"name": "strong"}}),
    );
    assert_refused(&mut account, "admin", delete.clone(), ErrorCode::Conflict, "disable");

    account.set_up(json!({"updateRole": {"name": "strong", "disabled": true}}));
    assert_refused(
        &mut account,
        "holder",
        submit.clone(),
        ErrorCode::Forbidden,
        "trainings:create",
    );
    assert_refused(
        &mut account,
        "admin",
        rule("manager", "strong", "account"),
        ErrorCode::Conflict,
        "disabled",
    );
    assert_refused(
        &mut account,
        "manager",
        json!({"resetPassword": {"name": "holder", "hash": PASSWORD_HASH}}),
        ErrorCode::Forbidden,
        "holds permissions",
    );

    account.set_up(json!([delete, role("strong", &["trainingEditAccess"])]));
    assert_refused(&mut account, "holder", submit, ErrorCode::Forbidden, "trainings:create");
}

#[test]
fn a_subject_who_has_outgrown_their_administrator_is_out_of_reach() {
    let mut account = Account::new();
    account.add_user("lead", "department-administrator", "department/d");
    let rotate = json!({"rotateSecret": {"name": "ci", "hash": secret_hash()}});
    let grant = |scope: &str| json!({"applyAccessRule": {"serviceAccount": "ci", "role": "ai-practitioner", "scope": scope}});
    account
        .send("lead", json!([{"applyServiceAccount": {"name": "ci"}}, grant("project/p"), rotate]))
        .unwrap();
    for outgrowth in
        [grant("project/q"), json!({"updateServiceAccount": {"name": "ci", "uid": 1000}})]
    {
        let mut later = account.clone();
        later.set_up(outgrowth);
        assert_eq!(later.send("lead", rotate.clone()).unwrap_err().code(), ErrorCode::Forbidden);
    }
}

#[test]
fn moving_a_project_or_choosing_the_identity_provider_gains_nothing() {
    let mut account = Account::new();
    account.add_user("u", "editor", "department/d");
    account.set_up(rule("u", "system-administrator", "department/e"));
    assert_refused(
        &mut account,
        "u",
        json!({"applyProject": {"name": "p", "department": "e"}}),
        ErrorCode::Forbidden,
        "moving it",
    );

    account.set_up(role("security", &["securitySettingsEditAccess", "usersEditAccess"]));
    account.add_user("officer", "security", "account");
    let provider = json!({"applyIdentityProvider": {"name": "idp", "issuer": "https://own.example", "clientId": "c"}});
    account.clone().send("officer", provider.clone()).unwrap();
    account
        .set_up(json!({"applyAccessRule": {"group": "g", "role": "viewer", "scope": "project/p"}}));
    assert_refused(&mut account, "officer", provider, ErrorCode::Forbidden, "decides who they are");
}

#[test]
fn the_last_local_system_administrator_stays() {
    let mut account = Account::new();
    let own_rule = account.0.access.rules.keys().next().unwrap().to_string();
    // None of these could get in without help.
    account.add_user("passwordless", "system-administrator", "account");
    account.set_up(json!([
        {"applyUser": {"name": "remote", "sso": true}}, rule("remote", "system-administrator", "account"),
        {"applyAccessRule": {"group": "g", "role": "system-administrator", "scope": "account"}},
    ]));
    for removal in [
        json!({"deleteUser": {"name": "admin"}}),
        json!({"updateUser": {"name": "admin", "disabled": true}}),
        json!({"applyUser": {"name": "admin", "disabled": true}}),
        json!({"deleteAccessRule": {"name": own_rule}}),
    ] {
        for sender in ["admin", "remote"] {
            assert_refused(
                &mut account,
                sender,
                removal.clone(),
                ErrorCode::Conflict,
                "no local system administrator",
            );
        }
    }
}

#[test]
fn the_creator_setting_binds_peers_and_not_administrators() {
    let mut account = Account::new();
    for (name, role) in
        [("owner", "ai-practitioner"), ("peer", "editor"), ("lead", "project-administrator")]
    {
        account.add_user(name, role, "project/p");
    }
    account
        .send(
            "owner",
            json!({"submitWorkload": {"name": "w", "project": "p", "spec": {"command": "true"}}}),
        )
        .unwrap();
    let restricted = account.clone();
    account.set_up(json!({"updateSettings": {"restrictToCreator": false}}));
    // A new user of the creator's name is someone else.
    let mut replaced = restricted.clone();
    replaced.set_up(json!({"deleteUser": {"name": "owner"}}));
    replaced.add_user("owner", "ai-practitioner", "project/p");
    for verb in ["suspendWorkload", "resumeWorkload", "deleteWorkload"] {
        let may = |account: &Account| {
            ["owner", "peer", "lead"].map(|name| {
                account.clone().send(name, json!({verb: {"name": "w", "project": "p"}})).is_ok()
            })
        };
        assert_eq!(
            [&account, &restricted, &replaced].map(may),
            [[true; 3], [true, false, true], [false, false, true]]
        );
    }
}

const USERS: [&str; 4] = ["a", "b", "c", "d"];
const SCOPES: [&str; 6] =
    ["account", "cluster/default", "department/d", "department/e", "project/p", "project/q"];

fn any_rule() -> impl Strategy<Value = Value> {
    let roles: Vec<_> =
        PREDEFINED_ROLES.iter().map(|(role, ..)| role.word()).chain(["custom"; 3]).collect();
    (select(&USERS), select(roles), select(&SCOPES))
        .prop_map(|(user, role, scope)| rule(user, role, scope))
}

fn any_role() -> impl Strategy<Value = Value> {
    let managing =
        ["rolesEditAccess", "accessRulesEditAccess", "usersEditAccess", "projectsEditAccess"];
    let sets: Vec<_> =
        PERMISSION_SETS.iter().map(|(name, _)| *name).chain(managing.repeat(8)).collect();
    (prop::collection::vec(select(sets), 1..5), any::<bool>()).prop_map(
        |(sets, disabled)| json!({"applyRole": {"name": "custom", "permissionSets": sets, "disabled": disabled}}),
    )
}

fn any_action() -> impl Strategy<Value = Value> {
    prop_oneof![
        3 => any_rule(),
        2 => any_role(),
        2 => select(&USERS).prop_map(|user| json!({"resetPassword": {"name": user, "hash": PASSWORD_HASH}})),
        1 => (select(&USERS), any::<bool>()).prop_map(|(user, off)| json!({"updateUser": {"name": user, "disabled": off}})),
        1 => (select(&["p", "q"]), select(&["d", "e"])).prop_map(|(name, to)| json!({"applyProject": {"name": name, "department": to}})),
    ]
}

/// By scope id and permission.
fn held(state: &State, grants: &Grants) -> Vec<(u64, String)> {
    let scopes = [0].into_iter().chain(state.clusters.keys().map(|id| id.0));
    let scopes = scopes
        .chain(state.departments.keys().map(|id| id.0))
        .chain(state.projects.keys().map(|id| id.0));
    let in_place = |place: Place| {
        grants
            .permissions_in(place)
            .at(place.level())
            .iter()
            .map(move |own| (place.id(), own.to_string()))
    };
    scopes.filter_map(|id| state.place(id)).flat_map(in_place).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, cases: 150, ..ProptestConfig::default() })]

    #[test]
    fn no_sequence_of_commands_gives_its_sender_more(
        custom in any_role(),
        rules in prop::collection::vec(any_rule(), 2..8),
        steps in prop::collection::vec((select(&USERS), any_action()), 20),
    ) {
        let mut account = Account::new();
        account.set_up(USERS.iter().zip(SCOPES).map(|(user, scope)| json!({"applyUser": {"name": user, "scope": scope}})).collect());
        for action in [custom].into_iter().chain(rules) {
            account.send("admin", action).ok();
        }
        let held_by = |account: &Account, user: &str| held(&account.0, &Grants::of(&account.0, &account.sender(user)));
        for (sender, action) in steps {
            let before = account.clone();
            if account.send(sender, action.clone()).is_err() {
                continue;
            }
            let own = held_by(&before, sender);
            for user in USERS {
                let had = held_by(&before, user);
                prop_assert!(held_by(&account, user).iter().all(|now| had.contains(now) || own.contains(now)), "{sender}: {action}");
            }
            if let Some(user) = action["resetPassword"]["name"].as_str() {
                let actor = before.sender(user).actor;
                let theirs = Grants::of_holders(&before.0, actor, [Holder::Member(allot_domain::SubjectId(actor.id))]);
                prop_assert!(held(&before.0, &theirs).iter().all(|gained| own.contains(gained)), "{sender}: {action}");
            }
        }
    }
}
