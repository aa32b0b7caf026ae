//! What the machine has besides its GPUs, as its files and its programs tell.

pub mod cdi;
pub mod device_files;
pub mod disk;
pub mod engine;
pub mod fabric;
pub mod networks;
pub mod nics;
pub mod numa;
pub mod pci;
pub mod programs;
pub mod storage_classes;
