//! `allot cp`. In a running pod it goes through the pod's own `tar`. Otherwise the node's agent reads or writes the files.

use std::{
    ffi::OsStr,
    fs, io,
    path::{Path, PathBuf},
};

use allot_bus_schemas::{Connect, ErrorCode, Open, Passage, Purpose, Refusal};
use allot_client::tunnel::{Tunnel, archive};
use anyhow::{Context, anyhow};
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

/// Comes before either script. The path is an argument, in which the shell would not expand `~`.
const EXPAND_HOME: &str = r#"case $1 in "~/"*) set -- "$HOME/${1#??}" "$2";; esac; "#;

#[derive(Args)]
#[command(
    after_help = "The workload may be running, suspended, finished or deleted. A relative path starts from its working \
directory, and ~/ from its home. What is copied goes into TO if that is a folder, and otherwise becomes TO. FOLDER/. is what is \
in that folder.\n\nExamples:\n  allot cp src lab:/work\n  allot cp first:out/model.pt .\n  allot cp volume/runs:best.pt ."
)]
pub struct Copy {
    /// PATH, WORKLOAD:PATH or volume/NAME:PATH
    from: String,
    /// Likewise. One of the two is a local path
    to: String,
    /// The workload's project, or one that can mount the volume
    #[arg(short, long, default_value_t = Session::usual_project())]
    project: String,
    /// By its name or its number [default: the first that runs, or else the first]
    #[arg(long, value_parser = pod_number)]
    pod: Option<u32>,
    /// The folder that this attempt used, if a later one started afresh [default: the latest]
    #[arg(long, value_name = "NUMBER")]
    attempt: Option<u32>,
    /// An earlier workload of that name, by the id that `allot history` shows [default: the latest]
    #[arg(long)]
    id: Option<u64>,
}

struct Remote<'a> {
    name: &'a str,
    is_volume: bool,
    path: &'a str,
}

impl<'a> Remote<'a> {
    fn read(text: &'a str) -> Option<Self> {
        let (place, path) = text.split_once(':')?;
        let volume = place.strip_prefix("volume/");
        let name = volume.unwrap_or(place);
        if name.is_empty() || name.contains(['/', '.']) {
            return None;
        }
        Some(Self {
            name,
            is_volume: volume.is_some(),
            path: if path.is_empty() { "." } else { path },
        })
    }
}

impl Copy {
    pub async fn run(self, session: &Session) -> anyhow::Result<()> {
        match (Remote::read(&self.from), Remote::read(&self.to)) {
            (None, Some(remote)) => self.copy_in(session, PathBuf::from(&self.from), &remote).await,
            (Some(remote), None) => self.copy_out(session, &remote, PathBuf::from(&self.to)).await,
            _ => Err(Refusal::invalid(
                "write one of the two as WORKLOAD:PATH or volume/NAME:PATH, and start a local name that has a colon with ./",
            )
            .into()),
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
        let mut complaint = Vec::new();
        let exit_code = tokio::select! {
            exit_code = program::run(&tunnel, &open, chunks, tokio::io::sink(), &mut complaint) => exit_code,
            failed = feeding => failed,
        };
        match packing.await? {
            // Whichever side fails first breaks the other's pipe.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            packed => {
                check_remote(exit_code?, &complaint).and(packed.map_err(|error| anyhow!("{error}")))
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
        let mut complaint = Vec::new();
        let exit_code = program::run(&tunnel, &open, chunks, sink, &mut complaint).await;
        let unpacked = unpacking.await?.map_err(|error| anyhow!("{error}"));
        let is_broken_pipe = |error: &anyhow::Error| {
            error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
        };
        match exit_code {
            Err(error) if is_broken_pipe(&error) && unpacked.is_err() => unpacked,
            exit_code => check_remote(exit_code?, &complaint).and(unpacked),
        }
    }

    /// `name` is that of the archive's top entry, when copying in.
    async fn connect(
        &self,
        session: &Session,
        remote: &Remote<'_>,
        purpose: Purpose,
        name: &str,
    ) -> Result<(Tunnel, Open), Refusal> {
        let mut connect = Connect {
            project: self.project.clone(),
            passage: Some(Passage { purpose: purpose.into(), ..Passage::default() }),
            ..Connect::default()
        };
        let wants_the_past = self.attempt.is_some() || self.id.is_some();
        if remote.is_volume {
            if wants_the_past || self.pod.is_some() {
                return Err(Refusal::invalid(
                    "--pod, --attempt and --id are for a workload; leave them out",
                ));
            }
            connect.volume = remote.name.to_owned();
        } else {
            let pod = Pod::of(
                Target { name: remote.name.to_owned(), project: self.project.clone() },
                self.pod,
            );
            if !wants_the_past {
                match pod.tunnel(session, Purpose::Exec, "sh", Vec::new()).await {
                    Ok(tunnel) => {
                        let script =
                            [EXPAND_HOME, if purpose == Purpose::CopyIn { UNPACK } else { PACK }]
                                .concat();
                        let command = ["sh", "-c", &script, "cp", remote.path, name]
                            .map(str::to_owned)
                            .into();
                        return Ok((tunnel, Open { command, ..Open::default() }));
                    }
                    // It is not running, or no longer listed.
                    Err(refusal)
                        if matches!(refusal.code(), ErrorCode::Conflict | ErrorCode::NotFound) => {}
                    Err(refusal) => return Err(refusal),
                }
            }
            connect.name = remote.name.to_owned();
            connect.pod = self.pod;
            connect.attempt = self.attempt;
            connect.workload_id = self.id.unwrap_or_default();
        }
        let open = Open { path: remote.path.to_owned(), name: name.to_owned(), ..Open::default() };
        Ok((session.client().await?.tunnel(connect).await?, open))
    }
}

fn check_remote(exit_code: i32, complaint: &[u8]) -> anyhow::Result<()> {
    let complaint = String::from_utf8_lossy(complaint);
    anyhow::ensure!(
        exit_code == 0,
        "the copy failed on the node with status {exit_code}: {}",
        complaint.trim()
    );
    Ok(())
}
