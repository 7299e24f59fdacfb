//! How kubelet and the runtimes name cgroup directories.

use serde::{Deserialize, Serialize};

use super::{ContainerId, PodUid};
use crate::setting::{Invalid, quote};

const MAX_PATH_LEN: usize = 1024;
const RUNTIME_PREFIXES: [&str; 4] = ["cri-containerd-", "crio-", "docker-", "pouch-"];

/// A pod's Kubernetes quality of service class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub enum Qos {
    /// Every container has CPU and memory requests that equal its limits.
    Guaranteed,
    /// The pod has some CPU or memory request or limit, but is not guaranteed.
    Burstable,
    /// The pod has no CPU or memory requests or limits.
    BestEffort,
}

/// The directory of one pod, relative to the cgroup root and without a leading `/`.
///
/// The constructor accepts only a name that kubelet would give to that pod. The path is therefore
/// never the root, a QoS tier, a system slice or another pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodPath {
    path: String,
    qos: Qos,
}

impl PodPath {
    /// Validates the cgroup parent that a runtime reports for a pod. `parent` is a full path, or
    /// only the name of the last slice, which is what CRI-O and Docker report.
    pub fn new(parent: &str, uid: &PodUid) -> Result<Self, Invalid> {
        let refuse = || Invalid(format!("{} is not the cgroup of pod {uid}", quote(parent)));
        if parent.len() > MAX_PATH_LEN || parent.contains(char::is_control) {
            return Err(refuse());
        }
        let mut names: Vec<_> =
            parent.split('/').filter(|name| !name.is_empty()).map(str::to_owned).collect();
        if let [slice] = &names[..] {
            names = expand_slice(slice).ok_or_else(refuse)?;
        }
        if names.iter().any(|name| name == "." || name == "..") {
            return Err(refuse());
        }
        match pod_at_end(&names) {
            Some((found, qos)) if same_uid(found, uid) => Ok(Self { path: names.join("/"), qos }),
            _ => Err(refuse()),
        }
    }

    /// Returns the path as text.
    pub fn as_str(&self) -> &str {
        &self.path
    }

    /// Returns the QoS class that the path's tier implies.
    pub fn qos(&self) -> Qos {
        self.qos
    }
}

impl PodUid {
    /// Finds the innermost pod on a path. Returns its uid, and the number of path components up to
    /// and including its directory.
    pub fn on_path(names: &[String]) -> Option<(Self, usize)> {
        Self::all_on_path(names).last()
    }

    /// Returns the uid of the pod whose own directory this is.
    pub fn of_directory(directory: &str) -> Option<Self> {
        let names: Vec<_> = directory.split('/').map(str::to_owned).collect();
        Self::on_path(&names).filter(|(_, depth)| *depth == names.len()).map(|(uid, _)| uid)
    }

    /// Finds every pod on a path like [`Self::on_path`], the outermost first.
    pub fn all_on_path(names: &[String]) -> impl Iterator<Item = (Self, usize)> {
        (1..=names.len()).filter_map(|depth| {
            let (uid, _) = pod_at_end(&names[..depth])?;
            Some((Self::new(&uid.replace('_', "-")).ok()?, depth))
        })
    }
}

impl ContainerId {
    /// Extracts the container id from a directory's name. The directory of CRI-O's monitor, conmon,
    /// yields a text that matches no container.
    pub fn in_directory_name(name: &str) -> &str {
        let name = name.strip_suffix(".scope").unwrap_or(name);
        // If kubelet and the runtime use different cgroup drivers, the directory is named
        // `slice:prefix:id`.
        let name = name.rsplit(':').next().unwrap_or(name);
        RUNTIME_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
    }
}

/// Expands a slice's name into its path. systemd puts `a-b.slice` inside `a.slice`.
fn expand_slice(slice: &str) -> Option<Vec<String>> {
    let stem = slice.strip_suffix(".slice")?;
    let ends = stem.match_indices('-').map(|(end, _)| end).chain([stem.len()]);
    Some(ends.map(|end| format!("{}.slice", &stem[..end])).collect())
}

