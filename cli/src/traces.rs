//! Warnings on standard error, and spans to an OpenTelemetry collector if the environment names one.

use std::{env, fs, path::Path, time::Duration};

use allot_client::http::agent_as;
use anyhow::{Context, bail, ensure};
use opentelemetry::{Key, trace::TracerProvider};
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
use ureq::tls::{ClientCert, PemItem, PrivateKey, parse_pem};

/// It is the standard's default.
const DEFAULT_EXPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// A collector that is down may not hold up a command for longer.
const LAST_EXPORT_TIMEOUT: Duration = Duration::from_secs(1);

/// Sends what is left when it is dropped.
pub struct Traces(Option<SdkTracerProvider>);

#[derive(Debug)]
struct Http(ureq::Agent);

/// The exporter has a thread of its own, which may block.
#[async_trait::async_trait]
impl HttpClient for Http {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        Ok(self.0.run(request.map(Vec::from))?.map(|_| Bytes::new()))
    }
}

impl Http {
    /// The exporter reads the other variables itself, but leaves these to its HTTP client.
    fn from_environment(endpoint: &str) -> anyhow::Result<Self> {
        let timeout =
            setting("TIMEOUT").map(|text| text.parse().map(Duration::from_millis)).transpose();
        let timeout =
            timeout.context("set OTEL_EXPORTER_OTLP_TIMEOUT to a number of milliseconds")?;
        let ca = setting("CERTIFICATE")
            .map(|path| allot_client::tls::read_ca(Path::new(&path)))
            .transpose()?;
        let identity = match (setting("CLIENT_CERTIFICATE"), setting("CLIENT_KEY")) {
            (None, None) => None,
            (Some(chain), Some(key)) => Some(
                read_identity(&chain, &key)
                    .with_context(|| format!("cannot use {chain} and {key}"))?,
            ),
            _ => bail!(
                "set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY"
            ),
        };
        Ok(Self(agent_as(
            identity,
            &ca.unwrap_or_default(),
            endpoint,
            timeout.unwrap_or(DEFAULT_EXPORT_TIMEOUT),
        )))
    }
}

fn read_identity(chain: &str, key: &str) -> anyhow::Result<ClientCert> {
    let mut certificates = Vec::new();
    for item in parse_pem(&fs::read(chain)?) {
        if let PemItem::Certificate(certificate) = item? {
            certificates.push(certificate);
        }
    }
    Ok(ClientCert::new_with_certs(&certificates, PrivateKey::from_pem(&fs::read(key)?)?))
}

/// The standard takes an empty variable for an unset one.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// `None` if the environment asks for no traces.
fn provider(service: &str) -> anyhow::Result<Option<SdkTracerProvider>> {
    let exporters = variable("OTEL_TRACES_EXPORTER").map(|names| names.to_lowercase());
    let is_disabled =
        variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    if is_disabled
        || exporters.as_deref() == Some("none")
        || (exporters.is_none() && setting("ENDPOINT").is_none())
    {
        return Ok(None);
    }
    ensure!(
        exporters.is_none_or(|names| names.split(',').any(|name| name.trim() == "otlp")),
        "set OTEL_TRACES_EXPORTER to otlp or none"
    );
    ensure!(
        setting("PROTOCOL").is_none_or(|protocol| protocol == "http/protobuf"),
        "set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf"
    );
    let client =
        Http::from_environment(&setting("ENDPOINT").unwrap_or_else(|| "http://localhost".into()))?;
    let exporter = SpanExporter::builder()
        .with_http()
        .with_http_client(client)
        .build()
        .context("check OTEL_EXPORTER_OTLP_*")?;
    let mut resource = Resource::builder();
    let detected_name = Resource::builder().build().get(&Key::from_static_str("service.name"));
    if detected_name.is_none_or(|name| name.as_str().starts_with("unknown_service")) {
        resource = resource.with_service_name(service.to_owned());
    }
    Ok(Some(
        SdkTracerProvider::builder()
            .with_batch_exporter(exporter)
            .with_resource(resource.build())
            .build(),
    ))
}

impl Traces {
    /// Once in a process. Only services warn.
    pub fn start(service: &str, warns: bool) -> Self {
        let provider = provider(service).unwrap_or_else(|error| {
            crate::output::note(&format!("allot: no traces are sent: {error:#}"));
            None
        });
        let spans = provider.as_ref().map(|provider| {
            let layer = tracing_opentelemetry::layer()
                .with_tracer(provider.tracer("allot"))
                .with_location(false)
                .with_threads(false);
            layer.with_filter(Targets::new().with_target("allot", Level::INFO))
        });
        let warnings = warns.then(|| {
            tracing_subscriber::fmt::layer()
                .with_writer(std::io::stderr)
                .with_filter(LevelFilter::WARN)
        });
        tracing_subscriber::registry().with(spans).with(warnings).init();
        Self(provider)
    }
}

impl Drop for Traces {
    fn drop(&mut self) {
        self.0.take().and_then(|provider| provider.shutdown_with_timeout(LAST_EXPORT_TIMEOUT).ok());
    }
}
