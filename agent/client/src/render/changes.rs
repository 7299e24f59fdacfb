//! Renders the changes that `set`, `unset`, `apply`, `diff` and `restore` report.

use cgwarden_proto::admin::Change;

use super::{plain, readable, table};

/// Renders a table of changes, followed by the reasons of those that have one.
pub fn changes(changes: &[Change], colour: bool) -> String {
    let target = |Change { namespace, pod, container, tier, .. }: &Change| {
        if let Some(tier) = tier {
            return tier.clone();
        }
        format!(
            "{namespace}/{pod}{}",
            container.as_ref().map(|name| format!("/{name}")).unwrap_or_default()
        )
    };
    let row = |change: &Change| {
        let Change { file, from, to, manager, state, .. } = change;
        let show = |value: &Option<String>| {
            value.as_ref().map(|value| readable(file, value)).unwrap_or_default()
        };
        [
            target(change),
            file.clone(),
            show(from),
            show(to),
            state.clone(),
            manager.clone().unwrap_or_default(),
        ]
    };
    let header = ["TARGET", "FILE", "FROM", "TO", "STATE", "MANAGER"];
    let table = table(header, changes.iter().map(row), colour);
    let reason = |change: &Change| {
        let Change { file, state, reason, .. } = change;
        Some(plain(&format!("{}: {file} is {state}: {}", target(change), reason.as_ref()?)) + "\n")
    };
    let reasons: String = changes.iter().filter_map(reason).collect();
    if reasons.is_empty() { table } else { format!("{table}\n{reasons}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_follows_the_table() {
        let change = Change {
            namespace: "shop".into(),
            pod: "web".into(),
            file: "memory.max".into(),
            to: Some("67108864".into()),
            state: "deferred".into(),
            reason: Some("more is in use".into()),
            ..Default::default()
        };
        assert_eq!(
            changes(&[change], false),
            "TARGET    FILE        FROM  TO    STATE     MANAGER\n\
             shop/web  memory.max  -     64Mi  deferred  -\n\
             \n\
             shop/web: memory.max is deferred: more is in use\n"
        );
    }
}
