//! The `least-waste` strategy: a pod goes where it adds least to the GPU capacity that is likely to
//! stay unused.
//!
//! A [`RequestMix`] counts the pod requests that the pool has seen, and a [`Forecast`] turns those
//! counts into tables. From them, the waste of a node is the sum of three parts:
//!
//! - slivers of GPUs that no sequence of future requests is expected to fill;
//! - GPU capacity for which the node lacks the CPU or memory that pods usually need with it;
//! - GPU capacity that the very next pod is not expected to be able to use.
//!
//! The cost of a placement is the waste that it adds, plus a price for the GPUs that it takes,
//! which is higher on nodes that many requests depend on. Costs are in millionths of a GPU. The mix
//! is not stored in the log: it is learned again from the workloads in the state when the index is
//! built.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
};

use allot_bus_schemas::{Needs, PodNeeds, units::GPU};
use allot_domain::{
    NodeId, ProjectId, WorkloadId,
    workloads::{Shape, gpu_charge, is_fraction},
};
use smallvec::SmallVec;

use super::Placer;
use crate::index::{Capacity, GpuIndexes, Horizon, Host, Pool};

/// The tables divide a GPU into this many steps.
const STEPS: usize = 1_000;
/// One step, in millionths of a GPU.
const STEP: u64 = GPU / STEPS as u64;

/// The fixed-point 1 for probabilities and prices.
const ONE: i64 = 1_000_000;

/// The weight of the outcome that no fitting request ever arrives. All requests together have the
/// weight [`ONE`].
const NO_ARRIVAL_WEIGHT: i64 = ONE / 50;

/// How much of the GPU capacity that lacks CPU or memory counts as waste.
const STRANDED_PERCENT: i64 = 50;
/// How much of the GPU capacity that the next pod cannot use counts as waste.
const FRAGMENTED_PERCENT: i64 = 20;

/// A node's free GPU, divided by this, is added to its cost, so near-ties go to the fuller node.
const TIE_BREAK_DIVISOR: i64 = 500;

/// Beyond either of these bounds every count is halved, so that the mix follows recent requests.
const MAX_DISTINCT_REQUESTS: usize = 1_024;
const MAX_TOTAL_COUNT: u64 = 100_000;

/// The forecast is rebuilt whenever the total count has grown by one part in this many.
const REBUILD_DIVISOR: u64 = 8;

/// Fragmentation is tabulated for only this many of the most common requests.
const MAX_COMMON_REQUESTS: usize = 64;

/// How often the pool has seen each pod request.
#[derive(Clone, Default)]
pub struct RequestMix {
    counts: BTreeMap<PodNeeds, u64>,
    total_count: u64,
    /// The forecast is discarded when `total_count` reaches this.
    rebuild_at_count: u64,
    /// The forecast is built when it is first needed.
    forecast: OnceLock<Arc<Forecast>>,
}

/// GPUs for a pod on one node, with the cost of using them.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct GpuChoice {
    pub cost: i64,
    pub gpus: GpuIndexes,
}

struct Forecast {
    /// For each number of free steps on a GPU, how much of it future pods are expected to fill.
    fillable: Vec<i64>,
    /// The CPU and memory that pods ask for with each whole GPU, on average.
    millicores_per_gpu: i64,
    memory_bytes_per_gpu: i64,
    /// One table for each distinct CPU request, in ascending order.
    next_pod: Vec<NextPodTable>,
    /// How much in demand each node's GPUs are. The mean over the pool is [`ONE`].
    prices: BTreeMap<NodeId, i64>,
}

/// What the next pod is expected to be able to use on a node that has enough CPU for the requests
/// of up to `cpu_millicores`.
#[derive(Clone)]
struct NextPodTable {
    cpu_millicores: i64,
    /// For each number of free steps on a GPU, that free amount times the probability that the next
    /// pod asks for a single GPU and fits there.
    usable_of_gpu: Vec<i64>,
    multi_gpu_requests: Vec<MultiGpuRequest>,
}

#[derive(Clone)]
struct MultiGpuRequest {
    gpu_count: usize,
    probability: i64,
}

/// A node's free capacity, with each GPU in steps.
struct FreeSteps {
    gpus: SmallVec<[usize; 8]>,
    cpu_millicores: i64,
    memory_bytes: i64,
}

