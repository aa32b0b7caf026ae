//! Turns a submission into the event that records it, in two steps.
//!
//! [`resolve`] works out the specs that will run. For each role (worker, master or leader), it
//! stacks these layers, each of which overrides the ones before it: the policies' defaults, the
//! template, the environment, the compute resource, the data sources, and what the submitter wrote.
//! The layers are stacked as JSON trees, because policies address fields by path. The result is
//! turned back into a typed spec once, and everything after that works on types. Resolving changes
//! nothing, so it also serves to compare a submission with an existing workload.
//!
//! [`admit`] then checks the resolved specs against what the project and the submitter are allowed,
//! and seals (encrypts) their secret values. It may emit events, such as for a volume that the spec
//! creates.

use allot_bus_schemas::{
    Framework, GANG_SECRET, PodNeeds, Refusal, SubmitWorkload, Values, Violation, WorkloadSpec,
    WorkloadSubmitted,
    fields::{self, SPEC},
    units::{self, CORE, GPU},
};
use serde_json::{Value, json};

use super::{
    Role, Shape,
    fingerprint::Fingerprint,
    gangs,
    layers::{Layers, RoleSpec},
    privileges, restrictions,
    spec::{self, Checked, Defaults},
    trust,
};
use crate::{
    ClusterId, ProjectId, State, Transaction,
    assets::resolve_references,
    organization::find_pools,
    policies::{self, Effective, Entry, tree},
    role,
    secrets::{Vault, conceal, seal_any, specs_of},
    sizes,
    within::Within,
};

pub(super) struct Resolved {
    /// The event so far. It has no ids yet, and nothing in it is sealed.
    pub submitted: WorkloadSubmitted,
    pub warnings: Vec<String>,
    /// The policy rules that the specs break. They are refused later, together with the broken
    /// scheduling rules, so that the submitter learns of all of them at once.
    pub violations: Vec<Violation>,
}

pub(super) fn resolve(
    state: &State,
    vault: &dyn Vault,
    project: ProjectId,
    submit: &SubmitWorkload,
    defaults: &Defaults,
) -> Result<Resolved, Refusal> {
    let place = state.place_or_account(project.0);
    let policy = Effective::at(state, vault, place, spec::kind_of(submit)?)?;
    let layers = Layers::new(state, vault, place, submit)?;

    let mut complete = submit.clone();
    complete.spec.get_or_insert_default();
    let mut violations = Vec::new();
    let mut enforced = Vec::new();
    for (role, spec) in
        role::specs_mut([&mut complete.spec, &mut complete.master_spec, &mut complete.leader_spec])
    {
        let RoleSpec { specified, settings } = layers.for_role(role, spec, &policy)?;
        let mut tree = policies::enforce(&settings, role.holder(), &specified, &mut violations);
        impose_data_sources(state, &policy, &mut tree)?;
        *spec = tree::into_spec(tree.clone()).within(role.holder())?;
        drop_unrequested_probe(spec, &specified);
        enforced.push(Enforced { role, settings, tree });
    }

    let Checked { submitted, mut warnings } = match spec::check(complete, defaults) {
        Ok(checked) => checked,
        Err(fault) => {
            // A broken policy rule is reported in preference to any other fault.
            policies::refuse(violations)?;
            return Err(fault.into());
        }
    };
    for enforced in &enforced {
        enforced.check_implied_values(&submitted, &mut violations);
    }
    // The submitter's own amounts of memory were checked with the action, so an amount that lacks
    // its unit here comes from a stored asset or policy.
    if let Some(spec) = &submitted.spec
        && let Err(refusal) = sizes::check_spec(spec)
    {
        warnings.push(format!("{refusal}; correct the asset or the policy that it comes from"));
    }
    Ok(Resolved { submitted, warnings, violations })
}

