//! The busy site: the load on which Allot's speed is measured.
//!
//! It has what makes a real site hard to schedule. There is a project for every three nodes, and
//! their sizes follow a power law. The quotas add up to 90% of the GPUs. Every job asks for a
//! different amount of CPU and memory, at one of four priorities. A quarter of the jobs take a
//! fraction of a GPU, and a tenth are gangs of whole nodes, half of which must be in one rack.
//!
//! The numbers in this file define the benchmark. Changing one makes its results incomparable with
//! published ones.

use allot_bus_schemas::{
    Allowance, ApplyDepartment, ApplyProject, ApplyTopology, Compute, DEFAULT, Framework,
    LabelNode, NamedValue, NodePoolSettings, Preemptibility, Priority, Quota, SubmitWorkload,
    WorkloadKind, WorkloadSpec, action::Kind, keys::REQUIRED_LEVEL,
};
use fastrand::Rng;

const NODES_PER_RACK: u32 = 8;
const NODES_PER_BLOCK: u32 = 64;
const NODES_PER_PROJECT: u32 = 3;
const PROJECTS_PER_DEPARTMENT: usize = 10;
const GUARANTEED_PART: f64 = 0.9;

/// The projects' sizes follow a Pareto distribution of this shape.
const SIZE_DISTRIBUTION_SHAPE: f64 = 1.5;

const PRIORITIES: [Priority; 5] =
    [Priority::VeryLow, Priority::Low, Priority::Low, Priority::MediumLow, Priority::Medium];

pub struct BusySite {
    node_count: u32,
    random: Rng,
    /// The running totals of the projects' sizes, for drawing a project in proportion to its size.
    cumulative_sizes: Vec<f64>,
    job_count: u64,
    requested_gpus: f64,
}

impl BusySite {
    pub const GPUS_PER_NODE: u32 = 8;

    /// The backlog asks for this many times the site's GPUs.
    pub const DEMAND: f64 = 2.5;

    /// The same arguments always give the same site and the same jobs.
    pub fn new(node_count: u32, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut cumulative_sizes = Vec::new();
        let mut total = 0.0;
        for _ in 0..node_count.div_ceil(NODES_PER_PROJECT) {
            total += (1.0 - random.f64()).powf(-1.0 / SIZE_DISTRIBUTION_SHAPE);
            cumulative_sizes.push(total);
        }
        Self { node_count, random, cumulative_sizes, job_count: 0, requested_gpus: 0.0 }
    }

    /// Returns the action that puts a node in its rack and block. Nodes are numbered from 0.
    pub fn label_node(name: String, number: u32) -> Kind {
        let labels = [
            ("block".to_owned(), format!("b{}", number / NODES_PER_BLOCK)),
            ("rack".to_owned(), format!("r{}", number / NODES_PER_RACK)),
        ];
        Kind::LabelNode(LabelNode { name, set: labels.into(), remove: Vec::new() })
    }

    /// Returns the actions that create the topology, the departments and the projects, and that
    /// give the default pool these settings.
    pub fn organization(&self, pool: NodePoolSettings) -> Vec<Kind> {
        let topology =
            ApplyTopology { name: "racks".into(), levels: vec!["block".into(), "rack".into()] };
        let pool =
            NodePoolSettings { name: DEFAULT.into(), topology: topology.name.clone(), ..pool };
        let mut actions = vec![Kind::ApplyTopology(topology), Kind::ApplyNodePool(pool)];

        let department_count = self.cumulative_sizes.len().div_ceil(PROJECTS_PER_DEPARTMENT);
        let department_name = |number| format!("d{}", number % department_count);
        for number in 0..department_count {
            let name = department_name(number);
            actions.push(Kind::ApplyDepartment(ApplyDepartment { name, ..Default::default() }));
        }
        let mut previous = 0.0;
        for (number, &cumulative) in self.cumulative_sizes.iter().enumerate() {
            let part = (cumulative - previous) / self.total_size();
            previous = cumulative;
            let deserved = Some((part * GUARANTEED_PART * self.gpus()).floor());
            let gpu = Some(Allowance { deserved, ..Allowance::default() });
            actions.push(Kind::ApplyProject(ApplyProject {
                name: format!("p{number}"),
                department: department_name(number),
                quota: [(DEFAULT.to_owned(), Quota { gpu, ..Quota::default() })].into(),
                ..ApplyProject::default()
            }));
        }
        actions
    }

    /// Draws jobs until all that have been drawn ask for `demand` times the site's GPUs.
    pub fn backlog(&mut self, demand: f64) -> Vec<SubmitWorkload> {
        let mut jobs = Vec::new();
        while self.requested_gpus < demand * self.gpus() {
            jobs.push(self.job());
        }
        jobs
    }

    /// Draws one job, which never ends by itself. A larger project submits more of them.
    pub fn job(&mut self) -> SubmitWorkload {
        let drawn_size = self.random.f64() * self.total_size();
        let project = self.cumulative_sizes.partition_point(|size| *size < drawn_size);
        let mut spec = WorkloadSpec { command: vec!["work".into()], ..WorkloadSpec::default() };
        spec.set_priority_class(self.one_of(&PRIORITIES));
        spec.set_preemptibility(match self.random.u32(0..100) {
            0..15 => Preemptibility::NonPreemptible,
            _ => Preemptibility::Preemptible,
        });

        let mut kind = WorkloadKind::Training;
        let mut gpus = 1;
        let mut portion = None;
        match self.random.u32(0..100) {
            0..10 => {
                kind = WorkloadKind::Distributed;
                gpus = Self::GPUS_PER_NODE;
                self.make_gang(&mut spec);
            }
            10..35 => portion = Some(f64::from(self.random.u32(5..=90)) / 100.0),
            _ => gpus = self.one_of(&[1, 1, 1, 2, 2, 4, 8]),
        }
        spec.compute = Some(Compute {
            gpu_devices_request: Some(gpus),
            gpu_portion_request: portion,
            cpu_core_request: Some(f64::from(self.random.u32(500..=4_000)) / 1_000.0),
            cpu_memory_request: Some(format!("{}M", self.random.u32(1_000..=30_000))),
            ..Compute::default()
        });

        let pod_count = spec.num_workers.unwrap_or(1);
        self.requested_gpus += f64::from(gpus * pod_count) * portion.unwrap_or(1.0);
        self.job_count += 1;
        SubmitWorkload {
            kind: kind.into(),
            name: format!("w{}", self.job_count),
            project: format!("p{project}"),
            spec: Some(Box::new(spec)),
            ..SubmitWorkload::default()
        }
    }

    fn make_gang(&mut self, spec: &mut WorkloadSpec) {
        spec.set_distributed_framework(Framework::Pytorch);
        spec.num_workers = Some(self.one_of(&[2, 2, 4, 4, 8]));
        if self.random.bool() {
            let name = REQUIRED_LEVEL.into();
            let one_rack = NamedValue { name, value: "rack".into(), ..NamedValue::default() };
            spec.annotations.push(one_rack);
        }
    }

    fn one_of<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.random.usize(..values.len())]
    }

    fn gpus(&self) -> f64 {
        f64::from(self.node_count * Self::GPUS_PER_NODE)
    }

    fn total_size(&self) -> f64 {
        self.cumulative_sizes.last().copied().unwrap_or(0.0)
    }
}
