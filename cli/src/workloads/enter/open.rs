//! `allot workload open`: opens a link that signs a browser in to one workload.

use allot_bus_schemas::Refusal;
use allot_client::workload_link;
use clap::Args;

use crate::{console, output::Output, session::Session, workloads::target::Target};

#[derive(Args)]
pub struct OpenUrl {
    #[command(flatten)]
    pub workload: Target,
    /// The exposed port to open [default: the workload's first]
    #[arg(long)]
    port: Option<u32>,
    /// Print the link without opening it. The link is valid for a minute, and whoever opens it is
    /// signed in as you
    #[arg(long)]
    no_browser: bool,
}

impl OpenUrl {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let view = self.workload.fetch(session).await?;
        let spec = view.spec.unwrap_or_default();
        let is_wanted = |port: &u32| self.port.is_none_or(|wanted| wanted == *port);
        let port = spec.served_ports().find(is_wanted).ok_or_else(|| {
            Refusal::not_found(
                "it exposes no such port; submit it with --external-url, or use `port-forward`",
            )
        })?;
        let url = view.urls.get(&port).ok_or_else(|| {
            Refusal::not_found(
                "no gateway gives workloads host names; use `port-forward`, or ask for `allot \
                 gateway --workload-domain`",
            )
        })?;
        let link = workload_link(&Session::config()?.config, url).await?;
        console::print_and_open(&link, self.no_browser, output)
    }
}
