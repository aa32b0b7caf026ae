//! Sets up tracing. Spans go to an OpenTelemetry collector if the standard `OTEL_*` variables name
//! one, and services also print warnings on standard error.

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

/// The default export timeout in the OpenTelemetry specification.
const DEFAULT_EXPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// A collector that is down delays the end of a command by at most this long.
const LAST_EXPORT_TIMEOUT: Duration = Duration::from_secs(1);

/// Exports the remaining spans when it is dropped. A process must create only one.
pub struct Traces(Option<SdkTracerProvider>);

#[derive(Debug)]
struct Http(ureq::Agent);

/// The exporter calls this on a thread of its own, so it is allowed to block.
#[async_trait::async_trait]
impl HttpClient for Http {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        Ok(self.0.run(request.map(Vec::from))?.map(|_| Bytes::new()))
    }
}

impl Http {
    /// Reads the variables for the timeout and TLS. The exporter reads all other variables itself,
    /// but leaves these to its HTTP client.
    fn from_environment(endpoint: &str) -> anyhow::Result<Self> {
        let timeout = match otlp_setting("TIMEOUT") {
            Some(text) => Duration::from_millis(
                text.parse()
                    .context("set OTEL_EXPORTER_OTLP_TIMEOUT to a number of milliseconds")?,
            ),
            None => DEFAULT_EXPORT_TIMEOUT,
        };
        let ca = match otlp_setting("CERTIFICATE") {
            Some(path) => allot_client::tls::read_ca(Path::new(&path))?,
            None => String::new(),
        };
        let identity = match (otlp_setting("CLIENT_CERTIFICATE"), otlp_setting("CLIENT_KEY")) {
            (None, None) => None,
            (Some(chain), Some(key)) => Some(
                read_identity(&chain, &key)
                    .with_context(|| format!("cannot use {chain} and {key}"))?,
            ),
            _ => bail!(
                "set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY"
            ),
        };
        Ok(Self(agent_as(identity, &ca, endpoint, timeout)))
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

/// Reads a variable. The specification says to treat an empty one as unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Reads an exporter's setting. The variable for traces overrides the one for all signals.
fn otlp_setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// Returns `None` if the environment does not ask for traces.
fn provider(service: &str) -> anyhow::Result<Option<SdkTracerProvider>> {
    let exporters = variable("OTEL_TRACES_EXPORTER").map(|names| names.to_lowercase());
    let is_disabled =
        variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    if is_disabled
        || exporters.as_deref() == Some("none")
        || (exporters.is_none() && otlp_setting("ENDPOINT").is_none())
    {
        return Ok(None);
    }
    ensure!(
        exporters.is_none_or(|names| names.split(',').any(|name| name.trim() == "otlp")),
        "set OTEL_TRACES_EXPORTER to otlp or none"
    );
    ensure!(
        otlp_setting("PROTOCOL").is_none_or(|protocol| protocol == "http/protobuf"),
        "set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf"
    );
    let client = Http::from_environment(
        &otlp_setting("ENDPOINT").unwrap_or_else(|| "http://localhost".into()),
    )?;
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
    pub fn for_command() -> Self {
        Self::start("allot", None)
    }

    #[cfg(feature = "server")]
    pub fn for_service(name: &str) -> Self {
        Self::start(&format!("allot-{name}"), Some(LevelFilter::WARN))
    }

    /// `stderr_level` is the level from which messages are printed. With `None`, nothing is.
    fn start(service: &str, stderr_level: Option<LevelFilter>) -> Self {
        let provider = provider(service).unwrap_or_else(|error| {
            crate::output::note(&format!("allot: no traces are sent: {error:#}"));
            None
        });
        let spans = provider.as_ref().map(|provider| {
            tracing_opentelemetry::layer()
                .with_tracer(provider.tracer("allot"))
                .with_location(false)
                .with_threads(false)
                .with_filter(Targets::new().with_target("allot", Level::INFO))
        });
        let messages = stderr_level.map(|level| {
            tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_filter(level)
        });
        if spans.is_some() || messages.is_some() {
            tracing_subscriber::registry().with(spans).with(messages).init();
        }
        Self(provider)
    }
}

impl Drop for Traces {
    fn drop(&mut self) {
        if let Some(provider) = &self.0 {
            provider.shutdown_with_timeout(LAST_EXPORT_TIMEOUT).ok();
        }
    }
}
