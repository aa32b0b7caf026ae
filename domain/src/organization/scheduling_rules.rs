//! The time limit, the idle GPU limit and the node types that a department or a project imposes on
//! its workloads. Where both have a rule, the tighter one applies.

use allot_bus_schemas::{Refusal, SchedulingRule, SchedulingRules, WorkloadKind, keys, units};

use crate::{
    DepartmentId, ProjectId, State,
    names::{check_count, check_label},
};

const MAX_NODE_TYPES: usize = 64;

/// The scheduling rules for one class of workload. `None` means that there is no restriction.
#[derive(Clone, Default)]
pub struct Restrictions {
    /// How many seconds a workload may run.
    pub time: Option<u64>,
    /// How many seconds a workload may leave its GPUs idle.
    pub idle: Option<u64>,
    pub node_types: Option<Vec<String>>,
}

/// A class of workload that has a section of its own in [`SchedulingRules`].
#[derive(Clone, Copy)]
enum Class {
    Training,
    Workspace,
    PreemptibleWorkspace,
    Inference,
}

impl Class {
    const ALL: [Self; 4] =
        [Self::Training, Self::Workspace, Self::PreemptibleWorkspace, Self::Inference];

    fn of(kind: WorkloadKind, preemptible: bool) -> Self {
        match kind {
            WorkloadKind::Workspace if preemptible => Self::PreemptibleWorkspace,
            WorkloadKind::Workspace => Self::Workspace,
            WorkloadKind::Inference => Self::Inference,
            WorkloadKind::Training | WorkloadKind::Distributed | WorkloadKind::Unspecified => {
                Self::Training
            }
        }
    }

    /// Returns the sections that apply to this class. The first one to set a field wins.
    fn sections(self, rules: &SchedulingRules) -> Vec<&SchedulingRule> {
        match self {
            Self::Training => rules.training.iter().collect(),
            Self::Workspace => rules.workspace.iter().collect(),
            Self::PreemptibleWorkspace => {
                rules.preemptible_workspace.iter().chain(&rules.workspace).collect()
            }
            Self::Inference => rules.inference.iter().collect(),
        }
    }

    /// Makes a refusal point at this class's section.
    fn locate(self, refusal: Refusal) -> Refusal {
        let field = match self {
            Self::Training => "training",
            Self::Workspace => "workspace",
            Self::PreemptibleWorkspace => "preemptibleWorkspace",
            Self::Inference => "inference",
        };
        refusal.within(field).within("schedulingRules")
    }
}

impl Restrictions {
    /// Returns the tighter of the project's rules and its department's, field by field.
    pub fn of(state: &State, project: ProjectId, kind: WorkloadKind, preemptible: bool) -> Self {
        let Some(project) = state.projects.get(&project) else { return Self::default() };
        let department = state.departments.get(&DepartmentId(project.department_id));
        // Rules are checked before they are stored, so reading them again does not fail.
        let read = |rules| Self::read(rules, Class::of(kind, preemptible)).unwrap_or_default();
        let project = read(project.scheduling_rules.as_ref());
        let department =
            read(department.and_then(|department| department.scheduling_rules.as_ref()));

        let node_types = match (project.node_types, department.node_types) {
            (Some(mut node_types), Some(allowed)) => {
                node_types.retain(|node_type| allowed.contains(node_type));
                Some(node_types)
            }
            (node_types, None) | (None, node_types) => node_types,
        };
        Self {
            time: tighter(project.time, department.time),
            idle: tighter(project.idle, department.idle),
            node_types,
        }
    }

    fn read(rules: Option<&SchedulingRules>, class: Class) -> Result<Self, Refusal> {
        let Some(rules) = rules else { return Ok(Self::default()) };
        Self::read_sections(&class.sections(rules)).map_err(|refusal| class.locate(refusal))
    }

    fn read_sections(sections: &[&SchedulingRule]) -> Result<Self, Refusal> {
        let node_types =
            sections.iter().map(|section| &section.node_types).find(|types| !types.is_empty());
        if let Some(node_types) = node_types {
            check_count(node_types.len(), MAX_NODE_TYPES, "node types")?;
            for node_type in node_types {
                check_label(keys::NODE_TYPE, node_type)?;
            }
        }
        let time_limit = sections.iter().find_map(|section| section.time_limit.as_ref());
        let idle_limit = sections.iter().find_map(|section| section.idle_gpu_limit.as_ref());
        Ok(Self {
            time: read_seconds(time_limit, "timeLimit")?,
            idle: read_seconds(idle_limit, "idleGpuLimit")?,
            node_types: node_types.cloned(),
        })
    }

    /// Refuses a project's restrictions if one that it specifies is looser than its department's.
    fn check_within(&self, department: &Self) -> Result<(), Refusal> {
        let refuse = |field, remedy: String| {
            let problem = format!("a project can only tighten its department's rule; {remedy}");
            Err(Refusal::invalid(problem).within(field))
        };
        for (field, seconds, max_seconds) in [
            ("timeLimit", self.time, department.time),
            ("idleGpuLimit", self.idle, department.idle),
        ] {
            if let (Some(seconds), Some(max_seconds)) = (seconds, max_seconds)
                && seconds > max_seconds
            {
                let max = units::format_duration_exactly(max_seconds as i64 * 1000);
                return refuse(field, format!("give at most {max}"));
            }
        }
        if let (Some(node_types), Some(allowed)) = (&self.node_types, &department.node_types)
            && node_types.iter().any(|node_type| !allowed.contains(node_type))
        {
            return refuse("nodeTypes", format!("choose among {}", allowed.join(", ")));
        }
        Ok(())
    }
}

fn read_seconds(text: Option<&String>, field: &str) -> Result<Option<u64>, Refusal> {
    let Some(text) = text else { return Ok(None) };
    let duration_ms = units::parse_duration(text).map_err(|refusal| refusal.within(field))?;
    match duration_ms.unsigned_abs() / 1000 {
        0 => Err(Refusal::invalid("give at least 1s, or leave it out").within(field)),
        seconds => Ok(Some(seconds)),
    }
}

fn tighter(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        _ => a.or(b),
    }
}

/// Checks a department's or a project's rules. For a project, pass its department's rules too.
pub(crate) fn check_rules(
    rules: Option<&SchedulingRules>,
    department_rules: Option<&SchedulingRules>,
) -> Result<(), Refusal> {
    for class in Class::ALL {
        let restrictions = Restrictions::read(rules, class)?;
        let department = Restrictions::read(department_rules, class)?;
        restrictions.check_within(&department).map_err(|refusal| class.locate(refusal))?;
    }
    Ok(())
}
