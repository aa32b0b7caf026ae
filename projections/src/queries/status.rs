//! The parts of the cluster that are up, and what is wrong with them.

use std::collections::BTreeSet;

use allot_bus_schemas::{Answer, Component, ComponentKind, Status};
use allot_domain::access::Noun;

use super::{Caller, Sources, as_of};

impl Sources {
    pub(super) fn status(&self, caller: &Caller) -> Answer {
        let Caller { present, grants, servers, .. } = caller;
        let (announced_servers, services): (Vec<_>, Vec<_>) = self
            .roster
            .components()
            .into_iter()
            .partition(|component| component.kind() == ComponentKind::Bus);
        let mut components = self.bus_components(announced_servers, servers);
        components.extend(services);
        // Everyone may know the gateway's URL, so it is read before hidden components are removed.
        let url = components.iter().find_map(|component| component.url.clone());
        components.retain(|component| match &component.cluster {
            Some(cluster) => present
                .find_cluster(cluster)
                .is_ok_and(|id| grants.reads(Noun::Nodes, present, id.0)),
            None => grants.reads(Noun::Cluster, present, 0),
        });
        let warnings: BTreeSet<_> =
            components.iter().flat_map(|component| component.warnings.clone()).collect();
        let status = Status {
            position: present.head.position,
            url,
            components,
            sealing_key: present.access.sealing_key.to_string(),
            log_version: present.log_version,
            warnings: warnings.into_iter().collect(),
            last_recovery: present.last_recovery,
        };
        Answer { status: Some(status), ..as_of(&present.head) }
    }

    /// Lists the bus's servers. `names` has the NATS servers that hold the log and are up, with
    /// their leader first.
    fn bus_components(&self, announced: Vec<Component>, names: &[String]) -> Vec<Component> {
        let connected = [self.bus.internal.server_info().server_name];
        let names = if names.is_empty() { &connected[..] } else { names };
        let mut components = announced;
        // Only `allot up` announces its servers.
        if components.is_empty() {
            let bus = Component { kind: ComponentKind::Bus.into(), ..Component::default() };
            components =
                names.iter().map(|name| Component { name: name.clone(), ..bus.clone() }).collect();
        }
        let servers = self.bus.servers();
        for component in &mut components {
            component.leader = component.name == names[0];
            let server = servers.iter().find(|server| server.name == component.name);
            component.version = server.map(|server| server.version.clone());
        }
        components
    }
}
