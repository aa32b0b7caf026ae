//! Kubernetes objects as workloads.

use allot_bus_schemas::{ErrorCode, Word};
use serde_json::{Value, json};

use super::{Account, violations};

pub const JOB: &str = include_str!("samples/job.yaml");
pub const PYTORCH_JOB: &str = include_str!("samples/pytorchjob.yaml");

const TEMPLATE: &str = "{spec: {containers: [{name: c, image: a}]}}";

fn object(kind: &str, spec: &str) -> String {
    format!("{{apiVersion: v1, kind: {kind}, metadata: {{name: w}}, spec: {spec}}}")
}

fn pod(container: &str, more: &str) -> String {
    object(
        "Pod",
        &format!(
            "{{restartPolicy: Never, containers: [{{name: c, image: a, {container}}}], {more}}}"
        ),
    )
}

#[test]
fn a_job_means_what_its_native_form_does() {
    let native = "{kind: Training, name: tune, spec: {
        image: 'registry.example/speech/tuner:3', command: python tune.py, args: --rate 0.001 'two words', workingDir: /code,
        priorityClass: medium, category: Build, restartPolicy: OnFailure, backoffLimit: 2, terminationGracePeriodSeconds: 45, labels: [{name: team, value: speech}],
        environmentVariables: [{name: EPOCHS, value: '10'}, {name: NODE, podFieldRef: {path: spec.nodeName}}],
        compute: {gpuPortionRequest: 0.25, cpuCoreRequest: 1.5, cpuCoreLimit: 4, cpuMemoryRequest: 8Gi, cpuMemoryLimit: 8Gi},
        nodeAffinityRequired: {nodeSelectorTerms: [{matchExpressions: [{key: rack, operator: In, values: [a1]}]}]},
        tolerations: [{key: dedicated, operator: Equal, value: speech, effect: NoSchedule}],
        security: {runAsUid: 1200, supplementalGroups: '20,30', readOnlyRootFilesystem: true},
        probes: {readiness: {periodSeconds: 5, handler: {httpGet: {path: /ready, port: 8080}}}},
        storage: {emptyDirVolume: [{name: shm, path: /dev/shm, medium: Memory, sizeLimit: 2Gi}]}}}";
    let account = Account::new();
    let ((read, warnings), native) =
        (account.submit_as("admin", JOB).unwrap(), account.submit(native).unwrap());
    assert_eq!(
        (json!(read.spec), read.needs, warnings),
        (json!(native.spec), native.needs, vec![])
    );
}

#[test]
fn a_pytorch_job_is_a_gang_with_a_master() {
    let read = Account::new().submit(PYTORCH_JOB).unwrap();
    let (needs, spec, master) =
        (read.needs.unwrap(), read.spec.unwrap(), read.master_spec.unwrap());
    assert_eq!(
        (needs.min_replicas, needs.worker.unwrap().gpu_devices, needs.master.unwrap().gpu_devices),
        (3, 2, 1)
    );
    assert_eq!(
        (needs.required_level.as_str(), spec.backoff_limit, spec.distributed_framework().word()),
        ("rack", Some(3), "PyTorch")
    );
    assert_eq!((spec.args, master.args), (vec!["--shard".to_owned()], vec![]));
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
    let group =
        format!("{{replicas: 2, leaderWorkerTemplate: {{size: 4, workerTemplate: {TEMPLATE}}}}}");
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
        (object("LeaderWorkerSet", &group), "Distributed very-high non-preemptible 8"),
    ] {
        let read = Account::new().submit(&yaml).unwrap();
        let (spec, needs) = (read.spec.as_ref().unwrap(), read.needs.as_ref().unwrap());
        let each = needs.workers_per_replica + u32::from(needs.leader.is_some());
        let members =
            spec.autoscaling.and_then(|own| own.max_replicas).or(spec.completions).unwrap_or(1);
        let pods = members * (needs.max_replicas * each + u32::from(needs.master.is_some()));
        let words =
            [read.kind().word(), spec.priority_class().word(), spec.preemptibility().word()];
        assert_eq!(format!("{} {pods}", words.join(" ")), expected, "{yaml}");
    }
}

#[test]
fn it_is_under_the_policy_of_the_kind_that_it_becomes() {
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
        let warnings = Account::new().submit_as("admin", &yaml).unwrap().1;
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
    let mounts = "volumeMounts: [{name: h, mountPath: /a, subPath: x}, {name: h, mountPath: /b, readOnly: true}, {name: n, mountPath: /n}]";
    let volumes = "volumes: [{name: h, hostPath: {path: /data}}, {name: n, nfs: {server: filer, path: /e, readOnly: true}}]";
    let storage: Value =
        json!(account.submit(&pod(mounts, volumes)).unwrap().spec.unwrap().storage);
    assert_eq!(
        storage,
        json!({
            "hostPath": [{"name": "h", "path": "/data/x", "mountPath": "/a", "readOnly": false}, {"path": "/data", "mountPath": "/b", "readOnly": true}],
            "nfs": [{"name": "n", "server": "filer", "path": "/e", "mountPath": "/n", "readOnly": true}],
        })
    );
}

#[test]
fn a_deployment_serves_one_of_its_containers_ports() {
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
        let (read, warnings) =
            Account::new().submit_as("admin", &object("Deployment", &template)).unwrap();
        let port = read.spec.unwrap().serving_port;
        let port = port
            .map_or("none".into(), |own| format!("{} {}", own.container, own.protocol().word()));
        assert_eq!((port.as_str(), warnings.len()), (served, left_out), "{ports}: {warnings:?}");
    }
}

#[test]
fn a_name_is_generated_from_a_prefix_unless_there_is_one() {
    let name = |metadata: &str| {
        let (read, warnings) =
            Account::new().submit_as("admin", &pod("", "").replace("name: w", metadata)).unwrap();
        assert_eq!(warnings, [""; 0]);
        read.name
    };
    let [first, second] = ["generateName: tune-"; 2].map(name);
    assert!(
        first != second && first.starts_with("tune-") && first.len() == "tune-".len() + 8,
        "{first}"
    );
    assert_eq!(name("name: w, generateName: tune-"), "w");
    assert_eq!(name(&format!("generateName: {}", "a".repeat(70))).len(), 63);
}
