//! A log's story: what each of its commits makes true of the state, and what stops being true.
//!
//! It names only what users can see, so that the state's own shape may change.

use std::collections::BTreeMap;

use allot_bus_schemas::{Asset, Sealed, Word};
use allot_domain::{State, secrets};
use allot_projections::views;
use allot_scheduler::Engine;
use serde_json::json;

pub fn tell(commits: &[Vec<u8>]) -> String {
    let (mut state, mut before, mut lines) = (State::default(), BTreeMap::new(), Vec::new());
    for commit in commits {
        super::apply(&mut state, commit);
        let (position, after) = (state.head.position, facts(&state));
        let changed = after.iter().filter(|(subject, fact)| before.get(*subject) != Some(*fact));
        lines.extend(changed.map(|(subject, fact)| format!("{position} {subject}: {fact}")));
        lines.extend(
            before
                .keys()
                .filter(|own| !after.contains_key(*own))
                .map(|own| format!("{position} {own}: gone")),
        );
        before = after;
    }
    lines.join("\n")
}

/// By what they are about.
fn facts(state: &State) -> BTreeMap<String, String> {
    let (access, mut facts) = (&state.access, BTreeMap::new());
    let mut add = |kind: &str, id: u64, fact: String| facts.insert(format!("{kind} {id}"), fact);
    add(
        "log",
        0,
        format!(
            "version {} incarnation {} epoch {}",
            state.log_version, state.incarnation, state.head.epoch
        ),
    );
    add("settings", 0, json!(access.settings).to_string());

    let mut engine = Engine::new(state.clone());
    let explainer = engine.explainer(state.head.time);
    for (id, workload) in &state.workloads {
        let own = views::workload(&explainer, workload);
        let pods = own.pods.iter().map(|pod| {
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
            own.project,
            own.name,
            own.phase().word(),
            own.gpus_held,
            own.preemptions,
            own.retries,
            own.exit_code,
            pods.collect::<Vec<_>>(),
            workload.room.is_some(),
            workload.reservation.is_some()
        );
        add("workload", id.0, fact);
    }
    for (id, node) in &state.nodes {
        let (pool, usable) = (
            state.pool_name(node.pool),
            node.inventory.gpus.iter().filter(|gpu| gpu.withheld.is_none()),
        );
        let standing =
            format!("ready {} cordoned {} gpus {}", node.ready, node.cordoned, usable.count());
        add(
            "node",
            id.0,
            format!(
                "{} in {pool} {standing} {:?} {}",
                node.name,
                node.set_labels,
                json!(node.taints)
            ),
        );
    }
    for (id, member) in &access.members {
        let (logins, claims) = (access.logins_of(id.0).count(), json!(member.claims));
        add(
            "subject",
            id.0,
            format!(
                "{} secret {} logins {logins} {claims}",
                json!(member.subject),
                member.secret.is_some()
            ),
        );
    }
    let objects = [
        ("cluster", state.clusters.iter().map(|(id, own)| (id.0, json!(own))).collect::<Vec<_>>()),
        ("department", state.departments.iter().map(|(id, own)| (id.0, json!(own))).collect()),
        ("project", state.projects.iter().map(|(id, own)| (id.0, json!(own))).collect()),
        ("pool", state.pools.iter().map(|(id, own)| (id.0, json!(own))).collect()),
        ("topology", state.topologies.iter().map(|(id, own)| (id.0, json!(own))).collect()),
        (
            "asset",
            state
                .assets
                .iter()
                .map(|(id, own)| (*id, json!(Asset { sealed: None, ..Asset::clone(own) })))
                .collect(),
        ),
        ("role", access.roles.iter().map(|(id, own)| (*id, json!(own))).collect()),
        ("rule", access.rules.iter().map(|(id, own)| (*id, json!(own))).collect()),
        ("key", access.keys.iter().map(|(id, own)| (*id, json!(own.key.name))).collect()),
        ("join token", access.join_tokens.iter().map(|(id, own)| (*id, json!(own.uses))).collect()),
        ("provider", access.provider.iter().map(|own| (own.id, json!(own.settings))).collect()),
    ];
    for (kind, all) in objects {
        all.into_iter().for_each(|(id, fact)| drop(add(kind, id, fact.to_string())));
    }
    for (_, id, _, Sealed { sender, recipient, .. }) in secrets::live(state) {
        add("secret of", id, format!("{sender:.8} for {recipient:.8}"));
    }
    facts
}
