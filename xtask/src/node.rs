//! A guest that is a whole Kubernetes node: systemd, containerd, kubelet and a control plane.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use clap::ValueEnum;

use crate::{
    conda,
    debian::{self, Suite},
    dist, guest,
    host::{self, Run, command},
    image,
    programs::{self, Profile},
    qemu::{self, Console},
};

const PACKAGES: &str = "systemd,systemd-sysv,dbus,udev,kmod,iproute2,openssl,containerd,runc,crun,\
                        containernetworking-plugins,etcd-server,prometheus";
const KUBERNETES: [&str; 4] = [
    "kubernetes-server=1.34.3",
    "kubernetes-node=1.34.3",
    "kubernetes-client=1.34.3",
    "runc=1.4.1",
];
/// They load in the order of their names. The last two let `ss` cut a connection.
const MODULES: [&str; 5] = ["overlay.ko", "veth.ko", "dummy.ko", "inet_diag.ko", "tcp_diag.ko"];
/// It needs a build of its own, which takes minutes.
const INSTALLED_SCENARIO: &str = "endurance::the_program_from_cargo_install_does_the_main_job";
const SERVICE: &str = "\
[Service]
ExecStart=/bin/sh -c 'tar -xf /payload.tar -C / --no-overwrite-dir && exec /payload/node $$(cat /payload/arguments)'
Environment=HOME=/root
StandardInput=tty
TTYPath=/dev/ttyS1
OOMScoreAdjust=-900
FailureAction=poweroff-immediate
";

/// Together these have containerd 1.7 and 2, both cgroup drivers, both weight curves, and crun.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Node {
    /// containerd 2, the systemd driver and runc 1.4
    Current,
    /// containerd 1.7, the cgroupfs driver and runc 1.1
    Old,
    /// containerd 1.7, the systemd driver and crun
    Crun,
}

impl Node {
    pub fn test(self, all: bool, filter: Option<&str>) -> Result<()> {
        self.run(
            if all { Profile::Release } else { Profile::Guest },
            &guest::test_arguments(all, filter),
        )
    }

    /// Boots the node with what `dist` makes, and runs the scenarios' program with these arguments.
    pub fn run(self, profile: Profile, arguments: &[&str]) -> Result<()> {
        let (base, payload) = (base()?, self.payload(profile, arguments)?);
        let disk = host::scratch("node")?.join("root.ext4");
        command("cp --sparse=always --reflink=auto")
            .arg(base.join("root.ext4"))
            .arg(&disk)
            .run()?;
        let write = format!("write \"{}\" payload.tar", payload.display());
        command("/sbin/debugfs -w -R").arg(write).arg(&disk).read()?;

        host::step(&format!("Booting the {} node", guest::name(&self)));
        // The guest starts a second CPU itself, and two more for a cpuset that is wider than a byte.
        let mut qemu = qemu::machine(&base.join("vmlinuz"), 10, 3072)?;
        let line =
            "root=/dev/nvme0n1 rootwait rw maxcpus=1 console=ttyS0 quiet panic=-1 mitigations=off";
        qemu::attach_disk(qemu.args(["-append", line]), &disk, 0);
        let console = if arguments == ["shell"] {
            Console::Interactive
        } else {
            Console::Logged(format!("node-{}", guest::name(&self)))
        };
        console.run(&mut qemu)
    }

    fn payload(self, profile: Profile, arguments: &[&str]) -> Result<PathBuf> {
        let root = host::emptied("node/payload")?;
        let folder = root.join("payload");
        command("cp --recursive").arg(dist::build(profile)?).arg(&folder).run()?;
        command("cp --recursive deploy docs README.md").arg(&folder).run()?;
        fs::copy(programs::build(profile)?.join("cgwarden-tests"), folder.join("node"))?;
        if self == Self::Current && runs_slow(arguments, INSTALLED_SCENARIO) {
            dist::install_from_git(&folder.join("installed"))?;
        }
        fs::write(
            folder.join("arguments"),
            format!("{} {}", guest::name(&self), arguments.join(" ")),
        )?;
        fs::write(root.join("cgwarden-guest"), "")?;

        let busybox = host::emptied("image-root")?;
        fs::create_dir(busybox.join("bin"))?;
        fs::copy(guest::busybox()?, busybox.join("bin/busybox"))?;
        for program in ["sh", "sleep", "cat", "dd"] {
            symlink("busybox", busybox.join("bin").join(program))?;
        }
        let idle = ["sh", "-c", "trap exit TERM; sleep 1000000 & wait"];
        image::write(&folder.join("workload.tar"), "workload:1", &busybox, &[], &idle)?;

        let archive = host::scratch("node")?.join("payload.tar");
        image::tar(&root, &archive)?;
        Ok(archive)
    }
}

