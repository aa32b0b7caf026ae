//! Single sign-on against a real provider, npm's `oidc-provider`, in a real browser.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};

use allot_bus_schemas::units::parse_time;
use serde_json::{Value, json};

use super::secrets::assert_secrets_not_leaked;
use crate::system::{
    browser::{self, Browser},
    cluster::{Background, Cluster, column, wait_for},
    kinds::python,
    people::{Person, succeeded},
    tools,
};

/// The secret with which Allot authenticates itself to the provider.
const CLIENT_SECRET: &str = "the secret of the client";

/// The folder under `target` that holds the provider's script and its npm packages. The packages
/// are installed again only when the lock file changes.
static PROVIDER_FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/identity-provider");
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("identity-provider");
    fs::create_dir_all(&folder).unwrap();
    let lock_file = source.join("package-lock.json");
    let installed_lock_file = folder.join("installed.json");
    let is_current = fs::read(&lock_file).ok() == fs::read(&installed_lock_file).ok();
    for file in ["package.json", "package-lock.json", "provider.js"] {
        fs::copy(source.join(file), folder.join(file)).unwrap();
    }
    if !is_current {
        let mut npm = Command::new("npm");
        npm.args(["ci", "--omit=dev", "--ignore-scripts", "--no-audit", "--no-fund", "--silent"]);
        assert!(npm.current_dir(&folder).status().unwrap().success());
        fs::copy(lock_file, installed_lock_file).unwrap();
    }
    folder
});

/// A cluster, its identity provider `corp`, and a browser.
struct Fixture {
    browser: Browser,
    /// Setting this to `None` stops the provider.
    provider: Option<Background>,
    issuer: String,
    cluster: Cluster,
}

impl Fixture {
    /// Starts a fixture whose cluster has one hollow node, a simulated node that starts no
    /// processes.
    fn start(accounts: Value) -> Option<Self> {
        Self::start_with("--nodes 1 --hollow", accounts)
    }

    /// Starts a cluster with these flags and a provider with these accounts, and lets the group
    /// `vision` run workloads in the project `default`.
    ///
    /// Returns `None` if npm or the browser is not installed.
    fn start_with(flags: &str, accounts: Value) -> Option<Self> {
        if !tools::can_run("single sign-on", &["npm --version", browser::NEEDS]) {
            return None;
        }
        let cluster = Cluster::start(flags);
        let mut node = Command::new("node");
        node.arg(PROVIDER_FOLDER.join("provider.js")).arg(cluster.path("accounts.json"));
        node.arg(format!("{}/sso/callback", cluster.url())).arg(CLIENT_SECRET);
        let log = fs::File::create(cluster.path("provider.log")).unwrap();
        node.stdout(log.try_clone().unwrap()).stderr(log);
        let provider = Some(Background(node.spawn().unwrap()));
        let issuer = wait_for_line(&cluster, "provider.log", "issuer ").replace("issuer ", "");

        let fixture = Self { browser: Browser::start(), provider, issuer, cluster };
        fixture.set_accounts(accounts);
        fixture.configure("");
        let mut set_secret = fixture.cluster.command("-o json identity-provider set-secret corp");
        succeeded(&set_secret.env("ALLOT_PROVIDER_SECRET", CLIENT_SECRET).output().unwrap());
        fixture.cluster.grant("--group vision", "ai-practitioner", "project/default");
        Some(fixture)
    }

    /// Applies the provider's manifest, with `extra_fields` added to it.
    fn configure(&self, extra_fields: &str) {
        let claims = "{groups: teams, uid: posix.uid, gid: posix.gid}";
        self.cluster.apply(&format!(
            "{{kind: IdentityProvider, name: corp, issuer: '{}', clientId: allot, \
              claims: {claims}, {extra_fields}}}",
            self.issuer
        ));
    }

    /// Replaces the provider's accounts, which are a map from login names to claims.
    fn set_accounts(&self, accounts: Value) {
        fs::write(self.cluster.path("accounts.json"), accounts.to_string()).unwrap();
    }

    /// Signs in and consents on the provider's form, which the browser must be showing.
    fn sign_in_at_provider(&self, account: &str) {
        self.browser.fill("input[name=login]", account);
        self.browser.fill("input[name=password]", "any");
        self.browser.click("button[type=submit]");
        self.browser.click("input[name=prompt][value=consent] ~ button");
    }

    /// Starts `allot login --no-browser`, and follows its link in the test's browser. Returns the
    /// command, which is waiting for a code, and the code that the browser shows.
    fn begin_login(&self, person: &Person<'_>, account: &str) -> (Background, String) {
        let login = person.start(
            &format!("-o json login --url {} --no-browser", self.cluster.url()),
            "login.out",
            "login.errors",
        );
        self.browser.forget_cookies();
        self.browser.open(&wait_for_line(&self.cluster, "login.errors", "http://localhost"));
        self.sign_in_at_provider(account);
        self.browser.wait_for_text("Paste this code");
        let code = self.browser.evaluate("code.innerText").unwrap();
        (login, code.as_str().unwrap().to_owned())
    }