/// If the path ends in a pod's directory, returns the uid as it is spelled there, and the QoS
/// class.
fn pod_at_end(names: &[String]) -> Option<(&str, Qos)> {
    let (last, above) = names.split_last()?;
    let (uid, tiers): (_, Vec<&str>) = match last.strip_suffix(".slice") {
        Some(stem) => {
            let (tiers, uid) = stem.rsplit_once("-pod")?;
            (uid, tiers.split('-').collect())
        }
        None => (last.strip_prefix("pod")?, above.iter().map(String::as_str).collect()),
    };
    match tiers[..] {
        [.., "kubepods"] => Some((uid, Qos::Guaranteed)),
        [.., "kubepods", "burstable"] => Some((uid, Qos::Burstable)),
        [.., "kubepods", "besteffort"] => Some((uid, Qos::BestEffort)),
        _ => None,
    }
}

/// Compares uids. In a slice's name, each `-` of the uid is written as `_`.
fn same_uid(spelled: &str, uid: &PodUid) -> bool {
    spelled == uid.as_str() || spelled == uid.as_str().replace('-', "_")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn path(parent: &str) -> Option<(String, Qos)> {
        PodPath::new(parent, &PodUid::new("a-1").unwrap()).ok().map(|path| (path.path, path.qos))
    }

    #[test]
    fn both_drivers_and_any_cgroup_root_are_understood() {
        for (parent, qos) in [
            ("/kubepods/poda-1", Qos::Guaranteed),
            ("/kubelet/kubepods/besteffort/poda-1/", Qos::BestEffort),
            ("/kubepods.slice/kubepods-poda_1.slice", Qos::Guaranteed),
            (
                "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-burstable.slice/kubelet-kubepods-burstable-poda_1.slice",
                Qos::Burstable,
            ),
        ] {
            assert_eq!(path(parent), Some((parent.trim_matches('/').into(), qos)));
        }
        let expanded = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-poda_1.slice";
        assert_eq!(
            path("kubepods-burstable-poda_1.slice"),
            Some((expanded.into(), Qos::Burstable))
        );
    }

    #[test]
    fn nothing_else_is_a_pod() {
        for parent in [
            "",
            "/",
            "/kubepods",
            "/kubepods/burstable",
            "/kubepods.slice/kubepods-burstable.slice",
            "/kubepods/podb-2",
            "/kubepods/poda-1/..",
            "/../kubepods/poda-1",
            "/system.slice/poda-1",
            "/system.slice/system-poda_1.slice",
        ] {
            assert_eq!(path(parent), None, "{parent}");
        }
    }

    #[test]
    fn each_runtime_names_its_containers() {
        for name in [
            "c1",
            "cri-containerd-c1.scope",
            "crio-c1",
            "crio-c1.scope",
            "docker-c1.scope",
            "kubepods-poda.slice:cri-containerd:c1",
        ] {
            assert_eq!(ContainerId::in_directory_name(name), "c1");
        }
        assert_ne!(ContainerId::in_directory_name("crio-conmon-c1.scope"), "c1");
    }

    #[test]
    fn a_pod_is_found_on_a_deeper_path() {
        let names = ["kubepods.slice", "kubepods-poda_1.slice", "crio-c1.scope", "container"]
            .map(String::from);
        assert_eq!(PodUid::on_path(&names), Some((PodUid::new("a-1").unwrap(), 2)));
        assert_eq!(PodUid::on_path(&names[..1]), None);
    }

    proptest! {
        #[test]
        fn an_accepted_path_ends_in_that_pod_and_never_climbs(
            parent in "(/|/|\\.\\.|\\.|kubepods|burstable|poda-1|poda_1|-|\\.slice|x){0,8}(/kubepods/poda-1)?",
        ) {
            if let Some((path, _)) = path(&parent) {
                prop_assert!(path.split('/').all(|name| !matches!(name, "" | "." | "..")));
                let last = path.rsplit('/').next().unwrap().replace('_', "-");
                prop_assert!(last.trim_end_matches(".slice").ends_with("poda-1"));
            }
        }
    }
}
