//! A guest that is a whole Kubernetes node: systemd, containerd, kubelet and a control plane.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use anyhow::Result;
use clap::ValueEnum;

use crate::{
    arch::Arch,
    conda, dist, guest,
    host::{self, Run, command},
    image,
    job::Job,
    node_base,
    programs::{self, Profile},
    qemu::{self, Machine},
    released,
};

/// This scenario needs a build of its own, which takes minutes.
const INSTALLED_SCENARIO: &str = "endurance::the_program_from_cargo_install_does_the_main_job";

/// So does this one, which upgrades from the first release.
const UPGRADE_SCENARIO: &str = "upgrade::the_first_release_upgrades_with_its_values";

/// systemd 257 only mounts cgroup v1 if it is told twice.
const V1_PARAMETERS: &str =
    "systemd.unified_cgroup_hierarchy=0 SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1";

/// Together these have containerd 1.7 and 2, both cgroup drivers and versions, both weight curves, and crun.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Node {
    /// containerd 2, the systemd driver and runc 1.4
    Current,
    /// containerd 1.7, the cgroupfs driver and runc 1.1
    Old,
    /// containerd 1.7, the systemd driver and crun
    Crun,
    /// As current, on Linux 6.1 with cgroup v1
    V1,
    /// As current, inside a container whose systemd has no D-Bus
    Kind,
}

impl Node {
    /// The title of a step that runs a job on this node.
    pub fn title(self, job: &Job) -> String {
        format!("{} on the {} node", job.title(), guest::name(&self))
    }

    /// Whether the job tests what `cargo install` makes of the last commit.
    pub fn installs_from_git(self, job: &Job) -> bool {
        self == Self::Current && job.runs_slow_scenario(INSTALLED_SCENARIO)
    }

    /// Boots the node with the chart and an image of this profile's agent, and shows what the job prints.
    pub fn run(self, profile: Profile, job: &Job) -> Result<()> {
        let (base, payload) = (node_base::folder()?, self.payload(profile, job)?);
        let disk = host::scratch("node")?.join("root.ext4");
        command("cp --sparse=always --reflink=auto")
            .arg(base.join("root.ext4"))
            .arg(&disk)
            .run()?;
        let write = format!("write \"{}\" payload.tar", payload.display());
        command("/sbin/debugfs -w -R").arg(write).arg(&disk).read()?;

        let (kernel, cgroup_parameters) = match self {
            Self::V1 => ("vmlinuz-6.1", V1_PARAMETERS),
            _ => ("vmlinuz-6.12", ""),
        };
        let machine = Machine {
            arch: Arch::Amd64,
            name: format!("node-{}", guest::name(&self)),
            kernel: &base.join(kernel),
            initramfs: None,
            parameters: format!("root=/dev/nvme0n1 rootwait rw maxcpus=1 {cgroup_parameters}"),
            // The guest starts a second CPU itself, and two more for a cpuset that is wider than a byte.
            cpus: 10,
            memory_mib: 3072,
            second_node_mib: 0,
            disks: &[&disk],
        };
        machine.run(job)
    }

    /// Packs what the node unpacks to `/payload` when it boots.
    fn payload(self, profile: Profile, job: &Job) -> Result<PathBuf> {
        let root = host::emptied("node/payload")?;
        let folder = root.join("payload");
        command("cp --recursive").arg(dist::build(&[Arch::Amd64], profile)?).arg(&folder).run()?;
        command("cp --recursive deploy docs README.md").arg(&folder).run()?;
        fs::copy(
            programs::build(Arch::Amd64, profile)?.join("cgwarden-tests"),
            folder.join("node"),
        )?;
        if self.installs_from_git(job) {
            dist::install_from_git(&folder.join("installed"))?;
        }
        if self == Self::Current && job.runs_slow_scenario(UPGRADE_SCENARIO) {
            released::pack(&folder)?;
        }
        fs::write(folder.join("arguments"), format!("{} {}", guest::name(&self), job.arguments()))?;
        fs::write(root.join("cgwarden-guest"), "")?;

        let busybox = host::emptied("image-root")?;
        fs::create_dir(busybox.join("bin"))?;
        fs::copy(guest::busybox(Arch::Amd64)?, busybox.join("bin/busybox"))?;
        for program in ["sh", "sleep", "cat", "dd"] {
            symlink("busybox", busybox.join("bin").join(program))?;
        }
        let idle = ["sh", "-c", "trap exit TERM; sleep 1000000 & wait"];
        image::write(
            &folder.join("workload.tar"),
            "workload:1",
            &[(Arch::Amd64, busybox)],
            &[],
            &idle,
        )?;

        let archive = host::scratch("node")?.join("payload.tar");
        image::tar(&root, &archive)?;
        Ok(archive)
    }
}

/// Fetches all that a node needs, apart from our own programs.
pub fn fetch() -> Result<()> {
    qemu::install(Arch::Amd64)?;
    guest::busybox(Arch::Amd64)?;
    conda::helm()?;
    node_base::folder().map(drop)
}
