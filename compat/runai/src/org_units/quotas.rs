//! Quotas, as Run:ai writes them: a list with one entry for each node pool.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Allowance, DEFAULT, MemoryAllowance, Priority, Quota, Refusal, Word, units::parse_bytes,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::keep_spelling;

const UNLIMITED: f64 = -1.0;
const MILLICORES_PER_CORE: f64 = 1_000.0;

/// The names of a cluster's node pools, by id.
pub type PoolNames = BTreeMap<String, String>;

/// The quota in one node pool. An amount of -1 is unlimited.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Resources {
    /// If this is unset, the quota is in the pool `default`.
    node_pool: Option<PoolName>,
    gpu: Option<Amount>,
    /// In millicores.
    cpu: Option<Amount>,
    memory: Option<Memory>,
    /// The rank, from `very-low` to `very-high`. `Normal` is the default.
    priority: Option<String>,
    /// Only in the first entry of the reply to a change. There is a warning when quotas add up to
    /// more than their department or pool has, and when a limit is below what workloads already
    /// hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// Either the id or the name is enough.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct PoolName {
    id: Option<String>,
    name: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Amount {
    deserved: Option<f64>,
    limit: Option<f64>,
    over_quota_weight: Option<f64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Memory {
    deserved: Option<f64>,
    limit: Option<f64>,
    over_quota_weight: Option<f64>,
    units: Units,
}

#[derive(Serialize, Deserialize, JsonSchema)]
enum Units {
    Mib,
    MB,
    GB,
}

/// Converts Allot's quotas, which are by pool name, into Run:ai's list.
pub fn show_quotas(quotas: BTreeMap<String, Quota>, pools: &PoolNames) -> Vec<Resources> {
    let mut entries = Vec::new();
    for (pool_name, quota) in quotas {
        let pool_id = pools.iter().find(|(_, name)| **name == pool_name).map(|(id, _)| id.clone());
        let has_rank = quota.rank != 0;
        entries.push(Resources {
            node_pool: Some(PoolName { id: pool_id, name: Some(pool_name) }),
            priority: if has_rank { Some(quota.rank().word().to_owned()) } else { None },
            gpu: quota.gpu.map(|gpu| Amount::of(gpu, |gpus| gpus)),
            cpu: quota
                .cpu
                .map(|cpu| Amount::of(cpu, |cores| (cores * MILLICORES_PER_CORE).round())),
            memory: quota.memory.map(Memory::of),
            warnings: Vec::new(),
        });
    }
    entries
}

/// Converts Run:ai's list into quotas by pool name. A size that equals the one in `old_quotas`
/// keeps the way it was written there, such as `16Gi`.
pub fn read_quotas(
    entries: Vec<Resources>,
    old_quotas: &BTreeMap<String, Quota>,
    pools: &PoolNames,
) -> Result<BTreeMap<String, Quota>, Refusal> {
    let mut quotas = BTreeMap::new();
    for mut entry in entries {
        let pool = entry.node_pool.take().unwrap_or_default().resolve(pools)?;
        let mut quota = entry.into_quota()?;
        if let Some(new) = &mut quota.memory
            && let Some(Quota { memory: Some(old), .. }) = old_quotas.get(&pool)
        {
            keep_spelling(&mut new.deserved, old.deserved.as_deref(), parse_bytes);
            keep_spelling(&mut new.limit, old.limit.as_deref(), parse_bytes);
        }
        if quotas.insert(pool, quota).is_some() {
            return Err(invalid_pool("a pool is listed twice; give each once"));
        }
    }
    Ok(quotas)
}

fn invalid_pool(message: &str) -> Refusal {
    Refusal::invalid(message).within("resources.nodePool")
}

fn convert_unless_unlimited(amount: Option<f64>, convert: impl Fn(f64) -> f64) -> Option<f64> {
    amount.map(|amount| if amount < 0.0 { amount } else { convert(amount) })
}

impl PoolName {
    fn resolve(self, pools: &PoolNames) -> Result<String, Refusal> {
        let Some(id) = self.id else { return Ok(self.name.unwrap_or_else(|| DEFAULT.into())) };
        match pools.get(&id) {
            Some(name) if self.name.as_ref().is_none_or(|specified| specified == name) => {
                Ok(name.clone())
            }
            _ => Err(invalid_pool(
                "its cluster has no pool with that id and name; list the node pools",
            )),
        }
    }
}

impl Resources {
    fn into_quota(self) -> Result<Quota, Refusal> {
        let rank = match self.priority {
            Some(word) if !word.eq_ignore_ascii_case("normal") => Priority::from_word(&word)
                .map_err(|message| Refusal::invalid(message).within("resources.priority"))?,
            _ => Priority::Unspecified,
        };
        Ok(Quota {
            rank: rank.into(),
            gpu: self.gpu.map(|gpu| gpu.into_allowance(|gpus| gpus)),
            cpu: self
                .cpu
                .map(|cpu| cpu.into_allowance(|millicores| millicores / MILLICORES_PER_CORE)),
            memory: self.memory.map(Memory::into_allowance),
        })
    }
}

impl Amount {
    fn of(allowance: Allowance, convert_unit: fn(f64) -> f64) -> Self {
        Self {
            deserved: convert_unless_unlimited(allowance.deserved, convert_unit),
            limit: convert_unless_unlimited(allowance.limit, convert_unit),
            over_quota_weight: allowance.over_quota_weight,
        }
    }

    fn into_allowance(self, convert_unit: fn(f64) -> f64) -> Allowance {
        Allowance {
            deserved: convert_unless_unlimited(self.deserved, convert_unit),
            limit: convert_unless_unlimited(self.limit, convert_unit),
            over_quota_weight: self.over_quota_weight,
        }
    }
}

impl Memory {
    fn of(allowance: MemoryAllowance) -> Self {
        // Stored sizes have been checked, so one that does not parse stands for "unlimited".
        let megabytes = |size: String| match parse_bytes(&size) {
            Ok(bytes) => bytes as f64 / 1e6,
            Err(_) => UNLIMITED,
        };
        Self {
            deserved: allowance.deserved.map(megabytes),
            limit: allowance.limit.map(megabytes),
            over_quota_weight: allowance.over_quota_weight,
            units: Units::MB,
        }
    }

    fn into_allowance(self) -> MemoryAllowance {
        let bytes_per_unit = match self.units {
            Units::Mib => f64::from(1 << 20),
            Units::MB => 1e6,
            Units::GB => 1e9,
        };
        let size = |amount| {
            let bytes = convert_unless_unlimited(amount, |units| (units * bytes_per_unit).round());
            bytes.map(|bytes| bytes.to_string())
        };
        MemoryAllowance {
            deserved: size(self.deserved),
            limit: size(self.limit),
            over_quota_weight: self.over_quota_weight,
        }
    }
}
