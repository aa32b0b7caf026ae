//! A workspace's URL: who gets in, and what of Allot's reaches the workload.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
};

use serde_json::json;

use super::{
    python,
    web::{self, bearer, header},
};
use crate::system::{
    browser::{self, Browser},
    cluster::{Cluster, wait_until},
    people::Person,
    tools::all_work,
};

/// Returns its URL.
fn start(cluster: &Cluster, owner: &Person<'_>, name: &str, exposed: &str) -> String {
    owner.ask(&format!(
        "workspace submit {name} --preemptible --external-url {exposed} --readiness-probe 8888 -- {}",
        python("server.py")
    ));
    cluster.reach("Running", name)["url"].as_str().unwrap().to_owned()
}

/// As a browser would send it back.
fn cookie(person: &Person<'_>, name: &str) -> String {
    let entered =
        web::get(person.ask(&format!("workspace open {name}"))["url"].as_str().unwrap(), &[]);
    let [line] = header(&entered, "set-cookie").try_into().unwrap();
    assert!(
        header(&entered, "location") == ["/"]
            && line.contains("HttpOnly")
            && !line.contains("Domain"),
        "{line}"
    );
    line.split(';').next().unwrap().to_owned()
}

#[test]
fn only_the_owner_and_those_who_are_named_get_in() {
    let cluster = Cluster::start("--nodes 1 --trust ann");
    let [ann, bo, cy] =
        ["ann", "bo", "cy"].map(|name| cluster.robot(name, "ai-practitioner", "project/default"));
    let (url, other) = (
        start(&cluster, &ann, "lab", "container=8888,authusers=BO"),
        start(&cluster, &ann, "other", "8888"),
    );
    let with_token = |person: &Person<'_>| {
        web::status(&url, &[("authorization", &bearer(person.command("auth get-token")))])
    };
    assert_eq!([&ann, &bo, &cy].map(with_token), [200, 200, 403]);
    assert_eq!(
        [&ann, &bo, &cy].map(|person| web::status(&url, &[("cookie", &cookie(person, "lab"))])),
        [200, 200, 403]
    );
    assert_eq!(
        (web::status(&url, &[]), web::status(&url, &[("authorization", &cluster.bearer())])),
        (401, 403)
    );
    assert!(
        crate::system::cluster::column(&cluster.ask("history --action connect"), "subject")
            .contains(&"cy".to_owned())
    );

    // A cookie is for one workload, a ticket is no cookie, and a token must be signed.
    let (own, link) = (cookie(&ann, "lab"), ann.ask("workspace open lab")["url"].take());
    let ticket = link.as_str().unwrap().split(['=', '&']).nth(1).unwrap();
    assert_eq!(
        [
            web::status(&other, &[("cookie", &own)]),
            web::status(&url, &[("cookie", &format!("allot-visit={ticket}"))])
        ],
        [401; 2]
    );
    let token = bearer(ann.command("auth get-token"));
    let forged = format!(
        "{}.{}",
        token.rsplit_once('.').unwrap().0,
        cluster.bearer().rsplit_once('.').unwrap().1
    );
    assert_eq!(web::status(&url, &[("authorization", &forged)]), 401);

    let page = web::get(&format!("{url}tree?a=b"), &[("accept", "text/html")]);
    assert!(header(&page, "location")[0].starts_with(&format!("{}/visit?url=", cluster.url())));
    assert_eq!(web::status(&format!("{}/visit?url=http://example.com/", cluster.url()), &[]), 400);
    assert_eq!(
        header(
            &web::get(&link.as_str().unwrap().replace("path=%2F", "path=//example.com"), &[]),
            "location"
        ),
        ["/"]
    );

    ann.ask("workspace suspend lab");
    wait_until("it to say why not", || web::status(&url, &[("cookie", &own)]) == 503);
    ann.ask("workspace resume lab");
    wait_until("the same URL", || web::status(&url, &[("cookie", &own)]) == 200);
}

