//! The flags that give the keys and values of a credential or a config map.

use std::{collections::BTreeMap, io::Read, path::Path};

use allot_bus_schemas::{Refusal, limits::OBJECT_BYTES};
use clap::Args;

use crate::{input, parsers::key_value};

#[derive(Args)]
pub struct Values {
    /// Set a key to the contents of a file, or of standard input if the path is `-`. Without KEY,
    /// the key is the file's name
    #[arg(long, value_name = "[KEY=]PATH")]
    from_file: Vec<String>,
    /// Set a key to the value of an environment variable of this shell
    #[arg(long, value_name = "KEY=VARIABLE", value_parser = key_value)]
    from_env: Vec<(String, String)>,
    /// Set a key to a value. Other users of this machine can see the value in the process list
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    from_literal: Vec<(String, String)>,
}

/// Reads a file up to the size limit of a whole object, so that a huge file is not read into memory
/// just to be refused as too large.
pub fn read_value(path: &Path) -> Result<Vec<u8>, Refusal> {
    let (file, name) = input::open(path)?;
    let mut bytes = Vec::new();
    file.take(OBJECT_BYTES as u64)
        .read_to_end(&mut bytes)
        .map_err(|error| Refusal::invalid(format!("cannot read {name}: {error}")))?;
    Ok(bytes)
}

impl Values {
    pub(super) fn read(self) -> Result<BTreeMap<String, Vec<u8>>, Refusal> {
        let mut values = BTreeMap::new();
        let mut insert = |key: String, value: Vec<u8>| {
            if values.contains_key(&key) {
                return Err(Refusal::invalid(format!("the key {key} is given twice; keep one")));
            }
            values.insert(key, value);
            Ok(())
        };
        for argument in &self.from_file {
            if let Some((key, path)) = argument.split_once('=') {
                insert(key.to_owned(), read_value(Path::new(path))?)?;
            } else {
                let path = Path::new(argument);
                let key = path.file_name().unwrap_or_default().to_string_lossy();
                insert(key.into_owned(), read_value(path)?)?;
            }
        }
        for (key, variable) in self.from_env {
            let Some(value) = std::env::var_os(&variable) else {
                let message = format!("this shell does not export {variable}; export it");
                return Err(Refusal::invalid(message));
            };
            insert(key, value.into_encoded_bytes())?;
        }
        for (key, value) in self.from_literal {
            insert(key, value.into_bytes())?;
        }
        Ok(values)
    }

    /// Reads the values of a config map, which must be text.
    pub(super) fn read_text(self) -> Result<BTreeMap<String, String>, Refusal> {
        let mut texts = BTreeMap::new();
        for (key, bytes) in self.read()? {
            let Ok(text) = String::from_utf8(bytes) else {
                let message = format!("{key} is not UTF-8 text; a credential can hold any bytes");
                return Err(Refusal::invalid(message));
            };
            texts.insert(key, text);
        }
        Ok(texts)
    }
}
