//! The agent's mode, and the one function that says whether the agent may change something.

use crate::{clock::Time, ledger::Via};

/// Everything about the whole node that can forbid a write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub struct Mode {
    /// Whether the agent only reports, as with `--mode audit`.
    pub audit: bool,
    /// Whether drift of the runtime's own values is only reported, as with `--runtime-values report`.
    pub reports_runtime_values: bool,
    /// Whether NRI replies are left unedited, as with `--nri-direct-only`.
    pub nri_direct_only: bool,
    /// Whether protection is derived for the QoS tiers, as with `--tiers`.
    pub writes_tiers: bool,
    /// Whether the agent is taking back what must not outlast it, before a clean stop.
    pub is_stopping: bool,
    /// The pause of the whole node.
    pub pause: Option<Pause>,
}

/// A time in which hand edits are left in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// The pause ends at this time, or never if that is [`Time::MAX`].
    Until(Time),
    /// The agent first puts back what it has changed, and then stays paused.
    Restored,
}

impl Mode {
    /// Whether the node is restored, so that only the runtime's claims count.
    pub fn restores(self) -> bool {
        self.pause == Some(Pause::Restored)
    }
}

/// Every reason that the agent has for changing a cgroup, directly or through another program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Write the value of a claim that ranks above the runtime's.
    Claim,
    /// Write a value that the runtime asked for.
    RuntimeValue,
    /// Put back the value from before a claim that has ended.
    Release,
    /// Turn off idle or burst, which would make the kernel refuse an update, or end a boost for one.
    MakeWayForUpdate,
    /// Write a claim that the reply to an update could not carry, and that the runtime has overwritten.
    FinishUpdate,
    /// Set the properties of a systemd unit, which makes systemd rewrite its files.
    SystemdSync,
    /// Remove an empty cgroup that the runtime left behind.
    RemoveLeftover,
    /// Edit the request for a new pod or container.
    CreateReply(Via),
    /// Edit the request to update a container.
    UpdateReply(Via),
}

/// The answer to "may the agent write?".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WritePolicy {
    Allowed,
    /// The agent only reports what it would do.
    Audited,
    Paused,
    /// The reply stays unedited, and the values are written directly later.
    DirectOnly,
}

/// Says whether the agent may make a change. `is_paused` is whether an operator has paused the
/// pod or container itself.
pub fn write_policy(mode: Mode, is_paused: bool, purpose: Purpose) -> WritePolicy {
    use Purpose::{
        Claim, CreateReply, Release, RemoveLeftover, RuntimeValue, SystemdSync, UpdateReply,
    };
    let is_paused = is_paused || mode.pause.is_some();
    match purpose {
        Release | SystemdSync if mode.restores() => WritePolicy::Allowed,
        _ if mode.audit => WritePolicy::Audited,
        RuntimeValue if mode.reports_runtime_values => WritePolicy::Audited,
        // An update goes on in a pause. Neither idle nor burst may fail it, and an unedited reply
        // would have the runtime overwrite the values that the pause leaves in place.
        Claim | RuntimeValue | Release | SystemdSync | RemoveLeftover | CreateReply(_)
            if is_paused =>
        {
            WritePolicy::Paused
        }
        CreateReply(via) | UpdateReply(via) if mode.nri_direct_only && via != Via::Proxy => {
            WritePolicy::DirectOnly
        }
        _ => WritePolicy::Allowed,
    }
}

#[cfg(test)]
mod tests {
    use super::{Purpose::*, *};

    const ALL: [Purpose; 10] = [
        Claim,
        RuntimeValue,
        Release,
        MakeWayForUpdate,
        FinishUpdate,
        SystemdSync,
        RemoveLeftover,
        CreateReply(Via::Proxy),
        CreateReply(Via::Nri),
        UpdateReply(Via::Nri),
    ];

    fn having(policy: WritePolicy, mode: Mode, is_paused: bool) -> Vec<Purpose> {
        ALL.into_iter()
            .filter(|purpose| write_policy(mode, is_paused, *purpose) == policy)
            .collect()
    }

    #[test]
    fn audit_mode_allows_nothing_but_a_restore() {
        let audit = Mode { audit: true, ..Mode::default() };
        assert_eq!(having(WritePolicy::Allowed, Mode::default(), false), ALL);
        assert_eq!(having(WritePolicy::Audited, audit, true), ALL);
        let restored = Mode { pause: Some(Pause::Restored), ..audit };
        assert_eq!(having(WritePolicy::Allowed, restored, true), [Release, SystemdSync]);
    }

    #[test]
    fn a_pause_only_lets_the_runtime_s_work_go_on() {
        let node = Mode { pause: Some(Pause::Until(Time::MAX)), ..Mode::default() };
        for (mode, is_paused) in [(node, false), (Mode::default(), true)] {
            let allowed = having(WritePolicy::Allowed, mode, is_paused);
            assert_eq!(allowed, [MakeWayForUpdate, FinishUpdate, UpdateReply(Via::Nri)]);
        }
    }

    #[test]
    fn each_narrow_flag_forbids_only_its_own_writes() {
        let mode = Mode { reports_runtime_values: true, nri_direct_only: true, ..Mode::default() };
        assert_eq!(having(WritePolicy::Audited, mode, false), [RuntimeValue]);
        let direct = having(WritePolicy::DirectOnly, mode, false);
        assert_eq!(direct, [CreateReply(Via::Nri), UpdateReply(Via::Nri)]);
    }
}
