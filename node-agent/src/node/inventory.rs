//! Builds the node's inventory: what it has, what it can do, and why it cannot do the rest.
//!
//! A *survey* examines the whole machine. It is slow, and runs at start and then at intervals.
//! *Publishing* is quick: it combines the last survey with the current state of the GPUs and the
//! disk, and passes the result to the agent's loop if it has changed.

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

/// The machine as of the last survey.
#[derive(Default)]
pub struct Machine {
    pub engine: Option<Engine>,
    /// The NICs that the operator offers, including those that pods hold.
    pub nics: Vec<Nic>,
    pub networks: BTreeMap<String, Network>,
    pub fabric: Fabric,
    /// The inventory without the real GPUs, which are added each time it is published.
    inventory: Inventory,
}

impl Node {
    pub(super) fn has_real_gpus(&self) -> bool {
        self.settings.simulate_gpus.is_none()
            && !self.settings.exclude_gpus.iter().any(|name| name == "all")
    }

    pub(super) fn enforces_limits(&self) -> bool {
        self.cgroups.as_ref().is_ok_and(|cgroups| cgroups.has("cpu") && cgroups.has("memory"))
    }

    /// Examines the machine afresh. A container engine that has been found to work is not tried
    /// again.
    pub(super) async fn survey(&self) {
        let enforcement = self.survey_gpus().await;
        let known_engine = lock(&self.machine).engine.clone();
        let engine = match known_engine {
            Some(engine) => Ok(Some(engine)),
            None => Engine::find(&self.settings, self.cgroups.as_ref().ok()).await,
        };
        let mut machine = Machine {
            inventory: self.base_inventory(),
            fabric: Fabric::find(self.settings.address),
            ..Machine::default()
        };
        machine.inventory.set_gpu_memory_enforcement(enforcement);
        match engine {
            Ok(engine) => machine.engine = engine,
            Err(finding) => machine.inventory.findings.push(finding),
        }
        self.add_nics(&mut machine);
        self.add_networks(&mut machine);
        self.add_features(&mut machine);
        sharing::describe(&mut machine.inventory, &lock(&self.gpus), &self.settings);
        self.storage_classes.describe(&mut machine.inventory);
        machine.inventory.findings.extend(self.enforcement_findings());
        *lock(&self.machine) = machine;
        self.publish_inventory();
    }

    pub(super) fn publish_inventory(&self) {
        let mut inventory = lock(&self.machine).inventory.clone();
        let blockers = self.work_blockers();
        inventory.takes_no_work = !blockers.is_empty();
        inventory.findings.extend(blockers);
        if self.has_real_gpus() {
            lock(&self.gpus).describe(&mut inventory, &self.settings);
        }
        self.inventory.send_if_modified(|published| {
            let has_changed = *published != inventory;
            *published = inventory;
            has_changed
        });
    }

