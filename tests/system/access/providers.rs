//! Single sign-on with default settings, against stand-ins for the large identity providers.
//!
//! `tests/identity-provider/quirks.js` listens on loopback, and departs from the OpenID Connect
//! standard in the ways that Google, Entra, Okta or Keycloak document. It shows no form: it signs
//! in whichever user its state file describes.

use std::{fs, io::Write, path::Path, process::Command};

use allot_bus::clock::wall_clock;
use allot_bus_schemas::units::parse_time;
use serde_json::{Value, json};

use super::sso::wait_for_line;
use crate::system::{
    cluster::{Background, Cluster, column, text, wait_until},
    kinds::web,
    people::Person,
    tools,
};

/// A cluster whose identity provider, `corp`, is one of the stand-ins.
struct Fixture {
    cluster: Cluster,
    issuer: String,
    _provider: Background,
}

impl Fixture {
    /// Starts the cluster and the named stand-in, and lets the group `vision` run workloads in the
    /// project `default`. `settings` are further fields for the provider's manifest.
    ///
    /// Returns `None` if Node.js is not installed.
    fn start(provider_name: &str, settings: &str) -> Option<Self> {
        Self::start_with_nodes(provider_name, settings, "--nodes 1 --hollow")
    }

    /// Does what [`Self::start`] does, with these flags for `allot up`.
    fn start_with_nodes(provider_name: &str, settings: &str, flags: &str) -> Option<Self> {
        if !tools::can_run("single sign-on", &["node --version"]) {
            return None;
        }
        let cluster = Cluster::start(flags);
        let script =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/identity-provider/quirks.js");
        let mut node = Command::new("node");
        node.arg(script).arg(provider_name).arg(cluster.path("state.json"));
        node.stdout(fs::File::create(cluster.path("provider.log")).unwrap());
        let provider = Background(node.spawn().unwrap());
        let issuer = wait_for_line(&cluster, "provider.log", "issuer ").replace("issuer ", "");

        let fixture = Self { cluster, issuer, _provider: provider };
        fixture.configure(&format!("clientId: allot, {settings}"));
        fixture.cluster.grant("--group vision", "ai-practitioner", "project/default");
        Some(fixture)
    }

    /// Applies the provider's manifest with these fields.
    fn configure(&self, settings: &str) {
        self.cluster.apply(&format!(
            "{{kind: IdentityProvider, name: corp, issuer: '{}', {settings}}}",
            self.issuer
        ));
    }

    /// Replaces the state file, which the stand-in reads for each request.
    fn set_provider_state(&self, state: Value) {
        fs::write(self.cluster.path("state.json"), state.to_string()).unwrap();
    }

    /// Runs `allot login` as the user with these claims, and saves the session under `config_name`.
    /// If that fails, the error is the command's standard error.
    fn sign_in(&self, config_name: &str, user: &Value) -> Result<Person<'_>, String> {
        self.set_provider_state(json!({"user": user}));
        let person = self.cluster.signed_out(config_name);
        let mut login = person.start(
            &format!("login --url {} --no-browser", self.cluster.url()),
            "login.out",
            "login.errors",
        );

        // `login` prints a link to the provider, and waits for the code that the link leads to.
        let link = wait_for_line(&self.cluster, "login.errors", &self.issuer);
        let grant = web::json(web::get(&link, &[]));
        writeln!(login.0.stdin.take().unwrap(), "{}", grant["code"].as_str().unwrap()).unwrap();
        if login.0.wait().unwrap().success() {
            Ok(person)
        } else {
            Err(fs::read_to_string(self.cluster.path("login.errors")).unwrap())
        }
    }
}

/// Returns whether the person's session can renew its token, and has more than a day left.
fn has_renewable_session(person: &Person<'_>) -> bool {
    const DAY_MS: i64 = 86_400_000;
    let ends_at = parse_time(person.ask("whoami")["sessionEndsAt"].as_str().unwrap());
    person.forget_token();
    let has_renewed = person.run("whoami").status.success();
    has_renewed && ends_at.unwrap() > wall_clock() + DAY_MS
}

/// Returns the claims of a user who has a verified address and is in the group `vision`.
fn kim() -> Value {
    json!({"id": "1", "email": "kim@example.com", "email_verified": true, "groups": ["vision"]})
}

#[test]
fn google_okta_and_keycloak_give_a_renewable_session_and_the_users_groups() {
    for (provider, settings) in
        [("google", ""), ("okta", ""), ("keycloak", "claims: {groups: realm_access.roles}")]
    {
        let Some(fixture) = Fixture::start(provider, settings) else { return };
        let person = fixture.sign_in("kim", &kim()).unwrap();
        assert!(has_renewable_session(&person), "{provider}");
        let roles = column(&person.ask("whoami")["rules"], "role");
        assert_eq!(roles, ["ai-practitioner"], "{provider}");
    }
}

