//! Loads and attaches the kernel programs. The benchmark's floor uses this file too.

use std::{fs, io, os::unix::fs::MetadataExt};

use aya::{
    Btf, EbpfLoader,
    maps::MapError,
    programs::{Program, ProgramError},
};
use cgwarden_common as common;
use nix::sys::resource::{self, Resource};

use super::btf;

/// Made by `cargo xtask build-ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/observer.o");

/// Each program with what it attaches to. An end is attached before its beginning.
const PROGRAMS: [(&str, &str); 7] = [
    ("cgroup_mkdir", "cgroup_mkdir"),
    ("cgroup_rmdir", "cgroup_rmdir"),
    ("cgroup_file_write", "cgroup_file_write"),
    ("oom_end", "oom_kill_process"),
    ("mark_victim", "mark_victim"),
    ("oom_kill", btf::KILL_FUNCTION),
    ("oom_begin", "oom_kill_process"),
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Fit(#[from] btf::Error),
    #[error("cannot parse the kernel's BTF")]
    Btf(#[from] aya::BtfError),
    #[error("cannot identify the agent's pid namespace")]
    Namespace(#[source] io::Error),
    #[error("cannot load the eBPF object")]
    Load(#[from] aya::EbpfError),
    #[error("cannot attach to {target}")]
    Attach { target: &'static str, source: Box<ProgramError> },
    #[error("cannot use an eBPF map")]
    Map(#[from] MapError),
    #[error("cannot read the eBPF programs' log")]
    Log(#[from] aya_log::Error),
    #[error("the eBPF object has no {0}")]
    Incomplete(&'static str),
}

/// Each program's name, and whether it could be attached.
pub type Hooks = Vec<(&'static str, Result<(), Error>)>;

/// `buffer` is the ring's size in bytes. `on_v1` is whether the memory controller is on v1.
pub fn attach_all(buffer: u32, on_v1: bool) -> Result<(aya::Ebpf, Hooks), Error> {
    let namespace = fs::metadata("/proc/self/ns/pid").map_err(Error::Namespace)?;
    let parameters = common::Parameters {
        pid_namespace_device: namespace.dev(),
        pid_namespace_inode: namespace.ino(),
        agent_pid: std::process::id(),
        ..btf::parameters(on_v1)?
    };
    // Before 5.11 maps count as locked memory. If the limit is too low, loading says so.
    let _ = resource::setrlimit(
        Resource::RLIMIT_MEMLOCK,
        resource::RLIM_INFINITY,
        resource::RLIM_INFINITY,
    );
    let mut loaded = EbpfLoader::new()
        .override_global("PARAMETERS", bytemuck::bytes_of(&parameters), true)
        .map_max_entries("EVENTS", buffer)
        .load(OBJECT)?;
    let types = Btf::from_sys_fs()?;
    let needed = PROGRAMS
        .into_iter()
        .filter(|(_, target)| *target != btf::KILL_FUNCTION || parameters.sees_kills == 1);
    let hooks = needed.map(|(name, target)| {
        let program = loaded.program_mut(name).ok_or(Error::Incomplete(name));
        (
            name,
            program.and_then(|program| {
                attach(program, target, &types)
                    .map_err(|source| Error::Attach { target, source: source.into() })
            }),
        )
    });
    let hooks = hooks.collect();
    Ok((loaded, hooks))
}

fn attach(program: &mut Program, target: &str, types: &Btf) -> Result<(), ProgramError> {
    match program {
        Program::RawTracePoint(program) => {
            program.load().and_then(|()| program.attach(target)).map(drop)
        }
        Program::FEntry(program) => {
            program.load(target, types).and_then(|()| program.attach()).map(drop)
        }
        Program::FExit(program) => {
            program.load(target, types).and_then(|()| program.attach()).map(drop)
        }
        _ => Err(ProgramError::UnexpectedProgramType),
    }
}
