//! The cores and the memory of a NUMA node.

use std::fs;

use nix::{sched::sched_getaffinity, unistd::Pid};

pub struct NumaNode {
    /// Those that the agent itself may use.
    pub cpus: Vec<usize>,
    pub memory_bytes: u64,
}

impl NumaNode {
    pub fn read(number: u32) -> Option<Self> {
        let read = |file: &str| {
            fs::read_to_string(format!("/sys/devices/system/node/node{number}/{file}")).ok()
        };
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
        };
        let own = sched_getaffinity(Pid::from_raw(0)).ok()?;
        let cpus = read("cpulist")?
            .trim()
            .split(',')
            .filter_map(range)
            .flatten()
            .filter(|cpu| own.is_set(*cpu) == Ok(true))
            .collect();
        let kibibytes: u64 =
            read("meminfo")?.split_once("MemTotal:")?.1.split_whitespace().next()?.parse().ok()?;
        Some(Self { cpus, memory_bytes: kibibytes * 1024 })
    }
}
