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

/// The program's ends, or the shim's.
pub struct Ends {
    pub input: OwnedFd,
    pub output: OwnedFd,
    pub errors: OwnedFd,
}

impl Ends {
    /// The shim's, and then the program's.
    pub fn pairs(terminal: Option<&Terminal>) -> io::Result<(Self, Self)> {
        let Some(size) = terminal else {
            let (input, output, errors) = (io::pipe()?, io::pipe()?, io::pipe()?);
            let ours =
                Self { input: input.1.into(), output: output.0.into(), errors: errors.0.into() };
            return Ok((
                ours,
                Self { input: input.0.into(), output: output.1.into(), errors: errors.1.into() },
            ));
        };
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = openpt(flags)?;
        unlockpt(&ours)?;
        resize(&ours, size, None);
        let theirs = ioctl_tiocgptpeer(&ours, flags)?;
        let theirs =
            Self { input: theirs.try_clone()?, output: theirs.try_clone()?, errors: theirs };
        Ok((Self { input: ours.try_clone()?, output: ours, errors: io::pipe()?.0.into() }, theirs))
    }

    /// For the pod's own program, whose output goes to the sink. The first is the shim's end of its input.
    pub fn of_pod(spec: &WorkloadSpec, sink: &PipeWriter) -> io::Result<(OwnedFd, Self)> {
        if !spec.tty() {
            let (theirs, ours) = io::pipe()?;
            let ends = Self {
                input: theirs.into(),
                output: sink.try_clone()?.into(),
                errors: sink.try_clone()?.into(),
            };
            return Ok((ours.into(), ends));
        }
        let ((ours, theirs), mut sink) =
            (Self::pairs(Some(&Terminal::default()))?, sink.try_clone()?);
        thread::spawn(move || io::copy(&mut File::from(ours.output), &mut sink));
        Ok((ours.input, theirs))
    }
}

/// The terminal does not control an engine's process, so that is told.
pub fn resize(terminal: &OwnedFd, size: &Terminal, engine: Option<Pid>) {
    let or =
        |stated: u32, usual| u16::try_from(stated).ok().filter(|count| *count > 0).unwrap_or(usual);
    let size = Winsize {
        ws_row: or(size.rows, 24),
        ws_col: or(size.columns, 80),
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    if let (Ok(()), Some(engine)) = (tcsetwinsize(terminal, size), engine) {
        kill(engine, Signal::SIGWINCH).ok();
    }
}
