//! Unpacking the folder that a pod starts in.

use std::{
    fs::{self, File},
    io::{BufReader, Read},
    os::unix::fs::{PermissionsExt, lchown},
    path::{Component, Path},
};

use allot_bus_schemas::{
    PosixUser,
    limits::{UPLOAD_ENTRIES, UPLOAD_UNPACKED_BYTES},
};
use anyhow::{Context, ensure};
use flate2::read::GzDecoder;
use tar::EntryType;

use super::shim::Pod;
use crate::files::Part;

pub const IN_CONTAINER: &str = "/upload";

/// As the pod sees it.
pub fn path(pod: &Pod) -> String {
    if pod.launch.engine.is_some() {
        return IN_CONTAINER.into();
    }
    let folder = pod.launch.files_folder(&pod.folder);
    folder.part(Part::of_upload(&pod.launch.spec())).to_string_lossy().into_owned()
}

pub async fn unpack(pod: &Pod) -> anyhow::Result<()> {
    let launch = &pod.launch;
    if launch.upload_archive.is_empty() {
        return Ok(());
    }
    let is_contained = launch.engine.is_some();
    let switches = launch.switch_user || (is_contained && nix::unistd::geteuid().is_root());
    let owner = if switches { launch.user() } else { PosixUser::default() };
    // The user of an image is not known here. The folder above keeps out those of the node.
    let is_for_anyone = is_contained && owner.uid.is_none();
    let folder = launch.files_folder(&pod.folder);
    let part = Part::of_upload(&launch.spec());
    let unpack = async {
        let staging = folder.stage(part).await?;
        extract(
            BufReader::new(File::open(&launch.upload_archive)?),
            &staging,
            &owner,
            is_for_anyone,
        )?;
        anyhow::Ok(fs::rename(staging, folder.part(part))?)
    };
    unpack.await.context("cannot unpack its upload")
}

/// It may be done as root, so every entry must lie in a folder that the archive itself has made.
fn extract(
    archive: impl Read,
    root: &Path,
    owner: &PosixUser,
    is_for_anyone: bool,
) -> anyhow::Result<()> {
    let settle = |path: &Path, mode: u32| {
        fs::set_permissions(
            path,
            PermissionsExt::from_mode(if is_for_anyone {
                mode | 0o666 | ((mode & 0o100) / 0o100 * 0o111)
            } else {
                mode
            }),
        )
    };
    settle(root, 0o700)?;
    let (mut folders, mut bytes) = (std::collections::BTreeSet::from([root.to_owned()]), 0_u64);
    // The limit also holds for long names and other headers, which are read whole.
    let mut entries =
        tar::Archive::new(GzDecoder::new(archive).take(UPLOAD_UNPACKED_BYTES + (1 << 27)));
    for (count, entry) in entries.entries()?.enumerate() {
        let mut entry = entry?;
        let (name, mode) = (entry.path()?.into_owned(), entry.header().mode()? & 0o755);
        let path = root.join(&name);
        bytes = bytes.saturating_add(entry.size());
        ensure!(
            count < UPLOAD_ENTRIES && bytes <= UPLOAD_UNPACKED_BYTES,
            "it has over 100,000 files or 1 GiB"
        );
        let is_plain = name.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(
            is_plain && path.parent().is_some_and(|parent| folders.contains(parent)),
            "{name:?} lies outside it"
        );
        match entry.header().entry_type() {
            EntryType::Directory => {
                fs::create_dir(&path).and_then(|()| settle(&path, mode | 0o700))?;
                folders.insert(path.clone());
            }
            EntryType::Regular => std::io::copy(&mut entry, &mut fs::File::create_new(&path)?)
                .and_then(|_| settle(&path, mode | 0o600))?,
            EntryType::Symlink => {
                std::os::unix::fs::symlink(entry.link_name()?.unwrap_or_default(), &path)?
            }
            _ => anyhow::bail!("{name:?} is no file, folder or symbolic link"),
        }
        lchown(&path, owner.uid, owner.gid)?;
    }
    // Last, so that its owner cannot change what is in it meanwhile.
    Ok(lchown(root, owner.uid, owner.gid)?)
}

#[cfg(test)]
mod tests {
    use flate2::{Compression, write::GzEncoder};

    use super::*;

    fn archive(entries: &[(&str, EntryType, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        for (name, kind, target) in entries {
            let mut header = tar::Header::new_old();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_entry_type(*kind);
            header.set_mode(0o6755);
            header.set_size(0);
            header.set_cksum();
            builder.append(&header, &[][..]).unwrap();
        }
        builder.into_inner().unwrap().finish().unwrap()
    }

    #[test]
    fn nothing_is_written_outside_the_folder_or_with_special_modes() {
        let outside = tempfile::tempdir().unwrap();
        let (place, file) =
            (outside.path().to_str().unwrap(), format!("{}/escaped", outside.path().display()));
        let unpack = |entries: &[_]| {
            let root = tempfile::tempdir_in(outside.path()).unwrap();
            let work = root.path().join("work");
            fs::create_dir(&work).unwrap();
            extract(archive(entries).as_slice(), &work, &PosixUser::default(), false)
                .map(|()| fs::metadata(work.join("a")).unwrap().permissions().mode())
        };
        for entries in [
            &[("../../escaped", EntryType::Regular, "")][..],
            &[(&file, EntryType::Regular, "")],
            &[("a", EntryType::Symlink, place), ("a/escaped", EntryType::Regular, "")],
            &[("a", EntryType::Symlink, &file), ("a", EntryType::Regular, "")],
            &[("a", EntryType::Link, "/etc/passwd")],
            &[("a", EntryType::Char, "")],
        ] {
            assert!(unpack(entries).is_err() && !Path::new(&file).exists(), "{entries:?}");
        }
        assert_eq!(unpack(&[("a", EntryType::Regular, "")]).unwrap() & 0o7777, 0o755);
    }
}
