//! `allot init`: writes the keys and configuration of a cluster on several hosts.

use std::path::PathBuf;

use allot_bus_schemas::units::{format_bytes, parse_bytes};
use allot_client::{http::is_on_this_machine, tls};
use allot_deploy::{
    is_host_name,
    site::{self, ExternalNatsOptions, Options, WrittenFile},
};
use clap::Args;
use url::{Host, Url};

use crate::{
    output::{self, Cell, Output, Rows},
    server_parsers::{domain, network, replicas, websocket_url},
    switch::Switch,
};

/// A few uploads would fill a smaller store.
const MIN_STORE_BYTES: u64 = 1 << 30;

/// Apple's systems reject server certificates that are valid for longer.
const MAX_CERTIFICATE_DAYS: i64 = 825;

/// The value of `--load-balancer` that removes the load balancers that earlier runs configured.
const NO_LOAD_BALANCER: &str = "none";

#[derive(Args)]
#[command(
    after_help = "To renew the certificates, run this again on the same folder. The keys are \
        kept, and so is every setting that you do not give again.

Example:
  allot init --dir site --url https://allot.example.com \\
    --workload-domain allot-apps.example.com \\
    --host a.example.com --host b.example.com --host c.example.com"
)]
pub struct Init {
    /// The folder to write to. It will hold every key of the cluster
    #[arg(long)]
    dir: PathBuf,
    /// The https URL at which people and nodes reach the gateways
    #[arg(long, value_parser = gateway_url)]
    url: Option<Url>,
    /// A host that runs the services. Give the name or IPv4 address at which the other hosts and
    /// the nodes reach it
    #[arg(long, value_parser = host)]
    host: Vec<String>,
    /// Give workloads host names under this domain. All of its subdomains must resolve to the
    /// gateways
    #[arg(long, value_name = "DOMAIN", value_parser = domain)]
    workload_domain: Option<String>,
    /// Do not write a certificate for the gateways, because you will install one from another
    /// certificate authority
    #[arg(long, switch())]
    own_certificate: Option<bool>,
    /// Also let the private certificate authority sign this name and its subdomains. Otherwise it
    /// can sign only the URL's host, the hosts and the workload domain
    #[arg(long, value_name = "NAME", value_parser = host)]
    permit_name: Vec<String>,
    /// The address of a TCP load balancer that passes on clients' addresses with the PROXY
    /// protocol, or `none` [default: as in the previous run]
    #[arg(long, value_name = "IP[/BITS]", value_parser = load_balancer)]
    load_balancer: Vec<String>,
    /// The number of days for which the certificates are valid, at most 825
    #[arg(
        long,
        default_value_t = 730,
        value_parser = clap::value_parser!(u32).range(1..=MAX_CERTIFICATE_DAYS)
    )]
    days: u32,
    /// The most space that the log and the uploads may take on each host. Keep it well below the
    /// size of the disks [default: as in the previous run, or else 16Gi, or the whole disk if there
    /// is one host]
    #[arg(long, value_name = "SIZE", value_parser = store_size)]
    max_store: Option<u64>,
    /// Generate a new key for encrypting secrets. It is used once the control services have their
    /// new files
    #[arg(long)]
    rotate_sealing_key: bool,
    #[command(flatten, next_help_heading = "To use NATS servers that you run yourself")]
    nats: NatsFlags,
}

#[derive(Args)]
struct NatsFlags {
    /// The address of one of your servers, as tls://HOST:PORT
    #[arg(long, value_name = "URL", value_parser = nats_url, requires = "nats_websocket")]
    nats: Vec<String>,
    /// The address of one of your servers' WebSocket listeners, as wss://HOST:PORT
    #[arg(long, value_name = "URL", value_parser = websocket_url, requires = "nats")]
    nats_websocket: Vec<Url>,
    /// A PEM file with the private certificate authority that signed your servers' certificates
    #[arg(long, value_name = "FILE", requires = "nats")]
    nats_ca_file: Option<PathBuf>,
    /// The number of servers that keep a copy of the log [default: 3]
    #[arg(long, value_name = "1|3|5", value_parser = replicas, requires = "nats")]
    nats_replicas: Option<usize>,
    /// If your servers already have a NATS operator, a file with one of its seeds. The seed is used
    /// to sign Allot's two accounts, and is not stored
    #[arg(long, value_name = "FILE")]
    nats_operator_key: Option<PathBuf>,
}

