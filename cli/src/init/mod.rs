//! `allot init`: the keys and the configuration of a cluster on several hosts. It reaches none of them.

mod certificates;
mod files;

use std::{collections::BTreeSet, fs, path::PathBuf};

use allot_bus::service::read_config;
use allot_bus_schemas::units::{format_bytes, parse_bytes};
use allot_client::{http::is_on_this_machine, tls};
use allot_commands::credentials::BusKeys;
use anyhow::{Context, bail, ensure};
use certificates::Authority;
use clap::Args;
use serde::{Deserialize, Serialize};
use url::{Host, Url};

use crate::{
    deployment::{REPLICAS, is_host_name, make_folder, new_seed, replicas, write_json},
    output::{self, Cell, Output, Rows},
    services::{domain, network, websocket},
};

const RECORD: &str = "keys.json";
const MAX_HOSTS: usize = 32;

/// The hosts' disks cannot be seen from here, so this is what even a small one holds: the uploads' 8 GiB, and as much again
/// for the log. An alert says when to raise it.
const DEFAULT_MAX_STORE_BYTES: u64 = 16 << 30;

/// A few uploads would fill a smaller store.
const MIN_STORE_BYTES: u64 = 1 << 30;

#[derive(Args)]
#[command(
    after_help = "Run it again on the same folder to renew the certificates. The keys stay, and so does whatever \
you do not state anew.

Example:
  allot init --dir site --url https://allot.example.com --workload-domain allot-apps.example.com \\
    --host a.example.com --host b.example.com --host c.example.com"
)]
pub struct Init {
    /// Where to write. It will hold every key of the cluster
    #[arg(long)]
    dir: PathBuf,
    /// Where people and nodes reach the gateways
    #[arg(long, value_parser = gateway_url)]
    url: Option<Url>,
    /// A host for the services, by the name or the IPv4 address at which the others and the nodes reach it
    #[arg(long, value_parser = host)]
    host: Vec<String>,
    /// Workloads get host names beneath this, which must all lead to the gateways
    #[arg(long, value_name = "DOMAIN", value_parser = domain)]
    workload_domain: Option<String>,
    /// Write no certificate for the gateways, since you will put one from another authority there
    #[arg(long, value_name = "BOOL", num_args = ..=1, require_equals = true, default_missing_value = "true")]
    own_certificate: Option<bool>,
    /// Let the private authority vouch for this name too, and for those beneath it. It may vouch for no others but the above
    #[arg(long, value_name = "NAME", value_parser = host)]
    permit_name: Vec<String>,
    /// A TCP load balancer that gives clients' addresses by the PROXY protocol, or `none` [default: as last time]
    #[arg(long, value_name = "IP[/BITS]", value_parser = load_balancer)]
    load_balancer: Vec<String>,
    /// How long the certificates are valid
    #[arg(long, default_value_t = 730, value_parser = clap::value_parser!(u32).range(1..=825))]
    days: u32,
    /// The most that each host stores of the log and the uploads. Keep it well below the size of their disks [default: as
    /// last time, else 16Gi, or for one host its disk]
    #[arg(long, value_name = "SIZE", value_parser = store_size)]
    max_store: Option<u64>,
    /// Seal secrets with a new key, once the control services have been given their new files
    #[arg(long)]
    rotate_sealing_key: bool,
    #[command(flatten, next_help_heading = "To use NATS servers that you run yourself")]
    nats: NatsFlags,
}

#[derive(Args)]
struct NatsFlags {
    /// One of the servers, as tls://HOST:PORT
    #[arg(long, value_name = "URL", value_parser = server, requires = "nats_websocket")]
    nats: Vec<String>,
    /// One of their WebSocket listeners, as wss://HOST:PORT
    #[arg(long, value_name = "URL", value_parser = websocket, requires = "nats")]
    nats_websocket: Vec<Url>,
    /// The private authority that signed their certificates, in PEM
    #[arg(long, value_name = "FILE", requires = "nats")]
    nats_ca_file: Option<PathBuf>,
    /// How many of them keep the log [default: 3]
    #[arg(long, value_name = "1|3|5", value_parser = replicas, requires = "nats")]
    nats_replicas: Option<usize>,
    /// If they have an operator already: a seed of it, with which to sign Allot's two accounts. It is not kept
    #[arg(long, value_name = "FILE")]
    nats_operator_key: Option<PathBuf>,
}

