//! The directories that kubelet makes above its pods.

use std::{fmt, sync::Arc};

use super::path::{PodPath, Qos};

/// The directory of a QoS tier, or of `kubepods`, which is the tier of the guaranteed pods and the
/// parent of the other two. It is relative to the cgroup root and has no leading `/`.
///
/// A parent sorts before its children.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TierPath(Arc<str>);

impl TierPath {
    /// Returns `None` unless the directory has a name that kubelet gives to a tier.
    pub fn new(directory: &str) -> Option<Self> {
        let is_plain = directory.split('/').all(|name| !["", ".", ".."].contains(&name));
        let stem = directory.strip_suffix(".slice").unwrap_or(directory);
        let words: Vec<_> = stem.split(['/', '-']).collect();
        let is_tier =
            matches!(words[..], [.., "kubepods"] | [.., "kubepods", "burstable" | "besteffort"]);
        (is_plain && is_tier).then(|| Self(directory.into()))
    }

    /// Returns the tier that a pod is in.
    pub fn of(pod: &PodPath) -> Option<Self> {
        Self::new(pod.as_str().rsplit_once('/')?.0)
    }

    /// Returns the path as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the class of the pods that are directly in the tier.
    pub fn qos(&self) -> Qos {
        match self.0.trim_end_matches(".slice").rsplit(['/', '-']).next() {
            Some("burstable") => Qos::Burstable,
            Some("besteffort") => Qos::BestEffort,
            _ => Qos::Guaranteed,
        }
    }

    /// Returns `kubepods` for the two tiers below it.
    pub fn parent(&self) -> Option<Self> {
        if self.qos() == Qos::Guaranteed {
            return None;
        }
        Self::new(self.0.rsplit_once('/')?.0)
    }

    /// Returns whether the pod's directory is directly in this one.
    pub fn holds(&self, pod: &PodPath) -> bool {
        pod.as_str().rsplit_once('/').is_some_and(|(parent, _)| parent == self.as_str())
    }
}

/// Prints the path with a leading `/`, as `/proc/PID/cgroup` does.
impl fmt::Display for TierPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/{}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::PodUid;

    fn tiers_above(pod: &str) -> Vec<String> {
        let tier = TierPath::of(&PodPath::new(pod, &PodUid::new("u").unwrap()).unwrap());
        std::iter::successors(tier, TierPath::parent).map(|tier| tier.to_string()).collect()
    }

    #[test]
    fn the_tiers_of_a_pod_end_at_kubepods_under_either_driver() {
        assert_eq!(tiers_above("/kubepods/podu"), ["/kubepods"]);
        assert_eq!(
            tiers_above("/root/kubepods/besteffort/podu"),
            ["/root/kubepods/besteffort", "/root/kubepods"]
        );
        assert_eq!(
            tiers_above("kubelet-kubepods-burstable-podu.slice"),
            [
                "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-burstable.slice",
                "/kubelet.slice/kubelet-kubepods.slice"
            ]
        );
    }

    #[test]
    fn no_other_directory_is_a_tier() {
        for path in ["", "system.slice", "burstable", "kubepods/podu", "../kubepods", "/kubepods"] {
            assert_eq!(TierPath::new(path), None, "{path}");
        }
    }
}
