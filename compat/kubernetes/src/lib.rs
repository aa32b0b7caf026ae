//! Converts a Kubernetes object into the submission of an Allot workload.
//!
//! The object is first read into the structs of `objects`. The conversion then *takes* each value
//! that it honours out of those structs, and discards the fields that `ignored` lists. Whatever is
//! still there in the end has been left out, and `leftovers` names it in a warning. A field that
//! nobody thought of therefore gives a warning, and is never lost in silence.
//!
//! If the workload could not run correctly without a field, the object is refused instead.

mod container;
mod ignored;
mod leftovers;
mod metadata;
mod objects;
mod pod;
mod resources;
mod values;
mod volumes;
mod workloads;

use allot_bus_schemas::{Refusal, RestartPolicy, SubmitWorkload};
use allot_documents::{Node, Problem};
use ignored::Part;
use metadata::WorkloadMetadata;
use objects::Object;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use workloads::KubeflowJob;

const KINDS: &str =
    "Pod, Job, Deployment, PyTorchJob, TFJob, MPIJob, XGBoostJob, JAXJob or LeaderWorkerSet";

pub struct Converted {
    pub submit: SubmitWorkload,
    /// What Allot cannot honour of the object.
    pub warnings: Vec<String>,
    /// The object's `generateName`, if it has no name. The caller must then name the workload.
    pub generate_name: Option<String>,
}

pub fn convert(node: &Node) -> Result<Converted, Problem> {
    let kind = node.get("kind").and_then(Node::text).unwrap_or_default();
    let kubeflow =
        |name, job| convert_kind(node, name, |converter, spec| converter.kubeflow_job(spec, job));
    match kind.trim().to_ascii_lowercase().as_str() {
        "pod" => convert_kind(node, "Pod", Converter::bare_pod),
        "job" => convert_kind(node, "Job", Converter::job),
        "deployment" => convert_kind(node, "Deployment", Converter::deployment),
        "leaderworkerset" => convert_kind(node, "LeaderWorkerSet", Converter::leader_worker_set),
        "pytorchjob" => kubeflow("PyTorchJob", KubeflowJob::PyTorch),
        "tfjob" => kubeflow("TFJob", KubeflowJob::TensorFlow),
        "mpijob" => kubeflow("MPIJob", KubeflowJob::Mpi),
        "xgboostjob" => kubeflow("XGBoostJob", KubeflowJob::XgBoost),
        "jaxjob" => kubeflow("JAXJob", KubeflowJob::Jax),
        _ => Err(locate(node, unsupported_kind(kind).within("kind"))),
    }
}

/// Collects what an Allot workload has only once, from all the pod templates of an object.
#[derive(Default)]
struct Converter {
    metadata: WorkloadMetadata,
    restart_policy: RestartPolicy,
    warnings: Vec<String>,
}

/// Converts an object whose `spec` has the type `S`, which `convert_spec` knows.
fn convert_kind<S: Default + Serialize + DeserializeOwned>(
    node: &Node,
    kind: &str,
    convert_spec: impl FnOnce(&mut Converter, &mut S) -> Result<SubmitWorkload, Refusal>,
) -> Result<Converted, Problem> {
    let mut object: Object<S> = node.read()?;
    ignored::discard(Part::Object, &mut object.other);

    // As in Kubernetes, a name wins over `generateName`.
    let name = object.metadata.name.take();
    let mut generate_name = object.metadata.generate_name.take();
    if name.is_some() {
        generate_name = None;
    }

    let mut converter = Converter::default();
    converter.metadata.take_from_object(&mut object.metadata);
    let mut submit = convert_spec(&mut converter, &mut object.spec)
        .map_err(|refusal| locate(node, refusal.within("spec")))?;
    submit.name = name.unwrap_or_default();
    submit.source_kind = kind.to_owned();

    let Converter { metadata, restart_policy, mut warnings } = converter;
    submit.spec.get_or_insert_default().set_restart_policy(restart_policy);
    metadata.apply_to(&mut submit, &mut warnings).map_err(|refusal| locate(node, refusal))?;

    let original: Value = node.read()?;
    for path in leftovers::paths(&original, &json!(object)) {
        warnings.push(format!("{path} is left out: Allot has nothing like it"));
    }
    Ok(Converted { submit, warnings, generate_name })
}

fn locate(object: &Node, refusal: Refusal) -> Problem {
    Problem { line: Some(object.line_of(&refusal.field)), refusal }
}

fn unsupported_kind(kind: &str) -> Refusal {
    let remedy = match kind {
        "Secret" => "make it with `allot credential create`, and take it out of the file",
        "ConfigMap" => "make it with `allot config-map create`, and take it out of the file",
        "PersistentVolumeClaim" => {
            "make it with `allot volume create`, and take it out of the file"
        }
        "Service" => {
            "take it out of the file: a Deployment's containerPort gets a URL, and other kinds \
             can have a hostPort"
        }
        _ => {
            let message = format!("Allot does not run a {kind:?}; write it as a {KINDS}");
            return Refusal::invalid(message);
        }
    };
    Refusal::invalid(format!("a {kind} is not a workload; {remedy}"))
}