/// What is kept from one run to the next.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Site {
    keys: BusKeys,
    admin_seed: String,
    authority: Authority,
    url: String,
    hosts: Vec<String>,
    workload_domain: Option<String>,
    own_certificate: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    max_store_bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    load_balancers: Vec<String>,
    nats: Option<ForeignBus>,
}

#[derive(Serialize, Deserialize)]
struct ForeignBus {
    servers: Vec<String>,
    websockets: Vec<String>,
    ca: String,
    replicas: usize,
}

#[derive(Serialize)]
struct Written {
    path: PathBuf,
    purpose: String,
}

impl Rows for Written {
    const COLUMNS: &[&str] = &["path", "purpose"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![self.path.display().to_string().into(), (&self.purpose).into()]]
    }
}

impl Init {
    pub fn run(self, output: Output) -> anyhow::Result<()> {
        let mut site = self.site()?;
        let last_authority = site.authority.pair.certificate.clone();
        self.constrain_authority(&mut site)?;
        let last_max_store = site.max_store_bytes;
        site.max_store_bytes = self.max_store_for(&site)?;
        let accounts = self.nats.nats_operator_key.as_ref().map(|path| {
            ensure!(
                site.nats.is_some(),
                "--nats-operator-key is for servers that you run yourself; add --nats"
            );
            let signed = fs::read_to_string(path)
                .map_err(Into::into)
                .and_then(|seed| site.keys.accounts(seed.trim()));
            signed.with_context(|| {
                format!("cannot use {}; give a file with an operator's seed, SO…", path.display())
            })
        });
        let accounts = accounts.transpose()?;
        make_folder(&self.dir).with_context(|| {
            format!("cannot create {}; choose another --dir", self.dir.display())
        })?;
        write_json(&self.dir.join(RECORD), &site)?;
        output.list(&site.write(&self.dir, self.days, accounts)?)?;
        let end = chrono::Utc::now().date_naive() + chrono::Days::new(self.days.into());
        output::note(&format!("the certificates expire on {end}; run this again before then"));
        if !last_authority.is_empty() && last_authority != site.authority.pair.certificate {
            output::note(
                "the names that ca.pem may vouch for have changed; give the new file to all who trust the old one",
            );
        }
        if let Some(bytes) = site.max_store_bytes
            && site.max_store_bytes != last_max_store
        {
            output::note(&format!(
                "each host stores at most {} on the bus. That must be above what it has, and well below its disk's \
                 size; change it with --max-store. A host that is running takes it when allot.target is restarted",
                format_bytes(bytes)
            ));
        }
        Ok(())
    }

    /// Whoever has a constrained `ca.pem` refuses a certificate with any other name in it, so a new name takes consent.
    fn constrain_authority(&self, site: &mut Site) -> anyhow::Result<()> {
        let mut names = site.hosts.clone();
        if !site.own_certificate {
            names.extend(Url::parse(&site.url)?.host_str().map(str::to_owned));
            names.extend(site.workload_domain.clone());
        }
        let was_constrained = site.authority.is_constrained();
        site.authority.permit(self.permit_name.iter().cloned())?;
        if was_constrained
            && let Some(name) = names.iter().find(|name| !site.authority.permits(name))
        {
            bail!(
                "the private authority may not vouch for {name}; first run this with only `--permit-name {name}`, and give \
                 the new ca.pem to every node and user, or they will refuse the gateways"
            );
        }
        site.authority.permit(names)
    }

    /// Replicas fill their disks at the same moment, so they get a limit even if none is asked for.
    fn max_store_for(&self, site: &Site) -> anyhow::Result<Option<u64>> {
        if site.nats.is_some() {
            ensure!(
                self.max_store.is_none(),
                "--max-store is for Allot's own servers; set `max_file_store` in yours"
            );
            return Ok(None);
        }
        let default = if site.hosts.len() > 1 { Some(DEFAULT_MAX_STORE_BYTES) } else { None };
        Ok(self.max_store.or(site.max_store_bytes).or(default))
    }