/// Completes the event, except for the workload's id and its dependencies.
pub(super) fn admit(
    tx: &mut Transaction,
    vault: &dyn Vault,
    cluster: ClusterId,
    project: ProjectId,
    submit: &SubmitWorkload,
    resolved: Resolved,
) -> Result<Checked, Refusal> {
    let Resolved { mut submitted, mut warnings, mut violations } = resolved;
    let state = &tx.state;
    submitted.project_id = project.0;

    restrictions::apply_scheduling_rules(state, project, &mut submitted, &mut violations);
    policies::refuse(violations)?;
    warnings.extend(restrictions::shortened_time_limit_warning(&submitted));

    if let (Some(needs), Some(spec)) = (&mut submitted.needs, &submitted.spec) {
        needs.pool_ids = find_pools(state, cluster, &spec.node_pools).within("spec.nodePools")?;
    }
    gangs::prefer_host_network(state, &mut submitted);
    trust::check_submitter(state, cluster, tx.actor)?;
    privileges::assign(state, cluster, tx.actor, &mut submitted)?;

    let place = state.place_or_account(project.0);
    resolve_references(tx, vault, place, &mut submitted)?;
    seal_values(vault, &mut submitted)?;
    submitted.fingerprint = Fingerprint::of(submit).hash;
    Ok(Checked { submitted, warnings })
}

/// Adds the data sources that the policies impose. An imposed item replaces any item with its key.
fn impose_data_sources(state: &State, policy: &Effective, spec: &mut Value) -> Result<(), Refusal> {
    let storage_lists = fields::find(SPEC, "storage").map_or(&[][..], |field| field.shape.fields());
    for (id, scope) in &policy.imposed {
        let Some(asset) = state.assets.get(id) else {
            return Err(Refusal::conflict(format!(
                "the policy of {scope} imposes a data source that is gone; set it again"
            )));
        };
        let imposed = tree::of(&asset.spec.clone().unwrap_or_default())?;
        for list in storage_lists {
            let path = format!("storage.{}", list.name);
            let key_of = |item: &Value| tree::key(list.shape.fields(), item);
            let imposed_keys: Vec<_> =
                tree::items(tree::get(&imposed, &path)).iter().map(key_of).collect();
            if let Some(Value::Array(items)) = tree::get_mut(spec, &path) {
                items.retain(|item| !imposed_keys.contains(&key_of(item)));
            }
        }
        tree::overlay(SPEC, spec, &imposed);
        tree::drop_excluded(SPEC, spec);
    }
    Ok(())
}

/// A policy may give defaults for a probe's timing without a handler. Those tune the probes that
/// workloads ask for, and must not give half a probe to every other workload.
fn drop_unrequested_probe(spec: &mut WorkloadSpec, specified: &Value) {
    let lacks_handler = spec.readiness_probe().is_some_and(|probe| probe.handler.is_none());
    if lacks_handler && specified.get("probes").is_none() {
        spec.probes = None;
    }
}

/// Moves the values of all environment variables into the event's encrypted field `sealed`.
fn seal_values(vault: &dyn Vault, submitted: &mut WorkloadSubmitted) -> Result<(), Refusal> {
    let mut values = Values::default();
    for (holder, spec) in specs_of(submitted) {
        conceal(holder, spec, &mut values);
    }
    if submitted.spec.as_ref().is_some_and(|spec| spec.distributed_framework() == Framework::Mpi) {
        values.values.insert(GANG_SECRET.into(), vault.new_secret()?.into_bytes());
    }
    submitted.sealed = seal_any(vault, &values)?;
    Ok(())
}

/// One role's spec as the policies saw it, with the policy settings that apply to that role.
struct Enforced {
    role: Role,
    settings: Vec<Entry>,
    tree: Value,
}

impl Enforced {
    /// Checks the values that Allot filled in afterwards, such as the default CPU request, against
    /// the policies too. Otherwise leaving a field out would be a way around its rule.
    fn check_implied_values(&self, submitted: &WorkloadSubmitted, violations: &mut Vec<Violation>) {
        let implied = || {
            let pod = Shape::of(submitted).needs_of(self.role);
            let mut implied = json!({"compute": requests_of(pod)});
            tree::overlay(SPEC, &mut implied, &json!(self.role.spec(submitted)));
            implied
        };
        policies::check_implied(
            &self.settings,
            self.role.holder(),
            &self.tree,
            implied,
            violations,
        );
    }
}

/// Writes a pod's needs as the `compute` section that would ask for them.
fn requests_of(pod: &PodNeeds) -> Value {
    let mut requests = json!({
        "gpuDevicesRequest": pod.gpu_devices,
        "cpuCoreRequest": units::to_decimal(pod.cpu_millicores, CORE),
        "cpuMemoryRequest": pod.memory_bytes.to_string(),
    });
    if pod.gpu_portion > 0 {
        requests["gpuPortionRequest"] = json!(units::to_decimal(pod.gpu_portion, GPU));
    }
    requests
}
