//! The settings that `allot init` keeps between runs, and the rules for changing them.

use std::{collections::BTreeSet, fs, path::PathBuf};

use allot_bus::service::read_config;
use allot_commands::credentials::BusKeys;
use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};
use url::Url;

use super::certificates::Authority;
use crate::deployment::{REPLICA_COUNTS, new_seed};

pub const RECORD_FILE: &str = "keys.json";

const MAX_HOSTS: usize = 32;
const DEFAULT_EXTERNAL_REPLICAS: usize = 3;

/// `allot init` cannot see the hosts' disks, so the default limit on what NATS may store fits even
/// a small one: 8 GiB for uploads, and the same again for the log. An alert tells the operator when
/// to raise it.
const DEFAULT_MAX_STORE_BYTES: u64 = 16 << 30;

/// The options of one run. `allot init --help` describes them. A setting that is `None` or empty
/// keeps its value from the previous run.
pub struct Options {
    pub folder: PathBuf,
    pub url: Option<Url>,
    pub hosts: Vec<String>,
    pub workload_domain: Option<String>,
    pub own_certificate: Option<bool>,
    pub permitted_names: Vec<String>,
    pub load_balancers: Option<Vec<String>>,
    pub certificate_days: u32,
    pub max_store_bytes: Option<u64>,
    pub rotate_sealing_key: bool,
    pub external_nats: Option<ExternalNatsOptions>,
    pub nats_operator_key_file: Option<PathBuf>,
}

/// The options for NATS servers that the operator runs, instead of Allot.
pub struct ExternalNatsOptions {
    pub servers: Vec<String>,
    pub websockets: Vec<String>,
    /// The servers' certificate authority, in PEM.
    pub ca: Option<String>,
    pub replicas: Option<usize>,
}

/// The contents of `keys.json`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Site {
    pub keys: BusKeys,
    pub admin_seed: String,
    pub authority: Authority,
    pub url: String,
    pub hosts: Vec<String>,
    pub workload_domain: Option<String>,
    /// Whether the operator supplies the gateways' certificate.
    pub own_certificate: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_store_bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub load_balancers: Vec<String>,
    /// When this is `None`, every host runs one of Allot's NATS servers.
    pub nats: Option<ExternalNats>,
}

#[derive(Serialize, Deserialize)]
pub struct ExternalNats {
    pub servers: Vec<String>,
    pub websockets: Vec<String>,
    pub ca: String,
    pub replicas: usize,
}

impl Site {
    /// Loads `keys.json` from the folder in `options`, or generates keys for a new cluster.
    /// [`Self::update`] then fills in the settings.
    pub fn load_or_create(options: &Options) -> anyhow::Result<Self> {
        let path = options.folder.join(RECORD_FILE);
        if path.exists() {
            return read_config(&path);
        }
        let folder = options.folder.display();
        let has_files =
            fs::read_dir(&options.folder).is_ok_and(|mut entries| entries.next().is_some());
        ensure!(
            !has_files,
            "{folder} is not empty, and has no {RECORD_FILE}; restore that file, or choose \
             another --dir"
        );
        ensure!(
            options.url.is_some() && !options.hosts.is_empty(),
            "{folder} has no cluster yet; give --url and --host"
        );
        let nats = options.external_nats.as_ref().map(|_| ExternalNats {
            servers: Vec::new(),
            websockets: Vec::new(),
            ca: String::new(),
            replicas: DEFAULT_EXTERNAL_REPLICAS,
        });
        Ok(Self {
            keys: BusKeys::generate()?,
            admin_seed: new_seed(),
            authority: Authority::generate()?,
            url: String::new(),
            hosts: options.hosts.clone(),
            workload_domain: None,
            own_certificate: false,
            max_store_bytes: None,
            load_balancers: Vec::new(),
            nats,
        })
    }

    pub fn update(&mut self, options: &Options) -> anyhow::Result<()> {
        self.update_hosts(options)?;
        if let Some(url) = &options.url {
            self.url = url.origin().ascii_serialization();
        }
        if let Some(domain) = &options.workload_domain {
            self.workload_domain = Some(domain.clone());
        }
        if let Some(own_certificate) = options.own_certificate {
            self.own_certificate = own_certificate;
        }
        if let Some(load_balancers) = &options.load_balancers {
            self.load_balancers.clone_from(load_balancers);
        }
        if options.rotate_sealing_key {
            self.keys.rotate_sealing_key()?;
        }
        self.update_permitted_names(options)?;
        self.update_max_store(options)
    }

    fn update_hosts(&mut self, options: &Options) -> anyhow::Result<()> {
        let hosts = BTreeSet::from_iter(&options.hosts);
        ensure!(hosts.len() == options.hosts.len(), "a --host is given twice; give each once");
        ensure!(hosts.len() <= MAX_HOSTS, "give at most {MAX_HOSTS} hosts");

        let Some(nats) = &mut self.nats else {
            // These hosts store the log. They are fixed, because NATS can lose acknowledged writes
            // when the members of its cluster change.
            let keeps_hosts = hosts.is_empty() || hosts == BTreeSet::from_iter(&self.hosts);
            ensure!(
                keeps_hosts && options.external_nats.is_none(),
                "the log is on {}; give a new machine one of those names, or restore a backup on \
                 a new cluster",
                self.hosts.join(", ")
            );
            ensure!(
                REPLICA_COUNTS.contains(&self.hosts.len()),
                "the log needs a majority of the hosts; give 1, 3 or 5"
            );
            return Ok(());
        };
        if let Some(given) = &options.external_nats {
            nats.servers.clone_from(&given.servers);
            nats.websockets.clone_from(&given.websockets);
            if let Some(ca) = &given.ca {
                nats.ca.clone_from(ca);
            }
            nats.replicas = given.replicas.unwrap_or(nats.replicas);
        }
        if !hosts.is_empty() {
            self.hosts.clone_from(&options.hosts);
        }
        Ok(())
    }

    /// Makes sure that the cluster's certificate authority may sign every name that the
    /// certificates will have.
    ///
    /// `ca.pem` lists the names that it may sign, and clients reject a certificate with any other
    /// name. So after the first run, a new name must be permitted explicitly. That gives the
    /// operator a chance to distribute the new `ca.pem` before the certificates change.
    fn update_permitted_names(&mut self, options: &Options) -> anyhow::Result<()> {
        let mut names = self.hosts.clone();
        if !self.own_certificate {
            names.extend(Url::parse(&self.url)?.host_str().map(str::to_owned));
            names.extend(self.workload_domain.clone());
        }
        let was_constrained = self.authority.is_constrained();
        self.authority.permit(options.permitted_names.iter().cloned())?;
        if was_constrained
            && let Some(name) = names.iter().find(|name| !self.authority.permits(name))
        {
            bail!(
                "the private authority may not vouch for {name}; first run this with only \
                 `--permit-name {name}`, and give the new ca.pem to every node and user, or they \
                 will refuse the gateways"
            );
        }
        self.authority.permit(names)
    }

    fn update_max_store(&mut self, options: &Options) -> anyhow::Result<()> {
        if self.nats.is_some() {
            ensure!(
                options.max_store_bytes.is_none(),
                "--max-store is for Allot's own servers; set `max_file_store` in yours"
            );
            self.max_store_bytes = None;
            return Ok(());
        }
        // Replicas would all fill their disks at the same moment, so they always get a limit.
        let default = if self.hosts.len() > 1 { Some(DEFAULT_MAX_STORE_BYTES) } else { None };
        self.max_store_bytes = options.max_store_bytes.or(self.max_store_bytes).or(default);
        Ok(())
    }
}
