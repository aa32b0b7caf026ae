//! From an assignment to a launch: whether this node lets the pod run as it asks, and what of the node it gets.

use std::{collections::BTreeSet, fs, net::IpAddr, path::PathBuf};

use allot_bus_schemas::{
    Assignment, GangNetwork, PodNeeds, Refusal, Sharing, privileges, units::CORE,
};
use anyhow::{Context, bail, ensure};

use super::{Node, inventory::Machine};
use crate::{
    cgroups::Pin,
    files,
    gpus::messages::Device,
    lock,
    machine::{cdi, device_files, nics, numa::NumaNode, pci::Place, storage_classes},
    pods::{
        firewall::{self, Firewall},
        host_volumes,
        launch::{Attachment, Launch},
        serve,
    },
    reconcile::RunKey,
};

/// `users`, which many sites give everyone.
const COMMON_GROUP: u32 = 100;

const RDMA_CONNECTIONS: &str = "/dev/infiniband/rdma_cm";

/// No other node would do better. Any other error before a pod has a shim is the node's, and the pod queues again.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct PodsOwnFault(pub String);

impl From<Refusal> for PodsOwnFault {
    fn from(refusal: Refusal) -> Self {
        Self(refusal.to_string())
    }
}

impl Node {
    pub(super) fn plan(&self, key: RunKey, assignment: Assignment) -> anyhow::Result<Launch> {
        let (settings, needs) = (&self.settings, assignment.needs.clone().unwrap_or_default());
        let copy = settings
            .copy_output_to
            .as_ref()
            .map(|shared| serve::copy_in(shared, &assignment.project, &assignment.workload, key));
        let mut launch = Launch {
            token: self.identity.new_token(),
            oom_score_adj: self.first_oom_adjustment(needs.memory_bytes),
            cni_path: settings.cni_path.clone(),
            output_limit: settings.output_limit,
            output_copy: copy.unwrap_or_default().to_string_lossy().into_owned(),
            allowed: [&settings.allow[..], &assignment.allowed].concat(),
            assignment,
            ..Launch::default()
        };
        self.admit(&launch, &needs)?;

        let device = |uuid: &String| {
            let gpus = lock(&self.gpus);
            let device =
                gpus.device(uuid).with_context(|| format!("the driver does not list {uuid}"))?;
            match gpus.withholding(device, settings) {
                Some(why) => bail!("{uuid} is withheld: {}", why.message),
                None => Ok(device.clone()),
            }
        };
        let real = launch.assignment.gpus.iter().filter(|_| self.has_real_gpus());
        let gpus = real.map(|gpu| device(&gpu.uuid)).collect::<anyhow::Result<Vec<_>>>()?;
        launch.gpu_bytes = gpus.iter().map(|gpu| (gpu.uuid.clone(), gpu.memory_bytes)).collect();
        let machine = lock(&self.machine);
        self.add_networks_to(&mut launch, &needs, &machine, &gpus)?;
        launch.pin = self.pin(&needs, &gpus).filter(|_| launch.assignment.numa_aware);

        (launch.interface, launch.mtu) = (machine.fabric.interface.clone(), machine.fabric.mtu);
        let shared = shared_rdma(&launch, &machine);
        launch.shares_rdma = !shared.is_empty();
        let rdma: Vec<_> = launch
            .nics
            .iter()
            .flat_map(|nic| nic.rdma_files.iter().cloned())
            .chain(shared)
            .collect();
        let connections = (!rdma.is_empty()).then(|| RDMA_CONNECTIONS.to_owned());
        let imex = Some(launch.assignment.imex_channel)
            .filter(|channel| *channel != 0)
            .map(device_files::imex_channel);
        let files: Vec<_> = rdma
            .into_iter()
            .chain(connections)
            .chain(imex)
            .filter(|file| device_files::number_of(file).is_some())
            .collect();
        let cgroups = self.cgroups.as_ref().ok();
        launch.cgroup = cgroups.map(|cgroups| cgroups.named(&launch.name()));

        let folder = |(class, folder): &(String, PathBuf)| {
            (class.clone(), folder.to_string_lossy().into_owned())
        };
        launch.storage_classes = settings.storage_class.iter().map(folder).collect();

        if launch.spec().image.is_empty() {
            launch.switch_user = settings.switches_user_for(&launch.assignment.creator);
            launch.has_own_view = launch.switch_user && host_volumes::are_supported();
            let own: BTreeSet<_> = gpus
                .iter()
                .flat_map(device_files::of_gpu)
                .chain(files.iter().filter_map(device_files::number_of))
                .collect();
            if self.settings.simulate_gpus.is_none()
                && cgroups.is_some_and(|cgroups| cgroups.filters_devices)
            {
                let mut all = device_files::of_all_gpus();
                all.extend(lock(&self.gpus).devices().iter().flat_map(device_files::of_gpu));
                all.extend(
                    machine
                        .nics
                        .iter()
                        .flat_map(|nic| &nic.rdma_files)
                        .filter_map(device_files::number_of),
                );
                launch.denied_devices = all.difference(&own).copied().collect();
            }
            let (is_pinned, denies_devices) =
                (launch.pin.is_some(), !launch.denied_devices.is_empty());
            launch
                .cgroup
                .iter_mut()
                .for_each(|cgroup| cgroup.keep_only_what_is_used(is_pinned, denies_devices));
        } else {
            launch.engine.clone_from(&machine.engine);
            launch
                .cgroup
                .take_if(|_| !machine.engine.as_ref().is_some_and(|engine| engine.takes_cgroup));
            launch.devices =
                gpus.iter().map(|gpu| format!("{}={}", cdi::KIND, gpu.uuid)).chain(files).collect();
            let own_files =
                [&self.identity.folder, &self.identity.file].into_iter().flat_map(fs::canonicalize);
            let volumes = settings.storage_class.iter().flat_map(|(_, folder)| {
                [storage_classes::volumes_in(folder), files::shared_root(folder)]
            });
            launch.protected =
                own_files.chain(volumes).map(|path| path.to_string_lossy().into_owned()).collect();
            launch.publish_address = match settings.publish_address {
                Some(IpAddr::V6(address)) => format!("[{address}]"),
                address => address.map(|address| address.to_string()).unwrap_or_default(),
            };
            let image_records = settings
                .image_records
                .clone()
                .unwrap_or_else(|| self.identity.folder.join("images"));
            launch.image_records =
                std::path::absolute(image_records)?.to_string_lossy().into_owned();
            launch.protected.push(launch.image_records.clone());
        }
        if firewall::is_wanted_by(&launch) && firewall::is_available() {
            let mut rules = Firewall::default();
            if !launch.is_on_node_network() {
                rules.node_addresses = self.known_node_addresses();
                rules.openings = settings.open_to_pods.iter().map(ToString::to_string).collect();
            }
            launch.firewall = Some(rules);
        }
        Ok(launch)
    }

