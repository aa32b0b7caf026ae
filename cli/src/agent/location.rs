//! The flags that say where an agent keeps its files.

use std::{io, path::PathBuf};

use allot_client::folders::state_folder;
use allot_node_agent::Identity;
use clap::Args;

#[derive(Args)]
pub struct Location {
    /// The folder for the agent's identity, its record of pods, and their output [default:
    /// /var/lib/allot/agent for root, and ~/.local/state/allot/agent for other users]
    #[arg(long, env = "ALLOT_AGENT_DIR")]
    dir: Option<PathBuf>,
    /// The file with the node's identity, which joining or `allot node enroll` writes [default:
    /// DIR/identity.json]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Location {
    /// Returns the agent's paths. The login, which is the node's public key, is left empty because
    /// it is in the identity file, which may not exist yet.
    pub fn into_identity(self) -> io::Result<Identity> {
        let folder = match self.dir {
            Some(folder) => folder,
            None if nix::unistd::geteuid().is_root() => "/var/lib/allot/agent".into(),
            None => state_folder().join("agent"),
        };
        let folder = std::path::absolute(folder)?;
        let file = self.config.unwrap_or_else(|| folder.join("identity.json"));
        Ok(Identity { folder, file, login: String::new() })
    }
}
