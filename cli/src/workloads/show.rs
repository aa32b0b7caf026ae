//! Workloads, as people read them.

use std::collections::BTreeSet;

use allot_bus_schemas::{
    Answer, Enforcement, EntityType, EnvironmentVariable, PodView, Tally, Traffic, Word,
    WorkloadKind, WorkloadSpec, WorkloadView,
    units::{format_duration, format_duration_exactly},
};
use allot_domain::name_some;

use crate::{
    objects::Object,
    output::{self, Cell, Rows, in_brief},
};

impl Object for WorkloadView {
    const TYPE: EntityType = EntityType::Workload;

    fn take(answer: Answer) -> Vec<Self> {
        answer.workloads
    }

    fn describe(&self) -> String {
        let spec = self.spec.clone().unwrap_or_default();
        let facts = [
            ("Kind", self.kind().word().into()),
            ("Framework", spec.distributed_framework().word().into()),
            ("URL", self.url.as_ref().into()),
            (
                "In a browser",
                self.urls
                    .values()
                    .filter(|own| Some(*own) != self.url.as_ref())
                    .cloned()
                    .collect::<Vec<_>>()
                    .join(" ")
                    .into(),
            ),
            ("Open to", spec.serving_port.as_ref().map(|own| own.audience()).into()),
            ("Scaling", spec.autoscaling.as_ref().map(in_brief).into()),
            ("Last minute", self.traffic.as_ref().map(traffic).into()),
            ("After", spec.after.join(", ").into()),
            ("Written as", self.source_kind.as_ref().into()),
            ("GPUs", self.gpus_requested.into()),
        ];
        let rest = [
            ("Time limit", self.time_limit_seconds.map(duration).into()),
            ("Idle GPU limit", self.idle_gpu_limit_seconds.map(duration).into()),
            (
                "Priority",
                format!("{}, {}", spec.priority_class().word(), spec.preemptibility().word())
                    .into(),
            ),
            ("Pools", spec.node_pools.join(", ").into()),
            ("GPU memory limit", gpu_memory_limit(self).into()),
            ("Runs as UID", self.pods.last().and_then(|pod| pod.uid).into()),
            ("Ports", name_some(self.pods.iter().flat_map(ports)).into()),
            ("Exit code", self.exit_code.into()),
            ("Retries", Some(self.retries).filter(|retries| *retries > 0).into()),
            ("Created by", (&self.created_by).into()),
            ("Submitted", Cell::Time(self.submitted_at)),
            ("First started", self.first_started_at.map_or(Cell::Empty, Cell::Time)),
            ("Finished", self.finished_at.map_or(Cell::Empty, Cell::Time)),
        ];
        let mut facts = output::facts(
            standing(self).into_iter().chain(facts).chain(pod_facts(&spec)).chain(rest),
        );
        for (role, spec) in [("Master", &self.master_spec), ("Leader", &self.leader_spec)] {
            if let Some(spec) = spec {
                let details = output::facts(pod_facts(spec)).replace('\n', "\n  ");
                facts += &format!("\n\n{role}\n  {details}");
            }
        }
        if self.pods.is_empty() {
            facts
        } else {
            format!("{facts}\n\n{}", output::table(&self.pods))
        }
    }
}

fn pod_facts(spec: &WorkloadSpec) -> [(&'static str, Cell); 9] {
    let words = spec.command.iter().chain(&spec.args).map(String::as_str);
    [
        ("Command", shlex::try_join(words).ok().into()),
        ("Image", (&spec.image).into()),
        ("Compute", spec.compute.as_ref().map(in_brief).into()),
        ("Node type", (&spec.node_type).into()),
        ("Node affinity", spec.node_affinity_required.as_ref().map(in_brief).into()),
        ("Tolerations", in_brief(&spec.tolerations).into()),
        (
            "Readiness probe",
            spec.readiness_probe().and_then(|probe| probe.handler.as_ref()).map(in_brief).into(),
        ),
        (
            "Environment",
            spec.environment_variables.iter().map(variable).collect::<Vec<_>>().join(", ").into(),
        ),
        (
            "Mounts",
            spec.mounts().iter().map(|mount| mount.path).collect::<Vec<_>>().join(", ").into(),
        ),
    ]
}

fn tally(own: &Tally) -> String {
    let counts = [
        (own.running, "running"),
        (own.waiting, "waiting"),
        (own.completed, "completed"),
        (own.failed, "failed"),
        (own.outdated, "outdated"),
    ];
    let counts = counts
        .into_iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!(", {count} {what}"));
    format!("{} wanted{}", own.wanted, counts.collect::<String>())
}

