//! The token route, `/api/v2/token`, follows OAuth 2.0 (RFC 6749).

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use crate::system::{cluster::Cluster, kinds::web, people::PASSWORD};

/// Posts the form, with HTTP Basic authentication unless `basic_credentials` is empty, and checks
/// the reply's headers. Returns an array of the status and either the error or the token's type.
fn request_token(cluster: &Cluster, basic_credentials: &str, form: &str) -> Value {
    let authorization = format!("Basic {}", STANDARD.encode(basic_credentials));
    let mut headers = vec![("content-type", "application/x-www-form-urlencoded")];
    if !basic_credentials.is_empty() {
        headers.push(("authorization", &authorization));
    }
    let url = format!("{}/api/v2/token", cluster.url());
    let mut response = web::send("POST", &url, &headers, form.as_bytes());

    assert_eq!(web::header(&response, "cache-control"), ["no-store"]);
    let challenges = web::header(&response, "www-authenticate");
    let asks_for_basic = challenges.iter().any(|challenge| challenge.starts_with("Basic"));
    assert_eq!(response.status() == 401, asks_for_basic);

    let body: Value = response.body_mut().read_json().unwrap();
    let outcome = body.get("error").unwrap_or(&body["token_type"]);
    json!([response.status().as_u16(), outcome])
}

#[test]
fn the_token_route_accepts_basic_authentication_ignores_unknown_fields_and_names_its_errors() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.user("ann", "", "");
    let robot = cluster.ask("service-account create robot");
    let id = robot["clientId"].as_str().unwrap();
    let secret = robot["clientSecret"].as_str().unwrap();

    // The RFC has clients URL-encode their id before they use it for Basic authentication.
    let basic = format!("{}:{secret}", id.replace('-', "%2D"));
    let client_grant = "grant_type=client_credentials";
    let password_grant = format!(
        "grant_type=password&client_id=any&username=ann&password={}",
        PASSWORD.replace(' ', "+")
    );
    for (credentials, form, expected) in [
        // Unknown fields and empty fields are ignored.
        (
            basic.as_str(),
            format!("{client_grant}&scope=openid&audience=x&client_secret="),
            json!([200, "Bearer"]),
        ),
        (
            "",
            format!("{client_grant}&client_id={id}&client_secret={secret}"),
            json!([200, "Bearer"]),
        ),
        ("", password_grant.clone(), json!([200, "Bearer"])),
        // The password or the secret is wrong or missing.
        ("", format!("{password_grant}x"), json!([400, "invalid_grant"])),
        (&format!("{id}:wrong"), client_grant.into(), json!([401, "invalid_client"])),
        ("", client_grant.into(), json!([401, "invalid_client"])),
        // The secret or the grant type is given twice, or the grant type is missing or unsupported.
        (&basic, format!("{client_grant}&client_secret={secret}"), json!([400, "invalid_request"])),
        (&basic, format!("{client_grant}&{client_grant}"), json!([400, "invalid_request"])),
        (&basic, String::new(), json!([400, "invalid_request"])),
        (&basic, "grant_type=authorization_code".into(), json!([400, "unsupported_grant_type"])),
    ] {
        assert_eq!(request_token(&cluster, credentials, &form), expected, "{credentials} {form}");
    }
}
