//! Writes the keys and configuration of a cluster on several hosts, without contacting any host.
//!
//! The first run of `allot init` generates the keys, and saves them with the settings in
//! `keys.json`. Every later run on the same folder loads that file, applies the options that were
//! given, and writes all other files again with new certificates. So renewing certificates and
//! changing a setting are the same operation. Nothing is written until the options have been
//! checked.

mod certificates;
mod files;
mod record;

use std::fs;

use allot_commands::credentials::Account;
use anyhow::{Context, ensure};
pub use files::WrittenFile;
pub use record::{ExternalNatsOptions, Options};
use record::{RECORD_FILE, Site};

use crate::files::{make_folder, write_json};

/// What [`init`] did.
pub struct Outcome {
    pub files: Vec<WrittenFile>,
    /// Whether an existing `ca.pem` was replaced, so that its copies have to be replaced too.
    pub authority_changed: bool,
    /// The limit on what each host's NATS server may store, if this run set or changed it.
    pub new_max_store_bytes: Option<u64>,
}

pub fn init(options: &Options) -> anyhow::Result<Outcome> {
    let mut site = Site::load_or_create(options)?;
    let previous_authority = site.authority.pair.certificate.clone();
    let previous_max_store_bytes = site.max_store_bytes;
    site.update(options)?;
    let accounts = sign_accounts(&site, options)?;

    let folder = &options.folder;
    make_folder(folder)
        .with_context(|| format!("cannot create {}; choose another --dir", folder.display()))?;
    write_json(&folder.join(RECORD_FILE), &site)?;
    Ok(Outcome {
        files: site.write_files(folder, options.certificate_days, accounts)?,
        authority_changed: !previous_authority.is_empty()
            && previous_authority != site.authority.pair.certificate,
        new_max_store_bytes: if site.max_store_bytes == previous_max_store_bytes {
            None
        } else {
            site.max_store_bytes
        },
    })
}

/// Signs Allot's two NATS accounts with the key of an existing NATS operator, if one was given.
fn sign_accounts(site: &Site, options: &Options) -> anyhow::Result<Option<[Account; 2]>> {
    let Some(path) = &options.nats_operator_key_file else { return Ok(None) };
    ensure!(
        site.nats.is_some(),
        "--nats-operator-key is for servers that you run yourself; add --nats"
    );
    let cannot_use =
        || format!("cannot use {}; give a file with an operator's seed, SO…", path.display());
    let seed = fs::read_to_string(path).with_context(cannot_use)?;
    Ok(Some(site.keys.accounts(seed.trim()).with_context(cannot_use)?))
}
