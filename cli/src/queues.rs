//! `allot project` and `allot department`.

use allot_bus_schemas::{
    AllowInProject, Allowance, Answer, ApplyDepartment, ApplyProject, DEFAULT, DepartmentView,
    EntityType, List, MemoryAllowance, Priority, ProjectView, QueueView, Quota, Resource, Standing,
    UpdateQuota, Word, action::Kind, units,
};
use anyhow::Context;
use clap::{Args, Subcommand};

use crate::{
    arguments::word,
    objects::{self, Object},
    output::{self, Cell, Output, Rows},
    session::Session,
};

#[derive(Subcommand)]
pub enum ProjectVerb {
    /// Create a project
    #[command(after_help = "Example:\n  allot project create team-a --gpu-quota 2")]
    Create {
        #[command(flatten)]
        quota: QuotaFlags,
        #[arg(long, default_value = DEFAULT)]
        department: String,
        /// The pools for workloads that name none, in order of preference
        #[arg(long, value_name = "POOLS", value_delimiter = ',')]
        default_node_pools: Vec<String>,
    },
    /// Use this project from now on, wherever -p names no other
    #[command(after_help = "Example:\n  allot project set vision")]
    Set {
        #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
        name: String,
    },
    /// Change a project's quota in one pool. What is not given stays
    Update(QuotaFlags),
    /// Let a project's containers have privileges on any node. It takes an administrator of the cluster
    #[command(
        after_help = "Example:\n  allot project allow vision host-path:/data/vision capability:SYS_PTRACE"
    )]
    Allow(Privileges),
    /// Undo that, for workloads submitted from now on
    Disallow(Privileges),
    #[command(flatten)]
    Common(objects::Verb),
}

#[derive(Args)]
pub struct Privileges {
    name: String,
    /// host-path:PATH, host-path-read:PATH, host-network, host-ipc, capability:NAME, nfs:SERVER, any-user, unconfined or privileged
    #[arg(required = true)]
    privileges: Vec<String>,
}

#[derive(Subcommand)]
pub enum DepartmentVerb {
    /// Create a department. Without a quota it has the sum of its projects'
    Create(QuotaFlags),
    /// Change a department's quota in one pool. What is not given stays
    Update(QuotaFlags),
    #[command(flatten)]
    Common(objects::Verb),
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct QuotaFlags {
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,
    /// The pool that the flags below are about
    #[arg(long, value_name = "POOL", default_value = DEFAULT)]
    node_pool: String,
    /// The GPUs that it is guaranteed
    #[arg(long, value_name = "GPUS")]
    gpu_quota: Option<f64>,
    /// The most GPUs that it may hold, borrowed ones included; -1 for no limit
    #[arg(long, value_name = "GPUS")]
    gpu_limit: Option<f64>,
    /// Its weight when idle GPUs are shared out [default: its quota]
    #[arg(long, value_name = "WEIGHT")]
    over_quota_weight: Option<f64>,
    #[arg(long, value_name = "CORES")]
    cpu_quota: Option<f64>,
    #[arg(long, value_name = "CORES")]
    cpu_limit: Option<f64>,
    #[arg(long, value_name = "SIZE")]
    memory_quota: Option<String>,
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<String>,
    /// Higher ranks get idle resources first: very-low, low, medium-low, medium, medium-high, high or very-high
    #[arg(long, value_parser = word::<Priority>)]
    rank: Option<Priority>,
}

impl QuotaFlags {
    fn quota(&self) -> Option<Quota> {
        fn stated<T: Default + PartialEq>(value: T) -> Option<T> {
            (value != T::default()).then_some(value)
        }
        let (deserved, limit) = (self.memory_quota.clone(), self.memory_limit.clone());
        stated(Quota {
            rank: self.rank.unwrap_or_default().into(),
            gpu: stated(Allowance {
                deserved: self.gpu_quota,
                limit: self.gpu_limit,
                over_quota_weight: self.over_quota_weight,
            }),
            cpu: stated(Allowance {
                deserved: self.cpu_quota,
                limit: self.cpu_limit,
                over_quota_weight: None,
            }),
            memory: stated(MemoryAllowance { deserved, limit, over_quota_weight: None }),
        })
    }

    fn by_pool(&self) -> std::collections::BTreeMap<String, Quota> {
        self.quota().map(|quota| (self.node_pool.clone(), quota)).into_iter().collect()
    }

    fn update(self, kind: EntityType) -> anyhow::Result<Kind> {
        let quota = self.quota();
        anyhow::ensure!(
            quota.is_some(),
            "there is nothing to change; give a flag such as --gpu-quota"
        );
        Ok(Kind::UpdateQuota(UpdateQuota {
            r#type: kind.into(),
            name: self.name,
            node_pool: self.node_pool,
            quota,
        }))
    }
}

impl ProjectVerb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let action = match self {
            Self::Common(verb) => {
                return verb.run::<ProjectView>(session, output, Kind::DeleteProject).await;
            }
            Self::Set { name } => {
                let project: ProjectView =
                    objects::describe(session, List { name, ..List::default() }).await?;
                let mut file = Session::config()?;
                file.config.project.clone_from(&project.name);
                file.save().context("cannot save the choice; give -p instead")?;
                return output
                    .one(&project, || format!("commands are now for project {}", project.name));
            }
            Self::Update(flags) => flags.update(EntityType::Project)?,
            Self::Create { quota: flags, department, default_node_pools } => {
                let quota = flags.by_pool();
                Kind::ApplyProject(ApplyProject {
                    name: flags.name,
                    department,
                    quota,
                    default_node_pools,
                    allow: Vec::new(),
                    scheduling_rules: None,
                    create_only: true,
                })
            }
            Self::Allow(Privileges { name, privileges }) => {
                Kind::AllowInProject(AllowInProject { name, add: privileges, remove: Vec::new() })
            }
            Self::Disallow(Privileges { name, privileges }) => {
                Kind::AllowInProject(AllowInProject { name, add: Vec::new(), remove: privileges })
            }
        };
        output.result(&session.send([action]).await?)
    }
}

