//! Single sign-on with default settings, against providers on loopback that behave as the large ones document.

use std::{fs, io::Write, path::Path, process::Command};

use serde_json::{Value, json};

use super::sso::line_starting;
use crate::system::{
    cluster::{Background, Cluster, column, text, wait_until},
    kinds::web,
    people::Person,
    tools,
};

struct World {
    cluster: Cluster,
    issuer: String,
    _provider: Background,
}

impl World {
    /// The group `vision` may run work in the project `default`.
    fn start(provider: &str, settings: &str) -> Option<Self> {
        if !tools::all_work("single sign-on", &["node --version"]) {
            return None;
        }
        let cluster = Cluster::start("--nodes 1 --hollow");
        let mut node = Command::new("node");
        node.arg(
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/identity-provider/quirks.js"),
        );
        node.arg(provider)
            .arg(cluster.path("state.json"))
            .stdout(fs::File::create(cluster.path("provider.log")).unwrap());
        let provider = Background(node.spawn().unwrap());
        let issuer = line_starting(&cluster, "provider.log", "issuer ").replace("issuer ", "");
        let world = Self { cluster, issuer, _provider: provider };
        world.configure(&format!("clientId: allot, {settings}"));
        world.cluster.grant("--group vision", "ai-practitioner", "project/default");
        Some(world)
    }

    fn configure(&self, settings: &str) {
        self.cluster.apply(&format!(
            "{{kind: IdentityProvider, name: corp, issuer: '{}', {settings}}}",
            self.issuer
        ));
    }

    fn set_state(&self, state: Value) {
        fs::write(self.cluster.path("state.json"), state.to_string()).unwrap();
    }

    /// The error is what `login` said.
    fn sign_in(&self, file: &str, user: &Value) -> Result<Person<'_>, String> {
        self.set_state(json!({"user": user}));
        let person = self.cluster.stranger(file);
        let mut login = person.start(
            &format!("login --url {} --no-browser", self.cluster.url()),
            "login.out",
            "login.errors",
        );
        let granted =
            web::json(web::get(&line_starting(&self.cluster, "login.errors", &self.issuer), &[]));
        writeln!(login.0.stdin.take().unwrap(), "{}", granted["code"].as_str().unwrap()).unwrap();
        if login.0.wait().unwrap().success() {
            Ok(person)
        } else {
            Err(fs::read_to_string(self.cluster.path("login.errors")).unwrap())
        }
    }

    fn has_lasting_session(&self, person: &Person<'_>) -> bool {
        let ends = allot_bus_schemas::units::parse_time(
            person.ask("whoami")["sessionEndsAt"].as_str().unwrap(),
        );
        person.forget_token();
        person.run("whoami").status.success()
            && ends.unwrap() > allot_bus::clock::wall_clock() + 86_400_000
    }
}

fn kim() -> Value {
    json!({"id": "1", "email": "kim@example.com", "email_verified": true, "groups": ["vision"]})
}

#[test]
fn google_okta_and_keycloak_give_a_lasting_session_and_its_groups() {
    for (provider, settings) in
        [("google", ""), ("okta", ""), ("keycloak", "claims: {groups: realm_access.roles}")]
    {
        let Some(world) = World::start(provider, settings) else { return };
        let person = world.sign_in("kim", &kim()).unwrap();
        assert!(world.has_lasting_session(&person), "{provider}");
        assert_eq!(
            column(&person.ask("whoami")["rules"], "role"),
            ["ai-practitioner"],
            "{provider}"
        );
    }
}

#[test]
fn entra_names_a_user_by_what_the_tenant_has_verified_and_never_by_a_bare_address() {
    let Some(world) = World::start("entra", "") else { return };
    world.cluster.grant("--user boss@example.com", "system-administrator", "account");
    let name_of = |user: Value| {
        world.sign_in("someone", &user).map(|person| person.ask("whoami")["name"].take())
    };
    let member =
        json!({"id": "1", "email": "boss@example.com", "preferred_username": "kim@example.com"});
    assert_eq!(name_of(member).unwrap(), "kim@example.com");
    assert!(world.has_lasting_session(&world.cluster.stranger("someone")));
    let guest = json!({"id": "2", "email": "boss@example.com", "preferred_username": "boss@example.com", "idp": "elsewhere"});
    assert!(
        name_of(guest).unwrap_err().contains("does not say that it has verified boss@example.com")
    );
    assert_eq!(
        name_of(json!({"id": "3", "email": "boss@example.com", "xms_edov": true})).unwrap(),
        "boss@example.com"
    );

    // Whoever was bound to an address while it was trusted keeps it.
    let unverified =
        json!({"id": "4", "email": "old@example.com", "preferred_username": "o.ld@example.com"});
    for settings in ["clientId: allot, trustUnverifiedEmail: true", "clientId: allot"] {
        world.configure(settings);
        assert_eq!(name_of(unverified.clone()).unwrap(), "old@example.com");
    }
}

#[test]
fn changing_the_client_locks_nobody_out_though_entra_gives_them_new_subjects() {
    let Some(world) = World::start("entra", "") else { return };
    let user = |id| json!({"id": id, "preferred_username": "kim@example.com"});
    world.sign_in("kim", &user("1")).unwrap();
    world.configure("clientId: another");
    world.sign_in("kim", &user("1")).unwrap();
    assert!(world.sign_in("namesake", &user("2")).err().unwrap().contains("someone else's"));
    world.cluster.ask("identity-provider delete corp");
    world.configure("clientId: third");
    world.sign_in("kim", &user("1")).unwrap();
}

#[test]
fn a_groups_claim_that_is_missing_or_overflows_is_reported() {
    let many: Vec<_> = (0..201).map(|number| number.to_string()).collect();
    for (provider, user, said) in [
        (
            "entra",
            json!({"id": "1", "preferred_username": "kim@example.com", "groups": many}),
            "more groups than",
        ),
        ("keycloak", kim(), "sent no groups claim"),
    ] {
        let Some(world) = World::start(provider, "") else { return };
        let person = world.sign_in("kim", &user).unwrap();
        assert!(fs::read_to_string(world.cluster.path("login.errors")).unwrap().contains(said));
        assert!(text(&person.command("whoami").output().unwrap().stderr).contains(said));
        assert!(world.cluster.print("user describe kim@example.com").contains(said));
    }
}

#[test]
fn a_rotated_refresh_token_outlasts_a_failure_and_is_revoked_after_the_last_logout() {
    let Some(world) = World::start("okta", "") else { return };
    let [laptop, desktop] = ["laptop", "desktop"].map(|file| world.sign_in(file, &kim()).unwrap());
    world.set_state(json!({"user": kim(), "userInfoIsDown": true}));
    assert_eq!(laptop.run("auth get-token").status.code(), Some(3));
    world.set_state(json!({"user": kim()}));
    assert!(world.has_lasting_session(&laptop));

    let revoked = || {
        fs::read_to_string(world.cluster.path("provider.log"))
            .unwrap()
            .matches("revoked true")
            .count()
    };
    laptop.ask("logout");
    assert!(world.has_lasting_session(&desktop) && revoked() == 0);
    desktop.ask("logout");
    wait_until("both tokens to be revoked", || revoked() == 2);
}
