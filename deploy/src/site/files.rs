//! Writes the files that `allot init` generates from the settings and keys in `keys.json`. The
//! operator copies each host's folder to `/etc/allot` on that host, which is where the systemd
//! units look.

use std::{
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use allot_client::Config;
use allot_commands::credentials::{Account, ServerTrust};
use askama::Template;
use serde::Serialize;
use url::Url;

use super::{
    certificates::{Pair, Role},
    record::{RECORD_FILE, Site},
};
use crate::{
    deployment::{Deployment, Ports, ServerConfig, quoted},
    files::{make_folder, write_json, write_text},
};

/// 4222 and 6222 are the conventional NATS ports.
const PORTS: Ports = Ports { clients: 4222, websockets: 4223, routes: 6222 };

/// A file or folder that the operator has to do something with.
#[derive(Serialize)]
pub struct WrittenFile {
    pub path: PathBuf,
    pub purpose: String,
}

#[derive(Template)]
#[template(path = "nats-accounts.conf", escape = "none")]
struct AccountsConfig<'a> {
    trust: &'a ServerTrust,
}

fn make_subfolder(parent: &Path, name: &str) -> anyhow::Result<PathBuf> {
    let path = parent.join(name);
    make_folder(&path)?;
    Ok(path)
}

fn write_pair(pair: &Pair, folder: &Path) -> anyhow::Result<()> {
    write_text(&folder.join("certificate.pem"), &pair.certificate)?;
    write_text(&folder.join("key.pem"), &pair.key)
}

impl Site {
    fn deployment(&self) -> Deployment<'_> {
        let mut deployment = Deployment {
            keys: &self.keys,
            admin_seed: &self.admin_seed,
            bus: self.hosts.iter().map(|host| format!("tls://{host}:{}", PORTS.clients)).collect(),
            replicas: self.hosts.len(),
            max_store_bytes: self.max_store_bytes,
            url: self.url.clone(),
            ca: self.authority.pair.certificate.clone(),
        };
        if let Some(nats) = &self.nats {
            deployment.bus.clone_from(&nats.servers);
            deployment.replicas = nats.replicas;
            deployment.ca += &nats.ca;
        }
        deployment
    }

    /// Writes the files under `root`, and returns those that the user has to install or keep.
    ///
    /// `accounts` is given if Allot joins NATS servers that already have an operator, which in NATS
    /// means the key that signs accounts. It holds Allot's accounts, signed with that key.
    pub(super) fn write_files(
        &self,
        root: &Path,
        certificate_days: u32,
        accounts: Option<[Account; 2]>,
    ) -> anyhow::Result<Vec<WrittenFile>> {
        let mut written = Vec::new();
        let mut add = |name: &str, purpose: &str| {
            written.push(WrittenFile { path: root.join(name), purpose: purpose.to_owned() });
            root.join(name)
        };
        add(RECORD_FILE, "every key: keep it secret, and keep a copy apart from the backups");

        // The administrator may be outside the cluster's network, and so connects through a
        // gateway.
        let admin = self.deployment().admin();
        let admin = Config { bus: vec![admin.gateway_websocket()], ..admin };
        let path = add("admin.json", "the first administrator's login, for ALLOT_CONFIG");
        write_json(&path, &admin)?;

        let path = add("ca.pem", "the private authority, for --ca-file");
        write_text(&path, &self.authority.pair.certificate)?;

        if let Some(accounts) = accounts {
            for Account { name, jwt, .. } in accounts {
                let path = add(&format!("{name}.jwt"), "an account to add to your NATS servers");
                write_text(&path, &jwt)?;
            }
        } else if self.nats.is_some() {
            let path =
                add("nats-accounts.conf", "to include in NATS servers that have no operator");
            write_text(&path, &AccountsConfig { trust: &self.keys.server_trust()? }.render()?)?;
        }

        for (replica, host) in self.hosts.iter().enumerate() {
            let etc = add(&format!("hosts/{host}"), &format!("to become /etc/allot on {host}"));
            self.write_services(&etc, replica, certificate_days)?;
            self.write_environment(&etc, host)?;
            if self.nats.is_none() {
                self.write_nats_server(&make_subfolder(&etc, "bus")?, host, certificate_days)?;
            }
        }
        Ok(written)
    }

    fn write_services(
        &self,
        etc: &Path,
        replica: usize,
        certificate_days: u32,
    ) -> anyhow::Result<()> {
        let deployment = self.deployment();
        let control = make_subfolder(etc, "control")?;
        write_json(&control.join("config.json"), &deployment.control(replica)?)?;
        let projections = make_subfolder(etc, "projections")?;
        write_json(&projections.join("config.json"), &deployment.service(replica)?)?;
        let gateway = make_subfolder(etc, "gateway")?;
        write_json(&gateway.join("config.json"), &deployment.gateway()?)?;

        // Allot issues the gateway's certificate unless the user supplies one.
        if !self.own_certificate {
            // The host's name is included, so that Prometheus and a load balancer can check each
            // gateway separately.
            let mut names = vec![self.hosts[replica].clone()];
            names.extend(Url::parse(&self.url)?.host_str().map(str::to_owned));
            if let Some(domain) = &self.workload_domain {
                names.push(format!("*.{domain}"));
            }
            write_pair(&self.authority.sign(Role::Gateway, names, certificate_days)?, &gateway)?;
        }
        Ok(())
    }

    /// Writes the variables that the systemd units read.
    fn write_environment(&self, etc: &Path, host: &str) -> anyhow::Result<()> {
        let websockets = match &self.nats {
            Some(nats) => nats.websockets.clone(),
            None => {
                self.hosts.iter().map(|host| format!("wss://{host}:{}", PORTS.websockets)).collect()
            }
        };
        let port = Url::parse(&self.url)?.port().unwrap_or(443);
        let mut flags = format!("--listen=0.0.0.0:{port}");
        for url in websockets {
            flags += &format!(" --bus-websocket={url}");
        }
        if let Some(domain) = &self.workload_domain {
            flags += &format!(" --workload-domain={domain}");
        }
        for network in &self.load_balancers {
            flags += &format!(" --load-balancer={network}");
        }
        let flags = shlex::try_quote(&flags)?;
        write_text(
            &etc.join("environment"),
            &format!("ALLOT_HOST={host}\nALLOT_GATEWAY_FLAGS={flags}\n"),
        )
    }

    fn write_nats_server(
        &self,
        folder: &Path,
        host: &str,
        certificate_days: u32,
    ) -> anyhow::Result<()> {
        let mut peers = Vec::new();
        if self.hosts.len() > 1 {
            peers.extend(self.hosts.iter().map(|host| format!("{host}:{}", PORTS.routes)));
        }
        let config = ServerConfig {
            name: host,
            address: Ipv4Addr::UNSPECIFIED,
            ports: PORTS,
            peers: &peers,
            store: quoted(Path::new("/var/lib/allot/bus"))?,
            log: None,
            max_store_bytes: self.max_store_bytes,
            certificates: Some("/etc/allot/bus"),
            trust: &self.keys.server_trust()?,
        };
        write_text(&folder.join("server.conf"), &config.render()?)?;
        write_text(&folder.join("ca.pem"), &self.authority.pair.certificate)?;
        write_pair(
            &self.authority.sign(Role::Bus, vec![host.to_owned()], certificate_days)?,
            folder,
        )
    }
}