impl DepartmentVerb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let action = match self {
            Self::Common(verb) => {
                return verb.run::<DepartmentView>(session, output, Kind::DeleteDepartment).await;
            }
            Self::Update(flags) => flags.update(EntityType::Department)?,
            Self::Create(flags) => Kind::ApplyDepartment(ApplyDepartment {
                quota: flags.by_pool(),
                name: flags.name,
                create_only: true,
                scheduling_rules: None,
            }),
        };
        output.result(&session.send([action]).await?)
    }
}

impl Object for ProjectView {
    const TYPE: EntityType = EntityType::Project;

    fn take(answer: Answer) -> Vec<Self> {
        answer.projects
    }

    fn describe(&self) -> String {
        let pools = self.default_node_pools.join(", ");
        let facts = [
            ("Project", (&self.name).into()),
            ("Department", (&self.department).into()),
            ("Default pools", pools.into()),
            ("GID", self.uid.into()),
            ("Allowed", self.allow.join(", ").into()),
            ("Scheduling rules", self.scheduling_rules.as_ref().map(output::in_brief).into()),
        ];
        format!("{}\n\n{}", output::facts(facts), every_resource(&self.queues))
    }
}

impl Rows for ProjectView {
    const COLUMNS: &[&str] =
        &["name", "department", "pool", "gpuQuota", "limit", "fairShare", "held", "waiting"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        gpu_rows(&self.queues, || [(&self.name).into(), (&self.department).into()])
    }
}

impl Object for DepartmentView {
    const TYPE: EntityType = EntityType::Department;

    fn take(answer: Answer) -> Vec<Self> {
        answer.departments
    }

    fn describe(&self) -> String {
        let facts = [
            ("Department", (&self.name).into()),
            ("Projects", self.projects.join(", ").into()),
            ("Scheduling rules", self.scheduling_rules.as_ref().map(output::in_brief).into()),
        ];
        format!("{}\n\n{}", output::facts(facts), every_resource(&self.queues))
    }
}

impl Rows for DepartmentView {
    const COLUMNS: &[&str] =
        &["name", "projects", "pool", "gpuQuota", "limit", "fairShare", "held", "waiting"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        gpu_rows(&self.queues, || [(&self.name).into(), (self.projects.len() as u64).into()])
    }
}

/// A row for each pool in which the queue has or wants anything, and at least one.
fn gpu_rows(queues: &[QueueView], owner: impl Fn() -> [Cell; 2]) -> Vec<Vec<Cell>> {
    let idle = Standing { quota: Some(0.0), ..Standing::default() };
    let mut shown: Vec<_> = queues.iter().filter(|queue| queue.gpu != Some(idle)).collect();
    if shown.is_empty() {
        shown.extend(queues.first());
    }
    let row = |queue: &QueueView| {
        owner()
            .into_iter()
            .chain([(&queue.node_pool).into()])
            .chain(figures(queue.gpu, Resource::Gpu))
            .collect()
    };
    shown.into_iter().map(row).collect()
}

fn every_resource(queues: &[QueueView]) -> String {
    let rows = queues.iter().flat_map(|queue| {
        let resources = [
            ("GPUs", figures(queue.gpu, Resource::Gpu)),
            ("cores", figures(queue.cpu, Resource::Cpu)),
            ("memory", figures(queue.memory, Resource::Memory)),
        ];
        resources.map(|(name, figures)| {
            [(&queue.node_pool).into(), queue.rank().word().into(), name.into()]
                .into_iter()
                .chain(figures)
                .collect()
        })
    });
    output::render(
        &["pool", "rank", "resource", "quota", "limit", "fairShare", "held", "waiting"],
        rows,
        &mut Vec::new(),
    )
}

/// The quota and the limit were set by someone, so they are not rounded.
fn figures(standing: Option<Standing>, resource: Resource) -> [Cell; 5] {
    let rounded = |amount: f64| match resource {
        Resource::Memory => units::format_bytes(amount as u128).into(),
        _ => Cell::Number(amount),
    };
    let exact = |amount: f64| match resource {
        Resource::Memory => units::format_bytes_exactly(amount as u64).into(),
        _ if units::format_decimal(amount) == amount.to_string() => Cell::Number(amount),
        _ => amount.to_string().into(),
    };
    let Standing { quota, limit, fair_share, held, waiting } = standing.unwrap_or_default();
    [
        quota.map_or("unlimited".into(), exact),
        limit.map(exact).into(),
        rounded(fair_share),
        rounded(held),
        rounded(waiting),
    ]
}
