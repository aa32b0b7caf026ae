//! Access control on every route of the REST API, and the rate limit.
//!
//! The main test takes its routes from the OpenAPI document, so it covers a new route at once. It
//! builds a valid request for each route, and sends it without a token, without a role, as a viewer
//! and as an administrator. The administrator's success shows that the others were refused for who
//! they are. If a new route needs an existing object or a particular body, add that to
//! `create_samples`, `body_for` or `query_for`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{ALL_TIME, Api, ProjectIds, as_text, start};
use crate::system::{
    cluster::Cluster,
    kinds::web::{self, bearer},
};

/// What is needed to build valid requests for the routes of one collection.
#[derive(Clone, Default)]
struct Sample {
    /// A body that creates one more object in the collection.
    creation_body: Value,
    /// The id of an object that exists.
    existing_id: String,
}

/// Samples by the path of their collection.
type Samples = BTreeMap<String, Sample>;

/// Returns the body with `name` in place of each `NAME`.
fn with_name(body: &Value, name: &str) -> Value {
    serde_json::from_str(&body.to_string().replace("NAME", name)).unwrap()
}

/// Returns whether the word is a name that `create_samples` gives: `n0`, `n1` and so on.
fn is_sample_name(word: &str) -> bool {
    word.strip_prefix('n').is_some_and(|number| number.parse::<u8>().is_ok())
}

/// Creates an object in each collection, and a policy for each kind of workload.
fn create_samples(cluster: &Cluster, api: &Api) -> Samples {
    let ProjectIds { project_id, cluster_id } = api.default_project();
    let mut samples = Samples::new();
    let mut create = |path: &str, body: Value| {
        let name = format!("n{}", samples.len());
        let (status, created) = api.try_send(&format!("POST {path}"), &with_name(&body, &name));
        assert!(status < 300, "{path}: {created}");
        // Collections differ in where their replies have the id.
        let ids =
            [&created["id"], &created["uuid"], &created["workloadId"], &created["meta"]["id"]];
        let id = ids.into_iter().find(|id| !id.is_null()).unwrap();
        let sample =
            Sample { creation_body: with_name(&body, "another"), existing_id: as_text(id) };
        samples.insert(path.to_owned(), sample);
    };

    create("/clusters", json!({"name": "NAME"}));
    create(
        "/node-pools",
        json!({"name": "NAME", "clusterId": cluster_id, "labelKey": "k", "labelValue": "NAME"}),
    );
    create(
        "/network-topologies",
        json!({"name": "NAME", "clusterId": cluster_id, "levels": ["rack"]}),
    );
    create("/org-unit/departments", json!({"name": "NAME", "clusterId": cluster_id}));
    create("/org-unit/projects", json!({"name": "NAME", "clusterId": cluster_id}));
    create("/users", json!({"email": "NAME@example.com"}));
    create("/service-accounts", json!({"name": "NAME"}));
    create("/access-keys", json!({"name": "NAME"}));
    create(
        "/authorization/access-rules",
        json!({
            "subjectId": "NAME",
            "subjectType": "group",
            "roleId": 1,
            "scopeId": "1",
            "scopeType": "tenant",
        }),
    );

    for (path, spec) in [
        ("/workloads/trainings", json!({"image": "t:1"})),
        ("/workloads/workspaces", json!({"image": "t:1"})),
        ("/workloads/distributed", json!({"image": "t:1", "numWorkers": 1})),
        ("/workloads/inferences", json!({"image": "t:1", "servingPort": {"container": 80}})),
        ("/workloads/distributed-inferences", json!({"leader": {"image": "t:1"}})),
    ] {
        create(path, json!({"name": "NAME", "projectId": project_id, "spec": spec}));
    }
    create(
        "/api/v2/workloads",
        json!({
            "metadata": {"projectId": project_id},
            "manifest": {"kind": "Training", "name": "NAME", "spec": {"image": "t:1"}},
        }),
    );

    for (path, spec) in [
        ("/asset/compute", json!({"gpuDevicesRequest": 1})),
        ("/asset/environment", json!({"image": "t:1"})),
        ("/asset/datasource/host-path", json!({"path": "/a", "mountPath": "/a"})),
        ("/asset/datasource/nfs", json!({"server": "s", "path": "/a", "mountPath": "/a"})),
        ("/asset/datasource/git", json!({"repository": "https://git.example/r.git", "path": "/a"})),
        ("/asset/datasource/s3", json!({"bucket": "b", "path": "/a"})),
        ("/asset/datasource/pvc", json!({"claimName": "c", "path": "/a"})),
        (
            "/asset/credentials/generic-secret",
            json!({"keyValuePairs": [{"key": "k", "value": "v"}]}),
        ),
        ("/asset/credentials/password", json!({"user": "u", "password": "p"})),
        (
            "/asset/credentials/docker-registry",
            json!({"user": "u", "password": "p", "url": "registry.example"}),
        ),
        ("/asset/credentials/access-key", json!({"accessKeyId": "a", "secretAccessKey": "s"})),
        ("/workload-templates/trainings", json!({"image": "t:1"})),
        ("/workload-templates/workspaces", json!({"image": "t:1"})),
        ("/workload-templates/distributed", json!({"image": "t:1"})),
        ("/workload-templates/inferences", json!({"image": "t:1"})),
    ] {
        create(path, json!({"meta": {"name": "NAME", "scope": "tenant"}, "spec": spec}));
    }

    for kind in ["Training", "Workspace", "Distributed", "Inference"] {
        cluster.apply(&format!(
            "{{kind: Policy, scope: account, workloadKind: {kind}, \
              rules: {{backoffLimit: {{max: 9}}}}}}"
        ));
    }

    // The routes that serve every kind are tried with a training and with a training's template.
    for (path, source) in [
        ("/workloads", "/workloads/trainings"),
        ("/workload-templates", "/workload-templates/trainings"),
    ] {
        samples.insert(path.into(), samples[source].clone());
    }

    // The cluster already has nodes and roles.
    let node_id = as_text(&api.get("/nodes")["nodes"][0]["id"]);
    for (path, existing_id) in [("/nodes", node_id), ("/authorization/roles", "1".into())] {
        samples.insert(path.into(), Sample { creation_body: Value::Null, existing_id });
    }
    samples
}

