//! The tar archives in which tunnels carry files. The command line and the agent both pack and
//! unpack them here.
//!
//! Whoever made an archive is not trusted: nothing in it is written outside the destination.

use std::{
    collections::{HashMap, hash_map::Entry},
    ffi::OsStr,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use tar::{Archive, Builder, EntryType, Header};
use walkdir::WalkDir;

/// The name under which a path is copied. `FOLDER/.` has none, since it stands for what is in the
/// folder.
pub fn name_of(path: &Path) -> Option<&OsStr> {
    let last = path
        .as_os_str()
        .as_encoded_bytes()
        .rsplit(|byte| *byte == b'/')
        .find(|part| !part.is_empty());
    if last == Some(b".") { None } else { path.file_name() }
}

/// Packs a file or a folder under [its name](name_of), in a form that any `tar` can read.
pub fn pack(path: &Path, output: impl io::Write) -> io::Result<()> {
    let mut builder = Builder::new(io::BufWriter::new(output));
    builder.sparse(false);
    append_tree(&mut builder, path, Path::new(name_of(path).unwrap_or_default()))?;
    io::Write::flush(&mut builder.into_inner()?)
}

/// Adds a file, or a folder with all that is in it. Sockets, pipes and devices hold no data, and
/// are left out.
pub fn append_tree(
    builder: &mut Builder<impl io::Write>,
    root: &Path,
    name: &Path,
) -> io::Result<()> {
    builder.follow_symlinks(false);
    // A link to a folder is followed only if the link is `root` itself.
    let root = if root.is_dir() { root.join("") } else { root.to_owned() };
    let mut hard_links: HashMap<(u64, u64), PathBuf> = HashMap::new();
    for entry in WalkDir::new(&root).follow_root_links(false) {
        let entry = entry?;
        let metadata = entry.metadata()?;
        let archived = match entry.depth() {
            0 => name.to_owned(),
            _ => name.join(entry.path().strip_prefix(&root).map_err(io::Error::other)?),
        };
        let holds_data = metadata.is_file() || metadata.is_dir() || metadata.is_symlink();
        if !holds_data || archived.as_os_str().is_empty() {
            continue;
        }
        if metadata.is_file() && metadata.nlink() > 1 {
            match hard_links.entry((metadata.dev(), metadata.ino())) {
                Entry::Occupied(first) => {
                    let mut header = Header::new_gnu();
                    header.set_metadata(&metadata);
                    header.set_entry_type(EntryType::Link);
                    header.set_size(0);
                    builder.append_link(&mut header, archived, first.get())?;
                    continue;
                }
                Entry::Vacant(slot) => {
                    slot.insert(archived.clone());
                }
            }
        }
        builder
            .append_path_with_name(entry.path(), archived)
            .map_err(|error| about("read", entry.path(), &error))?;
    }
    Ok(())
}

/// Unpacks as `cp -r` would copy: into `destination` if that is a folder, and otherwise as
/// `destination`.
///
/// The archive is unpacked into a new folder first, so that a broken one changes nothing.
pub fn unpack(
    mut input: impl io::Read,
    name: Option<&OsStr>,
    destination: &Path,
) -> io::Result<()> {
    let (target, parent) = if destination.is_dir() {
        (destination.join(name.unwrap_or_default()), destination)
    } else {
        let parent = destination.parent().filter(|parent| *parent != Path::new(""));
        (destination.to_owned(), parent.unwrap_or(Path::new(".")))
    };
    let staging = tempfile::Builder::new().prefix(".allot-cp-").tempdir_in(parent);
    let staging = staging.map_err(|error| about("write in", parent, &error))?;
    for entry in Archive::new(&mut input).entries()? {
        let mut entry = entry?;
        let path = entry.path()?;
        let top =
            path.components().find(|part| *part != Component::CurDir).map(Component::as_os_str);
        if name.is_some() && top != name {
            return Err(io::Error::other("the pod has sent something else than was asked for"));
        }
        entry.unpack_in(staging.path())?;
    }
    io::copy(&mut input, &mut io::sink())?;
    merge(&staging.path().join(name.unwrap_or_default()), &target)
        .map_err(|error| about("write", &target, &error))
}

/// Moves `source` to `target`, joining folders that exist on both sides. It follows no link on
/// either side.
fn merge(source: &Path, target: &Path) -> io::Result<()> {
    let is_folder =
        |path: &Path| fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_dir());
    if !(is_folder(source) && is_folder(target)) {
        return fs::rename(source, target);
    }
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        merge(&entry.path(), &target.join(entry.file_name()))?;
    }
    Ok(())
}

fn about(verb: &str, path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {verb} {}: {error}", path.display()))
}
