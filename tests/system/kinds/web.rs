//! Requests to the gateway, whatever host they name.

use std::time::Duration;

use serde_json::Value;
use ureq::{Body, http::Response};

use crate::system::cluster::Cluster;

pub fn send(method: &str, url: &str, headers: &[(&str, &str)], body: &[u8]) -> Response<Body> {
    let mut url = url::Url::parse(url).unwrap();
    let mut request = ureq::http::Request::builder().method(method).header("host", url.authority());
    url.set_host(Some("127.0.0.1")).unwrap();
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    let agent = allot_client::http::agent_for(url.as_str(), Duration::from_secs(120));
    let request = agent.configure_request(request.uri(url.as_str()).body(body).unwrap());
    agent.run(request.max_redirects(0).http_status_as_error(false).build()).unwrap()
}

pub fn get(url: &str, headers: &[(&str, &str)]) -> Response<Body> {
    send("GET", url, headers, b"")
}

pub fn status(url: &str, headers: &[(&str, &str)]) -> u16 {
    get(url, headers).status().as_u16()
}

#[track_caller]
pub fn json(mut response: Response<Body>) -> Value {
    let body = response.body_mut().read_to_string().unwrap();
    assert_eq!(response.status(), 200, "{body}");
    serde_json::from_str(&body).unwrap()
}

pub fn header(response: &Response<Body>, name: &str) -> Vec<String> {
    response
        .headers()
        .get_all(name)
        .iter()
        .map(|value| value.to_str().unwrap().to_owned())
        .collect()
}

/// As the value of `Authorization`.
pub fn bearer(mut get_token: std::process::Command) -> String {
    format!("Bearer {}", String::from_utf8(get_token.output().unwrap().stdout).unwrap().trim())
}

impl Cluster {
    pub fn bearer(&self) -> String {
        bearer(self.command("auth get-token"))
    }
}
