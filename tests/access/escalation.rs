//! Nobody can grant or gain a permission that they do not hold, and the account always keeps a
//! system administrator who can sign in.

use allot_bus_schemas::{ErrorCode, Word};
use allot_domain::{
    State, SubjectId,
    access::{Grants, Holder, PERMISSION_SETS, PREDEFINED_ROLES},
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
    let submit =
        json!({"submitWorkload": {"name": "w", "project": "p", "spec": {"command": "true"}}});
    let delete = json!({"deleteRole": {"name": "strong"}});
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

    // A new role of the same name does not inherit the deleted role's holders.
    account.set_up(json!([delete, role("strong", &["trainingEditAccess"])]));
    assert_refused(&mut account, "holder", submit, ErrorCode::Forbidden, "trainings:create");
}

#[test]
fn an_administrator_cannot_rotate_the_secret_of_a_subject_who_has_gained_more() {
    let mut account = Account::new();
    account.add_user("lead", "department-administrator", "department/d");
    let rotate = json!({"rotateSecret": {"name": "ci", "hash": secret_hash()}});
    let grant = |scope: &str| {
        json!({
            "applyAccessRule": {"serviceAccount": "ci", "role": "ai-practitioner", "scope": scope},
        })
    };
    account
        .send("lead", json!([{"applyServiceAccount": {"name": "ci"}}, grant("project/p"), rotate]))
        .unwrap();

    for gain in [grant("project/q"), json!({"updateServiceAccount": {"name": "ci", "uid": 1000}})] {
        let mut later = account.clone();
        later.set_up(gain);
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
    let provider = json!({
        "applyIdentityProvider": {"name": "idp", "issuer": "https://own.example", "clientId": "c"},
    });
    // The officer may choose the provider only until a rule trusts the groups that it reports.
    account.clone().send("officer", provider.clone()).unwrap();
    account
        .set_up(json!({"applyAccessRule": {"group": "g", "role": "viewer", "scope": "project/p"}}));
    assert_refused(&mut account, "officer", provider, ErrorCode::Forbidden, "decides who they are");
}

#[test]
fn the_last_local_system_administrator_stays() {
    let mut account = Account::new();
    let admin_rule = account.state.access.rules.keys().next().unwrap().to_string();
    // These administrators do not count: one has no password, and the others need a provider.
    account.add_user("passwordless", "system-administrator", "account");
    account.set_up(json!([
        {"applyUser": {"name": "remote", "sso": true}},
        rule("remote", "system-administrator", "account"),
        {"applyAccessRule": {"group": "g", "role": "system-administrator", "scope": "account"}},
    ]));

    for removal in [
        json!({"deleteUser": {"name": "admin"}}),
        json!({"updateUser": {"name": "admin", "disabled": true}}),
        json!({"applyUser": {"name": "admin", "disabled": true}}),
        json!({"deleteAccessRule": {"name": admin_rule}}),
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
fn restrict_to_creator_binds_peers_but_not_administrators() {
    let mut restricted = Account::new();
    restricted.add_user("owner", "ai-practitioner", "project/p");
    restricted.add_user("peer", "editor", "project/p");
    restricted.add_user("lead", "project-administrator", "project/p");
    let workload = json!({"name": "w", "project": "p", "spec": {"command": "true"}});
    restricted.send("owner", json!({"submitWorkload": workload})).unwrap();

    let mut unrestricted = restricted.clone();
    unrestricted.set_up(json!({"updateSettings": {"restrictToCreator": false}}));

    // A new user who has the creator's name does not count as the creator.
    let mut replaced = restricted.clone();
    replaced.set_up(json!({"deleteUser": {"name": "owner"}}));
    replaced.add_user("owner", "ai-practitioner", "project/p");

    for verb in ["suspendWorkload", "resumeWorkload", "deleteWorkload"] {
        let is_allowed_in = |account: &Account| {
            ["owner", "peer", "lead"].map(|name| {
                account.clone().send(name, json!({verb: {"name": "w", "project": "p"}})).is_ok()
            })
        };
        assert_eq!(is_allowed_in(&unrestricted), [true; 3]);
        assert_eq!(is_allowed_in(&restricted), [true, false, true]);
        assert_eq!(is_allowed_in(&replaced), [false, false, true]);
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

/// Draws a new definition of the role `custom`. The permission sets that manage access are repeated
/// to make them likely, because they are the ones that could lead to an escalation.
fn any_role() -> impl Strategy<Value = Value> {
    let managing =
        ["rolesEditAccess", "accessRulesEditAccess", "usersEditAccess", "projectsEditAccess"];
    let sets: Vec<_> =
        PERMISSION_SETS.iter().map(|(name, _)| *name).chain(managing.repeat(8)).collect();
    (prop::collection::vec(select(sets), 1..5), any::<bool>()).prop_map(|(sets, disabled)| {
        json!({"applyRole": {"name": "custom", "permissionSets": sets, "disabled": disabled}})
    })
}

fn any_action() -> impl Strategy<Value = Value> {
    let reset_password = select(&USERS)
        .prop_map(|user| json!({"resetPassword": {"name": user, "hash": PASSWORD_HASH}}));
    let set_disabled = (select(&USERS), any::<bool>())
        .prop_map(|(user, disabled)| json!({"updateUser": {"name": user, "disabled": disabled}}));
    let move_project = (select(&["p", "q"]), select(&["d", "e"]))
        .prop_map(|(name, to)| json!({"applyProject": {"name": name, "department": to}}));
    prop_oneof![
        3 => any_rule(),
        2 => any_role(),
        2 => reset_password,
        1 => set_disabled,
        1 => move_project,
    ]
}

/// Returns each permission that the grants give in each scope, with the id of that scope.
fn permissions(state: &State, grants: &Grants) -> Vec<(u64, String)> {
    // The account's id is 0.
    let mut scope_ids = vec![0];
    scope_ids.extend(state.clusters.keys().map(|id| id.0));
    scope_ids.extend(state.departments.keys().map(|id| id.0));
    scope_ids.extend(state.projects.keys().map(|id| id.0));

    let mut permissions = Vec::new();
    for place in scope_ids.into_iter().filter_map(|id| state.place(id)) {
        for permission in grants.permissions_in(place).at(place.level()).iter() {
            permissions.push((place.id(), permission.to_string()));
        }
    }
    permissions
}

fn permissions_of(account: &Account, user: &str) -> Vec<(u64, String)> {
    permissions(&account.state, &Grants::of(&account.state, &account.sender(user)))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        cases: 150,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_command_gives_anyone_more_than_its_sender_holds(
        custom in any_role(),
        rules in prop::collection::vec(any_rule(), 2..8),
        steps in prop::collection::vec((select(&USERS), any_action()), 20),
    ) {
        let mut account = Account::new();
        let create_user = |(user, scope)| json!({"applyUser": {"name": user, "scope": scope}});
        account.set_up(USERS.iter().zip(SCOPES).map(create_user).collect());
        for action in [custom].into_iter().chain(rules) {
            // A random rule may be refused, for example because its role is disabled.
            account.send("admin", action).ok();
        }

        for (sender, action) in steps {
            let before = account.clone();
            if account.send(sender, action.clone()).is_err() {
                continue;
            }
            let sender_had = permissions_of(&before, sender);
            for user in USERS {
                let user_had = permissions_of(&before, user);
                for permission in permissions_of(&account, user) {
                    prop_assert!(
                        user_had.contains(&permission) || sender_had.contains(&permission),
                        "{sender}: {action}"
                    );
                }
            }

            // Whoever resets a password can sign in as that user, and so gains all that they hold.
            if let Some(user) = action["resetPassword"]["name"].as_str() {
                let actor = before.sender(user).actor;
                let holders = [Holder::Member(SubjectId(actor.id))];
                let grants = Grants::of_holders(&before.state, actor, holders);
                for permission in permissions(&before.state, &grants) {
                    prop_assert!(sender_had.contains(&permission), "{sender}: {action}");
                }
            }
        }
    }
}
