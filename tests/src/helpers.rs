//! The small programs that play a container's processes and the agent's rivals.

use std::{
    fs, hint, io, num::NonZeroUsize, os::unix::process::CommandExt, process::Command, thread,
};

use nix::{
    libc,
    mount::{self, MsFlags},
    sched::{self, CloneFlags},
    sys::mman::{self, MapFlags, ProtFlags},
};

/// A container's first process. Obeys one line at a time, and answers each with one.
pub fn workload() {
    let mut held = Vec::new();
    for line in io::stdin().lines() {
        let line = line.unwrap();
        let (verb, amount) = line.split_once(' ').unwrap_or((&line, "0"));
        match verb {
            "take" => held.push(touch(amount.parse().unwrap())),
            "free" => held.clear(),
            "spin" => drop(thread::spawn(|| {
                loop {
                    hint::black_box(());
                }
            })),
            "hog" => drop(Command::new("/bin/hog").arg(amount).status().unwrap()),
            "dd" => assert!(
                Command::new("/bin/dd").args(amount.split(' ')).output().unwrap().status.success()
            ),
            "map-huge" if !map_huge_pages(amount.parse().unwrap()) => {
                println!("refused");
                continue;
            }
            "map-huge" | "ping" => {}
            _ => panic!("no such order: {line}"),
        }
        println!("ok");
    }
}

/// Takes this many MiB, and exits.
pub fn hog(mebibytes: &str) {
    touch(mebibytes.parse().unwrap());
}

fn touch(mebibytes: usize) -> Vec<u8> {
    let mut memory = Vec::with_capacity(mebibytes << 20);
    for page in memory.spare_capacity_mut().chunks_mut(4096) {
        page[0].write(1);
    }
    hint::black_box(memory)
}

#[expect(unsafe_code, reason = "there is no safe way to ask for huge pages")]
fn map_huge_pages(count: usize) -> bool {
    let length = NonZeroUsize::new(count << 21).unwrap();
    let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_HUGETLB | MapFlags::MAP_POPULATE;
    // SAFETY: the kernel picks the address, and the mapping is never used or unmapped.
    unsafe {
        mman::mmap_anonymous(None, length, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, flags)
    }
    .is_ok()
}

/// Writes `VALUE` to each `FILE`, given as `VALUE FILE...`.
pub fn tuner(arguments: &[String]) {
    for file in &arguments[1..] {
        fs::write(file, format!("{}\n", arguments[0]))
            .unwrap_or_else(|error| panic!("{file}: {error}"));
    }
}

/// Runs `PROGRAM ARGUMENT...` on a machine that seems to differ, given `HOW PROGRAM ARGUMENT...`.
#[expect(unsafe_code, reason = "nix does not wrap this prctl")]
pub fn confine(arguments: &[String]) {
    const CAP_SYS_ADMIN: libc::c_ulong = 21;
    const CAP_SYSLOG: libc::c_ulong = 34;
    const CAP_PERFMON: libc::c_ulong = 38;
    const CAP_BPF: libc::c_ulong = 39;

    sched::unshare(CloneFlags::CLONE_NEWNS).unwrap();
    match arguments[0].as_str() {
        "without-btf" => crate::init::mount("tmpfs", "/sys/kernel/btf", ""),
        "without-rights" => {
            for capability in [CAP_SYS_ADMIN, CAP_SYSLOG, CAP_PERFMON, CAP_BPF] {
                // SAFETY: this operation takes one number, and touches no memory.
                assert_eq!(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability) }, 0);
            }
        }
        "after-reboot" => {
            fs::write("/tmp/boot_id", "another-boot\n").unwrap();
            let target = "/proc/sys/kernel/random/boot_id";
            mount::mount(
                Some("/tmp/boot_id"),
                target,
                None::<&str>,
                MsFlags::MS_BIND,
                None::<&str>,
            )
            .unwrap();
        }
        how => panic!("no such confinement: {how}"),
    }
    panic!("{}", Command::new(&arguments[1]).args(&arguments[2..]).exec());
}