    fn site(&self) -> anyhow::Result<Site> {
        let (record, folder) = (self.dir.join(RECORD), self.dir.display());
        let mut site = if record.exists() {
            read_config(&record)?
        } else {
            ensure!(
                fs::read_dir(&self.dir).map_or(true, |mut entries| entries.next().is_none()),
                "{folder} is not empty, and has no {RECORD}; restore that file, or choose another --dir"
            );
            ensure!(
                self.url.is_some() && !self.host.is_empty(),
                "{folder} has no cluster yet; give --url and --host"
            );
            Site {
                keys: BusKeys::generate()?,
                admin_seed: new_seed(),
                authority: Authority::generate()?,
                url: String::new(),
                hosts: self.host.clone(),
                workload_domain: None,
                own_certificate: false,
                max_store_bytes: None,
                load_balancers: Vec::new(),
                nats: self.nats.stated(None)?,
            }
        };
        let hosts = BTreeSet::from_iter(&self.host);
        ensure!(hosts.len() == self.host.len(), "a --host is given twice; give each once");
        ensure!(hosts.len() <= MAX_HOSTS, "give at most {MAX_HOSTS} hosts");
        if let Some(last) = site.nats.take() {
            site.nats = self.nats.stated(Some(&last))?.or(Some(last));
            if !hosts.is_empty() {
                site.hosts.clone_from(&self.host);
            }
        } else {
            // NATS can lose acknowledged writes when the members of its cluster change.
            ensure!(
                self.nats.nats.is_empty()
                    && (hosts.is_empty() || hosts == BTreeSet::from_iter(&site.hosts)),
                "the log is on {}; give a new machine one of those names, or restore a backup on a new cluster",
                site.hosts.join(", ")
            );
            ensure!(
                REPLICAS.contains(&site.hosts.len()),
                "the log needs a majority of the hosts; give 1, 3 or 5"
            );
        }
        site.url = self.url.as_ref().map_or(site.url, |url| url.origin().ascii_serialization());
        site.workload_domain = self.workload_domain.clone().or(site.workload_domain);
        site.own_certificate = self.own_certificate.unwrap_or(site.own_certificate);
        if !self.load_balancer.is_empty() {
            site.load_balancers =
                self.load_balancer.iter().filter(|text| *text != "none").cloned().collect();
        }
        if self.rotate_sealing_key {
            site.keys.rotate_sealing_key()?;
        }
        Ok(site)
    }
}

impl NatsFlags {
    fn stated(&self, last: Option<&ForeignBus>) -> anyhow::Result<Option<ForeignBus>> {
        let ca = self.nats_ca_file.as_deref().map(tls::read_ca).transpose()?;
        Ok((!self.nats.is_empty()).then(|| ForeignBus {
            servers: self.nats.clone(),
            websockets: self.nats_websocket.iter().map(Url::to_string).collect(),
            ca: ca.or(last.map(|last| last.ca.clone())).unwrap_or_default(),
            replicas: self.nats_replicas.or(last.map(|last| last.replicas)).unwrap_or(3),
        }))
    }
}

fn load_balancer(text: &str) -> Result<String, &'static str> {
    if text == "none" { Ok(text.to_owned()) } else { Ok(network(text)?.to_string()) }
}

fn store_size(text: &str) -> Result<u64, String> {
    let bytes = parse_bytes(text).map_err(|refusal| refusal.message)?;
    if bytes < MIN_STORE_BYTES {
        return Err(format!("give at least {}, with a unit", format_bytes(MIN_STORE_BYTES)));
    }
    Ok(bytes)
}

fn host(text: &str) -> Result<String, &'static str> {
    let host =
        Host::parse(text).ok().map(|host| host.to_string()).filter(|host| is_host_name(host));
    host.ok_or("give a host's name or its IPv4 address, without a port")
}

fn gateway_url(text: &str) -> Result<Url, &'static str> {
    let is_bare = |url: &Url| url.as_str() == format!("{}/", url.origin().ascii_serialization());
    let url = Url::parse(text).ok().filter(|url| url.scheme() == "https" && is_bare(url));
    url.filter(|url| url.host_str().is_some_and(is_host_name))
        .ok_or("give https://HOST, with no path")
}

fn server(text: &str) -> Result<String, &'static str> {
    let is_safe =
        |url: &Url| url.scheme() == "tls" || (url.scheme() == "nats" && is_on_this_machine(text));
    let url = Url::parse(text).ok().filter(|url| url.has_host() && is_safe(url));
    url.map(Into::into).ok_or("give tls://HOST:PORT, or nats:// on loopback")
}
