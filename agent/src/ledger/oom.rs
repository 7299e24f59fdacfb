//! Whose OOM kill it was, and the books that keep each kill from being missed or counted twice.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Time;
use crate::identity::{ContainerId, PodUid, Process};

/// How long the observer has to tell of a kill that the kernel's counter shows.
const GRACE: Duration = Duration::from_secs(1);

/// Whose limit made the OOM killer run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LimitHit {
    Container,
    Pod,
    /// A QoS tier, or the cgroup of all pods.
    Ancestor,
    Node,
    /// The kill is only known from a counter, which does not say.
    Unknown,
}

impl LimitHit {
    pub fn name(self) -> &'static str {
        match self {
            Self::Container => "container",
            Self::Pod => "pod",
            Self::Ancestor => "ancestor",
            Self::Node => "node",
            Self::Unknown => "unknown",
        }
    }
}

/// The victims of one run of the OOM killer in one container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kill {
    pub incident: u64,
    /// `None` if the container is not in a pod's cgroup.
    pub pod: Option<PodUid>,
    /// The names below the pod's directory, any of which may be a container's.
    pub containers: Vec<String>,
    pub limit: LimitHit,
    pub victims: Vec<Process>,
}

impl Kill {
    /// `cgroup` is the victim's path, and `limited` that of the limit that was hit.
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

    /// Takes over the other's victims if it is the same incident in the same container.
    pub fn merge(&mut self, other: &Self) -> bool {
        let same = (self.incident, &self.pod, &self.containers)
            == (other.incident, &other.pod, &other.containers);
        for victim in other.victims.iter().filter(|_| same) {
            // The kernel marks threads, and can mark two of one process.
            if !self.victims.iter().any(|known| known.pid == victim.pid) {
                self.victims.push(victim.clone());
            }
        }
        same
    }
}

/// Sets the kills that were reported against the kernel's counter.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OomCount {
    reported: u64,
    /// A group kill goes for its first victim twice, and the kernel may count both.
    doubles: u64,
    /// The counter, and when what it has beyond `reported` is taken to have been missed.
    #[serde(skip)]
    surplus: Option<(u64, Time)>,
}

impl OomCount {
    /// The observer told of one incident.
    pub fn observed(&mut self, victims: usize) {
        self.reported += victims as u64;
        self.doubles += 1;
    }

    /// Takes a reading of the counter, and returns how many kills are now known to be missed.
    pub fn read(&mut self, counter: u64, now: Time) -> u64 {
        let mut missed = 0;
        if let Some((then, _)) = self.surplus.take_if(|(_, due)| *due <= now) {
            let surplus = then.saturating_sub(self.reported);
            missed = surplus.saturating_sub(self.doubles);
            self.reported += surplus;
            self.doubles -= surplus - missed;
        }
        if counter <= self.reported {
            (self.doubles, self.surplus) = (0, None);
        } else if self.surplus.is_none() {
            self.surplus = Some((counter, now + GRACE));
        }
        missed
    }

    /// When the counter should be read again.
    pub fn next_wake(&self) -> Option<Time> {
        self.surplus.map(|(_, due)| due)
    }

    /// The kills that the counter showed and the observer has not told of.
    pub fn unexplained(&self) -> u64 {
        self.surplus.map_or(0, |(counter, _)| counter.saturating_sub(self.reported + self.doubles))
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

    #[test]
    fn a_kill_is_counted_once_whichever_news_comes_first() {
        let at = Duration::from_secs;
        let mut count = OomCount::default();
        assert_eq!(count.read(1, at(0)), 0);
        count.observed(1);
        assert_eq!(count.read(1, at(5)), 0);
        // A group kill of two, whose first victim the kernel counts twice.
        count.observed(2);
        assert_eq!(count.read(4, at(10)) + count.read(4, at(15)), 0);
        assert_eq!(count.next_wake(), None);
        // Two that the observer missed.
        assert_eq!((count.read(6, at(20)), count.unexplained()), (0, 2));
        assert_eq!(count.read(6, at(21)), 2);
        assert_eq!(count.read(6, at(30)), 0);
    }
}
