//! Renders the text form of `explain`.

use cgwarden_proto::admin::{Ancestor, Claim, ExplainResponse, Setting};

use super::{plain, readable, table};

/// Renders a section for the pod's own cgroup, if it has settings, and one for each container.
pub fn explain(response: &ExplainResponse, colour: bool) -> String {
    let ExplainResponse {
        namespace,
        pod,
        cgroup,
        containers,
        settings,
        sandbox_resources,
        sandbox_overhead,
        warnings,
        ancestors,
        ..
    } = response;
    let settings_of = |id: Option<&String>| {
        settings
            .iter()
            .filter(|setting| setting.id.as_ref() == id && !setting.redundant)
            .collect::<Vec<_>>()
    };
    let mut sections = Vec::new();
    if !settings_of(None).is_empty() {
        let shown =
            [("sandbox resources", sandbox_resources), ("sandbox overhead", sandbox_overhead)];
        let notes =
            shown.into_iter().filter(|(_, values)| !values.is_empty()).map(|(what, values)| {
                let values: Vec<_> = values
                    .iter()
                    .map(|(file, value)| format!("{file}={}", readable(file, value)))
                    .collect();
                format!("{what}, not written: {}", values.join(" "))
            });
        sections.push((
            format!("Pod {namespace}/{pod}"),
            cgroup,
            settings_of(None),
            notes.collect(),
        ));
    }
    for container in containers {
        let title =
            format!("Container {namespace}/{pod}/{}: {}", container.container, container.state);
        sections.push((title, &container.cgroup, settings_of(Some(&container.id)), Vec::new()));
    }
    let sections = sections.into_iter().map(|(title, cgroup, settings, notes)| {
        let cgroup = plain(cgroup.as_deref().unwrap_or("(no cgroup found)"));
        format!("{}\n{cgroup}\n\n{}", plain(&title), render_settings(&settings, notes, colour))
    });
    let ancestors = ancestors.iter().map(|Ancestor { cgroup, settings }| {
        let settings: Vec<_> = settings.iter().collect();
        format!(
            "Derived on\n{}\n\n{}",
            plain(cgroup),
            render_settings(&settings, Vec::new(), colour)
        )
    });
    let notes = warnings
        .iter()
        .map(|warning| format!("Note: {}\n", plain(warning)))
        .reduce(|all, note| all + &note);
    sections.chain(ancestors).chain(notes).collect::<Vec<_>>().join("\n")
}

/// Renders one line of the list of claims on a file. A `*` marks the claim that is in force.
fn describe_claim(file: &str, claim: &Claim) -> String {
    let Claim { manager, value, audited_value, owner, time, expires, reason, .. } = claim;
    let value = match (value, audited_value) {
        (Some(value), _) => readable(file, value),
        (None, Some(audited)) => format!("{} (only audited)", readable(file, audited)),
        (None, None) => "nothing that can be met".into(),
    };
    let part = |words: &str, text: &Option<String>| {
        text.as_ref().map(|text| format!("{words}{text}")).unwrap_or_default()
    };
    let mark = if *owner { '*' } else { ' ' };
    format!(
        "  {mark} {manager}: {value}{}{}{}",
        part(" since ", time),
        part(" until ", expires),
        part(", because: ", reason)
    )
}

fn render_settings(settings: &[&Setting], mut notes: Vec<String>, colour: bool) -> String {
    let row = |setting: &&Setting| {
        let show = |value: &Option<String>| {
            value.as_ref().map(|value| readable(&setting.file, value)).unwrap_or_default()
        };
        let Setting { file, wanted, actual, effective, managers, state, .. } = setting;
        [
            file.clone(),
            show(wanted),
            show(actual),
            show(effective),
            state.clone(),
            managers.join(" > "),
        ]
    };
    let table = table(
        ["FILE", "WANTED", "ACTUAL", "EFFECTIVE", "STATE", "MANAGERS"],
        settings.iter().map(row),
        colour,
    );

    let window = settings.iter().find_map(|setting| setting.window.as_ref());
    notes.extend(window.map(|window| {
        format!("The {window} window is open: what the runtime writes now is not drift")
    }));
    for Setting { file, state, reason, last_drift, claims, .. } in settings {
        if claims.len() > 1
            || claims.iter().any(|claim| claim.expires.is_some() || claim.reason.is_some())
        {
            notes.push(format!("Claims on {file}, the highest first:"));
            notes.extend(claims.iter().map(|claim| describe_claim(file, claim)));
        }
        notes.extend(reason.iter().map(|reason| format!("{file} is {state}: {reason}")));
        notes.extend(last_drift.iter().map(|drift| {
            let writer = drift.writer.as_deref().unwrap_or("an unknown process");
            format!(
                "{file} last drifted at {}: {writer} wrote {}",
                drift.time,
                readable(file, &drift.found)
            )
        }));
    }
    let gap = if notes.is_empty() { "" } else { "\n" };
    notes.iter().fold(table + gap, |text, note| text + &plain(note) + "\n")
}

#[cfg(test)]
mod tests {
    use cgwarden_proto::admin::Container;

    use super::*;

    #[test]
    fn competing_claims_are_listed_under_the_table_with_the_owner_marked() {
        let claim = |manager: &str, value: &str, owner| Claim {
            manager: manager.into(),
            value: Some(value.into()),
            owner,
            ..Default::default()
        };
        let response = ExplainResponse {
            namespace: "shop".into(),
            pod: "web".into(),
            containers: vec![Container {
                container: "app".into(),
                id: "c1".into(),
                state: "pending".into(),
                ..Default::default()
            }],
            settings: vec![Setting {
                id: Some("c1".into()),
                file: "pids.max".into(),
                wanted: Some("20".into()),
                state: "pending".into(),
                managers: vec!["me".into(), "runtime".into()],
                claims: vec![claim("me", "20", true), claim("runtime", "10", false)],
                ..Default::default()
            }],
            ..Default::default()
        };
        let expected = [
            "Container shop/web/app: pending",
            "(no cgroup found)",
            "",
            "FILE      WANTED  ACTUAL  EFFECTIVE  STATE    MANAGERS",
            "pids.max  20      -       -          pending  me > runtime",
            "",
            "Claims on pids.max, the highest first:",
            "  * me: 20",
            "    runtime: 10",
        ];
        assert_eq!(explain(&response, false), expected.join("\n") + "\n");
    }
}
