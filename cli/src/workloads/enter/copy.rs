//! `allot cp`, by `tar` in the pod. What comes out of a pod is not trusted to stay where it is put.

use std::{
    ffi::OsStr,
    fs, io,
    path::{Component, Path, PathBuf},
};

use allot_bus_schemas::{Open, Purpose, Refusal};
use anyhow::{Context, anyhow, ensure};
use clap::Args;
use tokio::{net::unix::pipe, task::spawn_blocking};

use super::{Pod, program};
use crate::{
    session::Session,
    workloads::{Target, logs::pod_number},
};

/// Each is given a path. The second is also given the name of what is in the archive, or none for a folder's contents.
const PACK: &str = r#"cd -- "$(dirname -- "$1")" && exec tar -cf - "./$(basename -- "$1")""#;
const UNPACK: &str = r#"[ -n "$2" ] || [ -d "$1" ] || mkdir -- "$1" || exit
[ -d "$1" ] && exec tar -xof - -C "$1"
case $1 in */) echo "$1 is no folder" >&2; exit 1;; esac
draft=$(mktemp -d "$(dirname -- "$1")/.allot-cp-XXXXXX") || exit
tar -xof - -C "$draft" && mv -f -- "$draft/$2" "$1"
status=$?; rm -rf -- "$draft"; exit $status"#;

#[derive(Args)]
#[command(
    after_help = "A path in the pod starts from its working directory. What is copied goes into TO if that is a folder, and \
otherwise becomes TO. FOLDER/. is what is in that folder.\n\nExamples:\n  allot cp src lab:/work\n  allot cp first:out/model.pt ."
)]
pub struct Copy {
    /// PATH, or WORKLOAD:PATH
    from: String,
    /// The other of the two
    to: String,
    /// Its project
    #[arg(short, long, default_value_t = Session::usual_project())]
    project: String,
    /// By its name or its number [default: the first that runs]
    #[arg(long, value_parser = pod_number)]
    pod: Option<u32>,
}

fn in_pod(text: &str) -> Option<(&str, &str)> {
    let (name, path) = text.split_once(':').filter(|(name, _)| !name.is_empty() && !name.contains(['/', '.']))?;
    Some((name, if path.is_empty() { "." } else { path }))
}

impl Copy {
    pub async fn run(self, session: &Session) -> anyhow::Result<()> {
        let (name, path, is_inward) = match (in_pod(&self.from), in_pod(&self.to)) {
            (None, Some((name, path))) => (name, path, true),
            (Some((name, path)), None) => (name, path, false),
            _ => {
                return Err(Refusal::invalid(
                    "write one of the two as WORKLOAD:PATH, and start a local name that has a colon with ./",
                )
                .into());
            }
        };
        let (local, (reader, writer), (input, chunks)) =
            (PathBuf::from(if is_inward { &self.from } else { &self.to }), io::pipe()?, program::channel());
        let mut command: Vec<_> =
            ["sh", "-c", if is_inward { UNPACK } else { PACK }, "cp", path].map(str::to_owned).into();
        if is_inward {
            fs::symlink_metadata(&local).with_context(|| format!("cannot read {}", local.display()))?;
            command.push(
                name_of(&local).unwrap_or_default().to_str().context("its name is not UTF-8; rename it")?.to_owned(),
            );
        }
        let pod = Pod::of(Target { name: name.to_owned(), project: self.project.clone() }, self.pod);
        let (tunnel, open) =
            (pod.tunnel(session, Purpose::Exec, "sh", Vec::new()).await?, Open { command, ..Open::default() });

        let mut complaint = Vec::new();
        let (code, here) = if is_inward {
            let (packing, source) =
                (spawn_blocking(move || pack(&local, writer)), pipe::Receiver::from_owned_fd(reader.into())?);
            let feeding = async {
                program::feed(source, &input).await?;
                std::future::pending().await
            };
            let code = tokio::select! {
                code = program::run(&tunnel, &open, chunks, tokio::io::sink(), &mut complaint) => code,
                failed = feeding => failed,
            };
            (code, packing.await?)
        } else {
            let wanted = name_of(Path::new(path)).map(OsStr::to_owned);
            let unpacking = spawn_blocking(move || unpack(reader, wanted.as_deref(), &local));
            (
                program::run(&tunnel, &open, chunks, pipe::Sender::from_owned_fd(writer.into())?, &mut complaint).await,
                unpacking.await?,
            )
        };
        // Whichever side fails first breaks the other's pipe.
        let is_echo = |error: &anyhow::Error| {
            error.downcast_ref::<io::Error>().is_some_and(|own| own.kind() == io::ErrorKind::BrokenPipe)
        };
        match (code, here) {
            (Ok(0), here) => here.map_err(|error| anyhow!("{error:#}")),
            (Ok(_), Err(error)) if is_inward && !is_echo(&error) => Err(error),
            (Err(echo), Err(error)) if is_echo(&echo) => Err(error),
            (Err(error), _) => Err(error),
            (Ok(code), _) => Err(anyhow!(
                "the copy failed in the pod with status {code}: {}",
                String::from_utf8_lossy(&complaint).trim()
            )),
        }
    }
}

/// `FOLDER/.` has none: it stands for what is in the folder.
fn name_of(path: &Path) -> Option<&OsStr> {
    let last = path.as_os_str().as_encoded_bytes().rsplit(|byte| *byte == b'/').find(|part| !part.is_empty());
    path.file_name().filter(|_| last != Some(b"."))
}

fn pack(path: &Path, to: impl io::Write) -> anyhow::Result<()> {
    let (mut builder, name) = (tar::Builder::new(io::BufWriter::new(to)), name_of(path).unwrap_or_default());
    builder.follow_symlinks(false);
    builder.sparse(false);
    if path.is_dir() { builder.append_dir_all(name, path) } else { builder.append_path_with_name(path, name) }
        .and_then(|()| io::Write::flush(&mut builder.into_inner()?))
        .with_context(|| format!("cannot read all of {}", path.display()))
}

/// First into a new folder beside the target, so that nothing but the name that was asked for is touched.
fn unpack(mut from: impl io::Read, name: Option<&OsStr>, to: &Path) -> anyhow::Result<()> {
    let target = if to.is_dir() { to.join(name.unwrap_or_default()) } else { to.to_owned() };
    let beside =
        if to.is_dir() { to } else { to.parent().filter(|own| *own != Path::new("")).unwrap_or(Path::new(".")) };
    let draft = tempfile::Builder::new()
        .prefix(".allot-cp-")
        .tempdir_in(beside)
        .with_context(|| format!("cannot write in {}", beside.display()))?;
    for entry in tar::Archive::new(&mut from).entries()? {
        let mut entry = entry?;
        let first =
            entry.path()?.components().find(|part| *part != Component::CurDir).map(|part| part.as_os_str().to_owned());
        ensure!(
            name.is_none_or(|name| first.as_deref() == Some(name)),
            "the pod has sent something else than was asked for"
        );
        entry.unpack_in(draft.path())?;
    }
    io::copy(&mut from, &mut io::sink())?;
    merge(&draft.path().join(name.unwrap_or_default()), &target)
        .with_context(|| format!("cannot write {}", target.display()))
}

/// It follows no link, on either side.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    let is_folder = |path: &Path| fs::symlink_metadata(path).is_ok_and(|own| own.is_dir());
    if !(is_folder(from) && is_folder(to)) {
        return fs::rename(from, to);
    }
    fs::read_dir(from)?.try_for_each(|entry| entry.and_then(|entry| merge(&entry.path(), &to.join(entry.file_name()))))
}
