//! Finds the whole disk for a path or a device number. The io controller accepts no partition.

use std::{
    fs,
    os::{
        fd::AsRawFd,
        unix::fs::{FileTypeExt, MetadataExt},
    },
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
    let (metadata, opened) = open_on_host(path, host_root)
        .and_then(|opened| Ok((opened.metadata()?, opened)))
        .map_err(|error| format!("cannot find {}: {error}", quote(path)))?;
    if metadata.file_type().is_block_device() {
        return Ok(split(metadata.rdev()));
    }
    let number = split(metadata.dev());
    if number.major != 0 {
        return Ok(number);
    }
    // Btrfs and its like make up their device numbers, so only the mount names the real one.
    let source = mount_source(&opened).filter(|source| source.starts_with('/'));
    let source = source.and_then(|source| open_on_host(&source, host_root).ok()?.metadata().ok());
    Ok(source
        .filter(|source| source.file_type().is_block_device())
        .map_or(number, |source| split(source.rdev())))
}

/// Returns the source of the mount that an open file is on, wherever links have led.
fn mount_source(opened: &fs::File) -> Option<String> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", opened.as_raw_fd())).ok()?;
    let id: i32 =
        info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok())?;
    // The host's root is reached through the first process, or else is mounted for the agent.
    let tables = [Process::new(1), Process::myself()].map(|process| process.ok()?.mountinfo().ok());
    tables.into_iter().flatten().flatten().find(|mount| mount.mnt_id == id)?.mount_source
}

/// Returns each disk with the name of the I/O scheduler that it uses.
pub(super) fn schedulers() -> Vec<(Device, String)> {
    let read = |disk: fs::DirEntry| {
        let schedulers = fs::read_to_string(disk.path().join("queue/scheduler")).ok()?;
        let number = fs::read_to_string(disk.path().join("dev")).ok()?;
        let (active, _) = schedulers.split_once('[')?.1.split_once(']')?;
        Some((number.trim().parse().ok()?, active.to_owned()))
    };
    fs::read_dir("/sys/block").into_iter().flatten().flatten().filter_map(read).collect()
}

/// Follows links as the host would, even absolute ones.
fn open_on_host(path: &str, host_root: &Path) -> std::io::Result<fs::File> {
    let flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
    let root = fcntl::open(host_root, flags, Mode::empty())?;
    let how = OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_IN_ROOT);
    Ok(fcntl::openat2(root, path, how)?.into())
}

#[expect(clippy::cast_possible_truncation, reason = "each half of a device number has 32 bits")]
fn split(number: u64) -> Device {
    Device { major: major(number) as u32, minor: minor(number) as u32 }
}
