//! Runs `allot up` in a temporary folder, and drives it from outside as a user would.
//!
//! A test starts a [`Cluster`], and gives it command lines without the leading `allot`. They run in
//! the test's folder, as the cluster's administrator. Each cluster has its own folder and ports, so
//! tests can run in parallel. Dropping the cluster stops it, and prints its logs if the test has
//! failed.
//!
//! Many tests pass `--hollow`. A hollow node reports pods as started without running any process.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
    process::{Child, Command, Output, Stdio},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use allot_bus::service::{Bus, read_config};
use allot_client::{Client, ConfigFile};
use allot_commands::ControlConfig;
use allot_deploy::Layout;
use allot_event_log::Log;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use tempfile::TempDir;

/// The path of the binary under test.
pub const ALLOT: &str = env!("CARGO_BIN_EXE_allot-under-test");

/// How long a test waits for anything. It is generous, because only a failing test waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// Most probes start a process, so a long wait polls less often to spare the other tests.
const FIRST_POLL_INTERVAL: Duration = Duration::from_millis(25);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Calls `probe` until it returns a value, and fails the test after [`TIMEOUT`]. `what` completes
/// the message "gave up waiting for".
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    let mut interval = FIRST_POLL_INTERVAL;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        sleep(interval);
        interval = interval.mul_f32(1.25).min(MAX_POLL_INTERVAL);
    }
}

/// Waits as [`wait_for`] does, until the condition is true.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || if condition() { Some(()) } else { None });
}

/// Returns whether the process exists and is not a zombie.
pub fn is_alive(pid: i32) -> bool {
    let Ok(stat) = fs::read_to_string(format!("/proc/{pid}/stat")) else { return false };
    // The state follows the program's name, which is in parentheses and may itself contain some.
    let after_name = stat.rsplit(')').next().unwrap();
    !after_name.trim().starts_with('Z')
}

/// Sends a signal to a process, which must exist.
pub fn signal(pid: i32, signal: Signal) {
    kill(Pid::from_raw(pid), signal).unwrap();
}

/// Decodes a program's output as UTF-8, replacing invalid bytes.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Returns one field of each object in a JSON array. A value that is not a string is given as JSON.
pub fn column(list: &Value, field: &str) -> Vec<String> {
    let to_text = |value: &Value| match value {
        Value::String(string) => string.clone(),
        other => other.to_string(),
    };
    list.as_array().unwrap().iter().map(|item| to_text(&item[field])).collect()
}

/// Runs a command to its end, with `input` as its standard input.
pub fn run_with_input(mut command: Command, input: &[u8]) -> Output {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    thread::scope(|scope| {
        // Another thread writes, so that a full output pipe cannot deadlock the two processes. The
        // write may fail, because a command is free to exit without reading all of its input.
        scope.spawn(move || stdin.write_all(input).ok());
        child.wait_with_output().unwrap()
    })
}

/// Asserts that a command run with `-o json` was refused, and returns the error's code and message.
#[track_caller]
pub fn refusal_of(output: &Output) -> (String, String) {
    assert_eq!(output.status.code(), Some(1), "{}{}", text(&output.stdout), text(&output.stderr));
    let error: Value = serde_json::from_slice(&output.stderr).unwrap();
    let code = error["code"].as_str().unwrap();
    let message = error["message"].as_str().unwrap();
    (code.to_owned(), message.to_owned())
}

/// A child process that is killed when this is dropped, so that it cannot outlive its test.
pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

pub struct Cluster {
    /// The test's folder. It holds `up.log`, the cluster's `state` folder and the test's own files.
    folder: TempDir,
    /// The paths within the `state` folder.
    pub layout: Layout,
    /// The flags of `allot up`. A change takes effect at the next [`Self::resume`].
    pub flags: String,
    /// Environment variables for `allot up` and for every other command.
    variables: Vec<(String, String)>,
    /// The `allot up` process, or `None` while the cluster is stopped.
    up: Option<Child>,
}

