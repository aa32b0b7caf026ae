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

/// The gateway normally requests just one page over the bus. With a filter that only the gateway
/// can apply, such as `name!=x`, it fetches the whole list and does the paging itself.
#[test]
fn a_page_that_the_bus_cuts_out_equals_the_page_of_the_whole_list() {
    let (cluster, api) = start();
    cluster.apply("{kind: Cluster, name: east}");
    cluster.ask("project create far --cluster east");
    cluster.ask("project create other");
    for place in ["-p default", "-p other", "-p far --cluster east"] {
        for name in ["a", "b", "c"] {
            cluster.ask(&format!("training submit {name} {place} -g 16 -i demo:1"));
        }
    }
    let ids = api.default_project();

    let page = |query: String| {
        let mut reply = api.get(&format!("/workloads?{query}"));
        let shown = column(&reply["workloads"], "id");
        (shown, reply["totalRecords"].take(), reply["next"].take())
    };
    let filters = [
        String::new(),
        "name==B".to_owned(),
        "phase==Pending".to_owned(),
        "phase==Running".to_owned(),
        format!("projectId=={}", ids.project_id),
        format!("clusterId=={}", ids.cluster_id),
    ];
    for filter in filters {
        for paging in [
            "",
            "limit=4&offset=4",
            "offset=20",
            "limit=5&offset=1&sortOrder=desc",
            "limit=2&sortBy=createdAt&sortOrder=desc",
        ] {
            let cut_out = page(format!("{paging}&filterBy={filter}"));
            assert_eq!(
                cut_out,
                page(format!("{paging}&filterBy={filter},name!=x")),
                "{filter} {paging}"
            );
        }
    }
    assert_eq!(page("limit=4&offset=4".into()).0.len(), 4);
    assert_eq!(api.get("/workloads/count?filterBy=name==b")["count"], 3);

    // `training list` filters by kind itself, and `workload list` leaves everything to the bus.
    for command in ["workload", "training"] {
        let listed = cluster.ask(&format!("{command} list -A --offset 2 --limit 3"));
        assert_eq!(column(&listed, "name"), ["c", "a", "b"]);
    }
}

#[test]
fn metrics_leave_out_the_pools_in_which_a_project_has_nothing() {
    let (cluster, api) = start();
    for pool in ["used", "unused"] {
        cluster
            .apply(&format!("{{kind: NodePool, name: {pool}, label: {{key: k, value: {pool}}}}}"));
    }
    cluster.ask("project create team --node-pool used --gpu-quota 1");

    let scrape = api.get("/metrics");
    let is_quota =
        |line: &&str| line.starts_with("allot_project_gpus_quota") && line.contains("team");
    let series: Vec<_> = scrape.as_str().unwrap().lines().filter(is_quota).collect();
    let has_pool = |pool| series.iter().any(|line| line.contains(&format!("pool=\"{pool}\"")));
    assert_eq!(["default", "used", "unused"].map(has_pool), [true, true, false]);
}
