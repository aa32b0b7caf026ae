//! One value in a table or a CSV file.
//!
//! Text may come from other users. It is escaped so that it cannot send control sequences to a
//! terminal, or run as a formula in a spreadsheet.

pub use allot_bus_schemas::text::printable;
use allot_bus_schemas::{Phase, Word, text, units};
use chrono::{DateTime, Local};
use comfy_table::Color;

pub enum Cell {
    Text(String),
    Number(f64),
    /// Milliseconds since the Unix epoch. Tables show local time, and CSV shows UTC.
    Time(i64),
    Phase(Phase),
    Empty,
}

impl Cell {
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Empty) || matches!(self, Self::Text(text) if text.is_empty())
    }

    pub fn yes_or_no(yes: bool) -> Self {
        if yes { "yes" } else { "no" }.into()
    }

    /// Joins the items with commas.
    pub fn joined(items: impl IntoIterator<Item = impl ToString>) -> Self {
        let texts: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
        texts.join(", ").into()
    }

    /// Shows "yes" or nothing, for a property that is only worth mentioning when it holds.
    pub fn yes_or_empty(yes: bool) -> Self {
        if yes { "yes".into() } else { Self::Empty }
    }

    pub(super) fn for_table(&self) -> comfy_table::Cell {
        let cell = comfy_table::Cell::new(match self {
            _ if self.is_empty() => "-".to_owned(),
            Self::Text(text) => printable(text),
            Self::Number(number) => units::format_decimal(*number),
            Self::Time(time) => {
                let time = DateTime::from_timestamp_millis(*time).unwrap_or_default();
                time.with_timezone(&Local).format("%Y-%m-%d %H:%M:%S").to_string()
            }
            other => other.for_csv(),
        });
        match self {
            Self::Phase(Phase::Running | Phase::Completed) => cell.fg(Color::Green),
            Self::Phase(Phase::Pending | Phase::Initializing | Phase::Degraded) => {
                cell.fg(Color::Yellow)
            }
            Self::Phase(Phase::Failed) => cell.fg(Color::Red),
            _ => cell,
        }
    }

    pub(super) fn for_csv(&self) -> String {
        match self {
            Self::Text(text) => text::for_spreadsheet(text),
            Self::Number(number) => number.to_string(),
            Self::Time(time) => units::format_time(*time),
            Self::Phase(phase) => phase.word().to_owned(),
            Self::Empty => String::new(),
        }
    }
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&String> for Cell {
    fn from(text: &String) -> Self {
        Self::Text(text.clone())
    }
}

impl From<&str> for Cell {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<f64> for Cell {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl From<u64> for Cell {
    fn from(number: u64) -> Self {
        Self::Number(number as f64)
    }
}

impl From<u32> for Cell {
    fn from(number: u32) -> Self {
        Self::Number(number.into())
    }
}

impl From<i32> for Cell {
    fn from(number: i32) -> Self {
        Self::Number(number.into())
    }
}

impl<T: Into<Self>> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Empty, Into::into)
    }
}
