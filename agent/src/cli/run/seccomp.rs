//! The seccomp filter, which leaves the running agent only the system calls that it uses.

use std::{collections::BTreeMap, error::Error};

#[allow(clippy::wildcard_imports, reason = "the lists name a hundred of its constants")]
use nix::libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::flags::Seccomp;

#[rustfmt::skip]
const CALLS: &[c_long] = &[
    // Files, which are those of cgroups, policies, the database and /proc.
    SYS_openat, SYS_openat2, SYS_close, SYS_read, SYS_readv, SYS_pread64, SYS_write, SYS_writev,
    SYS_pwrite64, SYS_lseek, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs,
    SYS_faccessat, SYS_faccessat2, SYS_readlinkat, SYS_getdents64, SYS_getcwd, SYS_fcntl, SYS_ioctl,
    SYS_flock, SYS_fsync, SYS_fdatasync, SYS_ftruncate, SYS_fchmod, SYS_fchmodat, SYS_fchown,
    SYS_mkdirat, SYS_unlinkat, SYS_renameat2, SYS_dup,
    // Waiting.
    SYS_futex, SYS_ppoll, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2,
    SYS_timerfd_settime, SYS_inotify_init1, SYS_inotify_add_watch, SYS_inotify_rm_watch,
    SYS_nanosleep, SYS_clock_nanosleep, SYS_sched_yield, SYS_restart_syscall,
    // Sockets. The resolver binds a netlink socket to list the node's addresses.
    SYS_connect, SYS_accept4, SYS_bind, SYS_socketpair, SYS_shutdown, SYS_sendto, SYS_sendmsg,
    SYS_sendmmsg, SYS_recvfrom, SYS_recvmsg, SYS_getsockopt, SYS_setsockopt, SYS_getsockname,
    SYS_getpeername,
    // Memory.
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise,
    // Threads, signals and the end of the process.
    SYS_clone, SYS_clone3, SYS_set_robust_list, SYS_rseq, SYS_prctl, SYS_sched_getaffinity,
    SYS_sigaltstack, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_tgkill,
    SYS_setitimer, SYS_exit, SYS_exit_group,
    // Facts.
    SYS_getpid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_uname, SYS_sysinfo,
    SYS_prlimit64, SYS_getrandom, SYS_clock_gettime, SYS_gettimeofday,
];

/// Older forms of calls in [`CALLS`], which the C library and SQLite prefer where they exist.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const CALLS_OF_ARCHITECTURE: &[c_long] = &[
    SYS_open, SYS_stat, SYS_lstat, SYS_access, SYS_readlink, SYS_chmod, SYS_mkdir, SYS_rmdir,
    SYS_unlink, SYS_rename, SYS_renameat, SYS_poll, SYS_epoll_wait, SYS_alarm, SYS_time,
];
#[cfg(target_arch = "aarch64")]
const CALLS_OF_ARCHITECTURE: &[c_long] = &[SYS_RENAMEAT];
#[cfg(target_arch = "aarch64")]
const SYS_RENAMEAT: c_long = 38;

/// These commands of `bpf` look up, update, delete and list the entries of a map, and attach a
/// program that is loaded already.
const BPF_COMMANDS: [c_int; 5] = [1, 2, 3, 4, 17];
const SOCKET_FAMILIES: [c_int; 4] = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK];

/// Installs the filter in every thread. `runs_programs` is whether the agent has to run another
/// program, which the filter would forbid.
pub fn install(mode: Seccomp, runs_programs: bool) -> Result<(), Box<dyn Error>> {
    let otherwise = match mode {
        Seccomp::Off => return Ok(()),
        _ if runs_programs => return Err("the kubeconfig names a program to run".into()),
        // The C library answers this error by trying an older call.
        Seccomp::On => SeccompAction::Errno(ENOSYS.cast_unsigned()),
        Seccomp::Kill => SeccompAction::KillProcess,
    };
    Ok(seccompiler::apply_filter_all_threads(&filter(otherwise)?)?)
}

fn filter(otherwise: SeccompAction) -> Result<BpfProgram, seccompiler::BackendError> {
    let mut rules: BTreeMap<_, _> =
        CALLS.iter().chain(CALLS_OF_ARCHITECTURE).map(|call| (*call, Vec::new())).collect();
    for (call, first_arguments) in [(SYS_bpf, &BPF_COMMANDS[..]), (SYS_socket, &SOCKET_FAMILIES)] {
        let rule = |argument: &c_int| {
            let value = argument.cast_unsigned().into();
            let is_equal =
                SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value);
            SeccompRule::new(vec![is_equal?])
        };
        rules.insert(call, first_arguments.iter().map(rule).collect::<Result<_, _>>()?);
    }
    let architecture = std::env::consts::ARCH.try_into()?;
    SeccompFilter::new(rules, otherwise, SeccompAction::Allow, architecture)?.try_into()
}

#[cfg(test)]
mod tests {
    use std::{io, process::Command, thread};

    use nix::{
        errno::Errno,
        sys::socket::{AddressFamily, SockFlag, SockType, socket},
    };

    use super::*;

    #[test]
    fn the_filter_leaves_sockets_and_threads_and_takes_programs_and_signals() {
        let filtered = || {
            let program = filter(SeccompAction::Errno(ENOSYS.cast_unsigned())).unwrap();
            seccompiler::apply_filter(&program).unwrap();
            let open = |family| socket(family, SockType::Datagram, SockFlag::empty(), None).err();
            assert_eq!(open(AddressFamily::Unix), None);
            assert_eq!(open(AddressFamily::Packet), Some(Errno::ENOSYS));
            assert_eq!(thread::spawn(|| 1).join().unwrap(), 1);
            assert_eq!(nix::sys::signal::kill(nix::unistd::getpid(), None), Err(Errno::ENOSYS));
            let error = Command::new("/bin/true").spawn().map(drop).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::Unsupported);
        };
        thread::spawn(filtered).join().unwrap();
    }
}
