//! What a node pool's settings mean once the defaults are filled in.

use allot_bus_schemas::{
    LeaseTerms, NodePoolSettings, Refusal, Sharing, Strategy, SwapTerms, TimeBasedFairshare,
    TimeSlicing, units,
};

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
    /// What its fractions get beyond what the driver does.
    pub sharing: Option<Sharing>,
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
        let rules = pool
            .settings
            .as_ref()
            .and_then(|settings| Self::read(settings).ok())
            .unwrap_or_default();
        let topology = state.topologies.get(&TopologyId(pool.topology_id));
        Self {
            levels: topology.map(|topology| topology.levels.clone()).unwrap_or_default(),
            ..rules
        }
    }

    pub fn read(settings: &NodePoolSettings) -> Result<Self, Refusal> {
        let placement = settings.placement.unwrap_or_default();
        let strategy = |number, field: &str| match check_word(number, field)? {
            Strategy::Unspecified => Ok(Strategy::Binpack),
            Strategy::LeastWaste if field != "placement.gpu" => Err(Refusal::invalid(
                "use binpack or spread; least-waste is set on `gpu`, and then decides this too",
            )
            .within(field)),
            strategy => Ok(strategy),
        };
        let never = settings
            .reserve_after
            .as_ref()
            .is_some_and(|text| text.trim().eq_ignore_ascii_case("never"));
        let time_fairness =
            settings.time_based_fairshare.as_ref().map(TimeFairness::read).transpose();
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
            sharing: read_sharing(settings)?,
        })
    }

    /// What a node must be able to do to run this pool's fractions.
    pub fn sharing_feature(&self) -> Option<&'static str> {
        self.sharing.map(Sharing::feature)
    }

    /// What is kept back from each node and each GPU.
    pub fn kept_for_swap(&self) -> SwapTerms {
        self.sharing.and_then(|sharing| sharing.swap).unwrap_or_default()
    }
}

fn read_sharing(settings: &NodePoolSettings) -> Result<Option<Sharing>, Refusal> {
    let leases = read_leases(settings)?;
    if leases.is_some() && settings.swap.is_some() {
        let message = "swap and strict or fair time slicing exclude each other; remove one";
        return Err(Refusal::invalid(message).within("timeSlicing"));
    }
    let size = |text: &Option<String>, default: &str, field| {
        units::parse_bytes(text.as_deref().unwrap_or(default))
            .map_err(|refusal| refusal.within(field))
    };
    let swap = match &settings.swap {
        Some(set) => Some(SwapTerms {
            host_bytes: size(&set.cpu_memory, "100G", "swap.cpuMemory")?,
            reserved_gpu_bytes: size(&set.reserved_gpu_memory, "2Gi", "swap.reservedGpuMemory")?,
        }),
        None => None,
    };
    Ok((settings.cooperative_limits || leases.is_some() || swap.is_some())
        .then_some(Sharing { leases, swap }))
}

fn read_leases(settings: &NodePoolSettings) -> Result<Option<LeaseTerms>, Refusal> {
    let mode = check_word(settings.time_slicing, "timeSlicing")?;
    let (lease, plan) = (
        duration(&settings.lease_time, "leaseTime", 250)?,
        duration(&settings.plan_time, "planTime", 5000)?,
    );
    let refuse = |field, message: &str| Err(Refusal::invalid(message).within(field));
    if ![TimeSlicing::Strict, TimeSlicing::Fair].contains(&mode) {
        let stated = [("leaseTime", &settings.lease_time), ("planTime", &settings.plan_time)]
            .into_iter()
            .find(|(_, own)| own.is_some());
        return stated.map_or(Ok(None), |(field, _)| {
            refuse(field, "it needs `timeSlicing: strict` or `fair`; add that, or remove it")
        });
    }
    if !(20..=MINUTE).contains(&lease) {
        return refuse("leaseTime", "give from 20ms to 1m");
    }
    if !(2 * lease..=10 * MINUTE).contains(&plan) {
        return refuse("planTime", "give at least twice leaseTime, and at most 10m");
    }
    Ok(Some(LeaseTerms {
        lease_ms: lease as u32,
        plan_ms: plan as u32,
        fair: mode == TimeSlicing::Fair,
    }))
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
