//! Recording the outcome of a sign-in or a renewal.

use allot_bus_schemas::{Actor, Origin, Refusal, change::Kind};
use allot_domain::access::{Sender, sign_in};

use super::{Admission, Writer};
use crate::pending_commit::PendingCommit;

impl Writer {
    pub(super) fn admit(
        &mut self,
        origin: Origin,
        admission: Admission,
        pending: &mut PendingCommit,
    ) -> Result<(), Refusal> {
        let mut tx = self.begin(Actor::default(), Some(origin.clone()));
        let mut session_to_end = None;
        let outcome = match admission {
            Admission::SignIn { login, proven } => sign_in::sign_in(&mut tx, &login, proven),
            Admission::Recheck { login, vouched } => {
                session_to_end = Some(login.clone());
                sign_in::recheck(&mut tx, &login, *vouched)
            }
            Admission::Rotated { login, refresh_token } => {
                sign_in::keep_refresh_token(&mut tx, &login, refresh_token)
            }
            Admission::Denied { denial, session } => {
                session_to_end = session;
                Err(denial)
            }
        };
        let Err(denial) = outcome else {
            pending.add(self.engine.accept(tx));
            return Ok(());
        };

        // A denial has no `failure` if the user was not at fault, as in an outage of the identity
        // provider. Nothing is recorded then.
        let Some(failure) = denial.failure else { return Err(denial.refusal) };
        if self.sign_in_failures.admit(failure.target, &origin.address, self.time) {
            let tx = self.begin(Actor::default(), Some(origin));
            self.record(tx, Kind::SignInFailed(failure), pending);
        }
        if let Some(login) = session_to_end {
            let mut tx = self.begin(Sender::CONTROL.actor, None);
            sign_in::end_rejected_session(&mut tx, &login)?;
            pending.add(self.engine.accept(tx));
        }
        Err(denial.refusal)
    }
}
