//! Refusing amounts of memory that have lost their unit, and durations that would be rounded.
//!
//! Only what an action states is checked. What is already stored may hold such a value, and must go on working.

use allot_bus_schemas::{
    ClusterSettings, Quota, Refusal, SchedulingRules, Swap, WorkloadSpec,
    action::Kind,
    units::{parse_bytes, parse_duration, parse_memory, parse_seconds},
};

pub(crate) fn check_action(action: &Kind) -> Result<(), Refusal> {
    match action {
        Kind::SubmitWorkload(submit) => {
            check_held_spec("spec", &submit.spec)?;
            check_held_spec("masterSpec", &submit.master_spec)?;
            check_held_spec("leaderSpec", &submit.leader_spec)
        }
        Kind::UpdateWorkload(update) => check_held_spec("spec", &update.spec),
        Kind::ApplyAsset(asset) => check_held_spec("spec", &asset.spec),
        Kind::ApplyDepartment(department) => {
            check_queue(&department.quota, department.scheduling_rules.as_ref())
        }
        Kind::ApplyProject(project) => {
            check_queue(&project.quota, project.scheduling_rules.as_ref())
        }
        Kind::UpdateQuota(update) => {
            update.quota.iter().try_for_each(check_quota).map_err(|r| r.within("quota"))
        }
        Kind::ApplyNodePool(pool) => {
            pool.swap.iter().try_for_each(check_swap).map_err(|r| r.within("swap"))
        }
        Kind::ApplyCluster(cluster) => cluster
            .settings
            .iter()
            .try_for_each(check_limit_range)
            .map_err(|r| r.within("settings.limitRange")),
        _ => Ok(()),
    }
}

/// Text that is no size at all is left to the check that reads the field, since it may be `-1` or empty.
pub(crate) fn check_memory(text: &str) -> Result<(), Refusal> {
    if parse_bytes(text).is_ok() {
        parse_memory(text)?;
    }
    Ok(())
}

fn check_fields(fields: &[(&str, &Option<String>)]) -> Result<(), Refusal> {
    for (field, text) in fields {
        check_memory(text.as_deref().unwrap_or_default())
            .map_err(|refusal| refusal.within(field))?;
    }
    Ok(())
}

fn check_held_spec(holder: &str, spec: &Option<Box<WorkloadSpec>>) -> Result<(), Refusal> {
    spec.iter().try_for_each(|spec| check_spec(spec)).map_err(|refusal| refusal.within(holder))
}

pub(crate) fn check_spec(spec: &WorkloadSpec) -> Result<(), Refusal> {
    if let Some(compute) = &spec.compute {
        check_fields(&[
            ("compute.cpuMemoryRequest", &compute.cpu_memory_request),
            ("compute.cpuMemoryLimit", &compute.cpu_memory_limit),
            ("compute.gpuMemoryRequest", &compute.gpu_memory_request),
            ("compute.gpuMemoryLimit", &compute.gpu_memory_limit),
        ])?;
    }
    for folder in spec.storage.iter().flat_map(|storage| &storage.empty_dir_volume) {
        check_memory(&folder.size_limit)
            .map_err(|refusal| refusal.within("storage.emptyDirVolume.sizeLimit"))?;
    }
    Ok(())
}

fn check_queue<'a>(
    quotas: impl IntoIterator<Item = (&'a String, &'a Quota)>,
    rules: Option<&SchedulingRules>,
) -> Result<(), Refusal> {
    for (pool, quota) in quotas {
        check_quota(quota).map_err(|refusal| refusal.within(pool).within("quota"))?;
    }
    rules.map_or(Ok(()), check_time_limits).map_err(|refusal| refusal.within("schedulingRules"))
}

fn check_quota(quota: &Quota) -> Result<(), Refusal> {
    let Some(memory) = &quota.memory else { return Ok(()) };
    check_fields(&[("memory.deserved", &memory.deserved), ("memory.limit", &memory.limit)])
}

fn check_time_limits(rules: &SchedulingRules) -> Result<(), Refusal> {
    let classes = [
        ("training", &rules.training),
        ("workspace", &rules.workspace),
        ("preemptibleWorkspace", &rules.preemptible_workspace),
        ("inference", &rules.inference),
    ];
    for (class, rule) in classes {
        let Some(rule) = rule else { continue };
        for (field, text) in
            [("timeLimit", &rule.time_limit), ("idleGpuLimit", &rule.idle_gpu_limit)]
        {
            if let Some(text) = text
                && parse_duration(text).is_ok()
            {
                parse_seconds(text).map_err(|refusal| refusal.within(field).within(class))?;
            }
        }
    }
    Ok(())
}

fn check_swap(swap: &Swap) -> Result<(), Refusal> {
    check_fields(&[
        ("cpuMemory", &swap.cpu_memory),
        ("reservedGpuMemory", &swap.reserved_gpu_memory),
    ])
}

fn check_limit_range(settings: &ClusterSettings) -> Result<(), Refusal> {
    let Some(range) = &settings.limit_range else { return Ok(()) };
    check_fields(&[
        ("memoryDefaultRequestGpuFactor", &range.memory_default_request_gpu_factor),
        ("memoryDefaultLimitGpuFactor", &range.memory_default_limit_gpu_factor),
    ])
}