/// The part of a pod's request that the tables depend on. Requests sort by CPU first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Request {
    cpu_millicores: i64,
    gpu_count: usize,
    steps_per_gpu: usize,
}

impl RequestMix {
    /// Counts the pods that a workload needs to start.
    pub fn record(&mut self, shape: Shape<'_>) {
        for (pod, count) in shape.counts(shape.0.min_replicas) {
            // The entry API would clone the request every time.
            if let Some(known) = self.counts.get_mut(pod) {
                *known += count;
            } else {
                self.counts.insert(pod.clone(), count);
            }
            self.total_count += count;
        }
        while self.counts.len() > MAX_DISTINCT_REQUESTS || self.total_count > MAX_TOTAL_COUNT {
            self.counts.retain(|_, count| {
                *count /= 2;
                *count > 0
            });
            self.total_count = self.counts.values().sum();
            self.rebuild_at_count = 0;
        }
        if self.total_count >= self.rebuild_at_count {
            self.rebuild_at_count = self.total_count + self.total_count / REBUILD_DIVISOR + 1;
            self.invalidate_forecast();
        }
    }

    pub fn invalidate_forecast(&mut self) {
        self.forecast = OnceLock::new();
    }

    /// Returns the cheapest GPUs for a pod that fits on this node.
    pub(super) fn best_gpus(
        &self,
        placer: &Placer<'_>,
        host: &Host,
        free: &Capacity,
        pod: &PodNeeds,
    ) -> Option<GpuChoice> {
        let forecast =
            self.forecast.get_or_init(|| Arc::new(Forecast::new(&self.counts, placer.pool)));
        let price = forecast.prices.get(&host.id()).copied().unwrap_or(ONE);

        let mut steps = FreeSteps::new(host, free);
        let waste_before = forecast.waste(&steps);
        let tie_break = steps.total_gpu() / TIE_BREAK_DIVISOR;
        let gpus_before = steps.gpus.clone();
        steps.cpu_millicores -= pod.cpu_millicores as i64;
        steps.memory_bytes -= pod.memory_bytes as i64;

        let mut evaluate = |gpus: GpuIndexes| {
            let mut total_charge = 0;
            for &gpu in &gpus {
                let charge = gpu_charge(pod, host.devices[gpu].usable_bytes);
                steps.gpus[gpu] = gpus_before[gpu].saturating_sub(charge.div_ceil(STEP) as usize);
                total_charge += charge as i64;
            }
            let added_waste = forecast.waste(&steps) - waste_before;
            steps.gpus.clone_from(&gpus_before);
            let cost = added_waste + total_charge.saturating_mul(price) / ONE + tie_break;
            GpuChoice { cost, gpus }
        };
        if pod.gpu_devices != 1 || !is_fraction(pod) {
            return Some(evaluate(placer.choose_gpus(host, free, pod)));
        }

        // A fraction of one GPU is tried on every GPU, except those that equal an earlier one.
        let is_duplicate = |gpu: usize| {
            (0..gpu).any(|earlier| {
                free.gpu_bytes[earlier] == free.gpu_bytes[gpu]
                    && host.devices[earlier].usable_bytes == host.devices[gpu].usable_bytes
                    && host.is_right_kind(earlier, pod)
            })
        };
        placer
            .fitting_gpus(host, free, pod)
            .filter(|&gpu| !is_duplicate(gpu))
            .map(|gpu| evaluate(GpuIndexes::from_slice(&[gpu])))
            .min()
    }
}

impl FreeSteps {
    fn new(host: &Host, free: &Capacity) -> Self {
        let steps_of = |gpu| (host.free_fraction(free, gpu) / STEP) as usize;
        Self {
            gpus: (0..host.devices.len()).map(steps_of).collect(),
            cpu_millicores: free.cpu_millicores,
            memory_bytes: free.memory_bytes,
        }
    }

    /// Returns the sum over all GPUs, in millionths of a GPU.
    fn total_gpu(&self) -> i64 {
        self.gpus.iter().sum::<usize>() as i64 * STEP as i64
    }
}

