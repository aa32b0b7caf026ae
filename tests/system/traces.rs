//! OpenTelemetry traces, as an OTLP collector receives them, and the variables that configure them.

use std::{fs, net::TcpStream, process::Command};

use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::any_value,
    trace::v1::{ResourceSpans, Span},
};
use prost::Message;

use super::{
    cluster::{Background, Cluster, text, wait_for},
    kinds::web,
    receivers::Receiver,
    tools::in_namespaces,
};

const ENDPOINT_VARIABLE: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";

/// The parent id of a span that starts a trace.
const NO_PARENT: &[u8] = &[];

/// Returns the name of the service that exported these spans.
fn service_name(spans: &ResourceSpans) -> Option<String> {
    let attributes = &spans.resource.as_ref()?.attributes;
    let attribute = attributes.iter().find(|attribute| attribute.key == "service.name")?;
    match attribute.value.as_ref()?.value.as_ref()? {
        any_value::Value::StringValue(name) => Some(name.clone()),
        _ => None,
    }
}

/// Waits for a span with this name and this parent, and returns it with its service's name.
#[track_caller]
fn wait_for_span(collector: &Receiver, name: &str, parent_id: &[u8]) -> (Span, String) {
    wait_for(name, || {
        for request in collector.all() {
            let export = ExportTraceServiceRequest::decode(&request.body[..]).unwrap();
            for resource_spans in export.resource_spans {
                let Some(service) = service_name(&resource_spans) else { continue };
                for span in resource_spans.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                    if span.name == name && span.parent_span_id == parent_id {
                        return Some((span, service));
                    }
                }
            }
        }
        None
    })
}

/// Formats a span's ids as a W3C `traceparent` value.
fn trace_parent(span: &Span) -> String {
    format!("00-{}-{}-01", hex::encode(&span.trace_id), hex::encode(&span.span_id))
}

/// Starts a cluster whose services and commands export their spans to the collector every 100 ms.
fn traced_cluster(collector: &Receiver) -> Cluster {
    Cluster::start_with(
        "--nodes 1 --gpus 1",
        &[(ENDPOINT_VARIABLE, &collector.url), ("OTEL_BSP_SCHEDULE_DELAY", "100")],
    )
}

#[test]
fn one_trace_runs_from_the_command_through_the_commit_and_the_placement_to_the_start() {
    let collector = Receiver::http();
    let mut cluster = traced_cluster(&collector);
    // The cordon keeps the workload waiting until after the crash below.
    cluster.ask("node cordon node-1");
    cluster.ask("training submit w -g 1 -e TOKEN=a-secret-value -- sleep 600");
    let (command, _) = wait_for_span(&collector, "allot training submit", NO_PARENT);
    let (commit, service) = wait_for_span(&collector, "commit", &command.span_id);
    assert_eq!(commit.trace_id, command.trace_id);
    assert_eq!(service, "allot-control");

    // The trace's context is in the log, so it outlasts every process that has seen it.
    cluster.crash();
    cluster.resume();
    cluster.ask("node uncordon node-1");
    let (placement, _) = wait_for_span(&collector, "place", &commit.span_id);
    let (pod_start, service) = wait_for_span(&collector, "start pod", &commit.span_id);
    assert_eq!(pod_start.trace_id, command.trace_id);
    assert_eq!(service, "allot-agent");
    assert!(commit.end_time_unix_nano < placement.start_time_unix_nano);
    assert!(placement.start_time_unix_nano < pod_start.start_time_unix_nano);

    // Each event refers to the span that wrote it.
    let history = cluster.ask("history --entity-name w --events");
    assert_eq!(history[0]["event"]["traceParent"], trace_parent(&commit));
    assert_eq!(history[1]["event"]["traceParent"], trace_parent(&placement));
    assert_eq!(cluster.ask("replay")["matchesLive"], true);

    for request in collector.all() {
        assert_eq!(request.envelope, "/v1/traces");
        assert!(!text(&request.body).contains("a-secret-value"));
    }
}

#[test]
fn a_request_to_the_api_continues_its_callers_trace() {
    let collector = Receiver::http();
    let cluster = traced_cluster(&collector);
    let caller_span_id = "b7ad6b7169203331";
    let caller = format!("00-0af7651916cd43dd8448eb211c80319c-{caller_span_id}-01");
    let url = format!("{}/api/v1/nodes", cluster.url());
    web::json(web::get(&url, &[("authorization", &cluster.bearer()), ("traceparent", &caller)]));

    let parent_id = hex::decode(caller_span_id).unwrap();
    let (request, _) = wait_for_span(&collector, "GET /api/v1/nodes", &parent_id);
    let (_, service) = wait_for_span(&collector, "query", &request.span_id);
    assert_eq!(service, "allot-projections");
}

#[test]
fn commands_succeed_even_if_the_collector_fails_or_the_protocol_is_unsupported() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let collector = Receiver::http();
    collector.answer(500);

    let mut command = cluster.command("project create p");
    command.env(ENDPOINT_VARIABLE, &collector.url);
    let output = command.output().unwrap();
    assert_eq!(text(&output.stderr), "");
    assert!(output.status.success());

    let mut command = cluster.command("status");
    command.env(ENDPOINT_VARIABLE, &collector.url).env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc");
    let output = command.output().unwrap();
    assert!(output.status.success());
    assert!(text(&output.stderr).contains("no traces are sent"));
}

