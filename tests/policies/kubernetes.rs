//! How Kubernetes objects are read as workloads.

use allot_bus_schemas::{ErrorCode, Word};
use serde_json::{Value, json};

use super::{Account, violations};

pub const JOB: &str = include_str!("samples/job.yaml");
pub const PYTORCH_JOB: &str = include_str!("samples/pytorchjob.yaml");

/// The smallest pod template.
const TEMPLATE: &str = "{spec: {containers: [{name: c, image: a}]}}";

fn object(kind: &str, spec: &str) -> String {
    format!("{{apiVersion: v1, kind: {kind}, metadata: {{name: w}}, spec: {spec}}}")
}

/// Returns a Pod that has these extra fields in its one container and in its spec.
fn pod(container_fields: &str, spec_fields: &str) -> String {
    let container = format!("{{name: c, image: a, {container_fields}}}");
    object("Pod", &format!("{{restartPolicy: Never, containers: [{container}], {spec_fields}}}"))
}

#[test]
fn a_job_means_what_its_native_form_does() {
    let native = "{kind: Training, name: tune, spec: {
        image: 'registry.example/speech/tuner:3', command: python tune.py, \
        args: --rate 0.001 'two words', workingDir: /code,
        priorityClass: medium, category: Build, restartPolicy: OnFailure, backoffLimit: 2, \
        terminationGracePeriodSeconds: 45, labels: [{name: team, value: speech}],
        environmentVariables: [{name: EPOCHS, value: '10'}, \
        {name: NODE, podFieldRef: {path: spec.nodeName}}],
        compute: {gpuPortionRequest: 0.25, cpuCoreRequest: 1.5, cpuCoreLimit: 4, \
        cpuMemoryRequest: 8Gi, cpuMemoryLimit: 8Gi},
        nodeAffinityRequired: \
        {nodeSelectorTerms: [{matchExpressions: [{key: rack, operator: In, values: [a1]}]}]},
        tolerations: [{key: dedicated, operator: Equal, value: speech, effect: NoSchedule}],
        security: {runAsUid: 1200, supplementalGroups: '20,30', readOnlyRootFilesystem: true},
        probes: {readiness: {periodSeconds: 5, handler: {httpGet: {path: /ready, port: 8080}}}},
        storage: {emptyDirVolume: [{name: shm, path: /dev/shm, medium: Memory, sizeLimit: 2Gi}]}}}";
    let account = Account::new();
    let (from_job, warnings) = account.submit_as("admin", JOB).unwrap();
    let native = account.submit(native).unwrap();
    assert_eq!(json!(from_job.spec), json!(native.spec));
    assert_eq!(from_job.needs, native.needs);
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn a_pytorch_job_is_a_gang_with_a_master() {
    let submitted = Account::new().submit(PYTORCH_JOB).unwrap();
    let needs = submitted.needs.unwrap();
    assert_eq!(needs.min_replicas, 3);
    assert_eq!(needs.worker.unwrap().gpu_devices, 2);
    assert_eq!(needs.master.unwrap().gpu_devices, 1);
    assert_eq!(needs.required_level, "rack");

    let spec = submitted.spec.unwrap();
    assert_eq!(spec.backoff_limit, Some(3));
    assert_eq!(spec.distributed_framework().word(), "PyTorch");
    assert_eq!(spec.args, ["--shard"]);
    assert_eq!(submitted.master_spec.unwrap().args, [""; 0]);
}

