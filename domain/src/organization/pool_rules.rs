//! What a node pool's settings mean once they are parsed and the defaults are filled in.

use allot_bus_schemas::{
    LeaseTerms, NodePoolSettings, Refusal, Sharing, Strategy, SwapTerms, TimeBasedFairshare,
    TimeSlicing, units,
};

use super::duration_or;
use crate::{PoolId, State, TopologyId, names::check_word};

const MINUTE_MS: i64 = 60_000;
const DEFAULT_RESERVE_AFTER_MS: i64 = 10 * MINUTE_MS;
const DEFAULT_FAIRNESS_WINDOW_MS: i64 = 7 * 24 * 60 * MINUTE_MS;
const DEFAULT_LEASE_MS: i64 = 250;
const DEFAULT_PLAN_MS: i64 = 5_000;

/// The parsed form of [`NodePoolSettings`]. Durations are in milliseconds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PoolRules {
    /// How a node is chosen for a pod that uses GPUs.
    pub gpu: Strategy,
    /// How a GPU is chosen within that node.
    pub device: Strategy,
    /// How a node is chosen for a pod that uses no GPU.
    pub cpu: Strategy,
    /// The label keys of the pool's topology, from the widest level to the narrowest.
    pub levels: Vec<String>,
    /// How long a workload runs before it can be preempted.
    pub min_runtime: i64,
    /// How long a workload waits before nodes are reserved for it. `None` means never.
    pub reserve_after: Option<i64>,
    /// Whether small workloads may be restarted on other nodes so that a large one fits.
    pub consolidation: bool,
    pub numa_aware: bool,
    pub time_fairness: Option<TimeFairness>,
    /// How Allot shares a GPU between pods that each ask for a fraction of it. `None` leaves that
    /// to the driver.
    pub sharing: Option<Sharing>,
}

/// The settings of time-based fair share, which weighs a project's or a department's past usage
/// against its share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeFairness {
    /// How strongly past usage counts: the setting `k`, times 1,000.
    pub k_thousandths: u64,
    /// How far back usage counts, in milliseconds.
    pub window: i64,
    /// The age, in milliseconds, at which usage counts half. `None` means that usage does not
    /// decay.
    pub half_life: Option<i64>,
}

impl PoolRules {
    pub fn of(state: &State, pool: PoolId) -> Self {
        let Some(pool) = state.pools.get(&pool) else { return Self::default() };
        // Settings are checked before they are stored, so reading them again does not fail.
        let parsed = pool.settings.as_ref().and_then(|settings| Self::read(settings).ok());
        let mut rules = parsed.unwrap_or_default();
        if let Some(topology) = state.topologies.get(&TopologyId(pool.topology_id)) {
            rules.levels = topology.levels.clone();
        }
        rules
    }

    /// Parses and checks the settings. `levels` stays empty, since it comes from the topology.
    pub fn read(settings: &NodePoolSettings) -> Result<Self, Refusal> {
        let placement = settings.placement.unwrap_or_default();
        let fairshare = settings.time_based_fairshare.as_ref();
        Ok(Self {
            gpu: read_strategy(placement.gpu, "placement.gpu")?,
            device: read_strategy(placement.device, "placement.device")?,
            cpu: read_strategy(placement.cpu, "placement.cpu")?,
            levels: Vec::new(),
            min_runtime: duration_or(&settings.min_runtime, "minRuntime", 0)?,
            reserve_after: read_reserve_after(&settings.reserve_after)?,
            consolidation: settings.consolidation.unwrap_or(true),
            numa_aware: settings.numa_aware,
            time_fairness: fairshare
                .map(TimeFairness::read)
                .transpose()
                .map_err(|refusal| refusal.within("timeBasedFairshare"))?,
            sharing: read_sharing(settings)?,
        })
    }

    /// Returns the feature that a node's agent needs in order to run this pool's fractional pods.
    pub fn sharing_feature(&self) -> Option<&'static str> {
        self.sharing.map(Sharing::feature)
    }

    /// Returns the memory that GPU swap reserves on each node and each GPU: zero without swap.
    pub fn kept_for_swap(&self) -> SwapTerms {
        self.sharing.and_then(|sharing| sharing.swap).unwrap_or_default()
    }
}

