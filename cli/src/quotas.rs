//! `allot project` and `allot department`. Each project and department has a separate quota in
//! every node pool. Its claim on one pool is called a queue.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    AllowInProject, Allowance, Answer, ApplyDepartment, ApplyProject, DEFAULT, DepartmentView,
    EntityType, List, MemoryAllowance, Priority, ProjectView, QueueView, Quota, Resource, Standing,
    UpdateQuota, Word, action::Kind, units,
};
use anyhow::Context;
use clap::{Args, Subcommand};

use crate::{
    objects::{self, Object},
    output::{self, Cell, Output, Rows},
    parsers::{if_specified, non_empty, word},
    session::Session,
};

#[derive(Subcommand)]
pub enum ProjectVerb {
    /// Create a project
    #[command(after_help = "Example:\n  allot project create team-a --gpu-quota 2")]
    Create {
        #[command(flatten)]
        quota: QuotaFlags,
        /// The department that the project belongs to
        #[arg(long, default_value = DEFAULT)]
        department: String,
        /// The node pools for workloads that name none, in order of preference and separated by
        /// commas
        #[arg(long, value_name = "POOLS", value_delimiter = ',')]
        default_node_pools: Vec<String>,
    },
    /// Choose the project that your commands use when -p is not given
    #[command(after_help = "Example:\n  allot project set vision")]
    Set {
        /// The project's name
        #[arg(value_parser = non_empty())]
        name: String,
    },
    /// Change a project's quota in one node pool. Values that you do not give are kept
    Update(QuotaFlags),
    /// Grant privileges to a project's containers on every node. Only an administrator of the
    /// cluster can do this
    #[command(after_help = "Example:\n  \
            allot project allow vision host-path:/data/vision capability:SYS_PTRACE")]
    Allow(Privileges),
    /// Revoke privileges from a project. Workloads that were already submitted keep them
    Disallow(Privileges),
    #[command(flatten)]
    Common(objects::Verb),
}

#[derive(Args)]
pub struct Privileges {
    /// The project's name
    name: String,
    /// One or more of host-path:PATH, host-path-read:PATH, host-network, host-ipc, capability:NAME,
    /// nfs:SERVER, any-user, unconfined and privileged
    #[arg(required = true)]
    privileges: Vec<String>,
}

#[derive(Subcommand)]
pub enum DepartmentVerb {
    /// Create a department. If you give no quota, it gets the sum of its projects' quotas
    Create(QuotaFlags),
    /// Change a department's quota in one node pool. Values that you do not give are kept
    Update(QuotaFlags),
    #[command(flatten)]
    Common(objects::Verb),
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct QuotaFlags {
    /// The name of the project or department
    #[arg(value_parser = non_empty())]
    name: String,
    /// The node pool that the quota, limit, weight and rank apply to
    #[arg(long, value_name = "POOL", default_value = DEFAULT)]
    node_pool: String,
    /// The number of GPUs that the project or department is guaranteed
    #[arg(long, value_name = "GPUS")]
    gpu_quota: Option<f64>,
    /// The most GPUs that the project or department may hold, including borrowed ones. Use -1 for
    /// no limit
    #[arg(long, value_name = "GPUS")]
    gpu_limit: Option<f64>,
    /// The project's or department's weight when idle GPUs are shared among borrowers [default:
    /// its quota]
    #[arg(long, value_name = "WEIGHT")]
    over_quota_weight: Option<f64>,
    /// The number of CPU cores that the project or department is guaranteed
    #[arg(long, value_name = "CORES")]
    cpu_quota: Option<f64>,
    /// The most CPU cores that the project or department may hold, including borrowed ones
    #[arg(long, value_name = "CORES")]
    cpu_limit: Option<f64>,
    /// The amount of memory that the project or department is guaranteed, such as 512Gi
    #[arg(long, value_name = "SIZE")]
    memory_quota: Option<String>,
    /// The most memory that the project or department may hold, including borrowed memory
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<String>,
    /// Its rank among borrowers. Higher ranks get idle resources first: very-low, low, medium-low,
    /// medium, medium-high, high or very-high
    #[arg(long, value_parser = word::<Priority>)]
    rank: Option<Priority>,
}

impl QuotaFlags {
    fn quota(&self) -> Option<Quota> {
        if_specified(Quota {
            rank: self.rank.unwrap_or_default().into(),
            gpu: if_specified(Allowance {
                deserved: self.gpu_quota,
                limit: self.gpu_limit,
                over_quota_weight: self.over_quota_weight,
            }),
            cpu: if_specified(Allowance {
                deserved: self.cpu_quota,
                limit: self.cpu_limit,
                over_quota_weight: None,
            }),
            memory: if_specified(MemoryAllowance {
                deserved: self.memory_quota.clone(),
                limit: self.memory_limit.clone(),
                over_quota_weight: None,
            }),
        })
    }

