//! What each part of a Kubernetes object becomes, before any rule of the cluster applies.

#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

use allot_bus_schemas::limits::MIB;
use allot_compat_kubernetes::{Converted, convert};
use allot_documents::Problem;
use serde_json::{Value, json};

const TEMPLATE: &str = "{spec: {containers: [{name: c, image: a}]}}";

fn try_convert(yaml: &str) -> Result<Converted, Problem> {
    convert(&allot_documents::parse(yaml.as_bytes(), MIB).unwrap()[0])
}

fn object(kind: &str, spec: &str) -> String {
    format!("{{apiVersion: v1, kind: {kind}, metadata: {{name: w}}, spec: {spec}}}")
}

fn pod(container_fields: &str, pod_fields: &str) -> String {
    object("Pod", &format!("{{containers: [{{image: a, {container_fields}}}], {pod_fields}}}"))
}

/// Returns the submission of an object that must give no warning.
#[track_caller]
fn submission(yaml: &str) -> Value {
    let converted = try_convert(yaml).unwrap();
    assert_eq!(converted.warnings, [""; 0]);
    json!(converted.submit)
}

#[test]
fn a_list_may_be_closed_under_its_key() {
    let yaml = "\
apiVersion: v1
kind: Pod
spec:
  containers:
  - image: a
    command: [
      'python', 'fit.py'
    ]
";
    assert_eq!(submission(yaml)["spec"]["command"], json!(["python", "fit.py"]));
}

#[test]
fn what_kubernetes_adds_to_an_object_is_ignored() {
    let yaml = "{apiVersion: apps/v1, kind: deployment, status: {replicas: 1},
        metadata: {name: w, namespace: runai-vision, uid: u, generation: 2,
                   annotations: {kubectl.kubernetes.io/last-applied-configuration: '{}'}},
        spec: {selector: {matchLabels: {a: b}}, template: {
            metadata: {creationTimestamp: now, labels: {a: b, priorityClassName: train}},
            spec: {schedulerName: s, containers: [{name: c, image: a}]}}}}";
    let submit = submission(yaml);
    assert_eq!(submit["project"], "vision");
    assert_eq!(submit["sourceKind"], "Deployment");
    assert_eq!(submit["spec"]["priorityClass"], "low");
    assert_eq!(submit["spec"]["labels"], json!([{"name": "a", "value": "b"}]));
    assert_eq!(submit["spec"]["annotations"], Value::Null);
}

#[test]
fn a_limit_without_a_request_is_also_the_request() {
    let resources = "resources: {requests: {cpu: 1500m, x.io/nic: 1},
        limits: {cpu: 4, memory: 8Gi, nvidia.com/gpu: 2, x.io/nic: 1}}";
    assert_eq!(
        submission(&pod(resources, ""))["spec"]["compute"],
        json!({
            "gpuDevicesRequest": 2, "cpuCoreRequest": 1.5, "cpuCoreLimit": 4,
            "cpuMemoryRequest": "8Gi", "cpuMemoryLimit": "8Gi",
            "extendedResources": [{"resource": "x.io/nic", "quantity": "1"}],
        })
    );
}

#[test]
fn a_containers_security_context_wins_over_its_pods() {
    let yaml = pod(
        "securityContext: {runAsUser: 2}",
        "hostIPC: true, securityContext: {runAsUser: 1, runAsGroup: 3, supplementalGroups: [4, 5]}",
    );
    assert_eq!(
        submission(&yaml)["spec"]["security"],
        json!({"runAsUid": 2, "runAsGid": 3, "supplementalGroups": "4,5", "hostIpc": true})
    );
}

#[test]
fn a_kubeflow_job_has_workers_and_a_master() {
    let spec = format!(
        "{{nprocPerNode: auto, runPolicy: {{backoffLimit: 3, suspend: false}},
          pytorchReplicaSpecs: {{Master: {{template: {TEMPLATE}}},
            Worker: {{replicas: 2, restartPolicy: Always, template: {TEMPLATE}}}}}}}"
    );
    let submit = submission(&object("PyTorchJob", &spec));
    assert_eq!(submit["masterSpec"]["image"], "a");
    assert_eq!(submit["spec"]["numWorkers"], 2);
    assert_eq!(submit["spec"]["backoffLimit"], 3);
    assert_eq!(submit["spec"]["restartPolicy"], "OnFailure");
}

#[test]
fn what_is_left_out_is_named_in_the_order_of_the_file() {
    let yaml = pod(
        "readinessProbe: {exec: {command: [x]}, periodSeconds: 1},
         resources: {limits: {cpu: 1, ephemeral-storage: 1Gi}},
         env: [{name: A, value: a},
               {name: B, valueFrom: {secretKeyRef: {key: k, optional: true}}}]",
        "dnsPolicy: None, volumes: [{name: unused, emptyDir: {}}], securityContext: {fsGroup: 1}",
    );
    let warnings = try_convert(&yaml).unwrap().warnings;
    let paths: Vec<_> = warnings.iter().filter_map(|warning| warning.split(' ').next()).collect();
    assert_eq!(
        paths,
        [
            "spec.containers[0].readinessProbe",
            "spec.containers[0].resources.limits.ephemeral-storage",
            "spec.containers[0].env[1].valueFrom.secretKeyRef.optional",
            "spec.dnsPolicy",
            "spec.volumes",
            "spec.securityContext",
        ]
    );
}

#[test]
fn what_the_workload_cannot_run_without_is_refused() {
    let job = |fields: &str| object("Job", &format!("{{{fields}, template: {TEMPLATE}}}"));
    let mount = "volumeMounts: [{name: v, mountPath: /v, subPath: s}]";
    for (yaml, expected) in [
        (job("suspend: true"), "spec.suspend: it would start at once"),
        (job("parallelism: 0"), "spec.parallelism: give a whole number, from 1"),
        (pod("", "initContainers: [{image: a}]"), "spec.initContainers: a pod has one container"),
        (pod("envFrom: [{secretRef: {name: s}}]", ""), "spec.containers.envFrom: name each"),
        (pod(mount, ""), "spec.volumes: the pod has no volume \"v\""),
        (pod(mount, "volumes: [{name: v, csi: {}}]"), "spec.volumes: Allot cannot mount a \"csi\""),
        (pod(mount, "volumes: [{name: v}]"), "spec.containers.volumeMounts: mount the whole"),
        (object("Service", "{}"), "kind: a Service is not a workload"),
    ] {
        let message = try_convert(&yaml).err().unwrap().to_string();
        assert!(message.starts_with(expected), "{yaml}: {message}");
    }
}

#[test]
fn a_value_of_the_wrong_type_is_refused_at_its_line() {
    let yaml = pod("", "\nsecurityContext: {\nrunAsUser: me}");
    let problem = try_convert(&yaml).err().unwrap();
    assert_eq!(problem.line, Some(3));
    assert_eq!(problem.refusal.field, "spec.securityContext.runAsUser");
}
