//! What a node pool's settings mean once the defaults are filled in.

use allot_bus_schemas::{NodePoolSettings, Refusal, Strategy, TimeBasedFairshare, TimeSlicing, features, units};

use super::cluster::duration;
use crate::{PoolId, State, TopologyId, names::check_word};

const MINUTE: i64 = 60_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PoolRules {
    pub gpu: Strategy,
    pub device: Strategy,
    pub cpu: Strategy,
    /// Its topology's label keys, farthest first.
    pub levels: Vec<String>,
    pub min_runtime: i64,
    pub reserve_after: Option<i64>,
    pub consolidation: bool,
    pub numa_aware: bool,
    pub time_fairness: Option<TimeFairness>,
    /// What a node must be able to do to run this pool's fractions.
    pub sharing_feature: Option<&'static str>,
    /// Kept back for swap, from each GPU and from each node.
    pub reserved_gpu_bytes: u64,
    pub reserved_memory_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeFairness {
    pub k_thousandths: u64,
    pub window: i64,
    pub half_life: Option<i64>,
}

impl PoolRules {
    pub fn of(state: &State, pool: PoolId) -> Self {
        let Some(pool) = state.pools.get(&pool) else { return Self::default() };
        let rules = pool.settings.as_ref().and_then(|settings| Self::read(settings).ok()).unwrap_or_default();
        let topology = state.topologies.get(&TopologyId(pool.topology_id));
        Self { levels: topology.map(|topology| topology.levels.clone()).unwrap_or_default(), ..rules }
    }

    pub fn read(settings: &NodePoolSettings) -> Result<Self, Refusal> {
        let placement = settings.placement.unwrap_or_default();
        let strategy = |number, field: &str| match check_word(number, field)? {
            Strategy::Unspecified => Ok(Strategy::Binpack),
            Strategy::LeastWaste if field != "placement.gpu" => {
                Err(Refusal::invalid("use binpack or spread; least-waste is set on `gpu`, and then decides this too")
                    .within(field))
            }
            strategy => Ok(strategy),
        };
        let sliced =
            matches!(check_word(settings.time_slicing, "timeSlicing")?, TimeSlicing::Strict | TimeSlicing::Fair);
        if sliced && settings.swap.is_some() {
            let message = "swap and strict or fair time slicing exclude each other; remove one";
            return Err(Refusal::invalid(message).within("timeSlicing"));
        }
        let swap = |text: &Option<String>, default: &str, field| {
            units::parse_bytes(text.as_deref().unwrap_or(default)).map_err(|refusal| refusal.within(field))
        };
        let (reserved_gpu_bytes, reserved_memory_bytes) = match &settings.swap {
            Some(set) => (
                swap(&set.reserved_gpu_memory, "2Gi", "swap.reservedGpuMemory")?,
                swap(&set.cpu_memory, "100G", "swap.cpuMemory")?,
            ),
            None => (0, 0),
        };
        let never = settings.reserve_after.as_ref().is_some_and(|text| text.trim().eq_ignore_ascii_case("never"));
        let time_fairness = settings.time_based_fairshare.as_ref().map(TimeFairness::read).transpose();
        Ok(Self {
            gpu: strategy(placement.gpu, "placement.gpu")?,
            device: strategy(placement.device, "placement.device")?,
            cpu: strategy(placement.cpu, "placement.cpu")?,
            levels: Vec::new(),
            min_runtime: duration(&settings.min_runtime, "minRuntime", 0)?,
            reserve_after: if never {
                None
            } else {
                Some(duration(&settings.reserve_after, "reserveAfter", 10 * MINUTE)?)
            },
            consolidation: settings.consolidation.unwrap_or(true),
            numa_aware: settings.numa_aware,
            time_fairness: time_fairness.map_err(|refusal| refusal.within("timeBasedFairshare"))?,
            sharing_feature: if sliced {
                Some(features::TIME_SLICING)
            } else {
                settings.swap.as_ref().map(|_| features::SWAP)
            },
            reserved_gpu_bytes,
            reserved_memory_bytes,
        })
    }
}

impl TimeFairness {
    fn read(settings: &TimeBasedFairshare) -> Result<Self, Refusal> {
        let at_least_a_minute = |text, field, default| match duration(text, field, default)? {
            ..MINUTE => Err(Refusal::invalid("it is too short; give at least 1m").within(field)),
            time => Ok(time),
        };
        Ok(Self {
            k_thousandths: units::from_decimal(settings.k.unwrap_or(1.0), 1000)
                .map_err(|refusal| refusal.within("k"))?,
            window: at_least_a_minute(&settings.window, "window", 7 * 24 * 60 * MINUTE)?,
            half_life: settings
                .half_life
                .as_ref()
                .map(|_| at_least_a_minute(&settings.half_life, "halfLife", 0))
                .transpose()?,
        })
    }
}
