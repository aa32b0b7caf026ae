//! What MPI otherwise takes SSH for, without keys, a server or an account in the image.
//!
//! A worker runs `starter await-launcher [PROGRAM…]`, and `mpirun` runs `gang-shell HOST COMMAND…`. That sends the gang's
//! secret and the command, each with a NUL after it. It gets back the command's output, and its status as the last byte.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    process::{Command, ExitCode, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

/// A worker may still be pulling its image.
const TIMEOUT: Duration = Duration::from_secs(1_800);
const TRY_AGAIN: Duration = Duration::from_millis(100);

/// Requests are read one at a time, so a stranger can hold up a launch but cannot pile up threads.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const REQUEST_BYTES: u64 = 128 * 1024;

fn variable(name: &str) -> io::Result<String> {
    env::var(name)
        .ok()
        .filter(|value| !value.is_empty())
        .ok_or_else(|| io::Error::other(format!("{name} is not set")))
}

/// The file has a line `NAME ADDRESS:PORT` for each pod.
fn address_of(name: &str) -> io::Result<SocketAddr> {
    let peers = fs::read_to_string(variable("ALLOT_GANG_PEERS")?)?;
    let found =
        peers.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok());
    found.ok_or_else(|| io::Error::other(format!("{name} is none of this workload's pods")))
}

fn status_byte(status: io::Result<ExitStatus>) -> u8 {
    status.ok().and_then(|status| status.code()).map_or(255, |code| code as u8)
}

pub fn launch(words: impl Iterator<Item = OsString>) -> io::Result<ExitCode> {
    let mut words = words.skip_while(|word| word.as_bytes().starts_with(b"-"));
    let (address, began) =
        (address_of(&words.next().unwrap_or_default().to_string_lossy())?, Instant::now());
    let mut worker = loop {
        match TcpStream::connect_timeout(&address, REQUEST_TIMEOUT) {
            Err(_) if began.elapsed() < TIMEOUT => thread::sleep(TRY_AGAIN),
            outcome => break outcome?,
        }
    };
    let command = words.collect::<Vec<_>>().join(" ".as_ref());
    worker.write_all(
        &[variable("ALLOT_GANG_SECRET")?.as_bytes(), b"\0", command.as_bytes(), b"\0"].concat(),
    )?;
    let (mut last, mut buffer) = (None, [0; 4096]);
    while let count @ 1.. = worker.read(&mut buffer)? {
        io::stdout().write_all(&[last.as_slice(), &buffer[..count - 1]].concat())?;
        last = Some(buffer[count - 1]);
    }
    last.map(ExitCode::from).ok_or_else(|| io::Error::other("it has closed the connection"))
}

pub fn serve(mut words: impl Iterator<Item = OsString>) -> io::Result<ExitCode> {
    let (listener, secret) =
        (TcpListener::bind(address_of(&variable("ALLOT_POD")?)?)?, variable("ALLOT_GANG_SECRET")?);
    let serving = thread::spawn(move || {
        for launcher in listener.incoming().flatten() {
            if let Ok(command) = read_request(&launcher, secret.as_bytes()) {
                thread::spawn(move || run(launcher, &command));
            }
        }
    });
    let Some(program) = words.next() else {
        return Ok(serving.join().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS));
    };
    Ok(status_byte(Command::new(program).args(words).spawn()?.wait()).into())
}

fn read_request(launcher: &TcpStream, secret: &[u8]) -> io::Result<Vec<u8>> {
    launcher.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    let mut parts = BufReader::new(launcher.take(REQUEST_BYTES)).split(0);
    let mut next = || parts.next().unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()));
    let stated = next()?;
    // In a time that does not tell how much of it was right.
    let differences = stated.iter().zip(secret).fold(0, |sum, (a, b)| sum | (a ^ b));
    if stated.len() == secret.len() && differences == 0 {
        next()
    } else {
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

fn run(mut launcher: TcpStream, command: &[u8]) -> io::Result<()> {
    let [output, errors] = [launcher.try_clone()?, launcher.try_clone()?].map(OwnedFd::from);
    let mut shell = Command::new("/bin/sh");
    let status = shell
        .arg("-c")
        .arg(OsStr::from_bytes(command))
        .stdin(Stdio::null())
        .stdout(output)
        .stderr(errors)
        .status();
    launcher.write_all(&[status_byte(status)]).and_then(|()| launcher.shutdown(Shutdown::Both))
}
