//! The scenarios, and which guests each one fits.

mod advice;
mod boosts;
mod collection;
mod commands;
mod contract;
mod crashes;
mod cri;
mod cri_o;
mod deadlines;
mod denials;
mod derived;
mod diagnostics;
mod disks;
mod downtime;
mod drift;
mod durability;
mod effects;
mod examples;
mod fairness;
mod floods;
pub mod floors;
mod gates;
mod hardening;
mod hooks;
mod koordinator;
mod layouts;
mod limits;
mod nri;
mod observers;
mod oom;
mod ownership;
mod pages;
mod pins;
mod pod_resizes;
mod policies;
mod repairs;
mod reports;
mod restarts;
mod safeguards;
mod soak;
mod stalls;
mod storms;
mod tiers;
mod toolkit;
mod traces;
mod twins;
mod updates;

use std::process::ExitCode;

use libtest_mimic::{Arguments, ColorSetting, Trial};

use crate::{
    harness::{has_bpf_lsm, has_fentry, is_linux_5_10, is_v2, remove_empty_cgroups},
    heartbeat::{Activity, SLOW_LIMIT, USUAL_LIMIT},
};

/// What a scenario needs. Where the guest lacks that, the scenario is listed as ignored, with the reason.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    Nothing,
    V1,
    V2,
    /// The scenario uses `cpu.idle` or CPU burst.
    Linux5_15,
    /// The scenario needs a kernel that runs BPF LSM programs.
    Lsm,
    LsmAndSolitude,
    /// The scenario turns ftrace off. What is attached or detached meanwhile can make the kernel
    /// disable ftrace for good, so it runs alone and last.
    LastTurn,
    /// It also forces fentry, which Debian's 6.1 for arm64 cannot attach.
    FentryAndLastTurn,
    /// The scenario takes minutes, so it only runs with `--all`.
    Time,
    /// The scenario needs the whole guest, so it runs alone, after the others.
    Solitude,
    TimeAndSolitude,
    V2AndSolitude,
}

pub struct Scenario {
    name: &'static str,
    needs: Needs,
    run: fn(),
}

/// Lists a module's scenarios as `SCENARIOS`.
macro_rules! scenarios {
    ($($name:ident $(needs $needs:ident)?,)*) => {
        pub const SCENARIOS: &[super::Scenario] = &[$(
            super::Scenario { name: stringify!($name), needs: [$(super::Needs::$needs,)? super::Needs::Nothing][0], run: $name },
        )*];
    };
}
use scenarios;

/// The modules whose scenarios mostly wait come first, so that the others run meanwhile.
const MODULES: [(&str, &[Scenario]); 47] = [
    ("soak", soak::SCENARIOS),
    ("twins", twins::SCENARIOS),
    ("pod_resizes", pod_resizes::SCENARIOS),
    ("stalls", stalls::SCENARIOS),
    ("advice", advice::SCENARIOS),
    ("boosts", boosts::SCENARIOS),
    ("derived", derived::SCENARIOS),
    ("tiers", tiers::SCENARIOS),
    ("traces", traces::SCENARIOS),
    ("crashes", crashes::SCENARIOS),
    ("updates", updates::SCENARIOS),
    ("downtime", downtime::SCENARIOS),
    ("gates", gates::SCENARIOS),
    ("denials", denials::SCENARIOS),
    ("pins", pins::SCENARIOS),
    ("floods", floods::SCENARIOS),
    ("repairs", repairs::SCENARIOS),
    ("nri", nri::SCENARIOS),
    ("cri", cri::SCENARIOS),
    ("cri_o", cri_o::SCENARIOS),
    ("observers", observers::SCENARIOS),
    ("pages", pages::SCENARIOS),
    ("koordinator", koordinator::SCENARIOS),
    ("deadlines", deadlines::SCENARIOS),
    ("durability", durability::SCENARIOS),
    ("safeguards", safeguards::SCENARIOS),
    ("reports", reports::SCENARIOS),
    ("hooks", hooks::SCENARIOS),
    ("layouts", layouts::SCENARIOS),
    ("effects", effects::SCENARIOS),
    ("examples", examples::SCENARIOS),
    ("drift", drift::SCENARIOS),
    ("diagnostics", diagnostics::SCENARIOS),
    ("policies", policies::SCENARIOS),
    ("floors", floors::SCENARIOS),
    ("fairness", fairness::SCENARIOS),
    ("oom", oom::SCENARIOS),
    ("ownership", ownership::SCENARIOS),
    ("toolkit", toolkit::SCENARIOS),
    ("collection", collection::SCENARIOS),
    ("restarts", restarts::SCENARIOS),
    ("commands", commands::SCENARIOS),
    ("contract", contract::SCENARIOS),
    ("disks", disks::SCENARIOS),
    ("hardening", hardening::SCENARIOS),
    ("limits", limits::SCENARIOS),
    ("storms", storms::SCENARIOS),
];

pub fn run() -> ExitCode {
    let (flags, filters): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|argument| argument == "--include-ignored");
    let mut arguments = Arguments { color: Some(ColorSetting::Never), ..Arguments::default() };
    let with_slow = !flags.is_empty();
    let (mut together, mut alone, mut last) = (Vec::new(), Vec::new(), Vec::new());
    for (module, scenario) in
        MODULES.iter().flat_map(|(module, all)| all.iter().map(move |scenario| (module, scenario)))
    {
        let lacking = match scenario.needs {
            Needs::V1 if is_v2() => " (needs cgroup v1)",
            Needs::V2 | Needs::V2AndSolitude if !is_v2() => " (needs cgroup v2)",
            Needs::Linux5_15 if is_linux_5_10() => " (needs Linux 5.15)",
            Needs::Lsm | Needs::LsmAndSolitude if !has_bpf_lsm() => " (needs the BPF LSM)",
            Needs::FentryAndLastTurn if !has_fentry() => " (needs fentry)",
            Needs::Time | Needs::TimeAndSolitude if !with_slow => " (needs --all)",
            _ => "",
        };
        let name = format!("{module}::{}{lacking}", scenario.name);
        if filters.is_empty() || filters.iter().any(|filter| name.contains(filter)) {
            let is_slow = matches!(scenario.needs, Needs::Time | Needs::TimeAndSolitude);
            let limit = if is_slow { SLOW_LIMIT } else { USUAL_LIMIT };
            let trial = Trial::test(name.clone(), move || {
                let _activity = Activity::begin(&name, limit);
                (scenario.run)();
                Ok(())
            });
            let group = match scenario.needs {
                Needs::Solitude
                | Needs::TimeAndSolitude
                | Needs::V2AndSolitude
                | Needs::LsmAndSolitude => &mut alone,
                Needs::LastTurn | Needs::FentryAndLastTurn => &mut last,
                _ => &mut together,
            };
            group.push(trial.with_ignored_flag(!lacking.is_empty()));
        }
    }
    alone.append(&mut last);
    assert!(together.len() + alone.len() > 0, "no scenario has that in its name");

    let mut run_all = |trials: Vec<Trial>, threads| {
        arguments.test_threads = Some(threads);
        !trials.is_empty() && libtest_mimic::run(&arguments, trials).has_failed()
    };
    let mut failed = run_all(together, 4);
    if !alone.is_empty() {
        // Cgroups take memory, and reclaim for the whole guest visits each of them.
        println!("Earlier scenarios left {} empty cgroup directories.", remove_empty_cgroups());
    }
    failed |= run_all(alone, 1);
    if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
