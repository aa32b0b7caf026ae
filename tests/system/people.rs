//! Users and service accounts of a test's cluster, each with a configuration file of their own.

use std::process::{Command, Output, Stdio};

use allot_client::{Client, ConfigFile};
use serde_json::Value;

use super::cluster::{Background, Cluster, refusal_of, text};

pub const PASSWORD: &str = "a password of their own";

pub struct Person<'a> {
    cluster: &'a Cluster,
    file: String,
    /// What `create` printed.
    pub issued: Value,
}

impl Cluster {
    pub fn url(&self) -> String {
        self.admin().config.url
    }

    /// Someone who has not signed in.
    pub fn stranger(&self, file: &str) -> Person<'_> {
        Person { cluster: self, file: format!("{file}.json"), issued: Value::Null }
    }

    /// Signed in, with [`PASSWORD`]. An empty `role` is none.
    #[track_caller]
    pub fn user(&self, name: &str, role: &str, scope: &str) -> Person<'_> {
        let person =
            Person { issued: self.ask(&format!("user create {name}")), ..self.stranger(name) };
        self.grant(&format!("--user {name}"), role, scope);
        succeeded(&person.with_password(
            name,
            person.issued["temporaryPassword"].as_str().unwrap(),
            PASSWORD,
        ));
        person
    }

    /// A service account, signed in.
    #[track_caller]
    pub fn robot(&self, name: &str, role: &str, scope: &str) -> Person<'_> {
        let robot = Person {
            issued: self.ask(&format!("service-account create {name}")),
            ..self.stranger(name)
        };
        self.grant(&format!("--service-account {name}"), role, scope);
        succeeded(&robot.with_client(&robot.issued));
        robot
    }

    /// Returns the rule's id.
    #[track_caller]
    pub fn grant(&self, subject: &str, role: &str, scope: &str) -> Value {
        if role.is_empty() {
            return Value::Null;
        }
        self.ask(&format!("access-rule create {subject} --role {role} --scope {scope}"))["id"]
            .clone()
    }
}

#[track_caller]
pub fn succeeded(done: &Output) -> Value {
    assert!(done.status.success(), "{}", text(&done.stderr));
    serde_json::from_slice(&done.stdout).unwrap()
}

impl Person<'_> {
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.cluster.command(line);
        command.env("ALLOT_CONFIG", self.cluster.path(&self.file));
        command
    }

    pub fn run(&self, line: &str) -> Output {
        self.command(&format!("-o json {line}")).output().unwrap()
    }

    #[track_caller]
    pub fn ask(&self, line: &str) -> Value {
        succeeded(&self.run(line))
    }

    /// The code and the message.
    #[track_caller]
    pub fn refusal(&self, line: &str) -> (String, String) {
        refusal_of(&self.run(line))
    }

    /// Its output and its errors go to these files of the test's folder.
    pub fn start(&self, line: &str, output: &str, errors: &str) -> Background {
        let [output, errors] =
            [output, errors].map(|name| std::fs::File::create(self.cluster.path(name)).unwrap());
        Background(
            self.command(line).stdin(Stdio::piped()).stdout(output).stderr(errors).spawn().unwrap(),
        )
    }

    fn login(&self, flags: &str) -> Command {
        self.command(&format!("-o json login --url {} {flags}", self.cluster.url()))
    }

    pub fn with_password(&self, user: &str, password: &str, new_password: &str) -> Output {
        let mut login = self.login(&format!("--user {user}"));
        login
            .env("ALLOT_PASSWORD", password)
            .env("ALLOT_NEW_PASSWORD", new_password)
            .output()
            .unwrap()
    }

    pub fn with_client(&self, issued: &Value) -> Output {
        let mut login = self.login(&format!("--client-id {}", issued["clientId"]));
        login.env("ALLOT_CLIENT_SECRET", issued["clientSecret"].as_str().unwrap()).output().unwrap()
    }

    pub fn config(&self) -> ConfigFile {
        ConfigFile::load(&self.cluster.path(&self.file)).unwrap()
    }

    /// So that the next command has to renew.
    pub fn forget_token(&self) {
        let mut file = self.config();
        file.config.jwt = None;
        file.save().unwrap();
    }

    pub async fn client(&self) -> Client {
        Client::connect(self.config()).await.unwrap()
    }
}
