//! Writes files and folders that only their owner can read, since most of them hold keys.

use std::{fs::DirBuilder, io, os::unix::fs::DirBuilderExt, path::Path};

use allot_client::write_private;
use anyhow::Context;
use serde::Serialize;

pub fn write_text(path: &Path, text: &str) -> anyhow::Result<()> {
    write_private(path, text.as_bytes()).with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> anyhow::Result<()> {
    write_text(path, &serde_json::to_string_pretty(value)?)
}

pub fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}
