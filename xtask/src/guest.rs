//! A small QEMU guest: a Debian kernel, and an initramfs with the agent and the scenarios.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use cpio::NewcBuilder;

use crate::{
    debian::{self, Suite},
    host::{self, Run, command},
    job::Job,
    programs::{self, Profile},
    qemu::{self, Machine},
};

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
                host::announce(&format!(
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

/// Returns a file from the cache, after fetching it from a Debian suite if it is missing.
pub fn download(
    name: &str,
    suite: &str,
    fetch: impl FnOnce(&Suite) -> Result<PathBuf>,
) -> Result<PathBuf> {
    let path = host::cache("guest")?.join(name);
    if !path.exists() {
        host::announce(&format!("Fetching {name} from Debian {suite}"));
        let suite = Suite::open(suite)?;
        fs::rename(fetch(&suite)?, &path)?;
    }
    Ok(path)
}

pub fn busybox() -> Result<PathBuf> {
    download("busybox", "trixie", |suite| {
        let root = suite.unpack("busybox-static")?;
        Ok(root.join("usr/bin/busybox"))
    })
}

/// Fetches all that a guest with this kernel needs, apart from our own programs.
pub fn fetch(kernel: Kernel) -> Result<()> {
    qemu::install()?;
    busybox()?;
    kernel.image().map(drop)
}

/// Returns an archive of Debian's redis, with the libraries that it needs.
fn redis() -> Result<PathBuf> {
    download("redis.tar", "trixie", |suite| {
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

fn initramfs(profile: Profile, job: &Job) -> Result<PathBuf> {
    let programs = programs::build(profile)?;
    let path = host::scratch("guest")?.join("initramfs");
    let mut archive = BufWriter::new(File::create(&path)?);
    let mut files = vec![
        ("init", programs.join("cgwarden-tests")),
        ("cgwarden", programs.join("cgwarden")),
        ("busybox", busybox()?),
    ];
    if *job == Job::Outcomes {
        files.push(("debian.tar", redis()?));
    }
    for (name, source) in files {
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

    /// The title of a step that runs a job in this guest.
    pub fn title(&self, job: &Job) -> String {
        format!(
            "{} on Linux {} with cgroup {}",
            job.title(),
            name(&self.kernel),
            name(&self.cgroup)
        )
    }

    /// Boots the guest with the programs of a profile, and shows what the job prints.
    pub fn run(&self, profile: Profile, job: &Job) -> Result<()> {
        // The kernel numbers the two disks in whichever order it finds them, so they must be alike.
        let disk = host::scratch("guest")?.join("empty-disk");
        File::create(&disk)?.set_len(512 << 20)?;
        let machine = Machine {
            name: format!("{}-{}", name(&self.kernel), name(&self.cgroup)),
            kernel: &self.kernel.image()?,
            initramfs: Some(&initramfs(profile, job)?),
            parameters: format!("-- {} {}", name(&self.cgroup), job.arguments()),
            cpus: 2,
            memory_mib: self.memory_mib,
            second_node_mib: if matches!(job, Job::Benchmark | Job::Outcomes) { 0 } else { 64 },
            disks: &[&disk, &disk],
        };
        machine.run(job)
    }
}
