//! Finds the device files that are given to particular pods, and that other pods must not open.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
};

use nix::sys::stat::{major, minor};

use super::paths_in;
use crate::{cgroups::DeviceNumber, gpus::messages::Device};

/// The major number that Linux assigns to NVIDIA's GPUs.
const NVIDIA_MAJOR: u32 = 195;
const MIG_FOLDER: &str = "/dev/nvidia-caps";
const IMEX_FOLDER: &str = "/dev/nvidia-caps-imex-channels";

/// Each line of this file has the name of a MIG capability, and the minor number of its device.
const MIG_MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";

/// Returns the number of the character device at this path, if there is one.
pub fn number_of(path: impl AsRef<Path>) -> Option<DeviceNumber> {
    let file = fs::metadata(path).ok()?;
    if !file.file_type().is_char_device() {
        return None;
    }
    Some(DeviceNumber { major: major(file.rdev()) as u32, minor: minor(file.rdev()) as u32 })
}

/// Returns the device files that it takes to use a GPU. A MIG device needs its GPU's file, and one
/// each for its GPU instance and its compute instance.
pub fn of_gpu(device: &Device) -> Vec<DeviceNumber> {
    let mut numbers = vec![DeviceNumber { major: NVIDIA_MAJOR, minor: device.minor }];
    let Some(mig) = &device.mig else { return numbers };
    let Ok(minors) = fs::read_to_string(MIG_MINORS) else { return numbers };
    let instance = format!("gpu{}/gi{}", device.minor, mig.gpu_instance);
    let gpu_access = format!("{instance}/access");
    let compute_access = format!("{instance}/ci{}/access", mig.compute_instance);
    for (capability, minor) in minors.lines().filter_map(|line| line.split_once(' ')) {
        if capability == gpu_access || capability == compute_access {
            numbers.extend(number_of(format!("{MIG_FOLDER}/nvidia-cap{minor}")));
        }
    }
    numbers
}

/// Returns the device files of every GPU, MIG instance and IMEX channel. The driver's shared files,
/// such as `nvidiactl`, are not among them.
pub fn of_all_gpus() -> BTreeSet<DeviceNumber> {
    let mut paths = paths_in("/dev");
    paths.retain(|path| is_gpu_file(path));
    paths.extend(paths_in(MIG_FOLDER));
    paths.extend(paths_in(IMEX_FOLDER));
    paths.iter().filter_map(number_of).collect()
}

fn is_gpu_file(path: &Path) -> bool {
    let suffix = path.to_str().and_then(|path| path.strip_prefix("/dev/nvidia"));
    suffix.is_some_and(|suffix| suffix.parse::<u32>().is_ok())
}

pub fn imex_channel(number: u32) -> String {
    format!("{IMEX_FOLDER}/channel{number}")
}

/// Counts the consecutive channels from number 1. By convention, channel 0 is shared by everyone,
/// so it is never given to a gang (a group of pods that start together).
pub fn count_imex_channels() -> u32 {
    (1..).take_while(|number| number_of(imex_channel(*number)).is_some()).count() as u32
}
