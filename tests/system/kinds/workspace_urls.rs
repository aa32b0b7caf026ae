//! A workspace's URL: who may open it, and which headers and cookies pass through the gateway.
//!
//! `allot workspace open` prints a link that contains a ticket. The gateway exchanges the ticket
//! for the cookie `allot-visit`, which admits the browser to that one workspace.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
};

use serde_json::Value;

use super::{
    python,
    web::{self, bearer, header},
};
use crate::system::{
    browser::{self, Browser},
    cluster::{Cluster, column, wait_until},
    people::Person,
    tools::can_run,
};

/// Submits a workspace that runs the test server, waits until it runs, and returns its URL.
fn start_workspace(
    cluster: &Cluster,
    owner: &Person<'_>,
    name: &str,
    external_url: &str,
) -> String {
    owner.ask(&format!(
        "workspace submit {name} --preemptible --external-url {external_url} \
         --readiness-probe 8888 -- {}",
        python("server.py")
    ));
    cluster.wait_for_phase("Running", name)["url"].as_str().unwrap().to_owned()
}

/// Returns the link that signs this person in to the workspace.
fn sign_in_link(person: &Person<'_>, name: &str) -> String {
    person.ask(&format!("workspace open {name}"))["url"].as_str().unwrap().to_owned()
}

/// Follows a sign-in link, and returns the cookie that it sets, as a browser would send it back.
fn sign_in_cookie(person: &Person<'_>, name: &str) -> String {
    let response = web::get(&sign_in_link(person, name), &[]);
    let [set_cookie] = header(&response, "set-cookie").try_into().unwrap();
    assert_eq!(header(&response, "location"), ["/"], "{set_cookie}");
    assert!(set_cookie.contains("HttpOnly"), "{set_cookie}");
    assert!(!set_cookie.contains("Domain"), "{set_cookie}");
    set_cookie.split(';').next().unwrap().to_owned()
}

#[test]
fn only_the_owner_and_the_authorized_users_can_open_a_workspace() {
    let cluster = Cluster::start("--nodes 1 --trust ann");
    let [ann, bo, cy] = ["ann", "bo", "cy"]
        .map(|name| cluster.service_account(name, "ai-practitioner", "project/default"));
    let url = start_workspace(&cluster, &ann, "lab", "container=8888,authusers=BO");
    let other_url = start_workspace(&cluster, &ann, "other", "8888");

    // Tokens and cookies admit the same people. The administrator is not among them.
    let status_with_token = |person: &Person<'_>| {
        web::status(&url, &[("authorization", &bearer(person.command("auth get-token")))])
    };
    let status_with_cookie =
        |person: &Person<'_>| web::status(&url, &[("cookie", &sign_in_cookie(person, "lab"))]);
    assert_eq!([&ann, &bo, &cy].map(status_with_token), [200, 200, 403]);
    assert_eq!([&ann, &bo, &cy].map(status_with_cookie), [200, 200, 403]);
    assert_eq!(web::status(&url, &[]), 401);
    assert_eq!(web::status(&url, &[("authorization", &cluster.bearer())]), 403);

    // The history records an attempt that was refused.
    let subjects = column(&cluster.ask("history --action connect"), "subject");
    assert!(subjects.contains(&"cy".to_owned()));

    // A cookie is valid for only one workload, and a link's ticket is not valid as a cookie.
    let cookie = sign_in_cookie(&ann, "lab");
    let link = sign_in_link(&ann, "lab");
    let ticket = link.split(['=', '&']).nth(1).unwrap();
    assert_eq!(web::status(&other_url, &[("cookie", &cookie)]), 401);
    assert_eq!(web::status(&url, &[("cookie", &format!("allot-visit={ticket}"))]), 401);

    // A token is not valid with another token's signature.
    let ann_token = bearer(ann.command("auth get-token"));
    let admin_token = cluster.bearer();
    let (ann_claims, _) = ann_token.rsplit_once('.').unwrap();
    let (_, admin_signature) = admin_token.rsplit_once('.').unwrap();
    let forged_token = format!("{ann_claims}.{admin_signature}");
    assert_eq!(web::status(&url, &[("authorization", &forged_token)]), 401);

    // A browser without a cookie is sent to sign in. Neither step redirects to a foreign site.
    let page = web::get(&format!("{url}tree?a=b"), &[("accept", "text/html")]);
    assert!(header(&page, "location")[0].starts_with(&format!("{}/visit?url=", cluster.url())));
    assert_eq!(web::status(&format!("{}/visit?url=http://example.com/", cluster.url()), &[]), 400);
    let tampered_link = link.replace("path=%2F", "path=//example.com");
    assert_eq!(header(&web::get(&tampered_link, &[]), "location"), ["/"]);

    // The URL and the cookie stay valid across a suspension.
    ann.ask("workspace suspend lab");
    wait_until("the URL to be unavailable", || web::status(&url, &[("cookie", &cookie)]) == 503);
    ann.ask("workspace resume lab");
    wait_until("the same URL to work", || web::status(&url, &[("cookie", &cookie)]) == 200);
}

