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
    _folder: TempDir,
}

/// `None` if the driver answers with an error.
fn post(url: &str, body: Value) -> Option<Value> {
    let mut response = http::agent_for(url, Duration::from_secs(120)).post(url).send_json(body).ok()?;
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
            Some(fs::read_to_string(&log).ok()?.split_once("successfully on port ")?.1.split_once('.')?.0.to_owned())
        });
        let mut arguments = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-dev-shm-usage",
            "--disable-component-update",
            "--no-proxy-server",
            "--host-resolver-rules=MAP localhost 127.0.0.1, MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        // Chromium does not start as root with its sandbox.
        arguments.extend(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        let wanted = json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": arguments}}}});
        let sessions = format!("http://127.0.0.1:{port}/session");
        let session = format!("{sessions}/{}", post(&sessions, wanted).unwrap()["sessionId"].as_str().unwrap());
        Self { session, _driver: driver, _folder: folder }
    }

    pub fn open(&self, url: &str) {
        post(&format!("{}/url", self.session), json!({"url": url})).unwrap();
    }

    #[track_caller]
    fn on(&self, selector: &str, action: &str, body: Value) {
        wait_for(selector, || {
            let found =
                post(&format!("{}/element", self.session), json!({"using": "css selector", "value": selector}))?;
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

    pub fn evaluate(&self, expression: &str) -> Option<Value> {
        post(&format!("{}/execute/sync", self.session), json!({"script": format!("return {expression}"), "args": []}))
    }

    /// Returns the page's text.
    #[track_caller]
    pub fn wait_for_text(&self, wanted: &str) -> String {
        wait_for(wanted, || {
            Some(self.evaluate("document.body.innerText")?.as_str()?.to_owned()).filter(|text| text.contains(wanted))
        })
    }

    /// Of every site.
    pub fn forget_cookies(&self) {
        let command = json!({"cmd": "Network.clearBrowserCookies", "params": {}});
        post(&format!("{}/goog/cdp/execute", self.session), command).unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        http::agent_for(&self.session, Duration::from_secs(60)).delete(&self.session).call().ok();
    }
}