    /// Types a code into a waiting `allot login`. If that fails, the error is its standard error.
    fn finish_login(&self, mut login: Background, code: &str) -> Result<(), String> {
        writeln!(login.0.stdin.take().unwrap(), "{code}").unwrap();
        if login.0.wait().unwrap().success() {
            Ok(())
        } else {
            Err(fs::read_to_string(self.cluster.path("login.errors")).unwrap())
        }
    }

    /// Signs in on the command line as one of the provider's accounts.
    fn sign_in(&self, account: &str) -> Result<Person<'_>, String> {
        let person = self.cluster.signed_out(account);
        let (login, code) = self.begin_login(&person, account);
        self.finish_login(login, &code)?;
        Ok(person)
    }
}

/// Returns the claims of the account that most of these tests sign in as.
fn kim(teams: &[&str], uid: u32) -> Value {
    json!({
        "email": "Kim@example.com",
        "email_verified": true,
        "given_name": "<b>Kim</b>",
        "teams": teams,
        "posix": {"uid": uid, "gid": 100},
    })
}

/// Waits until a file in the test's folder has a whole line that starts with `prefix`, and
/// returns that line.
pub fn wait_for_line(cluster: &Cluster, file: &str, prefix: &str) -> String {
    wait_for(prefix, || {
        let content = fs::read_to_string(cluster.path(file)).ok()?;
        let mut lines = content.split_inclusive('\n');
        let line = lines.find(|line| line.starts_with(prefix) && line.ends_with('\n'))?;
        Some(line.trim().to_owned())
    })
}

#[test]
fn a_machine_without_a_browser_signs_in_and_every_renewal_asks_the_provider_again() {
    let Some(mut fixture) = Fixture::start(json!({"kim": kim(&["vision"], 1042)})) else { return };
    let person = fixture.sign_in("kim").unwrap();
    let summarize = |identity: Value| {
        json!([identity["name"], identity["groups"], identity["uid"], identity["gid"]])
    };
    assert_eq!(summarize(person.ask("whoami")), json!(["kim@example.com", ["vision"], 1042, 100]));
    assert_eq!(person.ask("training submit w -- true")["createdBy"], "kim@example.com");

    // An access key does not get the rules of its owner's groups.
    let program = fixture.cluster.signed_out("program");
    let key_identity =
        succeeded(&program.login_with_client_secret(&person.ask("access-key create k")));
    assert_eq!(key_identity["rules"], json!([]));

    // Simultaneous renewals must not reuse a refresh token, or the provider would end the session.
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| person.ask("auth get-token"));
        }
    });

    // A renewal picks up changed claims, and the history records the change.
    fixture.set_accounts(json!({"kim": kim(&["speech"], 1043)}));
    person.forget_token();
    assert_eq!(summarize(person.ask("whoami")), json!(["kim@example.com", ["speech"], 1043, 100]));
    assert_eq!(person.refusal("training submit late -- true").0, "forbidden");
    let updates = fixture.cluster.ask("history --entity-name kim@example.com --action update");
    assert_eq!(
        updates[1]["changes"][0],
        json!({"field": "claims.groups", "before": "vision", "after": "speech"})
    );

    // Once the provider has removed the account, the next renewal ends the session.
    fixture.set_accounts(json!({}));
    assert!(person.refusal("auth get-token").1.contains("does not vouch"));
    assert_eq!(person.refusal("whoami").0, "unauthenticated");

    // While the provider is down, a renewal fails but the session goes on.
    fixture.set_accounts(json!({"kim": kim(&["vision"], 1042)}));
    let seed = fixture.sign_in("kim").unwrap().config().config.seed;
    fixture.provider = None;
    let person = fixture.cluster.signed_out("kim");
    assert_eq!(person.run("auth get-token").status.code(), Some(3));
    assert_eq!(person.ask("whoami")["method"], "sso");

    // Deleting the provider ends its sessions.
    fixture.cluster.ask("identity-provider delete corp");
    assert_eq!(person.refusal("whoami").0, "unauthenticated");
    assert_secrets_not_leaked(
        fixture.cluster,
        &[CLIENT_SECRET.into(), seed, "refresh-token:".into()],
    );
}

#[test]
fn a_workspaces_url_redirects_through_the_provider_and_admits_only_its_groups() {
    let accounts = json!({"kim": kim(&["vision"], 1042)});
    let Some(fixture) = Fixture::start_with("--nodes 1", accounts) else { return };
    let Fixture { cluster, browser, .. } = &fixture;
    let start_workspace_for = |group: &str| {
        let flags = format!(
            "--preemptible --external-url container=8888,authgroups={group} --readiness-probe 8888"
        );
        cluster.ask(&format!("workspace submit {group} {flags} -- {}", python("server.py")));
        cluster.wait_for_phase("Running", group)["url"].as_str().unwrap().to_owned()
    };
    let vision_url = start_workspace_for("vision");
    let speech_url = start_workspace_for("speech");

    // After signing in, the browser returns to the page that it asked for.
    browser.open(&format!("{vision_url}deep/page?x=1"));
    browser.click("a[href='/sso/start']");
    fixture.sign_in_at_provider("kim");
    assert!(browser.wait_for_text("vision-0").contains("/deep/page?x=1"));

    browser.open(&speech_url);
    browser.wait_for_text("open only to its creator");
}

