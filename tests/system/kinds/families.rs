//! A command such as `allot training mpi` is only for workloads of its own kind.

use serde_json::json;

use crate::system::cluster::{Cluster, column, wait_until};

/// Each with a workload's name.
const COMMANDS: [(&str, &str); 6] = [
    ("workspace", "lab"),
    ("training standard", "plain"),
    ("training pytorch", "torch"),
    ("training mpi", "ring"),
    ("inference", "model"),
    ("inference distributed", "giant"),
];

fn with_one_of_each() -> Cluster {
    let cluster = Cluster::start("--nodes 2 --hollow");
    for (command, name) in COMMANDS {
        cluster.ask(&format!("{command} submit {name} -- true"));
    }
    cluster
}

#[test]
fn a_verb_refuses_a_workload_that_its_command_does_not_list_and_names_the_right_one() {
    let cluster = with_one_of_each();
    let wider =
        [("training", vec!["plain", "torch", "ring"]), ("inference", vec!["model", "giant"])];
    let narrow = COMMANDS
        .into_iter()
        .filter(|own| own.0 != "inference")
        .map(|(command, name)| (command, vec![name]));
    for (command, names) in narrow.chain(wider) {
        assert_eq!(column(&cluster.ask(&format!("{command} list")), "name"), names, "{command}");
        for (right, name) in COMMANDS {
            if names.contains(&name) {
                assert_eq!(cluster.ask(&format!("{command} describe {name}"))["name"], name);
            } else {
                let (code, message) = cluster.refusal(&format!("{command} delete {name}"));
                assert!(
                    code == "conflict" && message.ends_with(&format!("`allot {right} delete`")),
                    "{message}"
                );
            }
        }
    }
    let plain = ["suspend", "resume", "describe", "why", "logs", "bash", "attach", "open"]
        .map(|verb| (verb, "torch"));
    let others = [
        ("exec", "torch -- true"),
        ("port-forward", "torch --port 0:80"),
        ("ssh-proxy", "torch.default.allot"),
    ];
    for (verb, rest) in plain.into_iter().chain(others) {
        let (_, message) = cluster.refusal(&format!("mpi {verb} {rest}"));
        assert!(message.ends_with(&format!("`allot training pytorch {verb}`")), "{message}");
    }
    for (_, name) in COMMANDS {
        cluster.reach("Running", name);
    }
}

#[test]
fn a_deletion_under_the_right_command_works_and_can_be_repeated_under_its_id() {
    let cluster = with_one_of_each();
    let lines = COMMANDS.map(|(command, name)| {
        format!("{command} delete {name} --command-id {}", uuid::Uuid::now_v7())
    });
    let first = lines.each_ref().map(|line| cluster.ask(line));
    wait_until("all to go", || cluster.ask("workload list") == json!([]));
    assert_eq!(lines.each_ref().map(|line| cluster.ask(line)), first);
    assert_eq!(cluster.refusal("training mpi delete ring").0, "not-found");
}
