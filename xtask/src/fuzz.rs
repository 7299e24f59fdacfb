//! libFuzzer on the parsers, with a stable compiler.

use std::process::Command;

use anyhow::Result;

use crate::{
    arch::Arch,
    cargo,
    host::{self, Run, command},
    progress,
};

const FLAGS: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
                     -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
                     -Cllvm-args=-sanitizer-coverage-trace-compares -Cdebug-assertions";

/// The corpus grows from run to run. An input that fails is left beside it.
pub fn run(seconds: u32) -> Result<()> {
    let (folder, corpus) = (host::scratch("fuzz")?, host::scratch("fuzz/corpus")?);
    // Naming a target keeps the flags away from build scripts.
    let mut build = command(&format!(
        "cargo build --locked --release --target {} --package cgwarden-fuzz",
        Arch::Amd64.target()
    ));
    build
        .env("CARGO_TARGET_DIR", &folder)
        .env("RUSTFLAGS", FLAGS)
        // Size does not matter here, and a crash needs its symbols.
        .envs([("CARGO_PROFILE_RELEASE_LTO", "off"), ("CARGO_PROFILE_RELEASE_STRIP", "none")]);
    progress::step("Build the fuzzer", || cargo::run(&mut build))?;
    progress::detail(&format!("fuzzing for {seconds} s"));
    Command::new(folder.join(Arch::Amd64.target()).join("release/cgwarden-fuzz"))
        .args([
            format!("-max_total_time={seconds}"),
            format!("-dict={}/fuzz/words.txt", host::workspace().display()),
        ])
        .args(["-verbosity=0", "-print_final_stats=1", "-timeout=5", "-rss_limit_mb=512"])
        .arg(corpus)
        .current_dir(folder)
        .run()
}
