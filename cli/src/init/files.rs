//! What `allot init` writes. Each host's folder becomes its `/etc/allot`, which is where the systemd units look.

use std::{
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use allot_client::Config;
use allot_commands::credentials::{Account, ServerTrust};
use askama::Template;
use url::Url;

use super::{RECORD, Site, Written, certificates::Pair};
use crate::deployment::{Deployment, Ports, Server, make_folder, quoted, write_json, write_text};

const PORTS: Ports = Ports { clients: 4222, websockets: 4223, routes: 6222 };

#[derive(Template)]
#[template(path = "nats-accounts.conf", escape = "none")]
struct Accounts<'a> {
    trust: &'a ServerTrust,
}

fn folder(parent: &Path, name: &str) -> anyhow::Result<PathBuf> {
    let path = parent.join(name);
    Ok(make_folder(&path).map(|()| path)?)
}

impl Pair {
    fn write(&self, folder: &Path) -> anyhow::Result<()> {
        write_text(&folder.join("certificate.pem"), &self.certificate)?;
        write_text(&folder.join("key.pem"), &self.key)
    }
}

impl Site {
    fn deployment(&self) -> Deployment<'_> {
        let (own_ca, at) =
            (&self.authority.pair.certificate, |host| format!("tls://{host}:{}", PORTS.clients));
        let (bus, replicas, ca) = match &self.nats {
            Some(nats) => (nats.servers.clone(), nats.replicas, format!("{own_ca}{}", nats.ca)),
            None => (self.hosts.iter().map(at).collect(), self.hosts.len(), own_ca.clone()),
        };
        Deployment {
            keys: &self.keys,
            admin_seed: &self.admin_seed,
            bus,
            replicas,
            max_store_bytes: self.max_store_bytes,
            url: self.url.clone(),
            ca,
        }
    }

    /// `accounts` are signed by the operator of somebody else's servers.
    pub(super) fn write(
        &self,
        root: &Path,
        days: u32,
        accounts: Option<[Account; 2]>,
    ) -> anyhow::Result<Vec<Written>> {
        let mut written = Vec::new();
        let mut listed = |name: &str, purpose: &str| {
            written.push(Written { path: root.join(name), purpose: purpose.to_owned() });
            root.join(name)
        };
        listed(RECORD, "every key: keep it secret, and keep a copy apart from the backups");
        let admin = self.deployment().admin();
        let admin = Config { bus: vec![admin.gateway_websocket()], ..admin };
        write_json(
            &listed("admin.json", "the first administrator's login, for ALLOT_CONFIG"),
            &admin,
        )?;
        write_text(
            &listed("ca.pem", "the private authority, for --ca-file"),
            &self.authority.pair.certificate,
        )?;

        if let Some(accounts) = accounts {
            for Account { name, jwt, .. } in accounts {
                write_text(
                    &listed(&format!("{name}.jwt"), "an account to add to your NATS servers"),
                    &jwt,
                )?;
            }
        } else if self.nats.is_some() {
            let text = Accounts { trust: &self.keys.server_trust()? }.render()?;
            write_text(
                &listed("nats-accounts.conf", "to include in NATS servers that have no operator"),
                &text,
            )?;
        }
        for (replica, host) in self.hosts.iter().enumerate() {
            let etc = listed(&format!("hosts/{host}"), &format!("to become /etc/allot on {host}"));
            self.write_services(&etc, replica, days)?;
            if self.nats.is_none() {
                self.write_server(&folder(&etc, "bus")?, host, days)?;
            }
        }
        Ok(written)
    }

    fn write_services(&self, etc: &Path, replica: usize, days: u32) -> anyhow::Result<()> {
        let (deployment, url, host) =
            (self.deployment(), Url::parse(&self.url)?, &self.hosts[replica]);
        write_json(&folder(etc, "control")?.join("config.json"), &deployment.control(replica)?)?;
        write_json(
            &folder(etc, "projections")?.join("config.json"),
            &deployment.service(replica)?,
        )?;
        let gateway = folder(etc, "gateway")?;
        write_json(&gateway.join("config.json"), &deployment.gateway()?)?;
        if !self.own_certificate {
            // The host's own name lets Prometheus and a load balancer check each gateway.
            let names = [host, url.host_str().unwrap_or_default()].map(str::to_owned).into_iter();
            let names =
                names.chain(self.workload_domain.iter().map(|domain| format!("*.{domain}")));
            self.authority.sign("gateway", names.collect(), days, false)?.write(&gateway)?;
        }

        let websockets = match &self.nats {
            Some(nats) => nats.websockets.clone(),
            None => {
                self.hosts.iter().map(|host| format!("wss://{host}:{}", PORTS.websockets)).collect()
            }
        };
        let mut flags = vec![format!("--listen=0.0.0.0:{}", url.port().unwrap_or(443))];
        flags.extend(websockets.iter().map(|url| format!("--bus-websocket={url}")));
        flags.extend(
            self.workload_domain.iter().map(|domain| format!("--workload-domain={domain}")),
        );
        flags
            .extend(self.load_balancers.iter().map(|network| format!("--load-balancer={network}")));
        let flags = shlex::try_quote(&flags.join(" "))?.into_owned();
        write_text(
            &etc.join("environment"),
            &format!("ALLOT_HOST={host}\nALLOT_GATEWAY_FLAGS={flags}\n"),
        )
    }

    fn write_server(&self, folder: &Path, host: &str, days: u32) -> anyhow::Result<()> {
        let peers = self
            .hosts
            .iter()
            .filter(|_| self.hosts.len() > 1)
            .map(|host| format!("{host}:{}", PORTS.routes));
        let server = Server {
            name: host,
            address: Ipv4Addr::UNSPECIFIED,
            ports: PORTS,
            peers: &peers.collect::<Vec<_>>(),
            store: quoted(Path::new("/var/lib/allot/bus"))?,
            log: None,
            max_store_bytes: self.max_store_bytes,
            certificates: Some("/etc/allot/bus"),
            trust: &self.keys.server_trust()?,
        };
        write_text(&folder.join("server.conf"), &server.render()?)?;
        write_text(&folder.join("ca.pem"), &self.authority.pair.certificate)?;
        self.authority.sign("bus", vec![host.to_owned()], days, true)?.write(folder)
    }
}
