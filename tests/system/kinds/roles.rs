//! Masters and leaders, and values with units, as the command line gives and shows them.

use serde_json::json;

use crate::system::cluster::{Cluster, text};

#[test]
fn a_master_and_a_leader_get_what_assets_give_and_their_specs_are_shown() {
    let cluster = Cluster::start("--nodes 2 --hollow");
    cluster.ask("compute create two --scope account -g 2");
    cluster.ask("template create usual --scope account -i base:1 --command -- serve");
    let gang = "training pytorch submit w --workers 1 --template usual --compute two --master-command lead";
    assert_eq!(
        cluster.ask(&format!("{gang} --dry-run"))["masterSpec"]["compute"]["gpuDevicesRequest"],
        2
    );
    assert!(cluster.print(&format!("{gang} --dry-run")).contains("master: command: [lead]"));
    cluster.ask(gang);
    assert_eq!(cluster.reach("Running", "w")["gpusHeld"], 4);
    let described = cluster.print("workload describe w");
    let (_, master) = described.split_once("\nMaster\n").unwrap();
    assert!(master.contains("lead") && master.contains("gpuDevicesRequest: 2"), "{described}");

    let model =
        cluster.ask("inference distributed submit m --template usual --compute two --worker-command join --dry-run");
    let summary =
        |role: &str| json!([model[role]["command"], model[role]["compute"]["gpuDevicesRequest"]]);
    assert_eq!(
        [summary("leaderSpec"), summary("spec")],
        [json!([["serve"], 2]), json!([["join"], 2])]
    );
}

#[test]
fn a_flag_takes_no_number_whose_unit_would_have_to_be_guessed() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    for line in [
        "training submit w --time-limit 90 -- true",
        "training submit w --termination-grace-period 90 -- true",
        "training submit w --auto-deletion-time-after-completion 90 -- true",
        "training submit w --pod-running-timeout 90 -- true",
        "training submit w --cpu-memory-request 32 -- true",
        "access-key create k --valid-for 90",
        "settings update --token-lifetime 90",
        "project update default --memory-quota 32",
    ] {
        let done = cluster.run(line);
        assert!(
            !done.status.success() && text(&done.stderr).contains("unit"),
            "{line}: {}",
            text(&done.stderr)
        );
    }
    let model = cluster
        .ask("inference submit m --serving-port 80 --request-timeout-seconds 90 --dry-run -- true");
    assert_eq!(model["spec"]["servingConfiguration"]["requestTimeoutSeconds"], 90);
}