#[test]
fn each_kind_has_its_own_priority_preemptibility_and_shape() {
    let kubeflow = |kind: &str, field: &str, master: &str| {
        let master = if master.is_empty() {
            String::new()
        } else {
            format!("{master}: {{template: {TEMPLATE}}}")
        };
        object(
            kind,
            &format!("{{{field}: {{Worker: {{replicas: 2, template: {TEMPLATE}}}, {master}}}}}"),
        )
    };
    let leader_worker_set =
        format!("{{replicas: 2, leaderWorkerTemplate: {{size: 4, workerTemplate: {TEMPLATE}}}}}");

    // Each expectation gives the kind, the priority, the preemptibility and the number of pods.
    for (yaml, expected) in [
        (pod("", ""), "Training very-high non-preemptible 1"),
        (object("Job", &format!("{{template: {TEMPLATE}}}")), "Training high non-preemptible 1"),
        (
            object("Job", &format!("{{parallelism: 2, completions: 5, template: {TEMPLATE}}}")),
            "Training high non-preemptible 5",
        ),
        (
            object("Deployment", &format!("{{replicas: 3, template: {TEMPLATE}}}")),
            "Inference very-high non-preemptible 3",
        ),
        (kubeflow("PyTorchJob", "pytorchReplicaSpecs", "Master"), "Distributed low preemptible 3"),
        (kubeflow("TFJob", "tfReplicaSpecs", "Chief"), "Distributed low preemptible 3"),
        (kubeflow("MPIJob", "mpiReplicaSpecs", "Launcher"), "Distributed low preemptible 3"),
        (kubeflow("XGBoostJob", "xgbReplicaSpecs", "Master"), "Distributed low preemptible 3"),
        (kubeflow("JAXJob", "jaxReplicaSpecs", ""), "Distributed low preemptible 2"),
        (object("LeaderWorkerSet", &leader_worker_set), "Distributed very-high non-preemptible 8"),
    ] {
        let submitted = Account::new().submit(&yaml).unwrap();
        let spec = submitted.spec.as_ref().unwrap();
        let needs = submitted.needs.as_ref().unwrap();
        let pods_per_replica = needs.workers_per_replica + u32::from(needs.leader.is_some());
        let pods_per_member =
            needs.max_replicas * pods_per_replica + u32::from(needs.master.is_some());
        let max_replicas = spec.autoscaling.and_then(|autoscaling| autoscaling.max_replicas);
        let members = max_replicas.or(spec.completions).unwrap_or(1);
        let pods = members * pods_per_member;
        let words =
            [submitted.kind().word(), spec.priority_class().word(), spec.preemptibility().word()];
        assert_eq!(format!("{} {pods}", words.join(" ")), expected, "{yaml}");
    }
}

#[test]
fn an_object_is_under_the_policy_for_the_kind_of_workload_that_it_becomes() {
    let mut account = Account::new().with_policy("account", "rules: {backoffLimit: {max: 1}}");
    account
        .try_policy(
            "admin",
            "Distributed",
            "account",
            "rules: {worker: {compute: {gpuDevicesRequest: {max: 1}}}}",
        )
        .unwrap();
    assert_eq!(violations(&account.submit(JOB).unwrap_err()), ["backoffLimit max account"]);
    assert_eq!(
        violations(&account.submit(PYTORCH_JOB).unwrap_err()),
        ["compute.gpuDevicesRequest max account"]
    );
    let privileged = account.submit(&pod("securityContext: {privileged: true}", "")).unwrap_err();
    assert_eq!(violations(&privileged), ["security.privileged canEdit system"]);
}

#[test]
fn what_cannot_be_honoured_is_named_in_a_warning_or_refused() {
    for (yaml, named) in [
        (pod("livenessProbe: {tcpSocket: {port: 1}}", ""), "spec.containers[0].livenessProbe"),
        (
            pod("securityContext: {capabilities: {add: [CHOWN], drop: [ALL]}}", ""),
            "capabilities.drop",
        ),
        (
            pod("resources: {limits: {cpu: 1, ephemeral-storage: 1Gi}}", ""),
            "limits.ephemeral-storage",
        ),
        (pod("args: ['$(A)'], env: [{name: A, value: b}]", ""), "$(A) is not expanded"),
        (
            pod("env: [{name: CUDA_VISIBLE_DEVICES, value: '0'}]", ""),
            "CUDA_VISIBLE_DEVICES is left out",
        ),
        (pod("", "serviceAccountName: s"), "spec.serviceAccountName"),
        (pod("", "volumes: [{name: unused, emptyDir: {medium: Memory}}]"), "spec.volumes"),
        (pod("", "dnsPolcy: None"), "spec.dnsPolcy"),
    ] {
        let (_, warnings) = Account::new().submit_as("admin", &yaml).unwrap();
        assert!(warnings.len() == 1 && warnings[0].contains(named), "{yaml}: {warnings:?}");
    }
    for (yaml, named) in [
        (pod("", "initContainers: [{name: i, image: a}]"), "initContainers"),
        (pod("envFrom: [{secretRef: {name: s}}]", ""), "envFrom"),
        (
            pod(
                "volumeMounts: [{name: v, mountPath: /v}]",
                "volumes: [{name: v, csi: {driver: d}}]",
            ),
            "csi",
        ),
        (pod("volumeMounts: [{name: v, mountPath: /v}]", ""), "has no volume"),
        (pod("resources: {limits: {nvidia.com/gpu: 0.5}}", ""), "gpuDevicesRequest"),
        (object("Pod", "{containers: [{image: a}, {image: b}]}"), "one container"),
        (object("TFJob", &format!("{{tfReplicaSpecs: {{PS: {{template: {TEMPLATE}}}}}}}")), "PS"),
        (object("StatefulSet", "{}"), "write it as a Pod"),
        (object("Secret", "{}"), "allot credential create"),
    ] {
        let refusal = Account::new().submit(&yaml).unwrap_err();
        assert!(
            refusal.code() == ErrorCode::Invalid && refusal.to_string().contains(named),
            "{yaml}: {refusal}"
        );
    }
}

