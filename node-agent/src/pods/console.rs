//! A program's standard streams, as pipes or as a terminal.

use std::{
    fs::File,
    io::{self, PipeWriter},
    os::fd::OwnedFd,
    thread,
};

use allot_bus_schemas::{Terminal, WorkloadSpec};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use rustix::{
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{Winsize, tcsetwinsize},
};

/// The traditional size of a terminal, for a client that does not give one.
const DEFAULT_ROWS: u16 = 24;
const DEFAULT_COLUMNS: u16 = 80;

/// One side's descriptors for a program's standard streams.
pub struct Streams {
    pub stdin: OwnedFd,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
}

/// Both sides of a program's standard streams. The shim is the process that supervises the pod.
pub struct Console {
    pub shim: Streams,
    pub program: Streams,
}

impl Console {
    /// Opens a pseudo-terminal of the given size, or three pipes if there is none.
    pub fn open(terminal: Option<&Terminal>) -> io::Result<Self> {
        match terminal {
            Some(size) => Self::terminal(size),
            None => Self::pipes(),
        }
    }

    fn pipes() -> io::Result<Self> {
        let (stdin_reader, stdin_writer) = io::pipe()?;
        let (stdout_reader, stdout_writer) = io::pipe()?;
        let (stderr_reader, stderr_writer) = io::pipe()?;
        Ok(Self {
            shim: Streams {
                stdin: stdin_writer.into(),
                stdout: stdout_reader.into(),
                stderr: stderr_reader.into(),
            },
            program: Streams {
                stdin: stdin_reader.into(),
                stdout: stdout_writer.into(),
                stderr: stderr_writer.into(),
            },
        })
    }

    fn terminal(size: &Terminal) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags)?;
        unlockpt(&master)?;
        resize(&master, size, None);
        let slave = ioctl_tiocgptpeer(&master, flags)?;
        // A terminal merges standard error into standard output. So the shim's `stderr` is a pipe
        // without a writer, which reads as empty.
        let (ended_pipe, _) = io::pipe()?;
        Ok(Self {
            shim: Streams { stdin: master.try_clone()?, stdout: master, stderr: ended_pipe.into() },
            program: Streams {
                stdin: slave.try_clone()?,
                stdout: slave.try_clone()?,
                stderr: slave,
            },
        })
    }
}

/// The streams of the pod's main program, whose output goes to the run's stored output.
pub struct MainConsole {
    /// The shim's end of the program's standard input.
    pub stdin: OwnedFd,
    pub program: Streams,
}

impl MainConsole {
    pub fn open(spec: &WorkloadSpec, output_pipe: &PipeWriter) -> io::Result<Self> {
        if spec.tty() {
            let Console { shim, program } = Console::terminal(&Terminal::default())?;
            let mut output_pipe = output_pipe.try_clone()?;
            thread::spawn(move || io::copy(&mut File::from(shim.stdout), &mut output_pipe));
            return Ok(Self { stdin: shim.stdin, program });
        }
        let (stdin_reader, stdin_writer) = io::pipe()?;
        let program = Streams {
            stdin: stdin_reader.into(),
            stdout: output_pipe.try_clone()?.into(),
            stderr: output_pipe.try_clone()?.into(),
        };
        Ok(Self { stdin: stdin_writer.into(), program })
    }
}

/// Sets a terminal's size.
///
/// `engine` is the container engine's process that relays the terminal. The terminal is not that
/// process's controlling terminal, so the kernel would not send it SIGWINCH.
pub fn resize(terminal: &OwnedFd, size: &Terminal, engine: Option<Pid>) {
    let or_default = |specified: u32, default| match u16::try_from(specified) {
        Ok(count) if count > 0 => count,
        _ => default,
    };
    let size = Winsize {
        ws_row: or_default(size.rows, DEFAULT_ROWS),
        ws_col: or_default(size.columns, DEFAULT_COLUMNS),
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    if tcsetwinsize(terminal, size).is_ok()
        && let Some(engine) = engine
    {
        kill(engine, Signal::SIGWINCH).ok();
    }
}
