//! Turns an assignment (a pod that the cluster has placed on this node) into a launch (all that is
//! needed to start it here). This checks that the node lets the pod run as it asks, and chooses the
//! devices, NICs, cores and paths that it gets.

use std::{collections::BTreeSet, fs, net::IpAddr, path::Path};

use allot_bus_schemas::{Assignment, GangNetwork, PodNeeds, Refusal, privileges, units::CORE};
use anyhow::{Context, bail, ensure};

use super::{Node, inventory::Machine};
use crate::{
    cgroups::Pin,
    files,
    gpus::messages::Device,
    lock,
    machine::{cdi, device_files, nics, numa::NumaNode, pci::Location, storage_classes},
    pods::{
        firewall::{self, Firewall},
        host_volumes,
        launch::{Attachment, Launch},
    },
    reconcile::RunKey,
};

/// The group `users`, which many sites give to everyone. It is exempt from `--least-uid`.
const USERS_GID: u32 = 100;

const RDMA_CONNECTION_MANAGER: &str = "/dev/infiniband/rdma_cm";

/// An error that the pod would meet on any node, so that the pod fails. Any other error before the
/// pod's shim (its supervising process) has started counts as the node's fault, and the pod is
/// requeued.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct PodFault(pub String);

impl From<Refusal> for PodFault {
    fn from(refusal: Refusal) -> Self {
        Self(refusal.to_string())
    }
}

impl Node {
    pub(super) fn plan(&self, key: RunKey, assignment: Assignment) -> anyhow::Result<Launch> {
        let settings = &self.settings;
        let needs = assignment.needs.clone().unwrap_or_default();
        let output_copy = self.output_copy(key, &assignment.project, &assignment.workload);
        let mut launch = Launch {
            token: self.identity.new_token(),
            oom_score_adj: self.initial_oom_adjustment(needs.memory_bytes),
            cni_path: settings.cni_path.clone(),
            output_limit: settings.output_limit,
            output_copy: output_copy.map_or(String::new(), path_text),
            allowed: [&settings.allow[..], &assignment.allowed].concat(),
            assignment,
            ..Launch::default()
        };
        self.check_node_is_able(&launch, &needs)?;
        self.check_user(&launch)?;

        let gpus = self.assigned_gpus(&launch.assignment)?;
        launch.gpu_bytes = gpus.iter().map(|gpu| (gpu.uuid.clone(), gpu.memory_bytes)).collect();
        let machine = lock(&self.machine);
        self.assign_nics(&mut launch, &needs, &machine, &gpus)?;
        attach_networks(&mut launch, &needs, &machine)?;
        if launch.assignment.numa_aware {
            launch.pin = self.choose_numa_node(&needs, &gpus);
        }
        launch.interface = machine.fabric.interface.clone();
        launch.mtu = machine.fabric.mtu;
        let shared_rdma = shared_rdma_files(&launch, &machine);
        launch.shares_rdma = !shared_rdma.is_empty();
        let other_devices = other_device_files(&launch, shared_rdma);
        if let Ok(cgroups) = &self.cgroups {
            launch.cgroup = Some(cgroups.named(&launch.name()));
        }
        let classes = settings.storage_class.iter();
        launch.storage_classes =
            classes.map(|(class, folder)| (class.clone(), path_text(folder))).collect();

        if launch.spec().image.is_empty() {
            self.plan_host_process(&mut launch, &machine, &gpus, &other_devices);
        } else {
            self.plan_container(&mut launch, &machine, &gpus, other_devices)?;
        }
        launch.firewall = self.plan_firewall(&launch);
        Ok(launch)
    }

    /// Checks that the node can take the pod. The scheduler has checked most of this, but the
    /// operator may have changed the agent's flags since the pod was placed.
    fn check_node_is_able(&self, launch: &Launch, needs: &PodNeeds) -> anyhow::Result<()> {
        // If a problem such as a full disk keeps the node from taking work, the cluster should
        // learn of that problem before it learns that the node refused this pod.
        self.publish_inventory();
        if let Some(blocker) = self.work_blockers().first() {
            bail!("{}", blocker.message);
        }
        let mut required: Vec<&str> = needs.features.iter().map(String::as_str).collect();
        if let Some(sharing) = launch.assignment.sharing {
            required.push(sharing.feature());
        }
        for feature in required {
            let is_offered = self.inventory.borrow().features.iter().any(|name| name == feature);
            ensure!(is_offered, "the node no longer has the feature {feature}");
        }
        if let Some(privilege) = privileges::first_lacking(&self.settings.allow, &needs.privileges)
        {
            bail!("the node no longer allows {privilege}");
        }
        Ok(())
    }

