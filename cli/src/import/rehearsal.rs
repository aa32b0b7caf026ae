//! A cluster in memory, to which the importer applies each manifest as `allot apply` would.

use allot_bus_schemas::{ActionResult, ActorType, Command, Refusal};
use allot_compat_runai::import::Rehearsal;
use allot_domain::{Context, State, Transaction, access::Sender, begin_log, check_form, decide};

pub struct InMemoryCluster {
    state: State,
    admin: Sender,
}

impl InMemoryCluster {
    /// Makes the state of a new installation, whose only user is its administrator.
    pub fn new() -> Result<Self, Refusal> {
        let mut transaction = Transaction::by(ActorType::Control, State::default(), 0);
        begin_log(&mut transaction, "")?;
        let state = transaction.state;
        let admin_id = state.access.members.keys().next().map_or(0, |id| id.0);
        Ok(Self { state, admin: Sender::new(ActorType::User, admin_id) })
    }

    /// Returns the state that applying a manifest would lead to, and the manifest's result.
    fn decide(&self, yaml: &str) -> Result<(State, ActionResult), Refusal> {
        let mut command = Command::default();
        for manifest in allot_manifests::read(yaml.as_bytes()).map_err(|problem| problem.refusal)? {
            check_form(&manifest.action)?;
            command.cluster = manifest.cluster;
            command.actions.push(manifest.action);
        }
        let decision = decide(&self.state, &command, Context::unsealed(0, self.admin.clone()))?;
        let result = decision.results.into_iter().next().unwrap_or_default();
        Ok((decision.transaction.state, result))
    }
}

impl Rehearsal for InMemoryCluster {
    fn check(&self, yaml: &str) -> Result<(), Refusal> {
        self.decide(yaml)?;
        Ok(())
    }

    fn apply(&mut self, yaml: &str) -> Result<ActionResult, Refusal> {
        let (state, result) = self.decide(yaml)?;
        self.state = state;
        Ok(result)
    }
}
