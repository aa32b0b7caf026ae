//! What the node has and can do, and for what it cannot, why.

use std::{collections::BTreeMap, net::TcpListener, path::Path, thread};

use allot_bus_schemas::{Finding, Inventory, features, privileges, units::CORE};
use nix::unistd::geteuid;
use procfs::{Current, Meminfo};

use super::Node;
use crate::{
    Simulated, lock,
    machine::{
        cdi, device_files,
        engine::Engine,
        fabric::{self, Fabric},
        networks::{self, Network},
        nics::Nic,
        programs::{is_system_program, on_path},
    },
    pods::{firewall, host_volumes},
    sharing,
};

/// As of the last survey.
#[derive(Default)]
pub struct Machine {
    pub engine: Option<Engine>,
    /// Those that pods hold, too.
    pub nics: Vec<Nic>,
    pub networks: BTreeMap<String, Network>,
    pub fabric: Fabric,
    /// All but the GPUs.
    inventory: Inventory,
}

impl Node {
    pub(super) fn has_real_gpus(&self) -> bool {
        self.settings.simulate_gpus.is_none()
            && !self.settings.exclude_gpus.iter().any(|name| name == "all")
    }

    /// Looks at everything afresh, but for a container engine that has been found to work.
    pub(super) async fn survey(&self) {
        let enforcement = self.survey_gpus().await;
        let known = lock(&self.machine).engine.clone();
        let engine = match known {
            Some(engine) => Ok(Some(engine)),
            None => Engine::find(&self.settings, self.cgroups.as_ref().ok()).await,
        };
        let mut machine = Machine {
            inventory: self.capacity(),
            fabric: Fabric::find(self.settings.address),
            ..Machine::default()
        };
        machine.inventory.set_gpu_memory_enforcement(enforcement);
        machine.engine =
            engine.map_err(|finding| machine.inventory.findings.push(finding)).ok().flatten();
        self.add_networks(&mut machine);
        self.add_features(&mut machine);
        sharing::describe(&mut machine.inventory, &lock(&self.gpus), &self.settings);
        let (classes, unusable) = self.storage_classes.describe();
        machine.inventory.storage_classes = classes;
        machine.inventory.findings.extend(unusable);
        machine.inventory.findings.extend(self.unenforced());
        *lock(&self.machine) = machine;
        self.publish();
    }

    pub(super) fn publish(&self) {
        let mut inventory = lock(&self.machine).inventory.clone();
        let hindrances = self.hindrances();
        inventory.takes_no_work = !hindrances.is_empty();
        inventory.findings.extend(hindrances);
        if self.has_real_gpus() {
            lock(&self.gpus).describe(&mut inventory, &self.settings);
        }
        self.inventory.send_if_modified(|old| std::mem::replace(old, inventory) != *old);
    }

    fn capacity(&self) -> Inventory {
        let settings = &self.settings;
        let mut inventory = match settings.simulate_gpus {
            Some(gpus) => {
                Simulated { gpus, ..Simulated::default() }.inventory(&self.identity.login)
            }
            None => Inventory {
                cpu_millicores: thread::available_parallelism()
                    .map_or(0, |cores| cores.get() as u64 * CORE),
                memory_bytes: Meminfo::current().map_or(0, |memory| memory.mem_total),
                imex_channels: device_files::imex_channels(),
                ..Inventory::default()
            },
        };
        inventory.cpu_millicores = inventory.cpu_millicores.saturating_sub(settings.reserve_cpu);
        inventory.memory_bytes = inventory.memory_bytes.saturating_sub(settings.reserve_memory);
        if inventory.cpu_millicores == 0 || inventory.memory_bytes == 0 {
            inventory.findings.push(Finding::new(
                "all-reserved",
                "no cores or no memory are left for workloads",
                "lower --reserve-cpu or --reserve-memory",
            ));
        }
        Inventory {
            shares_user: settings.shares_user(),
            trusted_users: settings.trust.clone(),
            refuses_untrusted: settings.refuses_untrusted(),
            other_addresses: fabric::other_addresses(settings.address),
            allow: settings.allow.clone(),
            address: settings.address.map(|address| address.to_string()).unwrap_or_default(),
            extended_resources: settings.resource.iter().cloned().collect(),
            ..inventory
        }
    }