impl Cluster {
    /// Runs `allot up` with these flags, and waits until the cluster is ready.
    pub fn start(flags: &str) -> Self {
        Self::start_with(flags, &[])
    }

    /// Starts a cluster whose services and commands all get these environment variables.
    pub fn start_with(flags: &str, variables: &[(&str, &str)]) -> Self {
        let mut cluster = Self::not_started(flags, variables);
        cluster.resume();
        cluster
    }

    /// Creates only the test's folder, so that a test can prepare it before [`Self::resume`].
    pub fn not_started(flags: &str, variables: &[(&str, &str)]) -> Self {
        let variables =
            variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let folder = tempfile::tempdir().unwrap();
        let layout = Layout::at(&folder.path().join("state")).unwrap();
        Self { folder, layout, flags: flags.to_owned(), variables, up: None }
    }

    /// Starts a stopped cluster on its existing state, and waits until it is ready. The output of
    /// `allot up` replaces the contents of `up.log`.
    pub fn resume(&mut self) {
        let log_file = File::create(self.path("up.log")).unwrap();
        let mut command = self.command(&format!("up --port 0 {}", self.flags));
        command.arg("--dir").arg(self.layout.root());
        command.stdin(Stdio::null()).stdout(log_file.try_clone().unwrap()).stderr(log_file);
        self.up = Some(command.spawn().unwrap());

        wait_until("allot up", || {
            let log = fs::read_to_string(self.path("up.log")).unwrap();
            let exit_status = self.up.as_mut().unwrap().try_wait().unwrap();
            assert!(exit_status.is_none(), "allot up ended: {log}");
            log.lines().any(|line| line.starts_with("ready"))
        });
    }

    /// Sends this signal to `allot up`, if it is running, and waits for it to exit.
    pub fn stop(&mut self, stop_signal: Signal) {
        if let Some(mut up) = self.up.take()
            && up.try_wait().unwrap().is_none()
        {
            signal(up.id() as i32, stop_signal);
            up.wait().unwrap();
        }
    }

    /// Kills `allot up`, and waits for its services to die with it. Workloads keep running.
    pub fn crash(&mut self) {
        let service_pids = column(&self.ask("status")["components"], "pid");
        self.stop(Signal::SIGKILL);
        wait_until("the services to end", || {
            !service_pids.iter().any(|pid| is_alive(pid.parse().unwrap()))
        });
    }

    /// Waits until `allot status` lists a live component of this name, such as `control-1` or
    /// `node-1`, and returns its process id. Tests also call this only to wait for a component.
    pub fn pid_of(&self, name: &str) -> i32 {
        wait_for(name, || {
            let status = self.ask("status");
            let components = status["components"].as_array().unwrap();
            let component = components.iter().find(|component| component["name"] == name)?;
            let pid = component["pid"].as_i64().unwrap() as i32;
            if is_alive(pid) { Some(pid) } else { None }
        })
    }

