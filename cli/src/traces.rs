//! Warnings on standard error, and spans to an OpenTelemetry collector if the environment names one.

use std::{env, time::Duration};

use anyhow::{Context, ensure};
use opentelemetry::trace::TracerProvider;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use tracing::Level;
use tracing_subscriber::{
    Layer,
    filter::{LevelFilter, Targets},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

const EXPORT_PATIENCE: Duration = Duration::from_secs(10);

/// A collector that is down may not hold up a command for longer.
const LAST_EXPORT_PATIENCE: Duration = Duration::from_secs(1);

/// Sends what is left when it is dropped.
pub struct Traces(Option<SdkTracerProvider>);

#[derive(Debug)]
struct Http;

/// The exporter has a thread of its own, which may block.
#[async_trait::async_trait]
impl HttpClient for Http {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let agent = allot_client::http::agent_for(&request.uri().to_string(), EXPORT_PATIENCE);
        Ok(agent.run(request.map(Vec::from))?.map(|_| Bytes::new()))
    }
}

fn setting(name: &str) -> Option<String> {
    let read = |prefix| env::var(format!("OTEL_EXPORTER_OTLP_{prefix}{name}")).ok().filter(|own| !own.is_empty());
    read("TRACES_").or_else(|| read(""))
}

fn provider(service: &str) -> anyhow::Result<SdkTracerProvider> {
    ensure!(
        setting("PROTOCOL").is_none_or(|own| own == "http/protobuf"),
        "set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf"
    );
    let exporter = SpanExporter::builder()
        .with_http()
        .with_http_client(Http)
        .build()
        .context("check OTEL_EXPORTER_OTLP_ENDPOINT")?;
    let resource = Resource::builder().with_service_name(service.to_owned()).build();
    Ok(SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource).build())
}

impl Traces {
    /// Once in a process. Only services warn.
    pub fn start(service: &str, warns: bool) -> Self {
        let is_wanted = setting("ENDPOINT").is_some() && !env::var("OTEL_SDK_DISABLED").is_ok_and(|own| own == "true");
        let provider = is_wanted.then(|| provider(service)).and_then(|made| {
            made.inspect_err(|error| crate::output::note(&format!("allot: no traces are sent: {error:#}"))).ok()
        });
        let spans = provider.as_ref().map(|provider| {
            let layer = tracing_opentelemetry::layer()
                .with_tracer(provider.tracer("allot"))
                .with_location(false)
                .with_threads(false);
            layer.with_filter(Targets::new().with_target("allot", Level::INFO))
        });
        let warnings =
            warns.then(|| tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_filter(LevelFilter::WARN));
        tracing_subscriber::registry().with(spans).with(warnings).init();
        Self(provider)
    }
}

impl Drop for Traces {
    fn drop(&mut self) {
        self.0.take().and_then(|provider| provider.shutdown_with_timeout(LAST_EXPORT_PATIENCE).ok());
    }
}