/// One operation of the OpenAPI document.
struct Route<'a> {
    method: String,
    /// The path without `/api/v1`. It still has its placeholders, such as `{id}`.
    path: &'a str,
}

impl Route<'_> {
    /// Splits the path into the collection before `/{id}` and whatever follows that.
    fn split_at_id(&self) -> (&str, &str) {
        self.path.split_once("/{id}").unwrap_or((self.path, ""))
    }

    fn is_batch_deletion(&self) -> bool {
        self.path.ends_with("/batch")
    }

    /// Returns whether any caller may use the route, and is then shown only what is theirs.
    fn lists_only_the_callers_objects(&self) -> bool {
        let prefixes = ["/access-keys", "/authorization/me/", "/asset/credentials", "/audit/log"];
        self.method == "GET"
            && !self.path.contains("{id}")
            && prefixes.iter().any(|prefix| self.path.starts_with(prefix))
    }
}

/// Returns the routes that require a token. Deletions come last, because the other routes need the
/// objects that they delete, and the batch deletion comes after the single ones.
fn protected_routes(document: &Value) -> Vec<Route<'_>> {
    let mut routes = Vec::new();
    for (path, operations) in document["paths"].as_object().unwrap() {
        let path = path.strip_prefix("/api/v1").unwrap_or(path);
        for (method, operation) in operations.as_object().unwrap() {
            // An operation without a `security` field has the document's default requirement.
            if operation["security"].is_null() {
                routes.push(Route { method: method.to_uppercase(), path });
            }
        }
    }
    routes.sort_by_key(|route| {
        let is_deletion = route.method == "DELETE" || route.is_batch_deletion();
        (is_deletion, route.is_batch_deletion())
    });
    routes
}

/// Returns the request line and the body of a request that would succeed for an administrator.
fn valid_request(admin: &Api, samples: &Samples, route: &Route<'_>) -> (String, Value) {
    let (collection, _) = route.split_at_id();
    // A route that has no sample, such as the audit log, needs no object.
    let sample = samples.get(collection).cloned().unwrap_or_default();
    let body = body_for(admin, samples, route, &sample);
    let query = query_for(route.path, &body);
    // A pod's id starts with its workload's id.
    let path = route
        .path
        .replace("{podId}", "{id}-0-1")
        .replace("{id}", &sample.existing_id)
        .replace("{nodepoolName}", "default");
    (format!("{} {path}?{query}", route.method), body)
}

