//! The eBPF observer: loads the kernel programs and decodes their records.

use std::{
    fs, io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
    time::Duration,
};

use aya::{
    Btf, EbpfLoader,
    maps::{HashMap, Map, MapData, MapError, PerCpuArray, RingBuf},
    programs::{Program, ProgramError},
};
use aya_log::EbpfLogger;
use cgwarden_common::{self as common, CgroupId, kind};
use nix::sys::resource::{self, Resource};

use super::{BATCH, Event, Observer, btf};
use crate::identity::{Process, Writer};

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
type Hooks = Vec<(&'static str, Result<(), Error>)>;

pub struct Ebpf {
    /// Dropping this detaches the programs.
    loaded: aya::Ebpf,
    ring: RingBuf<MapData>,
    watched: HashMap<MapData, [u64; 2], u8>,
    lost: PerCpuArray<MapData, u64>,
    log: EbpfLogger<&'static dyn log::Log>,
}

impl Ebpf {
    /// `buffer` is the ring's size in bytes. `on_v1` is whether the memory controller is on v1.
    pub fn load(buffer: u32, on_v1: bool) -> Result<Self, Error> {
        let (mut loaded, hooks) = Self::attach_all(buffer, on_v1)?;
        hooks.into_iter().try_for_each(|(_, attached)| attached)?;
        let mut map =
            |name| -> Result<Map, Error> { loaded.take_map(name).ok_or(Error::Incomplete(name)) };
        Ok(Self {
            ring: map("EVENTS")?.try_into()?,
            watched: map("WATCHED")?.try_into()?,
            lost: map("LOST")?.try_into()?,
            log: EbpfLogger::init(&mut loaded)?,
            loaded,
        })
    }

    /// Attaches each program for a moment, and says how that went.
    pub fn probe(on_v1: bool) -> Result<Hooks, Error> {
        Self::attach_all(4096, on_v1).map(|(_, hooks)| hooks)
    }

    fn attach_all(buffer: u32, on_v1: bool) -> Result<(aya::Ebpf, Hooks), Error> {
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

    /// The kernel skips a program while a preempted run of it is under way on the same CPU.
    fn skipped_runs(&self) -> u64 {
        let skipped = |program: &Program| {
            let info = fs::read_to_string(format!(
                "/proc/self/fdinfo/{}",
                program.fd().ok()?.as_fd().as_raw_fd()
            ))
            .ok()?;
            info.lines()
                .find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse::<u64>().ok())
        };
        self.loaded.programs().filter_map(|(_, program)| skipped(program)).sum()
    }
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

impl Observer for Ebpf {
    fn backend(&self) -> &'static str {
        "ebpf"
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.ring.as_fd(), self.log.as_fd()]
    }

    fn watch(&mut self, id: CgroupId, _: &Path) -> io::Result<()> {
        self.watched.insert(bytemuck::cast::<_, [u64; 2]>(id), 1, 0).map_err(io::Error::other)
    }

    fn unwatch(&mut self, id: CgroupId) {
        // It is absent only if `watch` failed, which was reported then.
        let _ = self.watched.remove(&bytemuck::cast(id));
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        self.log.flush();
        for _ in 0..BATCH {
            let Some(record) = self.ring.next() else { return false };
            events.extend(decode(&record));
        }
        true
    }

    fn lost(&mut self) -> u64 {
        self.lost.get(&0, 0).map_or(0, |per_cpu| per_cpu.iter().sum()) + self.skipped_runs()
    }
}

fn decode(bytes: &[u8]) -> Option<Event> {
    fn view<T: bytemuck::Pod>(bytes: &[u8]) -> Option<&T> {
        bytemuck::try_from_bytes(bytes).ok()
    }
    Some(match u32::from_ne_bytes(*bytes.first_chunk()?) {
        kind::CREATED => {
            let record: &common::Lifecycle = view(bytes)?;
            Event::Created { parent: record.watched, name: text(&record.name) }
        }
        kind::REMOVED => Event::Removed(view::<common::Lifecycle>(bytes)?.watched),
        kind::WRITE => {
            let record: &common::Write = view(bytes)?;
            let start = if record.writer_cgroup.complete == 1 { "/" } else { ".../" };
            let writer = Writer {
                pid: record.writer.pid,
                comm: text(&record.writer.comm),
                uid: record.uid,
                parent: text(&record.parent.comm),
                parent_pid: record.parent.pid,
                cgroup: start.to_owned() + &names(&record.writer_cgroup).join("/"),
            };
            let time = Some(Duration::from_nanos(record.time));
            Event::Written {
                cgroup: record.cgroup,
                file: text(&record.file),
                time,
                writer: Some(writer),
            }
        }
        kind::VICTIM => {
            let record: &common::Victim = view(bytes)?;
            Event::Killed {
                incident: record.incident,
                victim: Process { pid: record.process.pid, comm: text(&record.process.comm) },
                cgroup: names(&record.cgroup),
                limited: (record.limited.len > 0).then(|| names(&record.limited)),
            }
        }
        kind::OOM_END => Event::KillsEnded { incident: view::<common::OomEnd>(bytes)?.incident },
        _ => return None,
    })
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

/// From the root down.
fn names(path: &common::Path) -> Vec<String> {
    let used = path.names.get(..path.len as usize).unwrap_or_default();
    used.rsplit(|byte| *byte == 0).filter(|name| !name.is_empty()).map(text).collect()
}
