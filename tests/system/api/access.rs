//! Tokens, users, service accounts, access rules and the audit log through the REST API.

use serde_json::{Value, json};

use super::{ALL_TIME, Api, as_text, start};
use crate::system::cluster::column;

#[test]
fn a_service_account_gets_a_token_and_has_access_only_while_its_rules_last() {
    let (cluster, admin) = start();
    let project_id = admin.default_project().project_id;
    let anonymous = Api::new(&cluster, String::new());

    // A new service account can get a token, but has no access.
    let account = admin.send(201, "POST /service-accounts", json!({"name": "ci"}));
    let account_path = format!("/service-accounts/{}", as_text(&account["id"]));
    let token_request = json!({
        "grantType": "app_token",
        "AppId": account["clientId"],
        "AppSecret": account["clientSecret"],
    });
    let token = anonymous.send(200, "POST /token", token_request.clone());
    assert!(token["expiresIn"].as_i64().is_some_and(|seconds| seconds > 60));
    let robot = Api::new(&cluster, format!("Bearer {}", as_text(&token["accessToken"])));
    robot.send(403, "GET /workloads", Value::Null);

    // The same token gains access with a rule, and loses it when the rule is deleted.
    let role_id = admin.get("/authorization/roles?filterBy=name==ai-practitioner")[0]["id"].take();
    let body = json!({
        "subjectId": "ci",
        "subjectType": "app",
        "roleId": role_id,
        "scopeId": project_id,
        "scopeType": "project",
    });
    let rule = admin.send(201, "POST /authorization/access-rules", body);
    assert_eq!(robot.get("/authorization/me/access-rules")["accessRules"], json!([rule]));
    robot.submit("trainings", "w", json!({"image": "t:1"}));
    let deletion = json!({"ids": [as_text(&rule["id"])], "action": "delete"});
    admin.send(200, "POST /authorization/access-rules/batch", deletion);
    robot.send(403, "GET /workloads", Value::Null);

    // After a rotation, only the new secret gets a token.
    let rotated = admin.send(200, &format!("POST {account_path}/secret"), Value::Null);
    anonymous.send(401, "POST /token", token_request);
    let form = format!(
        "grant_type=client_credentials&client_id={}&client_secret={}",
        as_text(&account["clientId"]),
        as_text(&rotated["clientSecret"])
    );
    let (_, reply) = anonymous.try_send_text("POST /api/v2/token", &form);
    assert!(reply.contains("access_token"));

    // A disabled account gets no token.
    admin.send(204, &format!("PATCH {account_path}"), json!({"enabled": false}));
    let (status, _) = anonymous.try_send_text("POST /api/v2/token", &form);
    assert_eq!(status, 401);
}

#[test]
fn a_user_gets_a_temporary_password_a_custom_role_and_access_keys() {
    let (cluster, admin) = start();
    let user = admin.send(201, "POST /users", json!({"email": "kim@example.com"}));
    let temporary = as_text(&user["tempPassword"]);
    let password = "a long enough password";
    let login =
        cluster.signed_out("kim").login_with_password("kim@example.com", &temporary, password);
    assert!(login.status.success());

    // One request gives a custom role to the user and to a group.
    cluster.ask("role create on-call --permission-sets nodesReadAccess");
    let role_id = admin.get("/authorization/roles?filterBy=custom==true")[0]["id"].take();
    let payload = json!({
        "roleId": role_id,
        "subjects": [
            {"subjectId": "kim@example.com", "subjectType": "user"},
            {"subjectId": "ops", "subjectType": "group"},
        ],
        "scopes": [{"scopeId": "1", "scopeType": "tenant"}],
    });
    admin.send(200, "POST /authorization/access-rules/batch-create", json!({"payload": payload}));
    let rules = admin.get(&format!("/authorization/access-rules?filterBy=roleId=={role_id}"));
    assert_eq!(column(&rules["accessRules"], "subjectId"), ["kim@example.com", "ops"]);

    // The password gets a token that has the role.
    let token_request =
        json!({"grantType": "password", "username": "kim@example.com", "password": password});
    let token = admin.send(200, "POST /token", token_request);
    let kim = Api::new(&cluster, format!("Bearer {}", as_text(&token["accessToken"])));
    assert_eq!(kim.get("/nodes/count")["count"], 2);

    // An access key gets tokens until it is deleted.
    cluster.grant("--user kim@example.com", "editor", "project/default");
    let key = kim.send(201, "POST /access-keys", json!({"name": "laptop"}));
    let token_request = json!({
        "grantType": "client_credentials",
        "clientID": key["clientId"],
        "clientSecret": key["clientSecret"],
    });
    kim.send(200, "POST /token", token_request.clone());
    kim.send(204, &format!("DELETE /access-keys/{}", as_text(&key["id"])), Value::Null);
    kim.send(401, "POST /token", token_request);

    admin.send(204, &format!("DELETE /users/{}", as_text(&user["id"])), Value::Null);
    kim.send(401, "GET /nodes", Value::Null);
}

#[test]
fn the_audit_log_is_filtered_paged_and_exported_without_formulas() {
    let (cluster, api) = start();
    for name in ["a", "b", "c"] {
        cluster.ask(&format!("project create {name}"));
    }
    let before_refusal = cluster.ask("status")["position"].take();
    cluster.refusal("project create =cmd");

    // A suffix that starts with a comma adds a condition to the filter.
    let project_log = format!("/audit/log?{ALL_TIME}&filterBy=entity_type==project");
    let names = |suffix: &str| {
        let reply = api.get(&format!("{project_log}{suffix}"));
        column(&reply["audit_logs"], "entity_name")
    };
    assert_eq!(names(",result==Succeeded&offset=1&numberOfSamples=2"), ["a", "b"]);
    assert_eq!(names("&sortOrder=desc&limit=2"), ["=cmd", "c"]);
    assert_eq!(
        names(&format!("&sortBy=entity_name&at={before_refusal}")),
        ["a", "b", "c", "default"]
    );
    assert_eq!(api.get(&format!("{project_log}&limit=2"))["next"], 2);

    // A request must name a period.
    api.send(400, "GET /audit/log", Value::Null);

    // The apostrophe keeps a spreadsheet from running `=cmd`, and the export itself is recorded.
    let csv = as_text(&api.get(&format!("/audit/log/file?{ALL_TIME}&filterBy=result==Failed")));
    assert!(csv.starts_with("id,timestamp,") && csv.contains(",'=cmd,"), "{csv}");
    assert_eq!(column(&cluster.ask("history --action export"), "subject"), ["admin"]);
}