/// Returns a valid body for the route, or null if it takes none.
fn body_for(admin: &Api, samples: &Samples, route: &Route<'_>, sample: &Sample) -> Value {
    let (collection, suffix) = route.split_at_id();
    let takes_no_body = matches!(route.method.as_str(), "GET" | "DELETE")
        || matches!(suffix, "/suspend" | "/resume" | "/secret" | "/password");
    if takes_no_body {
        Value::Null
    } else if route.path.contains("/policy/") {
        json!({"meta": {"scope": "tenant"}, "policy": {}})
    } else if route.is_batch_deletion() {
        json!({"ids": [samples["/authorization/access-rules"].existing_id], "action": "delete"})
    } else if route.path.ends_with("/batch-create") {
        json!({
            "payload": {
                "roleId": 1,
                "subjects": [{"subjectId": "g", "subjectType": "group"}],
                "scopes": [{"scopeId": "1", "scopeType": "tenant"}],
            },
        })
    } else if route.method == "POST" {
        sample.creation_body.clone()
    } else if suffix == "/resources" {
        json!([{"gpu": {"deserved": 0}}])
    } else if sample.creation_body["meta"].is_object() {
        // An update of an asset or a template repeats its name.
        let existing = admin.get(&format!("{collection}/{}", sample.existing_id));
        json!({"meta": {"name": existing["meta"]["name"]}, "spec": sample.creation_body["spec"]})
    } else if collection == "/service-accounts" {
        json!({"enabled": true})
    } else if collection == "/workloads/inferences" {
        json!({"spec": {"autoscaling": {"minReplicas": 1}}})
    } else {
        json!({})
    }
}

/// Returns the query parameters that the route requires.
fn query_for(path: &str, body: &Value) -> String {
    if path.starts_with("/audit") {
        ALL_TIME.into()
    } else if path.ends_with("/metrics") && path.contains("{id}") {
        format!("metricType=GPU_ALLOCATION&{ALL_TIME}")
    } else if path == "/nodes/telemetry" {
        "telemetryType=TOTAL_GPUS".into()
    } else if path.ends_with("/telemetry") {
        "telemetryType=GPU_ALLOCATION".into()
    } else if path.contains("/policy/") && body.is_null() && !path.ends_with("count") {
        "scope=tenant".into()
    } else {
        String::new()
    }
}

/// Returns whether the reply, which is JSON or CSV, names a sample or counts anything.
fn reveals_samples(reply: &Value) -> bool {
    let text = reply.as_str().map_or_else(|| reply.to_string(), str::to_owned);
    let names_a_sample = text.split(['"', ',', '@', ' ']).any(is_sample_name);
    names_a_sample || reply["count"].as_u64().is_some_and(|count| count > 0)
}

#[test]
fn every_route_refuses_callers_without_permission_and_serves_an_administrator() {
    let (cluster, admin) = start();
    let samples = create_samples(&cluster, &admin);
    let document = admin.get("/api/openapi.json");
    let service_account = |name, role, scope| {
        let robot = cluster.service_account(name, role, scope);
        Api::new(&cluster, bearer(robot.command("auth get-token")))
    };
    let anonymous = Api::new(&cluster, String::new());
    let without_role = service_account("nobody", "", "");
    let viewer = service_account("viewer", "viewer", "account");
    let routes = protected_routes(&document);
    assert!(routes.len() > 190);

    for route in routes {
        let (line, body) = valid_request(&admin, &samples, &route);
        anonymous.send(401, &line, body.clone());

        let (status, reply) = without_role.try_send(&line, &body);
        if route.lists_only_the_callers_objects() {
            assert!(status == 200 && !reveals_samples(&reply), "{line}: {reply}");
        } else {
            assert!([403, 404].contains(&status), "{line} without a role: {status} {reply}");
        }

        if route.method != "GET" {
            let (status, reply) = viewer.try_send(&line, &body);
            assert!([403, 404].contains(&status), "{line} as a viewer: {status} {reply}");
        }

        // An earlier route may have taken the name, or deleted the rule that the batch names.
        let (status, reply) = admin.try_send(&line, &body);
        let is_repetition = (route.method == "POST" && status == 409) || route.is_batch_deletion();
        assert!(status < 300 || is_repetition, "{line} as an administrator: {status} {reply}");
    }
}

#[test]
fn a_flood_of_requests_is_told_to_slow_down() {
    let (cluster, api) = start();
    // The unknown parameter makes each request fail with 400 until the rate limit is reached.
    let url = format!("{}/api/v1/nodes?colour=red", cluster.url());
    let headers = [("authorization", api.authorization.as_str())];
    let mut responses = std::iter::repeat_with(|| web::get(&url, &headers)).take(100_000);
    let limited = responses.find(|response| response.status() != 400).unwrap();
    assert_eq!(limited.status(), 429);
    assert_eq!(web::header(&limited, "retry-after"), ["1"]);
}
