//! `allot diagnostics`: what is in a bundle, and what never is.

use std::{collections::BTreeMap, fs, io::Read, os::unix::fs::PermissionsExt};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    cluster::{Cluster, column, wait_until},
    people::{PASSWORD, succeeded},
};

/// By the file's name without its ending.
fn unpack(cluster: &Cluster, printed: &Value) -> BTreeMap<String, Value> {
    let file = fs::File::open(cluster.path(printed["file"].as_str().unwrap())).unwrap();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(file));
    let entries = archive.entries().unwrap().map(|entry| {
        let (mut entry, mut text) = (entry.unwrap(), String::new());
        entry.read_to_string(&mut text).unwrap();
        (
            entry.path().unwrap().file_stem().unwrap().display().to_string(),
            serde_json::from_str(&text).unwrap(),
        )
    });
    let all: BTreeMap<_, Value> = entries.collect();
    assert_eq!(all["manifest"]["parts"], printed["parts"]);
    all
}

fn problems(bundle: &BTreeMap<String, Value>) -> BTreeMap<&str, &str> {
    let parts = bundle["manifest"]["parts"].as_array().unwrap().iter();
    parts.filter_map(|part| Some((part["file"].as_str()?, part["problem"].as_str()?))).collect()
}

#[test]
fn a_bundle_tells_how_the_cluster_stands_and_holds_no_secret() {
    let cluster = Cluster::start("--nodes 1");
    let (robot, user) =
        (cluster.robot("robot", "viewer", "account"), cluster.user("someone", "viewer", "account"));
    cluster.ask("credential create hub --scope account --from-literal k=planted-credential");
    cluster.ask("template create t --scope account -e A=planted-template");
    cluster.apply("{kind: ConfigMap, name: settings, scope: account, data: {k: planted-config}}");
    let flags = "--template t -e B=planted-variable --env-secret C=hub,key=k --label l=planted-label --annotation a=planted-note";
    cluster
        .submit(&format!("running {flags}"), "echo planted-output; echo > began; exec sleep 300");
    cluster.lines("began", 1);
    cluster.run("workload exec running -- planted-program");
    cluster.submit("done", "true");
    cluster.reach("Completed", "done");
    cluster.ask(
        "training submit waiting -g 64 -i planted-image --git-sync repository=https://git.example.com/planted,path=/a",
    );
    cluster.ask("workspace submit restarting --restart-policy Always -- /planted-command");
    wait_until("a reason that quotes the command", || {
        cluster.ask("workload describe restarting")["reason"]
            .to_string()
            .contains("planted-command")
    });
    cluster.refusal("training submit refused --template planted-mistake -- true");
    cluster
        .refusal("training submit refused -i a --git-sync repository=https://a:planted-url@git.example.com/a,path=/a");
    assert!(
        !cluster
            .stranger("x")
            .with_password("planted-for-a-name", "planted-password", "")
            .status
            .success()
    );
    assert!(cluster.ask("history").to_string().contains("planted"));

    let mut secrets =
        vec!["planted".to_owned(), PASSWORD.into(), cluster.print("auth get-token").trim().into()];
    for config in [cluster.admin().config, robot.config().config, user.config().config] {
        secrets.extend([config.seed, config.jwt.unwrap_or_else(|| "eyJ".into())]);
    }
    let issued = [&robot.issued["clientSecret"], &user.issued["temporaryPassword"]];
    let (key, token) = (cluster.ask("access-key create k"), cluster.ask("node join-token"));
    secrets.extend(
        issued
            .into_iter()
            .chain([&key["clientSecret"], &token["token"]])
            .map(|own| own.as_str().unwrap().into()),
    );

    let bundle = unpack(&cluster, &cluster.ask("diagnostics"));
    let whole = json!(bundle).to_string();
    secrets.iter().for_each(|secret| assert!(!whole.contains(secret), "{secret} is in {whole}"));
    assert_eq!(problems(&bundle), BTreeMap::new());
    assert_eq!(bundle["versions"][0]["allot"], env!("CARGO_PKG_VERSION"));
    assert!(bundle["versions"][0]["natsServer"].as_str().unwrap().starts_with("2."));
    assert!(column(&bundle["status"][0]["components"], "kind").contains(&"control".into()));
    assert!(bundle["readings"].to_string().contains("control_leader"));
    assert_eq!(bundle["nodes"][0]["findings"], cluster.ask("node describe node-1")["findings"]);
    assert_eq!(
        [&bundle["node-pools"][0]["name"], &bundle["projects"][0]["department"]],
        ["default", "default"]
    );
    let workload =
        |name| bundle["workloads"].as_array().unwrap().iter().find(|own| own["name"] == name);
    assert_eq!(workload("done"), None);
    assert_eq!(workload("running").unwrap()["pods"][0]["node"], "node-1");
    assert_eq!(
        workload("waiting").unwrap()["reason"],
        cluster.ask("workload describe waiting")["reason"]
    );
    assert_eq!(workload("restarting").unwrap()["kind"], "Workspace");
    assert!(
        column(&bundle["history"], "message").iter().any(|message| message.contains("on node-1"))
    );
    assert!(column(&bundle["history"], "result").contains(&"failed".into()));
}

#[test]
fn a_bundle_has_what_its_caller_may_see_and_says_what_is_missing() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.apply("[{kind: Project, name: own}, {kind: Project, name: hidden}]");
    for project in ["own", "hidden"] {
        cluster.ask(&format!("training submit {project}-work -p {project} -- true"));
    }
    let member = cluster.robot("member", "ai-practitioner", "project/own");
    let bundle = unpack(&cluster, &member.ask("diagnostics --to own.tar.gz"));
    assert_eq!(column(&bundle["workloads"], "name"), ["own-work"]);
    assert!(!json!(bundle).to_string().contains("hidden"));
    assert!(
        problems(&bundle)["readings.json"].contains("cluster:read")
            && !bundle.contains_key("readings")
    );
    assert!(member.refusal("diagnostics --to own.tar.gz").1.contains("name a new file"));
}

#[test]
fn there_is_a_bundle_without_a_cluster_or_a_usable_configuration() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.stop(Signal::SIGTERM);
    let bundle = unpack(&cluster, &cluster.ask("diagnostics --to down.tar.gz"));
    assert_eq!(bundle.keys().collect::<Vec<_>>(), ["manifest", "versions"]);
    assert!(problems(&bundle)["nodes.json"].starts_with("unavailable"));

    fs::write(cluster.path("broken.json"), r#"{"bus": "planted"}"#).unwrap();
    let bundle = unpack(
        &cluster,
        &succeeded(&cluster.stranger("broken").run("diagnostics --to broken.tar.gz")),
    );
    assert!(
        problems(&bundle)["status.json"].contains("sign in again")
            && !json!(bundle).to_string().contains("planted")
    );
}
