//! The token route, as RFC 6749 describes it.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use crate::system::{cluster::Cluster, kinds::web, people::PASSWORD};

#[test]
fn the_token_route_takes_basic_ignores_what_it_does_not_know_and_names_its_errors() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.user("ann", "", "");
    let robot = cluster.ask("service-account create robot");
    let [id, secret] = ["clientId", "clientSecret"].map(|field| robot[field].as_str().unwrap());
    let ask = |basic: &str, form: &str| {
        let authorization = format!("Basic {}", STANDARD.encode(basic));
        let headers = [
            ("content-type", "application/x-www-form-urlencoded"),
            ("authorization", &authorization),
        ];
        let headers = if basic.is_empty() { &headers[..1] } else { &headers };
        let mut response =
            web::send("POST", &format!("{}/api/v2/token", cluster.url()), headers, form.as_bytes());
        assert_eq!(web::header(&response, "cache-control"), ["no-store"]);
        let challenges = web::header(&response, "www-authenticate");
        assert_eq!(
            response.status() == 401,
            challenges.iter().any(|challenge| challenge.starts_with("Basic"))
        );
        let body: Value = response.body_mut().read_json().unwrap();
        json!([response.status().as_u16(), body.get("error").unwrap_or(&body["token_type"])])
    };
    let client = "grant_type=client_credentials";
    let basic = format!("{}:{secret}", id.replace('-', "%2D"));
    let password = format!(
        "grant_type=password&client_id=any&username=ann&password={}",
        PASSWORD.replace(' ', "+")
    );
    for (basic, form, expected) in [
        (
            basic.as_str(),
            format!("{client}&scope=openid&audience=x&client_secret="),
            json!([200, "Bearer"]),
        ),
        ("", format!("{client}&client_id={id}&client_secret={secret}"), json!([200, "Bearer"])),
        ("", password.clone(), json!([200, "Bearer"])),
        ("", format!("{password}x"), json!([400, "invalid_grant"])),
        (&format!("{id}:wrong"), client.into(), json!([401, "invalid_client"])),
        ("", client.into(), json!([401, "invalid_client"])),
        (&basic, format!("{client}&client_secret={secret}"), json!([400, "invalid_request"])),
        (&basic, format!("{client}&{client}"), json!([400, "invalid_request"])),
        (&basic, String::new(), json!([400, "invalid_request"])),
        (&basic, "grant_type=authorization_code".into(), json!([400, "unsupported_grant_type"])),
    ] {
        assert_eq!(ask(basic, &form), expected, "{basic} {form}");
    }
}
