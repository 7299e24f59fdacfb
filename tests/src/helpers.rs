//! The small programs that play a container's processes and the agent's rivals.

use std::{
    fs, hint, io,
    num::NonZeroUsize,
    os::unix::process::CommandExt,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use nix::{
    libc,
    mount::{self, MsFlags},
    sched::{self, CloneFlags},
    sys::mman::{self, MapFlags, ProtFlags},
    time::{ClockId, clock_gettime},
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
            "work" => work(Duration::from_millis(amount.parse().unwrap())),
            "spikes" => spikes(Duration::from_millis(amount.parse().unwrap())),
            "requests" => {
                println!("{}", requests(amount.parse().unwrap()));
                continue;
            }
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

/// Uses this much CPU time.
fn work(amount: Duration) {
    let used = || Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap());
    let end = used() + amount;
    while used() < end {
        (0..2000).for_each(|step| _ = hint::black_box(step));
    }
}

/// Uses this much CPU time four times, with half a second of rest after each.
fn spikes(each: Duration) {
    for _ in 0..4 {
        work(each);
        thread::sleep(Duration::from_millis(500));
    }
}

/// Serves requests that need 3 ms of CPU time and arrive 10 ms after the last has ended. Returns the
/// microseconds from each one's arrival to its end.
fn requests(count: usize) -> String {
    let serve = |_| {
        let arrival = Instant::now() + Duration::from_millis(10);
        thread::sleep(Duration::from_millis(10));
        work(Duration::from_millis(3));
        arrival.elapsed().as_micros().to_string()
    };
    (0..count).map(serve).collect::<Vec<_>>().join(" ")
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

/// Makes a file show other contents in this mount namespace.
fn cover(target: &str, contents: &[u8]) {
    let source = format!("/tmp/cover-{}", std::process::id());
    fs::write(&source, contents).unwrap();
    mount::mount(Some(&*source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    fs::remove_file(source).unwrap();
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
        "after-reboot" => cover("/proc/sys/kernel/random/boot_id", b"another-boot\n"),
        "with-ftrace-shown-as-on" => cover("/proc/sys/kernel/ftrace_enabled", b"1\n"),
        "without-oom-control" => {
            const NAME: &[u8] = b"\0oom_control\0";
            let mut types = fs::read(cgwarden_bpf::KERNEL_BTF).unwrap();
            let at = types.windows(NAME.len()).rposition(|bytes| bytes == NAME).unwrap();
            types[at + 1] = b'z';
            cover(cgwarden_bpf::KERNEL_BTF, &types);
        }
        "in-pid-namespace" => {
            sched::unshare(CloneFlags::CLONE_NEWPID).unwrap();
            let mut first = Command::new("/bin/confine");
            first.arg("as-first-process").args(&arguments[1..]);
            panic!("the program ended with {}", first.status().unwrap());
        }
        "as-first-process" => {
            // The namespace ends when the process that has made it is killed.
            nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL).unwrap();
            crate::init::mount("proc", "/proc", "");
        }
        how => panic!("no such confinement: {how}"),
    }
    panic!("{}", Command::new(&arguments[1]).args(&arguments[2..]).exec());
}
