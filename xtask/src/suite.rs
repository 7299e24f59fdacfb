//! Everything that has to pass, and in which order it runs.

use std::{env, ffi::OsStr, fs, process::Command, thread};

use anyhow::{Result, ensure};

use crate::{
    arch::Arch,
    cargo, conda, debian, ebpf, fuzz, generate,
    guest::{Cgroup, Guest},
    host::{self, Run, command},
    job::Job,
    kernel::Kernel,
    node::{self, Node},
    programs::{self, Profile},
    resume::Journal,
    runner::{Part, Runner},
};

/// The guest in which every run checks the limits' effects on cgroup v1.
const V1_GUEST: (Kernel, Cgroup) = (Kernel::V5_10, Cgroup::V1);

/// The guests that `--all` runs whole, after 6.12 with v2.
const OTHER_GUESTS: [(Kernel, Cgroup); 6] = [
    V1_GUEST,
    (Kernel::V7_2, Cgroup::V2),
    (Kernel::V5_10, Cgroup::V2),
    (Kernel::V6_1, Cgroup::V2),
    (Kernel::V6_1, Cgroup::V1),
    (Kernel::V6_1, Cgroup::Hybrid),
];

/// The scenarios that `--all` runs on arm64. Debian's 6.1 has no fentry there.
const ARM_GUESTS: [(Kernel, &str); 3] = [
    (Kernel::V6_12, ARM_SCENARIOS),
    (Kernel::V6_1, ARM_SCENARIOS),
    (Kernel::V6_12With16kPages, "drift:: pages::"),
];
const ARM_SCENARIOS: &str = "collection:: layouts:: drift:: oom:: observers:: pages::";

/// The crates of the workspace that only work on Linux, and that the plugin must therefore do without.
const LINUX_ONLY: [&str; 6] = ["aya", "caps", "cgroups-rs", "nix", "procfs", "zbus"];

pub fn run(all: bool) -> Result<()> {
    let resumes = may_resume(all, env::var_os("CI").as_deref());
    let runner = Runner::new(if resumes { journal()? } else { None });
    let guests = guests(all)?;
    thread::scope(|scope| {
        // These parts mostly wait for the network, so they run beside the compiler.
        scope.spawn(|| runner.until_failure(&parts_with_downloads(all)));
        runner.until_failure(&[
            Part::new("Formatting", || command("cargo fmt --all --check").run()),
            Part::new("Lints", || {
                guest_cargo("clippy --workspace --all-targets -- --deny warnings")
            }),
            Part::new("The programs for guests", || {
                programs::build(Arch::Amd64, Profile::Guest).map(drop)
            }),
            Part::new("Build the unit tests", || guest_cargo("test --workspace --no-run")),
        ]);
    });
    // Tests wait with deadlines, so from here on each part has the machine to itself.
    runner.until_failure(&[
        Part::new("Unit and property tests", || guest_cargo("test --workspace --quiet")),
        Part::new("The generated files", || generate::run(true)),
    ]);
    runner.each(&guests);
    runner.finish()
}

/// Only `--all` resumes, and never where the `CI` variable is set.
fn may_resume(all: bool, ci: Option<&OsStr>) -> bool {
    all && ci.is_none()
}

fn journal() -> Result<Option<Journal>> {
    if !host::workspace().join(".git").exists() {
        host::announce("This folder is not a git checkout, so this run cannot be resumed");
        return Ok(None);
    }
    Journal::open(host::scratch("suite")?.join("passed"), host::workspace()).map(Some)
}

fn guest_cargo(arguments: &str) -> Result<()> {
    cargo::run(&mut Profile::Guest.cargo(Arch::Amd64, arguments)?)
}

fn parts_with_downloads(all: bool) -> [Part; 5] {
    [
        Part::new("Licences and banned crates", licences),
        Part::new("The alert rules", alerts),
        Part::new("Fetch QEMU and the kernels", move || {
            let others = if all { &OTHER_GUESTS[..] } else { &[V1_GUEST] };
            let mut guests = [(Kernel::V6_12, Cgroup::V2)].iter().chain(others);
            guests
                .try_for_each(|(kernel, cgroup)| Guest::new(Arch::Amd64, *kernel, *cgroup)?.fetch())
        }),
        Part::new("Fetch the node's base image", node::fetch),
        Part::new("The kernel programs", ebpf::check),
    ]
}