#[test]
fn entra_names_a_user_by_what_the_tenant_has_verified_and_never_by_a_bare_address() {
    let Some(fixture) = Fixture::start("entra", "") else { return };
    fixture.cluster.grant("--user boss@example.com", "system-administrator", "account");
    let name_after_sign_in = |user: Value| {
        fixture.sign_in("someone", &user).map(|person| person.ask("whoami")["name"].take())
    };

    // A member of the tenant is named by their user name, whatever address they claim.
    let member =
        json!({"id": "1", "email": "boss@example.com", "preferred_username": "kim@example.com"});
    assert_eq!(name_after_sign_in(member).unwrap(), "kim@example.com");
    assert!(has_renewable_session(&fixture.cluster.signed_out("someone")));

    // A guest's user name comes from another provider, so the tenant has not verified it.
    let guest = json!({
        "id": "2",
        "email": "boss@example.com",
        "preferred_username": "boss@example.com",
        "idp": "elsewhere",
    });
    let error = name_after_sign_in(guest).unwrap_err();
    assert!(error.contains("does not say that it has verified boss@example.com"));

    // With `xms_edov`, Entra says that the owner of the address's domain is verified.
    let verified = json!({"id": "3", "email": "boss@example.com", "xms_edov": true});
    assert_eq!(name_after_sign_in(verified).unwrap(), "boss@example.com");

    // A user who first signed in while unverified addresses were trusted keeps their name later.
    let unverified =
        json!({"id": "4", "email": "old@example.com", "preferred_username": "o.ld@example.com"});
    for settings in ["clientId: allot, trustUnverifiedEmail: true", "clientId: allot"] {
        fixture.configure(settings);
        assert_eq!(name_after_sign_in(unverified.clone()).unwrap(), "old@example.com");
    }
}

/// Entra gives the same user a different `sub` claim for each client id.
#[test]
fn changing_the_client_id_locks_out_no_entra_user() {
    let Some(fixture) = Fixture::start("entra", "") else { return };
    let user_with_id = |id| json!({"id": id, "preferred_username": "kim@example.com"});
    fixture.sign_in("kim", &user_with_id("1")).unwrap();
    fixture.configure("clientId: another");
    fixture.sign_in("kim", &user_with_id("1")).unwrap();

    // Once the user has signed in again, nobody else can take their name.
    let error = fixture.sign_in("namesake", &user_with_id("2")).err().unwrap();
    assert!(error.contains("someone else's"));

    // Deleting the provider and adding it again does not lock the user out either.
    fixture.cluster.ask("identity-provider delete corp");
    fixture.configure("clientId: third");
    fixture.sign_in("kim", &user_with_id("1")).unwrap();
}

#[test]
fn a_groups_claim_that_is_missing_or_overflows_is_reported() {
    // Entra leaves the claim out for a user who is in more than 200 groups.
    let groups: Vec<_> = (0..201).map(|number| number.to_string()).collect();
    let in_many_groups =
        json!({"id": "1", "preferred_username": "kim@example.com", "groups": groups});
    for (provider, user, warning) in
        [("entra", in_many_groups, "more groups than"), ("keycloak", kim(), "sent no groups claim")]
    {
        let Some(fixture) = Fixture::start(provider, "") else { return };
        let cluster = &fixture.cluster;
        let person = fixture.sign_in("kim", &user).unwrap();
        assert!(fs::read_to_string(cluster.path("login.errors")).unwrap().contains(warning));
        assert!(text(&person.command("whoami").output().unwrap().stderr).contains(warning));
        assert!(cluster.print("user describe kim@example.com").contains(warning));
    }
}

#[test]
fn a_rotated_refresh_token_survives_a_failed_renewal_and_is_revoked_after_the_last_logout() {
    let Some(fixture) = Fixture::start("okta", "") else { return };
    let laptop = fixture.sign_in("laptop", &kim()).unwrap();
    let desktop = fixture.sign_in("desktop", &kim()).unwrap();

    // This renewal fails after the provider has replaced the refresh token, which works only once.
    fixture.set_provider_state(json!({"user": kim(), "userInfoIsDown": true}));
    assert_eq!(laptop.run("auth get-token").status.code(), Some(3));
    fixture.set_provider_state(json!({"user": kim()}));
    assert!(has_renewable_session(&laptop));

    // No token is revoked at the provider while the user has a session left.
    let revoked_count = || {
        let log = fs::read_to_string(fixture.cluster.path("provider.log")).unwrap();
        log.matches("revoked true").count()
    };
    laptop.ask("logout");
    assert!(has_renewable_session(&desktop));
    assert_eq!(revoked_count(), 0);
    desktop.ask("logout");
    wait_until("both tokens to be revoked", || revoked_count() == 2);
}

#[test]
fn each_providers_users_run_under_separate_ids_and_cannot_enter_each_others_work() {
    for (provider, settings) in [
        ("google", ""),
        ("entra", ""),
        ("okta", ""),
        ("keycloak", "claims: {groups: realm_access.roles}"),
    ] {
        tools::in_namespaces(&["node --version"], || {
            let fixture = Fixture::start_with_nodes(provider, settings, "--nodes 1").unwrap();
            let [kim, lee] = ["kim", "lee"].map(|name| {
                let address = format!("{name}@example.com");
                let claims = json!({
                    "id": name,
                    "email": address,
                    "email_verified": true,
                    "preferred_username": address,
                    "groups": ["vision"],
                });
                fixture.sign_in(name, &claims).unwrap()
            });
            kim.ask("training submit kims -- sleep 600");
            fixture.cluster.wait_for_phase("Running", "kims");

            let uid_from = |person: &Person<'_>, line: &str| {
                let output = person.command(line).output().unwrap();
                text(&output.stdout).trim().parse::<u32>().unwrap()
            };
            let kims_uid = uid_from(&kim, "workload exec kims -- id -u");
            let lees_uid = uid_from(&lee, "training submit lees --wait -- id -u");
            assert!(kims_uid != lees_uid && kims_uid != 0 && lees_uid != 0, "{provider}");
            let (code, _) = lee.refusal("workload exec kims -- true");
            assert_eq!(code, "forbidden", "{provider}");
        });
    }
}