/// Whether these arguments select that slow scenario.
fn runs_slow(arguments: &[&str], name: &str) -> bool {
    match arguments {
        [.., guest::WITH_SLOW] => true,
        [.., guest::WITH_SLOW, filter] => name.contains(filter),
        _ => false,
    }
}

/// A folder with the root file system and its kernel, made once for each recipe.
fn base() -> Result<PathBuf> {
    let recipe = format!("{PACKAGES}{KUBERNETES:?}{MODULES:?}{SERVICE}");
    let folder = host::cache(&format!("node-{}", &host::sha256(recipe.as_bytes())[..12]))?;
    if folder.join("root.ext4").exists() {
        return Ok(folder);
    }
    host::install(&["mmdebstrap", "e2fsprogs"])?;
    let extra = host::emptied("node/extra")?;
    add_programs(&extra)?;
    add_kernel(&extra, &folder.join("vmlinuz"))?;
    let units = extra.join("etc/systemd/system");
    fs::create_dir_all(units.join("multi-user.target.wants"))?;
    fs::write(units.join("guest.service"), SERVICE)?;
    symlink("../guest.service", units.join("multi-user.target.wants/guest.service"))?;

    host::step("Making the node's root file system");
    let (root, draft) = (folder.join("root"), folder.join("draft.ext4"));
    let as_root = |line: &str| anyhow::Ok(command(&format!("{} {line}", host::sudo()?)));
    let remove_root = || as_root("rm --recursive --force --one-file-system")?.arg(&root).run();
    remove_root()?;
    as_root(&format!("mmdebstrap --quiet --variant=apt --include={PACKAGES}"))?
        .arg(r#"--customize-hook=rm -r "$1"/etc/systemd/system/*.wants"#)
        .arg("trixie")
        .arg(&root)
        .arg(format!("deb {} trixie main", debian::mirror()?))
        .run()?;
    as_root("cp --archive --no-preserve=ownership")?.arg(extra.join(".")).arg(&root).run()?;
    fs::File::create(&draft)?.set_len(4 << 30)?;
    as_root("/sbin/mke2fs -q -t ext4 -O ^has_journal -d")?.arg(&root).arg(&draft).run()?;
    remove_root()?;
    fs::rename(draft, folder.join("root.ext4"))?;
    Ok(folder)
}

/// Debian 13 has the old containerd and runc. The new ones go in `/opt/current`.
fn add_programs(root: &Path) -> Result<()> {
    let (bin, current) = (root.join("usr/local/bin"), root.join("opt/current"));
    fs::create_dir_all(&bin)?;
    fs::create_dir_all(&current)?;
    let fetched = conda::packages(&KUBERNETES)?.join("bin");
    for name in
        ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl"]
    {
        fs::copy(fetched.join(name), bin.join(name))?;
    }
    fs::copy(conda::helm()?, bin.join("helm"))?;
    fs::copy(fetched.join("runc"), current.join("runc"))?;
    let containerd = Suite::open("forky")?.unpack("containerd")?.join("usr/bin");
    for name in ["containerd", "containerd-shim-runc-v2", "ctr"] {
        fs::copy(containerd.join(name), current.join(name))?;
    }
    Ok(())
}

fn add_kernel(root: &Path, image: &Path) -> Result<()> {
    let unpacked = guest::cloud_kernel(&Suite::open("trixie")?)?;
    fs::copy(debian::find(&unpacked, "vmlinuz")?, image)?;
    fs::create_dir_all(root.join("opt/modules"))?;
    for name in MODULES {
        Command::new("cp")
            .arg(debian::find(&unpacked, name)?)
            .arg(root.join("opt/modules"))
            .run()?;
    }
    Ok(())
}
