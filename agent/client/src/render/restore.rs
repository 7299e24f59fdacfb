//! Renders the result of `restore`.

use cgwarden_proto::admin::{KeptPod, RestoreResponse};

use super::{changes, table};

/// Renders the restored and the pending values, a summary, and the containers whose stored spec
/// keeps the agent's values.
pub fn restore(response: &RestoreResponse, colour: bool) -> String {
    let RestoreResponse { restored, remaining, kept, .. } = response;
    let all = [&restored[..], remaining].concat();
    let mut paragraphs = Vec::new();
    if !all.is_empty() {
        paragraphs.push(changes(&all, colour));
    }
    paragraphs.push(format!(
        "{} of {} values are put back. The agent is paused until it is resumed.\n",
        restored.len(),
        all.len()
    ));
    if !kept.is_empty() {
        let row = |KeptPod { namespace, pod, container, settings }: &KeptPod| {
            [format!("{namespace}/{pod}/{container}"), settings.join(", ")]
        };
        paragraphs.push(
            "The runtime keeps our values for these containers until their pods are recreated:\n"
                .into(),
        );
        paragraphs.push(table(["TARGET", "SETTINGS"], kept.iter().map(row), colour));
    }
    paragraphs.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containers_that_keep_values_follow_the_summary() {
        let kept = KeptPod {
            namespace: "a".into(),
            pod: "b".into(),
            container: "c".into(),
            settings: vec!["cpu.max".into(), "memory.max".into()],
        };
        assert_eq!(
            restore(&RestoreResponse { kept: vec![kept], ..Default::default() }, false),
            "0 of 0 values are put back. The agent is paused until it is resumed.\n\n\
             The runtime keeps our values for these containers until their pods are recreated:\n\n\
             TARGET  SETTINGS\n\
             a/b/c   cpu.max, memory.max\n"
        );
    }
}
