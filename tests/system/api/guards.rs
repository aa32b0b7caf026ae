//! Every route in the OpenAPI document, for a stranger, for someone without a role, and for a viewer.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Api, access::ALWAYS, id, start};
use crate::system::{
    cluster::Cluster,
    kinds::web::{self, bearer},
};

/// By the path of a collection: the body that creates one of its objects, and the id of one that exists.
fn furnish(cluster: &Cluster, api: &Api) -> BTreeMap<String, (Value, String)> {
    let ([project, home], mut all) = (api.home(), BTreeMap::new());
    let mut add = |path: &str, body: Value| {
        let (status, made) = api.try_send(
            &format!("POST {path}"),
            &serde_json::from_str(&body.to_string().replace("NAME", &format!("n{}", all.len())))
                .unwrap(),
        );
        assert!(status < 300, "{path}: {made}");
        let own = [&made["id"], &made["uuid"], &made["workloadId"], &made["meta"]["id"]]
            .into_iter()
            .find(|own| !own.is_null())
            .map(id)
            .unwrap();
        all.insert(
            path.to_owned(),
            (serde_json::from_str(&body.to_string().replace("NAME", "another")).unwrap(), own),
        );
    };
    let workload = |spec| json!({"name": "NAME", "projectId": project, "spec": spec});
    add("/clusters", json!({"name": "NAME"}));
    add(
        "/node-pools",
        json!({"name": "NAME", "clusterId": home, "labelKey": "k", "labelValue": "NAME"}),
    );
    add("/network-topologies", json!({"name": "NAME", "clusterId": home, "levels": ["rack"]}));
    add("/org-unit/departments", json!({"name": "NAME", "clusterId": home}));
    add("/org-unit/projects", json!({"name": "NAME", "clusterId": home}));
    add("/users", json!({"email": "NAME@example.com"}));
    add("/service-accounts", json!({"name": "NAME"}));
    add("/access-keys", json!({"name": "NAME"}));
    add(
        "/authorization/access-rules",
        json!({"subjectId": "NAME", "subjectType": "group", "roleId": 1, "scopeId": "1", "scopeType": "tenant"}),
    );
    add("/workloads/trainings", workload(json!({"image": "t:1"})));
    add("/workloads/workspaces", workload(json!({"image": "t:1"})));
    add("/workloads/distributed", workload(json!({"image": "t:1", "numWorkers": 1})));
    add(
        "/workloads/inferences",
        workload(json!({"image": "t:1", "servingPort": {"container": 80}})),
    );
    add("/workloads/distributed-inferences", workload(json!({"leader": {"image": "t:1"}})));
    add(
        "/api/v2/workloads",
        json!({"metadata": {"projectId": project}, "manifest": {"kind": "Training", "name": "NAME", "spec": {"image": "t:1"}}}),
    );
    let templates = ["trainings", "workspaces", "distributed", "inferences"]
        .map(|kind| format!("/workload-templates/{kind}"));
    let assets = [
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
    ];
    for (path, spec) in
        assets.into_iter().chain(templates.iter().map(|path| (&path[..], json!({"image": "t:1"}))))
    {
        add(path, json!({"meta": {"name": "NAME", "scope": "tenant"}, "spec": spec}));
    }
    for kind in ["Training", "Workspace", "Distributed", "Inference"] {
        cluster.apply(&format!(
            "{{kind: Policy, scope: account, workloadKind: {kind}, rules: {{backoffLimit: {{max: 9}}}}}}"
        ));
    }
    for (path, like) in [
        ("/workloads", "/workloads/trainings"),
        ("/workload-templates", "/workload-templates/trainings"),
    ] {
        all.insert(path.into(), all[like].clone());
    }
    all.insert("/nodes".into(), (Value::Null, id(&api.get("/nodes")["nodes"][0]["id"])));
    all.insert("/authorization/roles".into(), (Value::Null, "1".into()));
    all
}

