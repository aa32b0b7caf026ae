//! The `least-waste` strategy: a pod goes where it adds least to the GPU that will stay unusable.
//!
//! What will stay unusable is judged by the mix of requests that the pool has seen. All costs are in millionths of a GPU.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
};

use allot_bus_schemas::{PodNeeds, units::GPU};
use allot_domain::{
    NodeId,
    workloads::{Shape, gpu_charge, is_fraction},
};
use smallvec::SmallVec;

use super::Placer;
use crate::index::{Gpus, Horizon, Host, Pool, Room};

/// A GPU's free share is tabulated in this many steps.
const STEPS: usize = 1_000;
const STEP: u64 = GPU / STEPS as u64;

/// Probabilities and prices are in thousandths of a thousandth.
const ONE: i64 = 1_000_000;

/// The weight of "nothing that fits ever comes", against 1 for all requests together.
const TIMEOUT: i64 = ONE / 50;

/// How much GPU counts as wasted when it lacks the CPU or memory to feed it, and when the next pod cannot use it.
const UNFED_PERCENT: i64 = 50;
const FRAGMENT_PERCENT: i64 = 20;

/// Near-ties go to the fuller node.
const TIE_BREAK_DIVISOR: i64 = 500;

/// Beyond either bound every count is halved, so the mix follows what users ask for now.
const MAX_KINDS: usize = 1_024;
const MAX_SEEN: u64 = 100_000;

/// Fragmentation is tabulated for the commonest requests only.
const MAX_COMMON: usize = 64;

/// The requests seen so far.
#[derive(Clone, Default)]
pub struct Mix {
    counts: BTreeMap<PodNeeds, u64>,
    seen: u64,
    /// The forecast is made again once this many have been seen.
    stale_at: u64,
    forecast: OnceLock<Arc<Forecast>>,
}

struct Forecast {
    /// By a GPU's free steps: how much of it future pods can be expected to fill.
    fillable: Vec<i64>,
    /// What pods bring along, in millicores and bytes for each whole GPU.
    cpu_per_gpu: i64,
    memory_per_gpu: i64,
    /// By free millicores, ascending: what the next pod could be expected to use.
    usable: Vec<(i64, Usable)>,
    /// How much in demand each node's GPUs are. The pool's mean is [`ONE`].
    prices: BTreeMap<NodeId, i64>,
}

#[derive(Clone)]
struct Usable {
    /// Of one GPU, by its free steps.
    by_share: Vec<i64>,
    /// The chance of a pod that needs several whole GPUs, with that number.
    several: Vec<(usize, i64)>,
}

/// A node's free room, with each GPU in steps.
struct Free {
    gpus: SmallVec<[usize; 8]>,
    cpu: i64,
    memory: i64,
}

impl Mix {
    pub fn see(&mut self, shape: Shape<'_>) {
        for (pod, count) in shape.counts(shape.0.min_replicas) {
            match self.counts.get_mut(pod) {
                Some(known) => *known += count,
                None => drop(self.counts.insert(pod.clone(), count)),
            }
            self.seen += count;
        }
        while self.counts.len() > MAX_KINDS || self.seen > MAX_SEEN {
            self.counts.retain(|_, count| {
                *count /= 2;
                *count > 0
            });
            self.seen = self.counts.values().sum();
            self.stale_at = 0;
        }
        if self.seen >= self.stale_at {
            self.stale_at = self.seen + self.seen / 8 + 1;
            self.forecast = OnceLock::new();
        }
    }

    pub fn nodes_changed(&mut self) {
        self.forecast = OnceLock::new();
    }

