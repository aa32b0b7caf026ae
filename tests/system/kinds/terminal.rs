//! Runs a command on a pseudo-terminal, so that a test can type to it and read what it shows.

use std::{
    fs::File,
    io::{Read, Write},
    process::Command,
    sync::{Arc, Mutex},
    thread,
};

use nix::sys::signal::Signal;
use rustix::{
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize},
};

use crate::system::cluster::{Background, signal, text, wait_for, wait_until};

/// A command that runs on a pseudo-terminal. Dropping this kills the command.
pub struct Terminal {
    /// The test's end of the pseudo-terminal.
    master: File,
    /// Everything that the command has printed so far, including escape sequences.
    screen: Arc<Mutex<Vec<u8>>>,
    process: Background,
}

impl Terminal {
    /// Starts the command, and waits until it has put the terminal in raw mode. From then on, every
    /// key that the test presses reaches the command unchanged.
    pub fn run(command: Command) -> Self {
        let terminal = Self::start(command);
        wait_until("raw mode", || terminal.is_raw());
        terminal
    }

    /// Starts the command on a terminal of 30 rows and 100 columns, and returns at once.
    pub fn start(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        set_size(&master, 30, 100);

        let open_peer = || ioctl_tiocgptpeer(&master, flags).unwrap();
        command.env("TERM", "vt100").stdin(open_peer()).stdout(open_peer()).stderr(open_peer());
        let process = Background(command.spawn().unwrap());

        let screen = Arc::<Mutex<Vec<u8>>>::default();
        let shared_screen = screen.clone();
        let mut output = master.try_clone().unwrap();
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut buffer) {
                shared_screen.lock().unwrap().extend(&buffer[..count]);
            }
        });
        Self { master, screen, process }
    }

    /// Returns whether the terminal passes on single keys rather than whole lines.
    pub fn is_raw(&self) -> bool {
        !tcgetattr(&self.master).unwrap().local_modes.contains(LocalModes::ICANON)
    }

    /// Types these keys. The Enter key is `\r`.
    pub fn press(&self, keys: &str) {
        (&self.master).write_all(keys.as_bytes()).unwrap();
    }

    fn has_shown(&self, expected: &str) -> bool {
        text(&self.screen.lock().unwrap()).contains(expected)
    }

    /// Waits until this text appears anywhere in what the terminal has shown since it started.
    #[track_caller]
    pub fn expect(&self, expected: &str) {
        wait_until(expected, || self.has_shown(expected));
    }

    /// Resizes the terminal, and waits until the shell in the pod reports the new size.
    #[track_caller]
    pub fn resize(&self, rows: u16, columns: u16) {
        set_size(&self.master, rows, columns);
        // This is not the command's controlling terminal, so the kernel does not signal it.
        signal(self.process.0.id() as i32, Signal::SIGWINCH);
        wait_until("the new size", || {
            self.press("stty size\r");
            self.has_shown(&format!("{rows} {columns}"))
        });
    }

    /// Waits for the command to end. Returns its exit code, or `None` if a signal killed it.
    #[track_caller]
    pub fn status(&mut self) -> Option<i32> {
        wait_for("the command to end", || self.process.0.try_wait().unwrap()).code()
    }
}

fn set_size(master: &File, rows: u16, columns: u16) {
    let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    tcsetwinsize(master, size).unwrap();
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("the terminal shows:\n{}", text(&self.screen.lock().unwrap()));
        }
    }
}
