//! Tests of the node agent. Each runs on a machine that the test builds for itself (see
//! [`machine`]), with real cgroups, container engines and CNI plugins, and with a stand-in for the
//! GPU driver.

mod containers;
mod discovery;
mod exhaustion;
mod fractions;
mod frameworks;
mod gangs;
mod health;
mod isolation;
mod kept_files;
mod machine;
mod networks;
mod output;
mod processes;
mod sharing;
mod storage;
mod strays;
mod tenants;
mod tunnels;
mod usage;
