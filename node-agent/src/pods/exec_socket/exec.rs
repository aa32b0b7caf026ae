//! An exec session: a further program that runs with the pod's user, limits and variables.
//!
//! The shim, the process that supervises the pod, relays the program's streams and, at the end, its
//! exit code. If the client disconnects first, the program gets SIGHUP.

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
    net::{
        UnixStream,
        unix::{OwnedReadHalf, pipe},
    },
    time::{sleep, timeout},
};

use super::{Container, RunningPod};
use crate::{
    machine::engine::Engine,
    pods::{
        console::{Console, Streams, resize},
        enter::Entry,
        environment::{self, Variables},
        process,
        shim::Pod,
        starter::{self, VariablePipe},
    },
};

const READ_BYTES: usize = 32 * 1024;

/// A process that the program has left running may keep the output open for ever. So once the
/// program has ended, the shim reads only until the output pauses for this long, and at most this
/// many times.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);
const MAX_DRAIN_READS: u32 = 64;

/// How long the shim waits for the program to end after SIGHUP. The program may ignore the signal,
/// as it does under `nohup`.
const HANG_UP_TIMEOUT: Duration = Duration::from_secs(2);

/// Reported when the real exit code is unknown, as `ssh` does.
const UNKNOWN_EXIT_CODE: i32 = 255;

/// Ctrl-D. A terminal's input cannot be closed, so this key is how it ends.
const END_OF_INPUT_KEY: u8 = 0x04;

pub struct ExecSession {
    streams: Streams,
    has_terminal: bool,
    /// The program itself on the host, or the engine's process that relays it from a container.
    process: Pid,
    exit_code: BoxFuture<'static, i32>,
    /// This is set if the pod is a container.
    starter: Option<WaitingStarter>,
}

/// The starter, a small program in the container that waits for the environment variables and then
/// executes the session's program.
struct WaitingStarter {
    pipe: VariablePipe,
    variables: Variables,
}

pub fn start(pod: &Pod, running: &RunningPod, open: &Open) -> anyhow::Result<ExecSession> {
    let mut variables = environment::of(pod)?;
    if let Some(terminal) = &open.terminal
        && !terminal.name.is_empty()
        && !terminal.name.contains('\0')
    {
        variables.insert("TERM".into(), terminal.name.clone().into_bytes());
    }
    let console = Console::open(open.terminal.as_ref()).context("cannot give it a terminal")?;
    match (&pod.launch.engine, &running.container) {
        (Some(engine), Some(container)) => {
            start_in_container(pod, engine, container, open, variables, console)
        }
        _ => start_on_host(pod, open, variables, console),
    }
}

fn start_on_host(
    pod: &Pod,
    open: &Open,
    variables: Variables,
    console: Console,
) -> anyhow::Result<ExecSession> {
    let has_terminal = open.terminal.is_some();
    let entry = Entry { command: open.command.clone(), variables, has_terminal, has_input: true };
    let process = process::spawn_exec(pod, &entry, &console.shim.stdin, console.program)?;
    let exit_code =
        process::await_exec(pod, process).map(|code| code.unwrap_or(UNKNOWN_EXIT_CODE)).boxed();
    Ok(ExecSession { streams: console.shim, has_terminal, process, exit_code, starter: None })
}

fn start_in_container(
    pod: &Pod,
    engine: &Engine,
    container: &Container,
    open: &Open,
    variables: Variables,
    console: Console,
) -> anyhow::Result<ExecSession> {
    let has_terminal = open.terminal.is_some();
    let pipe = VariablePipe::new(pod)?;
    let mut command = engine.command(&["exec", "--interactive", engine.no_detach_keys()]);
    if has_terminal {
        command.arg("--tty");
    }
    let mut child = command
        .args(["--", &container.id, &starter::path(pod, "starter")])
        .args(["exec", &pipe.path_in_container(), &container.working_dir])
        .args(&open.command)
        .stdin(console.program.stdin)
        .stdout(console.program.stdout)
        .stderr(console.program.stderr)
        .spawn()?;
    let process = Pid::from_raw(child.id().context("it has ended at once")?.cast_signed());
    let exit_code = async move {
        child.wait().await.ok().and_then(|status| status.code()).unwrap_or(UNKNOWN_EXIT_CODE)
    };
    Ok(ExecSession {
        streams: console.shim,
        has_terminal,
        process,
        exit_code: exit_code.boxed(),
        starter: Some(WaitingStarter { pipe, variables }),
    })
}

