//! A command group such as `allot training mpi` acts only on workloads of its own kind.

use serde_json::json;

use crate::system::cluster::{Cluster, column, wait_until};

/// Each pair is a command group, and the name of the workload that the tests submit with it.
const GROUPS: [(&str, &str); 6] = [
    ("workspace", "lab"),
    ("training standard", "plain"),
    ("training pytorch", "torch"),
    ("training mpi", "ring"),
    ("inference", "model"),
    ("inference distributed", "giant"),
];

fn cluster_with_one_of_each_kind() -> Cluster {
    let cluster = Cluster::start("--nodes 2 --hollow");
    for (group, name) in GROUPS {
        cluster.ask(&format!("{group} submit {name} -- true"));
    }
    cluster
}

#[test]
fn a_command_group_refuses_workloads_of_other_kinds_and_names_the_right_command() {
    let cluster = cluster_with_one_of_each_kind();

    // A group describes the workloads that it lists, and refuses to delete any other. `training`
    // and `inference` also cover the groups beneath them.
    for (group, listed) in [
        ("workspace", vec!["lab"]),
        ("training standard", vec!["plain"]),
        ("training pytorch", vec!["torch"]),
        ("training mpi", vec!["ring"]),
        ("inference distributed", vec!["giant"]),
        ("training", vec!["plain", "torch", "ring"]),
        ("inference", vec!["model", "giant"]),
    ] {
        assert_eq!(column(&cluster.ask(&format!("{group} list")), "name"), listed, "{group}");
        for (right_group, name) in GROUPS {
            if listed.contains(&name) {
                assert_eq!(cluster.ask(&format!("{group} describe {name}"))["name"], name);
            } else {
                let (code, message) = cluster.refusal(&format!("{group} delete {name}"));
                assert_eq!(code, "conflict", "{message}");
                assert!(message.ends_with(&format!("`allot {right_group} delete`")), "{message}");
            }
        }
    }

    // The other verbs refuse in the same way.
    for (verb, arguments) in [
        ("suspend", "torch"),
        ("resume", "torch"),
        ("describe", "torch"),
        ("why", "torch"),
        ("logs", "torch"),
        ("bash", "torch"),
        ("attach", "torch"),
        ("open", "torch"),
        ("exec", "torch -- true"),
        ("port-forward", "torch --port 0:80"),
        ("ssh-proxy", "torch.default.allot"),
    ] {
        let (_, message) = cluster.refusal(&format!("mpi {verb} {arguments}"));
        assert!(message.ends_with(&format!("`allot training pytorch {verb}`")), "{message}");
    }

    // None of the refused commands had an effect.
    for (_, name) in GROUPS {
        cluster.wait_for_phase("Running", name);
    }
}

#[test]
fn a_deletion_under_the_right_group_works_and_can_be_repeated_with_its_command_id() {
    let cluster = cluster_with_one_of_each_kind();
    let deletions = GROUPS.map(|(group, name)| {
        format!("{group} delete {name} --command-id {}", uuid::Uuid::now_v7())
    });
    let first_replies = deletions.each_ref().map(|line| cluster.ask(line));
    wait_until("every workload to be deleted", || cluster.ask("workload list") == json!([]));

    let repeated_replies = deletions.each_ref().map(|line| cluster.ask(line));
    assert_eq!(repeated_replies, first_replies);
    assert_eq!(cluster.refusal("training mpi delete ring").0, "not-found");
}
