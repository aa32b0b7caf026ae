//! A visitor's program, under the pod's user, limits and variables. It is hung up on if the visitor goes.

use std::{io, os::fd::OwnedFd, pin::pin, time::Duration};

use allot_bus_schemas::{Chunk, Open};
use allot_client::tunnel::{read_message, write_message};
use anyhow::Context;
use futures_util::{FutureExt, future::BoxFuture};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixStream, unix::pipe},
    time::{Instant, sleep_until, timeout},
};

use super::Inside;
use crate::pods::{
    console::{Ends, resize},
    enter::Entry,
    environment::{self, Variables},
    process,
    shim::Pod,
    starter::{self, Feed},
};

const READ_BYTES: usize = 32 * 1024;

/// What it has left running may keep its output open. So after its end, only what is waiting there is passed on.
const LAST_OUTPUT: Duration = Duration::from_millis(100);
const LAST_READS: u32 = 64;

/// For the engine's process, after a hang-up. Its program may ignore that, as under `nohup`.
const LAST_WAIT: Duration = Duration::from_secs(2);

pub struct ExecSession {
    ends: Ends,
    has_terminal: bool,
    process: Pid,
    ended: BoxFuture<'static, i32>,
    /// In a container.
    feed: Option<(Feed, Variables)>,
}

pub fn start(pod: &Pod, inside: &Inside, open: &Open) -> anyhow::Result<ExecSession> {
    let (has_terminal, mut variables) = (open.terminal.is_some(), environment::of(pod)?);
    let name = open
        .terminal
        .iter()
        .map(|own| &own.name)
        .find(|name| !name.is_empty() && !name.contains('\0'));
    variables.extend(name.map(|name| ("TERM".into(), name.clone().into_bytes())));
    let (ends, theirs) =
        Ends::pairs(open.terminal.as_ref()).context("cannot give it a terminal")?;
    let Some((engine, (container, folder))) =
        pod.launch.engine.as_ref().zip(inside.container.as_ref())
    else {
        let entry =
            Entry { command: open.command.clone(), variables, has_terminal, has_input: true };
        let process = process::spawn(pod, &entry, &ends.input, theirs)?;
        let ended = process::await_exec(pod, process).map(|code| code.unwrap_or(255)).boxed();
        return Ok(ExecSession { ends, has_terminal, process, ended, feed: None });
    };
    let feed = Feed::new(pod)?;
    let mut command = engine.command(&["exec", "--interactive", engine.no_detach_keys()]);
    command.args(has_terminal.then_some("--tty")).args([
        "--",
        container,
        &starter::path(pod, "starter"),
    ]);
    command.args(feed.words("exec")).arg(folder).args(&open.command);
    let mut child =
        command.stdin(theirs.input).stdout(theirs.output).stderr(theirs.errors).spawn()?;
    let process = Pid::from_raw(child.id().context("it has ended at once")?.cast_signed());
    let ended =
        async move { child.wait().await.ok().and_then(|status| status.code()).unwrap_or(255) }
            .boxed();
    Ok(ExecSession { ends, has_terminal, process, ended, feed: Some((feed, variables)) })
}

fn without_blocking(end: OwnedFd) -> io::Result<OwnedFd> {
    Ok(fcntl(&end, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(|_| end)?)
}

impl ExecSession {
    pub async fn run(self, pod: &Pod, visitor: UnixStream) {
        let Self { ends, has_terminal, process, mut ended, mut feed } = self;
        let (_stay, engine) = (pod.sessions.subscribe(), feed.is_some().then_some(process));
        let feeding = async {
            if let Some((feed, variables)) = &mut feed {
                feed.send(variables).await;
            }
            std::future::pending().await
        };
        let has_ended = tokio::select! {
            carried = carry(ends, has_terminal, engine, &mut ended, visitor) => carried.is_ok(),
            () = feeding => false,
        };
        match &feed {
            _ if has_ended => return,
            Some((feed, _)) => feed.hang_up(),
            None => drop(killpg(process, Signal::SIGHUP)),
        }
        timeout(LAST_WAIT, ended).await.ok();
    }
}

/// Fails if the visitor goes before the program ends.
async fn carry(
    ends: Ends,
    has_terminal: bool,
    engine: Option<Pid>,
    ended: &mut BoxFuture<'static, i32>,
    visitor: UnixStream,
) -> io::Result<()> {
    let (mut from, mut to) = visitor.into_split();
    let terminal = has_terminal.then(|| ends.input.try_clone()).transpose()?;
    let mut input = Some(pipe::Sender::from_owned_fd_unchecked(without_blocking(ends.input)?)?);
    let mut taking = pin!(async {
        while let Some(chunk) = read_message::<Chunk>(&mut from).await? {
            terminal
                .iter()
                .zip(&chunk.resized)
                .for_each(|(terminal, size)| resize(terminal, size, engine));
            if let Some(input) = &mut input {
                // A terminal's input has no end but the key for it.
                let end: &[u8] = if chunk.input_ended && has_terminal { b"\x04" } else { b"" };
                input.write_all(&[&chunk.data, end].concat()).await.ok();
            }
            input.take_if(|_| chunk.input_ended);
        }
        Err(io::ErrorKind::UnexpectedEof.into())
    });
    let open = |end| pipe::Receiver::from_owned_fd_unchecked(without_blocking(end)?).map(Some);
    let (mut output, mut errors) = (open(ends.output)?, open(ends.errors)?);
    let (mut exit_code, mut reads_left) = (None, LAST_READS);
    while exit_code.is_none() || (reads_left > 0 && (output.is_some() || errors.is_some())) {
        let chunk = tokio::select! {
            biased;
            code = &mut *ended, if exit_code.is_none() => {
                exit_code = Some(code);
                continue;
            }
            gone = &mut taking, if exit_code.is_none() => return gone,
            data = read(&mut errors) => Chunk { errors: data, ..Chunk::default() },
            data = read(&mut output) => Chunk { data, ..Chunk::default() },
            () = sleep_until(Instant::now() + LAST_OUTPUT), if exit_code.is_some() => break,
        };
        reads_left -= u32::from(exit_code.is_some());
        // Input goes on meanwhile, or a visitor who is writing would never get to reading.
        tokio::select! {
            sent = write_message(&mut to, &chunk) => if sent.is_err() && exit_code.is_none() { return sent },
            gone = &mut taking, if exit_code.is_none() => return gone,
        }
    }
    write_message(&mut to, &Chunk { exit_code, ..Chunk::default() }).await.or(Ok(()))
}

/// Nothing once, at its end. After that it never returns.
async fn read(end: &mut Option<pipe::Receiver>) -> Vec<u8> {
    let Some(open) = end else { return std::future::pending().await };
    let mut data = Vec::with_capacity(READ_BYTES);
    if open.read_buf(&mut data).await.unwrap_or(0) == 0 {
        *end = None;
    }
    data
}
