//! The console refuses requests that have no session or that come from another site.

use serde_json::json;
use ureq::{Body, http::Response};

use crate::system::{
    cluster::{Cluster, column},
    kinds::web,
    people::PASSWORD,
};

/// Returns the response's last `Set-Cookie` header.
fn cookie_set_by(response: &Response<Body>) -> Option<String> {
    web::header(response, "set-cookie").pop()
}

/// Returns the part of a `Set-Cookie` header that a browser sends back: the name and the value.
fn without_attributes(cookie: &str) -> &str {
    cookie.split(';').next().unwrap()
}

#[test]
fn a_link_signs_in_once_and_only_when_it_is_opened_directly() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let link = cluster.ask("console")["url"].as_str().unwrap().to_owned();
    assert_eq!(cookie_set_by(&web::get(&link, &[("sec-fetch-site", "cross-site")])), None);

    // Scripts cannot read the session's cookie, and the cookie does not hold the link's key.
    let cookie = cookie_set_by(&web::get(&link, &[])).unwrap();
    let link_key = link.split('=').nth(1).unwrap();
    assert!(cookie.contains("HttpOnly"), "{cookie}");
    assert!(cookie.contains("SameSite=Lax"), "{cookie}");
    assert!(!cookie.contains(link_key), "{cookie}");

    // The link does not work twice, and neither the administrator's key nor an empty one works.
    let with_admins_key = format!("{}/enter?key={}", cluster.url(), cluster.admin().config.seed);
    let with_empty_key = format!("{}/enter?key=", cluster.url());
    for invalid_link in [&link, &with_admins_key, &with_empty_key] {
        let response = web::get(invalid_link, &[]);
        assert_eq!(response.status(), 401);
        assert_eq!(cookie_set_by(&response), None);
    }

    // The cookie opens the console, whose content security policy allows only its own scripts.
    let mut page = web::get(&cluster.url(), &[("cookie", without_attributes(&cookie))]);
    assert!(page.body_mut().read_to_string().unwrap().contains("app.js"));
    let policy = web::header(&page, "content-security-policy").concat();
    assert!(policy.starts_with("default-src 'none'; script-src 'self';"), "{policy}");
    assert!(!policy.contains("unsafe"), "{policy}");
}

#[test]
fn a_request_without_a_session_or_from_another_origin_is_refused() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.user("editor", "editor", "account");
    let url = cluster.url();
    let sign_in = |origin: &str, next: &str| {
        let form = format!("user=editor&password={}&next={next}", PASSWORD.replace(' ', "+"));
        let headers = [("origin", origin), ("content-type", "application/x-www-form-urlencoded")];
        web::send("POST", &format!("{url}/sign-in"), &headers, form.as_bytes())
    };

    // Another site can neither sign a browser in nor be the target of the redirect afterwards.
    assert_eq!(cookie_set_by(&sign_in("http://other.example", "/")), None);
    for (next, expected) in
        [("/map?by=pool", "/map?by=pool"), ("//other.example", "/"), ("https://other.example", "/")]
    {
        assert_eq!(web::header(&sign_in(&url, next), "location"), [expected]);
    }

    // Each of the console's calls needs the cookie, the console's own origin, and a JSON body.
    let set_cookie = cookie_set_by(&sign_in(&url, "/")).unwrap();
    let cookie = without_attributes(&set_cookie);
    let workload_origin = url.replace("127.0.0.1", "lab.localhost");
    for (route, body) in [
        ("query", json!({"question": {"identity": {}}})),
        ("manifest", json!("kind: Project")),
        ("secret", json!("client")),
        ("command", json!({"actions": [{"applyProject": {"name": "made"}}]})),
    ] {
        // `status_with` leaves out a header whose value is empty.
        let status_with = |cookie: &str, origin: &str, content_type: &str| {
            let mut headers =
                vec![("cookie", cookie), ("origin", origin), ("content-type", content_type)];
            headers.retain(|(_, value)| !value.is_empty());
            let route_url = format!("{url}/console/{route}");
            web::send("POST", &route_url, &headers, body.to_string().as_bytes()).status().as_u16()
        };
        assert_eq!(status_with("", &url, "application/json"), 401, "{route}");
        for origin in ["", "null", &workload_origin] {
            assert_eq!(status_with(cookie, origin, "application/json"), 403, "{route}");
        }
        assert_eq!(status_with(cookie, &url, "text/plain"), 400, "{route}");
        assert_eq!(column(&cluster.ask("project list"), "name"), ["default"]);
        assert_eq!(status_with(cookie, &url, "application/json"), 200, "{route}");
    }

    // A call may be far larger than a sign-in, up to its own limit.
    let headers = [("cookie", cookie), ("origin", &url), ("content-type", "application/json")];
    let long_manifest = json!(format!("kind: Project\n{}", "# A comment.\n".repeat(10_000)));
    let body = long_manifest.to_string();
    let response = web::send("POST", &format!("{url}/console/manifest"), &headers, body.as_bytes());
    assert_eq!(response.status(), 200);

    // The REST API does not accept the cookie.
    assert_eq!(web::status(&format!("{url}/api/v1/nodes"), &[("cookie", cookie)]), 401);

    // Without a session, a page shows the sign-in form, which has no script and escapes the URL.
    let mut response = web::get(&format!("{url}/workloads?q=%22%3E&x='x'"), &[]);
    let page = response.body_mut().read_to_string().unwrap();
    assert!(page.contains("type=\"password\""), "{page}");
    assert!(!page.contains("<script") && !page.contains("'x'"), "{page}");
}
