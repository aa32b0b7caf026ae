//! Policies, assets and the YAML that users write, tried on the state alone.

mod assets;
mod kubernetes;
mod merging;
mod properties;
mod roles;
mod rules;
mod scheduling_rules;
mod setting;
mod values;
mod versions;

use allot_bus_schemas::{
    ActionResult, ApplyPolicy, Refusal, Word, WorkloadKind, WorkloadSubmitted, action::Kind,
};
use allot_domain::secrets::{Unsealed, holders, open_any, reveal};
use allot_manifests::PolicyFile;
use serde_json::{Value, json};

use crate::access::Account;

impl Account {
    fn try_policy(
        &mut self,
        sender: &str,
        kind: &str,
        scope: &str,
        yaml: &str,
    ) -> Result<ActionResult, Refusal> {
        let policy = PolicyFile::read(yaml.as_bytes()).map_err(|problem| problem.refusal)?.policy;
        let workload_kind = WorkloadKind::from_word(kind).unwrap().into();
        let policy = ApplyPolicy { scope: scope.into(), workload_kind, ..policy };
        Ok(self.send(sender, json!({"applyPolicy": policy}))?.remove(0))
    }

    /// For training.
    #[track_caller]
    fn with_policy(mut self, scope: &str, yaml: &str) -> Self {
        self.try_policy("admin", "Training", scope, yaml).unwrap();
        self
    }

    fn try_apply(&mut self, sender: &str, yaml: &str) -> Result<Vec<ActionResult>, Refusal> {
        let all = allot_manifests::read(yaml.as_bytes()).map_err(|problem| problem.refusal)?;
        self.send(sender, all.iter().map(|manifest| json!(manifest.action)).collect())
    }

    #[track_caller]
    fn with(mut self, manifests: &str) -> Self {
        self.try_apply("admin", manifests).unwrap();
        self
    }

    /// What the log would record of a workload, with its values opened, and its warnings. Nothing changes.
    fn submit_as(
        &self,
        sender: &str,
        manifest: &str,
    ) -> Result<(WorkloadSubmitted, Vec<String>), Refusal> {
        let manifest = allot_manifests::read(manifest.as_bytes())
            .map_err(|problem| problem.refusal)?
            .remove(0);
        let Some(Kind::SubmitWorkload(mut submit)) = manifest.action.kind else {
            panic!("it is no workload")
        };
        if submit.project.is_empty() {
            submit.project = "p".into();
        }
        let mut account = self.clone();
        let result = account.send(sender, json!({"submitWorkload": submit}))?.remove(0);
        let mut own = WorkloadSubmitted::clone(
            &account.0.workloads[&allot_domain::WorkloadId(result.id)].submitted,
        );
        let values = open_any(&Unsealed, own.sealed.as_ref())?;
        holders([&mut own.spec, &mut own.master_spec, &mut own.leader_spec])
            .for_each(|(holder, spec)| reveal(holder, spec, &values));
        Ok((own, [manifest.warnings, result.notes].concat()))
    }

    fn submit(&self, manifest: &str) -> Result<WorkloadSubmitted, Refusal> {
        self.submit_as("admin", manifest).map(|(submitted, _)| submitted)
    }

    /// `fields` are those of a training's spec. It has an image unless they name one.
    fn train(&self, fields: &str) -> Result<Value, Refusal> {
        let spec = format!("{{<<: {{image: base}}, {fields}}}");
        self.submit(&format!("{{kind: Training, name: w, spec: {spec}}}"))
            .map(|submitted| json!(submitted.spec))
    }

    /// Each rule that such a training breaks, as `FIELD RULE SOURCE`.
    #[track_caller]
    fn broken_by(&self, fields: &str) -> Vec<String> {
        self.train(fields).err().map_or_else(Vec::new, |refusal| violations(&refusal))
    }
}

/// Without its cluster.
fn brief(scope: &str) -> String {
    scope.replace("/default/", "/")
}

#[track_caller]
fn violations(refusal: &Refusal) -> Vec<String> {
    assert!(!refusal.violations.is_empty(), "it is refused for another reason: {refusal}");
    let lines = refusal.violations.iter().map(|violation| {
        format!("{} {} {}", violation.field, violation.rule, brief(&violation.source))
    });
    let mut all: Vec<_> = lines.map(|line| line.trim_start_matches("spec.").to_owned()).collect();
    all.sort();
    all
}

/// As `NAME=VALUE`, in order of name.
fn variables(spec: &Value) -> Vec<String> {
    let all = spec["environmentVariables"].as_array().into_iter().flatten();
    let mut all: Vec<_> = all
        .map(|own| format!("{}={}", own["name"].as_str().unwrap(), own["value"].as_str().unwrap()))
        .collect();
    all.sort();
    all
}
