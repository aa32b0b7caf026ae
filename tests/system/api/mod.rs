//! Tests of the REST API, which call it as Run:ai's clients do.

mod access;
mod assets;
mod edits;
mod guards;
mod lists;
mod monitoring;
mod oauth;
mod organization;
mod usage;
mod workloads;

use serde_json::{Value, json};

use super::{
    cluster::{Cluster, wait_for},
    kinds::web,
};

/// Query parameters for a period that includes everything that happens in a test.
const ALL_TIME: &str = "start=2020-01-01T00:00:00Z&end=2100-01-01T00:00:00Z";

/// A client of one cluster's REST API, which sends every request as the same caller.
///
/// Its methods take a request line, such as `"POST /users"`. The path is relative to `/api/v1`,
/// unless it starts with `/api`, `/metrics`, `/readyz` or `/healthz`. A request that the rate limit
/// refuses is sent again until it is admitted.
pub struct Api {
    url: String,
    authorization: String,
}

/// The ids by which requests refer to a project and to its cluster.
struct ProjectIds {
    project_id: String,
    cluster_id: String,
}

impl Api {
    /// `authorization` is the whole value of the `Authorization` header, such as
    /// [`Cluster::bearer`] returns. It is empty for a caller who has not signed in.
    pub fn new(cluster: &Cluster, authorization: String) -> Self {
        Self { url: cluster.url(), authorization }
    }

    /// Sends the body as it is, and returns the reply's status and text.
    fn try_send_text(&self, line: &str, body: &str) -> (u16, String) {
        let (method, path) = line.split_once(' ').unwrap();
        let roots = ["/api", "/metrics", "/readyz", "/healthz"];
        let is_absolute = roots.iter().any(|root| path.starts_with(root));
        let prefix = if is_absolute { "" } else { "/api/v1" };
        let url = format!("{}{prefix}{path}", self.url);
        let headers = [("authorization", self.authorization.as_str())];
        wait_for("the rate limit to admit a request", || {
            let mut response = web::send(method, &url, &headers, body.as_bytes());
            let status = response.status().as_u16();
            if status == 429 {
                return None;
            }
            Some((status, response.body_mut().read_to_string().unwrap()))
        })
    }

    /// Sends a JSON body, or no body if it is null, and returns the reply's status and body. A
    /// reply that is not JSON is returned as a JSON string.
    fn try_send(&self, line: &str, body: &Value) -> (u16, Value) {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let (status, text) = self.try_send_text(line, &body);
        (status, serde_json::from_str(&text).unwrap_or(text.into()))
    }

    /// Sends a request, asserts the reply's status, and returns its body.
    #[track_caller]
    pub fn send(&self, expected_status: u16, line: &str, body: Value) -> Value {
        let (status, reply) = self.try_send(line, &body);
        assert_eq!(status, expected_status, "{line}: {reply}");
        reply
    }

    /// Sends a `GET` request, asserts that the status is 200, and returns the reply's body.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.send(200, &format!("GET {path}"), Value::Null)
    }

    /// Looks up the project `default`.
    fn default_project(&self) -> ProjectIds {
        let project = &self.get("/org-unit/projects?filterBy=name==default")["projects"][0];
        ProjectIds {
            project_id: as_text(&project["id"]),
            cluster_id: as_text(&project["clusterId"]),
        }
    }

    /// Submits a workload to the project `default`, and returns its id. `collection` is the
    /// workload's kind as it is written in paths, such as `trainings`.
    #[track_caller]
    fn submit(&self, collection: &str, name: &str, spec: Value) -> String {
        let ProjectIds { project_id, cluster_id } = self.default_project();
        let body =
            json!({"name": name, "projectId": project_id, "clusterId": cluster_id, "spec": spec});
        let reply = self.send(202, &format!("POST /workloads/{collection}"), body);
        as_text(&reply["workloadId"])
    }
}

/// Returns a JSON string without its quotes, or a whole number's digits. An id can be either.
#[track_caller]
fn as_text(value: &Value) -> String {
    match value.as_str() {
        Some(text) => text.to_owned(),
        None => value.as_u64().unwrap().to_string(),
    }
}

/// Starts a cluster of two hollow nodes (simulated nodes that start no processes) with four GPUs
/// each, and a client for its administrator.
fn start() -> (Cluster, Api) {
    let cluster = Cluster::start("--nodes 2 --gpus 4 --hollow");
    let api = Api::new(&cluster, cluster.bearer());
    (cluster, api)
}
