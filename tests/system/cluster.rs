//! `allot up` in a temporary folder, driven from outside as a user would.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
    process::{Child, Command, Output, Stdio},
    thread::sleep,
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

pub const ALLOT: &str = env!("CARGO_BIN_EXE_allot-under-test");

/// Generous, since it only matters when a test is about to fail.
pub const TIMEOUT: Duration = Duration::from_secs(120);

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        sleep(Duration::from_millis(25));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

pub fn is_alive(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat"))
        .is_ok_and(|stat| !stat.rsplit(')').next().unwrap().trim().starts_with('Z'))
}

pub fn signal(pid: i32, signal: Signal) {
    kill(Pid::from_raw(pid), signal).unwrap();
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// One field of each of a list's objects.
pub fn column(list: &Value, field: &str) -> Vec<String> {
    let show = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    list.as_array().unwrap().iter().map(|item| show(&item[field])).collect()
}

pub fn run_with_input(mut command: Command, input: &[u8]) -> Output {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut pipe = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || pipe.write_all(input).ok());
        child.wait_with_output().unwrap()
    })
}

/// A process that ends with its test.
pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

pub struct Cluster {
    folder: TempDir,
    pub layout: Layout,
    pub flags: String,
    /// Of `allot up`, and of every command.
    variables: Vec<(String, String)>,
    up: Option<Child>,
}

impl Cluster {
    pub fn start(flags: &str) -> Self {
        Self::start_with(flags, &[])
    }

    pub fn start_with(flags: &str, variables: &[(&str, &str)]) -> Self {
        let mut cluster = Self::not_started(flags, variables);
        cluster.resume();
        cluster
    }

    pub fn not_started(flags: &str, variables: &[(&str, &str)]) -> Self {
        let variables =
            variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let folder = tempfile::tempdir().unwrap();
        let layout = Layout::at(&folder.path().join("state")).unwrap();
        Self { folder, layout, flags: flags.to_owned(), variables, up: None }
    }

    pub fn resume(&mut self) {
        let log = File::create(self.path("up.log")).unwrap();
        let mut command = self.command(&format!("up --port 0 {}", self.flags));
        command
            .arg("--dir")
            .arg(self.layout.root())
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        self.up = Some(command.spawn().unwrap());
        wait_until("allot up", || {
            let log = fs::read_to_string(self.path("up.log")).unwrap();
            assert!(
                self.up.as_mut().unwrap().try_wait().unwrap().is_none(),
                "allot up ended: {log}"
            );
            log.lines().any(|line| line.starts_with("ready"))
        });
    }

    pub fn stop(&mut self, how: Signal) {
        if let Some(mut up) = self.up.take()
            && up.try_wait().unwrap().is_none()
        {
            signal(up.id() as i32, how);
            up.wait().unwrap();
        }
    }

    pub fn crash(&mut self) {
        let services = column(&self.ask("status")["components"], "pid");
        self.stop(Signal::SIGKILL);
        wait_until("the services to end", || {
            !services.iter().any(|pid| is_alive(pid.parse().unwrap()))
        });
    }

    pub fn pid_of(&self, name: &str) -> i32 {
        wait_for(name, || {
            let status = self.ask("status");
            let component = status["components"]
                .as_array()
                .unwrap()
                .iter()
                .find(|component| component["name"] == name)?;
            Some(component["pid"].as_i64().unwrap() as i32).filter(|pid| is_alive(*pid))
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `line` is split as a shell would.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(ALLOT);
        command
            .args(shlex::split(line).unwrap())
            .envs(self.variables.clone())
            .env("ALLOT_CONFIG", self.layout.admin_config())
            .current_dir(self.folder.path());
        command
    }

    pub fn run(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    #[track_caller]
    pub fn print(&self, line: &str) -> String {
        let done = self.run(line);
        assert!(done.status.success(), "{line}: {}", text(&done.stderr));
        text(&done.stdout)
    }

    #[track_caller]
    pub fn ask(&self, line: &str) -> Value {
        serde_json::from_str(&self.print(&format!("-o json {line}"))).unwrap()
    }

    /// The code and the message.
    #[track_caller]
    pub fn refusal(&self, line: &str) -> (String, String) {
        refusal_of(&self.run(&format!("-o json {line}")))
    }

    pub fn try_apply(&self, yaml: &str) -> Output {
        run_with_input(self.command("-o json apply -f -"), yaml.as_bytes())
    }

    #[track_caller]
    pub fn apply(&self, yaml: &str) -> Value {
        let done = self.try_apply(yaml);
        assert!(done.status.success(), "{}", text(&done.stderr));
        serde_json::from_slice(&done.stdout).unwrap()
    }

    /// Submits a shell script that runs in the test's folder. `workload` is its name and its flags.
    #[track_caller]
    pub fn submit(&self, workload: &str, script: &str) -> Value {
        self.ask(&format!(
            "training submit {workload} --working-dir . -- sh -c {}",
            shlex::try_quote(script).unwrap()
        ))
    }

    #[track_caller]
    pub fn reach(&self, phase: &str, workload: &str) -> Value {
        wait_for(&format!("{workload} to be {phase}"), || {
            let seen = self.ask(&format!("workload describe {workload}"));
            assert!(
                seen["phase"] == phase
                    || (seen["phase"] != "Completed" && seen["phase"] != "Failed"),
                "{seen}"
            );
            (seen["phase"] == phase).then_some(seen)
        })
    }

    /// Waits until a workload has written this many whole lines to the file.
    #[track_caller]
    pub fn lines(&self, file: &str, count: usize) -> Vec<String> {
        let whole = wait_for(file, || {
            fs::read_to_string(self.path(file))
                .ok()
                .filter(|text| text.matches('\n').count() >= count)
        });
        whole.lines().map(str::to_owned).collect()
    }

    #[track_caller]
    pub fn pid_in(&self, file: &str) -> i32 {
        self.lines(file, 1)[0].parse().unwrap()
    }

    pub fn touch(&self, file: &str) {
        fs::write(self.path(file), "").unwrap();
    }

    pub fn admin(&self) -> ConfigFile {
        ConfigFile::load(&self.layout.admin_config()).unwrap()
    }

    pub async fn client(&self) -> Client {
        Client::connect(self.admin()).await.unwrap()
    }

    pub fn control_config(&self) -> ControlConfig {
        read_config(&self.layout.config("control.json")).unwrap()
    }

    /// As the services see it.
    pub async fn log(&self) -> Log {
        Log::open(&Bus::connect(&self.control_config().bus, "test").await.unwrap()).await.unwrap()
    }
}

#[track_caller]
pub fn refusal_of(done: &Output) -> (String, String) {
    assert_eq!(done.status.code(), Some(1), "{}{}", text(&done.stdout), text(&done.stderr));
    let error: Value = serde_json::from_slice(&done.stderr).unwrap();
    (error["code"].as_str().unwrap().to_owned(), error["message"].as_str().unwrap().to_owned())
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.stop(Signal::SIGTERM);
        if std::thread::panicking() {
            eprintln!(
                "allot up said:\n{}",
                fs::read_to_string(self.path("up.log")).unwrap_or_default()
            );
            let tails = "find . -path '*/pods/*' -name 'output*' -type f -size +0 | sort | tail -n 6 | xargs -r tail -v -n 20";
            let done =
                Command::new("sh").args(["-c", tails]).current_dir(self.folder.path()).output();
            eprintln!("{}", done.map(|done| text(&done.stdout)).unwrap_or_default());
        }
    }
}
