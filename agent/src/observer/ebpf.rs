//! The eBPF observer: decodes the kernel programs' records.

use std::{
    fs, io,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    path::Path,
    time::Duration,
};

use aya::{
    maps::{HashMap, Map, MapData, PerCpuArray, RingBuf},
    programs::Program,
};
use aya_log::EbpfLogger;
use cgwarden_common::{self as common, CgroupId, kind};
use cgwarden_model::identity::{Process, Writer};

use super::{
    BATCH, Event, Observer,
    programs::{Error, Hooks, attach_all},
};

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
        let (mut loaded, hooks) = attach_all(buffer, on_v1)?;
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
        attach_all(4096, on_v1).map(|(_, hooks)| hooks)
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
