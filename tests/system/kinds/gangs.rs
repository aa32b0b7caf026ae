//! What each framework's pods are told of each other, and how a gang ends.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::system::cluster::{Cluster, column};

/// Of each of its pods.
fn variables(
    cluster: &Cluster,
    framework: &str,
    name: &str,
    flags: &str,
) -> Vec<BTreeMap<String, String>> {
    cluster.ask(&format!("training {framework} submit {name} {flags} -- env"));
    let of_pod = |pod: &String| {
        let printed = cluster.print(&format!("training {framework} logs {name} --pod {pod}"));
        printed
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect()
    };
    column(&cluster.reach("Completed", name)["pods"], "name").iter().map(of_pod).collect()
}

fn each<'a>(pods: &'a [BTreeMap<String, String>], name: &str) -> Vec<&'a str> {
    pods.iter().map(|own| own[name].as_str()).collect()
}

#[test]
fn each_framework_finds_its_own_variables() {
    let cluster = Cluster::start("--nodes 2 --gpus 4");
    let torch = variables(&cluster, "pytorch", "torch", "--workers 2 -g 2");
    for (name, values) in [
        ("RANK", ["0", "1", "2"]),
        ("PET_NODE_RANK", ["0", "1", "2"]),
        ("WORLD_SIZE", ["3"; 3]),
        ("PET_NNODES", ["3"; 3]),
        ("PET_NPROC_PER_NODE", ["2"; 3]),
        ("MASTER_ADDR", ["127.0.0.1"; 3]),
    ] {
        assert_eq!(each(&torch, name), values, "{name}");
    }
    assert_eq!(each(&torch, "PET_MASTER_PORT"), [&torch[0]["MASTER_PORT"]; 3]);
    assert_eq!(
        variables(&cluster, "pytorch", "own", "--workers 2 --no-master -e MASTER_PORT=1").len(),
        2
    );

    let configs: Vec<Value> =
        each(&variables(&cluster, "tensorflow", "tf", "--workers 2"), "TF_CONFIG")
            .iter()
            .map(|text| text.parse().unwrap())
            .collect();
    assert_eq!(
        json!(configs.iter().map(|own| &own["task"]).collect::<Vec<_>>()),
        json!([{"type": "chief", "index": 0}, {"type": "worker", "index": 0}, {"type": "worker", "index": 1}])
    );
    assert!(
        configs.iter().all(|own| own["cluster"] == configs[0]["cluster"])
            && configs[0]["cluster"]["worker"][0] != configs[0]["cluster"]["worker"][1]
    );

    let jax = variables(&cluster, "jax", "jax", "--workers 2");
    assert_eq!(
        (each(&jax, "JAX_PROCESS_ID"), each(&jax, "NUM_PROCESSES")),
        (vec!["0", "1"], vec!["2"; 2])
    );
    assert_eq!(
        jax[1]["JAX_COORDINATOR_ADDRESS"],
        format!("127.0.0.1:{}", jax[0]["COORDINATOR_PORT"])
    );
    let boost = variables(&cluster, "xgboost", "boost", "--workers 1");
    assert_eq!(
        (each(&boost, "DMLC_TASK_ID"), each(&boost, "DMLC_NUM_WORKER")),
        (vec!["0", "1"], vec!["2"; 2])
    );
    assert_eq!(column(&cluster.ask("pytorch list"), "name"), ["torch", "own"]);
}

#[test]
fn one_failed_worker_restarts_the_whole_gang() {
    let cluster = Cluster::start("--nodes 2 --gpus 1");
    let script = "echo $ALLOT_ATTEMPT:$RANK >> runs; until [ $(grep -c ^$ALLOT_ATTEMPT runs) = 2 ]; do sleep 0.05; done; case $ALLOT_ATTEMPT:$RANK in 1:1) exit 1;; 1:0) exec sleep 600;; esac";
    cluster.ask(&format!(
        "pytorch submit w -g 1 --workers 1 --restart-policy OnFailure --working-dir . -- sh -c '{script}'"
    ));
    assert_eq!(column(&cluster.reach("Completed", "w")["pods"], "attempt"), ["2", "2"]);
}

#[test]
fn the_clean_up_policy_says_whether_the_masters_end_is_the_end() {
    let cluster = Cluster::start("--nodes 1");
    for (name, policy) in [("stops", "Running"), ("waits", "None")] {
        cluster.ask(&format!(
            "training tensorflow submit {name} --clean-pod-policy {policy} --master-command true -- sleep 600"
        ));
    }
    cluster.reach("Completed", "stops");
    crate::system::cluster::wait_until("its master", || {
        column(&cluster.ask("workload describe waits")["pods"], "phase") == ["Completed", "Running"]
    });
    assert_eq!(cluster.ask("workload describe waits")["phase"], "Running");
}

#[test]
fn an_mpi_launcher_starts_programs_in_its_workers_and_nobody_else_can() {
    let cluster = Cluster::start("--nodes 2 --gpus 2");
    let script = r#"cat $OMPI_MCA_orte_default_hostfile
        for host in w-1 w-2; do $OMPI_MCA_plm_rsh_agent -x $host 'echo $ALLOT_POD ${#CUDA_VISIBLE_DEVICES}; exit 3'; echo $?; done
        ALLOT_GANG_SECRET=guess $OMPI_MCA_plm_rsh_agent w-1 echo let in 2> /dev/null || echo refused"#;
    let printed = cluster.print(&format!(
        "mpi submit w --workers 2 -g 2 --wait -- sh -c {}",
        shlex::try_quote(script).unwrap()
    ));
    assert_eq!(printed, "w-1 slots=2\nw-2 slots=2\nw-1 81\n3\nw-2 81\n3\nrefused\n");
    assert_eq!(cluster.ask("workload describe w")["gpusRequested"], 4);
}
