//! Unpacking a pod's upload: the folder that its submitter sent along as an archive.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufReader, Read},
    os::unix::fs::{PermissionsExt, lchown, symlink},
    path::{Component, Path},
};

use allot_bus_schemas::{
    PosixUser,
    limits::{UPLOAD_ENTRIES, UPLOAD_UNPACKED_BYTES},
};
use anyhow::{Context, bail, ensure};
use flate2::read::GzDecoder;
use tar::EntryType;

use super::shim::Pod;
use crate::files::Part;

pub const IN_CONTAINER: &str = "/upload";

/// How many bytes an archive may have besides its files' contents. Long names and other headers are
/// read whole, so they need a limit too.
const MAX_HEADER_BYTES: u64 = 128 << 20;

/// Returns the path at which the pod sees its upload.
pub fn path(pod: &Pod) -> String {
    if pod.launch.engine.is_some() {
        return IN_CONTAINER.into();
    }
    let folder = pod.launch.files_folder(&pod.folder);
    folder.part(Part::of_upload(&pod.launch.spec())).to_string_lossy().into_owned()
}

/// Unpacks the upload into the files that the pod keeps between attempts, unless there is none or
/// an earlier attempt has done so.
pub async fn unpack(pod: &Pod) -> anyhow::Result<()> {
    let launch = &pod.launch;
    if launch.upload_archive.is_empty() {
        return Ok(());
    }
    let is_container = launch.engine.is_some();
    let changes_owner = launch.switch_user || (is_container && nix::unistd::geteuid().is_root());
    let owner = if changes_owner { launch.user() } else { PosixUser::default() };
    let access =
        if is_container && owner.uid.is_none() { Access::Anyone } else { Access::AsPacked };
    let folder = launch.files_folder(&pod.folder);
    let part = Part::of_upload(&launch.spec());
    let unpack = async {
        let staging = folder.stage(part).await?;
        let archive = BufReader::new(File::open(&launch.upload_archive)?);
        extract(archive, &staging, &owner, access)?;
        anyhow::Ok(fs::rename(staging, folder.part(part))?)
    };
    unpack.await.context("cannot unpack its upload")
}

/// Who may use the unpacked files.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    AsPacked,
    /// The pod runs as its image's user, who is not known here. The folder above keeps the node's
    /// users out.
    Anyone,
}

impl Access {
    fn set_mode(self, path: &Path, mut mode: u32) -> io::Result<()> {
        if self == Self::Anyone {
            let is_executable = mode & 0o100 != 0;
            mode |= if is_executable { 0o777 } else { 0o666 };
        }
        fs::set_permissions(path, PermissionsExt::from_mode(mode))
    }
}

/// Unpacks an untrusted archive, possibly as root.
///
/// Every entry must be new, and must lie directly in a folder that the archive itself has created.
/// So no entry can be written through a link.
fn extract(
    archive: impl Read,
    root: &Path,
    owner: &PosixUser,
    access: Access,
) -> anyhow::Result<()> {
    access.set_mode(root, 0o700)?;
    let mut folders = BTreeSet::from([root.to_owned()]);
    let mut total_bytes = 0_u64;
    let unzipped = GzDecoder::new(archive).take(UPLOAD_UNPACKED_BYTES + MAX_HEADER_BYTES);
    for (index, entry) in tar::Archive::new(unzipped).entries()?.enumerate() {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        let mode = entry.header().mode()? & 0o755;
        total_bytes = total_bytes.saturating_add(entry.size());
        ensure!(
            index < UPLOAD_ENTRIES && total_bytes <= UPLOAD_UNPACKED_BYTES,
            "it has over 100,000 files or 1 GiB"
        );
        let path = root.join(&name);
        let is_plain = name.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(
            is_plain && path.parent().is_some_and(|parent| folders.contains(parent)),
            "{name:?} lies outside it"
        );
        match entry.header().entry_type() {
            EntryType::Directory => {
                fs::create_dir(&path)?;
                access.set_mode(&path, mode | 0o700)?;
                folders.insert(path.clone());
            }
            EntryType::Regular => {
                io::copy(&mut entry, &mut File::create_new(&path)?)?;
                access.set_mode(&path, mode | 0o600)?;
            }
            EntryType::Symlink => symlink(entry.link_name()?.unwrap_or_default(), &path)?,
            _ => bail!("{name:?} is not a file, folder or symbolic link"),
        }
        lchown(&path, owner.uid, owner.gid)?;
    }
    // The root changes owner last, so that the owner cannot change what is in it meanwhile.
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
        let place = outside.path().to_str().unwrap();
        let file = format!("{place}/escaped");
        let unpack = |entries: &[_]| {
            let root = tempfile::tempdir_in(outside.path()).unwrap();
            let work = root.path().join("work");
            fs::create_dir(&work).unwrap();
            extract(archive(entries).as_slice(), &work, &PosixUser::default(), Access::AsPacked)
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
