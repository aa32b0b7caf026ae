//! What the first pod of a gang, its master or leader, gets from assets and policies.

use allot_bus_schemas::WorkloadSubmitted;
use serde_json::{Value, json};

use super::{Account, variables};

const ASSETS: &str = "
- {kind: Template, name: usual, scope: account, \
  spec: {image: base, command: serve, nodeType: dgx, tty: true,
   tolerations: [{name: t, key: team, operator: Exists}], \
   environmentVariables: [{name: A, value: template}],
   probes: {readiness: {handler: {tcpSocket: {port: 80}}}}}}
- {kind: ComputeResource, name: half, scope: account, \
  spec: {compute: {gpuDevicesRequest: 2, gpuPortionRequest: 0.5,
   cpuCoreRequest: 4, extendedResources: [{resource: nic, quantity: 1}]}}}
- {kind: DataSource, name: sets, scope: account, \
  spec: {storage: {s3: [{name: sets, bucket: sets, path: /sets}]}}}";

/// Submits a distributed workload with two workers. `fields` are further top-level fields.
fn submit_gang(account: &Account, framework: &str, fields: &str) -> WorkloadSubmitted {
    let spec = format!("{{numWorkers: 2, distributedFramework: {framework}}}");
    account.submit(&format!("{{kind: Distributed, name: w, spec: {spec}, {fields}}}")).unwrap()
}

/// Returns the resolved spec of a master that specifies `master`, in a workload that uses all
/// `ASSETS`.
fn master_of(framework: &str, master: &str) -> Value {
    let fields = format!(
        "template: usual, computeResource: half, dataSources: [sets], masterSpec: {master}"
    );
    json!(submit_gang(&Account::new().with_manifests(ASSETS), framework, &fields).master_spec)
}

#[test]
fn a_master_gets_what_assets_give_the_workers() {
    let fields = "template: usual, computeResource: half, dataSources: [sets], masterSpec: {}";
    let submitted = submit_gang(&Account::new().with_manifests(ASSETS), "PyTorch", fields);
    let workers = json!(submitted.spec);
    let master = json!(submitted.master_spec);
    for field in [
        "image",
        "command",
        "compute",
        "nodeType",
        "tolerations",
        "storage",
        "environmentVariables",
    ] {
        assert!(!master[field].is_null() && master[field] == workers[field], "{field}");
    }
    // Only the master gets the terminal.
    assert_eq!(master["tty"], true);
    assert_eq!(workers["tty"], Value::Null);
}

#[test]
fn a_masters_fields_override_the_assets() {
    let specified =
        "{compute: {cpuCoreRequest: 1, extendedResources: [{resource: other, quantity: 2}]},
        environmentVariables: [{name: B, value: master}], \
        storage: {emptyDirVolume: [{path: /scratch}]}}";
    let master = master_of("PyTorch", specified);
    let compute = &master["compute"];
    assert_eq!([&compute["gpuDevicesRequest"], &compute["cpuCoreRequest"]], [2, 1]);
    assert_eq!(compute["extendedResources"], json!([{"resource": "other", "quantity": "2"}]));
    assert_eq!(variables(&master), ["A=template", "B=master"]);
    assert_eq!(
        [&master["storage"]["s3"][0]["path"], &master["storage"]["emptyDirVolume"][0]["path"]],
        ["/sets", "/scratch"]
    );
}

#[test]
fn a_launcher_or_a_master_that_asks_for_no_gpus_gets_the_rest_of_a_compute_resource() {
    assert_eq!(master_of("MPI", "{}")["compute"], json!({"cpuCoreRequest": 4}));
    let master = master_of("PyTorch", "{compute: {gpuDevicesRequest: 0}}");
    assert_eq!(master["compute"], json!({"gpuDevicesRequest": 0, "cpuCoreRequest": 4}));
}

#[test]
fn a_master_gets_the_workers_defaults_unless_its_section_of_the_policy_conflicts() {
    let gpus_of_master = |framework: &str, master_defaults: &str, master_rules: &str| {
        let policy = format!(
            "defaults: {{worker: {{image: base, compute: {{gpuDevicesRequest: 2}}}}, \
             master: {{{master_defaults}}}}}
rules: {{master: {{{master_rules}}}}}"
        );
        let mut account = Account::new();
        account.try_policy("admin", "Distributed", "account", &policy).unwrap();
        let submitted = submit_gang(&account, framework, "masterSpec: {command: lead}");
        assert_eq!(submitted.master_spec.unwrap().image, "base");
        submitted.needs.unwrap().master.unwrap().gpu_devices
    };
    assert_eq!(gpus_of_master("PyTorch", "", ""), 2);
    assert_eq!(gpus_of_master("PyTorch", "", "compute: {gpuDevicesRequest: {max: 8}}"), 2);
    assert_eq!(gpus_of_master("PyTorch", "", "compute: {gpuDevicesRequest: {max: 1}}"), 0);
    assert_eq!(gpus_of_master("PyTorch", "compute: {gpuDevicesRequest: 1}", ""), 1);
    assert_eq!(gpus_of_master("MPI", "", ""), 0);
}

#[test]
fn a_leader_keeps_the_assets_program_gpus_and_probe_when_the_workers_differ() {
    let mut account = Account::new().with_manifests(ASSETS);
    let id = account.set_up(json!({"submitWorkload": {
        "kind": "Inference",
        "name": "w",
        "project": "p",
        "template": "usual",
        "computeResource": "half",
        "spec": {"numWorkers": 1},
        "leaderSpec": {},
        "workerOverrides": {"command": "join", "gpuDevicesRequest": 1},
    }}));
    let submitted = &account.state.workloads[&allot_domain::WorkloadId(id)].submitted;
    let summary = |spec: Value| {
        json!([spec["command"], spec["compute"]["gpuDevicesRequest"], spec["probes"].is_object()])
    };
    assert_eq!(summary(json!(submitted.leader_spec)), json!([["serve"], 2, true]));
    assert_eq!(summary(json!(submitted.spec)), json!([["join"], 1, false]));
}
