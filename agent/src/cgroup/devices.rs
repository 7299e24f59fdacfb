//! Finds the devices that a container has been given behind the runtime's back.
//!
//! A runtime creates a node for each device in a container's spec, and lists it in the systemd unit.
//! A hook, such as NVIDIA's legacy one, mounts the host's node instead and edits the cgroup's device
//! filter. systemd puts its own filter back whenever a property of the unit is set.

use std::path::Path;

use procfs::process::{MountInfo, Process};

/// A runtime mounts these into a container with a user namespace, and every unit lists them.
const DEFAULT_DEVICES: [&str; 6] = ["/null", "/zero", "/full", "/random", "/urandom", "/tty"];
/// A container's processes share their mounts, so a few are enough even if some exit meanwhile.
const PROCESSES_TO_TRY: usize = 8;

/// Whether a device of the host is mounted for the processes of one container.
pub fn has_mounted_devices(processes: impl Iterator<Item = u32>) -> bool {
    let mounts = |pid: u32| Process::new(pid.try_into().ok()?).ok()?.mountinfo().ok();
    processes.take(PROCESSES_TO_TRY).filter_map(mounts).any(|table| table.iter().any(is_device))
}

fn is_device(mount: &MountInfo) -> bool {
    mount.fs_type == "devtmpfs"
        && Path::new(&mount.root).parent().is_some()
        && !DEFAULT_DEVICES.contains(&mount.root.as_str())
}
