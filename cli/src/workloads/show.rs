//! Formats workloads as tables, and as the text of `describe` and `why`.

use std::collections::BTreeSet;

use allot_bus_schemas::{
    Answer, Enforcement, EntityType, EnvironmentVariable, PodView, Tally, Traffic, Word,
    WorkloadKind, WorkloadSpec, WorkloadView,
    units::{format_duration, format_duration_exactly},
};
use allot_domain::list_first_names;

use crate::{
    objects::Object,
    output::{self, Cell, Rows, in_brief},
};

impl Object for WorkloadView {
    const TYPE: EntityType = EntityType::Workload;

    fn from_answer(answer: Answer) -> Vec<Self> {
        answer.workloads
    }

    fn describe(&self) -> String {
        let spec = self.spec.clone().unwrap_or_default();
        let browser_urls: Vec<_> =
            self.urls.values().filter(|url| Some(*url) != self.url.as_ref()).cloned().collect();
        let priority =
            format!("{}, {}", spec.priority_class().word(), spec.preemptibility().word());

        let mut facts = status_facts(self);
        facts.extend([
            ("Kind", self.kind().word().into()),
            ("Framework", spec.distributed_framework().word().into()),
            ("URL", self.url.as_ref().into()),
            ("In a browser", browser_urls.join(" ").into()),
            ("Open to", spec.serving_port.as_ref().map(|port| port.audience()).into()),
            ("Scaling", spec.autoscaling.as_ref().map(in_brief).into()),
            ("Last minute", self.traffic.as_ref().map(describe_traffic).into()),
            ("After", Cell::joined(&spec.after)),
            ("Written as", self.source_kind.as_ref().into()),
            ("GPUs", self.gpus_requested.into()),
        ]);
        facts.extend(pod_facts(&spec));
        facts.extend([
            ("Time limit", self.time_limit_seconds.map(format_seconds).into()),
            ("Idle GPU limit", self.idle_gpu_limit_seconds.map(format_seconds).into()),
            ("Priority", priority.into()),
            ("Pools", Cell::joined(&spec.node_pools)),
            ("GPU memory limit", describe_gpu_memory_limit(self)),
            ("Runs as UID", self.pods.last().and_then(|pod| pod.uid).into()),
            ("Ports", list_first_names(self.pods.iter().flat_map(published_ports)).into()),
            ("Exit code", self.exit_code.into()),
            ("Retries", unless_zero(self.retries)),
            ("Created by", (&self.created_by).into()),
            ("Submitted", Cell::Time(self.submitted_at)),
            ("First started", self.first_started_at.map(Cell::Time).into()),
            ("Finished", self.finished_at.map(Cell::Time).into()),
        ]);

        let mut text = output::facts(facts);
        for (role, spec) in [("Master", &self.master_spec), ("Leader", &self.leader_spec)] {
            if let Some(spec) = spec {
                let indented = output::facts(pod_facts(spec)).replace('\n', "\n  ");
                text += &format!("\n\n{role}\n  {indented}");
            }
        }
        if !self.pods.is_empty() {
            text += &format!("\n\n{}", output::table(&self.pods));
        }
        text
    }
}

