//! Headless Chromium, driven by WebDriver. It can reach nothing but this machine.

use std::{fs, process::Command, time::Duration};

use allot_client::http;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::cluster::{Background, wait_for};

pub const NEEDS: &str = "chromedriver --version";

pub struct Browser {
    session: String,
    _driver: Background,
    folder: TempDir,
}

/// `None` if the driver answers with an error.
fn post(url: &str, body: Value) -> Option<Value> {
    let mut response =
        http::agent_for(url, Duration::from_secs(120)).post(url).send_json(body).ok()?;
    Some(response.body_mut().read_json::<Value>().ok()?["value"].take())
}

impl Browser {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let log = folder.path().join("driver.log");
        let mut driver = Command::new("chromedriver");
        driver.arg("--port=0").env("TMPDIR", folder.path()).stdout(fs::File::create(&log).unwrap());
        let driver = Background(driver.spawn().unwrap());
        let port = wait_for("chromedriver", || {
            Some(
                fs::read_to_string(&log)
                    .ok()?
                    .split_once("successfully on port ")?
                    .1
                    .split_once('.')?
                    .0
                    .to_owned(),
            )
        });
        let mut arguments = vec![
            "--headless",
            "--window-size=1400,1000",
            "--disable-gpu",
            "--disable-quic",
            "--disable-dev-shm-usage",
            "--disable-component-update",
            "--no-proxy-server",
            "--host-resolver-rules=MAP localhost 127.0.0.1, MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        // Chromium does not start as root with its sandbox.
        arguments.extend(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        let prefs = json!({"download.default_directory": folder.path(), "credentials_enable_service": false});
        let wanted = json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": arguments, "prefs": prefs}, "goog:loggingPrefs": {"browser": "SEVERE"}}}});
        let sessions = format!("http://127.0.0.1:{port}/session");
        let session = format!(
            "{sessions}/{}",
            post(&sessions, wanted).unwrap()["sessionId"].as_str().unwrap()
        );
        Self { session, _driver: driver, folder }
    }

    pub fn open(&self, url: &str) {
        post(&format!("{}/url", self.session), json!({"url": url})).unwrap();
    }

    /// A selector that starts with a slash is XPath.
    #[track_caller]
    fn on(&self, selector: &str, action: &str, body: Value) {
        let using = if selector.starts_with('/') { "xpath" } else { "css selector" };
        wait_for(selector, || {
            let found = post(
                &format!("{}/element", self.session),
                json!({"using": using, "value": selector}),
            )?;
            let element = found.as_object()?.values().next()?.as_str()?;
            post(&format!("{}/element/{element}/{action}", self.session), body.clone())
        });
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.on(selector, "click", json!({}));
    }

    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        self.on(selector, "value", json!({"text": text}));
    }

    /// The button or link with this text, in the elements that the XPath finds.
    #[track_caller]
    pub fn press(&self, within: &str, label: &str) {
        self.click(&format!("{within}//*[self::button or self::a][normalize-space() = '{label}']"));
    }

    /// Types over all that the field has.
    #[track_caller]
    pub fn replace(&self, selector: &str, text: &str) {
        const SELECT_ALL: &str = "\u{e009}a\u{e000}";
        self.fill(selector, &format!("{SELECT_ALL}{text}"));
    }

    #[track_caller]
    pub fn choose(&self, name: &str, value: &str) {
        self.click(&format!("select[name='{name}'] option[value='{value}']"));
    }

    #[track_caller]
    pub fn wait_until(&self, expression: &str) {
        wait_for(expression, || {
            self.evaluate(&format!("Boolean({expression})")).filter(|own| own == true)
        });
    }

    #[track_caller]
    pub fn downloaded(&self, name: &str) -> String {
        wait_for(name, || {
            fs::read_to_string(self.folder.path().join(name)).ok().filter(|text| !text.is_empty())
        })
    }

    /// Scripts' errors and breaches of the content security policy, since this was last asked.
    pub fn errors(&self) -> Vec<Value> {
        let all: Vec<Value> = serde_json::from_value(
            post(&format!("{}/se/log", self.session), json!({"type": "browser"})).unwrap(),
        )
        .unwrap();
        all.into_iter().filter(|own| own["source"] != "network").collect()
    }

    pub fn evaluate(&self, expression: &str) -> Option<Value> {
        post(
            &format!("{}/execute/sync", self.session),
            json!({"script": format!("return {expression}"), "args": []}),
        )
    }

    /// Returns the page's text.
    #[track_caller]
    pub fn wait_for_text(&self, wanted: &str) -> String {
        wait_for(wanted, || {
            Some(self.evaluate("document.body.innerText")?.as_str()?.to_owned())
                .filter(|text| text.contains(wanted))
        })
    }

    pub fn narrow(&self, width: u32) {
        let size = json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        post(
            &format!("{}/goog/cdp/execute", self.session),
            json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": size}),
        )
        .unwrap();
    }

    /// Of every site.
    pub fn forget_cookies(&self) {
        let command = json!({"cmd": "Network.clearBrowserCookies", "params": {}});
        post(&format!("{}/goog/cdp/execute", self.session), command).unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "the browser shows: {:?}",
                self.evaluate("location.href + '\\n' + document.body.innerText")
            );
        }
        http::agent_for(&self.session, Duration::from_secs(60)).delete(&self.session).call().ok();
    }
}
