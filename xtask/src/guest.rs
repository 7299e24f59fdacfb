//! A small QEMU guest: a Debian kernel, and an initramfs with the agent and the scenarios.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use cpio::NewcBuilder;

use crate::{
    arch::Arch,
    debian::download,
    host::{self, Run, command},
    job::Job,
    kernel::Kernel,
    programs::{self, Profile},
    qemu::{self, Machine},
};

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

pub fn busybox(arch: Arch) -> Result<PathBuf> {
    download("busybox", ("trixie", arch), |suite| {
        let root = suite.unpack("busybox-static")?;
        Ok(root.join("usr/bin/busybox"))
    })
}

/// Returns an archive of Debian's redis, with the libraries that it needs.
fn redis() -> Result<PathBuf> {
    download("redis.tar", ("trixie", Arch::Amd64), |suite| {
        let mut packages = vec!["redis-server".to_owned(), "redis-tools".to_owned()];
        let mut next = 0;
        while let Some(package) = packages.get(next) {
            let mut needed = suite.dependencies(package)?;
            needed.retain(|name| name.contains("lib") && !packages.contains(name));
            packages.extend(needed);
            next += 1;
        }
        let root = suite.unpack_all(&packages)?;
        command("tar --create --file redis.tar usr/bin usr/lib usr/lib64")
            .current_dir(&root)
            .run()?;
        Ok(root.join("redis.tar"))
    })
}

/// The slow scenarios get this much more memory. One of them has 11,000 cgroups at once, which the
/// kernel cannot reclaim, and the test process has grown by then.
const SLOW_EXTRA_MIB: u32 = 192;

#[derive(Clone, Copy)]
pub struct Guest {
    pub arch: Arch,
    kernel: Kernel,
    cgroup: Cgroup,
    memory_mib: u32,
}

impl Guest {
    pub fn new(arch: Arch, kernel: Kernel, cgroup: Cgroup) -> Result<Self> {
        let has_v1 = matches!(kernel, Kernel::V5_10 | Kernel::V6_1);
        ensure!(
            has_v1 || cgroup == Cgroup::V2,
            "Debian's {} has no v1 memory controller; use --kernel 5.10 or 6.1",
            kernel.name()
        );
        ensure!(
            arch == Arch::Arm64 || kernel != Kernel::V6_12With16kPages,
            "only arm64 has pages of 16 KiB; add --arch arm64"
        );
        Ok(Self { arch, kernel, cgroup, memory_mib: 768 })
    }

    pub fn with_memory(self, memory_mib: u32) -> Self {
        Self { memory_mib, ..self }
    }

    /// The title of a step that runs a job in this guest.
    pub fn title(self, job: &Job) -> String {
        let (kernel, arch, cgroup) = (self.kernel.name(), self.arch.name(), name(&self.cgroup));
        format!("{} on Linux {kernel} for {arch} with cgroup {cgroup}", job.title())
    }

    /// Fetches all that this guest needs, apart from our own programs.
    pub fn fetch(self) -> Result<()> {
        qemu::install(self.arch)?;
        busybox(self.arch)?;
        self.kernel.modules()?;
        self.kernel.image(self.arch).map(drop)
    }

    /// Boots the guest with the programs of a profile, and shows what the job prints.
    pub fn run(self, profile: Profile, job: &Job) -> Result<()> {
        // The kernel numbers the two disks in whichever order it finds them, so they must be alike.
        let disk = host::scratch("guest")?.join("empty-disk");
        File::create(&disk)?.set_len(512 << 20)?;
        let is_slow = matches!(job, Job::Scenarios { slow: true, .. });
        let machine = Machine {
            name: self.arch.qualify(&format!("{}-{}", self.kernel.name(), name(&self.cgroup))),
            arch: self.arch,
            kernel: &self.kernel.image(self.arch)?,
            initramfs: Some(&self.initramfs(profile, job)?),
            parameters: format!("-- {} {}", name(&self.cgroup), job.arguments()),
            cpus: 2,
            memory_mib: self.memory_mib + if is_slow { SLOW_EXTRA_MIB } else { 0 },
            second_node_mib: if matches!(job, Job::Benchmark | Job::Outcomes) { 0 } else { 64 },
            disks: &[&disk, &disk],
        };
        machine.run(job)
    }

    fn initramfs(self, profile: Profile, job: &Job) -> Result<PathBuf> {
        let programs = programs::build(self.arch, profile)?;
        let path = host::scratch(&self.arch.qualify("guest"))?.join("initramfs");
        let mut archive = BufWriter::new(File::create(&path)?);
        let mut files = vec![
            ("init", programs.join("cgwarden-tests")),
            ("cgwarden", programs.join("cgwarden")),
            ("busybox", busybox(self.arch)?),
        ];
        if *job == Job::Outcomes {
            files.push(("debian.tar", redis()?));
        }
        files.extend(self.kernel.modules()?.map(|modules| ("modules.tar", modules)));
        for (name, source) in files {
            let contents = fs::read(source)?;
            let mut entry = NewcBuilder::new(name)
                .mode(0o100_755)
                .write(&mut archive, contents.len().try_into()?);
            entry.write_all(&contents)?;
            entry.finish()?;
        }
        cpio::newc::trailer(archive)?.flush()?;
        Ok(path)
    }
}
