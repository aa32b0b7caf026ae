//! The REST API, as Run:ai's clients use it.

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

use super::{cluster::Cluster, kinds::web};

pub struct Api {
    url: String,
    token: String,
}

impl Api {
    pub fn new(cluster: &Cluster, token: String) -> Self {
        Self { url: cluster.url(), token }
    }

    /// `line` is a method and a path, which is beneath `/api/v1` unless it stands beside that. It waits out the rate limit.
    pub fn try_text(&self, line: &str, body: &str) -> (u16, String) {
        let (method, path) = line.split_once(' ').unwrap();
        let url = format!(
            "{}{}{path}",
            self.url,
            if ["/api", "/metrics", "/readyz", "/healthz"].iter().any(|own| path.starts_with(own)) {
                ""
            } else {
                "/api/v1"
            }
        );
        super::cluster::wait_for("a turn", || {
            let mut response =
                web::send(method, &url, &[("authorization", &self.token)], body.as_bytes());
            (response.status() != 429).then(|| {
                (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
            })
        })
    }

    pub fn try_send(&self, line: &str, body: &Value) -> (u16, Value) {
        let (status, text) =
            self.try_text(line, &if body.is_null() { String::new() } else { body.to_string() });
        (status, serde_json::from_str(&text).unwrap_or(text.into()))
    }

    #[track_caller]
    pub fn send(&self, status: u16, line: &str, body: Value) -> Value {
        let (got, reply) = self.try_send(line, &body);
        assert_eq!(got, status, "{line}: {reply}");
        reply
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.send(200, &format!("GET {path}"), Value::Null)
    }

    /// The ids of the project `default` and of its cluster.
    pub fn home(&self) -> [String; 2] {
        let project = &self.get("/org-unit/projects?filterBy=name==default")["projects"][0];
        [id(&project["id"]), id(&project["clusterId"])]
    }

    /// Returns its id.
    #[track_caller]
    pub fn submit(&self, kinds: &str, name: &str, spec: Value) -> String {
        let [project, cluster] = self.home();
        let body = json!({"name": name, "projectId": project, "clusterId": cluster, "spec": spec});
        id(&self.send(202, &format!("POST /workloads/{kinds}"), body)["workloadId"])
    }
}

#[track_caller]
pub fn id(value: &Value) -> String {
    value.as_str().map_or_else(|| value.as_u64().unwrap().to_string(), str::to_owned)
}

fn start() -> (Cluster, Api) {
    let cluster = Cluster::start("--nodes 2 --gpus 4 --hollow");
    let api = Api::new(&cluster, cluster.bearer());
    (cluster, api)
}
