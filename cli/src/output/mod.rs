//! The one layer through which answers are printed: as a table, JSON, YAML or CSV.

mod cell;
mod results;

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    sync::{Mutex, PoisonError},
};

pub use cell::{Cell, printable};
use comfy_table::{Attribute, ColumnConstraint, Table, Width, presets};
use serde::Serialize;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
    Yaml,
    Csv,
}

/// The format and the rows of what this process has printed as CSV, or written to a file.
static EXPORTED: Mutex<Option<(&str, u64)>> = Mutex::new(None);

pub fn exported() -> Option<(&'static str, u64)> {
    *EXPORTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Something that can be shown in a table, as well as serialized.
pub trait Rows: Serialize {
    /// In camel case, as CSV prints them.
    const COLUMNS: &[&str];

    fn rows(&self) -> Vec<Vec<Cell>>;
}

#[derive(Clone, Copy)]
pub struct Output {
    pub format: Format,
}

impl Output {
    pub fn new(format: Format) -> Self {
        Self { format }
    }

    pub fn is_table(self) -> bool {
        self.format == Format::Table
    }

    pub fn list<T: Rows>(self, items: &[T]) -> anyhow::Result<()> {
        let mut stream = self.stream();
        stream.print(items)?;
        stream.finish()
    }

    /// `for_people` is what stands in for the table.
    pub fn one<T: Rows>(self, item: &T, for_people: impl FnOnce() -> String) -> anyhow::Result<()> {
        match self.format {
            Format::Table => Ok(say(&for_people())?),
            Format::Csv => self.list(std::slice::from_ref(item)),
            Format::Json => Ok(say(&serde_json::to_string_pretty(item)?)?),
            Format::Yaml => Ok(say(allot_documents::to_yaml(item)?.trim_end())?),
        }
    }

    /// For a list that is printed page by page.
    pub fn stream(self) -> Stream {
        Stream { format: self.format, file: None, printed: 0, headed: false, widths: Vec::new() }
    }
}

pub struct Stream {
    format: Format,
    /// Instead of standard output.
    pub file: Option<File>,
    printed: usize,
    headed: bool,
    /// Columns never narrow, so later pages line up with earlier ones.
    widths: Vec<u16>,
}

impl Stream {
    pub fn print<T: Rows>(&mut self, items: &[T]) -> anyhow::Result<()> {
        let mut text = Vec::new();
        let head = !std::mem::replace(&mut self.headed, true);
        match self.format {
            Format::Json => {
                for (place, item) in items.iter().enumerate() {
                    text.extend(if self.printed + place == 0 { b"[\n" } else { b",\n" });
                    serde_json::to_writer(&mut text, item)?;
                }
            }
            Format::Yaml if !items.is_empty() => {
                text = allot_documents::to_yaml(&items)?.into_bytes()
            }
            Format::Csv => {
                let mut writer = csv::Writer::from_writer(&mut text);
                if head {
                    writer.write_record(T::COLUMNS)?;
                }
                items
                    .iter()
                    .flat_map(T::rows)
                    .try_for_each(|row| writer.write_record(row.iter().map(Cell::for_csv)))?;
                writer.flush()?;
            }
            Format::Table if head || !items.is_empty() => {
                let columns = if head { T::COLUMNS } else { &[] };
                writeln!(
                    text,
                    "{}",
                    render(columns, items.iter().flat_map(T::rows), &mut self.widths)
                )?;
            }
            Format::Yaml | Format::Table => {}
        }
        self.printed += items.len();
        if self.format == Format::Csv || self.file.is_some() {
            let format = if self.format == Format::Csv { "csv" } else { "json" };
            EXPORTED.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert((format, 0)).1 +=
                items.len() as u64;
        }
        self.write(&text)
    }

    fn write(&mut self, text: &[u8]) -> anyhow::Result<()> {
        let mut stdout = io::stdout().lock();
        let sink: &mut dyn Write =
            self.file.as_mut().map_or(&mut stdout as &mut dyn Write, |file| file);
        Ok(sink.write_all(text).and_then(|()| sink.flush())?)
    }

    pub fn finish(mut self) -> anyhow::Result<()> {
        match self.format {
            Format::Json | Format::Yaml if self.printed == 0 => self.write(b"[]\n"),
            Format::Json => self.write(b"\n]\n"),
            _ => Ok(()),
        }
    }
}

pub fn table<T: Rows>(items: &[T]) -> String {
    render(T::COLUMNS, items.iter().flat_map(T::rows), &mut Vec::new())
}

/// Without rows, it has every column.
pub fn without_empty_columns(columns: &[&str], rows: Vec<Vec<Cell>>) -> String {
    fn keep<T>(all: impl IntoIterator<Item = T>, kept: &[bool]) -> Vec<T> {
        all.into_iter().zip(kept).filter_map(|(own, is_kept)| is_kept.then_some(own)).collect()
    }
    let kept: Vec<_> = (0..columns.len())
        .map(|place| rows.is_empty() || rows.iter().any(|row| !row[place].is_empty()))
        .collect();
    render(
        &keep(columns.iter().copied(), &kept),
        rows.into_iter().map(|row| keep(row, &kept)),
        &mut Vec::new(),
    )
}

/// Labelled lines, for describing one object. Empty values are left out.
pub fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, Cell)>) -> String {
    let stated = facts.into_iter().filter(|(_, value)| !value.is_empty());
    render(
        &[],
        stated.map(|(label, value)| vec![format!("{label}:").into(), value]),
        &mut Vec::new(),
    )
}

