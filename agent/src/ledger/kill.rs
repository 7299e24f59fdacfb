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
    pub victims: Vec<Process>,
}

impl Kill {
    /// `cgroup` is the path of the victim's cgroup, and `limited` is the path of the cgroup whose
    /// limit was hit.
    pub fn new(
        incident: u64,
        victim: Process,
        cgroup: &[String],
        limited: Option<&[String]>,
    ) -> Self {
        let (pod, pod_depth) = PodUid::on_path(cgroup).unzip();
        let below = match pod_depth {
            Some(depth) => cgroup.get(depth..=depth).unwrap_or_default(),
            None => cgroup,
        };
        // Both paths can lack their first names, so depths are compared from the pod on.
        let limit = match limited.map(|path| (PodUid::on_path(path), path)) {
            None => LimitHit::Node,
            Some((Some((uid, depth)), path)) if Some(&uid) == pod.as_ref() => {
                if path.len() == depth { LimitHit::Pod } else { LimitHit::Container }
            }
            Some((_, path)) if path == cgroup => LimitHit::Container,
            Some(_) => LimitHit::Ancestor,
        };
        let containers =
            below.iter().map(|name| ContainerId::in_directory_name(name).to_owned()).collect();
        Self { incident, pod, containers, limit, victims: vec![victim] }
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
        Kill::new(
            1,
            Process { pid: 7, comm: "hog".into() },
            &names(cgroup),
            limited.map(names).as_deref(),
        )
    }

    #[test]
    fn the_limit_is_told_from_the_paths() {
        let victim = "kubepods/burstable/poda/crio-c1/sub";
        for (limited, expected) in [
            (Some(victim), LimitHit::Container),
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
