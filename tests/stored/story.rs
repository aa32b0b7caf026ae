//! Tells a log's story: for each commit, which facts about the state it changes or removes.
//!
//! The story is compared with a snapshot. Its facts are only what users can see, so that the
//! state's internal structure is free to change.

use std::collections::BTreeMap;

use allot_bus_schemas::{Asset, Sealed, Word};
use allot_domain::{State, secrets};
use allot_projections::views;
use allot_scheduler::Engine;
use serde_json::json;

/// Returns a line for each change, as `POSITION KIND ID: FACT`.
pub fn tell(commits: &[Vec<u8>]) -> String {
    let mut state = State::default();
    let mut before = BTreeMap::new();
    let mut lines = Vec::new();
    for commit in commits {
        super::apply(&mut state, commit);
        let position = state.head.position;
        let Facts(after) = Facts::of(&state);
        for (object, fact) in &after {
            if before.get(object) != Some(fact) {
                lines.push(format!("{position} {object}: {fact}"));
            }
        }
        for object in before.keys() {
            if !after.contains_key(object) {
                lines.push(format!("{position} {object}: gone"));
            }
        }
        before = after;
    }
    lines.join("\n")
}

/// One line about each object, under the key `KIND ID`.
#[derive(Default)]
struct Facts(BTreeMap<String, String>);

impl Facts {
    fn of(state: &State) -> Self {
        let mut facts = Self::default();
        let log = format!(
            "version {} incarnation {} epoch {}",
            state.log_version, state.incarnation, state.head.epoch
        );
        facts.add("log", 0, log);
        facts.add_workloads(state);
        facts.add_nodes(state);
        facts.add_organization(state);
        facts.add_access(state);
        for (_, id, _, Sealed { sender, recipient, .. }) in secrets::live(state) {
            facts.add("secret of", id, format!("{sender:.8} for {recipient:.8}"));
        }
        facts
    }

    fn add(&mut self, kind: &str, id: u64, fact: impl ToString) {
        self.0.insert(format!("{kind} {id}"), fact.to_string());
    }

    fn add_workloads(&mut self, state: &State) {
        let mut engine = Engine::new(state.clone());
        let explainer = engine.explainer(state.head.time);
        for (id, workload) in &state.workloads {
            let view = views::workload(&explainer, workload);
            let pods = view.pods.iter().map(|pod| {
                format!(
                    "{}#{} {} {} {}",
                    pod.node,
                    pod.attempt,
                    pod.gpus.len(),
                    pod.phase().word(),
                    pod.readiness().word()
                )
            });
            let fact = format!(
                "{}/{} {} held {} preemptions {} retries {} exit {:?} {:?} room {} reserved {}",
                view.project,
                view.name,
                view.phase().word(),
                view.gpus_held,
                view.preemptions,
                view.retries,
                view.exit_code,
                pods.collect::<Vec<_>>(),
                workload.held_placement.is_some(),
                workload.reservation.is_some()
            );
            self.add("workload", id.0, fact);
        }
    }

    fn add_nodes(&mut self, state: &State) {
        for (id, node) in &state.nodes {
            let pool = state.pool_name(node.pool);
            let usable_gpus =
                node.inventory.gpus.iter().filter(|gpu| gpu.withheld.is_none()).count();
            let status =
                format!("ready {} cordoned {} gpus {usable_gpus}", node.ready, node.cordoned);
            let taints = json!(node.taints);
            let fact = format!("{} in {pool} {status} {:?} {taints}", node.name, node.set_labels);
            self.add("node", id.0, fact);
        }
    }

    fn add_organization(&mut self, state: &State) {
        for (id, cluster) in &state.clusters {
            self.add("cluster", id.0, json!(cluster));
        }
        for (id, department) in &state.departments {
            self.add("department", id.0, json!(department));
        }
        for (id, project) in &state.projects {
            self.add("project", id.0, json!(project));
        }
        for (id, pool) in &state.pools {
            self.add("pool", id.0, json!(pool));
        }
        for (id, topology) in &state.topologies {
            self.add("topology", id.0, json!(topology));
        }
        for (id, asset) in &state.assets {
            self.add("asset", *id, json!(Asset { sealed: None, ..Asset::clone(asset) }));
        }
    }

    fn add_access(&mut self, state: &State) {
        let access = &state.access;
        self.add("settings", 0, json!(access.settings));
        for (id, member) in &access.members {
            let subject = json!(member.subject);
            let has_secret = member.secret.is_some();
            let logins = access.logins_of(id.0).count();
            let claims = json!(member.claims);
            let fact = format!("{subject} secret {has_secret} logins {logins} {claims}");
            self.add("subject", id.0, fact);
        }
        for (id, role) in &access.roles {
            self.add("role", *id, json!(role));
        }
        for (id, rule) in &access.rules {
            self.add("rule", *id, json!(rule));
        }
        for (id, key) in &access.keys {
            self.add("key", *id, json!(key.key.name));
        }
        for (id, token) in &access.join_tokens {
            self.add("join token", *id, json!(token.uses));
        }
        if let Some(provider) = &access.provider {
            self.add("provider", provider.id, json!(provider.settings));
        }
    }
}
