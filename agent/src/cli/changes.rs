//! What `set`, `diff` and `restore` print.

use std::io::{self, Write};

use cgwarden_proto::admin::Change;

use super::output::{Output, Stdout, plain, print_json, print_table, readable};

/// `nothing` is for people, if there are none.
pub fn report(changes: &[Change], output: &Output, nothing: &str) -> io::Result<()> {
    match changes {
        _ if output.is_json() => print_json(&changes),
        [] => writeln!(io::stderr(), "{nothing}"),
        _ => print(changes),
    }
}

pub fn print(changes: &[Change]) -> io::Result<()> {
    let target = |Change { namespace, pod, container, .. }: &Change| {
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
    print_table(["TARGET", "FILE", "FROM", "TO", "STATE", "MANAGER"], changes.iter().map(row))?;
    let reasons = changes.iter().filter_map(|change| {
        Some(format!(
            "{}: {} is {}: {}",
            target(change),
            change.file,
            change.state,
            change.reason.as_ref()?
        ))
    });
    reasons.enumerate().try_for_each(|(index, line)| {
        writeln!(Stdout, "{}{}", if index == 0 { "\n" } else { "" }, plain(&line))
    })
}
