//! The node's root file system and kernel, which hold everything but our own programs.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{
    arch::Arch,
    conda,
    debian::{self, Suite},
    host::{self, Run, command},
    kernel::Kernel,
};

const PACKAGES: &str = "systemd,systemd-sysv,dbus,udev,kmod,iproute2,openssl,containerd,runc,crun,\
                        containernetworking-plugins,etcd-server,prometheus";
pub const KUBERNETES: [&str; 4] = [
    "kubernetes-server=1.34.3",
    "kubernetes-node=1.34.3",
    "kubernetes-client=1.34.3",
    "runc=1.4.1",
];
/// The node loads these modules in the order of their names. The last two let `ss` cut a connection.
const MODULES: [&str; 5] = ["overlay.ko", "veth.ko", "dummy.ko", "inet_diag.ko", "tcp_diag.ko"];
const SERVICE: &str = "\
[Service]
ExecStart=/bin/sh -c 'tar -xf /payload.tar -C / --no-overwrite-dir && exec /payload/node $$(cat /payload/arguments)'
Environment=HOME=/root
StandardInput=tty
TTYPath=/dev/ttyS1
OOMScoreAdjust=-900
FailureAction=poweroff-immediate
";

/// The kernels that a node can boot. Only the older one has a memory controller on cgroup v1.
const KERNELS: [Kernel; 2] = [Kernel::V6_12, Kernel::V6_1];

/// Returns a folder with `root.ext4` and a `vmlinuz-VERSION` for each kernel. They are made once for each recipe.
pub fn folder() -> Result<PathBuf> {
    let recipe = format!("{PACKAGES}{KUBERNETES:?}{MODULES:?}{KERNELS:?}{SERVICE}");
    let folder = host::cache(&format!("node-{}", &host::sha256(recipe.as_bytes())[..12]))?;
    let _lock = host::lock(&folder)?;
    if folder.join("root.ext4").exists() {
        return Ok(folder);
    }
    host::install(&["mmdebstrap", "e2fsprogs"])?;
    let extra = host::emptied("node/extra")?;
    add_programs(&extra)?;
    KERNELS.into_iter().try_for_each(|kernel| add_kernel(kernel, &extra, &folder))?;
    let units = extra.join("etc/systemd/system");
    fs::create_dir_all(units.join("multi-user.target.wants"))?;
    fs::write(units.join("guest.service"), SERVICE)?;
    symlink("../guest.service", units.join("multi-user.target.wants/guest.service"))?;

    host::announce("Making the node's root file system");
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
    let testing = Suite::open("forky", Arch::Amd64)?;
    let containerd = testing.unpack("containerd")?.join("usr/bin");
    for name in ["containerd", "containerd-shim-runc-v2", "ctr"] {
        fs::copy(containerd.join(name), current.join(name))?;
    }
    Ok(())
}

fn add_kernel(kernel: Kernel, root: &Path, images: &Path) -> Result<()> {
    let (suite, version) = (Suite::open(kernel.suite(), Arch::Amd64)?, kernel.name());
    let (unpacked, modules) = (kernel.unpack(&suite)?, root.join("opt/modules").join(&version));
    fs::copy(debian::find(&unpacked, "vmlinuz")?, images.join(format!("vmlinuz-{version}")))?;
    fs::create_dir_all(&modules)?;
    for name in MODULES {
        Command::new("cp").arg(debian::find(&unpacked, name)?).arg(&modules).run()?;
    }
    Ok(())
}