fn traffic(own: &Traffic) -> String {
    let percentiles =
        [(50, own.latency_ms_p50), (95, own.latency_ms_p95), (99, own.latency_ms_p99)];
    let latencies = percentiles
        .into_iter()
        .filter_map(|(percent, latency)| Some(format!(", p{percent} {:.1} ms", latency?)));
    format!(
        "{} requests, {} failed, {} open{}",
        own.requests,
        own.failures,
        own.open,
        latencies.collect::<String>()
    )
}

fn duration(seconds: u64) -> String {
    format_duration_exactly(seconds as i64 * 1000)
}

fn variable(own: &EnvironmentVariable) -> String {
    match (&own.value, own.secret.as_ref().or(own.config_map.as_ref()), &own.pod_field_ref) {
        (Some(value), ..) => format!("{}={value}", own.name),
        (_, Some(source), _) => format!("{} (the {} of {})", own.name, source.key, source.name),
        (.., Some(field)) => format!("{} ({})", own.name, field.path),
        _ => format!("{} (sealed)", own.name),
    }
}

fn gpu_memory_limit(workload: &WorkloadView) -> Option<&'static str> {
    let has =
        |enforcement| workload.pods.iter().any(|pod| pod.gpu_memory_enforcement() == enforcement);
    let watched = has(Enforcement::Watched)
        .then_some("only watched: a process that is found beyond it is killed");
    let cooperative = has(Enforcement::Cooperative)
        .then_some("cooperative: a library refuses an allocation beyond it");
    watched
        .or(cooperative)
        .or(has(Enforcement::Hard).then_some("hard: the driver refuses an allocation beyond it"))
}

fn ports(pod: &PodView) -> impl Iterator<Item = String> {
    pod.ports.iter().map(|port| format!("{} at {}:{}", port.container, pod.node, port.external()))
}

pub fn why(workload: &WorkloadView) -> String {
    output::facts(standing(workload))
}

fn standing(workload: &WorkloadView) -> Vec<(&'static str, Cell)> {
    let (reason, eviction) = (workload.reason.as_ref(), workload.last_eviction.as_ref());
    let waited = (workload.waited_seconds >= 1.0)
        .then(|| format_duration((workload.waited_seconds * 1000.0) as i64));
    vec![
        ("Workload", format!("{}/{}", workload.project, workload.name).into()),
        ("Phase", Cell::Phase(workload.phase())),
        (
            if workload.kind() == WorkloadKind::Inference { "Replicas" } else { "Runs" },
            workload.members.as_ref().map(tally).into(),
        ),
        ("Nodes", nodes(workload).into()),
        ("Within one", workload.topology_level.as_ref().into()),
        ("Reason", reason.map(|reason| format!("{}: {}", reason.code, reason.message)).into()),
        ("What would help", reason.map(|reason| &reason.remedy).into()),
        ("Place in its project", workload.place_in_queue.into()),
        ("Room for it by", workload.estimated_start_at.map(Cell::Time).into()),
        ("Waited", waited.into()),
        ("Preemptions", Some(workload.preemptions).filter(|count| *count > 0).into()),
        (
            "Last eviction",
            eviction
                .map(|eviction| format!("{}: {}", eviction.rule().word(), eviction.message))
                .into(),
        ),
        ("Evicted at", eviction.map_or(Cell::Empty, |eviction| Cell::Time(eviction.time))),
        ("Started afresh", workload.fresh_start.as_ref().into()),
    ]
}

pub fn nodes(workload: &WorkloadView) -> Option<String> {
    let nodes: BTreeSet<_> = workload.pods.iter().map(|pod| &pod.node).collect();
    name_some(nodes.into_iter())
        .map(|names| if workload.simulated { format!("{names} (simulated)") } else { names })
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
