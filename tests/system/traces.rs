//! One trace from the command line to the start of a process, as an OTLP collector receives it.

use std::{fs, net::TcpStream, process::Command};

use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest, trace::v1::Span,
};
use prost::Message;

use super::{
    cluster::{Background, Cluster, text, wait_for},
    kinds::web,
    receivers::Receiver,
    tools::in_namespaces,
};

const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";

/// Waits for a span with this name and this parent, and returns it with its service's name.
#[track_caller]
fn expect(collector: &Receiver, name: &str, parent: &[u8]) -> (Span, String) {
    wait_for(name, || {
        let requests = collector
            .all()
            .into_iter()
            .map(|own| ExportTraceServiceRequest::decode(&own.body[..]).unwrap());
        requests.flat_map(|own| own.resource_spans).find_map(|own| {
            let mut spans = own.scope_spans.into_iter().flat_map(|scope| scope.spans);
            let service = own
                .resource?
                .attributes
                .into_iter()
                .find(|attribute| attribute.key == "service.name")?;
            let found = spans.find(|span| span.name == name && span.parent_span_id == parent)?;
            Some((found, format!("{:?}", service.value?.value?).split('"').nth(1)?.to_owned()))
        })
    })
}

fn traced_cluster(collector: &Receiver) -> Cluster {
    Cluster::start_with(
        "--nodes 1 --gpus 1",
        &[(ENDPOINT, &collector.url), ("OTEL_BSP_SCHEDULE_DELAY", "100")],
    )
}

#[test]
fn one_trace_runs_from_the_command_through_the_commit_and_the_placement_to_the_start() {
    let collector = Receiver::http();
    let mut cluster = traced_cluster(&collector);
    cluster.ask("node cordon node-1");
    cluster.ask("training submit w -g 1 -e TOKEN=a-secret-value -- sleep 600");
    let (command, _) = expect(&collector, "allot training submit", &[]);
    let (commit, service) = expect(&collector, "commit", &command.span_id);
    assert_eq!((&commit.trace_id, &service[..]), (&command.trace_id, "allot-control"));

    // The context is in the log, so it outlasts every process that has seen it.
    cluster.crash();
    cluster.resume();
    cluster.ask("node uncordon node-1");
    let [(place, _), (start, service)] =
        ["place", "start pod"].map(|name| expect(&collector, name, &commit.span_id));
    assert_eq!((&start.trace_id, &service[..]), (&command.trace_id, "allot-agent"));
    assert!(
        commit.end_time_unix_nano < place.start_time_unix_nano
            && place.start_time_unix_nano < start.start_time_unix_nano
    );

    let context = |span: &Span| {
        format!("00-{}-{}-01", hex::encode(&span.trace_id), hex::encode(&span.span_id))
    };
    let history = cluster.ask("history --entity-name w --events");
    assert_eq!(
        [&history[0]["event"]["traceParent"], &history[1]["event"]["traceParent"]],
        [&context(&commit), &context(&place)]
    );
    assert_eq!(cluster.ask("replay")["matchesLive"], true);
    assert!(
        collector
            .all()
            .iter()
            .all(|own| own.envelope == "/v1/traces" && !text(&own.body).contains("a-secret-value"))
    );
}

#[test]
fn a_request_to_the_api_continues_its_callers_trace() {
    let collector = Receiver::http();
    let cluster = traced_cluster(&collector);
    let parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    web::json(web::get(
        &format!("{}/api/v1/nodes", cluster.url()),
        &[("authorization", &cluster.bearer()), ("traceparent", parent)],
    ));
    let (request, _) =
        expect(&collector, "GET /api/v1/nodes", &hex::decode("b7ad6b7169203331").unwrap());
    assert_eq!(expect(&collector, "query", &request.span_id).1, "allot-projections");
}

#[test]
fn a_collector_that_fails_fails_no_command() {
    let (cluster, collector) = (Cluster::start("--nodes 1 --hollow"), Receiver::http());
    collector.answer(500);
    let done = cluster.command("project create p").env(ENDPOINT, &collector.url).output().unwrap();
    assert_eq!((done.status.success(), &text(&done.stderr)[..]), (true, ""));
    let done = cluster
        .command("status")
        .env(ENDPOINT, &collector.url)
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        .output()
        .unwrap();
    assert!(done.status.success() && text(&done.stderr).contains("no traces are sent"));
}

#[test]
fn the_standard_variables_name_the_service_add_headers_compress_and_turn_traces_off() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let export_with = |variables: &[(&str, &str)]| {
        let collector = Receiver::http();
        let done = cluster
            .command("status")
            .env(ENDPOINT, &collector.url)
            .envs(variables.iter().copied())
            .output()
            .unwrap();
        (collector, text(&done.stderr))
    };
    for variable in
        [("OTEL_SERVICE_NAME", "mine"), ("OTEL_RESOURCE_ATTRIBUTES", "service.name=mine")]
    {
        assert_eq!(expect(&export_with(&[variable]).0, "allot status", &[]).1, "mine");
    }
    let (collector, _) = export_with(&[
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-key=a%20b"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
    ]);
    let headers = wait_for("the export", || collector.all().pop()).headers;
    assert_eq!([&headers["x-key"], &headers["content-encoding"]], ["a b", "gzip"]);
    for variable in [("OTEL_TRACES_EXPORTER", "none"), ("OTEL_SDK_DISABLED", "TRUE")] {
        let (collector, said) = export_with(&[variable]);
        assert!(collector.all().is_empty() && said.is_empty(), "{said}");
    }
    assert!(export_with(&[("OTEL_TRACES_EXPORTER", "zipkin")]).1.contains("otlp or none"));
}

#[test]
fn a_collector_may_have_a_private_authority_and_ask_for_a_certificate() {
    in_namespaces(&["haproxy -v"], || {
        let cluster = Cluster::start("--nodes 1 --hollow");
        let collector = Receiver::http();
        cluster.ask("init --dir site --url https://localhost --host localhost");
        let bus = "site/hosts/localhost/bus";
        let both = ["certificate", "key"]
            .map(|name| fs::read(cluster.path(&format!("{bus}/{name}.pem"))).unwrap());
        fs::write(cluster.path("both.pem"), both.concat()).unwrap();
        let config = format!(
            "listen tls\n maxconn 9\n bind 127.0.0.1:4318 ssl crt both.pem ca-file site/ca.pem verify required\n server one {}\n",
            collector.url.replace("http://", "")
        );
        fs::write(cluster.path("haproxy.cfg"), config).unwrap();
        let mut haproxy = Command::new("haproxy");
        let _haproxy = Background(
            haproxy
                .args(["-q", "-f", "haproxy.cfg"])
                .current_dir(cluster.path(""))
                .spawn()
                .unwrap(),
        );
        wait_for("haproxy", || TcpStream::connect("127.0.0.1:4318").ok());

        let mut command = cluster.command("status");
        command
            .env(ENDPOINT, "https://localhost:4318")
            .env("OTEL_EXPORTER_OTLP_CERTIFICATE", "site/ca.pem");
        command.output().unwrap();
        assert!(collector.all().is_empty());
        command.env("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", format!("{bus}/certificate.pem"));
        command.env("OTEL_EXPORTER_OTLP_CLIENT_KEY", format!("{bus}/key.pem")).output().unwrap();
        expect(&collector, "allot status", &[]);
    });
}