#[test]
fn the_standard_variables_name_the_service_add_headers_compress_and_turn_traces_off() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    // `run_status_with` runs `allot status` with a new collector, and returns the collector and the
    // command's standard error.
    let run_status_with = |variables: &[(&str, &str)]| {
        let collector = Receiver::http();
        let mut command = cluster.command("status");
        command.env(ENDPOINT_VARIABLE, &collector.url).envs(variables.iter().copied());
        let output = command.output().unwrap();
        (collector, text(&output.stderr))
    };

    for variable in
        [("OTEL_SERVICE_NAME", "mine"), ("OTEL_RESOURCE_ATTRIBUTES", "service.name=mine")]
    {
        let (collector, _) = run_status_with(&[variable]);
        let (_, service) = wait_for_span(&collector, "allot status", NO_PARENT);
        assert_eq!(service, "mine");
    }

    let (collector, _) = run_status_with(&[
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-key=a%20b"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
    ]);
    let headers = wait_for("the export", || collector.all().pop()).headers;
    assert_eq!(headers["x-key"], "a b");
    assert_eq!(headers["content-encoding"], "gzip");

    for variable in [("OTEL_TRACES_EXPORTER", "none"), ("OTEL_SDK_DISABLED", "TRUE")] {
        let (collector, stderr) = run_status_with(&[variable]);
        assert!(collector.all().is_empty(), "{stderr}");
        assert_eq!(stderr, "");
    }

    let (_, stderr) = run_status_with(&[("OTEL_TRACES_EXPORTER", "zipkin")]);
    assert!(stderr.contains("otlp or none"));
}

#[test]
fn a_collector_may_use_a_private_certificate_authority_and_require_a_client_certificate() {
    in_namespaces(&["haproxy -v"], || {
        let cluster = Cluster::start("--nodes 1 --hollow");
        let collector = Receiver::http();

        // `allot init` supplies an authority and a certificate, which the test uses for both ends.
        cluster.ask("init --dir site --url https://localhost --host localhost");
        let certificate = "site/hosts/localhost/bus/certificate.pem";
        let key = "site/hosts/localhost/bus/key.pem";
        let pems = [certificate, key].map(|file| fs::read(cluster.path(file)).unwrap());
        fs::write(cluster.path("both.pem"), pems.concat()).unwrap();

        // HAProxy terminates TLS in front of the collector.
        let config = format!(
            "listen tls\n maxconn 9\n bind 127.0.0.1:4318 ssl crt both.pem \
             ca-file site/ca.pem verify required\n server one {}\n",
            collector.url.replace("http://", "")
        );
        fs::write(cluster.path("haproxy.cfg"), config).unwrap();
        let mut haproxy = Command::new("haproxy");
        haproxy.args(["-q", "-f", "haproxy.cfg"]).current_dir(cluster.path(""));
        let _haproxy = Background(haproxy.spawn().unwrap());
        wait_for("haproxy", || TcpStream::connect("127.0.0.1:4318").ok());

        // Nothing gets through without a client certificate.
        let mut command = cluster.command("status");
        command.env(ENDPOINT_VARIABLE, "https://localhost:4318");
        command.env("OTEL_EXPORTER_OTLP_CERTIFICATE", "site/ca.pem");
        command.output().unwrap();
        assert!(collector.all().is_empty());

        command.env("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", certificate);
        command.env("OTEL_EXPORTER_OTLP_CLIENT_KEY", key);
        command.output().unwrap();
        wait_for_span(&collector, "allot status", NO_PARENT);
    });
}

#[test]
fn two_users_work_has_separate_traces_under_the_service_names_that_each_has_set() {
    let collector = Receiver::http();
    let variables = [(ENDPOINT_VARIABLE, &collector.url[..]), ("OTEL_BSP_SCHEDULE_DELAY", "100")];
    let cluster = Cluster::start_with("--nodes 1 --trust ann --trust bo", &variables);
    for (name, caller_span_id) in [("ann", "00000000000000a1"), ("bo", "00000000000000b2")] {
        let user = cluster.user(name, "ai-practitioner", "project/default");
        let trace_id = caller_span_id.repeat(2);
        let mut submit = user.command(&format!("training submit {name} --wait -- true"));
        submit.env("OTEL_SERVICE_NAME", name);
        submit.env("TRACEPARENT", format!("00-{trace_id}-{caller_span_id}-01"));
        assert!(submit.output().unwrap().status.success());

        let parent_id = hex::decode(caller_span_id).unwrap();
        let (command, service) = wait_for_span(&collector, "allot training submit", &parent_id);
        assert_eq!(service, name);
        let (commit, _) = wait_for_span(&collector, "commit", &command.span_id);
        let (pod_start, _) = wait_for_span(&collector, "start pod", &commit.span_id);
        assert_eq!(hex::encode(pod_start.trace_id), trace_id);
    }
}
