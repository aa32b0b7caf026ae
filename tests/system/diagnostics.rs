//! What the bundle that `allot diagnostics` writes contains, and what it must never contain.

use std::{collections::BTreeMap, fs, io::Read, os::unix::fs::PermissionsExt};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    cluster::{Cluster, column, wait_until},
    people::{PASSWORD, succeeded},
};

/// The JSON files of a bundle, by their names without the extension.
type Bundle = BTreeMap<String, Value>;

/// Reads the bundle that `allot diagnostics` named in its output. It also checks that the file is
/// private, and that its manifest agrees with that output.
fn unpack(cluster: &Cluster, output: &Value) -> Bundle {
    let file = fs::File::open(cluster.path(output["file"].as_str().unwrap())).unwrap();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(file));
    let mut bundle = Bundle::new();
    for entry in archive.entries().unwrap() {
        let mut entry = entry.unwrap();
        let mut contents = String::new();
        entry.read_to_string(&mut contents).unwrap();
        let name = entry.path().unwrap().file_stem().unwrap().display().to_string();
        bundle.insert(name, serde_json::from_str(&contents).unwrap());
    }
    assert_eq!(bundle["manifest"]["parts"], output["parts"]);
    bundle
}

/// Returns, by file name, the manifest's reason for each part that could not be collected.
fn problems(bundle: &Bundle) -> BTreeMap<&str, &str> {
    let parts = bundle["manifest"]["parts"].as_array().unwrap().iter();
    parts.filter_map(|part| Some((part["file"].as_str()?, part["problem"].as_str()?))).collect()
}

/// Puts the word `planted` wherever a user's private text can enter a cluster. It leaves four
/// workloads, named `running`, `done`, `waiting` and `restarting`.
fn plant_private_text(cluster: &Cluster) {
    cluster.ask("credential create hub --scope account --from-literal k=planted-credential");
    cluster.ask("template create t --scope account -e A=planted-template");
    cluster.apply("{kind: ConfigMap, name: settings, scope: account, data: {k: planted-config}}");

    cluster.submit(
        "running --template t -e B=planted-variable --env-secret C=hub,key=k \
         --label l=planted-label --annotation a=planted-note",
        "echo planted-output; echo > began; exec sleep 300",
    );
    cluster.lines("began", 1);
    cluster.run("workload exec running -- planted-program");
    cluster.submit("done", "true");
    cluster.wait_for_phase("Completed", "done");
    cluster.ask(
        "training submit waiting -g 64 -i planted-image \
         --git-sync repository=https://git.example.com/planted,path=/a",
    );
    cluster.ask("workspace submit restarting --restart-policy Always -- /planted-command");
    wait_until("a reason that quotes the command", || {
        let workload = cluster.ask("workload describe restarting");
        workload["reason"].to_string().contains("planted-command")
    });

    // Refusals can quote what was typed, and the history records them.
    cluster.refusal("training submit refused --template planted-mistake -- true");
    cluster.refusal(
        "training submit refused -i a \
         --git-sync repository=https://a:planted-url@git.example.com/a,path=/a",
    );
    let sign_in =
        cluster.signed_out("x").login_with_password("planted-for-a-name", "planted-password", "");
    assert!(!sign_in.status.success());
    assert!(cluster.ask("history").to_string().contains("planted"));
}

