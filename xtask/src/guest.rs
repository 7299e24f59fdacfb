//! A small QEMU guest: a Debian kernel, and an initramfs with the agent and the scenarios.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use cpio::NewcBuilder;

use crate::{
    debian::{self, Suite},
    host,
    programs::{self, Profile},
    qemu::{self, Console, attach_disk},
};

pub const WITH_SLOW: &str = "--include-ignored";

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
            let image = debian::find(&cloud_kernel(suite)?, "vmlinuz")?;
            // The version is in the file's name or in its folder's.
            let version = format!("{}.", name(&self));
            if !image.to_string_lossy().split(['/', '-']).any(|part| part.starts_with(&version)) {
                host::step(&format!(
                    "Debian has moved on from {}, to {}",
                    name(&self),
                    image.display()
                ));
            }
            Ok(image)
        })
    }
}

/// Unpacks the package with a suite's kernel image.
pub fn cloud_kernel(suite: &Suite) -> Result<PathBuf> {
    let image = suite
        .dependency("linux-image-cloud-amd64", "linux-image-")?
        .context("the suite has no cloud kernel")?;
    suite.unpack(&suite.dependency(&image, "linux-binary-")?.unwrap_or(image))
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

pub fn initramfs(profile: Profile) -> Result<PathBuf> {
    let programs = programs::build(profile)?;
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

pub fn test_arguments(all: bool, filter: Option<&str>) -> Vec<&str> {
    ["test"].into_iter().chain(all.then_some(WITH_SLOW)).chain(filter).collect()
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
        self.run(initramfs, &test_arguments(all, filter))
    }

    /// Runs the scenarios' program with these arguments, and shows what it prints.
    pub fn run(&self, initramfs: &Path, arguments: &[&str]) -> Result<()> {
        let name = format!("{}-{}", name(&self.kernel), name(&self.cgroup));
        let console =
            if arguments == ["shell"] { Console::Interactive } else { Console::Logged(name) };
        console.run(&mut self.qemu(initramfs, arguments)?)
    }

    fn qemu(&self, initramfs: &Path, arguments: &[&str]) -> Result<Command> {
        let mut qemu = qemu::machine(&self.kernel.image()?, 2, self.memory_mib)?;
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
