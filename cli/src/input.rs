//! Opens the files that commands read. The path `-` means standard input.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use allot_bus_schemas::Refusal;

const STDIN_PATH: &str = "-";

/// Returns a reader, and the name by which error messages should refer to it.
pub fn open(path: &Path) -> Result<(Box<dyn Read>, String), Refusal> {
    if path == Path::new(STDIN_PATH) {
        return Ok((Box::new(io::stdin()), display_name(path)));
    }
    let file = File::open(path).map_err(|error| cannot_open(path, &error))?;
    Ok((Box::new(file), display_name(path)))
}

pub fn display_name(path: &Path) -> String {
    if path == Path::new(STDIN_PATH) { "standard input".into() } else { path.display().to_string() }
}

pub fn cannot_open(path: &Path, error: &io::Error) -> Refusal {
    Refusal::invalid(format!("cannot open {}: {error}; check the path", path.display()))
}
