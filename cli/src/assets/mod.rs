//! Commands for assets: named objects in a scope that workloads refer to.
//!
//! Environments, compute resources, templates, data sources, config maps and volumes differ only in
//! their contents, so they share one generic [`Verb`]. Credentials, channels and policies have
//! modules of their own.

pub mod channels;
mod common;
pub mod credentials;
pub mod policies;
mod values;

use allot_bus_schemas::{ApplyAsset, EntityType, action::Kind};
use clap::{Args, Subcommand};
use common::{CommonVerb, SCOPE_HELP};
pub use values::Values;

use crate::{output::Output, session::Session, workloads::flags::SpecFlags};

const EXAMPLES: &str = "Examples:
  allot environment create torch --scope account -i nvcr.io/nvidia/pytorch:25.01-py3
  allot compute create four --scope account -g 4 --large-shm
  allot template create big --scope project/vision -i trainer:1 -g 8
  allot data-source create sets --scope project/vision \\
    --nfs server=filer,path=/export,mountpath=/data
  allot config-map create settings --scope project/vision --from-file train.yaml
  allot volume create checkpoints --scope project/vision";

/// The flags that give the contents of one type of asset.
pub trait Contents: Args {
    /// Returns an action in which only the contents are filled in.
    fn into_asset(self) -> anyhow::Result<ApplyAsset>;
}

#[derive(Subcommand)]
#[command(defer = true, after_help = EXAMPLES)]
pub enum Verb<C: Contents> {
    /// Create one that every project in or beneath a scope can use
    #[command(after_help = EXAMPLES)]
    Create {
        /// The name by which workloads refer to it
        name: String,
        #[arg(long, help = SCOPE_HELP)]
        scope: String,
        /// A description for people to read
        #[arg(long, default_value = "", hide_default_value = true)]
        description: String,
        /// Replace the one with this name, if the scope already has one
        #[arg(long)]
        replace: bool,
        #[command(flatten)]
        contents: Box<C>,
    },
    #[command(flatten)]
    Common(CommonVerb),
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

impl<F: SpecFlags> Contents for F {
    fn into_asset(self) -> anyhow::Result<ApplyAsset> {
        Ok(ApplyAsset { spec: Some(Box::new(self.into_spec()?)), ..ApplyAsset::default() })
    }
}

impl Contents for Values {
    fn into_asset(self) -> anyhow::Result<ApplyAsset> {
        Ok(ApplyAsset { data: self.read_text()?, ..ApplyAsset::default() })
    }
}

#[derive(Args)]
pub struct VolumeLocation {
    /// The storage class that holds the volume. Operators declare the classes [default: the
    /// cluster's only class]
    #[arg(long, value_name = "CLASS")]
    storage_class: Option<String>,
    /// The node that holds the volume, if the storage class is a separate folder on each node
    /// [default: the node with the fewest volumes]
    #[arg(long)]
    node: Option<String>,
}

impl Contents for VolumeLocation {
    fn into_asset(self) -> anyhow::Result<ApplyAsset> {
        Ok(ApplyAsset {
            storage_class: self.storage_class.unwrap_or_default(),
            node: self.node.unwrap_or_default(),
            ..ApplyAsset::default()
        })
    }
}
