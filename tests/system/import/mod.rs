//! `allot import runai`. The folder `export` has a small tenant, in the shapes of Run:ai's API.

mod input;

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Output},
};

use serde_json::{Value, json};

use super::{
    cluster::{ALLOT, Cluster, column, text},
    people::succeeded,
};

const EXPORT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/system/import/export");

/// In the folder, and with no cluster to ask.
fn import(folder: &Path, words: &[&str]) -> Output {
    let mut command = Command::new(ALLOT);
    command
        .args(["import", "runai"])
        .args(words)
        .current_dir(folder)
        .env("ALLOT_CONFIG", folder.join("none.json"));
    command.env_remove("ALLOT_CLUSTER").output().unwrap()
}

/// Each as `KIND NAME FIELD`.
fn noted(report: &Value, status: &str) -> Vec<String> {
    let notes = report["notes"].as_array().unwrap().iter().filter(|note| note["status"] == status);
    notes
        .map(|note| {
            ["kind", "name", "field"].map(|key| note[key].as_str().unwrap()).join(" ").trim().into()
        })
        .collect()
}

fn imported() -> (Cluster, Value) {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let report = cluster.ask(&format!("import runai {}", shlex::try_quote(EXPORT).unwrap()));
    let applied = cluster.ask("apply -f runai.yaml");
    assert_eq!(applied.as_array().unwrap().len(), report["objects"].as_array().unwrap().len());
    (cluster, report)
}

#[test]
fn the_organization_and_its_access_arrive_and_a_second_apply_changes_nothing() {
    let (cluster, _) = imported();
    assert!(
        column(&cluster.ask("apply -f runai.yaml"), "result")
            .iter()
            .all(|result| result == "unchanged")
    );

    let vision = cluster.ask("project describe vision");
    assert_eq!(vision["department"], "applied-research");
    assert_eq!(
        vision["quota"]["default"]["gpu"],
        json!({"deserved": 2.5, "limit": 4, "overQuotaWeight": 3})
    );
    assert_eq!(vision["quota"]["default"]["rank"], "high");
    let queue = vision["queues"]
        .as_array()
        .unwrap()
        .iter()
        .find(|queue| queue["nodePool"] == "default")
        .unwrap();
    assert_eq!([&queue["cpu"]["quota"], &queue["memory"]["quota"]], [32, 256_000_000_000_u64]);
    assert_eq!(
        vision["schedulingRules"],
        json!({"workspace": {"idleGpuLimit": "7200s", "nodeTypes": ["dgx"]}})
    );
    assert_eq!(
        cluster.ask("project describe speech")["defaultNodePools"],
        json!(["h100", "default"])
    );
    assert_eq!(
        cluster.ask("department describe applied-research")["quota"]["h100"]["gpu"]["limit"],
        24
    );
    let pool = &cluster.ask("nodepool describe h100")["settings"];
    assert_eq!([&pool["topology"], &pool["label"]["value"]], ["fabric", "NVIDIA-H100-80GB-HBM3"]);

    let rules = cluster.ask("access-rule list");
    let rule = |rule: &Value| {
        ["subject", "role", "scope"].map(|key| rule[key].as_str().unwrap()).join(" ")
    };
    assert_eq!(
        rules.as_array().unwrap().iter().map(rule).collect::<Vec<_>>(),
        [
            "admin system-administrator account",
            "lead@example.com department-administrator department/applied-research",
            "researcher@example.com ai-practitioner project/vision",
            "newcomer@example.com project-administrator project/speech",
            "Vision Team data-and-storage-administrator cluster/default",
            "tooling asset-administrator account",
            "nightly-ci mlops project/speech",
            "nightly-ci ai-practitioner project/vision",
        ]
    );
    assert_eq!(
        cluster.ask("role describe mlops")["permissionSets"],
        json!(["inferenceEditAccess", "nodesReadAccess"])
    );
    assert_eq!(cluster.ask("service-account describe old-bot")["disabled"], true);
    let is_sso = |name| cluster.ask(&format!("user describe {name}@example.com"))["sso"] == true;
    assert_eq!(["lead", "researcher", "newcomer"].map(is_sso), [false, true, true]);
}