    /// The scheduler has checked most of this, but the operator may have changed the agent's flags since.
    fn admit(&self, launch: &Launch, needs: &PodNeeds) -> anyhow::Result<()> {
        let (settings, spec, user) = (&self.settings, launch.spec(), launch.user());
        self.publish();
        if let Some(hindrance) = self.hindrances().first() {
            bail!("{}", hindrance.message);
        }
        let mut features = needs
            .features
            .iter()
            .map(String::as_str)
            .chain(launch.assignment.sharing.map(Sharing::feature));
        if let Some(feature) = features
            .find(|feature| !self.inventory.borrow().features.iter().any(|own| own == feature))
        {
            bail!("the node no longer has the feature {feature}");
        }
        if let Some(privilege) = privileges::first_lacking(&settings.allow, &needs.privileges) {
            bail!("the node no longer allows {privilege}");
        }
        let creator = &launch.assignment.creator;
        ensure!(
            !settings.refuses_untrusted() || settings.trusts(creator),
            PodsOwnFault::from(Refusal::untrusted(creator))
        );
        let may_be_anyone = launch.allowed.iter().any(|allowed| allowed == privileges::ANY_USER);
        let is_bound = if spec.image.is_empty() {
            settings.switches_user_for(creator)
        } else {
            spec.has_shared_storage() && !may_be_anyone
        };
        let groups = user
            .groups
            .iter()
            .copied()
            .chain([user.gid.unwrap_or(0)])
            .filter(|group| *group != COMMON_GROUP);
        let least = groups.chain([user.uid.unwrap_or(0)]).min().unwrap_or(0);
        ensure!(
            !is_bound || least >= settings.least_uid,
            PodsOwnFault(format!(
                "its user has the id {least}, and this node keeps those below {} for its system; an administrator can give the user another",
                settings.least_uid
            ))
        );
        Ok(())
    }

