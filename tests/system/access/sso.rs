//! Single sign-on against a real provider, npm's `oidc-provider`, in a real browser.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use serde_json::{Value, json};

use crate::system::{
    browser::{self, Browser},
    cluster::{Background, Cluster, column, wait_for},
    people::{Person, succeeded},
    tools,
};

const CLIENT_SECRET: &str = "the secret of the client";

/// The provider's script with its packages, installed under `target` once.
static INSTALLED: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/identity-provider");
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("identity-provider");
    fs::create_dir_all(&folder).unwrap();
    let is_current = fs::read(source.join("package-lock.json")).ok()
        == fs::read(folder.join("installed.json")).ok();
    for file in ["package.json", "package-lock.json", "provider.js"] {
        fs::copy(source.join(file), folder.join(file)).unwrap();
    }
    if !is_current {
        let install =
            ["ci", "--omit=dev", "--ignore-scripts", "--no-audit", "--no-fund", "--silent"];
        assert!(Command::new("npm").args(install).current_dir(&folder).status().unwrap().success());
        fs::copy(source.join("package-lock.json"), folder.join("installed.json")).unwrap();
    }
    folder
});

struct World {
    browser: Browser,
    provider: Option<Background>,
    issuer: String,
    cluster: Cluster,
}

fn kim(teams: &[&str], uid: u32) -> Value {
    json!({"email": "Kim@example.com", "email_verified": true, "given_name": "<b>Kim</b>", "teams": teams, "posix": {"uid": uid, "gid": 100}})
}

impl World {
    /// The group `vision` may run work in the project `default`.
    fn start(accounts: Value) -> Option<Self> {
        Self::start_with("--nodes 1 --hollow", accounts)
    }

    fn start_with(flags: &str, accounts: Value) -> Option<Self> {
        if !tools::all_work("single sign-on", &["npm --version", browser::NEEDS]) {
            return None;
        }
        let cluster = Cluster::start(flags);
        let mut node = Command::new("node");
        node.arg(INSTALLED.join("provider.js")).arg(cluster.path("accounts.json"));
        let log = fs::File::create(cluster.path("provider.log")).unwrap();
        node.args([&format!("{}/sso/callback", cluster.url()), CLIENT_SECRET])
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let provider = Some(Background(node.spawn().unwrap()));
        let issuer = line_starting(&cluster, "provider.log", "issuer ").replace("issuer ", "");
        let world = Self { browser: Browser::start(), provider, issuer, cluster };
        world.set_accounts(accounts);
        world.configure("");
        let mut set = world.cluster.command("-o json identity-provider set-secret corp");
        succeeded(&set.env("ALLOT_PROVIDER_SECRET", CLIENT_SECRET).output().unwrap());
        world.cluster.grant("--group vision", "ai-practitioner", "project/default");
        Some(world)
    }

    fn configure(&self, more: &str) {
        let claims = "{groups: teams, uid: posix.uid, gid: posix.gid}";
        self.cluster.apply(&format!(
            "{{kind: IdentityProvider, name: corp, issuer: '{}', clientId: allot, claims: {claims}, {more}}}",
            self.issuer
        ));
    }

    fn set_accounts(&self, accounts: Value) {
        fs::write(self.cluster.path("accounts.json"), accounts.to_string()).unwrap();
    }

    /// The browser is at the provider's form.
    fn consent(&self, account: &str) {
        self.browser.fill("input[name=login]", account);
        self.browser.fill("input[name=password]", "any");
        self.browser.click("button[type=submit]");
        self.browser.click("input[name=prompt][value=consent] ~ button");
    }

    /// Starts `login` with no browser of its own, and returns it with the code that the test's browser ends at.
    fn begin(&self, person: &Person<'_>, account: &str) -> (Background, String) {
        let login = person.start(
            &format!("-o json login --url {} --no-browser", self.cluster.url()),
            "login.out",
            "login.errors",
        );
        self.browser.forget_cookies();
        self.browser.open(&line_starting(&self.cluster, "login.errors", "http://localhost"));
        self.consent(account);
        self.browser.wait_for_text("Paste this code");
        (login, self.browser.evaluate("code.innerText").unwrap().as_str().unwrap().to_owned())
    }