#[test]
fn the_assets_and_policies_shape_workloads_once_the_listed_commands_are_run() {
    let (cluster, report) = imported();
    fs::write(cluster.path("FILE"), "value").unwrap();
    for note in
        report["notes"].as_array().unwrap().iter().filter(|note| note["kind"] == "Credential")
    {
        cluster.ask(
            note["remedy"]
                .as_str()
                .unwrap()
                .strip_prefix("run `allot ")
                .unwrap()
                .trim_end_matches('`'),
        );
    }
    assert_eq!(column(&cluster.ask("credential list"), "name").len(), 3);
    cluster.ask("project allow vision nfs:nfs.example.com");

    cluster.ask("workspace submit lab -p vision --template lab -e DATASET=cats");
    let spec = &cluster.ask("workload describe lab -p vision")["spec"];
    assert_eq!(spec["args"], json!(["--NotebookApp.token=", "--title", "my lab"]));
    assert_eq!(
        [&spec["compute"]["gpuPortionRequest"], &spec["security"]["runAsUid"]],
        [0.5, 1042.0]
    );
    assert_eq!(spec["storage"]["nfs"][0]["mountPath"], "/mnt/sets");
    assert_eq!(spec["exposedUrls"][0]["authorizedGroups"], json!(["Vision Team"]));
    let variables = spec["environmentVariables"].as_array().unwrap();
    assert!(variables.contains(&json!({"name": "MAX_TOKENS", "value": "64"})), "{spec}");
    assert!(
        variables.contains(&json!({"name": "HF_TOKEN", "secret": {"name": "hub", "key": "token"}})),
        "{spec}"
    );

    let (code, message) = cluster.refusal("training submit big -p vision --template finetune -g 5");
    assert!(code == "policy" && message.contains("gpuDevicesRequest"), "{message}");
    assert_eq!(cluster.refusal("workspace submit bare -p vision -- true").0, "policy");
    cluster.ask(
        "training submit tune -p vision --template finetune --datasource code --datasource lake",
    );
    let spec = &cluster.ask("workload describe tune -p vision")["spec"];
    assert_eq!(spec["labels"], json!([{"name": "cost-centre", "value": "0042"}]));
    assert_eq!(spec["storage"]["nfs"][0]["mountPath"], "/data");
    assert_eq!(
        [
            &spec["storage"]["git"][0]["passwordSecret"],
            &spec["storage"]["s3"][0]["accessKeySecret"]
        ],
        ["git-reader", "lake"]
    );
}

#[test]
fn a_dry_run_lists_all_that_is_not_carried_over_and_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let report = succeeded(&import(folder.path(), &[EXPORT, "--dry-run", "-o", "json"]));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    assert_eq!(
        noted(&report, "skipped"),
        [
            "AccessRule researcher@example.com as System administrator",
            "ComputeResource mine",
            "Policy policy"
        ]
    );
    assert_eq!(
        noted(&report, "left-out"),
        [
            "NodePool h100 overProvisioningRatio",
            "Department Applied Research defaultNodePools",
            "Project vision description",
            "Project speech resources",
            "Project speech schedulingRules.training.timeLimit",
            "Role MLOps kubernetesPermissions",
            "Role MLOps permissionSets[dashboardsReadAccess]",
            "Environment jupyter spec.connections",
            "Environment jupyter spec.connections[Runs]",
            "Environment jupyter spec.environmentVariables[WANDB_API_KEY]",
            "Environment jupyter workloadSupportedTypes",
            "DataSource settings spec.storage.configMapVolume.defaultMode",
            "Template finetune spec.args",
            "Template finetune spec.environmentVariables[NGC]",
            "Template finetune spec.podAffinity",
            "Template finetune spec.ports[80]",
            "Policy policy",
            "Policy policy defaults.environmentVariables.instances[DB_PASSWORD]",
            "Policy policy defaults.ports.attributes.toolName",
            "Policy policy imposedAssets[code]",
            "Policy policy rules.ports.attributes.customExternalPort",
            "Policy policy rules.ports.attributes.serviceType.options[0]",
        ]
    );
    let words = text(&import(folder.path(), &[EXPORT, "--dry-run"]).stdout);
    for expected in
        ["asset-administrator", "L2 researcher becomes ai-practitioner", "Nothing was written"]
    {
        assert!(words.contains(expected), "{words}");
    }
}

#[test]
fn no_secret_is_written_or_printed_and_no_file_is_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let (done, file) = (import(folder.path(), &[EXPORT]), folder.path().join("runai.yaml"));
    let written = fs::read_to_string(&file).unwrap();
    assert!(written.contains("https://git.example.com/vision.git"), "{written}");
    assert!(
        [&written, &text(&done.stdout), &text(&done.stderr)]
            .iter()
            .all(|all| !all.contains("planted"))
    );
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(text(&import(folder.path(), &[EXPORT, "--to", "-"]).stdout), written);

    fs::write(&file, "edited").unwrap();
    assert!(text(&import(folder.path(), &[EXPORT]).stderr).contains("name a new file with --to"));
    assert_eq!(fs::read_to_string(&file).unwrap(), "edited");
}
