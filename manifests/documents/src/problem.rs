//! The error that reading a document can end in.

use std::fmt;

use allot_bus_schemas::Refusal;

/// What is wrong with a file, and where.
#[derive(Debug)]
pub struct Problem {
    /// Counted from 1. It is `None` if the problem concerns the whole file.
    pub line: Option<u32>,
    pub refusal: Refusal,
}

impl Problem {
    pub fn invalid(line: u32, message: impl Into<String>) -> Self {
        Self { line: Some(line), refusal: Refusal::invalid(message) }
    }

    pub fn too_large(line: u32, message: impl Into<String>) -> Self {
        Self { line: Some(line), refusal: Refusal::too_large(message) }
    }

    /// Says which field is at fault. Called again, it puts the outer field in front.
    #[must_use]
    pub fn within(self, field: &str) -> Self {
        Self { refusal: self.refusal.within(field), ..self }
    }

    /// Sets the line, unless a more exact one is already known.
    pub(crate) fn or_at(self, line: u32) -> Self {
        Self { line: self.line.or(Some(line)), ..self }
    }

    /// Makes a refusal whose message starts with the file, the line and the field.
    pub fn in_file(self, file: &str) -> Refusal {
        let message = match self.line {
            Some(line) => format!("{file}, line {line}: {}", self.refusal),
            None => format!("{file}: {}", self.refusal),
        };
        let located = Refusal::new(self.refusal.code(), message);
        Refusal { violations: self.refusal.violations, ..located }
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        Self { line: None, refusal }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.refusal.fmt(f)
    }
}

impl std::error::Error for Problem {}

impl serde::de::Error for Problem {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Refusal::invalid(message.to_string()).into()
    }

    fn missing_field(field: &'static str) -> Self {
        Self::custom(format!("the field {field:?} is missing; add it"))
    }
}