impl Forecast {
    fn new(counts: &BTreeMap<PodNeeds, u64>, pool: &Pool) -> Self {
        let mut requests: BTreeMap<Request, i64> = BTreeMap::new();
        let mut total_gpu = 0;
        let mut total_millicores = 0;
        let mut total_memory_bytes = 0;
        for (pod, &count) in counts {
            let charge = gpu_charge(pod, pool.largest_gpu_bytes()).min(GPU);
            let request = Request {
                cpu_millicores: pod.cpu_millicores as i64,
                gpu_count: pod.gpu_devices as usize,
                steps_per_gpu: charge.div_ceil(STEP) as usize,
            };
            *requests.entry(request).or_default() += count as i64;
            if pod.gpu_devices > 0 {
                total_gpu += pool.estimate_pod(pod).gpu() * u128::from(count);
                total_millicores += u128::from(pod.cpu_millicores) * u128::from(count);
                total_memory_bytes += u128::from(pod.memory_bytes) * u128::from(count);
            }
        }
        let per_gpu = |total: u128| {
            (total * u128::from(GPU) / total_gpu.max(1)).clamp(1, i64::MAX as u128) as i64
        };
        Self {
            fillable: fillable_table(&requests),
            millicores_per_gpu: per_gpu(total_millicores),
            memory_bytes_per_gpu: per_gpu(total_memory_bytes),
            next_pod: next_pod_tables(&requests),
            prices: node_prices(counts, pool),
        }
    }

    /// Estimates how much of a node's free GPU capacity will stay unused.
    fn waste(&self, free: &FreeSteps) -> i64 {
        let total = free.total_gpu();
        let fillable: i64 = free.gpus.iter().map(|steps| self.fillable[*steps]).sum();
        let supported = gpu_supported_by(free.cpu_millicores, self.millicores_per_gpu)
            .min(gpu_supported_by(free.memory_bytes, self.memory_bytes_per_gpu))
            .max(0);

        let slivers = total - fillable;
        let stranded = (fillable - supported).max(0);
        let fragmented = total - self.usable_by_next_pod(free);
        slivers + (stranded * STRANDED_PERCENT + fragmented * FRAGMENTED_PERCENT) / 100
    }

    fn usable_by_next_pod(&self, free: &FreeSteps) -> i64 {
        let fitting =
            self.next_pod.partition_point(|table| table.cpu_millicores <= free.cpu_millicores);
        let Some(table) = self.next_pod[..fitting].last() else { return 0 };

        let by_single_gpu_pods: i64 =
            free.gpus.iter().map(|steps| table.usable_of_gpu[*steps]).sum();
        let whole_gpus = free.gpus.iter().filter(|steps| **steps == STEPS).count();
        let multi_gpu_probability: i64 = table
            .multi_gpu_requests
            .iter()
            .filter(|request| request.gpu_count <= whole_gpus)
            .map(|request| request.probability)
            .sum();
        by_single_gpu_pods + multi_gpu_probability * whole_gpus as i64 * (GPU as i64 / ONE)
    }
}

/// Returns how many millionths of a GPU this much free CPU or memory is enough for.
fn gpu_supported_by(free: i64, needed_per_gpu: i64) -> i64 {
    match free.checked_mul(GPU as i64) {
        Some(scaled) => scaled / needed_per_gpu,
        None => (free / needed_per_gpu).saturating_mul(GPU as i64),
    }
}

/// Builds [`Forecast::fillable`] by dynamic programming. In the model, either a request that fits
/// arrives, fills its size and leaves a smaller gap to fill, or none ever arrives.
fn fillable_table(requests: &BTreeMap<Request, i64>) -> Vec<i64> {
    let mut counts_by_size: BTreeMap<usize, i64> = BTreeMap::new();
    for (request, count) in requests.iter().filter(|(request, _)| request.gpu_count > 0) {
        *counts_by_size.entry(request.steps_per_gpu).or_default() += count;
    }
    let total_count = counts_by_size.values().sum::<i64>().max(1);

    let mut fillable = vec![0; STEPS + 1];
    for free in 1..=STEPS {
        let mut weighted_sum = 0;
        let mut total_weight = NO_ARRIVAL_WEIGHT;
        for (&size, count) in counts_by_size.range(1..=free) {
            let probability = count * ONE / total_count;
            weighted_sum += probability * (size as i64 * STEP as i64 + fillable[free - size]);
            total_weight += probability;
        }
        fillable[free] = weighted_sum / total_weight;
    }
    fillable
}

