//! What can be wrong with a spec.

use allot_bus_schemas::Refusal;

use crate::within::Within;

/// A reason to refuse a spec. Both variants reach the user as an ordinary refusal. They differ only
/// while a spec is checked before its assets and policies have been applied.
#[derive(Debug)]
pub(crate) enum Fault {
    /// The spec is wrong, whatever is added to it.
    Invalid(Refusal),
    /// The spec lacks something that an asset or a policy's default could still supply.
    Incomplete(Refusal),
}

impl Fault {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Invalid(Refusal::invalid(message))
    }

    pub fn incomplete(message: impl Into<String>) -> Self {
        Self::Incomplete(Refusal::invalid(message))
    }

    pub fn within(self, field: &str) -> Self {
        match self {
            Self::Invalid(refusal) => Self::Invalid(refusal.within(field)),
            Self::Incomplete(refusal) => Self::Incomplete(refusal.within(field)),
        }
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        Self::Invalid(refusal)
    }
}

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Invalid(refusal) | Fault::Incomplete(refusal) => refusal,
        }
    }
}

impl<T> Within for Result<T, Fault> {
    fn within(self, field: &str) -> Self {
        self.map_err(|fault| fault.within(field))
    }
}

/// Fails with [`Fault::Invalid`] in the given field.
pub(super) fn invalid<T>(field: &str, message: impl Into<String>) -> Result<T, Fault> {
    Err(Fault::invalid(message).within(field))
}

/// Fails with [`Fault::Incomplete`] in the given field.
pub(super) fn incomplete<T>(field: &str, message: impl Into<String>) -> Result<T, Fault> {
    Err(Fault::incomplete(message).within(field))
}

/// Accepts the result of a check if it succeeded, or stopped only because something is missing.
pub(super) fn allow_incomplete<T>(checked: Result<T, Fault>) -> Result<(), Refusal> {
    match checked {
        Ok(_) | Err(Fault::Incomplete(_)) => Ok(()),
        Err(Fault::Invalid(refusal)) => Err(refusal),
    }
}
