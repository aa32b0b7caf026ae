//! Lays out tables and labelled values as text for people.

use std::io::{self, IsTerminal};

use comfy_table::{Attribute, ColumnConstraint, Table, Width, presets};
use serde::Serialize;
use serde_json::Value;

use super::Cell;

/// The number of spaces between two columns.
const COLUMN_GAP: u16 = 2;

/// A value that can be shown as rows of a table or a CSV file, as well as serialized.
pub trait Rows: Serialize {
    /// The column names in camel case. CSV prints them as they are, and tables in capitals.
    const COLUMNS: &[&str];

    fn rows(&self) -> Vec<Vec<Cell>>;
}

pub fn table<T: Rows>(items: &[T]) -> String {
    custom_table(T::COLUMNS, items.iter().flat_map(T::rows))
}

/// Renders rows that belong to no [`Rows`] type. With no `columns`, there is no header.
pub fn custom_table(columns: &[&str], rows: impl IntoIterator<Item = Vec<Cell>>) -> String {
    render_table(columns, rows, &mut Vec::new())
}

/// Renders a table without the columns that are empty in every row. A table with no rows keeps all
/// of its columns.
pub fn table_without_empty_columns(columns: &[&str], mut rows: Vec<Vec<Cell>>) -> String {
    let mut columns = columns.to_vec();
    for index in (0..columns.len()).rev() {
        if !rows.is_empty() && rows.iter().all(|row| row[index].is_empty()) {
            columns.remove(index);
            for row in &mut rows {
                row.remove(index);
            }
        }
    }
    custom_table(&columns, rows)
}

/// Renders a `Label: value` line for each value that is not empty.
pub fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, Cell)>) -> String {
    let rows = facts
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(label, value)| vec![format!("{label}:").into(), value]);
    custom_table(&[], rows)
}

/// Renders a table whose columns are at least `min_widths` wide, and updates `min_widths` to the
/// widths that it used.
pub(super) fn render_table(
    columns: &[&str],
    rows: impl IntoIterator<Item = Vec<Cell>>,
    min_widths: &mut Vec<u16>,
) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    if !io::stdout().is_terminal() || std::env::var_os("NO_COLOR").is_some() {
        table.force_no_tty();
    }
    if !columns.is_empty() {
        table.set_header(columns.iter().copied().map(header_cell));
    }
    for row in rows {
        table.add_row(row.iter().map(Cell::for_table));
    }

    let content_widths = table.column_max_content_widths();
    min_widths.resize(content_widths.len().max(min_widths.len()), 0);
    for (index, column) in table.column_iter_mut().enumerate() {
        min_widths[index] = min_widths[index].max(content_widths[index]);
        let width = Width::Fixed(min_widths[index].saturating_add(COLUMN_GAP));
        column.set_padding((0, COLUMN_GAP)).set_constraint(ColumnConstraint::LowerBoundary(width));
    }
    table.trim_fmt()
}

/// Turns `gpuQuota` into a bold `GPU QUOTA`.
fn header_cell(column: &str) -> comfy_table::Cell {
    let mut heading = String::new();
    for character in column.chars() {
        if character.is_uppercase() {
            heading.push(' ');
        }
        heading.extend(character.to_uppercase());
    }
    comfy_table::Cell::new(heading).add_attribute(Attribute::Bold)
}

/// Renders a value on one line like YAML's flow style, but without quotes or outer brackets.
pub fn in_brief(value: &impl Serialize) -> String {
    // Only a map whose keys are not strings fails to convert, and no view has one.
    without_brackets(&serde_json::to_value(value).unwrap_or_default())
}

fn without_brackets(value: &Value) -> String {
    let parts: Vec<_> = match value {
        Value::Object(fields) => {
            fields.iter().map(|(key, field)| format!("{key}: {}", with_brackets(field))).collect()
        }
        Value::Array(items) => items.iter().map(with_brackets).collect(),
        Value::String(text) => return text.clone(),
        scalar => return scalar.to_string(),
    };
    parts.join(", ")
}

fn with_brackets(value: &Value) -> String {
    let contents = without_brackets(value);
    match value {
        Value::Object(_) => format!("{{{contents}}}"),
        Value::Array(_) => format!("[{contents}]"),
        _ => contents,
    }
}
