//! The device files that belong to one pod each, and that the others must not open.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use nix::sys::stat::{major, minor};

use crate::{cgroups::DeviceNumber, gpus::messages::Device};

const NVIDIA_MAJOR: u32 = 195;
const MIG_FILES: &str = "/dev/nvidia-caps";
const IMEX_FILES: &str = "/dev/nvidia-caps-imex-channels";

pub fn number_of(path: impl AsRef<Path>) -> Option<DeviceNumber> {
    let device = fs::metadata(path).ok().filter(|file| file.file_type().is_char_device())?.rdev();
    Some(DeviceNumber { major: major(device) as u32, minor: minor(device) as u32 })
}

/// A MIG device takes its GPU's file, and the files of its two instances.
pub fn of_gpu(device: &Device) -> Vec<DeviceNumber> {
    let mut numbers = vec![DeviceNumber { major: NVIDIA_MAJOR, minor: device.minor }];
    if let Some(mig) = &device.mig {
        let instance = format!("gpu{}/gi{}", device.minor, mig.gpu_instance);
        let names =
            [format!("{instance}/access"), format!("{instance}/ci{}/access", mig.compute_instance)];
        let minors = fs::read_to_string("/proc/driver/nvidia-caps/mig-minors").unwrap_or_default();
        let own = minors
            .lines()
            .filter_map(|line| line.split_once(' '))
            .filter(|(name, _)| names.iter().any(|own| own == name));
        numbers.extend(
            own.filter_map(|(_, minor)| number_of(format!("{MIG_FILES}/nvidia-cap{minor}"))),
        );
    }
    numbers
}

/// Of every GPU, MIG instance and IMEX channel. The driver's shared files, such as nvidiactl, are not among them.
pub fn of_all_gpus() -> BTreeSet<DeviceNumber> {
    let listed =
        |folder| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_gpu = |path: &PathBuf| {
        path.to_str()
            .and_then(|path| path.strip_prefix("/dev/nvidia"))
            .is_some_and(|rest| rest.parse::<u32>().is_ok())
    };
    listed("/dev")
        .filter(is_gpu)
        .chain(listed(MIG_FILES))
        .chain(listed(IMEX_FILES))
        .filter_map(number_of)
        .collect()
}

pub fn imex_channel(number: u32) -> String {
    format!("{IMEX_FILES}/channel{number}")
}

/// How many there are in a row, from 1. Channel 0 is by custom everyone's, so no gang gets it.
pub fn imex_channels() -> u32 {
    (1..).take_while(|number| number_of(imex_channel(*number)).is_some()).count() as u32
}