#[test]
fn a_browser_signs_in_to_the_console_and_for_a_command_line_on_the_same_machine() {
    let Some(fixture) = Fixture::start(json!({"kim": kim(&["vision"], 1042)})) else { return };
    let Fixture { cluster, browser, .. } = &fixture;
    let url = cluster.url();

    // The callback page refuses a sign-in that this browser did not begin. When it displays an
    // authorization code, it escapes any HTML in the code.
    browser.open(&format!("{url}/sso/callback?code=planted&state=web.planted"));
    browser.wait_for_text("did not begin here");
    browser.open(&format!("{url}/sso/callback?code=<b>bold</b>&state=show.x"));
    browser.wait_for_text("<b>bold</b>");

    // The console's session is in a cookie that scripts cannot read, and ends at sign-out.
    browser.open(&url);
    browser.click("a[href='/sso/start']");
    fixture.sign_in_at_provider("kim");
    let page = browser.wait_for_text("kim@example.com");
    assert!(page.contains("ai-practitioner in project/default"));
    assert_eq!(browser.evaluate("document.cookie").unwrap(), "");
    browser.press("//aside", "Sign out");
    browser.wait_for_text("Sign in with single sign-on");
    assert_eq!(cluster.ask("user describe kim@example.com")["sessions"], 0);

    // `allot login` runs the no-op command `true` as its browser, and the test's browser opens the
    // link instead.
    browser.forget_cookies();
    let person = cluster.signed_out("kim");
    let mut command = person.command(&format!("login --url {url}"));
    let errors = fs::File::create(cluster.path("login.errors")).unwrap();
    command.env("BROWSER", "true").stdout(Stdio::null()).stderr(errors);
    let mut login = Background(command.spawn().unwrap());
    browser.open(&wait_for_line(cluster, "login.errors", "http://localhost"));
    fixture.sign_in_at_provider("kim");
    browser.wait_for_text("go back to the terminal");
    assert!(login.0.wait().unwrap().success());
    assert_eq!(person.ask("whoami")["groups"], json!(["vision"]));
}

#[test]
fn an_account_cannot_take_over_another_user_and_a_code_works_only_for_its_own_sign_in() {
    let accounts = json!({
        "kim": kim(&[], 1042),
        "namesake": kim(&[], 1042),
        "local": {"email": "admin", "email_verified": true},
        "unsaid": {"email": "s@example.com"},
        "unverified": {"email": "u@example.com", "email_verified": false},
        "root": {"email": "r@example.com", "email_verified": true, "posix": {"uid": 0}},
    });
    let Some(fixture) = Fixture::start(accounts) else { return };
    let cluster = &fixture.cluster;

    // An administrator who signs in through the provider can delete neither the provider nor the
    // last local administrator.
    cluster.grant("--user kim@example.com", "system-administrator", "account");
    let person = fixture.sign_in("kim").unwrap();
    assert_eq!(column(&person.ask("whoami")["rules"], "role"), ["system-administrator"]);
    assert!(person.refusal("identity-provider delete corp").1.contains("local user"));
    assert!(person.refusal("user delete admin").1.contains("no local system administrator"));

    // Each of the other accounts claims a name or a UID that it must not get.
    for (account, cause) in [
        ("namesake", "someone else's"),
        ("local", "local user"),
        ("unverified", "not verified"),
        ("unsaid", "does not say"),
        ("root", "root"),
    ] {
        assert!(fixture.sign_in(account).err().unwrap().contains(cause), "{account}");
    }

    // A code from one `login` is useless to another.
    let (_victims_login, code) = fixture.begin_login(&person, "kim");
    let thiefs_login = cluster.signed_out("thief").start(
        &format!("login --url {} --no-browser", cluster.url()),
        "login.out",
        "login.errors",
    );
    assert!(fixture.finish_login(thiefs_login, &code).unwrap_err().contains("the code is wrong"));

    // With these scopes there is no refresh token. Allot cannot ask the provider again, so the
    // session lasts only as long as one token: 15 minutes.
    fixture.configure("scopes: [email]");
    let time_ms = |time: &Value| parse_time(time.as_str().unwrap()).unwrap();
    let ends_at = time_ms(&fixture.sign_in("kim").unwrap().ask("whoami")["sessionEndsAt"]);
    let signed_in_at = time_ms(&cluster.ask("user describe kim@example.com")["lastSignInAt"]);
    assert_eq!(ends_at - signed_in_at, 15 * 60_000);

    cluster.ask("user disable kim@example.com");
    assert!(fixture.sign_in("kim").err().unwrap().contains("disabled"));
}
