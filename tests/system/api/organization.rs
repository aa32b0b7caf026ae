//! Clusters, pools, topologies, departments and projects through the REST API.

use serde_json::{Value, json};

use super::{as_text, start};
use crate::system::cluster::column;

#[test]
fn quotas_are_converted_from_run_ais_units_and_fields_that_run_ai_lacks_are_kept() {
    let (cluster, api) = start();
    let cluster_id = api.default_project().cluster_id;
    let pool_id = api.get("/node-pools")["nodepools"][0]["id"].take();
    let body = json!({"name": "research", "clusterId": cluster_id, "resources": []});
    let department = api.send(201, "POST /org-unit/departments", body);
    let body = json!({
        "name": "vision",
        "clusterId": cluster_id,
        "parentId": department["id"],
        "resources": [{
            "nodePool": {"id": pool_id},
            "gpu": {"deserved": 2, "limit": -1},
            "cpu": {"deserved": 1500},
            "memory": {"deserved": 2, "units": "GB"},
            "priority": "high",
        }],
        "schedulingRules": {"trainingJobTimeLimitSeconds": 3600},
    });
    let project = api.send(201, "POST /org-unit/projects", body.clone());
    api.send(409, "POST /org-unit/projects", body);
    let path = format!("/org-unit/projects/{}", as_text(&project["id"]));

    // The API counts millicores and megabytes, and the command line counts cores and bytes.
    assert_eq!(project["parentName"], "research");
    assert_eq!(project["resources"][0]["memory"]["deserved"], json!(2000.0));
    assert_eq!(project["schedulingRules"]["trainingJobTimeLimitSeconds"], 3600);
    let quotas = || {
        ["gpu", "cpu", "memory"].map(|resource| {
            cluster.ask("project describe vision")["queues"][0][resource]["quota"].take()
        })
    };
    assert_eq!(json!(quotas()), json!([2, 1.5, 2_000_000_000_u64]));

    // `PATCH` changes only what it names.
    api.send(200, &format!("PATCH {path}/resources"), json!([{"gpu": {"deserved": 3}}]));
    assert_eq!(json!(quotas()), json!([3, 1.5, 2_000_000_000_u64]));

    // `PUT` clears the scheduling rules that it leaves out. It keeps the department, and the
    // privileges, for which Run:ai has no field.
    cluster.ask("project allow vision host-network");
    api.send(200, &format!("PUT {path}"), json!({"resources": project["resources"]}));
    let described = cluster.ask("project describe vision");
    assert_eq!(described["allow"], json!(["host-network"]));
    assert_eq!(described["department"], "research");
    assert_eq!(described["schedulingRules"], Value::Null);
    assert_eq!(quotas()[0], 2);

    // A department cannot be deleted while it has a project.
    let department_id = as_text(&department["id"]);
    api.send(409, &format!("DELETE /org-unit/departments/{department_id}"), Value::Null);
    api.send(204, &format!("DELETE {path}"), Value::Null);
    api.send(404, &format!("GET {path}"), Value::Null);
}

#[test]
fn a_second_cluster_has_pools_and_topologies_of_its_own_and_lists_span_both() {
    let (cluster, api) = start();
    let west = api.send(201, "POST /clusters", json!({"name": "west"}));
    let west_id = as_text(&west["uuid"]);
    assert_eq!(west["status"]["state"], "WaitingToConnect");

    let body = json!({"name": "fabric", "clusterId": west["uuid"], "levels": ["rack"]});
    let topology = api.send(201, "POST /network-topologies", body.clone());
    api.send(409, "POST /network-topologies", body);
    let body = json!({
        "name": "h100",
        "clusterId": west["uuid"],
        "labelKey": "gpu",
        "labelValue": "h100",
        "networkTopologyId": topology["id"],
    });
    let pool = api.send(201, "POST /node-pools", body);
    let pool_path = format!("/node-pools/{}", as_text(&pool["id"]));

    // A body can have the placement strategy in two places, which must not contradict each other.
    api.send(200, &format!("PATCH {pool_path}"), json!({"placementStrategy": {"gpu": "spread"}}));
    let contradictory = json!({
        "placementStrategy": {"gpu": "spread"},
        "schedulingConfiguration": {"placementStrategy": {"gpu": "binpack"}},
    });
    api.send(400, &format!("PATCH {pool_path}"), contradictory);
    let settings = cluster.ask("--cluster west nodepool describe h100")["settings"].take();
    assert_eq!(settings["placement"]["gpu"], "spread");
    assert_eq!(settings["topology"], "fabric");
    assert_eq!(settings["label"]["value"], "h100");

    // A list covers both clusters, unless a filter or its path names one.
    let pools = api.get("/node-pools");
    assert_eq!(column(&pools["nodepools"], "clusterName"), ["default", "west", "west"]);
    assert_eq!(api.get(&format!("/node-pools/count?filterBy=clusterId=={west_id}"))["count"], 2);
    assert_eq!(column(&api.get("/nodes")["nodes"], "status"), ["Ready"; 2]);
    assert_eq!(api.get(&format!("/clusters/{west_id}/nodes"))["nodes"], json!([]));

    let topology_path = format!("/network-topologies/{}", as_text(&topology["id"]));
    for path in [pool_path, topology_path, format!("/clusters/{west_id}")] {
        api.send(204, &format!("DELETE {path}"), Value::Null);
    }
    assert_eq!(column(&api.get("/clusters"), "name"), ["default"]);
}