fn read_strategy(number: i32, field: &str) -> Result<Strategy, Refusal> {
    match check_word(number, field)? {
        Strategy::Unspecified => Ok(Strategy::Binpack),
        Strategy::LeastWaste if field != "placement.gpu" => Err(Refusal::invalid(
            "use binpack or spread; least-waste can be set only on placement.gpu",
        )
        .within(field)),
        strategy => Ok(strategy),
    }
}

fn read_reserve_after(text: &Option<String>) -> Result<Option<i64>, Refusal> {
    if text.as_ref().is_some_and(|text| text.trim().eq_ignore_ascii_case("never")) {
        return Ok(None);
    }
    duration_or(text, "reserveAfter", DEFAULT_RESERVE_AFTER_MS).map(Some)
}

fn read_sharing(settings: &NodePoolSettings) -> Result<Option<Sharing>, Refusal> {
    let leases = read_leases(settings)?;
    if leases.is_some() && settings.swap.is_some() {
        let message = "swap and strict or fair time slicing exclude each other; remove one";
        return Err(Refusal::invalid(message).within("timeSlicing"));
    }
    let bytes_or = |text: &Option<String>, default: &str, field| {
        let text = text.as_deref().unwrap_or(default);
        units::parse_bytes(text).map_err(|refusal| refusal.within(field))
    };
    let swap = match &settings.swap {
        Some(swap) => Some(SwapTerms {
            host_bytes: bytes_or(&swap.cpu_memory, "100G", "swap.cpuMemory")?,
            reserved_gpu_bytes: bytes_or(
                &swap.reserved_gpu_memory,
                "2Gi",
                "swap.reservedGpuMemory",
            )?,
        }),
        None => None,
    };
    if settings.cooperative_limits || leases.is_some() || swap.is_some() {
        Ok(Some(Sharing { leases, swap }))
    } else {
        Ok(None)
    }
}

/// Reads the terms of strict or fair time slicing, in which pods take turns to lease a GPU.
fn read_leases(settings: &NodePoolSettings) -> Result<Option<LeaseTerms>, Refusal> {
    let mode = check_word(settings.time_slicing, "timeSlicing")?;
    let lease_ms = duration_or(&settings.lease_time, "leaseTime", DEFAULT_LEASE_MS)?;
    let plan_ms = duration_or(&settings.plan_time, "planTime", DEFAULT_PLAN_MS)?;
    let refuse = |field, message: &str| Err(Refusal::invalid(message).within(field));
    if !matches!(mode, TimeSlicing::Strict | TimeSlicing::Fair) {
        let message = "it needs `timeSlicing: strict` or `fair`; add that, or remove it";
        if settings.lease_time.is_some() {
            return refuse("leaseTime", message);
        }
        if settings.plan_time.is_some() {
            return refuse("planTime", message);
        }
        return Ok(None);
    }
    if !(20..=MINUTE_MS).contains(&lease_ms) {
        return refuse("leaseTime", "give from 20ms to 1m");
    }
    if !(2 * lease_ms..=10 * MINUTE_MS).contains(&plan_ms) {
        return refuse("planTime", "give at least twice leaseTime, and at most 10m");
    }
    Ok(Some(LeaseTerms {
        lease_ms: lease_ms as u32,
        plan_ms: plan_ms as u32,
        fair: mode == TimeSlicing::Fair,
    }))
}

impl TimeFairness {
    fn read(settings: &TimeBasedFairshare) -> Result<Self, Refusal> {
        let k_thousandths = units::from_decimal(settings.k.unwrap_or(1.0), 1000)
            .map_err(|refusal| refusal.within("k"))?;
        let window = at_least_a_minute(&settings.window, "window")?;
        Ok(Self {
            k_thousandths,
            window: window.unwrap_or(DEFAULT_FAIRNESS_WINDOW_MS),
            half_life: at_least_a_minute(&settings.half_life, "halfLife")?,
        })
    }
}

fn at_least_a_minute(text: &Option<String>, field: &str) -> Result<Option<i64>, Refusal> {
    let Some(text) = text else { return Ok(None) };
    let duration_ms = units::parse_duration(text).map_err(|refusal| refusal.within(field))?;
    if duration_ms < MINUTE_MS {
        return Err(Refusal::invalid("it is too short; give at least 1m").within(field));
    }
    Ok(Some(duration_ms))
}
