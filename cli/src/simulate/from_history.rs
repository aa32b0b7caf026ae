//! `allot simulate --from-history`: the cluster's own past, run again as it was and with changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use allot_bus_schemas::{
    EntityType, History, Moment, Refusal, question,
    units::{format_decimal, format_time},
};
use allot_documents::{Node, Problem};
use allot_domain::{Time, attempted};
use serde::Serialize;

use super::{
    Change, Refused, Scenario, Step, Summary, play,
    recording::{Recorder, Recording},
    report::{Figures, duration},
    scenario::{FILE_BYTES, read_nodes, read_objects, read_seconds},
};
use crate::{
    apply::open,
    output::{self, Cell, Output, Rows, printable},
    session::Session,
};

/// What to try instead of what was recorded.
#[derive(Default)]
struct Changes {
    /// Each replaces the recorded object of its kind and name, for the whole run.
    objects: Vec<Step>,
    /// If set, these replace all the recorded nodes.
    nodes: Option<Vec<Step>>,
    add_nodes: Vec<Step>,
    remove_nodes: BTreeSet<String>,
    restart_cost: Time,
}

impl Changes {
    /// A plain file of manifests is read as `objects`.
    fn read(documents: &[Node]) -> Result<Self, Problem> {
        let is_manifest = |document: &Node| document.items().any(|item| item.get("kind").is_some());
        let [root] = documents else { return Self::of_objects(documents) };
        if is_manifest(root) {
            return Self::of_objects(documents);
        }
        root.expect_keys(&["objects", "nodes", "addNodes", "removeNodes", "restartCost"])?;
        Ok(Self {
            objects: read_objects(root.get("objects").into_iter().flat_map(Node::items))?,
            nodes: root.get("nodes").map(read_nodes).transpose()?,
            add_nodes: root.get("addNodes").map(read_nodes).transpose()?.unwrap_or_default(),
            remove_nodes: root.get("removeNodes").map(Node::read).transpose()?.unwrap_or_default(),
            restart_cost: read_seconds(root, "restartCost")?.unwrap_or(0),
        })
    }

    fn of_objects(documents: &[Node]) -> Result<Self, Problem> {
        Ok(Self {
            objects: read_objects(documents.iter().flat_map(Node::items))?,
            ..Self::default()
        })
    }

    fn apply_to(self, recording: &Recording) -> Result<Scenario, Refusal> {
        let recorded: BTreeSet<_> = recording.steps.iter().map(subject).collect();
        let is_recorded = |name: &String| recorded.contains(&(EntityType::Node, name.clone()));
        if let Some(name) = self.remove_nodes.iter().find(|name| !is_recorded(name)) {
            return Err(Refusal::not_found(format!(
                "removeNodes: the history has no node {name:?}; check the name"
            )));
        }
        let unknown =
            |on: &(EntityType, String)| on.0 == EntityType::Project && !recorded.contains(on);
        if let Some((_, name)) = self.objects.iter().map(subject).find(unknown) {
            return Err(Refusal::not_found(format!(
                "the history has no project {name:?}, so it would have no work; check the name"
            )));
        }
        let kept = |name: &String| self.nodes.is_none() && !self.remove_nodes.contains(name);
        if let Some((_, name)) =
            self.add_nodes.iter().map(subject).find(|(_, name)| is_recorded(name) && kept(name))
        {
            return Err(Refusal::conflict(format!(
                "addNodes: the history has a node {name}; give the group another name"
            )));
        }

        // A changed object takes the place of each recorded version, and so comes after whatever it refers to.
        let changed: BTreeMap<_, _> =
            self.objects.iter().map(|step| (subject(step), step)).collect();
        let mut steps: Vec<Step> =
            self.nodes.iter().flatten().chain(&self.add_nodes).cloned().collect();
        steps
            .extend(self.objects.iter().filter(|step| !recorded.contains(&subject(step))).cloned());
        for step in &recording.steps {
            match subject(step) {
                (EntityType::Node, name) if !kept(&name) => {}
                subject => steps.push(
                    changed
                        .get(&subject)
                        .map_or_else(|| step.clone(), |own| Step { at: step.at, ..(*own).clone() }),
                ),
            }
        }
        // What exists from the start comes in the order in which objects refer to each other.
        let order = [
            EntityType::Cluster,
            EntityType::Topology,
            EntityType::NodePool,
            EntityType::Department,
            EntityType::Project,
            EntityType::Node,
        ];
        steps.sort_by_cached_key(|step| {
            (
                step.at,
                order
                    .iter()
                    .position(|kind| step.at == 0 && *kind == subject(step).0)
                    .unwrap_or(order.len()),
            )
        });
        Ok(Scenario {
            setting: Vec::new(),
            steps,
            until: Some(recording.length),
            restart_cost: self.restart_cost,
        })
    }
}

