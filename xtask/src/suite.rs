//! Everything that has to pass.

use std::{fs, process::Command};

use anyhow::{Result, ensure};

use crate::{
    conda, ebpf, fuzz, generate,
    guest::{self, Cgroup, Guest, Kernel},
    host::{self, Run, command},
    node::Node,
    programs::Profile,
};

/// The guests that `--all` runs whole, after 6.12 with v2.
const OTHER_GUESTS: [(Kernel, Cgroup); 6] = [
    (Kernel::V5_10, Cgroup::V1),
    (Kernel::V7_2, Cgroup::V2),
    (Kernel::V5_10, Cgroup::V2),
    (Kernel::V6_1, Cgroup::V2),
    (Kernel::V6_1, Cgroup::V1),
    (Kernel::V6_1, Cgroup::Hybrid),
];

pub fn run(all: bool) -> Result<()> {
    host::step("Formatting and lints");
    command("cargo fmt --all --check").run()?;
    command("cargo clippy --quiet --locked --workspace --all-targets -- --deny warnings").run()?;
    host::step("Licences and banned crates");
    Command::new(conda::packages(&["cargo-deny=0.19.0"])?.join("bin/cargo-deny"))
        .args(["--locked", "check", "licenses", "bans"])
        .run()?;
    host::step("The kernel programs");
    ebpf::check()?;
    host::step("Unit and property tests");
    command("cargo test --quiet --locked --workspace").run()?;

    host::step("The alert rules");
    alerts()?;
    host::step("The generated files");
    generate::run(true)?;

    let initramfs = guest::initramfs(Profile::Guest)?;
    let mut failures = Vec::new();
    // The slow scenarios test the agent's bookkeeping, so one kernel is enough for them.
    failures.extend(Guest::new(Kernel::V6_12, Cgroup::V2)?.test(&initramfs, all, None).err());
    let (others, filter) =
        if all { (&OTHER_GUESTS[..], None) } else { (&OTHER_GUESTS[..1], Some("effects")) };
    for &(kernel, cgroup) in others {
        failures.extend(Guest::new(kernel, cgroup)?.test(&initramfs, false, filter).err());
    }
    failures.extend(Guest::new(Kernel::V6_12, Cgroup::V2)?.run(&initramfs, &["demo"]).err());
    let nodes = if all { &[Node::Current, Node::Old, Node::Crun][..] } else { &[Node::Current] };
    failures.extend(nodes.iter().filter_map(|node| node.test(all, None).err()));

    failures.extend(all.then(|| Node::Current.run(Profile::Release, &["demo"]).err()).flatten());
    failures.extend(all.then(|| fuzz::run(60).err()).flatten());
    let failures: Vec<_> = failures.iter().map(|failure| format!("{failure:#}")).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn alerts() -> Result<()> {
    let promtool = guest::download("promtool", "trixie", |suite| {
        Ok(suite.unpack("promtool")?.join("usr/bin/promtool"))
    })?;
    Command::new(promtool).args(["test", "rules", "tests/fixtures/alerts.yaml"]).read()?;
    let (rules, runbook) = (
        fs::read_to_string("deploy/monitoring/alerts.yaml")?,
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
