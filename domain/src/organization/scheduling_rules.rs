//! The time limit, the idle limit and the node types of a department's or a project's workloads.

use allot_bus_schemas::{Refusal, SchedulingRule, SchedulingRules, WorkloadKind, keys, units};

use crate::{
    DepartmentId, ProjectId, State,
    names::{check_count, check_label},
};

const MAX_NODE_TYPES: usize = 64;

/// Times are seconds.
#[derive(Clone, Default)]
pub struct Restrictions {
    pub time: Option<u64>,
    pub idle: Option<u64>,
    pub node_types: Option<Vec<String>>,
}

/// Each is a field of the rules, and the field that stands in for what it leaves unset.
type Class = (&'static str, fn(&SchedulingRules) -> [Option<&SchedulingRule>; 2]);

const CLASSES: [Class; 4] = [
    ("training", |rules| [rules.training.as_ref(), None]),
    ("workspace", |rules| [rules.workspace.as_ref(), None]),
    ("preemptibleWorkspace", |rules| {
        [rules.preemptible_workspace.as_ref(), rules.workspace.as_ref()]
    }),
    ("inference", |rules| [rules.inference.as_ref(), None]),
];

fn seconds(text: Option<&String>, field: &str) -> Result<Option<u64>, Refusal> {
    let read = |text: &String| {
        let seconds = units::parse_duration(text)?.unsigned_abs() / 1000;
        Some(seconds)
            .filter(|seconds| *seconds > 0)
            .ok_or_else(|| Refusal::invalid("give at least 1s, or leave it out"))
    };
    text.map(read).transpose().map_err(|refusal| refusal.within(field))
}

fn least(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.into_iter().chain(b).min()
}

impl Restrictions {
    fn read(rules: Option<&SchedulingRules>, (name, pick): Class) -> Result<Self, Refusal> {
        let stated = || rules.into_iter().flat_map(pick).flatten();
        let read = || {
            let node_types =
                stated().map(|rule| &rule.node_types).find(|types| !types.is_empty()).cloned();
            check_count(node_types.iter().flatten().count(), MAX_NODE_TYPES, "node types")?;
            node_types
                .iter()
                .flatten()
                .try_for_each(|value| check_label(keys::NODE_TYPE, value))?;
            Ok(Self {
                time: seconds(stated().find_map(|rule| rule.time_limit.as_ref()), "timeLimit")?,
                idle: seconds(
                    stated().find_map(|rule| rule.idle_gpu_limit.as_ref()),
                    "idleGpuLimit",
                )?,
                node_types,
            })
        };
        read().map_err(|refusal: Refusal| refusal.within(name).within("schedulingRules"))
    }

    /// The tighter of the project's and its department's.
    pub fn of(state: &State, project: ProjectId, kind: WorkloadKind, preemptible: bool) -> Self {
        let class = match kind {
            WorkloadKind::Workspace => CLASSES[1 + usize::from(preemptible)],
            WorkloadKind::Inference => CLASSES[3],
            WorkloadKind::Training | WorkloadKind::Distributed | WorkloadKind::Unspecified => {
                CLASSES[0]
            }
        };
        let project = state.projects.get(&project);
        let department =
            project.and_then(|project| state.departments.get(&DepartmentId(project.department_id)));
        let [own, above] = [
            project.and_then(|own| own.scheduling_rules.as_ref()),
            department.and_then(|own| own.scheduling_rules.as_ref()),
        ]
        .map(|rules| Self::read(rules, class).unwrap_or_default());
        let node_types = match (own.node_types, above.node_types) {
            (Some(own), Some(above)) => {
                Some(own.into_iter().filter(|value| above.contains(value)).collect())
            }
            (own, above) => own.or(above),
        };
        Self { time: least(own.time, above.time), idle: least(own.idle, above.idle), node_types }
    }
}

/// `above` is the department's, if these are a project's.
pub(crate) fn check_rules(
    own: Option<&SchedulingRules>,
    above: Option<&SchedulingRules>,
) -> Result<(), Refusal> {
    for class in CLASSES {
        let (own, above) = (Restrictions::read(own, class)?, Restrictions::read(above, class)?);
        let longer = |own: Option<u64>, above: Option<u64>| {
            let above = above.filter(|above| own.is_some_and(|own| own > *above))?;
            Some(format!("give at most {}", units::format_duration_exactly(above as i64 * 1000)))
        };
        let wider = above
            .node_types
            .filter(|above| own.node_types.iter().flatten().any(|value| !above.contains(value)));
        let loosened = [
            ("timeLimit", longer(own.time, above.time)),
            ("idleGpuLimit", longer(own.idle, above.idle)),
            ("nodeTypes", wider.map(|above| format!("choose among {}", above.join(", ")))),
        ];
        if let Some((field, remedy)) =
            loosened.into_iter().find_map(|(field, remedy)| Some((field, remedy?)))
        {
            let problem = format!("a project can only tighten its department's rule; {remedy}");
            return Err(Refusal::invalid(problem)
                .within(field)
                .within(class.0)
                .within("schedulingRules"));
        }
    }
    Ok(())
}
