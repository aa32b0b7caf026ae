//! Constructors for [`Refusal`], the error that a service returns to a client. Its message gives
//! the cause, and then the remedy.

use std::fmt;

use crate::{ErrorCode, Refusal, Violation};

/// Messages quote users' text and are kept in the log, so longer ones are truncated.
const MAX_MESSAGE_BYTES: usize = 2_000;

/// The field that a refusal names when an object has changed since the sender read it.
const EXPECTED_VERSIONS: &str = "expectedVersions";

impl Refusal {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        let mut message = message.into();
        if message.len() > MAX_MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
            message.push('…');
        }
        Self { code: code.into(), message, ..Self::default() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Invalid, message)
    }

    pub fn unauthenticated(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Unauthenticated, message)
    }

    /// Refuses an HTTP request that has no bearer token.
    pub fn token_required() -> Self {
        Self::unauthenticated(
            "send `Authorization: Bearer TOKEN`; `allot auth get-token` gives one",
        )
    }

    /// Refuses a user whose work would run as the owner of an `allot up`, when that owner has not
    /// trusted the user.
    pub fn untrusted(user: &str) -> Self {
        Self::forbidden(format!(
            "that would run as the owner of this `allot up`, with their files and every key of the \
             cluster; if they trust you with those, they can start it with \
             `allot up --trust {user}`"
        ))
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Forbidden, message)
    }

    pub fn busy(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Busy, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::NotFound, message)
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Conflict, message)
    }

    pub fn too_large(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::TooLarge, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Unavailable, message)
    }

    pub fn no_space(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::NoSpace, message)
    }

    /// Names the field at fault. Each further call prepends an enclosing field to the path.
    #[must_use]
    pub fn within(mut self, field: &str) -> Self {
        self.field = if self.field.is_empty() {
            field.to_owned()
        } else {
            format!("{field}.{}", self.field)
        };
        self.field.truncate(self.field.floor_char_boundary(MAX_MESSAGE_BYTES));
        self
    }

    /// Refuses a command whose object no longer has the version that the command expects.
    pub fn stale(message: impl Into<String>) -> Self {
        Self::conflict(message).within(EXPECTED_VERSIONS)
    }

    /// Whether reading the object again, and sending a command for its new version, may succeed.
    pub fn is_stale(&self) -> bool {
        self.code() == ErrorCode::Conflict && self.field == EXPECTED_VERSIONS
    }

    /// Whether sending the same request again may get another answer.
    pub fn is_transient(&self) -> bool {
        matches!(self.code(), ErrorCode::Busy | ErrorCode::Unavailable)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.field.is_empty() {
            write!(f, "{}: ", self.field)?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = if self.value.is_empty() { "not given" } else { &self.value };
        write!(
            f,
            "{} is {value}, against the rule {} of {}: {}",
            self.field, self.rule, self.source, self.message
        )
    }
}
