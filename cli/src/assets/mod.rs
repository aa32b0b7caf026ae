//! `allot environment`, `compute`, `template`, `data-source`, `config-map` and `volume`, and what `credential` and `channel` share with them.

pub mod channels;
pub mod credentials;
pub mod policies;

use std::{collections::BTreeMap, io::Read, path::Path};

use allot_bus_schemas::{
    ApplyAsset, AssetName, AssetView, EntityType, List, Refusal, Word, action::Kind,
    limits::OBJECT_BYTES, question,
};
use clap::{Args, Subcommand};

use crate::{
    apply,
    arguments::key_value,
    objects::At,
    output::{self, Cell, Output, Rows},
    session::Session,
    workloads::flags::Flags,
};

const SCOPE_HELP: &str = "account, cluster/NAME, department/NAME or project/NAME";

const EXAMPLES: &str = "Examples:
  allot environment create torch --scope account -i nvcr.io/nvidia/pytorch:25.01-py3
  allot compute create four --scope account -g 4 --large-shm
  allot template create big --scope project/vision -i trainer:1 -g 8
  allot data-source create sets --scope project/vision --nfs server=filer,path=/export,mountpath=/data
  allot config-map create settings --scope project/vision --from-file train.yaml
  allot volume create checkpoints --scope project/vision";

/// What an asset of one type holds.
pub trait Contents: Args {
    fn into_asset(self) -> anyhow::Result<ApplyAsset>;
}

impl<F: Flags> Contents for F {
    fn into_asset(self) -> anyhow::Result<ApplyAsset> {
        Ok(ApplyAsset { spec: Some(Box::new(self.into_spec()?)), ..ApplyAsset::default() })
    }
}

#[derive(Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Verb<C: Contents> {
    /// Create one, for every project in or beneath a scope
    #[command(after_help = EXAMPLES)]
    Create {
        /// Its name
        name: String,
        #[arg(long, help = SCOPE_HELP)]
        scope: String,
        /// For people
        #[arg(long, default_value = "", hide_default_value = true)]
        description: String,
        /// If the scope has one of this name, replace it
        #[arg(long)]
        replace: bool,
        #[command(flatten)]
        contents: Box<C>,
    },
    #[command(flatten)]
    Common(Common),
}

#[derive(Subcommand)]
pub enum Common {
    /// List all that you may see
    #[command(alias = "ls", after_help = "Example:\n  allot template list --scope project/vision")]
    List {
        /// Only those that can be used in this scope
        #[arg(long)]
        scope: Option<String>,
        #[command(flatten)]
        at: At,
    },
    /// Show one in full
    #[command(after_help = "Example:\n  allot template describe big")]
    Describe {
        #[command(flatten)]
        named: Named,
        #[command(flatten)]
        at: At,
    },
    /// Delete one, unless something depends on it
    #[command(after_help = "Example:\n  allot template delete big --scope project/vision")]
    Delete(Named),
}

#[derive(Args)]
pub struct Named {
    /// Its name
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,
    /// Needed if you see several of this name
    #[arg(long, default_value = "", hide_default_value = true)]
    scope: String,
}

impl<C: Contents> Verb<C> {
    pub async fn run(
        self,
        session: &Session,
        output: Output,
        kind: EntityType,
    ) -> anyhow::Result<()> {
        match self {
            Self::Common(verb) => verb.run(session, output, kind).await,
            Self::Create { name, scope, description, replace, contents } => {
                let asset = ApplyAsset {
                    r#type: kind.into(),
                    name,
                    scope,
                    description,
                    create_only: !replace,
                    ..contents.into_asset()?
                };
                output.result(&session.send([Kind::ApplyAsset(Box::new(asset))]).await?)
            }
        }
    }
}

