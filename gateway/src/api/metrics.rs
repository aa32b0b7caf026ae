//! `/metrics`, for Prometheus.
//!
//! A scrape has the metrics (called readings) of the services and of this gateway, and the state of
//! the clusters as far as the caller may see it.

use std::{collections::BTreeMap, fmt, time::Duration};

use allot_bus_schemas::{
    Answer, EntityType, ErrorCode, GetReadings, GetUsage, List, Measure, QueueView, Reading,
    Readings, Refusal, UsageLevel, UsageView, Word, question,
    readings::{BOUNDS, Timings},
};
use axum::{
    http::{Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::FutureExt;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet, text},
    metrics::MetricType,
    registry::Registry,
};

use super::{
    call::{Call, ClusterAnswer, NO_CLUSTER, list_of},
    table::{Content, Handler, Outcome, Table},
};

const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The metrics of GPU sharing at one level. Only a node or a workload that shares a GPU has them.
struct SharingMetrics {
    level: UsageLevel,
    /// The start of the metrics' names, and the label that holds the node's or workload's name.
    noun: &'static str,
    /// Each measure, with its help text.
    measures: &'static [(Measure, &'static str)],
}

const SHARING_METRICS: [SharingMetrics; 2] = [
    SharingMetrics {
        level: UsageLevel::Node,
        noun: "node",
        measures: &[
            (
                Measure::GpuLimitKills,
                "Kills for going over a GPU memory limit, since its agent started",
            ),
            (
                Measure::GpuReclaimKills,
                "Kills for borrowed GPU memory that its owner needed, since its agent started",
            ),
            (Measure::GpuMemorySwappedBytes, "GPU memory that is in host memory"),
            (
                Measure::GpuMemorySwappedTotalBytes,
                "GPU memory that has been swapped out since its agent started",
            ),
        ],
    },
    SharingMetrics {
        level: UsageLevel::Workload,
        noun: "workload",
        measures: &[(
            Measure::GpuLeaseShare,
            "The percentage of the time for which it has its GPUs",
        )],
    },
];

/// How long the requests to this gateway's API have taken, by the class of their status.
#[derive(Default)]
pub struct Meters {
    successes: Timings,
    client_errors: Timings,
    server_errors: Timings,
}

impl Meters {
    pub fn add(&self, status: StatusCode, duration: Duration) {
        if status.is_server_error() {
            self.server_errors.add(duration);
        } else if status.is_client_error() {
            self.client_errors.add(duration);
        } else {
            self.successes.add(duration);
        }
    }

    fn read(&self) -> [Reading; 3] {
        let read = |timings: &Timings, class| {
            let labels = [("status", class)];
            timings.read("api_request_seconds", "Requests to this gateway's API", &labels)
        };
        [
            read(&self.successes, "2xx"),
            read(&self.client_errors, "4xx"),
            read(&self.server_errors, "5xx"),
        ]
    }
}

pub fn add_routes(table: &mut Table) {
    let handler = Handler::Authenticated(Box::new(|call| scrape(call).boxed()));
    let route = table.raw(Method::GET, "/metrics", "Read the metrics, for Prometheus", handler);
    // Unlike the other routes, this one is not beneath `/api/v1`, and does not take the `at`
    // parameter.
    route.path = "/metrics".into();
    route.parameters.clear();
    route.reply = Some(Content::text("application/openmetrics-text"));
}

async fn scrape(call: Call) -> Outcome<Response> {
    let gateway = &call.gateway;
    let services = call.ask(NO_CLUSTER, question::Kind::Readings(GetReadings {})).await?.readings;
    let mut readings: Vec<_> = services.into_iter().flat_map(service_readings).collect();
    readings.extend(gateway.meters.read());

    let _permit = gateway.throttle.wait_for_heavy_permit().await;
    gateway.relay.record_certificates(&gateway.expiries).await;
    readings.extend(gateway.expiries.read());

    for kind in
        [EntityType::NodePool, EntityType::Node, EntityType::Department, EntityType::Project]
    {
        // A series for every project in every pool would be nearly all zeros, and far too many.
        let skip_idle_queues = matches!(kind, EntityType::Department | EntityType::Project);
        let list = List { skip_idle_queues, ..list_of(kind) };
        let answers = empty_if_forbidden(call.list_everywhere(list).await)?;
        for ClusterAnswer { cluster, answer } in answers {
            Gauges { cluster: &cluster.name, readings: &mut readings }.add_objects(&answer);
        }
    }
    for sharing in &SHARING_METRICS {
        let metrics = sharing.measures.iter().map(|(measure, _)| measure.word().into()).collect();
        let query = GetUsage { level: sharing.level.into(), metrics, ..GetUsage::default() };
        let answers = empty_if_forbidden(call.ask_everywhere(question::Kind::Usage(query)).await)?;
        for ClusterAnswer { cluster, answer } in answers {
            let mut gauges = Gauges { cluster: &cluster.name, readings: &mut readings };
            for usage in &answer.usage {
                gauges.add_sharing(sharing, usage);
            }
        }
    }
    Ok(([(header::CONTENT_TYPE, MEDIA_TYPE)], encode(readings)?).into_response())
}

fn empty_if_forbidden(answers: Outcome<Vec<ClusterAnswer>>) -> Outcome<Vec<ClusterAnswer>> {
    match answers {
        Err(refusal) if refusal.code() == ErrorCode::Forbidden => Ok(Vec::new()),
        answers => answers,
    }
}