    fn add_networks(&self, Machine { nics, networks, inventory, .. }: &mut Machine) {
        let runs = lock(&self.runs);
        let mut absent = Vec::new();
        for (resource, interface) in &self.settings.nic {
            // One that a pod holds is in the pod's namespace, and cannot be seen from here.
            let held = runs
                .values()
                .flat_map(|run| &run.launch.nics)
                .filter(|nic| nic.interface == *interface);
            let found: Vec<_> = held.cloned().chain(Nic::find(resource, interface)).collect();
            absent.extend(found.is_empty().then_some(interface.as_str()));
            for nic in found {
                if nics.iter().all(|other| other.id() != nic.id()) {
                    *inventory.extended_resources.entry(nic.resource.clone()).or_default() += 1;
                    nics.push(nic);
                }
            }
        }
        if !absent.is_empty() {
            inventory.findings.push(Finding::new(
                "nic-missing",
                format!("there is no interface {}", absent.join(", ")),
                "check --nic against `ip link`",
            ));
        }
        if firewall::is_available() {
            let (usable, finding) = networks::read_all(&self.settings);
            (inventory.networks, *networks) = (usable.keys().cloned().collect(), usable);
            inventory.findings.extend(finding);
        }
    }

    fn add_features(&self, Machine { engine, inventory, fabric, .. }: &mut Machine) {
        let (settings, root) = (&self.settings, geteuid().is_root());
        let gpus = lock(&self.gpus);
        let offered = gpus
            .devices()
            .iter()
            .filter(|device| !settings.exclude_gpus.iter().any(|name| device.is_named(name)));
        let no_cdi = engine
            .as_ref()
            .filter(|_| !gpus.devices().is_empty())
            .and_then(|engine| cdi::obstacle(engine, offered.map(|device| &device.uuid)));
        let no_address = settings.publish_address.and_then(|address| {
            let message = format!(
                "no port can be published on {address}: {}",
                TcpListener::bind((address, 0)).err()?
            );
            Some(Finding::new(
                "no-publish-address",
                message,
                "check --publish-address against `ip address`",
            ))
        });
        let publishes = no_address.is_none();
        inventory.findings.extend(no_address);
        let engine_that = |can: fn(&Engine) -> bool| engine.as_ref().is_some_and(can);
        let mounts_with = |programs: &[&str]| {
            engine.is_some() && root && programs.iter().all(|own| on_path(own).is_some())
        };
        if let Some(address) = settings.address.filter(|_| fabric.interface.is_empty()) {
            let message =
                format!("no interface has the address {address}, so gangs cannot meet here");
            inventory.findings.push(Finding::new(
                "no-address",
                message,
                "check --address against `ip address`",
            ));
        }
        let has_address = !fabric.interface.is_empty();
        let has_ip = is_system_program("ip") && is_system_program("bridge");
        let lends_network = settings.allow.iter().any(|own| own == privileges::HOST_NETWORK);
        let able = [
            (
                features::GANG_NETWORK,
                root && has_address && has_ip && !engine_that(|engine| engine.network == "host"),
            ),
            (
                features::GANG_HOST_NETWORK,
                has_address && lends_network && fabric.rdma.iter().any(|(_, is_roce)| *is_roce),
            ),
            (features::HOST_PROCESSES, settings.runs_host_processes()),
            (
                features::HOST_VOLUMES,
                settings.runs_host_processes()
                    && !settings.storage_class.is_empty()
                    && host_volumes::are_supported(),
            ),
            (features::CONTAINERS, engine.is_some()),
            (features::CONTAINER_GPUS, engine.is_some() && no_cdi.is_none()),
            (features::CONTAINER_MOUNTS, engine.is_some() && root),
            (features::GIT, mounts_with(&["git"])),
            (
                features::S3,
                mounts_with(&["rclone", "fusermount3"]) && Path::new("/dev/fuse").exists(),
            ),
            (features::NFS, mounts_with(&["mount.nfs"])),
            (features::CONTAINER_PROBES, engine.is_some() && root),
            (
                features::CONTAINER_PORTS,
                publishes
                    && engine_that(|engine| !["none", "host"].contains(&engine.network.as_str())),
            ),
            (features::CONTAINER_NETWORKS, root && engine_that(|engine| engine.network != "host")),
            (features::LIMITS, self.enforces_limits()),
            (features::SHARED_OUTPUT, settings.copy_output_to.is_some()),
        ];
        inventory.features = able
            .into_iter()
            .filter(|(_, able)| *able)
            .map(|(feature, _)| feature.to_owned())
            .collect();
        inventory.findings.extend(
            no_cdi.into_iter().chain(engine.as_ref().and_then(|engine| engine.finding(settings))),
        );
        if engine.is_none() && !settings.runs_host_processes() {
            inventory.findings.push(Finding::new(
                "runs-nothing",
                "it runs neither containers nor host processes",
                "install a container engine, or give --host-processes",
            ));
        }
    }

    pub(super) fn enforces_limits(&self) -> bool {
        self.cgroups.as_ref().is_ok_and(|cgroups| cgroups.has("cpu") && cgroups.has("memory"))
    }
}
