//! The eBPF observer. It reads the kernel programs' records from a ring buffer and decodes them.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
    time::Duration,
};

use aya::maps::{HashMap, LpmTrie, MapData, PerCpuArray, RingBuf, lpm_trie::Key};
use aya_log::EbpfLogger;
use cgwarden_bpf::{Error, Programs};
use cgwarden_common::{self as common, CgroupId, PendingWrite, kind};
use cgwarden_model::identity::{Process, Writer};

use super::{
    backend::{BATCH, Observer},
    event::Event,
};
use crate::clock::Clock;

/// A write that has not been seen to return after this long is reported without its writer. This is
/// a little less than the time between an event and the engine's last count of lost events.
const WRITE_OVERDUE: Duration = Duration::from_millis(900);
/// After this long, no return of a write is expected any more.
const WRITE_ABANDONED: Duration = Duration::from_mins(1);

/// Observes cgroups through the kernel programs of `agent-ebpf`.
pub struct Ebpf {
    programs: Programs,
    ring: RingBuf<MapData>,
    /// The ids of the cgroups for which the programs send records.
    watched: LpmTrie<MapData, [u64; 2], u8>,
    /// The number of events that the programs had to drop, on each CPU.
    lost: PerCpuArray<MapData, u64>,
    /// The writes that a kprobe has seen begin, by thread.
    pending_writes: HashMap<MapData, u64, [u8; size_of::<PendingWrite>()]>,
    /// Pending writes that began before this time have been reported already.
    reported_until: Duration,
    /// The events for overdue writes, until the next poll.
    overdue: Vec<Event>,
    log: EbpfLogger<&'static dyn log::Log>,
}

impl Ebpf {
    pub(super) fn new(mut programs: Programs, ring: RingBuf<MapData>) -> Result<Self, Error> {
        Ok(Self {
            ring,
            watched: programs.take_map("WATCHED")?,
            lost: programs.take_map("LOST")?,
            pending_writes: programs.take_map("PENDING_WRITES")?,
            reported_until: Duration::ZERO,
            overdue: Vec::new(),
            log: programs.take_logger()?,
            programs,
        })
    }

    /// Finds the writes for which the kernel has skipped the kretprobe.
    fn collect_overdue_writes(&mut self) {
        let now = Clock::monotonic().now();
        let due = self.reported_until..now.saturating_sub(WRITE_OVERDUE);
        for (thread, bytes) in self.pending_writes.iter().flatten().collect::<Vec<_>>() {
            let PendingWrite { time, cgroup, file, .. } = bytemuck::cast(bytes);
            let began = Duration::from_nanos(time);
            if due.contains(&began) {
                let file = text(&file);
                self.overdue.push(Event::Written { cgroup, file, time: Some(began), writer: None });
            }
            if began + WRITE_ABANDONED < now {
                // The removal only fails if the program has removed the entry meanwhile.
                let _ = self.pending_writes.remove(&thread);
            }
        }
        self.reported_until = due.end;
    }
}

fn watch_key(id: CgroupId) -> Key<[u64; 2]> {
    Key::new(CgroupId::BITS, bytemuck::cast(id))
}

impl Observer for Ebpf {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.ring.as_fd(), self.log.as_fd()]
    }

    fn watch(&mut self, id: CgroupId, _: &Path) -> io::Result<()> {
        self.watched.insert(&watch_key(id), 1, 0).map_err(io::Error::other)
    }

    fn unwatch(&mut self, id: CgroupId) {
        // The entry is absent only if `watch` failed, and that error has been reported already.
        let _ = self.watched.remove(&watch_key(id));
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        self.log.flush();
        events.append(&mut self.overdue);
        for _ in 0..BATCH {
            let Some(record) = self.ring.next() else { return false };
            events.extend(decode(&record));
        }
        true
    }

    fn lost(&mut self) -> u64 {
        self.collect_overdue_writes();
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
        kind::WRITE_BEGAN => Event::WriteBegan,
        kind::REFUSED_WRITE => {
            let record: &common::Write = view(bytes)?;
            let writer_cgroup = names(&record.writer_cgroup);
            Event::WriteRefused { cgroup: record.cgroup, file: text(&record.file), writer_cgroup }
        }
        kind::VICTIM => {
            let record: &common::Victim = view(bytes)?;
            let common::Process { pid, host_pid, comm } = record.process;
            let host_pid = Some(host_pid).filter(|host_pid| *host_pid != pid);
            Event::Killed {
                incident: record.incident,
                victim: Process { pid, comm: text(&comm), rss: None, host_pid },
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
