//! Runs QEMU, shows what the guest prints, and ends a guest that has hung.
//!
//! A guest has three serial ports: the kernel's console, the job's output, and the heartbeat. This
//! module adds their character devices, which are called `port0` to `port2`.

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    host::{self, Run},
    progress,
    watchdog::Watchdog,
};

/// The guest's last line starts with this.
const VERDICT: &str = "guest verdict: ";
/// A line that starts with this has the name and the text of a file that the host keeps.
const FILE: &str = "guest file: ";
/// How often the host reads the ports' logs.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How many of a port's last lines are shown when a guest hangs or crashes.
const LAST_LINES: usize = 30;

/// Connects the job's port to the terminal. No watchdog runs, because a person is in charge.
pub fn interact(qemu: &mut Command) -> Result<()> {
    progress::leave_terminal_alone();
    for device in ["null,id=port0", "stdio,id=port1,mux=on,signal=off", "null,id=port2"] {
        qemu.args(["-chardev", device]);
    }
    qemu.args(["-mon", "port1"]).run()
}

/// Runs a guest to its verdict. Its ports are logged in `target/guest/logs/NAME`.
pub fn watch(qemu: &mut Command, name: &str) -> Result<()> {
    let folder = host::scratch(&format!("guest/logs/{name}"))?;
    let logs = ["kernel.log", "output.log", "heartbeat.log"].map(|name| folder.join(name));
    for (index, log) in logs.iter().enumerate() {
        qemu.args(["-chardev", &format!("file,id=port{index},path={}", log.display())]);
    }
    let [kernel, output, _] = &logs;
    let mut verdict = attempt(qemu, &logs);
    for _ in 0..2 {
        // QEMU 7.2's emulation can go on running a breakpoint that the kernel has patched away.
        if matches!(verdict, Ok(true)) || !read_log(kernel)?.contains("int3: 0000") {
            break;
        }
        host::announce("The emulator crashed the guest's kernel, so that run does not count");
        verdict = attempt(qemu, &logs);
    }
    if verdict.is_err() {
        for (title, log) in [("the guest's output", output), ("the kernel's console", kernel)] {
            eprintln!("--- The end of {title} ---\n{}", last_lines(&read_log(log)?));
        }
    }
    let hint = format!("its logs are in {}", folder.display());
    match verdict {
        Ok(true) => Ok(()),
        Ok(false) => bail!("the guest failed; {hint}"),
        Err(error) => bail!("{error:#}; {hint}"),
    }
}

/// Boots the guest once, and returns whether it passed. A guest that gives no verdict is an error.
fn attempt(qemu: &mut Command, logs: &[PathBuf; 3]) -> Result<bool> {
    let [_, output, heartbeat] = logs.each_ref().map(|log| Port::create(log));
    let (output, heartbeat) = (output?, heartbeat?);
    let mut running = qemu.stdin(Stdio::null()).spawn().context("cannot start QEMU")?;
    let verdict = follow(&mut running, output, heartbeat);
    // This does nothing if QEMU has already ended.
    running.kill()?;
    running.wait()?;
    verdict
}

fn follow(qemu: &mut Child, mut output: Port, mut heartbeat: Port) -> Result<bool> {
    let (mut watchdog, mut last_tick) = (Watchdog::default(), Instant::now());
    let mut verdict = None;
    loop {
        // Ask for the status first. Otherwise QEMU could write its last lines after they are read.
        let status = qemu.try_wait()?;
        for line in output.new_lines()? {
            if let Some(word) = line.strip_prefix(VERDICT) {
                verdict = Some(word == "passed");
            } else if let Some((name, text)) =
                line.strip_prefix(FILE).and_then(|rest| rest.split_once(' '))
            {
                fs::write(host::scratch("bench")?.join(name), format!("{text}\n"))?;
            } else {
                println!("{line}");
            }
        }
        for line in heartbeat.new_lines()? {
            watchdog.hear(&line);
        }
        if let Some(status) = status {
            ensure!(status.success(), "QEMU ended with {status}");
            let doing = watchdog.status();
            return verdict
                .with_context(|| format!("the guest stopped with no verdict, while {doing}"));
        }
        let elapsed = std::mem::replace(&mut last_tick, Instant::now()).elapsed();
        watchdog.tick(elapsed).context("the guest hung")?;
        progress::detail(&watchdog.status());
        thread::sleep(POLL_INTERVAL);
    }
}

/// The log of a serial port, read while QEMU writes it.
struct Port {
    log: File,
    unfinished_line: Vec<u8>,
}

impl Port {
    fn create(path: &Path) -> Result<Self> {
        File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self { log: File::open(path)?, unfinished_line: Vec::new() })
    }

    /// Returns the lines that were completed since the last call.
    fn new_lines(&mut self) -> Result<Vec<String>> {
        self.log.read_to_end(&mut self.unfinished_line)?;
        let end = self.unfinished_line.iter().rposition(|byte| *byte == b'\n');
        let finished: Vec<_> = self.unfinished_line.drain(..end.map_or(0, |end| end + 1)).collect();
        Ok(String::from_utf8_lossy(&finished).lines().map(|line| line.trim_end().into()).collect())
    }
}

fn read_log(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}

fn last_lines(text: &str) -> String {
    let lines: Vec<_> = text.trim_end().lines().collect();
    if lines.is_empty() {
        return "(empty)".into();
    }
    lines[lines.len().saturating_sub(LAST_LINES)..].join("\n")
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_line_is_held_back_until_it_is_complete() {
        let mut log = tempfile::NamedTempFile::new().unwrap();
        let mut port = Port::create(log.path()).unwrap();
        log.write_all(b"alive\r\nbegin 6").unwrap();
        assert_eq!(port.new_lines().unwrap(), ["alive"]);
        log.write_all(b"0 demo\r\n").unwrap();
        assert_eq!(port.new_lines().unwrap(), ["begin 60 demo"]);
    }

    #[test]
    fn the_end_of_a_console_includes_its_unfinished_line() {
        let text = format!("first\r\n{}test stuck ... ", "middle\r\n".repeat(LAST_LINES - 1));
        let end = last_lines(&text);
        assert!(end.starts_with("middle\n") && end.ends_with("\ntest stuck ..."), "{end}");
    }
}
