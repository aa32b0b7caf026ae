//! Reads the cores and the memory of a NUMA node.

use std::{fs, ops::RangeInclusive};

use nix::{sched::sched_getaffinity, unistd::Pid};

pub struct NumaNode {
    /// The node's CPUs that the agent itself may run on.
    pub cpus: Vec<usize>,
    pub memory_bytes: u64,
}

impl NumaNode {
    pub fn read(number: u32) -> Option<Self> {
        let folder = format!("/sys/devices/system/node/node{number}");
        let cpu_list = fs::read_to_string(format!("{folder}/cpulist")).ok()?;
        let allowed = sched_getaffinity(Pid::from_raw(0)).ok()?;
        let listed = cpu_list.trim().split(',').filter_map(parse_range).flatten();
        let cpus = listed.filter(|cpu| allowed.is_set(*cpu) == Ok(true)).collect();

        let memory_info = fs::read_to_string(format!("{folder}/meminfo")).ok()?;
        let (_, after_label) = memory_info.split_once("MemTotal:")?;
        let memory_kib: u64 = after_label.split_whitespace().next()?.parse().ok()?;
        Some(Self { cpus, memory_bytes: memory_kib * 1024 })
    }
}

/// Parses one item of a CPU list, such as `3` or `0-7`.
fn parse_range(text: &str) -> Option<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?)
}