#[test]
fn nothing_of_allots_reaches_the_workload_and_no_other_site_rides_on_its_cookie() {
    let cluster = Cluster::start("--nodes 1 --trust ann");
    let ann = cluster.robot("ann", "ai-practitioner", "project/default");
    let (url, own) = (start(&cluster, &ann, "lab", "8888"), cookie(&ann, "lab"));
    let cookies = format!("theme=dark; {own}; allot-session=s; __Host-allot-session=s");
    let seen = web::json(web::get(
        &url,
        &[
            ("cookie", &cookies),
            ("authorization", &bearer(ann.command("auth get-token"))),
            ("x-forwarded-for", "192.0.2.1"),
        ],
    ))["headers"]
        .take();
    assert_eq!(
        (&seen["cookie"], &seen["authorization"], &seen["x-forwarded-for"]),
        (&json!("theme=dark"), &json!(null), &json!("127.0.0.1"))
    );
    assert_eq!(
        web::json(web::get(&url, &[("cookie", &own), ("authorization", "token its-own")]))["headers"]
            ["authorization"],
        "token its-own"
    );

    let setting = web::get(
        &format!("{url}?cookie=a%3D1&cookie=allot-visit%3Dx&cookie=b%3D1%3BDomain%3Dlocalhost"),
        &[("cookie", &own)],
    );
    assert_eq!(header(&setting, "set-cookie"), ["a=1"]);

    let from =
        |headers: &[(&str, &str)]| web::status(&url, &[headers, &[("cookie", &own)]].concat());
    assert_eq!(
        [
            from(&[("origin", url.trim_end_matches('/'))]),
            from(&[("sec-fetch-site", "cross-site"), ("sec-fetch-dest", "document")])
        ],
        [200; 2]
    );
    assert_eq!(
        [
            from(&[("origin", "http://other-8888-1.localhost")]),
            from(&[("origin", "null")]),
            from(&[("sec-fetch-site", "same-site"), ("sec-fetch-dest", "script")])
        ],
        [403; 3]
    );
}

#[test]
fn an_upgraded_connection_carries_both_ways_until_its_user_is_disabled() {
    let cluster = Cluster::start("--nodes 1 --trust ann");
    let ann = cluster.robot("ann", "ai-practitioner", "project/default");
    let url = url::Url::parse(&start(&cluster, &ann, "lab", "8888")).unwrap();
    let mut socket =
        BufReader::new(TcpStream::connect(("127.0.0.1", url.port().unwrap())).unwrap());
    let head = format!(
        "GET / HTTP/1.1\r\nHost: {}\r\nCookie: {}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
        url.authority(),
        cookie(&ann, "lab")
    );
    socket.get_mut().write_all(head.as_bytes()).unwrap();
    let head: Vec<_> =
        (&mut socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert!(head[0].contains("101") && head.contains(&"upgrade: websocket".to_owned()), "{head:?}");
    socket.get_mut().write_all(b"ping\n").unwrap();
    assert_eq!((&mut socket).lines().next().unwrap().unwrap(), "PING");
    cluster.ask("service-account disable ann");
    assert_eq!(socket.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_browser_is_signed_in_by_the_link_and_another_workloads_page_gets_nothing() {
    if !all_work("a workspace in a browser", &[browser::NEEDS]) {
        return;
    }
    let (cluster, browser) = (Cluster::start("--nodes 1 --trust ann"), Browser::start());
    let ann = cluster.robot("ann", "ai-practitioner", "project/default");
    let (url, _) = (start(&cluster, &ann, "lab", "8888"), start(&cluster, &ann, "other", "8888"));
    browser.open(&url);
    browser.wait_for_text("Sign in to open this workload");
    for name in ["lab", "other"] {
        browser.open(ann.ask(&format!("workspace open {name}"))["url"].as_str().unwrap());
        assert!(!browser.wait_for_text(&format!("{name}-0")).contains("allot-visit"));
    }
    browser.evaluate(&format!("document.body.appendChild(Object.assign(document.createElement('form'), {{method: 'post', action: '{url}'}})).submit()"));
    assert!(!browser.wait_for_text("\"code\"").contains("lab-0"));
}
