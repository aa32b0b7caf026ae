//! The terms of a queue (a department or a project) in one pool: its rank, quota, limit and weight,
//! parsed and with the defaults filled in.

use allot_bus_schemas::{
    Allowance, Department, Priority, Project, Quota, Refusal, Resource, Word, units,
};

use crate::{Amounts, PoolId, RESOURCES, UNLIMITED, names::check_word, per_unit};

/// A memory weight of 1 equals the default weight of a queue whose memory quota is 1 GB.
const BYTES_PER_WEIGHT: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// The order in which queues get idle resources.
    pub rank: Priority,
    /// What the queue is guaranteed. Manifests call this `deserved`.
    pub quota: Amounts,
    /// The most that the queue may hold, including what it borrows.
    pub limit: Amounts,
    /// The queue's share of spare capacity. It has the quota's units, and defaults to the quota.
    pub weight: Amounts,
}

pub fn priority_value(priority: Priority) -> u32 {
    match priority {
        Priority::VeryLow => 25,
        Priority::Low => 40,
        Priority::MediumLow | Priority::Unspecified => 65,
        Priority::Medium => 80,
        Priority::MediumHigh => 90,
        Priority::High => 125,
        Priority::VeryHigh => 150,
    }
}

impl Terms {
    /// A project's quota defaults to no GPUs, and to unlimited CPU and memory.
    pub fn of_project(project: &Project, pool: PoolId) -> Self {
        let default_quota =
            Amounts::from_fn(|resource| if resource == Resource::Gpu { 0 } else { UNLIMITED });
        Self::of_stored(project.quota.get(&pool.0), default_quota)
    }

    /// A department's quota defaults to `project_quotas`, the sum of its projects' quotas.
    pub fn of_department(department: &Department, pool: PoolId, project_quotas: Amounts) -> Self {
        Self::of_stored(department.quota.get(&pool.0), project_quotas)
    }

    fn of_stored(quota: Option<&Quota>, default_quota: Amounts) -> Self {
        // Quotas are checked before they are stored, so reading one again does not fail.
        Self::read(quota, default_quota).unwrap_or_default()
    }

    /// Parses and checks a quota.
    pub(crate) fn read(quota: Option<&Quota>, default_quota: Amounts) -> Result<Self, Refusal> {
        let empty = Quota::default();
        let quota = quota.unwrap_or(&empty);
        let rank = match check_word(quota.rank, "rank")? {
            Priority::Unspecified => Priority::MediumLow,
            rank => rank,
        };
        let mut terms = Self { rank, ..Self::default() };
        for resource in RESOURCES {
            let specified = Specified::read(quota, resource)
                .map_err(|refusal| refusal.within(resource.word()))?;
            let deserved = specified.deserved.unwrap_or(default_quota[resource]);
            // Queues with unlimited quotas all have weight 0 by default, and so share equally.
            let default_weight = if deserved == UNLIMITED { 0 } else { deserved };
            terms.quota[resource] = deserved;
            terms.limit[resource] = specified.limit.unwrap_or(UNLIMITED);
            terms.weight[resource] = specified.weight.unwrap_or(default_weight);
        }
        Ok(terms)
    }
}

/// What a quota specifies for one resource. An amount of -1 in a manifest means [`UNLIMITED`].
#[derive(Default)]
struct Specified {
    deserved: Option<u128>,
    limit: Option<u128>,
    weight: Option<u128>,
}

impl Specified {
    fn read(quota: &Quota, resource: Resource) -> Result<Self, Refusal> {
        let specified = match resource {
            Resource::Memory => Self::read_memory(quota)?,
            Resource::Gpu => Self::read_numbers(quota.gpu.unwrap_or_default(), resource)?,
            _ => Self::read_numbers(quota.cpu.unwrap_or_default(), resource)?,
        };
        if let (Some(deserved), Some(limit)) = (specified.deserved, specified.limit)
            && deserved != UNLIMITED
            && limit < deserved
        {
            let problem = "it is below `deserved`; raise the limit, or lower the quota";
            return Err(Refusal::invalid(problem).within("limit"));
        }
        Ok(specified)
    }

    fn read_memory(quota: &Quota) -> Result<Self, Refusal> {
        let Some(memory) = &quota.memory else { return Ok(Self::default()) };
        let size = |text: Option<&str>, field| match text {
            Some(text) if text.trim() == "-1" => Ok(Some(UNLIMITED)),
            text => parse_field(text, field, units::parse_bytes),
        };
        Ok(Self {
            deserved: size(memory.deserved.as_deref(), "deserved")?,
            limit: size(memory.limit.as_deref(), "limit")?,
            weight: parse_field(memory.over_quota_weight, "overQuotaWeight", |weight| {
                units::from_decimal(weight, BYTES_PER_WEIGHT)
            })?,
        })
    }

    fn read_numbers(allowance: Allowance, resource: Resource) -> Result<Self, Refusal> {
        let to_integer = |number| units::from_decimal(number, per_unit(resource));
        let amount = |number: Option<f64>, field| match number {
            Some(-1.0) => Ok(Some(UNLIMITED)),
            number => parse_field(number, field, to_integer),
        };
        Ok(Self {
            deserved: amount(allowance.deserved, "deserved")?,
            limit: amount(allowance.limit, "limit")?,
            weight: parse_field(allowance.over_quota_weight, "overQuotaWeight", to_integer)?,
        })
    }
}

fn parse_field<T>(
    value: Option<T>,
    field: &str,
    parse: impl Fn(T) -> Result<u64, Refusal>,
) -> Result<Option<u128>, Refusal> {
    let Some(value) = value else { return Ok(None) };
    let amount = parse(value).map_err(|refusal| refusal.within(field))?;
    Ok(Some(amount.into()))
}