    /// The cost of the best GPUs for a pod that fits this node, and those GPUs.
    pub(super) fn best(
        &self,
        placer: &Placer<'_>,
        host: &Host,
        room: &Room,
        pod: &PodNeeds,
    ) -> Option<(i64, Gpus)> {
        let forecast =
            self.forecast.get_or_init(|| Arc::new(Forecast::new(&self.counts, placer.pool)));
        let gpus = (0..host.devices.len())
            .map(|place| (host.free_share(room, place) / STEP) as usize)
            .collect();
        let mut free = Free { gpus, cpu: room.cpu, memory: room.memory };
        let base = free.total() / TIE_BREAK_DIVISOR - forecast.waste(&free);
        let price = forecast.prices.get(&host.id()).copied().unwrap_or(ONE);
        free.cpu -= pod.cpu_millicores as i64;
        free.memory -= pod.memory_bytes as i64;

        let before = free.gpus.clone();
        let mut cost = |places: Gpus| {
            let mut charged = 0;
            for &place in &places {
                let charge = gpu_charge(pod, host.devices[place].offered);
                free.gpus[place] = before[place].saturating_sub(charge.div_ceil(STEP) as usize);
                charged += charge as i64;
            }
            let cost = base + forecast.waste(&free) + charged.saturating_mul(price) / ONE;
            free.gpus.clone_from(&before);
            (cost, places)
        };
        if pod.gpu_devices != 1 || !is_fraction(pod) {
            return Some(cost(placer.choose_gpus(host, room, pod)));
        }
        let distinct = placer.fitting_gpus(host, room, pod).filter(|&place| {
            let alike = |other: usize| {
                room.gpus[other] == room.gpus[place]
                    && host.devices[other].offered == host.devices[place].offered
                    && host.suits(other, pod)
            };
            !(0..place).any(alike)
        });
        distinct.map(|place| cost(Gpus::from_slice(&[place]))).min()
    }
}

impl Free {
    fn total(&self) -> i64 {
        self.gpus.iter().sum::<usize>() as i64 * STEP as i64
    }
}

/// What the forecast needs to know of one kind of request.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Ask {
    cpu: i64,
    devices: usize,
    steps: usize,
}

impl Forecast {
    fn new(counts: &BTreeMap<PodNeeds, u64>, pool: &Pool) -> Self {
        let mut asks: BTreeMap<Ask, i64> = BTreeMap::new();
        let (mut gpu, mut cpu, mut memory) = (0, 0, 0);
        for (pod, &count) in counts {
            let steps = gpu_charge(pod, pool.largest_gpu()).min(GPU).div_ceil(STEP) as usize;
            let ask =
                Ask { cpu: pod.cpu_millicores as i64, devices: pod.gpu_devices as usize, steps };
            *asks.entry(ask).or_default() += count as i64;
            if pod.gpu_devices > 0 {
                gpu += pool.estimate_pod(pod).gpu() * u128::from(count);
                cpu += u128::from(pod.cpu_millicores) * u128::from(count);
                memory += u128::from(pod.memory_bytes) * u128::from(count);
            }
        }
        let per_gpu =
            |total: u128| (total * u128::from(GPU) / gpu.max(1)).clamp(1, i64::MAX as u128) as i64;
        Self {
            fillable: fillable(&asks),
            cpu_per_gpu: per_gpu(cpu),
            memory_per_gpu: per_gpu(memory),
            usable: usable(&asks),
            prices: prices(counts, pool),
        }
    }

    fn waste(&self, free: &Free) -> i64 {
        let total = free.total();
        let fillable: i64 = free.gpus.iter().map(|steps| self.fillable[*steps]).sum();
        let feeds = |free: i64, per_gpu: i64| match free.checked_mul(GPU as i64) {
            Some(scaled) => scaled / per_gpu,
            None => (free / per_gpu).saturating_mul(GPU as i64),
        };
        let fed =
            feeds(free.cpu, self.cpu_per_gpu).min(feeds(free.memory, self.memory_per_gpu)).max(0);

        let level = self.usable.partition_point(|(cpu, _)| *cpu <= free.cpu).checked_sub(1);
        let usable = level.map_or(0, |level| {
            let usable = &self.usable[level].1;
            let whole = free.gpus.iter().filter(|steps| **steps == STEPS).count();
            let chance: i64 = usable
                .several
                .iter()
                .filter(|(devices, _)| *devices <= whole)
                .map(|(_, chance)| chance)
                .sum();
            free.gpus.iter().map(|steps| usable.by_share[*steps]).sum::<i64>()
                + chance * whole as i64 * (GPU as i64 / ONE)
        });
        total - fillable
            + ((fillable - fed).max(0) * UNFED_PERCENT + (total - usable) * FRAGMENT_PERCENT) / 100
    }
}

