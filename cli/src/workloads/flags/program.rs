//! The flags that say which program runs, and with which environment variables.

use std::path::PathBuf;

use allot_bus_schemas::{EnvironmentVariable, KeyOf, PERSONAL, PodField, WorkloadSpec};
use anyhow::anyhow;
use clap::Args;

use super::{fields::Fields, traits::SpecFlags};
use crate::{parsers::key_value, switch::Switch};

#[derive(Args)]
#[command(next_help_heading = "Program")]
pub struct Program {
    /// The program and its arguments. They are not passed through a shell
    #[arg(last = true, value_name = "COMMAND", help_heading = None::<&str>)]
    words: Vec<String>,
    /// Run in this container image, on a node that runs containers. Without an image, the command
    /// runs directly on the node as a host process
    #[arg(short, long)]
    image: Option<String>,
    /// Replace the image's entrypoint with COMMAND, instead of passing COMMAND as its arguments
    #[arg(short, long)]
    command: bool,
    /// The directory to run in. Without --image, a relative path starts from your current directory
    /// [default: the image's, or a new empty folder]
    #[arg(long, value_name = "PATH")]
    working_dir: Option<PathBuf>,
    /// Keep the program's standard input open, so that you can type to it with `attach`
    #[arg(long)]
    stdin: bool,
    /// Give the program a terminal, which you can use with `attach`
    #[arg(short, long)]
    tty: bool,
    /// Give the program a new, empty home directory
    #[arg(long, switch())]
    create_home_dir: Option<bool>,
    /// Set an environment variable. Without a value, it takes its value from this shell. The value
    /// is stored encrypted
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = from_literal)]
    environment_variable: Vec<EnvironmentVariable>,
    /// Set a variable from a credential, such as TOKEN=hub,key=token. For a personal credential,
    /// write TOKEN=my/hub,key=token
    #[arg(long, value_name = "NAME=CREDENTIAL,key=KEY", value_parser = from_credential)]
    env_secret: Vec<EnvironmentVariable>,
    /// Set a variable from a personal credential, written as
    /// name=TOKEN,credentialName=hub,key=token
    #[arg(long, value_name = "FIELDS", value_parser = from_personal_credential)]
    env_my_credentials: Vec<EnvironmentVariable>,
    /// Set a variable from a key of a config map
    #[arg(long, value_name = "NAME=MAP,key=KEY", value_parser = from_config_map)]
    env_config_map: Vec<EnvironmentVariable>,
    /// Set a variable to a field of the pod: metadata.name, metadata.namespace or spec.nodeName
    #[arg(long, value_name = "NAME=FIELD", value_parser = from_pod_field)]
    env_pod_field_ref: Vec<EnvironmentVariable>,
}

fn named(name: impl Into<String>) -> EnvironmentVariable {
    EnvironmentVariable { name: name.into(), ..EnvironmentVariable::default() }
}

fn from_literal(text: &str) -> Result<EnvironmentVariable, String> {
    if let Some((name, value)) = text.split_once('=') {
        return Ok(EnvironmentVariable { value: Some(value.to_owned()), ..named(name) });
    }
    let value =
        std::env::var(text).map_err(|_| "this shell does not export it; write NAME=VALUE")?;
    Ok(EnvironmentVariable { value: Some(value), ..named(text) })
}

/// Splits `VARIABLE=OBJECT,key=KEY` into the variable's name and the key that it refers to.
fn variable_and_key(text: &str) -> Result<(&str, KeyOf), String> {
    if let Some((variable, source)) = text.split_once('=')
        && let Some((name, key)) = source.split_once(",key=")
    {
        return Ok((variable, KeyOf { name: name.into(), key: key.into() }));
    }
    Err("write it like TOKEN=hub,key=token".into())
}

fn from_credential(text: &str) -> Result<EnvironmentVariable, String> {
    let (name, key) = variable_and_key(text)?;
    Ok(EnvironmentVariable { secret: Some(key), ..named(name) })
}

fn from_config_map(text: &str) -> Result<EnvironmentVariable, String> {
    let (name, key) = variable_and_key(text)?;
    Ok(EnvironmentVariable { config_map: Some(key), ..named(name) })
}

fn from_personal_credential(text: &str) -> Result<EnvironmentVariable, String> {
    let fields = Fields::parse(text, "type=genericSecret,name=TOKEN,credentialName=hub,key=token")?;
    let secret = KeyOf {
        name: format!("{PERSONAL}{}", fields.text("credentialname")),
        key: fields.text("key"),
    };
    Ok(EnvironmentVariable { secret: Some(secret), ..named(fields.text("name")) })
}

fn from_pod_field(text: &str) -> Result<EnvironmentVariable, String> {
    let (name, path) = key_value(text)?;
    Ok(EnvironmentVariable { pod_field_ref: Some(PodField { path }), ..named(name) })
}

impl SpecFlags for Program {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        let is_host_process = self.image.is_none();
        if is_host_process || self.command {
            spec.command = self.words;
        } else {
            spec.args = self.words;
        }
        if let Some(path) = self.working_dir {
            let path = if is_host_process { std::path::absolute(path)? } else { path };
            spec.working_dir = path
                .into_os_string()
                .into_string()
                .map_err(|_| anyhow!("--working-dir is not UTF-8; rename it"))?;
        }
        spec.image = self.image.unwrap_or_default();
        spec.create_home_dir = self.create_home_dir;
        // An absent flag leaves the field unset, so that a template or a policy can supply it.
        if self.stdin {
            spec.stdin = Some(true);
        }
        if self.tty {
            spec.tty = Some(true);
        }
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
