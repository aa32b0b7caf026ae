//! `allot cp`: copies files into or out of a workload or a volume, as a tar stream.
//!
//! In a running pod, the pod's `sh` and `tar` do the work, so the copy sees the pod's mounts and
//! has the pod's permissions. In all other cases the node's agent reads or writes the files.

use std::{
    ffi::OsStr,
    fs, io,
    path::{Path, PathBuf},
};

use allot_bus_schemas::{Connect, ErrorCode, Open, Passage, Purpose, Refusal};
use allot_client::tunnel::{Tunnel, archive};
use anyhow::{Context, anyhow, bail};
use clap::Args;
use tokio::{net::unix::pipe, task::spawn_blocking};

use super::{pod::Pod, program};
use crate::{
    exit::is_broken_pipe,
    session::Session,
    workloads::target::{Target, pod_number},
};

/// A shell script that writes the path `$1` to standard output as a tar archive.
const PACK: &str = r#"cd -- "$(dirname -- "$1")" && exec tar -cf - "./$(basename -- "$1")""#;

/// A shell script that unpacks standard input at the path `$1`. `$2` is the name of the archive's
/// top entry, or is empty if the archive holds a folder's contents. If `$1` is not a folder, the
/// entry is unpacked beside it and then renamed to `$1`.
const UNPACK: &str = r#"[ -n "$2" ] || [ -d "$1" ] || mkdir -- "$1" || exit
[ -d "$1" ] && exec tar -xof - -C "$1"
case $1 in */) echo "$1 is not a folder" >&2; exit 1;; esac
draft=$(mktemp -d "$(dirname -- "$1")/.allot-cp-XXXXXX") || exit
tar -xof - -C "$draft" && mv -f -- "$draft/$2" "$1"
status=$?; rm -rf -- "$draft"; exit $status"#;

/// Goes before either script. The shell does not expand `~` in an argument, so this does it.
const EXPAND_HOME: &str = r#"case $1 in "~/"*) set -- "$HOME/${1#??}" "$2";; esac; "#;

#[derive(Args)]
#[command(
    after_help = "The workload can be running, suspended, finished or deleted. A relative path \
        starts from its working directory, and ~/ from its home. If TO is an existing folder, the \
        copy is placed inside it. Otherwise the copy is named TO. To copy only a folder's \
        contents, write FOLDER/. as FROM.

Examples:
  allot cp src lab:/work
  allot cp first:out/model.pt .
  allot cp volume/runs:best.pt ."
)]
pub struct Copy {
    /// What to copy: a local PATH, WORKLOAD:PATH or volume/NAME:PATH
    from: String,
    /// Where to copy it, in the same forms. Exactly one of FROM and TO must be a local path
    to: String,
    /// The workload's project, or a project that can mount the volume
    #[arg(short, long, default_value_t = Session::default_project())]
    project: String,
    /// The pod's name or number [default: the first pod that is running, or else the first pod]
    #[arg(long, value_parser = pod_number)]
    pod: Option<u32>,
    /// Use the working directory of this attempt, if a later attempt started in a new one [default:
    /// the latest attempt]
    #[arg(long, value_name = "NUMBER")]
    attempt: Option<u32>,
    /// Select an earlier workload of the same name, by the id that `allot history` shows [default:
    /// the latest]
    #[arg(long)]
    id: Option<u64>,
}

/// A path in a workload or a volume.
struct Remote<'a> {
    name: &'a str,
    is_volume: bool,
    path: &'a str,
}

impl<'a> Remote<'a> {
    /// Returns `None` if `text` is a local path.
    fn parse(text: &'a str) -> Option<Self> {
        let (place, path) = text.split_once(':')?;
        let volume = place.strip_prefix("volume/");
        let name = volume.unwrap_or(place);
        if name.is_empty() || name.contains(['/', '.']) {
            return None;
        }
        let path = match path {
            "" => ".",
            "~" => "~/.",
            path => path,
        };
        Some(Self { name, is_volume: volume.is_some(), path })
    }
}

impl Copy {
    pub async fn run(self, session: &Session) -> anyhow::Result<()> {
        match (Remote::parse(&self.from), Remote::parse(&self.to)) {
            (None, Some(remote)) => self.copy_in(session, PathBuf::from(&self.from), &remote).await,
            (Some(remote), None) => self.copy_out(session, &remote, PathBuf::from(&self.to)).await,
            _ => bail!(Refusal::invalid(
                "write one of the two as WORKLOAD:PATH or volume/NAME:PATH, and start a local \
                 name that has a colon with ./",
            )),
        }
    }