    /// Checks that the pod's creator may use this node, and that the pod would not access the
    /// node's files or shared storage with a UID or GID below `--least-uid`. Those ids are kept for
    /// system accounts.
    fn check_user(&self, launch: &Launch) -> Result<(), PodFault> {
        let settings = &self.settings;
        let creator = &launch.assignment.creator;
        if settings.refuses_untrusted() && !settings.trusts(creator) {
            return Err(Refusal::untrusted(creator).into());
        }

        let spec = launch.spec();
        let may_be_anyone = launch.allowed.iter().any(|name| name == privileges::ANY_USER);
        let must_avoid_system_ids = if spec.image.is_empty() {
            settings.switches_user_for(creator)
        } else {
            spec.has_shared_storage() && !may_be_anyone
        };
        let user = launch.user();
        let gids = user.groups.iter().copied().chain([user.gid.unwrap_or(0)]);
        let lowest_id = gids.filter(|gid| *gid != USERS_GID).fold(user.uid.unwrap_or(0), u32::min);
        if must_avoid_system_ids && lowest_id < settings.least_uid {
            return Err(PodFault(format!(
                "its user has the id {lowest_id}, and this node keeps those below {} for its \
                 system; an administrator can give the user another",
                settings.least_uid
            )));
        }
        Ok(())
    }

    /// Returns the real devices behind the pod's GPUs. A simulated node has none.
    fn assigned_gpus(&self, assignment: &Assignment) -> anyhow::Result<Vec<Device>> {
        let mut devices = Vec::new();
        if !self.has_real_gpus() {
            return Ok(devices);
        }
        let gpus = lock(&self.gpus);
        for share in &assignment.gpus {
            let uuid = &share.uuid;
            let device =
                gpus.device(uuid).with_context(|| format!("the driver does not list {uuid}"))?;
            if let Some(reason) = gpus.withholding(device, &self.settings) {
                bail!("{uuid} is withheld: {}", reason.message);
            }
            devices.push(device.clone());
        }
        Ok(devices)
    }

    /// Gives the pod the free NICs that are nearest to its GPUs.
    fn assign_nics(
        &self,
        launch: &mut Launch,
        needs: &PodNeeds,
        machine: &Machine,
        gpus: &[Device],
    ) -> anyhow::Result<()> {
        let gpu_locations: Vec<_> =
            gpus.iter().map(|gpu| Location::of_address(&gpu.pci_address)).collect();
        let runs = lock(&self.runs);
        let held_ids: BTreeSet<_> =
            runs.values().flat_map(|run| &run.launch.nics).map(|nic| nic.id()).collect();
        for (resource, count) in &needs.extended_resources {
            let is_nic = self.settings.nic.iter().any(|(offered, _)| offered == resource);
            if !is_nic {
                continue;
            }
            let mut free = machine.nics.clone();
            free.retain(|nic| nic.resource == *resource && !held_ids.contains(nic.id()));
            let chosen = nics::take_nearest(&mut free, *count, &gpu_locations)
                .with_context(|| format!("the node has too few of {resource}"))?;
            launch.nics.extend(chosen);
        }
        Ok(())
    }

    /// Returns the NUMA node that all of the pod's GPUs are on, if the pod fits there beside those
    /// that are pinned to it already.
    fn choose_numa_node(&self, needs: &PodNeeds, gpus: &[Device]) -> Option<Pin> {
        let node = gpus.first()?.numa_node?;
        let is_on_one_node = gpus.iter().all(|gpu| gpu.numa_node == Some(node));
        let can_pin = self.cgroups.as_ref().is_ok_and(|cgroups| cgroups.has("cpuset"));
        if !is_on_one_node || !can_pin {
            return None;
        }
        let NumaNode { cpus, memory_bytes } = NumaNode::read(node)?;

        let mut needed_millicores = needs.cpu_millicores;
        let mut needed_bytes = needs.memory_bytes;
        for run in lock(&self.runs).values() {
            if run.launch.pin.as_ref().is_some_and(|pin| pin.node == node)
                && let Some(pinned) = &run.launch.assignment.needs
            {
                needed_millicores += pinned.cpu_millicores;
                needed_bytes += pinned.memory_bytes;
            }
        }
        let fits = needed_millicores <= cpus.len() as u64 * CORE && needed_bytes <= memory_bytes;
        if cpus.is_empty() || !fits {
            return None;
        }
        let cpus: Vec<_> = cpus.iter().map(ToString::to_string).collect();
        Some(Pin { cpus: cpus.join(","), node })
    }

    /// A host process sees all of `/dev`, so its cgroup denies it the devices of other pods.
    fn plan_host_process(
        &self,
        launch: &mut Launch,
        machine: &Machine,
        gpus: &[Device],
        other_devices: &[String],
    ) {
        launch.switch_user = self.settings.switches_user_for(&launch.assignment.creator);
        launch.has_own_view = launch.switch_user && host_volumes::are_supported();

        let filters_devices = self.cgroups.as_ref().is_ok_and(|cgroups| cgroups.filters_devices);
        if filters_devices && self.settings.simulate_gpus.is_none() {
            let mut allowed: BTreeSet<_> = gpus.iter().flat_map(device_files::of_gpu).collect();
            allowed.extend(other_devices.iter().filter_map(device_files::number_of));

            let mut exclusive = device_files::of_all_gpus();
            exclusive.extend(lock(&self.gpus).devices().iter().flat_map(device_files::of_gpu));
            let rdma_files = machine.nics.iter().flat_map(|nic| &nic.rdma_files);
            exclusive.extend(rdma_files.filter_map(device_files::number_of));
            launch.denied_devices = exclusive.difference(&allowed).copied().collect();
        }
        let is_pinned = launch.pin.is_some();
        let denies_devices = !launch.denied_devices.is_empty();
        if let Some(cgroup) = &mut launch.cgroup {
            cgroup.keep_only_what_is_used(is_pinned, denies_devices);
        }
    }

