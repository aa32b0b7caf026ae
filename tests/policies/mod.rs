//! Policies, assets and the YAML that users write, tested on a state in memory, without a bus.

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
    ActionResult, ApplyPolicy, PolicyView, Refusal, Word, WorkloadKind, WorkloadSubmitted,
    action::Kind,
};
use allot_domain::{
    WorkloadId,
    policies::effective_view,
    secrets::{Unsealed, holders, open_any, reveal},
};
use allot_manifests::PolicyFile;
use serde_json::{Value, json};

use crate::access::Account;

impl Account {
    /// Sets the policy for a kind of workload in a scope, from the text of a policy file.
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

    /// Sets the policy for training workloads in a scope, as `admin`.
    #[track_caller]
    fn with_policy(mut self, scope: &str, yaml: &str) -> Self {
        self.try_policy("admin", "Training", scope, yaml).unwrap();
        self
    }

    /// Applies all the manifests in a file as one command.
    fn try_apply(&mut self, sender: &str, yaml: &str) -> Result<Vec<ActionResult>, Refusal> {
        let manifests =
            allot_manifests::read(yaml.as_bytes()).map_err(|problem| problem.refusal)?;
        self.send(sender, manifests.iter().map(|manifest| json!(manifest.action)).collect())
    }

    /// Applies manifests that must be accepted, as `admin`.
    #[track_caller]
    fn with_manifests(mut self, manifests: &str) -> Self {
        self.try_apply("admin", manifests).unwrap();
        self
    }

    /// Submits a workload to a copy of the account, in the project `p` unless it names another.
    /// Returns what the log would record, with its secret values revealed, and the warnings.
    fn submit_as(
        &self,
        sender: &str,
        yaml: &str,
    ) -> Result<(WorkloadSubmitted, Vec<String>), Refusal> {
        let mut manifests =
            allot_manifests::read(yaml.as_bytes()).map_err(|problem| problem.refusal)?;
        let manifest = manifests.remove(0);
        let Some(Kind::SubmitWorkload(mut submit)) = manifest.action.kind else {
            panic!("the manifest is not a workload")
        };
        if submit.project.is_empty() {
            submit.project = "p".into();
        }
        let mut account = self.clone();
        let result = account.send(sender, json!({"submitWorkload": submit}))?.remove(0);

        let workload = &account.state.workloads[&WorkloadId(result.id)];
        let mut submitted = WorkloadSubmitted::clone(&workload.submitted);
        let secret_values = open_any(&Unsealed, submitted.sealed.as_ref())?;
        let specs = [&mut submitted.spec, &mut submitted.master_spec, &mut submitted.leader_spec];
        for (holder, spec) in holders(specs) {
            reveal(holder, spec, &secret_values);
        }
        Ok((submitted, [manifest.warnings, result.notes].concat()))
    }

    fn submit(&self, manifest: &str) -> Result<WorkloadSubmitted, Refusal> {
        self.submit_as("admin", manifest).map(|(submitted, _)| submitted)
    }

    /// Submits a training workload whose spec has these fields, and returns the resolved spec. Its
    /// image is `base` unless the fields name another.
    fn submit_training(&self, fields: &str) -> Result<Value, Refusal> {
        let spec = format!("{{<<: {{image: base}}, {fields}}}");
        let submitted = self.submit(&format!("{{kind: Training, name: w, spec: {spec}}}"))?;
        Ok(json!(submitted.spec))
    }

    /// Returns the rules that a training workload with these fields breaks, in the format of
    /// `violations`.
    #[track_caller]
    fn rules_broken_by(&self, fields: &str) -> Vec<String> {
        match self.submit_training(fields) {
            Ok(_) => Vec::new(),
            Err(refusal) => violations(&refusal),
        }
    }

    /// Returns the merged policy for training workloads in the project `p`.
    fn effective_policy(&self) -> PolicyView {
        let project = self.state.projects.values().find(|project| project.name == "p").unwrap();
        let place = self.state.place_or_account(project.id);
        effective_view(&self.state, &Unsealed, place, WorkloadKind::Training).unwrap()
    }
}

/// Removes the default cluster's name from a scope, so `project/default/p` becomes `project/p`.
fn without_cluster(scope: &str) -> String {
    scope.replace("/default/", "/")
}

/// Returns each rule that a refusal lists as `FIELD RULE SOURCE`, sorted.
#[track_caller]
fn violations(refusal: &Refusal) -> Vec<String> {
    assert!(!refusal.violations.is_empty(), "it is refused for another reason: {refusal}");
    let mut lines = Vec::new();
    for violation in &refusal.violations {
        let field = violation.field.trim_start_matches("spec.");
        lines.push(format!("{field} {} {}", violation.rule, without_cluster(&violation.source)));
    }
    lines.sort();
    lines
}

/// Returns a spec's environment variables as `NAME=VALUE`, sorted.
fn variables(spec: &Value) -> Vec<String> {
    let Some(variables) = spec["environmentVariables"].as_array() else {
        return Vec::new();
    };
    let mut lines = Vec::new();
    for variable in variables {
        let name = variable["name"].as_str().unwrap();
        let value = variable["value"].as_str().unwrap();
        lines.push(format!("{name}={value}"));
    }
    lines.sort();
    lines
}
