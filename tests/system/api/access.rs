//! Tokens, subjects, rules and the audit log.

use serde_json::{Value, json};

use super::{Api, id, start};
use crate::system::cluster::column;

pub const ALWAYS: &str = "start=2020-01-01T00:00:00Z&end=2100-01-01T00:00:00Z";

#[test]
fn a_service_account_gets_a_token_and_may_do_what_its_rules_say_for_as_long_as_they_last() {
    let (cluster, api) = start();
    let ([project, _], stranger) = (api.home(), Api::new(&cluster, String::new()));
    let robot = api.send(201, "POST /service-accounts", json!({"name": "ci"}));
    let asking = json!({"grantType": "app_token", "AppId": robot["clientId"], "AppSecret": robot["clientSecret"]});
    let token = stranger.send(200, "POST /token", asking.clone());
    assert!(token["expiresIn"].as_i64() > Some(60));
    let own = Api::new(&cluster, format!("Bearer {}", id(&token["accessToken"])));
    own.send(403, "GET /workloads", Value::Null);

    let role = api.get("/authorization/roles?filterBy=name==ai-practitioner")[0]["id"].take();
    let new = json!({"subjectId": "ci", "subjectType": "app", "roleId": role, "scopeId": project, "scopeType": "project"});
    let rule = api.send(201, "POST /authorization/access-rules", new);
    assert_eq!(own.get("/authorization/me/access-rules")["accessRules"], json!([rule]));
    own.submit("trainings", "w", json!({"image": "t:1"}));
    api.send(
        200,
        "POST /authorization/access-rules/batch",
        json!({"ids": [id(&rule["id"])], "action": "delete"}),
    );
    own.send(403, "GET /workloads", Value::Null);

    let secret =
        api.send(200, &format!("POST /service-accounts/{}/secret", id(&robot["id"])), Value::Null);
    stranger.send(401, "POST /token", asking);
    let form = format!(
        "grant_type=client_credentials&client_id={}&client_secret={}",
        id(&robot["clientId"]),
        id(&secret["clientSecret"])
    );
    assert!(stranger.try_text("POST /api/v2/token", &form).1.contains("access_token"));
    api.send(
        204,
        &format!("PATCH /service-accounts/{}", id(&robot["id"])),
        json!({"enabled": false}),
    );
    assert_eq!(stranger.try_text("POST /api/v2/token", &form).0, 401);
}

#[test]
fn a_user_gets_a_temporary_password_a_custom_role_and_access_keys() {
    let (cluster, api) = start();
    let user = api.send(201, "POST /users", json!({"email": "kim@example.com"}));
    let (kim, password) = (cluster.stranger("kim"), "a long enough password");
    assert!(
        kim.with_password("kim@example.com", &id(&user["tempPassword"]), password).status.success()
    );
    cluster.ask("role create on-call --permission-sets nodesReadAccess");
    let role = api.get("/authorization/roles?filterBy=custom==true")[0]["id"].take();
    let subjects = json!([{"subjectId": "kim@example.com", "subjectType": "user"}, {"subjectId": "ops", "subjectType": "group"}]);
    let payload = json!({"roleId": role, "subjects": subjects, "scopes": [{"scopeId": "1", "scopeType": "tenant"}]});
    api.send(200, "POST /authorization/access-rules/batch-create", json!({"payload": payload}));
    assert_eq!(
        column(
            &api.get(&format!("/authorization/access-rules?filterBy=roleId=={role}"))["accessRules"],
            "subjectId"
        ),
        ["kim@example.com", "ops"]
    );

    let token = api.send(
        200,
        "POST /token",
        json!({"grantType": "password", "username": "kim@example.com", "password": password}),
    );
    let own = Api::new(&cluster, format!("Bearer {}", id(&token["accessToken"])));
    assert_eq!(own.get("/nodes/count")["count"], 2);
    cluster.grant("--user kim@example.com", "editor", "project/default");
    let key = own.send(201, "POST /access-keys", json!({"name": "laptop"}));
    let asking = json!({"grantType": "client_credentials", "clientID": key["clientId"], "clientSecret": key["clientSecret"]});
    own.send(200, "POST /token", asking.clone());
    own.send(204, &format!("DELETE /access-keys/{}", id(&key["id"])), Value::Null);
    own.send(401, "POST /token", asking);
    api.send(204, &format!("DELETE /users/{}", id(&user["id"])), Value::Null);
    own.send(401, "GET /nodes", Value::Null);
}

#[test]
fn the_audit_log_is_filtered_paged_and_exported_as_text() {
    let (cluster, api) = start();
    for name in ["a", "b", "c"] {
        cluster.ask(&format!("project create {name}"));
    }
    let (then, projects) = (
        cluster.ask("status")["position"].take(),
        format!("/audit/log?{ALWAYS}&filterBy=entity_type==project"),
    );
    cluster.refusal("project create =cmd");
    let names =
        |query: &str| column(&api.get(&format!("{projects}{query}"))["audit_logs"], "entity_name");
    assert_eq!(names(",result==Succeeded&offset=1&numberOfSamples=2"), ["a", "b"]);
    assert_eq!(names("&sortOrder=desc&limit=2"), ["=cmd", "c"]);
    assert_eq!(names(&format!("&sortBy=entity_name&at={then}")), ["a", "b", "c", "default"]);
    assert_eq!(api.get(&format!("{projects}&limit=2"))["next"], 2);
    api.send(400, "GET /audit/log", Value::Null);

    let sheet = api.get(&format!("/audit/log/file?{ALWAYS}&filterBy=result==Failed"));
    assert!(id(&sheet).starts_with("id,timestamp,") && id(&sheet).contains(",'=cmd,"), "{sheet}");
    assert_eq!(column(&cluster.ask("history --action export"), "subject"), ["admin"]);
}
