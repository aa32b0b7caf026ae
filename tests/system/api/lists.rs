//! What every list takes.

use serde_json::{Value, json};

use super::{access::ALWAYS, start};
use crate::system::cluster::column;

#[test]
fn a_list_is_filtered_sorted_and_paged_by_any_field() {
    let (cluster, api) = start();
    let before = cluster.ask("status")["position"].take();
    for (name, gpus) in [("b-fit", 2), ("a-fit", 10), ("c-test", 1)] {
        api.submit(
            "trainings",
            name,
            json!({"image": format!("{name}:1"), "compute": {"gpuDevicesRequest": gpus}}),
        );
    }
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
        (&format!("at={before}"), ""),
    ] {
        assert_eq!(
            column(&api.get(&format!("/workloads?{query}"))["workloads"], "name").join(" "),
            expected,
            "{query}"
        );
    }
    cluster.ask("node label node-2 example.com/rack=b");
    assert_eq!(
        column(&api.get("/nodes?filterBy=labels.example.com/rack==b")["nodes"], "name"),
        ["node-2"]
    );
    cluster.ask("project create vision --gpu-quota 2");
    assert_eq!(
        column(
            &api.get("/org-unit/projects?filterBy=resources.gpu.deserved==2")["projects"],
            "name"
        ),
        ["vision"]
    );
    let next = |query| api.get(&format!("/workloads?{query}"))["next"].take();
    assert_eq!([next("limit=2"), next("limit=2&offset=2")], [json!(2), Value::Null]);
    for query in [
        "limit=1001",
        "offset=-1",
        "sortBy=colour",
        "filterBy=colour==red",
        "filterBy=name",
        "sortBy=allocatedResources.colour",
        "at=soon",
        "deleted=true",
    ] {
        api.send(400, &format!("GET /workloads?{query}"), Value::Null);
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
        let names = column(&api.get(&format!("/workloads?{query}"))["workloads"], "name");
        assert_eq!(names.join(" "), expected, "{query}");
    }
}

#[test]
fn every_list_in_the_document_takes_all_of_them() {
    let (cluster, api) = start();
    let (own, now) = (
        api.submit("trainings", "w", json!({"image": "t:1"})),
        cluster.ask("status")["position"].take(),
    );
    let (document, [_, home]) = (api.get("/api/openapi.json"), api.home());
    let paths = document["paths"].as_object().unwrap().iter();
    let lists: Vec<_> = paths
        .filter(|(_, own)| own["get"]["parameters"].to_string().contains("offset"))
        .map(|(path, _)| path)
        .collect();
    assert!(lists.len() > 30);
    for path in lists {
        let path = path.replace("{id}", if path.contains("clusters") { &home } else { &own });
        let period = if path.contains("audit") { ALWAYS } else { "" };
        api.get(&format!("{path}?offset=0&limit=1&sortOrder=desc&search=a&at={now}&{period}"));
    }
}