/// One that an administrator's would be accepted.
fn request(
    api: &Api,
    known: &BTreeMap<String, (Value, String)>,
    method: &str,
    path: &str,
) -> (String, Value) {
    let (collection, rest) = path.split_once("/{id}").unwrap_or((path, ""));
    let (new, own) = known.get(collection).cloned().unwrap_or_default();
    let body = match (method, rest) {
        ("GET" | "DELETE", _) | (_, "/suspend" | "/resume" | "/secret" | "/password") => {
            Value::Null
        }
        _ if path.contains("/policy/") => json!({"meta": {"scope": "tenant"}, "policy": {}}),
        _ if path.ends_with("/batch") => {
            json!({"ids": [known["/authorization/access-rules"].1], "action": "delete"})
        }
        _ if path.ends_with("/batch-create") => {
            json!({"payload": {"roleId": 1, "subjects": [{"subjectId": "g", "subjectType": "group"}], "scopes": [{"scopeId": "1", "scopeType": "tenant"}]}})
        }
        ("POST", _) => new,
        (_, "/resources") => json!([{"gpu": {"deserved": 0}}]),
        _ if new["meta"].is_object() => {
            json!({"meta": {"name": api.get(&format!("{collection}/{own}"))["meta"]["name"]}, "spec": new["spec"]})
        }
        _ if collection == "/service-accounts" => json!({"enabled": true}),
        _ if collection == "/workloads/inferences" => {
            json!({"spec": {"autoscaling": {"minReplicas": 1}}})
        }
        _ => json!({}),
    };
    let query = match path {
        _ if path.starts_with("/audit") => ALWAYS,
        _ if path.ends_with("/metrics") && path.contains("{id}") => {
            &format!("metricType=GPU_ALLOCATION&{ALWAYS}")
        }
        "/nodes/telemetry" => "telemetryType=TOTAL_GPUS",
        _ if path.ends_with("/telemetry") => "telemetryType=GPU_ALLOCATION",
        _ if path.contains("/policy/") && body.is_null() && !path.ends_with("count") => {
            "scope=tenant"
        }
        _ => "",
    };
    (
        format!(
            "{method} {}?{query}",
            path.replace("{podId}", "{id}-0-1")
                .replace("{id}", &own)
                .replace("{nodepoolName}", "default")
        ),
        body,
    )
}

#[test]
fn every_route_refuses_those_who_may_not_and_serves_an_administrator() {
    let (cluster, api) = start();
    let (known, document) = (furnish(&cluster, &api), api.get("/api/openapi.json"));
    let as_robot = |name, role, scope| {
        Api::new(&cluster, bearer(cluster.robot(name, role, scope).command("auth get-token")))
    };
    let (stranger, nobody, viewer) = (
        Api::new(&cluster, String::new()),
        as_robot("nobody", "", ""),
        as_robot("viewer", "viewer", "account"),
    );
    let operations = document["paths"].as_object().unwrap().iter().flat_map(|(path, own)| {
        let guarded = own
            .as_object()
            .unwrap()
            .iter()
            .filter(|(_, operation)| operation["security"].is_null());
        guarded.map(move |(method, _)| {
            (method.to_uppercase(), path.strip_prefix("/api/v1").unwrap_or(path))
        })
    });
    let mut operations: Vec<_> = operations.collect();
    operations.sort_by_key(|(method, path)| {
        (method == "DELETE" || path.ends_with("/batch"), path.ends_with("/batch"))
    });
    assert!(operations.len() > 190);

    // What a caller may always ask for, and is then shown only their own part of.
    let own_part = ["/access-keys", "/authorization/me/", "/asset/credentials", "/audit/log"];
    for (method, path) in operations {
        let (line, body) = request(&api, &known, &method, path);
        stranger.send(401, &line, body.clone());
        let (status, reply) = nobody.try_send(&line, &body);
        if method == "GET"
            && !path.contains("{id}")
            && own_part.iter().any(|own| path.starts_with(own))
        {
            let text = reply.as_str().map_or_else(|| reply.to_string(), str::to_owned);
            let is_furnished = |word: &str| {
                word.strip_prefix('n').is_some_and(|number| number.parse::<u8>().is_ok())
            };
            let shows_others = text.split(['"', ',', '@', ' ']).any(is_furnished)
                || reply["count"].as_u64() > Some(0);
            assert!(status == 200 && !shows_others, "{line}: {reply}");
        } else {
            assert!([403, 404].contains(&status), "{line} without a role: {status} {reply}");
        }
        if method != "GET" {
            let (status, reply) = viewer.try_send(&line, &body);
            assert!([403, 404].contains(&status), "{line} as a viewer: {status} {reply}");
        }
        let (status, reply) = api.try_send(&line, &body);
        let is_second = (method == "POST" && status == 409) || path.ends_with("/batch");
        assert!(status < 300 || is_second, "{line} as an administrator: {status} {reply}");
    }
}

#[test]
fn a_flood_of_requests_is_told_to_slow_down() {
    let (cluster, api) = start();
    let (url, headers) =
        (format!("{}/api/v1/nodes?colour=red", cluster.url()), [("authorization", &api.token[..])]);
    let refused = std::iter::repeat_with(|| web::get(&url, &headers))
        .take(100_000)
        .find(|own| own.status() != 400)
        .unwrap();
    assert_eq!(
        (refused.status().as_u16(), web::header(&refused, "retry-after")),
        (429, vec!["1".into()])
    );
}
