//! The agent on a machine of the test's own: real cgroups, engines and CNI plugins, and a stand-in for the GPU driver.

mod containers;
mod discovery;
mod fractions;
mod frameworks;
mod gangs;
mod health;
mod machine;
mod networks;
mod output;
mod processes;
mod sharing;
mod storage;
mod tunnels;
mod usage;