    /// Returns the path of a file in the test's folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Prepares an `allot` command. `line` is split into words as a shell would split it, but
    /// nothing in it is expanded.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(ALLOT);
        command
            .args(shlex::split(line).unwrap())
            .envs(self.variables.clone())
            .env("ALLOT_CONFIG", self.layout.admin_config())
            .current_dir(self.folder.path());
        command
    }

    /// Runs a command to its end, whether it succeeds or not.
    pub fn run(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    /// Runs a command that must succeed, and returns its standard output.
    #[track_caller]
    pub fn print(&self, line: &str) -> String {
        let output = self.run(line);
        assert!(output.status.success(), "{line}: {}", text(&output.stderr));
        text(&output.stdout)
    }

    /// Runs a command that must succeed, with `-o json`, and returns its parsed output.
    #[track_caller]
    pub fn ask(&self, line: &str) -> Value {
        serde_json::from_str(&self.print(&format!("-o json {line}"))).unwrap()
    }

    /// Runs a command that must be refused, and returns the error's code and message.
    #[track_caller]
    pub fn refusal(&self, line: &str) -> (String, String) {
        refusal_of(&self.run(&format!("-o json {line}")))
    }

    /// Runs `allot apply` on a manifest, whether it succeeds or not.
    pub fn try_apply(&self, yaml: &str) -> Output {
        run_with_input(self.command("-o json apply -f -"), yaml.as_bytes())
    }

    /// Applies a manifest that must be accepted, and returns the results for its objects.
    #[track_caller]
    pub fn apply(&self, yaml: &str) -> Value {
        let output = self.try_apply(yaml);
        assert!(output.status.success(), "{}", text(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// Submits a training workload that runs a shell script in the test's folder. `workload` is its
    /// name, followed by any flags.
    #[track_caller]
    pub fn submit(&self, workload: &str, script: &str) -> Value {
        let script = shlex::try_quote(script).unwrap();
        self.ask(&format!("training submit {workload} --working-dir . -- sh -c {script}"))
    }

    /// Waits until a workload is in this phase, and returns its description. `workload` is its
    /// name, followed by any flags. The test fails at once if the workload ends in another phase.
    #[track_caller]
    pub fn wait_for_phase(&self, phase: &str, workload: &str) -> Value {
        wait_for(&format!("{workload} to be {phase}"), || {
            let description = self.ask(&format!("workload describe {workload}"));
            let current = &description["phase"];
            if current == phase {
                return Some(description);
            }
            assert!(current != "Completed" && current != "Failed", "{description}");
            None
        })
    }

    /// Waits until a file in the test's folder has at least `count` whole lines, and returns all of
    /// its lines.
    #[track_caller]
    pub fn lines(&self, file: &str, count: usize) -> Vec<String> {
        wait_for(file, || {
            let contents = fs::read_to_string(self.path(file)).ok()?;
            if contents.matches('\n').count() < count {
                return None;
            }
            Some(contents.lines().map(str::to_owned).collect())
        })
    }

    /// Waits for a workload to write a process id as the first line of this file, and returns it.
    #[track_caller]
    pub fn wait_for_pid_file(&self, file: &str) -> i32 {
        self.lines(file, 1)[0].parse().unwrap()
    }

    /// Writes an empty file in the test's folder. Scripts wait for such a file as their cue.
    pub fn touch(&self, file: &str) {
        fs::write(self.path(file), "").unwrap();
    }

    /// Loads the administrator's configuration file.
    pub fn admin(&self) -> ConfigFile {
        ConfigFile::load(&self.layout.admin_config()).unwrap()
    }

    /// Connects to the bus as the administrator.
    pub async fn client(&self) -> Client {
        Client::connect(self.admin()).await.unwrap()
    }

    /// Loads the control service's configuration, which includes its keys.
    pub fn control_config(&self) -> ControlConfig {
        read_config(&self.layout.config("control.json")).unwrap()
    }

    /// Opens the event log directly, with the control service's credentials.
    pub async fn log(&self) -> Log {
        let bus = Bus::connect(&self.control_config().bus, "test").await.unwrap();
        Log::open(&bus).await.unwrap()
    }

    /// Prints what `allot up` wrote, and the end of some pods' output. It skips whatever cannot be
    /// read, because it runs during a panic and a second panic would abort all of the tests.
    fn print_logs(&self) {
        let up_log = fs::read_to_string(self.path("up.log")).unwrap_or_default();
        eprintln!("allot up said:\n{up_log}");

        let script = "find . -path '*/pods/*' -name 'output*' -type f -size +0 | sort \
                      | tail -n 6 | xargs -r tail -v -n 20";
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).current_dir(self.folder.path());
        if let Ok(output) = shell.output() {
            eprintln!("{}", text(&output.stdout));
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.stop(Signal::SIGTERM);
        if thread::panicking() {
            self.print_logs();
        }
    }
}