#[test]
fn a_mount_is_writable_unless_it_says_otherwise() {
    let mut account = Account::new();
    account
        .set_up(json!({"allowInProject": {"name": "p", "add": ["host-path:/data", "nfs:filer"]}}));
    let mounts = "volumeMounts: [{name: h, mountPath: /a, subPath: x}, \
         {name: h, mountPath: /b, readOnly: true}, {name: n, mountPath: /n}]";
    let volumes = "volumes: [{name: h, hostPath: {path: /data}}, \
         {name: n, nfs: {server: filer, path: /e, readOnly: true}}]";
    let storage: Value =
        json!(account.submit(&pod(mounts, volumes)).unwrap().spec.unwrap().storage);
    assert_eq!(
        storage,
        json!({
            "hostPath": [
                {"name": "h", "path": "/data/x", "mountPath": "/a", "readOnly": false},
                {"path": "/data", "mountPath": "/b", "readOnly": true},
            ],
            "nfs": [
                {"name": "n", "server": "filer", "path": "/e", "mountPath": "/n", "readOnly": true},
            ],
        })
    );
}

#[test]
fn a_deployment_serves_one_of_its_containers_ports() {
    // Each port that is left out gets a warning.
    for (ports, served, left_out) in [
        ("[]", "none", 0),
        ("[{containerPort: 80, name: web, protocol: TCP}]", "80 http", 0),
        ("[{containerPort: 80}, {containerPort: 81}]", "80 http", 1),
        ("[{containerPort: 90, name: metrics}, {containerPort: 80, name: http}]", "80 http", 1),
        ("[{containerPort: 9000, name: grpc-api}]", "9000 grpc", 0),
        ("[{containerPort: 53, protocol: UDP}]", "none", 1),
    ] {
        let template =
            format!("{{template: {{spec: {{containers: [{{image: a, ports: {ports}}}]}}}}}}");
        let (submitted, warnings) =
            Account::new().submit_as("admin", &object("Deployment", &template)).unwrap();
        let port = match submitted.spec.unwrap().serving_port {
            Some(port) => format!("{} {}", port.container, port.protocol().word()),
            None => "none".into(),
        };
        assert_eq!(port.as_str(), served, "{ports}: {warnings:?}");
        assert_eq!(warnings.len(), left_out, "{ports}: {warnings:?}");
    }
}

#[test]
fn a_name_is_generated_from_a_prefix_unless_there_is_one() {
    let name = |metadata: &str| {
        let (submitted, warnings) =
            Account::new().submit_as("admin", &pod("", "").replace("name: w", metadata)).unwrap();
        assert_eq!(warnings, [""; 0]);
        submitted.name
    };
    let first = name("generateName: tune-");
    let second = name("generateName: tune-");
    assert_ne!(first, second);
    assert!(first.starts_with("tune-"), "{first}");
    assert_eq!(first.len(), "tune-".len() + 8, "{first}");
    assert_eq!(name("name: w, generateName: tune-"), "w");
    assert_eq!(name(&format!("generateName: {}", "a".repeat(70))).len(), 63);
}
