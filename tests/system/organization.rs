//! Departments, projects, node pools and nodes, and the checks that guard changes to them.

use serde_json::json;

use super::cluster::{Cluster, column, refusal_of, wait_until};

#[test]
fn a_project_shows_its_quota_its_fair_share_and_the_gpus_that_it_holds_and_waits_for() {
    let cluster = Cluster::start("--nodes 1 --gpus 4 --hollow");
    cluster.ask("department create research");
    cluster
        .ask("project create vision --department research --gpu-quota 1 --gpu-limit 6 --rank high");
    cluster.ask("project update vision --gpu-quota 2");
    for name in ["a", "b"] {
        cluster.ask(&format!("training submit {name} -p vision -g 3 -- true"));
    }

    insta::assert_snapshot!(cluster.print("project list"), @r"
    NAME     DEPARTMENT  POOL     GPU QUOTA  LIMIT  FAIR SHARE  HELD  WAITING
    default  default     default  0          -      0           0     0
    vision   research    default  2          6      4           3     3
    ");
    assert_eq!(cluster.ask("department describe research")["queues"][0]["gpu"]["quota"], 2);
    assert_eq!(cluster.ask("workload why b -p vision")["placeInQueue"], 1);
}

#[test]
fn a_quota_cannot_be_cut_below_what_non_preemptible_workloads_hold() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("project create p --gpu-quota 4");
    cluster.ask("department create small --gpu-quota 1");
    // At this priority, a workload is non-preemptible by default.
    cluster.ask("training submit w -p p -g 3 --priority high -- true");

    for line in [
        "project update p --gpu-quota 2",
        "project update p --cpu-quota 1",
        "department update default --gpu-quota 2",
    ] {
        let (code, message) = cluster.refusal(line);
        assert_eq!(code, "conflict", "{line}: {message}");
        assert!(message.contains("non-preemptible"), "{line}: {message}");
    }

    // A manifest can cut a quota by omitting it, or by moving the project to a smaller department.
    for manifest in [
        "{kind: Project, name: p}",
        "{kind: Project, name: p, department: small, quota: {default: {gpu: {deserved: 4}}}}",
    ] {
        let (code, _) = refusal_of(&cluster.try_apply(manifest));
        assert_eq!(code, "conflict");
    }
    assert_eq!(cluster.ask("project update p --gpu-quota 3")["result"], "updated");
}

#[test]
fn quotas_that_add_up_to_too_much_get_a_warning_or_if_so_configured_a_refusal() {
    let cluster = Cluster::start("--nodes 1 --gpus 8 --hollow");
    cluster.ask("department create d --gpu-quota 4");
    let notes_of = |line: &str| cluster.ask(line)["notes"].clone();

    assert_eq!(notes_of("project create p --department d --gpu-quota 4"), json!([]));
    let warning = "the quotas of the projects of department d in pool default add up to 7 GPUs, \
                   but the department has 4 GPUs";
    assert_eq!(notes_of("project create q --department d --gpu-quota 3"), json!([warning]));
    let notes = notes_of("project create r --gpu-quota 5");
    assert!(notes[0].as_str().unwrap().contains("9 GPUs, but the pool has 8 GPUs"));

    // With this setting, the excess can shrink but not grow.
    cluster.apply("{kind: Cluster, name: default, settings: {overPromise: refuse}}");
    let (code, _) = cluster.refusal("project update q --gpu-quota 4");
    assert_eq!(code, "conflict");
    assert_eq!(notes_of("project update q --gpu-quota 2"), json!([]));
}

#[test]
fn a_busy_node_changes_pool_only_once_it_is_drained() {
    let cluster = Cluster::start("--nodes 2 --gpus 2 --hollow");
    cluster.ask("training submit w -g 1 -- true");
    cluster.apply("{kind: NodePool, name: fast, label: {key: speed, value: high}}");

    // While its workload runs, the node stays in its old pool, but takes no new work.
    let labelled = cluster.ask("node label node-1 speed=high");
    assert!(labelled["notes"][0].as_str().unwrap().contains("once it is empty"));
    let node = cluster.ask("node describe node-1");
    assert_eq!(node["pool"], "default");
    assert_eq!(node["movingTo"], "fast");
    assert_eq!(cluster.ask("training submit next -g 1 -- true")["pods"][0]["node"], "node-2");

    cluster.ask("node drain node-1");
    wait_until("the node to move", || cluster.ask("node describe node-1")["pool"] == "fast");
    let workload = cluster.wait_for_phase("Running", "w");
    assert_eq!(workload["pods"][0]["node"], "node-2");
    assert_eq!(workload["preemptions"], 0);
}

#[test]
fn taints_keep_work_off_a_node_and_no_execute_moves_it() {
    let cluster = Cluster::start("--nodes 2 --hollow");
    let node_of = |name: &str| cluster.wait_for_phase("Running", name)["pods"][0]["node"].clone();
    cluster.ask("node taint node-1 team=vision:NoSchedule");
    cluster.ask(
        "training submit member -g 1 --toleration key=team,value=vision,effect=NoSchedule -- true",
    );
    cluster.ask("training submit outsider -g 1 -- true");
    assert_eq!(node_of("member"), "node-1");
    assert_eq!(node_of("outsider"), "node-2");

    // This removes the taint `team`, and adds one that the workload does not tolerate.
    cluster.ask("node taint node-1 team- broken:NoExecute");
    assert_eq!(node_of("member"), "node-2");
}

#[test]
fn deleting_an_object_in_use_is_refused_and_a_deletion_lists_its_side_effects() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.apply(
        "[{kind: Topology, name: t, levels: [rack]},
          {kind: NodePool, name: h100, label: {key: nvidia.com/gpu.product, value: H100}, \
           topology: t},
          {kind: Department, name: d},
          {kind: Project, name: p, department: d, defaultNodePools: [h100], \
           quota: {h100: {gpu: {deserved: 1}}}},
          {kind: Training, name: w, project: p, spec: {command: 'true'}}]",
    );
    assert_eq!(cluster.wait_for_phase("Running", "w -p p")["nodePool"], "h100");

    for (deletion, obstacle) in [
        ("topology delete t", "h100"),
        ("nodepool delete h100", "p/w"),
        ("department delete d", "still has p"),
        ("project delete p", "(p/w)"),
        ("node delete node-1", "drain"),
        ("nodepool delete default", "cannot be deleted"),
    ] {
        let (code, message) = cluster.refusal(deletion);
        assert_eq!(code, "conflict", "{deletion}: {message}");
        assert!(message.contains(obstacle), "{deletion}: {message}");
    }

    // Once the workload is gone, its pool can be deleted.
    cluster.ask("workload delete w -p p");
    wait_until("the workload to go", || cluster.ask("workload list -A") == json!([]));
    insta::assert_snapshot!(cluster.print("nodepool delete h100"), @r"
    NodePool h100 deleted
      its nodes (node-1) moved to other pools
      the quotas in it (p) are gone
      it is no longer a default pool of p
    ");
    assert_eq!(cluster.ask("training submit again -p p -- true")["nodePool"], "default");
    assert_eq!(column(&cluster.ask("nodepool list"), "name"), ["default"]);
}
