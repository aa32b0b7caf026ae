//! Headless Chromium, driven through WebDriver. The browser can reach only localhost.
//!
//! Methods that act on an element retry until the action succeeds, so a test need not first wait
//! for the page. Their selectors are XPath if they start with a slash, and otherwise CSS.

use std::{fs, process::Command, time::Duration};

use allot_client::http;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::cluster::{Background, wait_for};

/// The command that must work for a browser test to run. Pass it to `tools::can_run`.
pub const NEEDS: &str = "chromedriver --version";

pub struct Browser {
    session_url: String,
    _driver: Background,
    /// Holds the driver's log, its temporary files and the browser's downloads.
    folder: TempDir,
}

/// Sends a WebDriver command and returns its value, or `None` if it fails.
fn post(url: &str, body: Value) -> Option<Value> {
    let agent = http::agent_for(url, Duration::from_secs(120));
    let mut response = agent.post(url).send_json(body).ok()?;
    let mut reply: Value = response.body_mut().read_json().ok()?;
    Some(reply["value"].take())
}

fn chromium_arguments() -> Vec<&'static str> {
    let mut arguments = vec![
        "--headless",
        "--window-size=1400,1000",
        "--disable-gpu",
        "--disable-quic",
        "--disable-dev-shm-usage",
        "--disable-component-update",
        "--no-proxy-server",
        "--host-resolver-rules=MAP localhost 127.0.0.1, MAP *.localhost 127.0.0.1, \
         MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ];
    // Chromium refuses to start as root unless its sandbox is off.
    if nix::unistd::geteuid().is_root() {
        arguments.push("--no-sandbox");
    }
    arguments
}

impl Browser {
    /// Starts `chromedriver` on a free port, and opens a session in a new browser.
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let log_path = folder.path().join("driver.log");
        let mut command = Command::new("chromedriver");
        command.arg("--port=0").env("TMPDIR", folder.path());
        command.stdout(fs::File::create(&log_path).unwrap());
        let driver = Background(command.spawn().unwrap());
        let port = wait_for("chromedriver", || {
            let log = fs::read_to_string(&log_path).ok()?;
            let (_, rest) = log.split_once("successfully on port ")?;
            let (port, _) = rest.split_once('.')?;
            Some(port.to_owned())
        });

        let preferences = json!({
            "download.default_directory": folder.path(),
            "credentials_enable_service": false,
        });
        let capabilities = json!({
            "goog:chromeOptions": {"args": chromium_arguments(), "prefs": preferences},
            "goog:loggingPrefs": {"browser": "SEVERE"},
        });
        let sessions_url = format!("http://127.0.0.1:{port}/session");
        let request = json!({"capabilities": {"alwaysMatch": capabilities}});
        let session = post(&sessions_url, request).unwrap();
        let session_url = format!("{sessions_url}/{}", session["sessionId"].as_str().unwrap());
        Self { session_url, _driver: driver, folder }
    }

    /// Sends a WebDriver command to this session and returns its value, or `None` if it fails.
    fn send(&self, path: &str, body: Value) -> Option<Value> {
        post(&format!("{}/{path}", self.session_url), body)
    }

    /// Runs a command of the Chrome DevTools Protocol, for what WebDriver itself cannot do.
    fn run_devtools_command(&self, name: &str, parameters: Value) {
        self.send("goog/cdp/execute", json!({"cmd": name, "params": parameters})).unwrap();
    }

    /// Finds the first matching element and acts on it, retrying both steps until they succeed.
    #[track_caller]
    fn act_on(&self, selector: &str, action: &str, body: Value) {
        let strategy = if selector.starts_with('/') { "xpath" } else { "css selector" };
        wait_for(selector, || {
            let found = self.send("element", json!({"using": strategy, "value": selector}))?;
            // The reply is an object whose only value is the element's id.
            let element = found.as_object()?.values().next()?.as_str()?;
            self.send(&format!("element/{element}/{action}"), body.clone())
        });
    }

    pub fn open(&self, url: &str) {
        self.send("url", json!({"url": url})).unwrap();
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.act_on(selector, "click", json!({}));
    }

    /// Types into a field, without clearing it first.
    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        self.act_on(selector, "value", json!({"text": text}));
    }

    /// Clicks the button or link with this label, inside the elements that the XPath `within`
    /// selects. An empty `within` stands for the whole page.
    #[track_caller]
    pub fn press(&self, within: &str, label: &str) {
        self.click(&format!("{within}//*[self::button or self::a][normalize-space() = '{label}']"));
    }

    /// Selects all of a field's contents, and types over them.
    #[track_caller]
    pub fn replace(&self, selector: &str, text: &str) {
        // In WebDriver's key codes, this presses Control and A, and then releases Control.
        const SELECT_ALL: &str = "\u{e009}a\u{e000}";
        self.fill(selector, &format!("{SELECT_ALL}{text}"));
    }

    /// Chooses the option with this value in the `<select>` with this name.
    #[track_caller]
    pub fn choose(&self, name: &str, value: &str) {
        self.click(&format!("select[name='{name}'] option[value='{value}']"));
    }

    /// Evaluates a JavaScript expression in the page. Returns `None` if it throws.
    pub fn evaluate(&self, expression: &str) -> Option<Value> {
        self.send("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// Waits until a JavaScript expression is truthy.
    #[track_caller]
    pub fn wait_until(&self, expression: &str) {
        super::cluster::wait_until(expression, || {
            self.evaluate(&format!("Boolean({expression})")) == Some(Value::Bool(true))
        });
    }

    /// Waits until the page shows this text, and returns all of the page's text.
    #[track_caller]
    pub fn wait_for_text(&self, wanted: &str) -> String {
        wait_for(wanted, || {
            let page = self.evaluate("document.body.innerText")?;
            let page = page.as_str()?;
            if page.contains(wanted) { Some(page.to_owned()) } else { None }
        })
    }

    /// Waits until a downloaded file of this name is not empty, and returns its contents.
    #[track_caller]
    pub fn downloaded(&self, name: &str) -> String {
        wait_for(name, || {
            let contents = fs::read_to_string(self.folder.path().join(name)).ok()?;
            if contents.is_empty() { None } else { Some(contents) }
        })
    }

    /// Returns the script errors and content security policy violations since the last call. Failed
    /// network requests are left out.
    pub fn errors(&self) -> Vec<Value> {
        let log = self.send("se/log", json!({"type": "browser"})).unwrap();
        let entries: Vec<Value> = serde_json::from_value(log).unwrap();
        entries.into_iter().filter(|entry| entry["source"] != "network").collect()
    }

    /// Emulates a screen that is this many CSS pixels wide.
    pub fn set_viewport_width(&self, width: u32) {
        let size = json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        self.run_devtools_command("Emulation.setDeviceMetricsOverride", size);
    }

    /// Deletes the cookies of every site, not only those of the current page.
    pub fn forget_cookies(&self) {
        self.run_devtools_command("Network.clearBrowserCookies", json!({}));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let page = self.evaluate("location.href + '\\n' + document.body.innerText");
            eprintln!("the browser shows: {page:?}");
        }
        // Deleting the session closes the browser.
        let agent = http::agent_for(&self.session_url, Duration::from_secs(60));
        agent.delete(&self.session_url).call().ok();
    }
}