/// Again and again, either a slice that fits arrives or none ever does.
fn fillable(asks: &BTreeMap<Ask, i64>) -> Vec<i64> {
    let mut sizes: BTreeMap<usize, i64> = BTreeMap::new();
    for (ask, count) in asks.iter().filter(|(ask, _)| ask.devices > 0) {
        *sizes.entry(ask.steps).or_default() += count;
    }
    let all = sizes.values().sum::<i64>().max(1);
    let mut fillable = vec![0; STEPS + 1];
    for free in 1..=STEPS {
        let (mut gain, mut chances) = (0, TIMEOUT);
        for (&size, count) in sizes.range(1..=free) {
            let chance = count * ONE / all;
            gain += chance * (size as i64 * STEP as i64 + fillable[free - size]);
            chances += chance;
        }
        fillable[free] = gain / chances;
    }
    fillable
}

fn usable(asks: &BTreeMap<Ask, i64>) -> Vec<(i64, Usable)> {
    let mut common: Vec<_> = asks.iter().map(|(ask, count)| (*ask, *count)).collect();
    common.sort_by_key(|(_, count)| Reverse(*count));
    common.truncate(MAX_COMMON);
    common.sort();
    let all = common.iter().map(|(_, count)| count).sum::<i64>().max(1);

    let mut so_far = Usable { by_share: vec![0; STEPS + 1], several: Vec::new() };
    let mut levels = Vec::new();
    for level in common.chunk_by(|a, b| a.0.cpu == b.0.cpu) {
        for (ask, count) in level {
            let chance = count * ONE / all;
            match ask.devices {
                0 => {}
                1 => (ask.steps..=STEPS).for_each(|free| {
                    so_far.by_share[free] += chance * free as i64 * STEP as i64 / ONE
                }),
                devices => so_far.several.push((devices, chance)),
            }
        }
        levels.push((level[0].0.cpu, so_far.clone()));
    }
    levels
}

/// Each request's demand is spread over the nodes that could ever hold it, so a rare model or a rare large node is dear.
fn prices(counts: &BTreeMap<PodNeeds, u64>, pool: &Pool) -> BTreeMap<NodeId, i64> {
    let terms = counts.keys().flat_map(|pod| &pod.affinity);
    let asked_about: BTreeSet<&String> =
        terms.flat_map(|term| &term.match_expressions).map(|test| &test.key).collect();
    let mut alike: BTreeMap<_, Vec<&Host>> = BTreeMap::new();
    for host in pool.hosts.values().filter(|host| !host.devices.is_empty()) {
        let room = host.room(Horizon::Empty);
        let labels: Vec<_> = asked_about.iter().map(|key| host.node.label(key)).collect();
        let taints: Vec<_> =
            host.node.taints.iter().map(|taint| (&taint.key, &taint.value)).collect();
        let extended = &host.node.inventory.extended_resources;
        alike
            .entry((&room.gpus, room.cpu, room.memory, labels, taints, extended))
            .or_default()
            .push(host);
    }
    let classes: Vec<_> = alike.into_values().collect();
    let supply = |class: &Vec<&Host>| (class.len() * class[0].devices.len()) as u128;

    let anyone = allot_bus_schemas::Needs::default();
    let placer = Placer::new(pool, Shape(&anyone), Default::default(), Default::default());
    let mut pressures = vec![0_u128; classes.len()];
    for (pod, count) in counts {
        let takes = |place: &usize| {
            let host = classes[*place][0];
            placer.fits(host, host.room(Horizon::Empty), pod)
                && placer.admits(host, pod, Horizon::Empty)
        };
        let takers: Vec<_> = (0..classes.len()).filter(takes).collect();
        let offered: u128 = takers.iter().map(|place| supply(&classes[*place])).sum();
        for place in takers {
            pressures[place] +=
                pool.estimate_pod(pod).gpu() * u128::from(*count) * ONE as u128 / offered;
        }
    }
    let weighed: u128 =
        classes.iter().zip(&pressures).map(|(class, pressure)| supply(class) * pressure).sum();
    let mean = (weighed / classes.iter().map(supply).sum::<u128>().max(1)).max(1);
    let priced = classes
        .iter()
        .zip(pressures)
        .map(|(class, pressure)| (class, (pressure * ONE as u128 / mean) as i64));
    priced.flat_map(|(class, price)| class.iter().map(move |host| (host.id(), price))).collect()
}