/// Labels a service's readings with its name, and adds `service_up`. A group of readings without a
/// service's name is returned unchanged.
fn service_readings(mut service: Readings) -> Vec<Reading> {
    if !service.name.is_empty() {
        let labels = [("kind", service.kind().word())];
        let help = "A service that has lately been heard from";
        service.readings.push(Reading::gauge("service_up", help, &labels, 1.0));
        for reading in &mut service.readings {
            reading.labels.insert("service".into(), service.name.clone());
        }
    }
    service.readings
}

/// Adds the gauges of one cluster to a scrape.
struct Gauges<'a> {
    cluster: &'a str,
    readings: &'a mut Vec<Reading>,
}

impl Gauges<'_> {
    /// Adds nothing if there is no value.
    fn add(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: Option<f64>) {
        if let Some(value) = value {
            let labels = [&[("cluster", self.cluster)], labels].concat();
            self.readings.push(Reading::gauge(name, help, &labels, value));
        }
    }

    fn add_objects(&mut self, answer: &Answer) {
        for pool in &answer.node_pools {
            let labels = [("pool", pool.name.as_str())];
            self.add("pool_gpus", "GPUs on the pool's ready nodes", &labels, pool.gpus);
            self.add("pool_gpus_allocated", "GPUs that workloads hold", &labels, pool.gpus_held);
        }
        for node in &answer.nodes {
            let labels = [("node", node.name.as_str()), ("pool", &node.pool)];
            let ready = Some(f64::from(node.ready));
            self.add("node_ready", "Whether its agent is heard from", &labels, ready);
            let unfit = Some(f64::from(node.takes_no_work));
            self.add(
                "node_unfit",
                "Whether a finding of its agent keeps work off it",
                &labels,
                unfit,
            );
            let withheld = node.gpus.iter().filter(|gpu| gpu.withheld.is_some()).count() as f64;
            self.add("node_gpus_withheld", "Its GPUs that take no work", &labels, Some(withheld));
        }
        for department in &answer.departments {
            self.add_queues("department", &[("department", &department.name)], &department.queues);
        }
        for project in &answer.projects {
            let labels = [("department", project.department.as_str()), ("project", &project.name)];
            self.add_queues("project", &labels, &project.queues);
        }
    }

    /// Adds the GPU figures of a department or a project, in each node pool.
    fn add_queues(&mut self, noun: &str, owner_labels: &[(&str, &str)], queues: &[QueueView]) {
        for queue in queues {
            let labels = [owner_labels, &[("pool", &queue.node_pool)]].concat();
            let gpu = queue.gpu.unwrap_or_default();
            for (figure, help, value) in [
                ("quota", "GPUs that it is guaranteed, unless that is unlimited", gpu.quota),
                ("fair_share", "GPUs that are its fair share now", Some(gpu.fair_share)),
                ("allocated", "GPUs that it holds", Some(gpu.held)),
                ("waiting", "GPUs that its waiting work asks for", Some(gpu.waiting)),
            ] {
                self.add(&format!("{noun}_gpus_{figure}"), help, &labels, value);
            }
        }
    }

    fn add_sharing(&mut self, sharing: &SharingMetrics, usage: &UsageView) {
        let parent_label = match &usage.project {
            Some(project) => ("project", project.as_str()),
            None => ("pool", usage.pool()),
        };
        let labels = [parent_label, (sharing.noun, &usage.name)];
        for (measure, help) in sharing.measures {
            let name = format!("{}_{}", sharing.noun, measure.word().replace('-', "_"));
            self.add(&name, help, &labels, usage.values.get(measure.word()).copied());
        }
    }
}

/// Writes readings in the OpenMetrics text format.
fn encode(readings: Vec<Reading>) -> Outcome<String> {
    let mut families = Families::default();
    for reading in readings {
        families.by_name.entry(reading.name.clone()).or_default().push(reading);
    }
    let mut registry = Registry::with_prefix("allot");
    registry.register_collector(Box::new(families));
    let mut page = String::new();
    text::encode(&mut page, &registry)
        .map_err(|_| Refusal::unavailable("the metrics could not be written; try again"))?;
    Ok(page)
}

/// The format wants all readings of one name together, as a family.
#[derive(Debug, Default)]
struct Families {
    by_name: BTreeMap<String, Vec<Reading>>,
}

impl Collector for Families {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for readings in self.by_name.values() {
            let Some(first) = readings.first() else { continue };
            let metric_type =
                if first.counts.is_empty() { MetricType::Gauge } else { MetricType::Histogram };
            let mut family =
                encoder.encode_descriptor(&first.name, &first.help, None, metric_type)?;
            for reading in readings {
                let labels = safe_labels(reading);
                if !reading.counts.is_empty() {
                    // The encoder writes `f64::MAX` as the bucket `+Inf`.
                    let bounds = BOUNDS.into_iter().chain([f64::MAX]);
                    let buckets: Vec<_> = bounds.zip(reading.counts.iter().copied()).collect();
                    let count = reading.counts.iter().sum();
                    let mut metric = family.encode_family(&labels)?;
                    metric.encode_histogram::<NoLabelSet>(reading.value, count, &buckets, None)?;
                } else if labels.is_empty() {
                    family.encode_gauge(&reading.value)?;
                } else {
                    family.encode_family(&labels)?.encode_gauge(&reading.value)?;
                }
            }
        }
        Ok(())
    }
}

/// Replaces the characters that would break the format. A service's name can be any text, and the
/// encoder escapes nothing.
fn safe_labels(reading: &Reading) -> Vec<(&str, String)> {
    let is_unsafe = |c: char| c.is_control() || c == '"' || c == '\\';
    let labels = reading.labels.iter();
    labels.map(|(name, value)| (name.as_str(), value.replace(is_unsafe, "_"))).collect()
}