impl ExecSession {
    /// Returns when the program has ended, or the client has gone.
    pub async fn run(self, client: UnixStream) {
        let Self { streams, has_terminal, process, mut exit_code, mut starter } = self;
        let engine = if starter.is_some() { Some(process) } else { None };
        let send_variables = async {
            if let Some(starter) = &mut starter {
                starter.pipe.send(&starter.variables).await;
            }
            std::future::pending().await
        };
        let has_ended = tokio::select! {
            result = relay(streams, has_terminal, engine, &mut exit_code, client) => result.is_ok(),
            () = send_variables => false,
        };
        if has_ended {
            return;
        }
        if let Some(starter) = &starter {
            starter.pipe.hang_up();
        } else {
            killpg(process, Signal::SIGHUP).ok();
        }
        timeout(HANG_UP_TIMEOUT, exit_code).await.ok();
    }
}

/// Relays the program's streams and its exit code. It fails if the client goes before the program
/// ends.
async fn relay(
    streams: Streams,
    has_terminal: bool,
    engine: Option<Pid>,
    program_exit: &mut BoxFuture<'static, i32>,
    client: UnixStream,
) -> io::Result<()> {
    let (from_client, mut to_client) = client.into_split();
    let terminal = if has_terminal { Some(streams.stdin.try_clone()?) } else { None };
    let stdin = pipe::Sender::from_owned_fd_unchecked(set_nonblocking(streams.stdin)?)?;
    let mut client_gone = pin!(relay_input(from_client, stdin, terminal, engine));
    let mut stdout = OutputReader::new(streams.stdout)?;
    let mut stderr = OutputReader::new(streams.stderr)?;

    let exit_code = loop {
        let chunk = tokio::select! {
            biased;
            code = &mut *program_exit => break code,
            error = &mut client_gone => return Err(error),
            chunk = next_output(&mut stdout, &mut stderr) => chunk,
        };
        // Input goes on during the write, or a client that is writing would never get to reading.
        tokio::select! {
            sent = write_message(&mut to_client, &chunk) => sent?,
            error = &mut client_gone => return Err(error),
        }
    };

    // The program has ended, so it no longer matters whether the client is still there.
    for _ in 0..MAX_DRAIN_READS {
        if stdout.has_ended() && stderr.has_ended() {
            break;
        }
        let chunk = tokio::select! {
            biased;
            chunk = next_output(&mut stdout, &mut stderr) => chunk,
            () = sleep(DRAIN_TIMEOUT) => break,
        };
        write_message(&mut to_client, &chunk).await.ok();
    }
    let last = Chunk { exit_code: Some(exit_code), ..Chunk::default() };
    write_message(&mut to_client, &last).await.ok();
    Ok(())
}

/// Passes the client's input on to the program. It returns only when the client has gone.
async fn relay_input(
    mut client: OwnedReadHalf,
    stdin: pipe::Sender,
    terminal: Option<OwnedFd>,
    engine: Option<Pid>,
) -> io::Error {
    let mut open_stdin = Some(stdin);
    loop {
        let mut chunk = match read_message::<Chunk>(&mut client).await {
            Ok(Some(chunk)) => chunk,
            Ok(None) => return io::ErrorKind::UnexpectedEof.into(),
            Err(error) => return error,
        };
        if let Some(terminal) = &terminal {
            if let Some(size) = &chunk.resized {
                resize(terminal, size, engine);
            }
            if chunk.input_ended {
                chunk.data.push(END_OF_INPUT_KEY);
            }
        }
        if let Some(stdin) = &mut open_stdin {
            // The write fails if the program has closed its input, and the session goes on
            // regardless.
            stdin.write_all(&chunk.data).await.ok();
        }
        if chunk.input_ended {
            open_stdin = None;
        }
    }
}

async fn next_output(stdout: &mut OutputReader, stderr: &mut OutputReader) -> Chunk {
    tokio::select! {
        biased;
        errors = stderr.read() => Chunk { errors, ..Chunk::default() },
        data = stdout.read() => Chunk { data, ..Chunk::default() },
    }
}

/// The shim's end of the program's standard output or standard error, until that ends.
struct OutputReader(Option<pipe::Receiver>);

impl OutputReader {
    fn new(descriptor: OwnedFd) -> io::Result<Self> {
        Ok(Self(Some(pipe::Receiver::from_owned_fd_unchecked(set_nonblocking(descriptor)?)?)))
    }

    fn has_ended(&self) -> bool {
        self.0.is_none()
    }

    /// Returns no bytes once, when the stream ends. After that it never returns.
    async fn read(&mut self) -> Vec<u8> {
        let Some(pipe) = &mut self.0 else { return std::future::pending().await };
        let mut data = Vec::with_capacity(READ_BYTES);
        // A terminal reports its end as an error.
        if pipe.read_buf(&mut data).await.unwrap_or(0) == 0 {
            self.0 = None;
        }
        data
    }
}

fn set_nonblocking(descriptor: OwnedFd) -> io::Result<OwnedFd> {
    fcntl(&descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(descriptor)
}
