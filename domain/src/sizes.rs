//! Refuses amounts of memory that lack their unit, and durations that would be rounded.
//!
//! These checks apply only to what an action specifies. Stored objects may already hold such
//! values and must go on working, so the code that reads those fields accepts them.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    ClusterSettings, Quota, Refusal, SchedulingRule, SchedulingRules, WorkloadSpec,
    action::Kind,
    units::{parse_bytes, parse_duration, parse_memory, parse_seconds},
};

use crate::{role::Role, within::Within};

pub(crate) fn check_action(action: &Kind) -> Result<(), Refusal> {
    match action {
        Kind::SubmitWorkload(submit) => {
            check_role(Role::Worker, submit.spec.as_deref())?;
            check_role(Role::Master, submit.master_spec.as_deref())?;
            check_role(Role::Leader, submit.leader_spec.as_deref())?;
        }
        Kind::UpdateWorkload(update) => check_role(Role::Worker, update.spec.as_deref())?,
        Kind::ApplyAsset(asset) => check_role(Role::Worker, asset.spec.as_deref())?,
        Kind::ApplyDepartment(department) => {
            check_queue(&department.quota, department.scheduling_rules.as_ref())?;
        }
        Kind::ApplyProject(project) => {
            check_queue(&project.quota, project.scheduling_rules.as_ref())?;
        }
        Kind::UpdateQuota(update) => {
            if let Some(quota) = &update.quota {
                check_quota(quota).within("quota")?;
            }
        }
        Kind::ApplyNodePool(pool) => {
            if let Some(swap) = &pool.swap {
                check_field("swap.cpuMemory", &swap.cpu_memory)?;
                check_field("swap.reservedGpuMemory", &swap.reserved_gpu_memory)?;
            }
        }
        Kind::ApplyCluster(cluster) => {
            if let Some(settings) = &cluster.settings {
                check_limit_range(settings).within("settings.limitRange")?;
            }
        }
        _ => {}
    }
    Ok(())
}

/// Refuses an amount of memory that lacks its unit. Text that is not a size at all passes here,
/// because some fields accept `-1` or nothing. Any other such text is refused by the code that
/// reads the field.
pub(crate) fn check_memory(text: &str) -> Result<(), Refusal> {
    if parse_bytes(text).is_ok() {
        parse_memory(text)?;
    }
    Ok(())
}

fn check_field(field: &str, text: &Option<String>) -> Result<(), Refusal> {
    match text {
        Some(text) => check_memory(text).within(field),
        None => Ok(()),
    }
}

fn check_role(role: Role, spec: Option<&WorkloadSpec>) -> Result<(), Refusal> {
    match spec {
        Some(spec) => check_spec(spec).within(role.holder()),
        None => Ok(()),
    }
}

pub(crate) fn check_spec(spec: &WorkloadSpec) -> Result<(), Refusal> {
    if let Some(compute) = &spec.compute {
        check_field("compute.cpuMemoryRequest", &compute.cpu_memory_request)?;
        check_field("compute.cpuMemoryLimit", &compute.cpu_memory_limit)?;
        check_field("compute.gpuMemoryRequest", &compute.gpu_memory_request)?;
        check_field("compute.gpuMemoryLimit", &compute.gpu_memory_limit)?;
    }
    if let Some(storage) = &spec.storage {
        for folder in &storage.empty_dir_volume {
            check_memory(&folder.size_limit).within("storage.emptyDirVolume.sizeLimit")?;
        }
    }
    Ok(())
}

/// Checks the quotas and the scheduling rules of a department or a project.
fn check_queue(
    quotas: &BTreeMap<String, Quota>,
    rules: Option<&SchedulingRules>,
) -> Result<(), Refusal> {
    for (pool, quota) in quotas {
        check_quota(quota).within(pool).within("quota")?;
    }
    let Some(rules) = rules else { return Ok(()) };
    for (field, rule) in [
        ("training", &rules.training),
        ("workspace", &rules.workspace),
        ("preemptibleWorkspace", &rules.preemptible_workspace),
        ("inference", &rules.inference),
    ] {
        if let Some(rule) = rule {
            check_time_limits(rule).within(field).within("schedulingRules")?;
        }
    }
    Ok(())
}

fn check_quota(quota: &Quota) -> Result<(), Refusal> {
    let Some(memory) = &quota.memory else { return Ok(()) };
    check_field("memory.deserved", &memory.deserved)?;
    check_field("memory.limit", &memory.limit)
}

/// Refuses a time limit that would be rounded, because these limits are stored in whole seconds.
fn check_time_limits(rule: &SchedulingRule) -> Result<(), Refusal> {
    for (field, text) in [("timeLimit", &rule.time_limit), ("idleGpuLimit", &rule.idle_gpu_limit)] {
        if let Some(text) = text
            && parse_duration(text).is_ok()
        {
            parse_seconds(text).within(field)?;
        }
    }
    Ok(())
}

fn check_limit_range(settings: &ClusterSettings) -> Result<(), Refusal> {
    let Some(range) = &settings.limit_range else { return Ok(()) };
    check_field("memoryDefaultRequestGpuFactor", &range.memory_default_request_gpu_factor)?;
    check_field("memoryDefaultLimitGpuFactor", &range.memory_default_limit_gpu_factor)
}
