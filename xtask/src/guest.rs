//! A small QEMU guest: a Debian kernel, and an initramfs with the agent and the scenarios.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, BufWriter, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::OnceLock,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use cpio::NewcBuilder;

use crate::{
    debian::{self, Suite},
    host::{self, Run, command},
};

const TARGET: &str = "x86_64-unknown-linux-gnu";
/// The guest's last line starts with this.
const VERDICT: &str = "guest verdict: ";
/// A line that starts with this has a name and the text of a file, which is kept.
const FILE: &str = "guest file: ";
/// A guest that runs longer than this many seconds has hung.
const DEADLINE: &str = "3000";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kernel {
    #[value(name = "5.10")]
    V5_10,
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
    #[value(name = "7.2")]
    V7_2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Cgroup {
    V2,
    V1,
    /// v1 controllers beside an empty v2 hierarchy
    Hybrid,
}

pub fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

impl Kernel {
    /// Debian's cloud kernel, which has BTF, huge pages and NVMe built in.
    pub fn image(self) -> Result<PathBuf> {
        let suite = match self {
            Self::V5_10 => "bullseye",
            Self::V6_1 => "bookworm",
            Self::V6_12 => "trixie",
            Self::V7_2 => "forky",
        };
        download(&format!("vmlinuz-{}", name(&self)), suite, |suite| {
            let image = suite
                .dependency("linux-image-cloud-amd64", "linux-image-")?
                .context("the suite has no cloud kernel")?;
            let package = suite.dependency(&image, "linux-binary-")?.unwrap_or(image);
            debian::find(&suite.unpack(&package)?, "vmlinuz")
        })
    }
}

/// A file from a Debian suite, fetched once.
pub fn download(
    name: &str,
    suite: &str,
    fetch: impl FnOnce(&Suite) -> Result<PathBuf>,
) -> Result<PathBuf> {
    let path = host::cache("guest")?.join(name);
    if !path.exists() {
        host::step(&format!("Fetching {name} from Debian {suite}"));
        fs::rename(fetch(&Suite::open(suite)?)?, &path)?;
    }
    Ok(path)
}

pub fn busybox() -> Result<PathBuf> {
    download("busybox", "trixie", |suite| {
        let root = suite.unpack("busybox-static")?;
        Ok(root.join("usr/bin/busybox"))
    })
}

/// Builds the agent and the scenarios as static programs, and returns their folder.
pub fn programs() -> Result<PathBuf> {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    if let Some(folder) = BUILT.get() {
        return Ok(folder.clone());
    }
    host::step("Building the release binary");
    let folder = host::scratch("guest")?;
    command(&format!("cargo build --quiet --locked --release --target {TARGET} --package cgwarden --package cgwarden-tests"))
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .run()?;
    Ok(BUILT.get_or_init(|| folder.join(TARGET).join("release")).clone())
}

pub fn initramfs() -> Result<PathBuf> {
    let programs = programs()?;
    let path = host::scratch("guest")?.join("initramfs");
    let mut archive = BufWriter::new(File::create(&path)?);
    for (name, source) in [
        ("init", programs.join("cgwarden-tests")),
        ("cgwarden", programs.join("cgwarden")),
        ("busybox", busybox()?),
    ] {
        let contents = fs::read(source)?;
        let mut entry =
            NewcBuilder::new(name).mode(0o100_755).write(&mut archive, contents.len().try_into()?);
        entry.write_all(&contents)?;
        entry.finish()?;
    }
    cpio::newc::trailer(archive)?.flush()?;
    Ok(path)
}

pub struct Guest {
    kernel: Kernel,
    cgroup: Cgroup,
    memory_mib: u32,
}

impl Guest {
    pub fn new(kernel: Kernel, cgroup: Cgroup) -> Result<Self> {
        let has_v1 = matches!(kernel, Kernel::V5_10 | Kernel::V6_1);
        ensure!(
            has_v1 || cgroup == Cgroup::V2,
            "Debian's {} has no v1 memory controller; use --kernel 5.10 or 6.1",
            name(&kernel)
        );
        Ok(Self { kernel, cgroup, memory_mib: 768 })
    }

    pub fn with_memory(self, memory_mib: u32) -> Self {
        Self { memory_mib, ..self }
    }

    pub fn test(&self, initramfs: &Path, all: bool, filter: Option<&str>) -> Result<()> {
        let arguments: Vec<_> =
            ["test"].into_iter().chain(all.then_some("--include-ignored")).chain(filter).collect();
        self.run(initramfs, &arguments)
    }

    /// Runs the scenarios' program with these arguments, and shows what it prints.
    pub fn run(&self, initramfs: &Path, arguments: &[&str]) -> Result<()> {
        let name = format!("{}-{}", name(&self.kernel), name(&self.cgroup));
        let console =
            if arguments == ["shell"] { Console::Interactive } else { Console::Logged(name) };
        console.run(&mut self.qemu(initramfs, arguments)?)
    }

    fn qemu(&self, initramfs: &Path, arguments: &[&str]) -> Result<Command> {
        let mut qemu = qemu(&self.kernel.image()?, 2, self.memory_mib)?;
        host::step(&format!(
            "Booting Linux {} with cgroup {}",
            name(&self.kernel),
            name(&self.cgroup)
        ));
        let line = format!(
            "console=ttyS0 quiet panic=-1 mitigations=off -- {} {}",
            name(&self.cgroup),
            arguments.join(" ")
        );
        qemu.arg("-initrd").arg(initramfs).args(["-append", &line]);
        // One for swap and one for the io controller.
        for index in 0..2 {
            let disk = host::scratch("guest")?.join(format!("disk{index}"));
            File::create(&disk)?.set_len(128 << 20)?;
            attach_disk(&mut qemu, &disk, index);
        }
        Ok(qemu)
    }
}

/// A machine with no network.
pub fn qemu(kernel: &Path, cpus: u32, memory_mib: u32) -> Result<Command> {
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
