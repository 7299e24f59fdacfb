//! Finds the whole disk for a path or a device number. The io controller accepts no partition.

use std::{
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use cgwarden_model::setting::{Device, quote};
use nix::{
    fcntl::{self, OFlag, OpenHow, ResolveFlag},
    sys::stat::{Mode, major, minor},
};
use procfs::process::Process;

pub(super) fn resolve(device: &str, host_root: &Path) -> Result<Device, String> {
    let number = device.parse().or_else(|_| device_of(device, host_root))?;
    let entry = PathBuf::from(format!("/sys/dev/block/{number}"));
    let disk = if entry.join("partition").exists() { entry.join("..") } else { entry };
    let text = fs::read_to_string(disk.join("dev"))
        .map_err(|_| format!("{} is not on a block device", quote(device)))?;
    text.trim().parse().map_err(|invalid| format!("{invalid}"))
}

/// Returns the device that a path names, or that the path is stored on.
fn device_of(path: &str, host_root: &Path) -> Result<Device, String> {
    let metadata = stat_on_host(path, host_root)
        .map_err(|error| format!("cannot find {}: {error}", quote(path)))?;
    if metadata.file_type().is_block_device() {
        return Ok(split(metadata.rdev()));
    }
    let number = split(metadata.dev());
    if number.major != 0 {
        return Ok(number);
    }
    // Btrfs and its like make up their device numbers, so only the mount names the real one.
    let mounts = Process::new(1)
        .and_then(|init| init.mountinfo())
        .map(|mounts| mounts.0)
        .unwrap_or_default();
    let holding =
        mounts.into_iter().filter(|mount| Path::new(path).starts_with(&mount.mount_point));
    let source = holding
        .max_by_key(|mount| mount.mount_point.as_os_str().len())
        .and_then(|mount| mount.mount_source);
    let source = source.and_then(|source| stat_on_host(&source, host_root).ok());
    Ok(source
        .filter(|source| source.file_type().is_block_device())
        .map_or(number, |source| split(source.rdev())))
}

/// Follows links as the host would, even absolute ones.
fn stat_on_host(path: &str, host_root: &Path) -> std::io::Result<fs::Metadata> {
    let flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
    let root = fcntl::open(host_root, flags, Mode::empty())?;
    let how = OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_IN_ROOT);
    fs::File::from(fcntl::openat2(root, path, how)?).metadata()
}

#[expect(clippy::cast_possible_truncation, reason = "each half of a device number has 32 bits")]
fn split(number: u64) -> Device {
    Device { major: major(number) as u32, minor: minor(number) as u32 }
}
