//! Gives up the capabilities that only the start needs.

use std::{error::Error, path::Path};

use caps::{CapSet, Capability, CapsHashSet};

/// Call this while the process has one thread, because each thread has its own.
pub fn drop_unneeded(uses_ebpf: bool, host_root: &Path) -> Result<(), Box<dyn Error>> {
    let held = caps::read(None, CapSet::Permitted)?;
    // Up to Linux 6.4, changing a map needs the same right as making one.
    let maps = if held.contains(&Capability::CAP_BPF) {
        Capability::CAP_BPF
    } else {
        Capability::CAP_SYS_ADMIN
    };
    let needed = [
        // Policy files, disks' paths and a user namespace's cgroups can belong to anyone.
        Some(Capability::CAP_DAC_OVERRIDE),
        uses_ebpf.then_some(maps),
        host_root.starts_with("/proc").then_some(Capability::CAP_SYS_PTRACE),
    ];
    let kept: CapsHashSet =
        needed.into_iter().flatten().filter(|capability| held.contains(capability)).collect();
    // A kubeconfig can name a program, which must not get the rest back.
    nix::sys::prctl::set_no_new_privs()?;
    if held.contains(&Capability::CAP_SETPCAP) {
        for capability in caps::read(None, CapSet::Bounding)?.difference(&kept) {
            caps::drop(None, CapSet::Bounding, *capability)?;
        }
    }
    caps::clear(None, CapSet::Inheritable)?;
    caps::set(None, CapSet::Effective, &kept)?;
    Ok(caps::set(None, CapSet::Permitted, &kept)?)
}