fn subject(step: &Step) -> (EntityType, String) {
    match &step.change {
        Change::Act(action, _) => action
            .kind
            .as_ref()
            .map(attempted)
            .map(|on| (on.entity_type(), on.entity_name))
            .unwrap_or_default(),
        Change::NodeJoins(name, _)
        | Change::NodeDown(name)
        | Change::NodeSilent(name)
        | Change::NodeUp(name) => (EntityType::Node, name.clone()),
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Comparison {
    since: String,
    until: String,
    /// The rerun without the changes, so that like is compared with like.
    before: Summary,
    after: Summary,
    /// Recorded steps that the changes made impossible.
    refused: Vec<Refused>,
}

pub async fn run(
    session: &Session,
    since: Option<Moment>,
    with: Option<&Path>,
    output: Output,
) -> anyhow::Result<()> {
    let (changes, file) = match with.map(open).transpose()? {
        Some((source, file)) => {
            let changes = allot_documents::parse(source, FILE_BYTES)
                .and_then(|documents| Changes::read(&documents));
            (changes.map_err(|problem| problem.in_file(&file))?, file)
        }
        None => Default::default(),
    };
    let client = session.client().await?;
    let mut recorder = Recorder::new(client.cluster(), since);
    let mut pages = client.pages(question::Kind::History(History {
        with_events: true,
        complete: true,
        ..History::default()
    }));
    while let Some(page) = pages.next().await? {
        page.history.iter().try_for_each(|entry| recorder.record(entry))?;
    }
    let recording = recorder.finish()?;

    let unchanged = Changes { restart_cost: changes.restart_cost, ..Changes::default() }
        .apply_to(&recording)?;
    let changed = changes.apply_to(&recording)?;
    let lines: Vec<_> = changed.steps.iter().map(|step| step.line).collect();
    let after = play(changed, &file)?;
    // Only the user's own steps have lines. If one of those is refused, the run did not try what was asked.
    if let Some((line, refused)) =
        after.refused.iter().find_map(|refused| Some((lines[refused.step]?, refused)))
    {
        return Err(Problem::invalid(line, refused.message.clone()).in_file(&file).into());
    }
    let comparison = Comparison {
        since: format_time(recording.start),
        until: format_time(recording.start + recording.length),
        before: Summary::of(&play(unchanged, &file)?),
        after: Summary::of(&after),
        refused: after.refused,
    };
    output.one(&comparison, || comparison.for_people())
}

impl Comparison {
    /// Each project that had work, and then the total.
    fn pairs(&self) -> impl Iterator<Item = [Figures; 2]> {
        let before: BTreeMap<_, _> =
            self.before.projects.iter().map(|figures| (&figures.name, figures)).collect();
        let projects = self.after.projects.iter().map(move |after| {
            [before.get(&after.name).copied().cloned().unwrap_or_default(), after.clone()]
        });
        let busy = projects.filter(|pair| pair.iter().any(|figures| figures.workloads > 0));
        busy.chain([[self.before.total.clone(), self.after.total.clone()]])
    }

    fn for_people(&self) -> String {
        let row = |pair: [Figures; 2]| {
            let both = |show: fn(&Figures) -> String| match pair.each_ref().map(show) {
                [before, after] if before == after => before.into(),
                [before, after] => format!("{before} -> {after}").into(),
            };
            vec![
                (&pair[1].name).into(),
                both(|figures| figures.workloads.to_string()),
                both(|figures| figures.finished.to_string()),
                both(|figures| format_decimal(figures.gpu_hours)),
                both(|figures| duration(figures.mean_wait_seconds)),
                both(|figures| duration(figures.max_wait_seconds)),
                both(|figures| figures.preemptions.to_string()),
            ]
        };
        let columns =
            ["project", "workloads", "finished", "gpuHours", "meanWait", "maxWait", "preemptions"];
        let refused = self.refused.first().map(|first| {
            format!(
                "\n\n{} recorded steps could not be repeated. The first: {}",
                self.refused.len(),
                printable(&first.message)
            )
        });
        format!(
            "Reran {} from {}, without -> with the changes. GPUs were {:.0}% -> {:.0}% in use.\n\n{}{}",
            duration(self.after.seconds),
            self.since,
            self.before.gpu_use * 100.0,
            self.after.gpu_use * 100.0,
            output::render(&columns, self.pairs().map(row), &mut Vec::new()),
            refused.unwrap_or_default()
        )
    }
}

impl Rows for Comparison {
    const COLUMNS: &[&str] = &[
        "project",
        "run",
        "workloads",
        "finished",
        "gpuHours",
        "meanWaitSeconds",
        "maxWaitSeconds",
        "preemptions",
    ];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let row = |name: &str, run: &str, figures: &Figures| {
            let numbers = [figures.gpu_hours, figures.mean_wait_seconds, figures.max_wait_seconds]
                .map(Cell::from);
            let first =
                [name.into(), run.into(), figures.workloads.into(), figures.finished.into()];
            first.into_iter().chain(numbers).chain([figures.preemptions.into()]).collect()
        };
        self.pairs()
            .flat_map(|[before, after]| {
                [row(&after.name, "before", &before), row(&after.name, "after", &after)]
            })
            .collect()
    }
}
