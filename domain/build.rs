//! Hashes the code that shapes the state, so that a snapshot is never read by other code than wrote it.

#![allow(clippy::disallowed_methods, reason = "a build script is not part of the rules")]

use std::{fs, io, path::Path};

use sha2::{Digest, Sha256};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=src");
    let mut hasher = Sha256::new();
    hash_folder(Path::new("src"), &mut hasher)?;
    println!("cargo::rustc-env=ALLOT_DOMAIN_HASH={}", hex::encode(&hasher.finalize()[..8]));
    Ok(())
}

fn hash_folder(folder: &Path, hasher: &mut Sha256) -> io::Result<()> {
    let mut paths =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        if path.is_dir() {
            hash_folder(&path, hasher)?;
        } else {
            hasher.update(fs::read(path)?);
        }
    }
    Ok(())
}
