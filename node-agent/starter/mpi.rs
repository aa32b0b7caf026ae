//! A remote shell for MPI that needs no SSH keys, server or account in the image.
//!
//! Each worker runs `starter await-launcher [PROGRAM…]`, and `mpirun` runs `gang-shell HOST
//! COMMAND…` in place of `ssh`. The launcher, which is the pod that runs `mpirun`, sends the secret
//! that the gang's pods share and the command, each followed by a NUL. If the secret is right, the
//! worker runs the command and sends back its output, with the exit code as the last byte.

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

/// How long the launcher keeps trying to reach a worker, which may still be pulling its image.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1_800);
const CONNECT_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Requests are read one at a time, so a stranger can delay a launch by this much but cannot pile
/// up threads.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_REQUEST_BYTES: u64 = 128 * 1024;

fn required_variable(name: &str) -> io::Result<String> {
    match env::var(name) {
        Ok(value) if !value.is_empty() => Ok(value),
        _ => Err(io::Error::other(format!("{name} is not set"))),
    }
}

/// Looks a pod up in the gang's peers file, which has a line `NAME ADDRESS:PORT` for each pod.
fn address_of(name: &str) -> io::Result<SocketAddr> {
    let peers = fs::read_to_string(required_variable("ALLOT_GANG_PEERS")?)?;
    peers
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
        .ok_or_else(|| io::Error::other(format!("{name} is none of this workload's pods")))
}

/// Returns 255, as `ssh` does, for a command that did not start or that a signal ended.
fn exit_code(status: io::Result<ExitStatus>) -> u8 {
    status.ok().and_then(|status| status.code()).map_or(255, |code| code as u8)
}

/// Runs a command on a worker. The arguments are those that `mpirun` would give to `ssh`.
pub fn launch(args: impl Iterator<Item = OsString>) -> io::Result<ExitCode> {
    let mut args = args.skip_while(|arg| arg.as_bytes().starts_with(b"-"));
    let host = args.next().unwrap_or_default();
    let mut worker = connect(address_of(&host.to_string_lossy())?)?;

    let command = args.collect::<Vec<_>>().join(" ".as_ref());
    let secret = required_variable("ALLOT_GANG_SECRET")?;
    worker.write_all(&[secret.as_bytes(), b"\0", command.as_bytes(), b"\0"].concat())?;

    // The newest byte is always held back, because it is the exit code if nothing follows it.
    let mut last_byte = None;
    let mut buffer = [0; 4096];
    while let count @ 1.. = worker.read(&mut buffer)? {
        io::stdout().write_all(&[last_byte.as_slice(), &buffer[..count - 1]].concat())?;
        last_byte = Some(buffer[count - 1]);
    }
    last_byte.map(ExitCode::from).ok_or_else(|| io::Error::other("it has closed the connection"))
}

fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let started_at = Instant::now();
    loop {
        let result = TcpStream::connect_timeout(&address, REQUEST_TIMEOUT);
        if result.is_ok() || started_at.elapsed() >= CONNECT_TIMEOUT {
            return result;
        }
        thread::sleep(CONNECT_RETRY_INTERVAL);
    }
}

/// Serves the launcher until the program in `args` ends, or for ever if there is no program.
pub fn serve(mut args: impl Iterator<Item = OsString>) -> io::Result<ExitCode> {
    let listener = TcpListener::bind(address_of(&required_variable("ALLOT_POD")?)?)?;
    let secret = required_variable("ALLOT_GANG_SECRET")?;
    let server = thread::spawn(move || {
        for launcher in listener.incoming().flatten() {
            if let Ok(command) = read_request(&launcher, secret.as_bytes()) {
                thread::spawn(move || run_command(launcher, &command));
            }
        }
    });
    let Some(program) = args.next() else {
        return Ok(server.join().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS));
    };
    let status = Command::new(program).args(args).spawn()?.wait();
    Ok(exit_code(status).into())
}

/// Returns the request's command, if the request starts with the right secret.
fn read_request(launcher: &TcpStream, secret: &[u8]) -> io::Result<Vec<u8>> {
    launcher.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    let mut fields = BufReader::new(launcher.take(MAX_REQUEST_BYTES)).split(0);
    let mut next_field = || fields.next().unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()));
    if !equal_in_constant_time(&next_field()?, secret) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    next_field()
}

/// Compares in a time that does not tell how many bytes were right.
fn equal_in_constant_time(left: &[u8], right: &[u8]) -> bool {
    let differences = left.iter().zip(right).fold(0, |bits, (a, b)| bits | (a ^ b));
    left.len() == right.len() && differences == 0
}

fn run_command(mut launcher: TcpStream, command: &[u8]) -> io::Result<()> {
    let status = Command::new("/bin/sh")
        .arg("-c")
        .arg(OsStr::from_bytes(command))
        .stdin(Stdio::null())
        .stdout(OwnedFd::from(launcher.try_clone()?))
        .stderr(OwnedFd::from(launcher.try_clone()?))
        .status();
    launcher.write_all(&[exit_code(status)])?;
    launcher.shutdown(Shutdown::Both)
}
