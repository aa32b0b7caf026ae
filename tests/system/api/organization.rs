//! Clusters, pools, topologies, departments and projects.

use serde_json::{Value, json};

use super::{id, start};
use crate::system::cluster::column;

#[test]
fn quotas_are_converted_and_what_run_ai_has_no_field_for_is_kept() {
    let (cluster, api) = start();
    let ([_, home], pool) = (api.home(), api.get("/node-pools")["nodepools"][0]["id"].take());
    let department = api.send(
        201,
        "POST /org-unit/departments",
        json!({"name": "research", "clusterId": home, "resources": []}),
    );
    let resources = json!([{"nodePool": {"id": pool}, "gpu": {"deserved": 2, "limit": -1}, "cpu": {"deserved": 1500}, "memory": {"deserved": 2, "units": "GB"}, "priority": "high"}]);
    let new = json!({"name": "vision", "clusterId": home, "parentId": department["id"], "resources": resources, "schedulingRules": {"trainingJobTimeLimitSeconds": 3600}});
    let own = api.send(201, "POST /org-unit/projects", new.clone());
    api.send(409, "POST /org-unit/projects", new);
    let path = format!("/org-unit/projects/{}", id(&own["id"]));
    assert_eq!(
        json!([
            own["parentName"],
            own["resources"][0]["memory"]["deserved"],
            own["schedulingRules"]["trainingJobTimeLimitSeconds"]
        ]),
        json!(["research", 2000.0, 3600])
    );
    let standing = || {
        ["gpu", "cpu", "memory"]
            .map(|kind| cluster.ask("project describe vision")["queues"][0][kind]["quota"].take())
    };
    assert_eq!(json!(standing()), json!([2, 1.5, 2_000_000_000_u64]));

    api.send(200, &format!("PATCH {path}/resources"), json!([{"gpu": {"deserved": 3}}]));
    assert_eq!(json!(standing()), json!([3, 1.5, 2_000_000_000_u64]));
    cluster.ask("project allow vision host-network");
    api.send(200, &format!("PUT {path}"), json!({"resources": own["resources"]}));
    let view = cluster.ask("project describe vision");
    assert_eq!(
        json!([view["allow"], view["department"], view["schedulingRules"], standing()[0]]),
        json!([["host-network"], "research", null, 2])
    );

    api.send(409, &format!("DELETE /org-unit/departments/{}", id(&department["id"])), Value::Null);
    api.send(204, &format!("DELETE {path}"), Value::Null);
    api.send(404, &format!("GET {path}"), Value::Null);
}

#[test]
fn a_second_cluster_has_pools_and_topologies_of_its_own_and_lists_span_both() {
    let (cluster, api) = start();
    let west = api.send(201, "POST /clusters", json!({"name": "west"}));
    assert_eq!(west["status"]["state"], "WaitingToConnect");
    let new = json!({"name": "fabric", "clusterId": west["uuid"], "levels": ["rack"]});
    let topology = api.send(201, "POST /network-topologies", new.clone());
    api.send(409, "POST /network-topologies", new);
    let new = json!({"name": "h100", "clusterId": west["uuid"], "labelKey": "gpu", "labelValue": "h100", "networkTopologyId": topology["id"]});
    let path = format!("/node-pools/{}", id(&api.send(201, "POST /node-pools", new)["id"]));
    api.send(200, &format!("PATCH {path}"), json!({"placementStrategy": {"gpu": "spread"}}));
    let both = json!({"placementStrategy": {"gpu": "spread"}, "schedulingConfiguration": {"placementStrategy": {"gpu": "binpack"}}});
    api.send(400, &format!("PATCH {path}"), both);
    let settings = cluster.ask("--cluster west nodepool describe h100")["settings"].take();
    assert_eq!(
        json!([settings["placement"]["gpu"], settings["topology"], settings["label"]["value"]]),
        json!(["spread", "fabric", "h100"])
    );

    assert_eq!(
        column(&api.get("/node-pools")["nodepools"], "clusterName"),
        ["default", "west", "west"]
    );
    assert_eq!(
        api.get(&format!("/node-pools/count?filterBy=clusterId=={}", id(&west["uuid"])))["count"],
        2
    );
    assert_eq!(column(&api.get("/nodes")["nodes"], "status"), ["Ready"; 2]);
    assert_eq!(api.get(&format!("/clusters/{}/nodes", id(&west["uuid"])))["nodes"], json!([]));
    for path in [
        path,
        format!("/network-topologies/{}", id(&topology["id"])),
        format!("/clusters/{}", id(&west["uuid"])),
    ] {
        api.send(204, &format!("DELETE {path}"), Value::Null);
    }
    assert_eq!(column(&api.get("/clusters"), "name"), ["default"]);
}