    fn quota_by_pool(&self) -> BTreeMap<String, Quota> {
        match self.quota() {
            Some(quota) => BTreeMap::from([(self.node_pool.clone(), quota)]),
            None => BTreeMap::new(),
        }
    }

    fn into_update(self, kind: EntityType) -> anyhow::Result<Kind> {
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
            Self::Update(flags) => flags.into_update(EntityType::Project)?,
            Self::Create { quota: flags, department, default_node_pools } => {
                let quota = flags.quota_by_pool();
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
            Self::Update(flags) => flags.into_update(EntityType::Department)?,
            Self::Create(flags) => Kind::ApplyDepartment(ApplyDepartment {
                quota: flags.quota_by_pool(),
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

    fn from_answer(answer: Answer) -> Vec<Self> {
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
        format!("{}\n\n{}", output::facts(facts), resource_table(&self.queues))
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

    fn from_answer(answer: Answer) -> Vec<Self> {
        answer.departments
    }

    fn describe(&self) -> String {
        let facts = [
            ("Department", (&self.name).into()),
            ("Projects", self.projects.join(", ").into()),
            ("Scheduling rules", self.scheduling_rules.as_ref().map(output::in_brief).into()),
        ];
        format!("{}\n\n{}", output::facts(facts), resource_table(&self.queues))
    }
}

impl Rows for DepartmentView {
    const COLUMNS: &[&str] =
        &["name", "projects", "pool", "gpuQuota", "limit", "fairShare", "held", "waiting"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        gpu_rows(&self.queues, || [(&self.name).into(), (self.projects.len() as u64).into()])
    }
}

/// Returns a row for each pool in which there is a GPU quota, limit or demand, and always at least
/// one row. Each row begins with `leading_cells`.
fn gpu_rows(queues: &[QueueView], leading_cells: impl Fn() -> [Cell; 2]) -> Vec<Vec<Cell>> {
    let unused = Standing { quota: Some(0.0), ..Standing::default() };
    let mut shown: Vec<_> = queues.iter().filter(|queue| queue.gpu != Some(unused)).collect();
    if shown.is_empty() {
        shown.extend(queues.first());
    }
    let mut rows = Vec::new();
    for queue in shown {
        let mut row = Vec::from(leading_cells());
        row.push((&queue.node_pool).into());
        row.extend(figures(queue.gpu, Resource::Gpu));
        rows.push(row);
    }
    rows
}

/// Renders a table with a row for each resource in each pool.
fn resource_table(queues: &[QueueView]) -> String {
    let mut rows = Vec::new();
    for queue in queues {
        let resources = [
            ("GPUs", figures(queue.gpu, Resource::Gpu)),
            ("cores", figures(queue.cpu, Resource::Cpu)),
            ("memory", figures(queue.memory, Resource::Memory)),
        ];
        for (name, cells) in resources {
            let mut row = vec![(&queue.node_pool).into(), queue.rank().word().into(), name.into()];
            row.extend(cells);
            rows.push(row);
        }
    }
    let columns = ["pool", "rank", "resource", "quota", "limit", "fairShare", "held", "waiting"];
    output::custom_table(&columns, rows)
}

/// Returns the quota, limit, fair share, amount held and amount waiting. The first two are shown
/// exactly as someone set them, and the others are rounded.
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
