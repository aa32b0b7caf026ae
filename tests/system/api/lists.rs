//! The query parameters that every list accepts: filters, search, sorting, paging, and `at`, which
//! lists the objects as they were at a past moment.

use serde_json::{Value, json};

use super::{ALL_TIME, Api, start};
use crate::system::cluster::column;

/// Returns the names of the workloads that the query lists, separated by spaces.
fn workload_names(api: &Api, query: &str) -> String {
    let reply = api.get(&format!("/workloads?{query}"));
    column(&reply["workloads"], "name").join(" ")
}

#[test]
fn a_list_is_filtered_sorted_and_paged_by_any_field() {
    let (cluster, api) = start();
    let before_submissions = cluster.ask("status")["position"].take();
    // No node has 10 GPUs, so `a-fit` stays pending.
    for (name, gpus) in [("b-fit", 2), ("a-fit", 10), ("c-test", 1)] {
        let spec = json!({"image": format!("{name}:1"), "compute": {"gpuDevicesRequest": gpus}});
        api.submit("trainings", name, spec);
    }

    // In these queries, `%3E` is `>`, `%3C` is `<`, and `%5E` is `^`.
    for (query, expected) in [
        ("", "b-fit a-fit c-test"),
        ("sortBy=name", "a-fit b-fit c-test"),
        ("sortBy=requestedGPU&sortOrder=desc", "a-fit b-fit c-test"),
        ("sortBy=allocatedResources.gpu&offset=1&limit=1", "c-test"),
        ("filterBy=requestedGPU%3E=2,name!=b-fit", "a-fit"),
        ("filterBy=name=$fit&filterBy=name=%5Eb", "b-fit"),
        ("filterBy=name==a-fit,name==c-test", "a-fit c-test"),
        ("filterBy=phase==Pending", "a-fit"),
        ("filterBy=images!@fit", "c-test"),
        ("filterBy=createdAt%3C=2021-01-01T00:00:00Z", ""),
        ("filterBy=projectId==999999", ""),
        ("search=TEST", "c-test"),
        (&format!("at={before_submissions}"), ""),
    ] {
        assert_eq!(workload_names(&api, query), expected, "{query}");
    }

    // A filter's field can be a label whose key has dots, or can be inside an array.
    cluster.ask("node label node-2 example.com/rack=b");
    let reply = api.get("/nodes?filterBy=labels.example.com/rack==b");
    assert_eq!(column(&reply["nodes"], "name"), ["node-2"]);
    cluster.ask("project create vision --gpu-quota 2");
    let reply = api.get("/org-unit/projects?filterBy=resources.gpu.deserved==2");
    assert_eq!(column(&reply["projects"], "name"), ["vision"]);

    let next_offset = |query| api.get(&format!("/workloads?{query}"))["next"].take();
    assert_eq!(next_offset("limit=2"), json!(2));
    assert_eq!(next_offset("limit=2&offset=2"), Value::Null);

    for invalid_query in [
        "limit=1001",
        "offset=-1",
        "sortBy=colour",
        "filterBy=colour==red",
        "filterBy=name",
        "sortBy=allocatedResources.colour",
        "at=soon",
        "deleted=true",
    ] {
        api.send(400, &format!("GET /workloads?{invalid_query}"), Value::Null);
    }
}

#[test]
fn names_are_compared_as_text_and_ids_as_numbers() {
    let (_cluster, api) = start();
    for name in ["7", "007", "1e3", "1000"] {
        api.submit("trainings", name, json!({"image": "t:1"}));
    }
    for (query, expected) in [
        ("filterBy=name==007", "007"),
        ("filterBy=name!=1e3", "7 007 1000"),
        ("filterBy=name%3E=2", "7"),
        ("sortBy=name", "007 1000 1e3 7"),
        ("sortBy=id&sortOrder=desc", "1000 1e3 007 7"),
    ] {
        assert_eq!(workload_names(&api, query), expected, "{query}");
    }
}

#[test]
fn every_list_in_the_openapi_document_accepts_the_common_parameters() {
    let (cluster, api) = start();
    let workload_id = api.submit("trainings", "w", json!({"image": "t:1"}));
    let position = cluster.ask("status")["position"].take();
    let document = api.get("/api/openapi.json");
    let cluster_id = api.default_project().cluster_id;

    let mut list_paths = Vec::new();
    for (path, operations) in document["paths"].as_object().unwrap() {
        if operations["get"]["parameters"].to_string().contains("offset") {
            list_paths.push(path);
        }
    }
    assert!(list_paths.len() > 30);

    for path in list_paths {
        let id = if path.contains("clusters") { &cluster_id } else { &workload_id };
        let path = path.replace("{id}", id);
        // The audit log requires a period.
        let period = if path.contains("audit") { ALL_TIME } else { "" };
        api.get(&format!("{path}?offset=0&limit=1&sortOrder=desc&search=a&at={position}&{period}"));
    }
}