    /// Returns the node's capacity, and what follows directly from the settings.
    fn base_inventory(&self) -> Inventory {
        let settings = &self.settings;
        let mut inventory = match settings.simulate_gpus {
            Some(gpus) => {
                Simulated { gpus, ..Simulated::default() }.inventory(&self.identity.login)
            }
            None => Inventory {
                cpu_millicores: thread::available_parallelism()
                    .map_or(0, |cores| cores.get() as u64 * CORE),
                memory_bytes: Meminfo::current().map_or(0, |memory| memory.mem_total),
                imex_channels: device_files::count_imex_channels(),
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

    fn add_nics(&self, Machine { nics, inventory, .. }: &mut Machine) {
        let runs = lock(&self.runs);
        let mut missing = Vec::new();
        for (resource, interface) in &self.settings.nic {
            // A NIC that a pod holds is in the pod's namespace, and cannot be seen from here.
            let held = runs
                .values()
                .flat_map(|run| &run.launch.nics)
                .filter(|nic| nic.interface == *interface);
            let found: Vec<_> = held.cloned().chain(Nic::find(resource, interface)).collect();
            if found.is_empty() {
                missing.push(interface.as_str());
            }
            for nic in found {
                if nics.iter().all(|other| other.id() != nic.id()) {
                    *inventory.extended_resources.entry(nic.resource.clone()).or_default() += 1;
                    nics.push(nic);
                }
            }
        }
        if !missing.is_empty() {
            inventory.findings.push(Finding::new(
                "nic-missing",
                format!("there is no interface {}", missing.join(", ")),
                "check --nic against `ip link`",
            ));
        }
    }

    fn add_networks(&self, machine: &mut Machine) {
        if firewall::is_available() {
            let (usable, finding) = networks::read_all(&self.settings);
            machine.inventory.networks = usable.keys().cloned().collect();
            machine.inventory.findings.extend(finding);
            machine.networks = usable;
        }
    }

    /// Adds the features that the scheduler matches pods against, and findings on missing ones.
    fn add_features(&self, Machine { engine, inventory, fabric, .. }: &mut Machine) {
        let settings = &self.settings;
        let is_root = geteuid().is_root();
        let has_engine = engine.is_some();
        let engine_network = engine.as_ref().map(|engine| engine.network.as_str());
        let uses_host_network = engine_network == Some("host");
        let can_mount = has_engine && is_root;
        let can_mount_with = |programs: &[&str]| {
            can_mount && programs.iter().all(|program| on_path(program).is_some())
        };
        let has_address = !fabric.interface.is_empty();
        let has_iproute = is_system_program("ip") && is_system_program("bridge");
        let has_roce = fabric.rdma_devices.iter().any(|device| device.is_roce);
        let allows_host_network =
            settings.allow.iter().any(|name| name == privileges::HOST_NETWORK);
        let cdi_problem = engine.as_ref().and_then(|engine| self.cdi_problem(engine));
        let publish_problem = self.publish_address_problem();

        let mut offer = |feature: &str, is_supported: bool| {
            if is_supported {
                inventory.features.push(feature.to_owned());
            }
        };
        offer(features::GANG_NETWORK, is_root && has_address && has_iproute && !uses_host_network);
        offer(features::GANG_HOST_NETWORK, has_address && allows_host_network && has_roce);
        offer(features::HOST_PROCESSES, settings.runs_host_processes());
        offer(
            features::HOST_VOLUMES,
            settings.runs_host_processes()
                && !settings.storage_class.is_empty()
                && host_volumes::are_supported(),
        );
        offer(features::CONTAINERS, has_engine);
        offer(features::CONTAINER_GPUS, has_engine && cdi_problem.is_none());
        offer(features::CONTAINER_MOUNTS, can_mount);
        offer(features::GIT, can_mount_with(&["git"]));
        offer(
            features::S3,
            can_mount_with(&["rclone", "fusermount3"]) && Path::new("/dev/fuse").exists(),
        );
        offer(features::NFS, can_mount_with(&["mount.nfs"]));
        offer(features::CONTAINER_PROBES, has_engine && is_root);
        offer(
            features::CONTAINER_PORTS,
            publish_problem.is_none() && !matches!(engine_network, None | Some("none" | "host")),
        );
        offer(features::CONTAINER_NETWORKS, has_engine && is_root && !uses_host_network);
        offer(features::LIMITS, self.enforces_limits());
        offer(features::SHARED_OUTPUT, settings.copy_output_to.is_some());

        let findings = &mut inventory.findings;
        findings.extend(publish_problem);
        if !has_address && let Some(address) = settings.address {
            findings.push(Finding::new(
                "no-address",
                format!("no interface has the address {address}, so gangs cannot meet here"),
                "check --address against `ip address`",
            ));
        }
        findings.extend(cdi_problem);
        match engine {
            Some(engine) => findings.extend(engine.network_problem(settings)),
            None if settings.runs_host_processes() => {}
            None => findings.push(Finding::new(
                "runs-nothing",
                "it runs neither containers nor host processes",
                "install a container engine, or give --host-processes",
            )),
        }
    }

    /// Returns why containers cannot be given the GPUs that the node offers, if they cannot.
    fn cdi_problem(&self, engine: &Engine) -> Option<Finding> {
        let gpus = lock(&self.gpus);
        if gpus.devices().is_empty() {
            return None;
        }
        let offered = gpus.devices().iter().filter(|device| !device.is_excluded(&self.settings));
        cdi::find_problem(engine, offered.map(|device| &device.uuid))
    }

    fn publish_address_problem(&self) -> Option<Finding> {
        let address = self.settings.publish_address?;
        let error = TcpListener::bind((address, 0)).err()?;
        Some(Finding::new(
            "no-publish-address",
            format!("no port can be published on {address}: {error}"),
            "check --publish-address against `ip address`",
        ))
    }
}