fn pod_facts(spec: &WorkloadSpec) -> [(&'static str, Cell); 9] {
    let command_line = spec.command.iter().chain(&spec.args).map(String::as_str);
    let probe = spec.readiness_probe().and_then(|probe| probe.handler.as_ref());
    [
        ("Command", shlex::try_join(command_line).ok().into()),
        ("Image", (&spec.image).into()),
        ("Compute", spec.compute.as_ref().map(in_brief).into()),
        ("Node type", (&spec.node_type).into()),
        ("Node affinity", spec.node_affinity_required.as_ref().map(in_brief).into()),
        ("Tolerations", in_brief(&spec.tolerations).into()),
        ("Readiness probe", probe.map(in_brief).into()),
        ("Environment", Cell::joined(spec.environment_variables.iter().map(describe_variable))),
        ("Mounts", Cell::joined(spec.mounts().iter().map(|mount| mount.path))),
    ]
}

fn unless_zero(count: u32) -> Cell {
    if count == 0 { Cell::Empty } else { count.into() }
}

/// Counts the replicas of a model, or the runs of a sweep, by their state.
fn describe_tally(tally: &Tally) -> String {
    let counts = [
        (tally.running, "running"),
        (tally.waiting, "waiting"),
        (tally.completed, "completed"),
        (tally.failed, "failed"),
        (tally.outdated, "outdated"),
    ];
    let mut text = format!("{} wanted", tally.wanted);
    for (count, state) in counts {
        if count > 0 {
            text += &format!(", {count} {state}");
        }
    }
    text
}

fn describe_traffic(traffic: &Traffic) -> String {
    let percentiles =
        [(50, traffic.latency_ms_p50), (95, traffic.latency_ms_p95), (99, traffic.latency_ms_p99)];
    let mut text = format!(
        "{} requests, {} failed, {} open",
        traffic.requests, traffic.failures, traffic.open
    );
    for (percentile, latency_ms) in percentiles {
        if let Some(latency_ms) = latency_ms {
            text += &format!(", p{percentile} {latency_ms:.1} ms");
        }
    }
    text
}

fn format_seconds(seconds: u64) -> String {
    format_duration_exactly(seconds as i64 * 1000)
}

fn describe_variable(variable: &EnvironmentVariable) -> String {
    let name = &variable.name;
    if let Some(value) = &variable.value {
        format!("{name}={value}")
    } else if let Some(source) = variable.secret.as_ref().or(variable.config_map.as_ref()) {
        format!("{name} (the {} of {})", source.key, source.name)
    } else if let Some(field) = &variable.pod_field_ref {
        format!("{name} ({})", field.path)
    } else {
        format!("{name} (sealed)")
    }
}

/// Describes the weakest enforcement of the GPU memory limit that any of the workload's pods has.
fn describe_gpu_memory_limit(workload: &WorkloadView) -> Cell {
    let any_pod_has =
        |enforcement| workload.pods.iter().any(|pod| pod.gpu_memory_enforcement() == enforcement);
    if any_pod_has(Enforcement::Watched) {
        "only watched: a process that is found beyond it is killed".into()
    } else if any_pod_has(Enforcement::Cooperative) {
        "cooperative: a library refuses an allocation beyond it".into()
    } else if any_pod_has(Enforcement::Hard) {
        "hard: the driver refuses an allocation beyond it".into()
    } else {
        Cell::Empty
    }
}

fn published_ports(pod: &PodView) -> impl Iterator<Item = String> {
    pod.ports.iter().map(|port| format!("{} at {}:{}", port.container, pod.node, port.external()))
}

/// Returns the text of `allot workload why`.
pub fn why(workload: &WorkloadView) -> String {
    output::facts(status_facts(workload))
}

/// Says what state the workload is in, and why.
fn status_facts(workload: &WorkloadView) -> Vec<(&'static str, Cell)> {
    let reason = workload.reason.as_ref();
    let eviction = workload.last_eviction.as_ref();
    let eviction_text =
        eviction.map(|eviction| format!("{}: {}", eviction.rule().word(), eviction.message));
    let members_label =
        if workload.kind() == WorkloadKind::Inference { "Replicas" } else { "Runs" };
    let waited = if workload.waited_seconds >= 1.0 {
        format_duration((workload.waited_seconds * 1000.0) as i64).into()
    } else {
        Cell::Empty
    };
    vec![
        ("Workload", format!("{}/{}", workload.project, workload.name).into()),
        ("Phase", Cell::Phase(workload.phase())),
        (members_label, workload.members.as_ref().map(describe_tally).into()),
        ("Nodes", nodes(workload).into()),
        ("Within one", workload.topology_level.as_ref().into()),
        ("Reason", reason.map(|reason| format!("{}: {}", reason.code, reason.message)).into()),
        ("What would help", reason.map(|reason| &reason.remedy).into()),
        ("Place in its project", workload.place_in_queue.into()),
        ("Room for it by", workload.estimated_start_at.map(Cell::Time).into()),
        ("Waited", waited),
        ("Preemptions", unless_zero(workload.preemptions)),
        ("Last eviction", eviction_text.into()),
        ("Evicted at", eviction.map(|eviction| Cell::Time(eviction.time)).into()),
        ("Started afresh", workload.fresh_start.as_ref().into()),
    ]
}

/// Names the workload's nodes, or the first few if there are many.
pub fn nodes(workload: &WorkloadView) -> Option<String> {
    let nodes: BTreeSet<_> = workload.pods.iter().map(|pod| &pod.node).collect();
    let names = list_first_names(nodes.into_iter())?;
    Some(mark_if_simulated(names, workload.simulated))
}

pub fn mark_if_simulated(nodes: String, is_simulated: bool) -> String {
    if is_simulated { format!("{nodes} (simulated)") } else { nodes }
}

impl Rows for WorkloadView {
    const COLUMNS: &[&str] = &[
        "name",
        "project",
        "kind",
        "phase",
        "gpus",
        "nodes",
        "preemptions",
        "submitted",
        "reason",
    ];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            (&self.name).into(),
            (&self.project).into(),
            self.kind().word().into(),
            Cell::Phase(self.phase()),
            self.gpus_requested.max(self.gpus_held).into(),
            nodes(self).into(),
            self.preemptions.into(),
            Cell::Time(self.submitted_at),
            self.reason.as_ref().map(|reason| &reason.code).into(),
        ]]
    }
}

impl Rows for PodView {
    const COLUMNS: &[&str] = &["pod", "attempt", "node", "phase", "exitCode", "gpus"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            (&self.name).into(),
            self.attempt.into(),
            (&self.node).into(),
            if self.stopping { "Stopping".into() } else { Cell::Phase(self.phase()) },
            self.exit_code.into(),
            self.gpus.join(",").into(),
        ]]
    }
}