fn guests(all: bool) -> Result<Vec<Part>> {
    let on_arch = |arch, (kernel, cgroup), job: Job| {
        let guest = Guest::new(arch, kernel, cgroup)?;
        anyhow::Ok(Part::new(guest.title(&job), move || guest.run(Profile::Guest, &job)))
    };
    let on_kernel = |guest, job| on_arch(Arch::Amd64, guest, job);
    let scenarios = |slow| Job::Scenarios { slow, filter: None };
    let main_guest = (Kernel::V6_12, Cgroup::V2);

    // The slow scenarios test the agent's bookkeeping, so one kernel is enough for them.
    let mut parts = vec![on_kernel(main_guest, scenarios(all))?];
    if all {
        for guest in OTHER_GUESTS {
            parts.push(on_kernel(guest, scenarios(false))?);
        }
        for (kernel, filter) in ARM_GUESTS {
            let job = Job::Scenarios { slow: false, filter: Some(filter.into()) };
            parts.push(on_arch(Arch::Arm64, (kernel, Cgroup::V2), job)?);
        }
    } else {
        let effects = Job::Scenarios { slow: false, filter: Some("effects".into()) };
        parts.push(on_kernel(V1_GUEST, effects)?);
    }
    parts.push(on_kernel(main_guest, Job::Demo)?);

    let profile = if all { Profile::Release } else { Profile::Guest };
    let on_node = |node: Node, job: Job| {
        let mut title = node.title(&job);
        if node.installs_from_git(&job) {
            // A pass at one commit says nothing about another, even if the files are the same.
            title = format!("{title}, at {}", command("git rev-parse --short HEAD").read()?);
        }
        anyhow::Ok(Part::new(title, move || node.run(profile, &job)))
    };
    parts.push(on_node(Node::Current, scenarios(all))?);
    if all {
        parts.extend([
            on_node(Node::Old, scenarios(true))?,
            on_node(Node::Crun, scenarios(true))?,
            on_node(Node::V1, scenarios(true))?,
            on_node(Node::Kind, scenarios(true))?,
            on_node(Node::Current, Job::Demo)?,
            Part::new("Fuzz the parsers", || fuzz::run(60)),
        ]);
    }
    Ok(parts)
}

fn licences() -> Result<()> {
    Command::new(conda::packages(&["cargo-deny=0.19.0"])?.join("bin/cargo-deny"))
        .args(["--locked", "check", "licenses", "bans"])
        .run()?;
    let tree =
        command("cargo tree --locked --package kubectl-cgwarden --edges normal --prefix none")
            .read()?;
    for name in LINUX_ONLY {
        ensure!(
            !tree.contains(&format!("\n{name} v")),
            "the plugin depends on {name}, which needs Linux"
        );
    }
    Ok(())
}

fn alerts() -> Result<()> {
    let promtool = debian::download("promtool", ("trixie", Arch::Amd64), |suite| {
        Ok(suite.unpack("promtool")?.join("usr/bin/promtool"))
    })?;
    Command::new(promtool).args(["test", "rules", "tests/fixtures/alerts.yaml"]).read()?;
    check_tested_queries()?;
    let (rules, runbook) = (
        fs::read_to_string("deploy/chart/monitoring/alerts.yaml")?,
        fs::read_to_string("docs/runbook.md")?,
    );
    for name in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        ensure!(
            runbook.contains(&format!("## {name}\n")),
            "docs/runbook.md has no entry for {name}"
        );
    }
    Ok(())
}

/// Checks that the dashboard still has each query that promtool has tested.
fn check_tested_queries() -> Result<()> {
    let dashboard = fs::read_to_string("deploy/chart/monitoring/dashboard.json")?
        .replace("\\\"", "\"")
        .replace("$node", ".*")
        .replace("$__rate_interval", "5m");
    let tests = fs::read_to_string("tests/fixtures/alerts.yaml")?;
    let anchored =
        tests.lines().filter_map(|line| line.trim().strip_prefix("- expr: &")?.split_once(' '));
    for (name, query) in anchored {
        ensure!(dashboard.contains(query), "the dashboard lacks the tested query called {name}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ci_and_the_default_run_never_skip() {
        assert!(may_resume(true, None));
        assert!(!may_resume(true, Some(OsStr::new("true"))));
        assert!(!may_resume(false, None));
    }
}
