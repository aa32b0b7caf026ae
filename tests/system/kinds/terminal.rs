//! A command on a terminal of the test's.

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

pub struct Terminal {
    keys: File,
    screen: Arc<Mutex<Vec<u8>>>,
    process: Background,
}

impl Terminal {
    /// It returns once the command passes every key on.
    pub fn run(command: Command) -> Self {
        let terminal = Self::start(command);
        wait_until("raw mode", || terminal.is_raw());
        terminal
    }

    /// Of 30 rows and 100 columns.
    pub fn start(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keys = File::from(openpt(flags).unwrap());
        unlockpt(&keys).unwrap();
        tcsetwinsize(&keys, Winsize { ws_row: 30, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
        let [input, output, errors] = [(); 3].map(|()| ioctl_tiocgptpeer(&keys, flags).unwrap());
        let process = Background(
            command
                .env("TERM", "vt100")
                .stdin(input)
                .stdout(output)
                .stderr(errors)
                .spawn()
                .unwrap(),
        );
        let (screen, mut source) = (Arc::<Mutex<Vec<u8>>>::default(), keys.try_clone().unwrap());
        let shown = screen.clone();
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = source.read(&mut buffer) {
                shown.lock().unwrap().extend(&buffer[..count]);
            }
        });
        Self { keys, screen, process }
    }

    pub fn is_raw(&self) -> bool {
        !tcgetattr(&self.keys).unwrap().local_modes.contains(LocalModes::ICANON)
    }

    pub fn press(&self, keys: &str) {
        (&self.keys).write_all(keys.as_bytes()).unwrap();
    }

    fn shows(&self, wanted: &str) -> bool {
        text(&self.screen.lock().unwrap()).contains(wanted)
    }

    #[track_caller]
    pub fn expect(&self, wanted: &str) {
        wait_until(wanted, || self.shows(wanted));
    }

    /// Until the shell at the other end has the size too.
    #[track_caller]
    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.keys, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        signal(self.process.0.id() as i32, Signal::SIGWINCH);
        wait_until("the new size", || {
            self.press("stty size\r");
            self.shows(&format!("{ws_row} {ws_col}"))
        });
    }

    #[track_caller]
    pub fn status(&mut self) -> Option<i32> {
        wait_for("the command to end", || self.process.0.try_wait().unwrap()).code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("the terminal shows:\n{}", text(&self.screen.lock().unwrap()));
        }
    }
}
