//! From what was submitted to the specs that will run. Each layer overrides those before it: the policies' defaults, the
//! template, the environment, the compute resource, the data sources, and what the submitter wrote.

mod roles;

use allot_bus_schemas::{
    EntityType, PodNeeds, Refusal, Section, SubmitWorkload, Violation, WorkloadSpec,
    WorkloadSubmitted,
    fields::{self, SPEC},
    units::{self, CORE, GPU},
};
use roles::Roles;
use serde_json::{Value, json};

use super::{
    needs::{self, Usual},
    templates,
};
use crate::{
    State,
    access::Place,
    policies::{self, Effective, Entry, tree},
    secrets::{Vault, holders, open_any, reveal, specs_of},
    sizes,
};

pub(super) struct Composed {
    /// Without its ids, and with nothing sealed yet.
    pub submitted: WorkloadSubmitted,
    pub warnings: Vec<String>,
    pub violations: Vec<Violation>,
}

pub(super) fn compose(
    state: &State,
    vault: &dyn Vault,
    place: Place,
    submit: &SubmitWorkload,
    usual: &Usual,
) -> Result<Composed, Refusal> {
    let policy = Effective::at(state, vault, place, needs::kind_of(submit)?)?;
    let roles = Roles::new(submit, assets_of(state, vault, place, submit)?)?;
    let (mut whole, mut violations, mut enforced) = (submit.clone(), Vec::new(), Vec::new());
    whole.spec.get_or_insert_default();
    for (holder, spec) in holders([&mut whole.spec, &mut whole.master_spec, &mut whole.leader_spec])
    {
        let in_holder = |refusal: Refusal| refusal.within(holder);
        let section = match holder {
            "masterSpec" => Section::Master,
            "leaderSpec" => Section::Leader,
            _ => Section::Worker,
        };
        let (stated, entries) = match section {
            Section::Worker => (roles.workers()?, policy.entries(section)),
            _ => roles.first_pod(section, spec, &policy).map_err(in_holder)?,
        };
        let mut tree = policies::enforce(&entries, holder, &stated, &mut violations);
        impose(state, &policy, &mut tree)?;
        *spec = tree::into_spec(tree.clone()).map_err(in_holder)?;
        // A policy may tune the probes that workloads have, without giving one to each.
        if stated.get("probes").is_none()
            && spec.readiness_probe().is_some_and(|probe| probe.handler.is_none())
        {
            spec.probes = None;
        }
        enforced.push((entries, tree));
    }
    let (mut submitted, mut warnings) = match needs::read(&whole, usual) {
        Ok(read) => read,
        Err(refusal) => return policies::refuse(violations).and(Err(needs::as_final(refusal))),
    };
    check_implied(&mut submitted, &enforced, &mut violations);
    // What the submitter wrote has been checked, so such a size was stored before these were refused.
    if let Some(Err(refusal)) = submitted.spec.as_deref().map(sizes::check_spec) {
        warnings.push(format!("{refusal}; correct the asset or the policy that it comes from"));
    }
    Ok(Composed { submitted, warnings, violations })
}

fn assets_of(
    state: &State,
    vault: &dyn Vault,
    place: Place,
    submit: &SubmitWorkload,
) -> Result<Value, Refusal> {
    let single = [
        (EntityType::Template, "template", &submit.template),
        (EntityType::Environment, "environment", &submit.environment),
        (EntityType::ComputeResource, "computeResource", &submit.compute_resource),
    ];
    let sources =
        submit.data_sources.iter().map(|name| (EntityType::DataSource, "dataSources", name));
    let mut all = json!({});
    for (kind, field, name) in
        single.into_iter().filter(|(.., name)| !name.is_empty()).chain(sources)
    {
        let found = state.asset_for(kind, place, 0, name);
        if let Some(spec) =
            templates::built_in(name).filter(|_| kind == EntityType::Template && found.is_err())
        {
            lay_over(&mut all, spec)?;
            continue;
        }
        let asset = found.map_err(|refusal| refusal.within(field))?;
        let mut spec = asset.spec.clone().unwrap_or_default();
        reveal("spec", &mut spec, &open_any(vault, asset.sealed.as_ref())?);
        lay_over(&mut all, &spec)?;
    }
    Ok(all)
}

/// Another program does not get the arguments that were meant for the one beneath.
pub(super) fn lay_over(all: &mut Value, spec: &WorkloadSpec) -> Result<(), Refusal> {
    if let Some(all) = all.as_object_mut().filter(|_| !spec.command.is_empty()) {
        all.shift_remove("args");
    }
    tree::overlay(SPEC, all, &tree::of(spec)?);
    Ok(())
}

/// An imposed item takes the place of any other with its key.
fn impose(state: &State, policy: &Effective, spec: &mut Value) -> Result<(), Refusal> {
    for (id, scope) in &policy.imposed {
        let gone = || {
            Refusal::conflict(format!(
                "the policy of {scope} imposes a data source that is gone; set it again"
            ))
        };
        let imposed =
            tree::of(&state.assets.get(id).ok_or_else(gone)?.spec.clone().unwrap_or_default())?;
        for field in
            fields::find(SPEC, "storage").into_iter().flat_map(|storage| storage.shape.fields())
        {
            let (path, key) = (format!("storage.{}", field.name), |item: &Value| {
                tree::key(field.shape.fields(), item)
            });
            if let Some(Value::Array(own)) = tree::get_mut(spec, &path) {
                own.retain(|item| {
                    tree::items(tree::get(&imposed, &path))
                        .iter()
                        .all(|other| key(other) != key(item))
                });
            }
        }
        tree::overlay(SPEC, spec, &imposed);
        tree::drop_excluded(SPEC, spec);
    }
    Ok(())
}

fn check_implied(
    submitted: &mut WorkloadSubmitted,
    enforced: &[(Vec<Entry>, Value)],
    violations: &mut Vec<Violation>,
) {
    let needs = submitted.needs.clone().unwrap_or_default();
    let pods = [needs.worker, needs.master, needs.leader].into_iter().flatten();
    for (((holder, spec), pod), (entries, stated)) in specs_of(submitted).zip(pods).zip(enforced) {
        let implied = || {
            let mut implied = json!({"compute": amounts_of(&pod)});
            tree::overlay(SPEC, &mut implied, &json!(spec));
            implied
        };
        policies::check_implied(entries, holder, stated, implied, violations);
    }
}

fn amounts_of(pod: &PodNeeds) -> Value {
    let mut amounts = json!({
        "gpuDevicesRequest": pod.gpu_devices,
        "cpuCoreRequest": units::to_decimal(pod.cpu_millicores, CORE),
        "cpuMemoryRequest": pod.memory_bytes.to_string(),
    });
    if pod.gpu_portion > 0 {
        amounts["gpuPortionRequest"] = json!(units::to_decimal(pod.gpu_portion, GPU));
    }
    amounts
}