#[test]
fn allots_credentials_never_reach_the_workload_and_other_sites_cannot_use_its_cookie() {
    let cluster = Cluster::start("--nodes 1 --trust ann");
    let ann = cluster.service_account("ann", "ai-practitioner", "project/default");
    let url = start_workspace(&cluster, &ann, "lab", "8888");
    let cookie = sign_in_cookie(&ann, "lab");
    let headers_received =
        |sent: &[(&str, &str)]| web::json(web::get(&url, sent))["headers"].take();

    // The gateway removes Allot's cookies and token, and replaces a claimed client address.
    let cookies = format!("theme=dark; {cookie}; allot-session=s; __Host-allot-session=s");
    let received = headers_received(&[
        ("cookie", &cookies),
        ("authorization", &bearer(ann.command("auth get-token"))),
        ("x-forwarded-for", "192.0.2.1"),
    ]);
    assert_eq!(received["cookie"], "theme=dark");
    assert_eq!(received["authorization"], Value::Null);
    assert_eq!(received["x-forwarded-for"], "127.0.0.1");

    // The gateway passes on an `Authorization` header that is meant for the workload.
    let received = headers_received(&[("cookie", &cookie), ("authorization", "token its-own")]);
    assert_eq!(received["authorization"], "token its-own");

    // The workload may set cookies, but neither Allot's cookie nor one for a whole domain.
    let response = web::get(
        &format!("{url}?cookie=a%3D1&cookie=allot-visit%3Dx&cookie=b%3D1%3BDomain%3Dlocalhost"),
        &[("cookie", &cookie)],
    );
    assert_eq!(header(&response, "set-cookie"), ["a=1"]);

    // The cookie is accepted for the workspace's own pages and for a link that is followed from
    // elsewhere, but not for a request that another site makes.
    let status_with =
        |headers: &[(&str, &str)]| web::status(&url, &[headers, &[("cookie", &cookie)]].concat());
    assert_eq!(status_with(&[("origin", url.trim_end_matches('/'))]), 200);
    assert_eq!(
        status_with(&[("sec-fetch-site", "cross-site"), ("sec-fetch-dest", "document")]),
        200
    );
    assert_eq!(status_with(&[("origin", "http://other-8888-1.localhost")]), 403);
    assert_eq!(status_with(&[("origin", "null")]), 403);
    assert_eq!(status_with(&[("sec-fetch-site", "same-site"), ("sec-fetch-dest", "script")]), 403);
}

#[test]
fn an_upgraded_connection_carries_data_both_ways_until_its_user_is_disabled() {
    let cluster = Cluster::start("--nodes 1 --trust ann");
    let ann = cluster.service_account("ann", "ai-practitioner", "project/default");
    let url = url::Url::parse(&start_workspace(&cluster, &ann, "lab", "8888")).unwrap();
    let mut socket =
        BufReader::new(TcpStream::connect(("127.0.0.1", url.port().unwrap())).unwrap());

    let request = format!(
        "GET / HTTP/1.1\r\nHost: {}\r\nCookie: {}\r\n\
         Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
        url.authority(),
        sign_in_cookie(&ann, "lab")
    );
    socket.get_mut().write_all(request.as_bytes()).unwrap();
    let response_head: Vec<_> =
        (&mut socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert!(response_head[0].contains("101"), "{response_head:?}");
    assert!(response_head.contains(&"upgrade: websocket".to_owned()), "{response_head:?}");

    // The test server echoes each line in capitals.
    socket.get_mut().write_all(b"ping\n").unwrap();
    assert_eq!((&mut socket).lines().next().unwrap().unwrap(), "PING");

    cluster.ask("service-account disable ann");
    assert_eq!(socket.read(&mut [0]).unwrap(), 0, "the connection must be closed");
}

#[test]
fn a_browser_is_signed_in_by_the_link_and_another_workloads_page_gets_nothing() {
    if !can_run("a workspace in a browser", &[browser::NEEDS]) {
        return;
    }
    let cluster = Cluster::start("--nodes 1 --trust ann");
    let browser = Browser::start();
    let ann = cluster.service_account("ann", "ai-practitioner", "project/default");
    let url = start_workspace(&cluster, &ann, "lab", "8888");
    start_workspace(&cluster, &ann, "other", "8888");

    browser.open(&url);
    browser.wait_for_text("Sign in to open this workload");

    // Each page shows the headers that its workload received.
    for name in ["lab", "other"] {
        browser.open(&sign_in_link(&ann, name));
        let page = browser.wait_for_text(&format!("{name}-0"));
        assert!(!page.contains("allot-visit"));
    }

    // The page of `other` posts a form to `lab`, and gets an error instead of that pod's reply.
    browser.evaluate(&format!(
        "document.body.appendChild(Object.assign(document.createElement('form'), \
         {{method: 'post', action: '{url}'}})).submit()"
    ));
    let page = browser.wait_for_text("\"code\"");
    assert!(!page.contains("lab-0"));
}
