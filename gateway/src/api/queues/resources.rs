//! A quota in one pool, as Run:ai writes it. -1 is unlimited.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Allowance, EntityType, MemoryAllowance, Priority, Quota, Refusal, Word, units::parse_bytes,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::keep_spelling;
use crate::api::{
    call::{Call, list_of},
    table::Outcome,
};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Resources {
    /// The pool `default` when unset.
    node_pool: Option<PoolName>,
    gpu: Option<Amount>,
    /// In millicores.
    cpu: Option<Amount>,
    memory: Option<Memory>,
    /// The rank, from `very-low` to `very-high`. `Normal` is the default.
    priority: Option<String>,
    /// In the first entry of the reply to a change: quotas that promise too much, and limits below what is held.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) warnings: Vec<String>,
}

/// Either will do.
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

const MILLICORES: f64 = 1_000.0;

/// A cluster's pools' names, by id.
#[derive(Default)]
pub struct PoolIds(BTreeMap<String, String>);

fn unless_unlimited(amount: Option<f64>, convert: impl Fn(f64) -> f64) -> Option<f64> {
    amount.map(|own| if own < 0.0 { own } else { convert(own) })
}

impl PoolIds {
    pub(super) async fn of(call: &Call, cluster: &str) -> Outcome<Self> {
        let pools = call.list(cluster, list_of(EntityType::NodePool)).await?.node_pools;
        Ok(Self(pools.into_iter().map(|own| (own.id.to_string(), own.name)).collect()))
    }

    pub(super) fn show(&self, quota: BTreeMap<String, Quota>) -> Vec<Resources> {
        let amount = |own: Allowance, convert: fn(f64) -> f64| Amount {
            deserved: unless_unlimited(own.deserved, convert),
            limit: unless_unlimited(own.limit, convert),
            over_quota_weight: own.over_quota_weight,
        };
        let megabytes = |size: Option<String>| {
            size.map(|own| parse_bytes(&own).map_or(-1.0, |bytes| bytes as f64 / 1e6))
        };
        let resources = |(name, own): (String, Quota)| Resources {
            node_pool: Some(PoolName {
                id: self.0.iter().find(|(_, own)| **own == name).map(|(id, _)| id.clone()),
                name: Some(name),
            }),
            priority: (own.rank != 0).then(|| own.rank().word().to_owned()),
            warnings: Vec::new(),
            gpu: own.gpu.map(|own| amount(own, |gpus| gpus)),
            cpu: own.cpu.map(|own| amount(own, |cores| (cores * MILLICORES).round())),
            memory: own.memory.map(|own| Memory {
                deserved: megabytes(own.deserved),
                limit: megabytes(own.limit),
                over_quota_weight: own.over_quota_weight,
                units: Units::MB,
            }),
        };
        quota.into_iter().map(resources).collect()
    }

    /// A size that is the same as in `old` keeps its spelling, so that what was shown comes back unchanged.
    pub(super) fn read(
        &self,
        all: Vec<Resources>,
        old: &BTreeMap<String, Quota>,
    ) -> Outcome<BTreeMap<String, Quota>> {
        let mut quota = BTreeMap::new();
        for mut own in all {
            let pool = match own.node_pool.take().unwrap_or_default() {
                PoolName { id: Some(id), name } => {
                    self.0.get(&id).filter(|own| name.is_none_or(|name| name == **own)).cloned()
                }
                PoolName { id: None, name } => {
                    Some(name.unwrap_or_else(|| allot_bus_schemas::DEFAULT.into()))
                }
            };
            let wrong = |problem: &str| Refusal::invalid(problem).within("resources.nodePool");
            let pool = pool.ok_or_else(|| {
                wrong("its cluster has no pool with that id and name; list the node pools")
            })?;
            let mut new = own.into_quota()?;
            if let Some((new, old)) =
                new.memory.as_mut().zip(old.get(&pool).and_then(|old| old.memory.as_ref()))
            {
                keep_spelling(&mut new.deserved, &old.deserved, parse_bytes);
                keep_spelling(&mut new.limit, &old.limit, parse_bytes);
            }
            if quota.insert(pool, new).is_some() {
                return Err(wrong("a pool stands twice; give each once"));
            }
        }
        Ok(quota)
    }
}

impl Resources {
    fn into_quota(self) -> Outcome<Quota> {
        let allowance = |own: Amount, scale: f64| Allowance {
            deserved: unless_unlimited(own.deserved, |own| own / scale),
            limit: unless_unlimited(own.limit, |own| own / scale),
            over_quota_weight: own.over_quota_weight,
        };
        let memory = |own: Memory| {
            let bytes = match own.units {
                Units::Mib => f64::from(1 << 20),
                Units::MB => 1e6,
                Units::GB => 1e9,
            };
            let size = |amount| {
                unless_unlimited(amount, |own| (own * bytes).round()).map(|own| own.to_string())
            };
            MemoryAllowance {
                deserved: size(own.deserved),
                limit: size(own.limit),
                over_quota_weight: own.over_quota_weight,
            }
        };
        let rank = self
            .priority
            .filter(|word| !word.eq_ignore_ascii_case("normal"))
            .map(|word| Priority::from_word(&word));
        Ok(Quota {
            rank: rank
                .transpose()
                .map_err(|problem| Refusal::invalid(problem).within("resources.priority"))?
                .unwrap_or_default()
                .into(),
            gpu: self.gpu.map(|own| allowance(own, 1.0)),
            cpu: self.cpu.map(|own| allowance(own, MILLICORES)),
            memory: self.memory.map(memory),
        })
    }
}