impl Common {
    async fn run(self, session: &Session, output: Output, kind: EntityType) -> anyhow::Result<()> {
        let ask = |list| session.ask(question::Kind::List(List { r#type: kind.into(), ..list }));
        match self {
            Self::List { scope, at: At { at } } => output.list(
                &ask(List { scope: scope.unwrap_or_default(), at, ..List::default() })
                    .await?
                    .assets,
            ),
            Self::Describe { named: Named { name, scope }, at: At { at } } => {
                let asset = ask(List { name, scope, at, ..List::default() })
                    .await?
                    .assets
                    .pop()
                    .unwrap_or_default();
                output.one(&asset, || describe(&asset))
            }
            Self::Delete(Named { name, scope }) => output.result(
                &session
                    .send([Kind::DeleteAsset(AssetName { r#type: kind.into(), name, scope })])
                    .await?,
            ),
        }
    }
}

fn describe(asset: &AssetView) -> String {
    let facts = output::facts([
        ("Name", (&asset.name).into()),
        ("Scope", asset.scope.as_deref().unwrap_or("yours alone").into()),
        ("Description", (&asset.description).into()),
        ("Type", asset.credential_type().word().into()),
        ("Keys", asset.keys.join(", ").into()),
        ("Storage class", asset.volume.as_ref().map(|volume| &volume.storage_class).into()),
        ("Folder", asset.volume.as_ref().map(|volume| &volume.folder).into()),
        ("On the nodes", asset.nodes.join(", ").into()),
        ("Created by", (&asset.created_by).into()),
        ("Changed", Cell::Time(asset.updated_at)),
    ]);
    let spec = asset.spec.as_ref().map(|spec| serde_json::json!({"spec": spec}));
    let data = (!asset.data.is_empty()).then(|| serde_json::json!({"data": asset.data}));
    let channel = asset.channel.as_ref().map(|channel| serde_json::json!({"channel": channel}));
    let contents = spec.or(data).or(channel).and_then(|own| allot_documents::to_yaml(&own).ok());
    contents.map_or(facts.clone(), |yaml| format!("{facts}\n\n{}", yaml.trim_end()))
}

impl Rows for AssetView {
    const COLUMNS: &[&str] = &["name", "scope", "holds", "createdBy", "changed", "description"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let spec = self.spec.clone().unwrap_or_default();
        let holds = match self.r#type() {
            EntityType::Volume => {
                self.volume.as_ref().map(|volume| volume.storage_class.clone()).unwrap_or_default()
            }
            EntityType::ComputeResource => {
                spec.compute.as_ref().map(output::in_brief).unwrap_or_default()
            }
            EntityType::DataSource => {
                spec.mounts().iter().map(|mount| mount.path).collect::<Vec<_>>().join(", ")
            }
            EntityType::Credential | EntityType::ConfigMap => self.keys.join(", "),
            EntityType::Channel => self
                .channel
                .iter()
                .map(|own| format!("{} {}", own.r#type().word(), own.url))
                .collect(),
            _ => spec.image,
        };
        let (scope, by) = (self.scope.as_ref().into(), (&self.created_by).into());
        vec![vec![
            (&self.name).into(),
            scope,
            holds.into(),
            by,
            Cell::Time(self.updated_at),
            (&self.description).into(),
        ]]
    }
}

#[derive(Args)]
pub struct Values {
    /// A key, and the file that has its value; - for standard input. With only a path, the key is the file's name
    #[arg(long, value_name = "[KEY=]PATH")]
    from_file: Vec<String>,
    /// A key, and the variable of this shell that has its value
    #[arg(long, value_name = "KEY=VARIABLE", value_parser = key_value)]
    from_env: Vec<(String, String)>,
    /// A key and its value, which others on this machine can see
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    from_literal: Vec<(String, String)>,
}

fn read_value(path: &Path) -> Result<Vec<u8>, Refusal> {
    let ((file, name), mut bytes) = (apply::open(path)?, Vec::new());
    let read = file.take(OBJECT_BYTES as u64).read_to_end(&mut bytes);
    read.map(|_| bytes).map_err(|error| Refusal::invalid(format!("cannot read {name}: {error}")))
}

impl Values {
    fn read(self) -> Result<BTreeMap<String, Vec<u8>>, Refusal> {
        let from_file = |text: String| {
            let by_name = || {
                (
                    Path::new(&text).file_name().unwrap_or_default().to_string_lossy().into_owned(),
                    text.clone(),
                )
            };
            let (key, path) = key_value(&text).unwrap_or_else(|_| by_name());
            read_value(Path::new(&path)).map(|bytes| (key, bytes))
        };
        let from_env = |(key, variable): (String, String)| {
            let unset =
                || Refusal::invalid(format!("this shell does not export {variable}; export it"));
            Ok((key, std::env::var_os(&variable).ok_or_else(unset)?.into_encoded_bytes()))
        };
        let literals =
            self.from_literal.into_iter().map(|(key, value)| Ok((key, value.into_bytes())));
        let mut all = BTreeMap::new();
        for entry in self
            .from_file
            .into_iter()
            .map(from_file)
            .chain(self.from_env.into_iter().map(from_env))
            .chain(literals)
        {
            let (key, value) = entry?;
            if all.insert(key.clone(), value).is_some() {
                return Err(Refusal::invalid(format!("the key {key} is given twice; keep one")));
            }
        }
        Ok(all)
    }
}

impl Contents for Values {
    fn into_asset(self) -> anyhow::Result<ApplyAsset> {
        let text = |(key, bytes): (String, Vec<u8>)| match String::from_utf8(bytes) {
            Ok(text) => Ok((key, text)),
            Err(_) => Err(Refusal::invalid(format!(
                "{key} is not UTF-8 text; a credential can hold any bytes"
            ))),
        };
        Ok(ApplyAsset {
            data: self.read()?.into_iter().map(text).collect::<Result<_, _>>()?,
            ..ApplyAsset::default()
        })
    }
}

#[derive(Args)]
pub struct Location {
    /// One that an operator has declared [default: the cluster's only one]
    #[arg(long, value_name = "CLASS")]
    storage_class: Option<String>,
    /// Where each node has a folder of its own for that class: the node [default: the one with the fewest volumes]
    #[arg(long)]
    node: Option<String>,
}

impl Contents for Location {
    fn into_asset(self) -> anyhow::Result<ApplyAsset> {
        let (storage_class, node) =
            (self.storage_class.unwrap_or_default(), self.node.unwrap_or_default());
        Ok(ApplyAsset { storage_class, node, ..ApplyAsset::default() })
    }
}
