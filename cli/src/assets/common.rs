//! The `list`, `describe` and `delete` subcommands that all assets share. An asset is a named,
//! reusable object in a scope, such as a template, a credential or a volume.

use allot_bus_schemas::{AssetName, AssetView, EntityType, List, Word, action::Kind, question};
use clap::{Args, Subcommand};
use serde_json::json;

use crate::{
    objects::At,
    output::{self, Cell, Output, Rows},
    parsers::non_empty,
    session::Session,
};

pub const SCOPE_HELP: &str =
    "The scope that it belongs to: account, cluster/NAME, department/NAME or project/NAME";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum CommonVerb {
    /// List all that you are allowed to see
    #[command(alias = "ls", after_help = "Example:\n  allot template list --scope project/vision")]
    List {
        /// List only those that can be used in this scope
        #[arg(long)]
        scope: Option<String>,
        #[command(flatten)]
        at: At,
    },
    /// Show the details of one
    #[command(after_help = "Example:\n  allot template describe big")]
    Describe {
        #[command(flatten)]
        asset: AssetSelector,
        #[command(flatten)]
        at: At,
    },
    /// Delete one, unless something depends on it
    #[command(after_help = "Example:\n  allot template delete big --scope project/vision")]
    Delete(AssetSelector),
}

#[derive(Args)]
pub struct AssetSelector {
    /// The name that `list` shows
    #[arg(value_parser = non_empty())]
    name: String,
    /// The scope that it belongs to. This is needed only if you can see several with this name
    #[arg(long, default_value = "", hide_default_value = true)]
    scope: String,
}

impl CommonVerb {
    pub async fn run(
        self,
        session: &Session,
        output: Output,
        kind: EntityType,
    ) -> anyhow::Result<()> {
        let ask =
            |filter| session.ask(question::Kind::List(List { r#type: kind.into(), ..filter }));
        match self {
            Self::List { scope, at: At { at } } => {
                let filter = List { scope: scope.unwrap_or_default(), at, ..List::default() };
                output.list(&ask(filter).await?.assets)
            }
            Self::Describe { asset: AssetSelector { name, scope }, at: At { at } } => {
                let filter = List { name, scope, at, ..List::default() };
                let asset = ask(filter).await?.assets.pop().unwrap_or_default();
                output.one(&asset, || describe(&asset))
            }
            Self::Delete(AssetSelector { name, scope }) => {
                let action = Kind::DeleteAsset(AssetName { r#type: kind.into(), name, scope });
                output.result(&session.send([action]).await?)
            }
        }
    }
}

fn describe(asset: &AssetView) -> String {
    let facts = output::facts([
        ("Name", (&asset.name).into()),
        ("Scope", asset.scope.as_deref().unwrap_or("yours alone").into()),
        ("Description", (&asset.description).into()),
        ("Type", asset.credential_type().word().into()),
        ("Keys", Cell::joined(&asset.keys)),
        ("Storage class", asset.volume.as_ref().map(|volume| &volume.storage_class).into()),
        ("Folder", asset.volume.as_ref().map(|volume| &volume.folder).into()),
        ("On the nodes", Cell::joined(&asset.nodes)),
        ("Created by", (&asset.created_by).into()),
        ("Changed", Cell::Time(asset.updated_at)),
    ]);
    match contents_as_yaml(asset) {
        Some(yaml) => format!("{facts}\n\n{}", yaml.trim_end()),
        None => facts,
    }
}

fn contents_as_yaml(asset: &AssetView) -> Option<String> {
    let contents = if let Some(spec) = &asset.spec {
        json!({"spec": spec})
    } else if !asset.data.is_empty() {
        json!({"data": asset.data})
    } else {
        json!({"channel": asset.channel.as_ref()?})
    };
    allot_documents::to_yaml(&contents).ok()
}

/// Returns the one thing that says most about an asset of its type.
fn contents_in_brief(asset: &AssetView) -> Cell {
    let spec = asset.spec.clone().unwrap_or_default();
    match asset.r#type() {
        EntityType::Volume => asset.volume.as_ref().map(|volume| &volume.storage_class).into(),
        EntityType::ComputeResource => spec.compute.as_ref().map(output::in_brief).into(),
        EntityType::DataSource => Cell::joined(spec.mounts().iter().map(|mount| mount.path)),
        EntityType::Credential | EntityType::ConfigMap => Cell::joined(&asset.keys),
        EntityType::Channel => match &asset.channel {
            Some(channel) => format!("{} {}", channel.r#type().word(), channel.url).into(),
            None => Cell::Empty,
        },
        _ => spec.image.into(),
    }
}

impl Rows for AssetView {
    const COLUMNS: &[&str] = &["name", "scope", "holds", "createdBy", "changed", "description"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            (&self.name).into(),
            self.scope.as_ref().into(),
            contents_in_brief(self),
            (&self.created_by).into(),
            Cell::Time(self.updated_at),
            (&self.description).into(),
        ]]
    }
}
