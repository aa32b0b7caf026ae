//! The paths inside the folder of `allot up`.

use std::{
    io,
    path::{Path, PathBuf},
};

use allot_client::folders::{ADMIN_CONFIG, data_folder};

#[derive(Clone)]
pub struct Layout(PathBuf);

/// Returns `name` for replica 0, `name-2` for replica 1, and so on.
fn numbered(name: &str, replica: usize) -> String {
    if replica == 0 { name.to_owned() } else { format!("{name}-{}", replica + 1) }
}

impl Layout {
    pub fn at(folder: &Path) -> io::Result<Self> {
        std::path::absolute(folder).map(Self)
    }

    pub fn default_folder() -> Self {
        Self(data_folder())
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn admin_config(&self) -> PathBuf {
        self.0.join(ADMIN_CONFIG)
    }

    /// Returns the file with the keys and ports, from which all other configuration is generated.
    pub fn record(&self) -> PathBuf {
        self.0.join("cluster.json")
    }

    pub fn config(&self, name: &str) -> PathBuf {
        self.0.join("config").join(name)
    }

    /// Returns the first NATS server's folder, which holds the event log and `server.log`.
    pub fn bus(&self) -> PathBuf {
        self.of_replica("bus", 0)
    }

    /// Returns the first projections service's folder.
    pub fn projections(&self) -> PathBuf {
        self.of_replica("projections", 0)
    }

    pub fn of_replica(&self, folder: &str, replica: usize) -> PathBuf {
        self.0.join(numbered(folder, replica))
    }

    pub fn replica_config(&self, stem: &str, replica: usize, extension: &str) -> PathBuf {
        self.config(&format!("{}.{extension}", numbered(stem, replica)))
    }

    pub(super) fn agent_config(&self, node_name: &str) -> PathBuf {
        self.config(&format!("{node_name}.json"))
    }

    pub fn volumes(&self) -> PathBuf {
        self.0.join("volumes")
    }

    pub fn node(&self, name: &str) -> PathBuf {
        self.0.join("nodes").join(name)
    }
}
