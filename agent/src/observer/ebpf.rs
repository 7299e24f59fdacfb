//! The eBPF observer. It reads the kernel programs' records from a ring buffer and decodes them.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
    time::Duration,
};

use aya::maps::{HashMap, MapData, PerCpuArray, RingBuf};
use aya_log::EbpfLogger;
use cgwarden_bpf::{Error, FeatureResult, Options, ProgramResult, Programs};
use cgwarden_common::{self as common, CgroupId, kind};
use cgwarden_model::identity::{Process, Writer};

use super::{
    backend::{BATCH, Observer},
    event::Event,
};

/// Observes cgroups through the kernel programs of `agent-ebpf`.
pub struct Ebpf {
    programs: Programs,
    ring: RingBuf<MapData>,
    /// The ids of the cgroups for which the programs send records.
    watched: HashMap<MapData, [u64; 2], u8>,
    /// The number of events that the programs had to drop, on each CPU.
    lost: PerCpuArray<MapData, u64>,
    log: EbpfLogger<&'static dyn log::Log>,
}

impl Ebpf {
    /// Attaches the kernel programs, and fails unless every feature works.
    ///
    /// `buffer` is the size of the ring buffer in bytes. `on_v1` is whether the memory controller
    /// is on a cgroup v1 hierarchy. Set up logging first: the programs send diagnostics only if the
    /// log shows debug level for them at this point.
    pub fn load(buffer: u32, on_v1: bool) -> Result<Self, Error> {
        let diagnostics = log::log_enabled!(target: common::LOG_TARGET, log::Level::Debug);
        let (mut programs, features) =
            Programs::attach(Options { buffer, memory_on_v1: on_v1, diagnostics })?;
        features.into_iter().try_for_each(FeatureResult::into_result)?;
        Ok(Self {
            ring: programs.take_map("EVENTS")?,
            watched: programs.take_map("WATCHED")?,
            lost: programs.take_map("LOST")?,
            log: programs.take_logger()?,
            programs,
        })
    }

    /// Checks that the programs run. `write_nothing` makes an empty write to a cgroup file, and
    /// returns false if it cannot. Call this before anything is watched.
    pub fn self_test(&mut self, write_nothing: impl Fn() -> bool) -> Result<(), Error> {
        self_test(&mut self.ring, write_nothing)
    }

    /// Attaches the kernel programs for a moment, and returns the result for each one.
    ///
    /// It fails as a whole if the kernel's BTF lacks something that any feature needs.
    pub fn probe(
        on_v1: bool,
        write_nothing: impl Fn() -> bool,
    ) -> Result<Vec<ProgramResult>, Error> {
        let (mut programs, features) =
            Programs::attach(Options { buffer: 4096, memory_on_v1: on_v1, diagnostics: false })?;
        let mut results = Vec::new();
        for feature in features {
            results.extend(feature.programs?);
        }
        if results.iter().all(|program| program.attached.is_ok()) {
            self_test(&mut programs.take_map("EVENTS")?, write_nothing)?;
        }
        Ok(results)
    }
}

fn self_test(ring: &mut RingBuf<MapData>, write_nothing: impl Fn() -> bool) -> Result<(), Error> {
    // The kernel skips a program now and then, while a preempted run of it is under way.
    const TRIES: usize = 10;
    for _ in 0..TRIES {
        if !write_nothing() {
            return Ok(());
        }
        // Any other record is an OOM kill from before the start, which the counters show too.
        while let Some(record) = ring.next() {
            if record.starts_with(&kind::SELF_TEST.to_ne_bytes()) {
                return Ok(());
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Err(Error::NotRunning)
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
        // The entry is absent only if `watch` failed, and that error has been reported already.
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
        self.lost.get(&0, 0).map_or(0, |per_cpu| per_cpu.iter().sum())
            + self.programs.skipped_runs()
    }
}

/// Returns `None` for a record of an unknown kind or of the wrong size.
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
        kind::REFUSED_WRITE => {
            let record: &common::Write = view(bytes)?;
            let writer_cgroup = names(&record.writer_cgroup);
            Event::WriteRefused { cgroup: record.cgroup, file: text(&record.file), writer_cgroup }
        }
        kind::VICTIM => {
            let record: &common::Victim = view(bytes)?;
            Event::Killed {
                incident: record.incident,
                victim: Process {
                    pid: record.process.pid,
                    comm: text(&record.process.comm),
                    rss: None,
                },
                cgroup: names(&record.cgroup),
                limited: (record.limited.len > 0).then(|| names(&record.limited)),
                is_numa: record.is_numa == 1,
            }
        }
        kind::OOM_END => Event::KillsEnded { incident: view::<common::OomEnd>(bytes)?.incident },
        _ => return None,
    })
}

/// Converts a NUL-terminated string.
fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

/// Returns the directory names of a path from the root down. The record has the leaf first.
fn names(path: &common::Path) -> Vec<String> {
    let used = path.names.get(..path.len as usize).unwrap_or_default();
    used.rsplit(|byte| *byte == 0).filter(|name| !name.is_empty()).map(text).collect()
}
