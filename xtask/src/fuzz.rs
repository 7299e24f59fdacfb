//! libFuzzer on the parsers, with a stable compiler.

use std::process::Command;

use anyhow::Result;

use crate::{
    host::{self, Run, command},
    programs::TARGET,
};

const FLAGS: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
                     -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
                     -Cllvm-args=-sanitizer-coverage-trace-compares -Cdebug-assertions";

/// The corpus grows from run to run. An input that fails is left beside it.
pub fn run(seconds: u32) -> Result<()> {
    host::step("Fuzzing the parsers");
    let (folder, corpus) = (host::scratch("fuzz")?, host::scratch("fuzz/corpus")?);
    // With a target named, build scripts do not get the flags.
    command(&format!(
        "cargo build --quiet --locked --release --target {TARGET} --package cgwarden-fuzz"
    ))
    .env("CARGO_TARGET_DIR", &folder)
    .env("RUSTFLAGS", FLAGS)
    // Size does not matter here, and a crash needs its symbols.
    .envs([("CARGO_PROFILE_RELEASE_LTO", "off"), ("CARGO_PROFILE_RELEASE_STRIP", "none")])
    .run()?;
    Command::new(folder.join(TARGET).join("release/cgwarden-fuzz"))
        .args([
            format!("-max_total_time={seconds}"),
            format!("-dict={}/fuzz/words.txt", host::workspace().display()),
        ])
        .args(["-verbosity=0", "-print_final_stats=1", "-timeout=5", "-rss_limit_mb=512"])
        .arg(corpus)
        .current_dir(folder)
        .run()
}
