//! From a Kubernetes object to a submission.
//!
//! What is understood is taken out of the object as it is read, so whatever is left in the end has been dropped, and is
//! named in a warning. What the work could not rightly run without is refused instead.

mod metadata;
mod pod;
mod taking;
mod volumes;

use allot_bus_schemas::{Refusal, SubmitWorkload};
use allot_documents::{Node, Problem};
use metadata::Metadata;
use serde_json::{Value, json};
use taking::{at, count, each, left_over, take, take_text};

const KINDS: &str =
    "Pod, Job, Deployment, PyTorchJob, TFJob, MPIJob, XGBoostJob, JAXJob or LeaderWorkerSet";

/// Kubeflow's: each with its framework, and the field that has its pods.
const JOBS: [(&str, &str, &str); 5] = [
    ("PyTorchJob", "PyTorch", "pytorchReplicaSpecs"),
    ("TFJob", "TF", "tfReplicaSpecs"),
    ("MPIJob", "MPI", "mpiReplicaSpecs"),
    ("XGBoostJob", "XGBoost", "xgbReplicaSpecs"),
    ("JAXJob", "JAX", "jaxReplicaSpecs"),
];

struct Reader {
    metadata: Metadata,
    warnings: Vec<String>,
    restarts: Option<&'static str>,
}

pub struct Read {
    pub submit: SubmitWorkload,
    pub warnings: Vec<String>,
    /// If it has a `generateName` instead of a name.
    pub name_prefix: Option<String>,
}

pub fn read(node: &Node) -> Result<Read, Problem> {
    let located = |refusal: Refusal| Problem { line: Some(node.line_of(&refusal.field)), refusal };
    let whole: Value = node.read()?;
    let mut object = whole.clone();
    let mut reader = Reader { metadata: Metadata::default(), warnings: Vec::new(), restarts: None };
    let name_prefix = metadata::name_prefix(at(&mut object, "metadata"));
    let submission = reader.object(&mut object).map_err(located)?;
    reader.warnings.extend(
        left_over(&whole, &object)
            .into_iter()
            .map(|path| format!("{path} is left out: Allot has nothing like it")),
    );
    let text = submission.to_string();
    let read = allot_documents::parse(text.as_bytes(), 2 * text.len())
        .and_then(|all| all.iter().map(Node::read).next().transpose());
    let submit = read.map_err(|problem| Problem { line: Some(node.line), ..problem })?;
    Ok(Read { submit: submit.unwrap_or_default(), warnings: reader.warnings, name_prefix })
}

impl Reader {
    /// As a manifest would have it.
    fn object(&mut self, object: &mut Value) -> Result<Value, Refusal> {
        take(object, "apiVersion");
        take(object, "status");
        let stated = take_text(object, "kind").unwrap_or_default();
        let kind = KINDS
            .split([',', ' '])
            .find(|own| own.len() > 2 && own.eq_ignore_ascii_case(stated.trim()));
        let kind = kind.ok_or_else(|| not_a_workload(&stated).within("kind"))?;
        let name = self.metadata.read_object(at(object, "metadata"));
        let mut submission =
            self.pods(kind, at(object, "spec")).map_err(|refusal| refusal.within("spec"))?;
        submission["spec"]["restartPolicy"] = json!(self.restarts);
        (submission["name"], submission["sourceKind"]) = (name, kind.into());
        std::mem::take(&mut self.metadata).write(&mut submission, &mut self.warnings);
        Ok(submission)
    }

    fn pods(&mut self, kind: &str, spec: &mut Value) -> Result<Value, Refusal> {
        match kind {
            "Pod" => Ok(json!({"kind": "Training", "spec": self.pod(spec, &Value::Null)?})),
            "Job" => self.job(spec),
            "Deployment" => {
                take(spec, "selector");
                let (replicas, mut own) =
                    (count(spec, "replicas", 1)?, self.template(spec, "template")?);
                own["autoscaling"] = json!({"minReplicas": replicas, "maxReplicas": replicas});
                own["servingPort"] = pod::serving_port(at(at(spec, "template"), "spec"));
                self.restart("Always");
                Ok(json!({"kind": "Inference", "spec": own}))
            }
            "LeaderWorkerSet" => self.leaders_and_workers(spec),
            _ => {
                let (_, framework, field) =
                    JOBS.into_iter().find(|(own, ..)| *own == kind).unwrap_or_default();
                self.distributed(spec, framework, field)
            }
        }
    }

    fn template(&mut self, above: &mut Value, field: &str) -> Result<Value, Refusal> {
        let template = at(above, field);
        let fractions = self.metadata.read_template(at(template, "metadata"));
        self.pod(at(template, "spec"), &fractions)
            .map_err(|refusal| refusal.within("spec").within(field))
    }

    /// A workload has one policy, which is the most persistent of its pods'.
    fn restart(&mut self, policy: &str) {
        if self.restarts != Some("Always") && policy != "Never" {
            self.restarts = Some(if policy == "Always" { "Always" } else { "OnFailure" });
        }
    }