pub fn render(
    columns: &[&str],
    rows: impl Iterator<Item = Vec<Cell>>,
    widths: &mut Vec<u16>,
) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    if !io::stdout().is_terminal() || std::env::var_os("NO_COLOR").is_some() {
        table.force_no_tty();
    }
    if !columns.is_empty() {
        table.set_header(
            columns
                .iter()
                .map(|name| comfy_table::Cell::new(heading(name)).add_attribute(Attribute::Bold)),
        );
    }
    table.add_rows(rows.map(|row| row.iter().map(Cell::for_table).collect::<Vec<_>>()));

    const GAP: u16 = 2;
    let needed = table.column_max_content_widths();
    widths.resize(needed.len().max(widths.len()), 0);
    for ((column, width), needed) in table.column_iter_mut().zip(widths).zip(needed) {
        *width = needed.max(*width);
        column.set_padding((0, GAP)).set_constraint(ColumnConstraint::LowerBoundary(Width::Fixed(
            width.saturating_add(GAP),
        )));
    }
    table.trim_fmt()
}

fn heading(column: &str) -> String {
    column
        .chars()
        .flat_map(|c| c.is_uppercase().then_some(' ').into_iter().chain(c.to_uppercase()))
        .collect()
}

/// Unlike `println!`, it does not panic when nobody is reading any more.
pub fn say(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// For what is not the answer, so that the answer can be piped.
pub fn note(text: &str) {
    writeln!(io::stderr(), "{}", printable(text)).ok();
}

/// A value on one line, without quotes or outer brackets.
pub fn in_brief(value: &impl Serialize) -> String {
    use serde_json::Value;
    fn write(value: &Value, is_outermost: bool) -> String {
        let (parts, [open, close]): (Vec<_>, _) = match value {
            Value::Object(all) => (
                all.iter().map(|(key, own)| format!("{key}: {}", write(own, false))).collect(),
                ["{", "}"],
            ),
            Value::Array(all) => (all.iter().map(|own| write(own, false)).collect(), ["[", "]"]),
            plain => return plain.as_str().map_or_else(|| plain.to_string(), str::to_owned),
        };
        if is_outermost { parts.join(", ") } else { format!("{open}{}{close}", parts.join(", ")) }
    }
    write(&serde_json::to_value(value).unwrap_or_default(), true)
}
