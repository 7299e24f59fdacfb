//! Decides whether a rollout budget allows one more pod to become unavailable.

use cgwarden_model::{identity::PodUid, policy::transition::Availability};
use serde::{Deserialize, Serialize};

/// A live pod that a rule object selects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub uid: PodUid,
    pub name: String,
    pub is_ready: bool,
}

/// A pod that has a slot in a budget. It acquires the slot during its PreCheck, and keeps it until
/// its PostCheck has ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub pod: String,
    pub uid: PodUid,
    pub node: String,
}

/// Returns why a pod may not have a slot, or `None` if it may. For a pod that is not Ready, only
/// the other holders count as unavailable.
pub fn refusal_reason(
    limits: Availability,
    peers: &[Peer],
    holders: &[Holder],
    pod: &PodUid,
) -> Option<String> {
    let holder = |peer: &Peer| holders.iter().find(|holder| holder.uid == peer.uid);
    let own = peers.iter().find(|peer| peer.uid == *pod).filter(|peer| holder(peer).is_none())?;
    let unavailable: Vec<_> = peers
        .iter()
        .filter(|peer| holder(peer).is_some() || own.is_ready && !peer.is_ready)
        .collect();
    if !own.is_ready && unavailable.is_empty() {
        return None;
    }
    let most = limits.max_unavailable.map(|count| count.of(peers.len()).max(1));
    let least = limits.min_available.map(|count| count.of(peers.len()));
    let limit = match (most, least) {
        (Some(most), _) if unavailable.len() >= most => {
            format!("at most {most} of {} pods may be unavailable", peers.len())
        }
        (_, Some(least)) if peers.len() - unavailable.len() <= least => {
            format!("at least {least} of {} pods must be available", peers.len())
        }
        _ => return None,
    };
    let describe = |peer: &&Peer| match holder(peer) {
        Some(Holder { node, .. }) if node.is_empty() => format!("; {} is changing", peer.name),
        Some(Holder { node, .. }) => format!("; {} is changing on {node}", peer.name),
        None => format!("; {} is not Ready", peer.name),
    };
    Some(limit + &unavailable.iter().take(5).map(describe).collect::<String>())
}

#[cfg(test)]
mod tests {
    use cgwarden_model::policy::transition::Count::{self, Percent, Pods};

    use super::*;

    /// Returns how many pods get a slot. The last `unready` pods are not Ready.
    fn admitted(max: Option<Count>, min: Option<Count>, pods: usize, unready: usize) -> usize {
        let peer = |n: usize| Peer {
            uid: PodUid::new(&n.to_string()).unwrap(),
            name: n.to_string(),
            is_ready: n + unready < pods,
        };
        let (peers, mut holders): (Vec<_>, _) = ((0..pods).map(peer).collect(), Vec::new());
        for Peer { uid, name, .. } in &peers {
            if refusal_reason(
                Availability { max_unavailable: max, min_available: min },
                &peers,
                &holders,
                uid,
            )
            .is_none()
            {
                holders.push(Holder { pod: name.clone(), uid: uid.clone(), node: "n".into() });
            }
        }
        holders.len()
    }

    #[test]
    fn a_percentage_rounds_down_but_lets_one_pod_through() {
        assert_eq!([3, 4, 1].map(|pods| admitted(Some(Percent(50)), None, pods, 0)), [1, 2, 1]);
        assert_eq!(admitted(None, Some(Percent(50)), 3, 0), 2);
    }

    #[test]
    fn the_stricter_limit_holds() {
        assert_eq!(
            [4, 2, 6].map(|least| admitted(Some(Pods(3)), Some(Pods(least)), 6, 0)),
            [2, 3, 0]
        );
    }

    #[test]
    fn a_pod_that_is_not_ready_uses_up_the_budget_and_may_itself_change() {
        assert_eq!([1, 2].map(|unready| admitted(Some(Pods(2)), None, 6, unready)), [1 + 1, 2]);
    }

    #[test]
    fn pods_that_are_not_ready_still_change_within_the_budget() {
        assert_eq!(
            [admitted(Some(Pods(1)), None, 6, 6), admitted(None, Some(Pods(6)), 6, 6)],
            [1, 1]
        );
    }
}
