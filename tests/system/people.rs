//! Users and service accounts of a test's cluster, for running commands as someone other than the
//! administrator. Each has its own configuration file, and signs in through the gateway.

use std::{
    fs::File,
    process::{Command, Output, Stdio},
};

use allot_client::{Client, ConfigFile};
use serde_json::Value;

use super::cluster::{Background, Cluster, refusal_of, text};

/// The password that [`Cluster::user`] chooses in place of each user's temporary one.
pub const PASSWORD: &str = "a password of their own";

/// A user, a service account, or someone who has not signed in.
pub struct Person<'a> {
    cluster: &'a Cluster,
    /// The name of this person's configuration file, in the test's folder.
    config_file: String,
    /// The output of `user create` or `service-account create`, which has the temporary password or
    /// the client id and secret. It is null for someone from [`Cluster::signed_out`].
    pub issued: Value,
}

impl Cluster {
    /// Returns the gateway's URL.
    pub fn url(&self) -> String {
        self.admin().config.url
    }

    /// Returns someone who has not signed in, and whose configuration file is `NAME.json`.
    pub fn signed_out(&self, name: &str) -> Person<'_> {
        Person { cluster: self, config_file: format!("{name}.json"), issued: Value::Null }
    }

    /// Creates a user with this role, and signs them in with [`PASSWORD`] as their new password. If
    /// `role` is empty, the user gets no role.
    #[track_caller]
    pub fn user(&self, name: &str, role: &str, scope: &str) -> Person<'_> {
        let issued = self.ask(&format!("user create {name}"));
        let user = Person { issued, ..self.signed_out(name) };
        self.grant(&format!("--user {name}"), role, scope);
        let temporary_password = user.issued["temporaryPassword"].as_str().unwrap();
        succeeded(&user.login_with_password(name, temporary_password, PASSWORD));
        user
    }

    /// Creates a service account with this role, and signs it in. If `role` is empty, the account
    /// gets no role.
    #[track_caller]
    pub fn service_account(&self, name: &str, role: &str, scope: &str) -> Person<'_> {
        let issued = self.ask(&format!("service-account create {name}"));
        let account = Person { issued, ..self.signed_out(name) };
        self.grant(&format!("--service-account {name}"), role, scope);
        succeeded(&account.login_with_client_secret(&account.issued));
        account
    }

    /// Creates an access rule, and returns its id. `subject` is a flag such as `--user ann`. If
    /// `role` is empty, this does nothing and returns null.
    #[track_caller]
    pub fn grant(&self, subject: &str, role: &str, scope: &str) -> Value {
        if role.is_empty() {
            return Value::Null;
        }
        let rule = self.ask(&format!("access-rule create {subject} --role {role} --scope {scope}"));
        rule["id"].clone()
    }
}

/// Asserts that a command run with `-o json` succeeded, and returns its parsed output.
#[track_caller]
pub fn succeeded(output: &Output) -> Value {
    assert!(output.status.success(), "{}", text(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

impl Person<'_> {
    /// Prepares an `allot` command that uses this person's configuration file.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.cluster.command(line);
        command.env("ALLOT_CONFIG", self.cluster.path(&self.config_file));
        command
    }

    /// Runs a command to its end. Unlike [`Cluster::run`], this adds `-o json`.
    pub fn run(&self, line: &str) -> Output {
        self.command(&format!("-o json {line}")).output().unwrap()
    }

    /// Runs a command that must succeed, and returns its parsed output.
    #[track_caller]
    pub fn ask(&self, line: &str) -> Value {
        succeeded(&self.run(line))
    }

    /// Runs a command that must be refused, and returns the error's code and message.
    #[track_caller]
    pub fn refusal(&self, line: &str) -> (String, String) {
        refusal_of(&self.run(line))
    }

    /// Starts a command in the background. Its standard input is a pipe, and its output goes to the
    /// named files in the test's folder.
    pub fn start(&self, line: &str, stdout_file: &str, stderr_file: &str) -> Background {
        let stdout = File::create(self.cluster.path(stdout_file)).unwrap();
        let stderr = File::create(self.cluster.path(stderr_file)).unwrap();
        let mut command = self.command(line);
        command.stdin(Stdio::piped()).stdout(stdout).stderr(stderr);
        Background(command.spawn().unwrap())
    }

    fn login_command(&self, flags: &str) -> Command {
        self.command(&format!("-o json login --url {} {flags}", self.cluster.url()))
    }

    /// Tries to sign in as a user. `new_password` replaces a password that is temporary.
    pub fn login_with_password(&self, user: &str, password: &str, new_password: &str) -> Output {
        let mut login = self.login_command(&format!("--user {user}"));
        login.env("ALLOT_PASSWORD", password).env("ALLOT_NEW_PASSWORD", new_password);
        login.output().unwrap()
    }

    /// Tries to sign in with the `clientId` and the `clientSecret` in `issued`.
    pub fn login_with_client_secret(&self, issued: &Value) -> Output {
        let mut login = self.login_command(&format!("--client-id {}", issued["clientId"]));
        login.env("ALLOT_CLIENT_SECRET", issued["clientSecret"].as_str().unwrap());
        login.output().unwrap()
    }

    /// Loads this person's configuration file.
    pub fn config(&self) -> ConfigFile {
        ConfigFile::load(&self.cluster.path(&self.config_file)).unwrap()
    }

    /// Removes the saved JWT, so that the next command has to renew its credentials.
    pub fn forget_token(&self) {
        let mut file = self.config();
        file.config.jwt = None;
        file.save().unwrap();
    }

    /// Connects to the bus as this person.
    pub async fn client(&self) -> Client {
        Client::connect(self.config()).await.unwrap()
    }
}
