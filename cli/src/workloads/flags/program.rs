//! The flags that say what runs, and with which variables.

use std::path::PathBuf;

use allot_bus_schemas::{EnvironmentVariable, KeyOf, PERSONAL, PodField, WorkloadSpec};
use anyhow::anyhow;
use clap::Args;

use super::{Fields, Flags};
use crate::arguments::key_value;

#[derive(Args)]
#[command(next_help_heading = "Program")]
pub struct Program {
    /// The program and its arguments. No shell reads them
    #[arg(last = true, value_name = "COMMAND", help_heading = None::<&str>)]
    words: Vec<String>,
    /// Run in this container image, on a node that can. Without one, the command is a host process
    #[arg(short, long)]
    image: Option<String>,
    /// With --image, COMMAND replaces its entrypoint, rather than being its arguments
    #[arg(short, long)]
    command: bool,
    /// Where it runs. Without --image, a relative path starts from here [default: the image's, or a new empty folder]
    #[arg(long, value_name = "PATH")]
    working_dir: Option<PathBuf>,
    /// Keep its standard input open, for `attach`
    #[arg(long)]
    stdin: bool,
    /// Give it a terminal, for `attach`
    #[arg(short, long)]
    tty: bool,
    /// Give it an empty HOME
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    create_home_dir: Option<bool>,
    /// Set a variable. NAME alone takes its value from this shell. The value is sealed in the log
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = plain)]
    environment_variable: Vec<EnvironmentVariable>,
    /// Set one from a credential, such as TOKEN=hub,key=token, or TOKEN=my/hub,key=token for your own
    #[arg(long, value_name = "NAME=CREDENTIAL,key=KEY", value_parser = from_credential)]
    env_secret: Vec<EnvironmentVariable>,
    /// The same for your own, written as name=TOKEN,credentialName=hub,key=token
    #[arg(long, value_name = "FIELDS", value_parser = from_own_credential)]
    env_my_credentials: Vec<EnvironmentVariable>,
    /// Set one from a config map
    #[arg(long, value_name = "NAME=MAP,key=KEY", value_parser = from_config_map)]
    env_config_map: Vec<EnvironmentVariable>,
    /// Set one to the pod's metadata.name, metadata.namespace or spec.nodeName
    #[arg(long, value_name = "NAME=FIELD", value_parser = from_pod)]
    env_pod_field_ref: Vec<EnvironmentVariable>,
}

fn named(name: impl Into<String>) -> EnvironmentVariable {
    EnvironmentVariable { name: name.into(), ..EnvironmentVariable::default() }
}

fn plain(text: &str) -> Result<EnvironmentVariable, String> {
    let own = || std::env::var(text).map(|value| (text.to_owned(), value));
    let (name, value) = key_value(text)
        .or_else(|_| own())
        .map_err(|_| "this shell does not export it; write NAME=VALUE")?;
    Ok(EnvironmentVariable { value: Some(value), ..named(name) })
}

fn key_of(text: &str) -> Result<(&str, Option<KeyOf>), String> {
    let parts = text
        .split_once('=')
        .and_then(|(variable, rest)| Some((variable, rest.split_once(",key=")?)));
    let (variable, (name, key)) = parts.ok_or("write it like TOKEN=hub,key=token")?;
    Ok((variable, Some(KeyOf { name: name.into(), key: key.into() })))
}

fn from_credential(text: &str) -> Result<EnvironmentVariable, String> {
    key_of(text).map(|(name, secret)| EnvironmentVariable { secret, ..named(name) })
}

fn from_config_map(text: &str) -> Result<EnvironmentVariable, String> {
    key_of(text).map(|(name, config_map)| EnvironmentVariable { config_map, ..named(name) })
}

fn from_own_credential(text: &str) -> Result<EnvironmentVariable, String> {
    let fields = Fields::read(text, "type=genericSecret,name=TOKEN,credentialName=hub,key=token")?;
    let secret = KeyOf {
        name: format!("{PERSONAL}{}", fields.text("credentialname")),
        key: fields.text("key"),
    };
    Ok(EnvironmentVariable { secret: Some(secret), ..named(fields.text("name")) })
}

fn from_pod(text: &str) -> Result<EnvironmentVariable, String> {
    key_value(text).map(|(name, path)| EnvironmentVariable {
        pod_field_ref: Some(PodField { path }),
        ..named(name)
    })
}

impl Flags for Program {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        *if self.image.is_none() || self.command { &mut spec.command } else { &mut spec.args } =
            self.words;
        let from_here =
            |path| if self.image.is_none() { std::path::absolute(path) } else { Ok(path) };
        let folder =
            self.working_dir.map(from_here).transpose()?.unwrap_or_default().into_os_string();
        spec.working_dir =
            folder.into_string().map_err(|_| anyhow!("--working-dir is not UTF-8; rename it"))?;
        (spec.image, spec.create_home_dir) = (self.image.unwrap_or_default(), self.create_home_dir);
        (spec.stdin, spec.tty) = (self.stdin.then_some(true), self.tty.then_some(true));
        spec.environment_variables = [
            self.environment_variable,
            self.env_secret,
            self.env_my_credentials,
            self.env_config_map,
            self.env_pod_field_ref,
        ]
        .concat();
        Ok(())
    }
}