#[test]
fn a_bundle_describes_the_cluster_and_holds_no_secret() {
    let cluster = Cluster::start("--nodes 1");
    let robot = cluster.service_account("robot", "viewer", "account");
    let user = cluster.user("someone", "viewer", "account");
    plant_private_text(&cluster);

    // The bundle must hold neither the planted text nor any kind of credential.
    let api_token = cluster.print("auth get-token");
    let mut secrets = vec!["planted".to_owned(), PASSWORD.into(), api_token.trim().into()];
    for config in [cluster.admin().config, robot.config().config, user.config().config] {
        secrets.push(config.seed);
        // Every JWT starts with `eyJ`, so that stands in for one that was not saved.
        secrets.push(config.jwt.unwrap_or_else(|| "eyJ".into()));
    }
    let access_key = cluster.ask("access-key create k");
    let join_token = cluster.ask("node join-token");
    for secret in [
        &robot.issued["clientSecret"],
        &user.issued["temporaryPassword"],
        &access_key["clientSecret"],
        &join_token["token"],
    ] {
        secrets.push(secret.as_str().unwrap().into());
    }

    let bundle = unpack(&cluster, &cluster.ask("diagnostics"));
    let bundle_text = json!(bundle).to_string();
    for secret in &secrets {
        assert!(!bundle_text.contains(secret), "{secret} is in {bundle_text}");
    }

    // The bundle describes the services, the nodes and the organization.
    assert_eq!(problems(&bundle), BTreeMap::new());
    assert_eq!(bundle["versions"][0]["allot"], env!("CARGO_PKG_VERSION"));
    assert!(bundle["versions"][0]["natsServer"].as_str().unwrap().starts_with("2."));
    assert!(column(&bundle["status"][0]["components"], "kind").contains(&"control".into()));
    assert!(bundle["readings"].to_string().contains("control_leader"));
    assert_eq!(bundle["nodes"][0]["findings"], cluster.ask("node describe node-1")["findings"]);
    assert_eq!(bundle["node-pools"][0]["name"], "default");
    assert_eq!(bundle["projects"][0]["department"], "default");

    // The bundle describes the unfinished workloads, and has the history with its refusals.
    let workloads = bundle["workloads"].as_array().unwrap();
    let workload = |name| workloads.iter().find(|workload| workload["name"] == name);
    assert_eq!(workload("done"), None);
    assert_eq!(workload("running").unwrap()["pods"][0]["node"], "node-1");
    let waiting = cluster.ask("workload describe waiting");
    assert_eq!(workload("waiting").unwrap()["reason"], waiting["reason"]);
    assert_eq!(workload("restarting").unwrap()["kind"], "Workspace");
    let messages = column(&bundle["history"], "message");
    assert!(messages.iter().any(|message| message.contains("on node-1")));
    assert!(column(&bundle["history"], "result").contains(&"failed".into()));
}

#[test]
fn a_bundle_has_what_its_caller_may_see_and_says_what_is_missing() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.apply("[{kind: Project, name: own}, {kind: Project, name: hidden}]");
    for project in ["own", "hidden"] {
        cluster.ask(&format!("training submit {project}-work -p {project} -- true"));
    }
    let member = cluster.service_account("member", "ai-practitioner", "project/own");

    let bundle = unpack(&cluster, &member.ask("diagnostics --to own.tar.gz"));
    assert_eq!(column(&bundle["workloads"], "name"), ["own-work"]);
    assert!(!json!(bundle).to_string().contains("hidden"));
    assert!(problems(&bundle)["readings.json"].contains("cluster:read"));
    assert!(!bundle.contains_key("readings"));

    // An existing file is not overwritten.
    let (_, message) = member.refusal("diagnostics --to own.tar.gz");
    assert!(message.contains("name a new file"));
}

#[test]
fn a_bundle_is_written_even_without_a_cluster_or_a_usable_configuration() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.stop(Signal::SIGTERM);
    let bundle = unpack(&cluster, &cluster.ask("diagnostics --to down.tar.gz"));
    assert_eq!(bundle.keys().collect::<Vec<_>>(), ["manifest", "versions"]);
    assert!(problems(&bundle)["nodes.json"].starts_with("unavailable"));

    // The bundle must not quote a configuration file that cannot be parsed.
    fs::write(cluster.path("broken.json"), r#"{"bus": "planted"}"#).unwrap();
    let output = cluster.signed_out("broken").run("diagnostics --to broken.tar.gz");
    let bundle = unpack(&cluster, &succeeded(&output));
    assert!(problems(&bundle)["status.json"].contains("sign in again"));
    assert!(!json!(bundle).to_string().contains("planted"));
}
