//! How the command line takes and shows the specs of masters and leaders (the first pod of a gang),
//! and values with units.

use serde_json::json;

use crate::system::cluster::{Cluster, text};

#[test]
fn a_master_and_a_leader_inherit_from_assets_and_their_specs_are_shown() {
    let cluster = Cluster::start("--nodes 2 --hollow");
    cluster.ask("compute create two --scope account -g 2");
    cluster.ask("template create usual --scope account -i base:1 --command -- serve");

    // A gang's master has its own command, and takes its GPUs from the compute resource.
    let submit_gang = "training pytorch submit w --workers 1 --template usual --compute two \
                       --master-command lead";
    let dry_run = format!("{submit_gang} --dry-run");
    assert_eq!(cluster.ask(&dry_run)["masterSpec"]["compute"]["gpuDevicesRequest"], 2);
    assert!(cluster.print(&dry_run).contains("master: command: [lead]"));
    cluster.ask(submit_gang);
    assert_eq!(cluster.wait_for_phase("Running", "w")["gpusHeld"], 4);
    let description = cluster.print("workload describe w");
    let (_, master_section) = description.split_once("\nMaster\n").unwrap();
    assert!(master_section.contains("lead"), "{description}");
    assert!(master_section.contains("gpuDevicesRequest: 2"), "{description}");

    // A model's leader runs the template's command, while its workers have their own.
    let model = cluster.ask(
        "inference distributed submit m --template usual --compute two --worker-command join \
         --dry-run",
    );
    assert_eq!(model["leaderSpec"]["command"], json!(["serve"]));
    assert_eq!(model["leaderSpec"]["compute"]["gpuDevicesRequest"], 2);
    assert_eq!(model["spec"]["command"], json!(["join"]));
    assert_eq!(model["spec"]["compute"]["gpuDevicesRequest"], 2);
}

#[test]
fn a_number_without_a_unit_is_refused_unless_the_flag_names_the_unit() {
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
        let output = cluster.run(line);
        let errors = text(&output.stderr);
        assert!(!output.status.success(), "{line}: {errors}");
        assert!(errors.contains("unit"), "{line}: {errors}");
    }

    let model = cluster
        .ask("inference submit m --serving-port 80 --request-timeout-seconds 90 --dry-run -- true");
    assert_eq!(model["spec"]["servingConfiguration"]["requestTimeoutSeconds"], 90);
}