    /// The error is what `login` said.
    fn finish(&self, mut login: Background, code: &str) -> Result<(), String> {
        writeln!(login.0.stdin.take().unwrap(), "{code}").unwrap();
        let signed_in = login.0.wait().unwrap().success();
        signed_in
            .then_some(())
            .ok_or_else(|| fs::read_to_string(self.cluster.path("login.errors")).unwrap())
    }

    fn sign_in(&self, account: &str) -> Result<Person<'_>, String> {
        let person = self.cluster.stranger(account);
        let (login, code) = self.begin(&person, account);
        self.finish(login, &code).map(|()| person)
    }
}

pub fn line_starting(cluster: &Cluster, file: &str, start: &str) -> String {
    wait_for(start, || {
        let whole = fs::read_to_string(cluster.path(file)).ok()?;
        Some(
            whole
                .split_inclusive('\n')
                .find(|line| line.starts_with(start) && line.ends_with('\n'))?
                .trim()
                .to_owned(),
        )
    })
}

#[test]
fn a_machine_without_a_browser_signs_in_and_every_renewal_asks_the_provider_again() {
    let Some(mut world) = World::start(json!({"kim": kim(&["vision"], 1042)})) else { return };
    let person = world.sign_in("kim").unwrap();
    let facts = |identity: Value| {
        json!([identity["name"], identity["groups"], identity["uid"], identity["gid"]])
    };
    assert_eq!(facts(person.ask("whoami")), json!(["kim@example.com", ["vision"], 1042, 100]));
    assert_eq!(person.ask("training submit w -- true")["createdBy"], "kim@example.com");
    let program = world.cluster.stranger("program");
    assert_eq!(
        succeeded(&program.with_client(&person.ask("access-key create k")))["rules"],
        json!([])
    );

    // The provider ends a session whose refresh token it sees twice.
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| person.ask("auth get-token"));
        }
    });
    world.set_accounts(json!({"kim": kim(&["speech"], 1043)}));
    person.forget_token();
    assert_eq!(facts(person.ask("whoami")), json!(["kim@example.com", ["speech"], 1043, 100]));
    assert_eq!(person.refusal("training submit late -- true").0, "forbidden");
    let changes =
        &world.cluster.ask("history --entity-name kim@example.com --action update")[1]["changes"];
    assert_eq!(
        changes[0],
        json!({"field": "claims.groups", "before": "vision", "after": "speech"})
    );

    world.set_accounts(json!({}));
    assert!(person.refusal("auth get-token").1.contains("does not vouch"));
    assert_eq!(person.refusal("whoami").0, "unauthenticated");

    world.set_accounts(json!({"kim": kim(&["vision"], 1042)}));
    let seed = world.sign_in("kim").unwrap().config().config.seed;
    world.provider = None;
    let person = world.cluster.stranger("kim");
    assert_eq!(person.run("auth get-token").status.code(), Some(3));
    assert_eq!(person.ask("whoami")["method"], "sso");
    world.cluster.ask("identity-provider delete corp");
    assert_eq!(person.refusal("whoami").0, "unauthenticated");
    super::secrets::assert_nowhere(
        world.cluster,
        &[CLIENT_SECRET.into(), seed, "refresh-token:".into()],
    );
}

#[test]
fn a_workspaces_url_leads_through_the_provider_and_back_and_lets_in_only_its_groups() {
    let Some(world) = World::start_with("--nodes 1", json!({"kim": kim(&["vision"], 1042)})) else {
        return;
    };
    let (cluster, browser) = (&world.cluster, &world.browser);
    let [open, closed] = ["vision", "speech"].map(|group| {
        let flags = format!(
            "--preemptible --external-url container=8888,authgroups={group} --readiness-probe 8888"
        );
        cluster.ask(&format!(
            "workspace submit {group} {flags} -- {}",
            crate::system::kinds::python("server.py")
        ));
        cluster.reach("Running", group)["url"].as_str().unwrap().to_owned()
    });
    browser.open(&format!("{open}deep/page?x=1"));
    browser.click("a[href='/sso/start']");
    world.consent("kim");
    assert!(browser.wait_for_text("vision-0").contains("/deep/page?x=1"));
    browser.open(&closed);
    browser.wait_for_text("open only to its creator");
}

