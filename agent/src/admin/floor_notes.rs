//! What `cgwarden explain` says about the floor of a member of a KubeDirector cluster.

use cgwarden_model::{
    identity::Level,
    policy::{Amounts, Member},
    setting::{DEFAULT_PERIOD, File, Limit, Quantity},
};

use crate::{
    claims::NodeContext,
    ledger::{Container, Pod, amount_of},
};

pub fn floor_notes(context: &NodeContext, pod: &Pod, container: &Container) -> Vec<String> {
    if container.name != Member::CONTAINER || Member::of(&pod.labels).is_none() {
        return Vec::new();
    }
    let subject = pod.subject(Level::Pod);
    let role = match context.role(&subject) {
        Ok(role) => role,
        Err(status) => {
            return vec![format!("it has no floor: {}", status.reason.unwrap_or_default())];
        }
    };
    let (id, mut notes) = (&role.id, Vec::new());
    let limit = |file: File| amount_of(container.runtime.requested.get(&file.into()));
    let requests =
        subject.declared(&container.name).map(|declared| declared.requests).unwrap_or_default();
    let Amounts { cpu, memory, .. } = role.minimums;
    let millis: fn(u64) -> String = |millis| format!("{millis}m");
    for (what, least, show, limit, request) in [
        ("CPU", cpu, millis, limit(File::CpuMax).scale(1000, DEFAULT_PERIOD), requests.cpu),
        ("memory", memory, Quantity::show_bytes, limit(File::MemoryMax), requests.memory),
    ] {
        for (kind, amount) in [("limit", Limit::amount(limit)), ("request", request)] {
            if let Some((amount, least)) = amount.zip(least)
                && amount < least
            {
                let (amount, least) = (show(amount), show(least));
                notes.push(format!("its own {what} {kind} of {amount} is already below role {id}'s minimum of {least}"));
            }
        }
    }
    if !role.others.is_empty() {
        notes.push(format!(
            "no cgroup can enforce role {id}'s minimum of {}",
            role.others.join(", ")
        ));
    }
    if let Some((app, _)) = context.app(&subject)
        && context.catalog().held_back().any(|held| held == app)
    {
        notes.push(format!(
            "an edit or deletion of {app} waits for its members on this node to end"
        ));
    }
    notes
}