    fn plan_container(
        &self,
        launch: &mut Launch,
        machine: &Machine,
        gpus: &[Device],
        other_devices: Vec<String>,
    ) -> anyhow::Result<()> {
        let settings = &self.settings;
        launch.engine.clone_from(&machine.engine);
        if !machine.engine.as_ref().is_some_and(|engine| engine.takes_cgroup) {
            launch.cgroup = None;
        }
        launch.devices = gpus.iter().map(|gpu| format!("{}={}", cdi::KIND, gpu.uuid)).collect();
        launch.devices.extend(other_devices);
        launch.publish_address = match settings.publish_address {
            Some(IpAddr::V4(address)) => address.to_string(),
            Some(IpAddr::V6(address)) => format!("[{address}]"),
            None => String::new(),
        };
        let image_records = match &settings.image_records {
            Some(folder) => folder.clone(),
            None => self.identity.folder.join("images"),
        };
        launch.image_records = path_text(std::path::absolute(image_records)?);

        // No container may mount these paths, whatever host paths it is allowed.
        for path in [&self.identity.folder, &self.identity.file] {
            if let Ok(path) = fs::canonicalize(path) {
                launch.protected.push(path_text(path));
            }
        }
        for (_class, folder) in &settings.storage_class {
            launch.protected.push(path_text(storage_classes::volumes_in(folder)));
            launch.protected.push(path_text(files::shared_root(folder)));
        }
        launch.protected.push(launch.image_records.clone());
        Ok(())
    }

    fn plan_firewall(&self, launch: &Launch) -> Option<Firewall> {
        if !firewall::is_wanted_by(launch) || !firewall::is_available() {
            return None;
        }
        let mut rules = Firewall::default();
        if !launch.is_on_node_network() {
            rules.node_addresses = self.known_node_addresses();
            rules.openings = self.settings.open_to_pods.iter().map(ToString::to_string).collect();
        }
        Some(rules)
    }
}

fn path_text(path: impl AsRef<Path>) -> String {
    path.as_ref().to_string_lossy().into_owned()
}

/// Adds the additional networks that the pod names. A network that needs a NIC gets one of the
/// pod's that no other network has.
fn attach_networks(launch: &mut Launch, needs: &PodNeeds, machine: &Machine) -> anyhow::Result<()> {
    let mut unused_nics: Vec<_> = launch.nics.iter().collect();
    for wanted in &needs.networks {
        let name = &wanted.name;
        let network = machine
            .networks
            .get(name)
            .with_context(|| format!("the node no longer has the network {name}"))?;
        let mut nic = None;
        if let Some(resource) = &network.resource {
            let Some(index) = unused_nics.iter().position(|nic| nic.resource == *resource) else {
                let problem =
                    format!("the network {name} takes a NIC; ask for one more {resource}");
                return Err(PodFault(problem).into());
            };
            nic = Some(unused_nics.remove(index));
        }
        launch.attachments.push(Attachment {
            network: name.clone(),
            interface: wanted.interface.clone(),
            plugins: network.configurations(nic),
        });
    }
    Ok(())
}

/// Returns the RDMA devices for a gang's pod that has asked for no NIC. It shares those that the
/// operator does not hand out one by one.
fn shared_rdma_files(launch: &Launch, machine: &Machine) -> Vec<String> {
    let has_peers = launch.assignment.gang.as_ref().is_some_and(|gang| gang.most_pods > 1);
    if !has_peers || !launch.nics.is_empty() {
        return Vec::new();
    }
    let is_on_overlay = launch.gang_on(GangNetwork::Overlay).is_some();
    let mut files = Vec::new();
    for device in &machine.fabric.rdma_devices {
        let is_handed_out = machine.nics.iter().any(|nic| nic.rdma_files.contains(&device.file));
        // RoCE works only on the node's own network.
        let is_unreachable = device.is_roce && is_on_overlay;
        if !is_handed_out && !is_unreachable {
            files.push(device.file.clone());
        }
    }
    files
}

/// Returns the device files that the pod gets besides those of its GPUs, as far as they exist.
fn other_device_files(launch: &Launch, shared_rdma: Vec<String>) -> Vec<String> {
    let mut files: Vec<_> = launch.nics.iter().flat_map(|nic| nic.rdma_files.clone()).collect();
    files.extend(shared_rdma);
    if !files.is_empty() {
        files.push(RDMA_CONNECTION_MANAGER.to_owned());
    }
    if launch.assignment.imex_channel != 0 {
        files.push(device_files::imex_channel(launch.assignment.imex_channel));
    }
    files.retain(|file| device_files::number_of(file).is_some());
    files
}