#[test]
fn a_browser_signs_in_for_itself_and_for_a_command_line_beside_it() {
    let Some(world) = World::start(json!({"kim": kim(&["vision"], 1042)})) else { return };
    let (browser, url) = (&world.browser, world.cluster.url());
    browser.open(&format!("{url}/sso/callback?code=planted&state=web.planted"));
    browser.wait_for_text("did not begin here");
    browser.open(&format!("{url}/sso/callback?code=<b>bold</b>&state=show.x"));
    browser.wait_for_text("<b>bold</b>");

    browser.open(&url);
    browser.click("a[href='/sso/start']");
    world.consent("kim");
    assert!(
        browser.wait_for_text("kim@example.com").contains("ai-practitioner in project/default")
    );
    assert_eq!(browser.evaluate("document.cookie").unwrap(), "");
    browser.press("//aside", "Sign out");
    browser.wait_for_text("Sign in with single sign-on");
    assert_eq!(world.cluster.ask("user describe kim@example.com")["sessions"], 0);

    browser.forget_cookies();
    let person = world.cluster.stranger("kim");
    let mut login = person.command(&format!("login --url {url}"));
    let errors = fs::File::create(world.cluster.path("login.errors")).unwrap();
    let mut login = Background(
        login
            .env("BROWSER", "true")
            .stdout(std::process::Stdio::null())
            .stderr(errors)
            .spawn()
            .unwrap(),
    );
    browser.open(&line_starting(&world.cluster, "login.errors", "http://localhost"));
    world.consent("kim");
    browser.wait_for_text("go back to the terminal");
    assert!(login.0.wait().unwrap().success());
    assert_eq!(person.ask("whoami")["groups"], json!(["vision"]));
}

#[test]
fn the_provider_cannot_hand_over_someone_elses_user_and_a_code_serves_only_its_own_sign_in() {
    let accounts = json!({
        "kim": kim(&[], 1042),
        "namesake": kim(&[], 1042),
        "local": {"email": "admin", "email_verified": true},
        "unsaid": {"email": "s@example.com"},
        "unverified": {"email": "u@example.com", "email_verified": false},
        "root": {"email": "r@example.com", "email_verified": true, "posix": {"uid": 0}},
    });
    let Some(world) = World::start(accounts) else { return };
    world.cluster.grant("--user kim@example.com", "system-administrator", "account");
    let person = world.sign_in("kim").unwrap();
    assert_eq!(column(&person.ask("whoami")["rules"], "role"), ["system-administrator"]);
    assert!(person.refusal("identity-provider delete corp").1.contains("local user"));
    assert!(person.refusal("user delete admin").1.contains("no local system administrator"));
    for (account, cause) in [
        ("namesake", "someone else's"),
        ("local", "local user"),
        ("unverified", "not verified"),
        ("unsaid", "does not say"),
        ("root", "root"),
    ] {
        assert!(world.sign_in(account).err().unwrap().contains(cause), "{account}");
    }

    let (_victim, code) = world.begin(&person, "kim");
    let thief = world.cluster.stranger("thief").start(
        &format!("login --url {} --no-browser", world.cluster.url()),
        "login.out",
        "login.errors",
    );
    assert!(world.finish(thief, &code).unwrap_err().contains("the code is wrong"));

    // With no refresh token there is no asking again, so the session lasts only as long as one token.
    world.configure("scopes: [email]");
    let time = |text: &Value| allot_bus_schemas::units::parse_time(text.as_str().unwrap()).unwrap();
    let ends = time(&world.sign_in("kim").unwrap().ask("whoami")["sessionEndsAt"]);
    assert_eq!(
        ends - time(&world.cluster.ask("user describe kim@example.com")["lastSignInAt"]),
        15 * 60_000
    );
    world.cluster.ask("user disable kim@example.com");
    assert!(world.sign_in("kim").err().unwrap().contains("disabled"));
}
