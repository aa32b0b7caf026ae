//! What keeps strangers and other sites out.

use serde_json::json;

use crate::system::{
    cluster::{Cluster, column},
    kinds::web,
    people::PASSWORD,
};

fn cookie_of(response: &ureq::http::Response<ureq::Body>) -> Option<String> {
    web::header(response, "set-cookie").pop()
}

#[test]
fn a_link_signs_in_once_and_only_when_it_is_opened_directly() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let link = cluster.ask("console")["url"].as_str().unwrap().to_owned();
    assert_eq!(cookie_of(&web::get(&link, &[("sec-fetch-site", "cross-site")])), None);
    let cookie = cookie_of(&web::get(&link, &[])).unwrap();
    assert!(
        cookie.contains("HttpOnly")
            && cookie.contains("SameSite=Lax")
            && !cookie.contains(link.split('=').nth(1).unwrap()),
        "{cookie}"
    );
    let own_key = format!("{}/enter?key={}", cluster.url(), cluster.admin().config.seed);
    for spent in [&link, &own_key, &format!("{}/enter?key=", cluster.url())] {
        let response = web::get(spent, &[]);
        assert_eq!((response.status().as_u16(), cookie_of(&response)), (401, None));
    }
    let mut page = web::get(&cluster.url(), &[("cookie", cookie.split(';').next().unwrap())]);
    assert!(page.body_mut().read_to_string().unwrap().contains("app.js"));
    let policy = web::header(&page, "content-security-policy").concat();
    assert!(
        policy.starts_with("default-src 'none'; script-src 'self';") && !policy.contains("unsafe"),
        "{policy}"
    );
}

#[test]
fn nothing_is_done_without_a_session_or_for_another_origin() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.user("editor", "editor", "account");
    let url = cluster.url();
    let sign_in = |origin: &str, next: &str| {
        let form = format!("user=editor&password={}&next={next}", PASSWORD.replace(' ', "+"));
        web::send(
            "POST",
            &format!("{url}/sign-in"),
            &[("origin", origin), ("content-type", "application/x-www-form-urlencoded")],
            form.as_bytes(),
        )
    };
    assert_eq!(cookie_of(&sign_in("http://other.example", "/")), None);
    for (next, expected) in
        [("/map?by=pool", "/map?by=pool"), ("//other.example", "/"), ("https://other.example", "/")]
    {
        assert_eq!(web::header(&sign_in(&url, next), "location"), [expected]);
    }

    let cookie = cookie_of(&sign_in(&url, "/")).unwrap().split(';').next().unwrap().to_owned();
    let create = json!({"actions": [{"applyProject": {"name": "made"}}]});
    let workloads_host = url.replace("127.0.0.1", "lab.localhost");
    for (route, body) in [
        ("query", json!({"question": {"identity": {}}})),
        ("manifest", json!("kind: Project")),
        ("secret", json!("client")),
        ("command", create),
    ] {
        let status = |cookie: &str, origin: &str, media: &str| {
            let headers: Vec<_> = [("cookie", cookie), ("origin", origin), ("content-type", media)]
                .into_iter()
                .filter(|(_, own)| !own.is_empty())
                .collect();
            web::send(
                "POST",
                &format!("{url}/console/{route}"),
                &headers,
                body.to_string().as_bytes(),
            )
            .status()
            .as_u16()
        };
        let refused =
            [("", &url[..]), (&cookie, ""), (&cookie, "null"), (&cookie, &workloads_host)]
                .map(|(cookie, origin)| status(cookie, origin, "application/json"));
        assert_eq!(
            (refused, status(&cookie, &url, "text/plain")),
            ([401, 403, 403, 403], 400),
            "{route}"
        );
        assert_eq!(column(&cluster.ask("project list"), "name"), ["default"]);
        assert_eq!(status(&cookie, &url, "application/json"), 200, "{route}");
    }
    assert_eq!(web::status(&format!("{url}/api/v1/nodes"), &[("cookie", &cookie)]), 401);

    let mut page = web::get(&format!("{url}/workloads?q=%22%3E&x='x'"), &[]);
    let page = page.body_mut().read_to_string().unwrap();
    assert!(
        page.contains("type=\"password\"") && !page.contains("<script") && !page.contains("'x'"),
        "{page}"
    );
}
