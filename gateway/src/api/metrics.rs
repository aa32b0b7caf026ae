//! `/metrics`, for Prometheus: the services' readings, and the clusters as the caller sees them.

use std::{collections::BTreeMap, fmt, time::Duration};

use allot_bus_schemas::{
    Answer, EntityType, ErrorCode, GetReadings, GetUsage, Measure, QueueView, Reading, Readings,
    Refusal, UsageLevel, UsageView, Word, question,
    readings::{BOUNDS, Timings},
};
use axum::{
    http::{StatusCode, header},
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
    call::{Call, list_of},
    table::{Handler, Outcome, Table},
};

const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Measures, each with its help.
type Shown = &'static [(Measure, &'static str)];

/// Only those that share a GPU in these ways have any of these.
const SHARING: [(UsageLevel, &str, Shown); 2] = [
    (
        UsageLevel::Node,
        "node",
        &[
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
    ),
    (
        UsageLevel::Workload,
        "workload",
        &[(Measure::GpuLeaseShare, "The percentage of the time for which it has its GPUs")],
    ),
];

/// Of this gateway's API, by the class of the status.
#[derive(Default)]
pub struct Meters([Timings; 3]);

impl Meters {
    pub fn add(&self, status: StatusCode, took: Duration) {
        self.0[usize::from(status.is_client_error()) + 2 * usize::from(status.is_server_error())]
            .add(took);
    }

    fn read(&self) -> impl Iterator<Item = Reading> {
        let read = |(own, class): (&Timings, _)| {
            own.read("api_request_seconds", "Requests to this gateway's API", &[("status", class)])
        };
        self.0.iter().zip(["2xx", "4xx", "5xx"]).map(read)
    }
}

pub fn add(table: &mut Table) {
    let route = table.raw(
        "GET /metrics",
        "Read the metrics, for Prometheus",
        Handler::Guarded(Box::new(|call| scrape(call).boxed())),
    );
    (route.path, route.parameters) = ("/metrics".into(), Vec::new());
    route.reply = Some(("application/openmetrics-text", serde_json::json!({"type": "string"})));
}

async fn scrape(call: Call) -> Outcome<Response> {
    let services = call.ask("", question::Kind::Readings(GetReadings {})).await?.readings;
    let mut all: Vec<_> =
        services.into_iter().flat_map(of_service).chain(call.gateway.meters.read()).collect();
    let _turn = call.gateway.turns.for_heavy_work().await;
    call.gateway.relay.note_certificates(&call.gateway.expiries).await;
    all.extend(call.gateway.expiries.read());
    for kind in
        [EntityType::NodePool, EntityType::Node, EntityType::Department, EntityType::Project]
    {
        let answers = unless_forbidden(call.list_everywhere(list_of(kind)).await)?;
        all.extend(answers.iter().flat_map(|(cluster, answer)| of_cluster(&cluster.name, answer)));
    }
    for (level, name, shown) in SHARING {
        let metrics = shown.iter().map(|(metric, _)| metric.word().to_owned()).collect();
        let usage =
            question::Kind::Usage(GetUsage { level: level.into(), metrics, ..GetUsage::default() });
        for (cluster, answer) in unless_forbidden(call.ask_everywhere(usage).await)? {
            all.extend(
                answer.usage.iter().flat_map(|own| of_sharing(&cluster.name, own, name, shown)),
            );
        }
    }
    let (mut families, mut registry, mut page) =
        (BTreeMap::<_, Vec<_>>::new(), Registry::with_prefix("allot"), String::new());
    all.into_iter().for_each(|own| families.entry(own.name.clone()).or_default().push(own));
    registry.register_collector(Box::new(Families(families)));
    text::encode(&mut page, &registry)
        .map_err(|_| Refusal::unavailable("the metrics could not be written; try again"))?;
    Ok(([(header::CONTENT_TYPE, MEDIA_TYPE)], page).into_response())
}

fn unless_forbidden<T>(answers: Outcome<Vec<T>>) -> Outcome<Vec<T>> {
    answers.or_else(|refusal| {
        if refusal.code() == ErrorCode::Forbidden { Ok(Vec::new()) } else { Err(refusal) }
    })
}

fn of_sharing(cluster: &str, own: &UsageView, level: &str, shown: Shown) -> Vec<Reading> {
    let within =
        own.project.as_deref().map_or(("pool", own.pool()), |project| ("project", project));
    let read = |(metric, help): &(Measure, &str)| {
        let name = format!("{level}_{}", metric.word().replace('-', "_"));
        Some(Reading::gauge(
            &name,
            help,
            &[("cluster", cluster), within, (level, &own.name)],
            *own.values.get(metric.word())?,
        ))
    };
    shown.iter().filter_map(read).collect()
}

fn of_service(mut own: Readings) -> Vec<Reading> {
    if !own.name.is_empty() {
        own.readings.push(Reading::gauge(
            "service_up",
            "A service that has lately been heard from",
            &[("kind", own.kind().word())],
            1.0,
        ));
        own.readings
            .iter_mut()
            .for_each(|reading| drop(reading.labels.insert("service".into(), own.name.clone())));
    }
    own.readings
}

fn of_cluster(cluster: &str, answer: &Answer) -> Vec<Reading> {
    let mut all = Vec::new();
    let mut add = |name: &str, help: &str, labels: &[(&str, &str)], value: Option<f64>| {
        all.extend(value.map(|value| {
            Reading::gauge(name, help, &[&[("cluster", cluster)], labels].concat(), value)
        }));
    };
    for pool in &answer.node_pools {
        add("pool_gpus", "GPUs on the pool's ready nodes", &[("pool", &pool.name)], pool.gpus);
        add(
            "pool_gpus_allocated",
            "GPUs that workloads hold",
            &[("pool", &pool.name)],
            pool.gpus_held,
        );
    }
    for node in &answer.nodes {
        let (labels, flag) = ([("node", &node.name[..]), ("pool", &node.pool)], |holds: bool| {
            Some(u8::from(holds).into())
        });
        add("node_ready", "Whether its agent is heard from", &labels, flag(node.ready));
        add(
            "node_unfit",
            "Whether a finding of its agent keeps work off it",
            &labels,
            flag(node.takes_no_work),
        );
        let withheld = node.gpus.iter().filter(|gpu| gpu.withheld.is_some()).count();
        add("node_gpus_withheld", "Its GPUs that take no work", &labels, Some(withheld as f64));
    }
    let departments = answer
        .departments
        .iter()
        .map(|own| ("department", vec![("department", &own.name[..])], &own.queues));
    let projects = answer.projects.iter().map(|own| {
        ("project", vec![("department", &own.department[..]), ("project", &own.name)], &own.queues)
    });
    for (level, names, queues) in departments.chain(projects) {
        for QueueView { node_pool, gpu, .. } in queues {
            let (labels, gpu) =
                ([&names[..], &[("pool", node_pool)]].concat(), gpu.unwrap_or_default());
            add(
                &format!("{level}_gpus_quota"),
                "GPUs that it is guaranteed, unless that is unlimited",
                &labels,
                gpu.quota,
            );
            add(
                &format!("{level}_gpus_fair_share"),
                "GPUs that are its fair share now",
                &labels,
                Some(gpu.fair_share),
            );
            add(&format!("{level}_gpus_allocated"), "GPUs that it holds", &labels, Some(gpu.held));
            add(
                &format!("{level}_gpus_waiting"),
                "GPUs that its waiting work asks for",
                &labels,
                Some(gpu.waiting),
            );
        }
    }
    all
}

/// By name.
#[derive(Debug)]
struct Families(BTreeMap<String, Vec<Reading>>);

impl Collector for Families {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (first, all) in self.0.values().filter_map(|all| Some((all.first()?, all))) {
            let kind =
                if first.counts.is_empty() { MetricType::Gauge } else { MetricType::Histogram };
            let mut family = encoder.encode_descriptor(&first.name, &first.help, None, kind)?;
            for own in all {
                // A service's name is any text, and the encoder escapes none.
                let plain = |value: &String| {
                    value.replace(
                        |letter: char| letter.is_control() || ['"', '\\'].contains(&letter),
                        "_",
                    )
                };
                let labels: Vec<_> =
                    own.labels.iter().map(|(name, value)| (name.as_str(), plain(value))).collect();
                let buckets: Vec<_> =
                    BOUNDS.into_iter().chain([f64::MAX]).zip(own.counts.iter().copied()).collect();
                match (labels.is_empty(), buckets.is_empty()) {
                    (true, true) => family.encode_gauge(&own.value)?,
                    (_, true) => family.encode_family(&labels)?.encode_gauge(&own.value)?,
                    _ => family.encode_family(&labels)?.encode_histogram::<NoLabelSet>(
                        own.value,
                        own.counts.iter().sum(),
                        &buckets,
                        None,
                    )?,
                }
            }
        }
        Ok(())
    }
}
