//! Tries the kernel programs, and says how each feature of the observer sees its events.

use cgwarden_bpf::ProgramResult;
use cgwarden_model::fleet::ObserverReport;

use super::Finding;
use crate::{
    cgroup::Tree,
    cli::client::AdminSocket,
    observer::{Attached, Choice, Preference, Reason},
};

const NO_EBPF: &str = "Run as root or in a privileged container, on a kernel with BTF and kprobes that is not locked down, and leave --observer at auto. Without eBPF the agent cannot name writers.";
const NOT_ATTACHED: &str = "No action is needed if the feature's observer line is ok.";

/// Returns what the running agent uses, or `None` if none answers.
pub async fn in_use(admin: &AdminSocket) -> Option<Vec<ObserverReport>> {
    admin.connect().await.ok()?.observers().await.ok()
}

pub fn examine(tree: &Tree, in_use: Option<Vec<ObserverReport>>) -> Vec<Finding> {
    if tree.is_plain_folder() {
        return vec![Finding::warn(
            "ebpf",
            "not tried, because the cgroup root is a plain folder",
            "Name the real one with --cgroup-root.",
        )];
    }
    let Attached { choices, programs, .. } = Attached::new(tree, Preference::Auto, 4096, None);
    let mut findings = Vec::new();
    if programs.is_empty()
        && let Some(reason) = &choices[0].reason
    {
        findings.push(Finding::warn("ebpf", &reason.text, NO_EBPF));
    }
    for ProgramResult { name, attached } in programs {
        let check = format!("ebpf {name}");
        // A program that several mechanisms share is tried with each.
        findings.retain(|finding| finding.check != check);
        findings.push(match attached {
            Ok(()) => Finding::ok(&check, "attaches"),
            Err(error) => Finding::warn(&check, Reason::from(&error).text, NOT_ATTACHED),
        });
    }
    let verb = if in_use.is_some() { "uses" } else { "would use" };
    let reports = in_use.unwrap_or_else(|| choices.iter().map(Choice::report).collect());
    for ObserverReport { feature, mechanism, reason } in reports {
        let reason = reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
        let (check, detail) =
            (format!("observer {feature}"), format!("the agent {verb} {mechanism}{reason}"));
        findings.push(match mechanism.as_str() {
            "inotify" | "kmsg" => Finding::warn(&check, detail, NO_EBPF),
            _ => Finding::ok(&check, detail),
        });
    }
    findings
}