    fn add_networks_to(
        &self,
        launch: &mut Launch,
        needs: &PodNeeds,
        machine: &Machine,
        gpus: &[Device],
    ) -> anyhow::Result<()> {
        let places: Vec<_> = gpus.iter().map(|gpu| Place::of_address(&gpu.pci_address)).collect();
        let runs = lock(&self.runs);
        let is_held =
            |id: &str| runs.values().flat_map(|run| &run.launch.nics).any(|nic| nic.id() == id);
        for (resource, count) in needs
            .extended_resources
            .iter()
            .filter(|(name, _)| self.settings.nic.iter().any(|(own, _)| own == *name))
        {
            let mut free = machine
                .nics
                .iter()
                .filter(|nic| nic.resource == *resource && !is_held(nic.id()))
                .cloned()
                .collect();
            launch.nics.extend(
                nics::take_nearest(&mut free, *count, &places)
                    .with_context(|| format!("the node has too few of {resource}"))?,
            );
        }
        let mut unused: Vec<_> = launch.nics.iter().collect();
        for wanted in &needs.networks {
            let name = &wanted.name;
            let network = machine
                .networks
                .get(name)
                .with_context(|| format!("the node no longer has the network {name}"))?;
            let nic = network.resource.as_ref().map(|resource| {
                let place = unused.iter().position(|nic| nic.resource == *resource);
                place.map(|place| unused.remove(place)).ok_or_else(|| {
                    PodsOwnFault(format!(
                        "the network {name} takes a NIC; ask for one more {resource}"
                    ))
                })
            });
            let plugins = network.configurations(nic.transpose()?);
            launch.attachments.push(Attachment {
                network: name.clone(),
                interface: wanted.interface.clone(),
                plugins,
            });
        }
        Ok(())
    }

    /// The NUMA node that all of its GPUs are on, if it fits there beside the pods that are pinned already.
    fn pin(&self, needs: &PodNeeds, gpus: &[Device]) -> Option<Pin> {
        let node = gpus
            .first()?
            .numa_node
            .filter(|node| gpus.iter().all(|gpu| gpu.numa_node == Some(*node)))?;
        let NumaNode { cpus, memory_bytes } = NumaNode::read(node)
            .filter(|_| self.cgroups.as_ref().is_ok_and(|own| own.has("cpuset")))?;
        let runs = lock(&self.runs);
        let pinned =
            runs.values().filter(|run| run.launch.pin.as_ref().is_some_and(|pin| pin.node == node));
        let all: Vec<_> =
            pinned.filter_map(|run| run.launch.assignment.needs.as_ref()).chain([needs]).collect();
        let fits = all.iter().map(|own| own.cpu_millicores).sum::<u64>()
            <= cpus.len() as u64 * CORE
            && all.iter().map(|own| own.memory_bytes).sum::<u64>() <= memory_bytes;
        (fits && !cpus.is_empty()).then(|| Pin {
            cpus: cpus.iter().map(ToString::to_string).collect::<Vec<_>>().join(","),
            node,
        })
    }
}

/// For a gang that has asked for no NIC: the devices that are not handed out one by one. RoCE needs the node's network.
fn shared_rdma(launch: &Launch, machine: &Machine) -> Vec<String> {
    let is_due = launch.nics.is_empty()
        && launch.assignment.gang.as_ref().is_some_and(|gang| gang.most_pods > 1);
    let is_apart = launch.gang_on(GangNetwork::Overlay).is_some();
    let is_offered = |file: &String| machine.nics.iter().any(|nic| nic.rdma_files.contains(file));
    let usable = machine
        .fabric
        .rdma
        .iter()
        .filter(|(file, is_roce)| is_due && !(*is_roce && is_apart) && !is_offered(file));
    usable.map(|(file, _)| file.clone()).collect()
}
