//! A QEMU machine, its disks and its console.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::host::{self, Run, command};

/// The guest's last line starts with this.
const VERDICT: &str = "guest verdict: ";
/// A line that starts with this has a name and the text of a file, which is kept.
const FILE: &str = "guest file: ";
/// A guest that runs longer than this many seconds has hung.
const DEADLINE: &str = "7200";

/// A machine with no network.
pub fn machine(kernel: &Path, cpus: u32, memory_mib: u32) -> Result<Command> {
    if !command("qemu-system-x86_64 --version").succeeds() {
        host::install(&["qemu-system-x86"])?;
    }
    // /dev/kvm can exist on a CPU that cannot use it.
    let cpu = fs::read_to_string("/proc/cpuinfo")?;
    let has_kvm = cpu.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && File::options().write(true).open("/dev/kvm").is_ok();
    let accelerator = if has_kvm { "kvm" } else { "tcg,thread=multi" };
    let mut qemu = command(&format!(
        "timeout --foreground {DEADLINE} qemu-system-x86_64 -accel {accelerator} -cpu max -smp {cpus} -m {memory_mib} \
         -nodefaults -nic none -display none -no-reboot -kernel"
    ));
    qemu.arg(kernel);
    Ok(qemu)
}

/// What the guest writes to it is thrown away.
pub fn attach_disk(qemu: &mut Command, image: &Path, index: u32) {
    qemu.args([
        "-drive",
        &format!("file={},format=raw,if=none,snapshot=on,id=disk{index}", image.display()),
    ]);
    qemu.args(["-device", &format!("nvme,drive=disk{index},serial=disk{index}")]);
}

/// Where a guest's two serial ports go. The first is the kernel's.
pub enum Console {
    Interactive,
    /// The kernel's goes to a log of this name.
    Logged(String),
}

impl Console {
    pub fn run(self, qemu: &mut Command) -> Result<()> {
        let Self::Logged(name) = self else {
            return qemu.args(["-serial", "null", "-serial", "mon:stdio"]).run();
        };
        let log = host::scratch("guest")?.join(format!("console-{name}.log"));
        qemu.args(["-serial", &format!("file:{}", log.display()), "-serial", "stdio"]);
        let mut passed = false;
        for _ in 0..3 {
            passed = relay(qemu)?;
            // QEMU 7.2's emulation can go on running a breakpoint that the kernel has patched away.
            if passed || !String::from_utf8_lossy(&fs::read(&log)?).contains("int3: 0000") {
                break;
            }
            host::step("The emulator crashed the guest's kernel, so that run does not count");
        }
        ensure!(passed, "the guest failed; its kernel's log is {}", log.display());
        Ok(())
    }
}

/// Shows a guest's output, and returns its verdict.
fn relay(qemu: &mut Command) -> Result<bool> {
    let mut running = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut passed = false;
    for line in BufReader::new(running.stdout.take().context("QEMU has no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        match (
            line.strip_prefix(VERDICT),
            line.strip_prefix(FILE).and_then(|rest| rest.split_once(' ')),
        ) {
            (Some(verdict), _) => passed = verdict == "passed",
            (_, Some((name, text))) => {
                fs::write(host::scratch("bench")?.join(name), format!("{text}\n"))?
            }
            _ => println!("{line}"),
        }
    }
    Ok(running.wait()?.success() && passed)
}
