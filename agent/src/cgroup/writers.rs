//! Finds the cgroups that decide who may write a file under `onForeignWrite: Deny`.

use std::collections::HashMap;

use cgwarden_common::CgroupId;
use cgwarden_model::identity::PodUid;
use procfs::process::{self, Process};

use super::tree::{Tree, is_kubepods};

/// The cgroup in which systemd keeps login sessions.
pub const LOGIN_SESSIONS: &str = "user.slice";
/// The starts of the names of the runtimes' processes and of their shims.
const RUNTIMES: [&str; 6] =
    ["containerd", "crio", "conmon", "dockerd", "cri-dockerd", "koord-runtime"];
/// The starts of the names of kubelet, and of the programs that have it built in.
const KUBELETS: [&str; 3] = ["kubelet", "kubelite", "k3s"];

/// Returns for some cgroups whether the processes below them may write. `above_pods` are the
/// directories above the known pods, and `expects_runtime` is whether a runtime must be running.
pub fn writer_marks(
    tree: &Tree,
    above_pods: &[impl AsRef<str>],
    expects_runtime: bool,
) -> Result<HashMap<CgroupId, bool>, String> {
    let id = |directory: &str| {
        Some(CgroupId { hierarchy: tree.anchor_id(), inode: tree.anchor().inode(directory)? })
    };
    let of_pods = above_pods.iter().map(AsRef::as_ref).filter(|path| is_kubepods(path));
    let mut marks: HashMap<_, _> =
        of_pods.chain([LOGIN_SESSIONS]).filter_map(|path| Some((id(path)?, false))).collect();
    // A node in a container can itself be in a pod or a login session.
    marks.extend(id("").map(|root| (root, true)));

    let mut has_runtime = false;
    let processes = process::all_processes().map_err(|error| error.to_string())?;
    for process in processes.flatten() {
        let Some((name, path)) = system_process(tree, &process) else { continue };
        // A process's name is no proof of who it is, so it earns a container nothing.
        if is_in_container(&path) {
            continue;
        }
        match id(&path) {
            Some(cgroup) => _ = marks.insert(cgroup, true),
            None if !process.is_alive() => continue,
            None => return Err(format!("the cgroup /{path} of {name} cannot be found")),
        }
        has_runtime |= RUNTIMES.iter().any(|start| name.starts_with(start));
    }
    if expects_runtime && !has_runtime {
        return Err("the runtime's process and its cgroup cannot be found; the agent needs the host's pid namespace".into());
    }
    Ok(marks)
}

/// Returns the name and the cgroup of a process of root's that is named like kubelet or a runtime.
fn system_process(tree: &Tree, process: &Process) -> Option<(String, String)> {
    let name = process.stat().ok()?.comm;
    let is_named = RUNTIMES.iter().chain(&KUBELETS).any(|start| name.starts_with(start));
    if !is_named || process.uid().ok()? != 0 {
        return None;
    }
    let mut memberships = process.cgroups().ok()?.0.into_iter();
    let membership = memberships.find(|one| u64::from(one.hierarchy) == tree.anchor_id())?;
    Some((name, membership.pathname.trim_start_matches('/').into()))
}

/// Whether a cgroup is below a pod's, and is not the one that CRI-O or Kata makes there for a shim.
fn is_in_container(directory: &str) -> bool {
    let names: Vec<_> = directory.split('/').map(str::to_owned).collect();
    PodUid::all_on_path(&names).next().is_some_and(|(_, depth)| match &names[depth..] {
        [] => false,
        [child] => !child.starts_with("crio-conmon-") && !child.starts_with("kata_"),
        _ => true,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_cgroups_of_shims_count_inside_a_pod() {
        for (path, expected) in [
            ("system.slice/containerd.service", false),
            ("kubepods/burstable/pod1234", false),
            ("kubepods/burstable/pod1234/crio-conmon-abc", false),
            ("kubepods/burstable/pod1234/abc", true),
            ("kubepods/burstable/pod1234/abc/crio-conmon-abc", true),
            ("kubepods/burstable/pod1234/abc/kubepods/pod5678", true),
        ] {
            assert_eq!(is_in_container(path), expected, "{path}");
        }
    }
}
