//! A QEMU machine and its disks.

use std::{
    fs::{self, File},
    path::Path,
};

use anyhow::Result;

use crate::{
    arch::Arch,
    console,
    host::{self, Run, command},
    job::Job,
};

/// QEMU emulates the string copies that `erms` invites byte by byte, and `la57` adds a level to each
/// page walk.
const CHEAPER_CPU: &str = "max,erms=off,la57=off";
/// QEMU keeps translated code by its address, so with random addresses it translates a program again
/// at each start. Zeroing each allocation is hardening that a throwaway guest does not need.
const CHEAPER_KERNEL: &str = "norandmaps init_on_alloc=0";

const X86_PORTS: &str = "-serial chardev:port0 -serial chardev:port1 -serial chardev:port2";
/// The board has one serial port. The first of the PCI ones is unused, so that the guest's `ttyS1`
/// and `ttyS2` are the same ports on both architectures.
const ARM_PORTS: &str = "-serial chardev:port0 -chardev null,id=unused -device pci-serial,chardev=unused \
                         -device pci-serial,chardev=port1 -device pci-serial,chardev=port2";

/// Returns the name of the emulator, after installing it if it is missing.
pub fn install(arch: Arch) -> Result<&'static str> {
    let (program, package) = match arch {
        Arch::Amd64 => ("qemu-system-x86_64", "qemu-system-x86"),
        Arch::Arm64 => ("qemu-system-aarch64", "qemu-system-arm"),
    };
    if !command(program).arg("--version").succeeds() {
        host::install(&[package])?;
    }
    Ok(program)
}

/// A machine with no network.
pub struct Machine<'a> {
    /// Names the folder of its logs.
    pub name: String,
    pub arch: Arch,
    pub kernel: &'a Path,
    pub initramfs: Option<&'a Path>,
    /// The end of the kernel's command line.
    pub parameters: String,
    pub cpus: u32,
    pub memory_mib: u32,
    /// How much of that memory is a second NUMA node, which has no CPU. With 0 there is only one node.
    pub second_node_mib: u32,
    /// What the guest writes to these images is thrown away.
    pub disks: &'a [&'a Path],
}

impl Machine<'_> {
    pub fn run(&self, job: &Job) -> Result<()> {
        let program = install(self.arch)?;
        let accelerator =
            if self.arch == Arch::Amd64 && has_kvm()? { "kvm" } else { "tcg,thread=multi" };
        // The benchmark keeps the stock machine, so that its figures stay comparable.
        let (cpu, tuning) =
            if *job == Job::Benchmark { ("max", "") } else { (CHEAPER_CPU, CHEAPER_KERNEL) };
        let (board, console) = match self.arch {
            Arch::Amd64 => (format!("-cpu {cpu} {X86_PORTS}"), "ttyS0"),
            // This CPU has pages of 16 KiB, and no pointer authentication, which is slow to emulate.
            Arch::Arm64 => (format!("-machine virt -cpu neoverse-n1 {ARM_PORTS}"), "ttyAMA0"),
        };
        // With `setpriv`, QEMU ends if this task is killed.
        let mut qemu = command(&format!(
            "setpriv --pdeathsig TERM {program} -accel {accelerator} {board} -smp {} -m {} \
             -nodefaults -nic none -display none -no-reboot",
            self.cpus, self.memory_mib
        ));
        qemu.arg("-kernel").arg(self.kernel).arg("-append").arg(format!(
            "console={console} quiet panic=-1 mitigations=off {tuning} {}",
            self.parameters
        ));
        if self.second_node_mib > 0 {
            let first =
                (self.memory_mib - self.second_node_mib, format!(",cpus=0-{}", self.cpus - 1));
            for (node, (mib, cpus)) in
                [first, (self.second_node_mib, String::new())].iter().enumerate()
            {
                qemu.args(["-object", &format!("memory-backend-ram,id=ram{node},size={mib}M")]);
                qemu.args(["-numa", &format!("node,memdev=ram{node}{cpus}")]);
            }
        }
        if let Some(initramfs) = self.initramfs {
            qemu.arg("-initrd").arg(initramfs);
        }
        for (index, image) in self.disks.iter().enumerate() {
            let (id, image) = (format!("disk{index}"), image.display());
            qemu.args(["-drive", &format!("file={image},format=raw,if=none,snapshot=on,id={id}")]);
            qemu.args(["-device", &format!("nvme,drive={id},serial={id}")]);
        }
        if *job == Job::Shell {
            console::interact(&mut qemu)
        } else {
            console::watch(&mut qemu, &self.name)
        }
    }
}

/// `/dev/kvm` can exist on a CPU that cannot use it, so the CPU's flags count too.
fn has_kvm() -> Result<bool> {
    let cpu = fs::read_to_string("/proc/cpuinfo")?;
    Ok(cpu.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && File::options().write(true).open("/dev/kvm").is_ok())
}
