//! What the writer of the log can be asked to do.

use allot_bus_schemas::{Actor, Command, Origin, Refusal, Sealed, change::Kind};
use allot_domain::access::sign_in::{Denial, ProviderClaims, VerifiedSignIn};

pub enum Request {
    /// A user's or an agent's command. `command` is an error if the payload could not be decoded.
    Client { login: String, command: Result<Command, Refusal>, trace_parent: Option<String> },
    /// A command from the control service itself, such as housekeeping or autoscaling.
    Internal(Command),
    /// The outcome of a sign-in or a renewal, whose proof has been checked.
    Auth { origin: Origin, admission: Box<Admission> },
    /// An event that a projections service reports for the audit trail.
    AuditReport { actor: Actor, origin: Option<Origin>, kind: Box<Kind> },
}

pub enum Admission {
    /// The holder of this new login, a public key, has proved who they are.
    SignIn { login: String, proven: VerifiedSignIn },
    /// The identity provider has confirmed a session again.
    Recheck { login: String, vouched: Box<ProviderClaims> },
    /// The identity provider has rotated a session's refresh token, but the recheck then failed.
    Rotated { login: String, refresh_token: Sealed },
    /// The proof was not accepted. If `session` names a login, that session ends.
    Denied { denial: Box<Denial>, session: Option<String> },
}
