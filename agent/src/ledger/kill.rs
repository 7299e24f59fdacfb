//! Works out from cgroup paths which container an OOM kill hit, and at whose limit.

use cgwarden_model::{
    event::LimitHit,
    identity::{ContainerId, PodUid, Process},
};

/// The victims of one run of the OOM killer in one container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kill {
    pub incident: u64,
    /// This is `None` if the victim was not in a pod's cgroup.
    pub pod: Option<PodUid>,
    /// The names below the pod's directory, any of which may be a container's.
    pub containers: Vec<String>,
    pub limit: LimitHit,
    /// The path below the container of the child cgroup whose limit was hit.
    pub child: Option<String>,
    pub victims: Vec<Process>,
}

/// What ran out of memory.
#[derive(Clone, Copy)]
pub enum OomScope<'a> {
    /// The cgroup with this path reached its limit.
    Cgroup(&'a [String]),
    NumaNodes,
    Node,
}

impl Kill {
    /// `cgroup` is the path of the victim's cgroup. A container can run a cluster of its own, so
    /// the kill belongs to the outermost pod on that path that `is_known`, or else to the outermost.
    pub fn new(
        incident: u64,
        victim: Process,
        cgroup: &[String],
        scope: OomScope<'_>,
        is_known: impl Fn(&PodUid) -> bool,
    ) -> Self {
        let pod = PodUid::all_on_path(cgroup).min_by_key(|(uid, _)| !is_known(uid));
        let (pod, pod_depth) = pod.unzip();
        let below = match pod_depth {
            Some(depth) => cgroup.get(depth..=depth).unwrap_or_default(),
            None => cgroup,
        };
        let (limit, child) = match scope {
            OomScope::Node => (LimitHit::Node, None),
            OomScope::NumaNodes => (LimitHit::Numa, None),
            // Both paths can lack their first names, so depths are compared from the pod on.
            OomScope::Cgroup(path) => {
                let same_pod = PodUid::all_on_path(path).find(|(uid, _)| Some(uid) == pod.as_ref());
                match same_pod.map(|(_, depth)| &path[depth..]) {
                    Some([]) => (LimitHit::Pod, None),
                    Some([_]) => (LimitHit::Container, None),
                    Some([_, child @ ..]) => (LimitHit::Child, Some(child.join("/"))),
                    None if path == cgroup => (LimitHit::Container, None),
                    None => (LimitHit::Ancestor, None),
                }
            }
        };
        let containers =
            below.iter().map(|name| ContainerId::in_directory_name(name).to_owned()).collect();
        Self { incident, pod, containers, limit, child, victims: vec![victim] }
    }

    pub fn is_in(&self, container: &ContainerId) -> bool {
        self.containers.iter().any(|name| name == container.as_str())
    }

    /// Adds the other kill's victims if it is the same incident in the same container, and returns
    /// whether it is.
    pub fn merge(&mut self, other: &Self) -> bool {
        let same = (self.incident, &self.pod, &self.containers)
            == (other.incident, &other.pod, &other.containers);
        if !same {
            return false;
        }
        for victim in &other.victims {
            // The kernel marks threads, and can mark two of one process.
            if !self.victims.iter().any(|known| known.pid == victim.pid) {
                self.victims.push(victim.clone());
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kill(cgroup: &str, limited: Option<&str>) -> Kill {
        let names = |path: &str| path.split('/').map(String::from).collect::<Vec<_>>();
        let (victim, limited) =
            (Process { pid: 7, comm: "hog".into(), rss: None, host_pid: None }, limited.map(names));
        let scope = limited.as_deref().map_or(OomScope::Node, OomScope::Cgroup);
        Kill::new(1, victim, &names(cgroup), scope, |uid| uid.as_str() == "a")
    }

    #[test]
    fn a_node_inside_a_pod_has_the_kills_of_its_own_pods() {
        let kill = kill("kubepods/podouter/node/kubepods/poda/c1", Some("kubepods/podouter/node"));
        assert_eq!((kill.limit, kill.containers), (LimitHit::Ancestor, vec!["c1".to_owned()]));
    }

    #[test]
    fn the_limit_is_told_from_the_paths() {
        let victim = "kubepods/burstable/poda/crio-c1/kubepods/podb/c2";
        for (limited, expected) in [
            (Some(victim), LimitHit::Child),
            (Some("kubepods/burstable/poda/crio-c1/kubepods/podb"), LimitHit::Child),
            (Some("kubepods/burstable/poda/crio-c1"), LimitHit::Container),
            (Some("kubepods/burstable/poda"), LimitHit::Pod),
            (Some("kubepods"), LimitHit::Ancestor),
            (None, LimitHit::Node),
        ] {
            let kill = kill(victim, limited);
            assert_eq!((kill.limit, kill.containers), (expected, vec!["c1".to_owned()]));
        }
    }
}