    async fn copy_in(
        &self,
        session: &Session,
        local: PathBuf,
        remote: &Remote<'_>,
    ) -> anyhow::Result<()> {
        fs::symlink_metadata(&local).with_context(|| format!("cannot read {}", local.display()))?;
        let name = archive::name_of(&local)
            .unwrap_or_default()
            .to_str()
            .context("its name is not UTF-8; rename it")?;
        let (tunnel, open) = self.connect(session, remote, Purpose::CopyIn, name).await?;
        let (reader, writer) = io::pipe()?;
        let (input, chunks) = program::channel();
        let packing = spawn_blocking(move || archive::pack(&local, writer));
        let source = pipe::Receiver::from_owned_fd(reader.into())?;
        let feeding = async {
            program::feed(source, &input).await?;
            std::future::pending().await
        };
        let mut remote_stderr = Vec::new();
        let unpacking = program::run(&tunnel, &open, chunks, tokio::io::sink(), &mut remote_stderr);
        let exit_code = tokio::select! {
            exit_code = unpacking => exit_code,
            failed = feeding => failed,
        };
        match packing.await? {
            // The side that fails first breaks the other side's pipe, so a broken pipe is only a
            // symptom. Any other local error is the cause.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            packed => {
                check_remote(exit_code?, &remote_stderr)?;
                packed.map_err(as_plain_error)
            }
        }
    }

    async fn copy_out(
        &self,
        session: &Session,
        remote: &Remote<'_>,
        local: PathBuf,
    ) -> anyhow::Result<()> {
        let (tunnel, open) = self.connect(session, remote, Purpose::CopyOut, "").await?;
        let (reader, writer) = io::pipe()?;
        let (_input, chunks) = program::channel();
        let name = archive::name_of(Path::new(remote.path)).map(OsStr::to_owned);
        let unpacking = spawn_blocking(move || archive::unpack(reader, name.as_deref(), &local));
        let sink = pipe::Sender::from_owned_fd(writer.into())?;
        let mut remote_stderr = Vec::new();
        let exit_code = program::run(&tunnel, &open, chunks, sink, &mut remote_stderr).await;
        let unpacked = unpacking.await?.map_err(as_plain_error);
        match exit_code {
            // Unpacking failed first, and closed the pipe.
            Err(error) if is_broken_pipe(&error) && unpacked.is_err() => unpacked,
            exit_code => check_remote(exit_code?, &remote_stderr).and(unpacked),
        }
    }

    /// Opens a tunnel, and returns it with the request that starts the copy. When copying in,
    /// `entry_name` is the name of the archive's top entry.
    async fn connect(
        &self,
        session: &Session,
        remote: &Remote<'_>,
        purpose: Purpose,
        entry_name: &str,
    ) -> Result<(Tunnel, Open), Refusal> {
        let mut connect = Connect {
            project: self.project.clone(),
            passage: Some(Passage { purpose: purpose.into(), ..Passage::default() }),
            ..Connect::default()
        };
        let wants_earlier_run = self.attempt.is_some() || self.id.is_some();
        if remote.is_volume {
            if wants_earlier_run || self.pod.is_some() {
                return Err(Refusal::invalid(
                    "--pod, --attempt and --id are for a workload; leave them out",
                ));
            }
            connect.volume = remote.name.to_owned();
        } else if !wants_earlier_run
            && let Some(tunnel) = self.tunnel_to_running_pod(session, remote.name).await?
        {
            let script =
                [EXPAND_HOME, if purpose == Purpose::CopyIn { UNPACK } else { PACK }].concat();
            let command = ["sh", "-c", &script, "cp", remote.path, entry_name].map(str::to_owned);
            return Ok((tunnel, Open { command: command.into(), ..Open::default() }));
        } else {
            connect.name = remote.name.to_owned();
            connect.pod = self.pod;
            connect.attempt = self.attempt;
            connect.workload_id = self.id.unwrap_or_default();
        }
        let open =
            Open { path: remote.path.to_owned(), name: entry_name.to_owned(), ..Open::default() };
        Ok((session.client().await?.tunnel(connect).await?, open))
    }

    /// Returns `None` if the workload is not running, or has been deleted.
    async fn tunnel_to_running_pod(
        &self,
        session: &Session,
        name: &str,
    ) -> Result<Option<Tunnel>, Refusal> {
        let workload = Target { name: name.to_owned(), project: self.project.clone() };
        match Pod::new(workload, self.pod).tunnel(session, Purpose::Exec, "sh", Vec::new()).await {
            Ok(tunnel) => Ok(Some(tunnel)),
            Err(refusal) if matches!(refusal.code(), ErrorCode::Conflict | ErrorCode::NotFound) => {
                Ok(None)
            }
            Err(refusal) => Err(refusal),
        }
    }
}

/// Keeps only an error's message. A broken pipe would otherwise end the command with success, as it
/// does when standard output is closed.
fn as_plain_error(error: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("{error}")
}

fn check_remote(exit_code: i32, remote_stderr: &[u8]) -> anyhow::Result<()> {
    let remote_stderr = String::from_utf8_lossy(remote_stderr);
    anyhow::ensure!(
        exit_code == 0,
        "the copy failed on the node with status {exit_code}: {}",
        remote_stderr.trim()
    );
    Ok(())
}
