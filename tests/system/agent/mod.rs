//! The agent on a machine of the test's own: real cgroups, engines and CNI plugins, and a stand-in for the GPU driver.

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
