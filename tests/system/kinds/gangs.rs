//! What each framework's pods are told about each other, and how a gang restarts and ends.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::system::cluster::{Cluster, column, wait_until};

/// The environment variables of one pod, by name.
type Environment = BTreeMap<String, String>;

/// Runs `env` as a gang of this framework, and returns the environment of each pod.
fn pod_environments(
    cluster: &Cluster,
    framework: &str,
    name: &str,
    flags: &str,
) -> Vec<Environment> {
    cluster.ask(&format!("training {framework} submit {name} {flags} -- env"));
    let workload = cluster.wait_for_phase("Completed", name);
    let mut environments = Vec::new();
    for pod in column(&workload["pods"], "name") {
        let printed = cluster.print(&format!("training {framework} logs {name} --pod {pod}"));
        let environment = printed
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(variable, value)| (variable.to_owned(), value.to_owned()))
            .collect();
        environments.push(environment);
    }
    environments
}

/// Returns the value that one variable has in each pod.
fn values_of<'a>(environments: &'a [Environment], variable: &str) -> Vec<&'a str> {
    environments.iter().map(|environment| environment[variable].as_str()).collect()
}

#[test]
fn each_framework_gets_the_environment_variables_that_it_expects() {
    let cluster = Cluster::start("--nodes 2 --gpus 4");

    let torch = pod_environments(&cluster, "pytorch", "torch", "--workers 2 -g 2");
    for (variable, expected) in [
        ("RANK", ["0", "1", "2"]),
        ("PET_NODE_RANK", ["0", "1", "2"]),
        ("WORLD_SIZE", ["3"; 3]),
        ("PET_NNODES", ["3"; 3]),
        ("PET_NPROC_PER_NODE", ["2"; 3]),
        ("MASTER_ADDR", ["127.0.0.1"; 3]),
    ] {
        assert_eq!(values_of(&torch, variable), expected, "{variable}");
    }
    assert_eq!(values_of(&torch, "PET_MASTER_PORT"), [&torch[0]["MASTER_PORT"]; 3]);
    let without_master =
        pod_environments(&cluster, "pytorch", "own", "--workers 2 --no-master -e MASTER_PORT=1");
    assert_eq!(without_master.len(), 2);

    let tensorflow = pod_environments(&cluster, "tensorflow", "tf", "--workers 2");
    let configs: Vec<Value> =
        values_of(&tensorflow, "TF_CONFIG").iter().map(|config| config.parse().unwrap()).collect();
    let tasks: Vec<_> = configs.iter().map(|config| &config["task"]).collect();
    assert_eq!(
        json!(tasks),
        json!([
            {"type": "chief", "index": 0},
            {"type": "worker", "index": 0},
            {"type": "worker", "index": 1},
        ])
    );
    let addresses = &configs[0]["cluster"];
    assert!(configs.iter().all(|config| config["cluster"] == *addresses));
    assert_ne!(addresses["worker"][0], addresses["worker"][1]);

    let jax = pod_environments(&cluster, "jax", "jax", "--workers 2");
    assert_eq!(values_of(&jax, "JAX_PROCESS_ID"), ["0", "1"]);
    assert_eq!(values_of(&jax, "NUM_PROCESSES"), ["2"; 2]);
    let coordinator = format!("127.0.0.1:{}", jax[0]["COORDINATOR_PORT"]);
    assert_eq!(jax[1]["JAX_COORDINATOR_ADDRESS"], coordinator);

    let xgboost = pod_environments(&cluster, "xgboost", "boost", "--workers 1");
    assert_eq!(values_of(&xgboost, "DMLC_TASK_ID"), ["0", "1"]);
    assert_eq!(values_of(&xgboost, "DMLC_NUM_WORKER"), ["2"; 2]);

    assert_eq!(column(&cluster.ask("pytorch list"), "name"), ["torch", "own"]);
}

#[test]
fn one_failed_worker_restarts_the_whole_gang() {
    let cluster = Cluster::start("--nodes 2 --gpus 1");
    // Each pod waits until both have started. In the first attempt, rank 1 then fails while rank 0
    // keeps running. In the second attempt, both succeed.
    let script = "echo $ALLOT_ATTEMPT:$RANK >> runs; \
                  until [ $(grep -c ^$ALLOT_ATTEMPT runs) = 2 ]; do sleep 0.05; done; \
                  case $ALLOT_ATTEMPT:$RANK in 1:1) exit 1;; 1:0) exec sleep 600;; esac";
    cluster.ask(&format!(
        "pytorch submit w -g 1 --workers 1 --restart-policy OnFailure --working-dir . \
         -- sh -c '{script}'"
    ));
    assert_eq!(column(&cluster.wait_for_phase("Completed", "w")["pods"], "attempt"), ["2", "2"]);
}

#[test]
fn the_clean_pod_policy_decides_whether_the_gang_ends_with_its_master() {
    let cluster = Cluster::start("--nodes 1");
    for (name, policy) in [("stops", "Running"), ("waits", "None")] {
        cluster.ask(&format!(
            "training tensorflow submit {name} --clean-pod-policy {policy} --master-command true \
             -- sleep 600"
        ));
    }
    cluster.wait_for_phase("Completed", "stops");
    wait_until("the master to complete", || {
        column(&cluster.ask("workload describe waits")["pods"], "phase") == ["Completed", "Running"]
    });
    assert_eq!(cluster.ask("workload describe waits")["phase"], "Running");
}

#[test]
fn an_mpi_launcher_starts_programs_in_its_workers_and_nobody_else_can() {
    let cluster = Cluster::start("--nodes 2 --gpus 2");
    // Like `mpirun`, the launcher reads the host file and starts a program in each worker through
    // the remote shell. Then it tries again with a wrong secret.
    let script = "cat $OMPI_MCA_orte_default_hostfile
        for host in w-1 w-2; do $OMPI_MCA_plm_rsh_agent -x $host \
            'echo $ALLOT_POD ${#CUDA_VISIBLE_DEVICES}; exit 3'; echo $?; done
        ALLOT_GANG_SECRET=guess $OMPI_MCA_plm_rsh_agent w-1 echo let in 2> /dev/null \
            || echo refused";
    let printed = cluster.print(&format!(
        "mpi submit w --workers 2 -g 2 --wait -- sh -c {}",
        shlex::try_quote(script).unwrap()
    ));

    // 81 is the length of two GPU UUIDs and a comma, so each program saw its worker's two GPUs.
    assert_eq!(printed, "w-1 slots=2\nw-2 slots=2\nw-1 81\n3\nw-2 81\n3\nrefused\n");
    // The launcher itself takes no GPU.
    assert_eq!(cluster.ask("workload describe w")["gpusRequested"], 4);
}