    fn job(&mut self, spec: &mut Value) -> Result<Value, Refusal> {
        let (at_once, runs) = (count(spec, "parallelism", 1)?, count(spec, "completions", 0)?);
        take(spec, "completionMode");
        let mut own = self.template(spec, "template")?;
        (own["backoffLimit"], self.restarts) = (take(spec, "backoffLimit"), Some("OnFailure"));
        if at_once != 1 || runs > 1 {
            (own["parallelism"], own["completions"]) =
                (at_once.into(), if runs == 0 { at_once } else { runs }.into());
        }
        take_lifetimes(spec, &mut own)?;
        Ok(json!({"kind": "Training", "spec": own}))
    }

    fn leaders_and_workers(&mut self, spec: &mut Value) -> Result<Value, Refusal> {
        let (replicas, group) = (count(spec, "replicas", 1)?, at(spec, "leaderWorkerTemplate"));
        let mut read = || {
            let (size, workers) =
                (count(group, "size", 1)?, self.template(group, "workerTemplate")?);
            let leader = if group["leaderTemplate"].is_null() {
                workers.clone()
            } else {
                self.template(group, "leaderTemplate")?
            };
            take(group, "restartPolicy");
            Ok::<_, Refusal>((size, workers, leader))
        };
        let (size, workers, leader) =
            read().map_err(|refusal| refusal.within("leaderWorkerTemplate"))?;
        self.restart("Always");
        let mut submission = match size {
            1 => json!({"spec": leader}),
            _ => json!({"spec": workers, "leaderSpec": leader}),
        };
        submission["kind"] = "Distributed".into();
        let own = &mut submission["spec"];
        (own["minReplicas"], own["maxReplicas"]) = (replicas.into(), replicas.into());
        own["numWorkers"] = if size == 1 { replicas } else { size - 1 }.into();
        Ok(self.move_grace(submission, "leaderSpec"))
    }

    fn distributed(
        &mut self,
        spec: &mut Value,
        framework: &str,
        field: &str,
    ) -> Result<Value, Refusal> {
        let (mut master, mut workers) = (None, None);
        each(at(spec, field), |role, replicas| {
            let (number, own) = (count(replicas, "replicas", 1)?, self.template(replicas, "template")?);
            take_text(replicas, "restartPolicy").iter().for_each(|policy| self.restart(policy));
            match role.to_ascii_lowercase().as_str() {
                "worker" => workers = Some((number, own)),
                "master" | "chief" | "launcher" if number == 1 && master.is_none() => master = Some(own),
                _ => {
                    return Err(Refusal::invalid(
                        "there can be workers, and one master, chief or launcher; remove any others",
                    ));
                }
            }
            Ok(())
        })
        .map_err(|refusal| refusal.within(field))?;
        let workers = workers.or_else(|| Some((1, master.take()?)));
        let (number, mut own) = workers
            .ok_or_else(|| Refusal::invalid("it has no pods; give it a Worker").within(field))?;
        (own["distributedFramework"], own["numWorkers"]) = (framework.into(), number.into());
        own["backoffLimit"] = take(at(spec, "runPolicy"), "backoffLimit");
        for bound in ["minReplicas", "maxReplicas"] {
            own[bound] = take(at(spec, "elasticPolicy"), bound);
        }
        own["cleanPodPolicy"] = take(at(spec, "runPolicy"), "cleanPodPolicy");
        own["slotsPerWorker"] =
            take(spec, if framework == "MPI" { "slotsPerWorker" } else { "nprocPerNode" });
        if ["auto", "gpu"].iter().any(|word| own["slotsPerWorker"] == *word) {
            own["slotsPerWorker"] = Value::Null;
        }
        take_lifetimes(at(spec, "runPolicy"), &mut own)?;
        // The job ends with its pods, whatever its workers' policy.
        self.restarts = self.restarts.and(Some("OnFailure"));
        Ok(self.move_grace(
            json!({"kind": "Distributed", "spec": own, "masterSpec": master}),
            "masterSpec",
        ))
    }

    /// A workload has one grace period.
    fn move_grace(&mut self, mut submission: Value, holder: &str) -> Value {
        const GRACE: &str = "terminationGracePeriodSeconds";
        let own = submission.get_mut(holder).map(|spec| take(spec, GRACE)).unwrap_or_default();
        if !own.is_null() && own != submission["spec"][GRACE] {
            self.warnings.push(format!("all its pods have the workers' {GRACE}"));
        }
        submission
    }
}

fn take_lifetimes(from: &mut Value, own: &mut Value) -> Result<(), Refusal> {
    if take(from, "suspend") == true {
        return Err(Refusal::invalid(
            "it would start at once; remove `suspend`, and use --after or `allot workload suspend`",
        )
        .within("spec"));
    }
    own["timeLimitSeconds"] = take(from, "activeDeadlineSeconds");
    own["autoDeletionTimeAfterCompletionSeconds"] = take(from, "ttlSecondsAfterFinished");
    Ok(())
}

fn not_a_workload(kind: &str) -> Refusal {
    let remedy = match kind {
        "Secret" => "make it with `allot credential create`, and take it out of the file",
        "ConfigMap" => "make it with `allot config-map create`, and take it out of the file",
        "PersistentVolumeClaim" => {
            "make it with `allot volume create`, and take it out of the file"
        }
        "Service" => {
            "take it out of the file: a Deployment's containerPort gets a URL, and other kinds can have a hostPort"
        }
        _ => {
            return Refusal::invalid(format!(
                "Allot does not run a {kind:?}; write it as a {KINDS}"
            ));
        }
    };
    Refusal::invalid(format!("a {kind} is no workload; {remedy}"))
}