impl Rows for WrittenFile {
    const COLUMNS: &[&str] = &["path", "purpose"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![self.path.display().to_string().into(), (&self.purpose).into()]]
    }
}

impl Init {
    pub fn run(self, output: Output) -> anyhow::Result<()> {
        let expiry = chrono::Utc::now().date_naive() + chrono::Days::new(self.days.into());
        let outcome = site::init(&self.into_options()?)?;
        output.list(&outcome.files)?;
        output::note(&format!("the certificates expire on {expiry}; run this again before then"));
        if outcome.authority_changed {
            output::note(
                "the names that ca.pem may vouch for have changed; give the new file to all who \
                 trust the old one",
            );
        }
        if let Some(bytes) = outcome.new_max_store_bytes {
            output::note(&format!(
                "each host stores at most {} on the bus. That must be more than it already \
                 stores, and well below the size of its disk; change it with --max-store. A \
                 running host applies it when allot.target is restarted",
                format_bytes(bytes)
            ));
        }
        Ok(())
    }

    fn into_options(self) -> anyhow::Result<Options> {
        let load_balancers = if self.load_balancer.is_empty() {
            None
        } else {
            Some(self.load_balancer.into_iter().filter(|text| text != NO_LOAD_BALANCER).collect())
        };
        let external_nats = if self.nats.nats.is_empty() {
            None
        } else {
            Some(ExternalNatsOptions {
                servers: self.nats.nats,
                websockets: self.nats.nats_websocket.iter().map(Url::to_string).collect(),
                ca: self.nats.nats_ca_file.as_deref().map(tls::read_ca).transpose()?,
                replicas: self.nats.nats_replicas,
            })
        };
        Ok(Options {
            folder: self.dir,
            url: self.url,
            hosts: self.host,
            workload_domain: self.workload_domain,
            own_certificate: self.own_certificate,
            permitted_names: self.permit_name,
            load_balancers,
            certificate_days: self.days,
            max_store_bytes: self.max_store,
            rotate_sealing_key: self.rotate_sealing_key,
            external_nats,
            nats_operator_key_file: self.nats.nats_operator_key,
        })
    }
}

fn load_balancer(text: &str) -> Result<String, &'static str> {
    if text == NO_LOAD_BALANCER { Ok(text.to_owned()) } else { Ok(network(text)?.to_string()) }
}

fn store_size(text: &str) -> Result<u64, String> {
    let bytes = parse_bytes(text).map_err(|refusal| refusal.message)?;
    if bytes < MIN_STORE_BYTES {
        return Err(format!("give at least {}, with a unit", format_bytes(MIN_STORE_BYTES)));
    }
    Ok(bytes)
}

fn host(text: &str) -> Result<String, &'static str> {
    match Host::parse(text).map(|host| host.to_string()) {
        Ok(host) if is_host_name(&host) => Ok(host),
        _ => Err("give a host's name or its IPv4 address, without a port"),
    }
}

fn gateway_url(text: &str) -> Result<Url, &'static str> {
    if let Ok(url) = Url::parse(text)
        && url.scheme() == "https"
        && url.host_str().is_some_and(is_host_name)
        && url.as_str() == format!("{}/", url.origin().ascii_serialization())
    {
        return Ok(url);
    }
    Err("give https://HOST, with no path")
}

fn nats_url(text: &str) -> Result<String, &'static str> {
    if let Ok(url) = Url::parse(text)
        && url.has_host()
        && (url.scheme() == "tls" || (url.scheme() == "nats" && is_on_this_machine(text)))
    {
        return Ok(url.into());
    }
    Err("give tls://HOST:PORT, or nats:// on loopback")
}
