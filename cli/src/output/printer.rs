//! Prints single objects and lists in the format that `--output` selects.

use std::{
    fs::File,
    io::{self, Write},
    sync::{Mutex, PoisonError},
};

use super::{Cell, Rows, say, text::render_table};

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
    Yaml,
    Csv,
}

/// What this process has printed as CSV or written to a file. The audit history records both as
/// exports.
#[derive(Clone, Copy)]
pub struct Exported {
    pub format: &'static str,
    pub rows: u64,
}

static EXPORTED: Mutex<Option<Exported>> = Mutex::new(None);

pub fn exported() -> Option<Exported> {
    *EXPORTED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn count_exported(format: &'static str, rows: usize) {
    let mut exported = EXPORTED.lock().unwrap_or_else(PoisonError::into_inner);
    exported.get_or_insert(Exported { format, rows: 0 }).rows += rows as u64;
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

    /// Prints one object. In the table format, it prints the result of `as_text` instead.
    pub fn one<T: Rows>(self, item: &T, as_text: impl FnOnce() -> String) -> anyhow::Result<()> {
        match self.format {
            Format::Table => say(&as_text())?,
            Format::Csv => self.list(std::slice::from_ref(item))?,
            Format::Json => say(&serde_json::to_string_pretty(item)?)?,
            Format::Yaml => say(allot_documents::to_yaml(item)?.trim_end())?,
        }
        Ok(())
    }

    /// Starts a list that is printed page by page.
    pub fn stream(self) -> Stream {
        Stream {
            format: self.format,
            file: None,
            items_printed: 0,
            is_first_page: true,
            column_widths: Vec::new(),
        }
    }
}

pub struct Stream {
    format: Format,
    /// When this is set, the list goes to the file instead of standard output.
    pub file: Option<File>,
    items_printed: usize,
    is_first_page: bool,
    /// The widest that each column has been, so that later pages line up with earlier ones.
    column_widths: Vec<u16>,
}

impl Stream {
    pub fn print<T: Rows>(&mut self, items: &[T]) -> anyhow::Result<()> {
        let mut text = Vec::new();
        match self.format {
            Format::Json => {
                for (index, item) in items.iter().enumerate() {
                    let is_first_item = self.items_printed + index == 0;
                    text.extend(if is_first_item { b"[\n" } else { b",\n" });
                    serde_json::to_writer(&mut text, item)?;
                }
            }
            Format::Yaml if !items.is_empty() => {
                text = allot_documents::to_yaml(&items)?.into_bytes()
            }
            Format::Csv => {
                let mut writer = csv::Writer::from_writer(&mut text);
                if self.is_first_page {
                    writer.write_record(T::COLUMNS)?;
                }
                for row in items.iter().flat_map(T::rows) {
                    writer.write_record(row.iter().map(Cell::for_csv))?;
                }
                writer.flush()?;
            }
            Format::Table if self.is_first_page || !items.is_empty() => {
                let header = if self.is_first_page { T::COLUMNS } else { &[] };
                let rows = items.iter().flat_map(T::rows);
                writeln!(text, "{}", render_table(header, rows, &mut self.column_widths))?;
            }
            Format::Yaml | Format::Table => {}
        }
        self.is_first_page = false;
        self.items_printed += items.len();
        if self.format == Format::Csv {
            count_exported("csv", items.len());
        } else if self.file.is_some() {
            count_exported("json", items.len());
        }
        self.write(&text)
    }

    fn write(&mut self, text: &[u8]) -> anyhow::Result<()> {
        let mut stdout = io::stdout().lock();
        let sink: &mut dyn Write = match &mut self.file {
            Some(file) => file,
            None => &mut stdout,
        };
        sink.write_all(text)?;
        Ok(sink.flush()?)
    }

    pub fn finish(mut self) -> anyhow::Result<()> {
        match self.format {
            Format::Json | Format::Yaml if self.items_printed == 0 => self.write(b"[]\n"),
            Format::Json => self.write(b"\n]\n"),
            _ => Ok(()),
        }
    }
}
