//! A queue's terms in one pool: what its stated quota means once the defaults are filled in.

use allot_bus_schemas::{
    Allowance, Department, Priority, Project, Quota, Refusal, Resource, Word, units,
};

use crate::{Amounts, PoolId, RESOURCES, UNLIMITED, names::check_word, per_unit};

/// A memory weight of 1 weighs as much as an unstated one of a queue with a quota of 1 GB.
const BYTES_PER_WEIGHT: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub rank: Priority,
    pub quota: Amounts,
    pub limit: Amounts,
    /// In the units of the quota, which an unstated weight equals.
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
    pub fn of_project(project: &Project, pool: PoolId) -> Self {
        let unstated =
            Amounts::from_fn(|resource| if resource == Resource::Gpu { 0 } else { UNLIMITED });
        Self::read(project.quota.get(&pool.0), unstated).unwrap_or_default()
    }

    /// `promised` is the sum of its projects' quotas, which is what a department has unless it states otherwise.
    pub fn of_department(department: &Department, pool: PoolId, promised: Amounts) -> Self {
        Self::read(department.quota.get(&pool.0), promised).unwrap_or_default()
    }

    pub(crate) fn read(quota: Option<&Quota>, unstated: Amounts) -> Result<Self, Refusal> {
        let none = Quota::default();
        let quota = quota.unwrap_or(&none);
        let rank = match check_word(quota.rank, "rank")? {
            Priority::Unspecified => Priority::MediumLow,
            rank => rank,
        };
        let mut terms = Self { rank, ..Self::default() };
        for resource in RESOURCES {
            let [deserved, limit, weight] =
                stated(quota, resource).map_err(|refusal| refusal.within(resource.word()))?;
            if deserved
                .zip(limit)
                .is_some_and(|(deserved, limit)| deserved != UNLIMITED && limit < deserved)
            {
                let refusal =
                    Refusal::invalid("it is below `deserved`; raise the limit, or lower the quota");
                return Err(refusal.within("limit").within(resource.word()));
            }
            terms.quota[resource] = deserved.unwrap_or(unstated[resource]);
            terms.limit[resource] = limit.unwrap_or(UNLIMITED);
            // Unlimited quotas share equally unless they state a weight.
            let by_quota =
                if terms.quota[resource] == UNLIMITED { 0 } else { terms.quota[resource] };
            terms.weight[resource] = weight.unwrap_or(by_quota);
        }
        Ok(terms)
    }
}

/// The stated quota, limit and weight.
fn stated(quota: &Quota, resource: Resource) -> Result<[Option<u128>; 3], Refusal> {
    let weight = |weight: Option<f64>, per_unit| {
        read(weight, "overQuotaWeight", |w| units::from_decimal(w, per_unit))
    };
    if resource == Resource::Memory {
        let Some(memory) = &quota.memory else { return Ok([None; 3]) };
        let size = |text: Option<&str>, field| match text {
            Some(text) if text.trim() == "-1" => Ok(Some(UNLIMITED)),
            text => read(text, field, units::parse_bytes),
        };
        return Ok([
            size(memory.deserved.as_deref(), "deserved")?,
            size(memory.limit.as_deref(), "limit")?,
            weight(memory.over_quota_weight, BYTES_PER_WEIGHT)?,
        ]);
    }
    let allowance: Allowance =
        if resource == Resource::Gpu { quota.gpu } else { quota.cpu }.unwrap_or_default();
    let number = |number: Option<f64>, field| match number {
        Some(-1.0) => Ok(Some(UNLIMITED)),
        number => read(number, field, |number| units::from_decimal(number, per_unit(resource))),
    };
    Ok([
        number(allowance.deserved, "deserved")?,
        number(allowance.limit, "limit")?,
        weight(allowance.over_quota_weight, per_unit(resource))?,
    ])
}

fn read<T>(
    value: Option<T>,
    field: &str,
    parse: impl Fn(T) -> Result<u64, Refusal>,
) -> Result<Option<u128>, Refusal> {
    value
        .map(|value| parse(value).map(u128::from).map_err(|refusal| refusal.within(field)))
        .transpose()
}
