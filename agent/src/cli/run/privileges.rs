//! Drops the capabilities that the agent only needs at startup.

use std::{error::Error, path::Path};

use caps::{CapSet, Capability, CapsHashSet};

/// Call this while the process has only one thread, because each thread has its own capabilities.
pub fn drop_unneeded(uses_ebpf: bool, host_root: &Path) -> Result<(), Box<dyn Error>> {
    let permitted = caps::read(None, CapSet::Permitted)?;
    // Up to Linux 6.4, updating a BPF map needs the same capability as creating one.
    let map_capability = if permitted.contains(&Capability::CAP_BPF) {
        Capability::CAP_BPF
    } else {
        Capability::CAP_SYS_ADMIN
    };
    let needed = [
        // Policy files, the paths of disks and the cgroups of a user namespace can belong to any
        // user.
        Some(Capability::CAP_DAC_OVERRIDE),
        uses_ebpf.then_some(map_capability),
        host_root.starts_with("/proc").then_some(Capability::CAP_SYS_PTRACE),
    ];
    let kept: CapsHashSet =
        needed.into_iter().flatten().filter(|capability| permitted.contains(capability)).collect();
    // A kubeconfig can name a program to run, which must not regain the dropped capabilities.
    nix::sys::prctl::set_no_new_privs()?;
    if permitted.contains(&Capability::CAP_SETPCAP) {
        for capability in caps::read(None, CapSet::Bounding)?.difference(&kept) {
            caps::drop(None, CapSet::Bounding, *capability)?;
        }
    }
    caps::clear(None, CapSet::Inheritable)?;
    caps::set(None, CapSet::Effective, &kept)?;
    Ok(caps::set(None, CapSet::Permitted, &kept)?)
}