/// Builds [`Forecast::next_pod`]. Each table adds the requests for more CPU to the one before it.
fn next_pod_tables(requests: &BTreeMap<Request, i64>) -> Vec<NextPodTable> {
    let mut common: Vec<_> = requests.iter().map(|(request, count)| (*request, *count)).collect();
    common.sort_by_key(|(_, count)| Reverse(*count));
    common.truncate(MAX_COMMON_REQUESTS);
    common.sort();
    let total_count = common.iter().map(|(_, count)| count).sum::<i64>().max(1);

    let mut tables = Vec::new();
    let mut table = NextPodTable {
        cpu_millicores: 0,
        usable_of_gpu: vec![0; STEPS + 1],
        multi_gpu_requests: Vec::new(),
    };
    for same_cpu in common.chunk_by(|(a, _), (b, _)| a.cpu_millicores == b.cpu_millicores) {
        for (request, count) in same_cpu {
            table.cpu_millicores = request.cpu_millicores;
            let probability = count * ONE / total_count;
            let gpu_count = request.gpu_count;
            if gpu_count == 1 {
                for free in request.steps_per_gpu..=STEPS {
                    table.usable_of_gpu[free] += probability * free as i64 * STEP as i64 / ONE;
                }
            } else if gpu_count > 1 {
                table.multi_gpu_requests.push(MultiGpuRequest { gpu_count, probability });
            }
        }
        tables.push(table.clone());
    }
    tables
}

/// Nodes that no request in the mix can tell apart.
struct NodeClass<'a> {
    hosts: Vec<&'a Host>,
    gpu_count: u128,
    demand_per_gpu: u128,
}

/// Builds [`Forecast::prices`]. The demand of each request is spread over the GPUs of all nodes
/// that could ever hold it, so a rare GPU model or a rare large node gets a high price.
fn node_prices(counts: &BTreeMap<PodNeeds, u64>, pool: &Pool) -> BTreeMap<NodeId, i64> {
    let mut classes = node_classes(counts, pool);
    let no_needs = Needs::default();
    let placer = Placer::new(pool, Shape(&no_needs), ProjectId::default(), WorkloadId::default());
    for (pod, count) in counts {
        let fitting: Vec<_> = classes
            .iter_mut()
            .filter(|class| placer.fits_empty_node(class.hosts[0], pod))
            .collect();
        let demand = pool.estimate_pod(pod).gpu() * u128::from(*count) * ONE as u128;
        let supply: u128 = fitting.iter().map(|class| class.gpu_count).sum();
        for class in fitting {
            class.demand_per_gpu += demand / supply;
        }
    }

    let total_demand: u128 =
        classes.iter().map(|class| class.gpu_count * class.demand_per_gpu).sum();
    let total_gpus: u128 = classes.iter().map(|class| class.gpu_count).sum();
    let mean_demand = (total_demand / total_gpus.max(1)).max(1);
    let prices = classes.iter().flat_map(|class| {
        let price = (class.demand_per_gpu * ONE as u128 / mean_demand) as i64;
        class.hosts.iter().map(move |host| (host.id(), price))
    });
    prices.collect()
}

/// Groups the GPU nodes by their size, their taints and the labels that some request selects on.
fn node_classes<'a>(counts: &BTreeMap<PodNeeds, u64>, pool: &'a Pool) -> Vec<NodeClass<'a>> {
    let affinity_terms = counts.keys().flat_map(|pod| &pod.affinity);
    let expressions = affinity_terms.flat_map(|term| &term.match_expressions);
    let label_keys: BTreeSet<&String> = expressions.map(|expression| &expression.key).collect();

    let mut hosts_by_class: BTreeMap<_, Vec<&Host>> = BTreeMap::new();
    for host in pool.hosts.values().filter(|host| !host.devices.is_empty()) {
        let total = host.free(Horizon::Empty);
        let size = (&total.gpu_bytes, total.cpu_millicores, total.memory_bytes);
        let labels: Vec<_> = label_keys.iter().map(|key| host.node.label(key)).collect();
        let taints: Vec<_> =
            host.node.taints.iter().map(|taint| (&taint.key, &taint.value)).collect();
        let extended = &host.node.inventory.extended_resources;
        hosts_by_class.entry((size, labels, taints, extended)).or_default().push(host);
    }
    let classes = hosts_by_class.into_values().map(|hosts| NodeClass {
        gpu_count: (hosts.len() * hosts[0].devices.len()) as u128,
        hosts,
        demand_per_gpu: 0,
    });
    classes.collect()
}
