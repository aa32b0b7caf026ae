//! A small HTTP client for tests of the gateway.

use std::{process::Command, time::Duration};

use serde_json::Value;
use ureq::{Body, http::Response};

use crate::system::cluster::Cluster;

/// Sends a request, and returns the response whatever its status. Redirects are not followed.
///
/// The request always goes to 127.0.0.1. The URL's host is only sent as the `Host` header, so a
/// workload's host name does not have to resolve.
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

/// Sends a GET request with [`send`].
pub fn get(url: &str, headers: &[(&str, &str)]) -> Response<Body> {
    send("GET", url, headers, b"")
}

/// Sends a GET request, and returns only the response's status code.
pub fn status(url: &str, headers: &[(&str, &str)]) -> u16 {
    get(url, headers).status().as_u16()
}

/// Asserts that the response's status is 200, and parses its body.
#[track_caller]
pub fn json(mut response: Response<Body>) -> Value {
    let body = response.body_mut().read_to_string().unwrap();
    assert_eq!(response.status(), 200, "{body}");
    serde_json::from_str(&body).unwrap()
}

/// Returns every value that the response has for this header.
pub fn header(response: &Response<Body>, name: &str) -> Vec<String> {
    let values = response.headers().get_all(name);
    values.iter().map(|value| value.to_str().unwrap().to_owned()).collect()
}

/// Runs an `allot auth get-token` command, and returns the value for an `Authorization` header.
pub fn bearer(mut get_token: Command) -> String {
    let token = String::from_utf8(get_token.output().unwrap().stdout).unwrap();
    format!("Bearer {}", token.trim())
}

impl Cluster {
    /// Returns the value for an `Authorization` header that signs in as the administrator.
    pub fn bearer(&self) -> String {
        bearer(self.command("auth get-token"))
    }
}
