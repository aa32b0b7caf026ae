//! `allot import runai`, which turns saved responses of Run:ai's API into a manifest.
//!
//! The folder `export` holds such responses for a small tenant. Every secret value in them contains
//! the word "planted".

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

/// Runs `allot import runai` in this folder. No cluster is configured, since it must need none.
fn import(folder: &Path, arguments: &[&str]) -> Output {
    Command::new(ALLOT)
        .args(["import", "runai"])
        .args(arguments)
        .current_dir(folder)
        .env("ALLOT_CONFIG", folder.join("none.json"))
        .env_remove("ALLOT_CLUSTER")
        .output()
        .unwrap()
}

/// Joins these fields of an object with spaces, so that a test can compare it as one line.
fn summarize(object: &Value, fields: [&str; 3]) -> String {
    fields.map(|field| object[field].as_str().unwrap()).join(" ")
}

/// Returns the report's notes that have this status, each as `KIND NAME FIELD`. A note about a
/// whole object has no field.
fn notes_with_status(report: &Value, status: &str) -> Vec<String> {
    let notes = report["notes"].as_array().unwrap().iter().filter(|note| note["status"] == status);
    notes.map(|note| summarize(note, ["kind", "name", "field"]).trim().to_owned()).collect()
}

/// Starts a cluster, and imports and applies the example export. Also returns the import's report.
fn cluster_with_imported_export() -> (Cluster, Value) {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let report = cluster.ask(&format!("import runai {}", shlex::try_quote(EXPORT).unwrap()));
    let applied = cluster.ask("apply -f runai.yaml");
    assert_eq!(applied.as_array().unwrap().len(), report["objects"].as_array().unwrap().len());
    (cluster, report)
}

#[test]
fn the_organization_and_its_access_rules_are_imported_and_a_second_apply_changes_nothing() {
    let (cluster, _) = cluster_with_imported_export();
    let results = column(&cluster.ask("apply -f runai.yaml"), "result");
    assert!(results.iter().all(|result| result == "unchanged"), "{results:?}");

    // Projects, departments and node pools keep their quotas and settings.
    let vision = cluster.ask("project describe vision");
    assert_eq!(vision["department"], "applied-research");
    assert_eq!(
        vision["quota"]["default"]["gpu"],
        json!({"deserved": 2.5, "limit": 4, "overQuotaWeight": 3})
    );
    assert_eq!(vision["quota"]["default"]["rank"], "high");
    let queues = vision["queues"].as_array().unwrap();
    let default_queue = queues.iter().find(|queue| queue["nodePool"] == "default").unwrap();
    assert_eq!(default_queue["cpu"]["quota"], 32_u64);
    assert_eq!(default_queue["memory"]["quota"], 256_000_000_000_u64);
    assert_eq!(
        vision["schedulingRules"],
        json!({"workspace": {"idleGpuLimit": "7200s", "nodeTypes": ["dgx"]}})
    );
    let speech = cluster.ask("project describe speech");
    assert_eq!(speech["defaultNodePools"], json!(["h100", "default"]));
    let department = cluster.ask("department describe applied-research");
    assert_eq!(department["quota"]["h100"]["gpu"]["limit"], 24);
    let pool_settings = &cluster.ask("nodepool describe h100")["settings"];
    assert_eq!(pool_settings["topology"], "fabric");
    assert_eq!(pool_settings["label"]["value"], "NVIDIA-H100-80GB-HBM3");

    // Access rules, custom roles, service accounts and users are imported too.
    let rules = cluster.ask("access-rule list");
    let rules: Vec<_> = rules
        .as_array()
        .unwrap()
        .iter()
        .map(|rule| summarize(rule, ["subject", "role", "scope"]))
        .collect();
    assert_eq!(
        rules,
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
fn imported_assets_and_policies_shape_workloads_once_the_reports_commands_are_run() {
    let (cluster, report) = cluster_with_imported_export();

    // Secrets are not imported. For each credential, the report gives a command that creates it,
    // with the placeholder `FILE` for the file that holds the value.
    fs::write(cluster.path("FILE"), "value").unwrap();
    for note in report["notes"].as_array().unwrap() {
        if note["kind"] == "Credential" {
            let remedy = note["remedy"].as_str().unwrap();
            cluster.ask(remedy.strip_prefix("run `allot ").unwrap().trim_end_matches('`'));
        }
    }
    assert_eq!(column(&cluster.ask("credential list"), "name").len(), 3);
    cluster.ask("project allow vision nfs:nfs.example.com");

    // A workspace gets what its imported template and that template's assets specify.
    cluster.ask("workspace submit lab -p vision --template lab -e DATASET=cats");
    let spec = &cluster.ask("workload describe lab -p vision")["spec"];
    assert_eq!(spec["args"], json!(["--NotebookApp.token=", "--title", "my lab"]));
    assert_eq!(spec["compute"]["gpuPortionRequest"], 0.5);
    assert_eq!(spec["security"]["runAsUid"], 1042.0);
    assert_eq!(spec["storage"]["nfs"][0]["mountPath"], "/mnt/sets");
    assert_eq!(spec["exposedUrls"][0]["authorizedGroups"], json!(["Vision Team"]));
    let variables = spec["environmentVariables"].as_array().unwrap();
    assert!(variables.contains(&json!({"name": "MAX_TOKENS", "value": "64"})), "{spec}");
    assert!(
        variables.contains(&json!({"name": "HF_TOKEN", "secret": {"name": "hub", "key": "token"}})),
        "{spec}"
    );

    // The imported policies are enforced.
    let (code, message) = cluster.refusal("training submit big -p vision --template finetune -g 5");
    assert_eq!(code, "policy", "{message}");
    assert!(message.contains("gpuDevicesRequest"), "{message}");
    assert_eq!(cluster.refusal("workspace submit bare -p vision -- true").0, "policy");

    // A job that keeps to the policies is accepted, and its data sources refer to their
    // credentials.
    cluster.ask(
        "training submit tune -p vision --template finetune --datasource code --datasource lake",
    );
    let spec = &cluster.ask("workload describe tune -p vision")["spec"];
    assert_eq!(spec["labels"], json!([{"name": "cost-centre", "value": "0042"}]));
    assert_eq!(spec["storage"]["nfs"][0]["mountPath"], "/data");
    assert_eq!(spec["storage"]["git"][0]["passwordSecret"], "git-reader");
    assert_eq!(spec["storage"]["s3"][0]["accessKeySecret"], "lake");
}

#[test]
fn a_dry_run_lists_all_that_is_not_carried_over_and_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let report = succeeded(&import(folder.path(), &[EXPORT, "--dry-run", "-o", "json"]));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);

    // "skipped" is for a whole object, and "left-out" is for a part of an imported object.
    assert_eq!(
        notes_with_status(&report, "skipped"),
        [
            "AccessRule researcher@example.com as System administrator",
            "ComputeResource mine",
            "Policy policy"
        ]
    );
    assert_eq!(
        notes_with_status(&report, "left-out"),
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

    let printed = text(&import(folder.path(), &[EXPORT, "--dry-run"]).stdout);
    for expected in
        ["asset-administrator", "L2 researcher becomes ai-practitioner", "Nothing was written"]
    {
        assert!(printed.contains(expected), "{printed}");
    }
}

#[test]
fn no_secret_is_written_or_printed_and_no_file_is_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let output = import(folder.path(), &[EXPORT]);
    let manifest_path = folder.path().join("runai.yaml");
    let manifest = fs::read_to_string(&manifest_path).unwrap();

    // In the export, this repository's URL contains a password.
    assert!(manifest.contains("https://git.example.com/vision.git"), "{manifest}");
    assert!(!manifest.contains("planted"));
    assert!(!text(&output.stdout).contains("planted"));
    assert!(!text(&output.stderr).contains("planted"));
    assert_eq!(fs::metadata(&manifest_path).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(text(&import(folder.path(), &[EXPORT, "--to", "-"]).stdout), manifest);

    fs::write(&manifest_path, "edited").unwrap();
    assert!(text(&import(folder.path(), &[EXPORT]).stderr).contains("name a new file with --to"));
    assert_eq!(fs::read_to_string(&manifest_path).unwrap(), "edited");
}
