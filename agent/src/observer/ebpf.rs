//! The eBPF observer. It reads the kernel programs' ring buffer and maps.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
    time::Duration,
};

use aya::maps::{HashMap, LpmTrie, MapData, PerCpuArray, RingBuf, lpm_trie::Key};
use aya_log::EbpfLogger;
use cgwarden_bpf::{EarlierPins, Error, Programs};
use cgwarden_common::{CgroupId, PendingWrite, Series, SeriesId, Write, counter};

use super::{
    back_offs::BackOffs,
    backend::{BATCH, Denier, Observer, WriteCounts},
    denial::{Denial, WriterMarks},
    event::Event,
    handover::Handover,
    records::{decode, text},
};
use crate::clock::{Clock, Time};

/// A write that has not been seen to return after this long is reported without its writer. This is
/// a little less than the time between an event and the engine's last count of lost events.
const WRITE_OVERDUE: Duration = Duration::from_millis(900);
/// After this long, no return of a write is expected any more.
const WRITE_ABANDONED: Duration = Duration::from_mins(1);

/// The earlier programs go on recording while they are read, so a flood could hold up the start.
const TAKE_OVER_LIMIT: Duration = Duration::from_secs(2);

/// Observes cgroups through the kernel programs of `agent-ebpf`.
pub struct Ebpf {
    programs: Programs,
    ring: RingBuf<MapData>,
    /// The ids of the cgroups for which the programs send records.
    watched: LpmTrie<MapData, [u64; 2], u8>,
    /// The number of events that the programs had to drop, on each CPU.
    lost: PerCpuArray<MapData, u64>,
    counters: PerCpuArray<MapData, u64>,
    series: HashMap<MapData, [u8; size_of::<SeriesId>()], [u8; size_of::<Series>()]>,
    back_offs: BackOffs,
    /// The writes that a kprobe has seen begin, by thread.
    pending_writes: HashMap<MapData, u64, [u8; size_of::<PendingWrite>()]>,
    /// Pending writes that began before this time have been reported already.
    reported_until: Duration,
    /// The events that come from no record of this ring buffer, until the next poll.
    waiting: Vec<Event>,
    handover: Handover,
    earlier_writes: Vec<Event>,
    denial: Denial,
    log: EbpfLogger<&'static dyn log::Log>,
}

impl Ebpf {
    /// `denial` is the result of loading the LSM program.
    pub(super) fn new(
        mut programs: Programs,
        ring: RingBuf<MapData>,
        denial: Result<(), Error>,
    ) -> Result<Self, Error> {
        Ok(Self {
            ring,
            watched: programs.take_map("WATCHED")?,
            lost: programs.take_map("LOST")?,
            pending_writes: programs.take_map("PENDING_WRITES")?,
            reported_until: Duration::ZERO,
            counters: programs.take_map("COUNTERS")?,
            series: programs.take_map("SERIES")?,
            back_offs: BackOffs::default(),
            waiting: Vec::new(),
            handover: Handover::default(),
            earlier_writes: Vec::new(),
            denial: Denial::new(&mut programs, denial)?,
            log: programs.take_logger()?,
            programs,
        })
    }

    pub(super) fn programs(&mut self) -> &mut Programs {
        &mut self.programs
    }

    /// Watches what an earlier agent's programs watch, and then reads what they have recorded. In
    /// that order nothing falls between the two, and their pins can go afterwards.
    pub(super) fn take_over(&mut self, EarlierPins { mut ring, watched }: EarlierPins) {
        for key in watched.keys().flatten() {
            if self.watched.insert(&key, 1, 0).is_ok() {
                self.handover.inherit(bytemuck::cast(key.data()));
            }
        }
        let end = Clock::monotonic().now() + TAKE_OVER_LIMIT;
        while let Some(record) = ring.next()
            && Clock::monotonic().now() < end
        {
            self.waiting.extend(decode(&record).and_then(|event| self.handover.take_in(event)));
        }
        self.handover.end(Clock::monotonic().now().as_nanos().try_into().unwrap_or(u64::MAX));
    }

    /// Finds the writes for which the kernel has skipped the kretprobe.
    fn collect_overdue_writes(&mut self) {
        let now = Clock::monotonic().now();
        let due = self.reported_until..now.saturating_sub(WRITE_OVERDUE);
        for (thread, bytes) in self.pending_writes.iter().flatten().collect::<Vec<_>>() {
            let PendingWrite { time, cgroup, file, .. } = bytemuck::cast(bytes);
            let began = Duration::from_nanos(time);
            if due.contains(&began) {
                let (file, time) = (text(&file), Some(began));
                self.waiting.push(Event::Written { cgroup, file, time, writer: None, text: None });
            }
            if began + WRITE_ABANDONED < now {
                // The removal only fails if the program has removed the entry meanwhile.
                let _ = self.pending_writes.remove(&thread);
            }
        }
        self.reported_until = due.end;
    }
}

fn total(counters: &PerCpuArray<MapData, u64>, index: u32) -> u64 {
    counters.get(&index, 0).map_or(0, |per_cpu| per_cpu.iter().sum())
}

fn watch_key(id: CgroupId) -> Key<[u64; 2]> {
    Key::new(CgroupId::BITS, bytemuck::cast(id))
}

impl Observer for Ebpf {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.ring.as_fd(), self.log.as_fd()]
    }

    fn watch(&mut self, id: CgroupId, _: &Path) -> io::Result<()> {
        if let Some(writes) = self.handover.release(id) {
            self.earlier_writes.extend(writes);
            return Ok(());
        }
        self.watched.insert(&watch_key(id), 1, 0).map_err(io::Error::other)
    }

    fn unwatch(&mut self, id: CgroupId) {
        // The programs remove the entry themselves when the cgroup is removed.
        let _ = self.watched.remove(&watch_key(id));
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        self.log.flush();
        events.append(&mut self.waiting);
        for _ in 0..BATCH {
            let Some(record) = self.ring.next() else { return false };
            if Write::begins_back_off(&record)
                && let Some(write) = Write::from_record(&record)
            {
                self.back_offs.begin(&write);
            }
            events.extend(decode(&record).and_then(|event| self.handover.filter(event)));
        }
        true
    }

    fn lost(&mut self) -> u64 {
        self.collect_overdue_writes();
        total(&self.lost, 0) + self.programs.skipped_runs()
    }

    fn take_earlier_writes(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.earlier_writes)
    }

    fn merged_due(&self) -> Option<Time> {
        self.back_offs.next_look()
    }

    fn collect_merged(&mut self, events: &mut Vec<Event>) {
        let look_up = |id| self.series.get(&bytemuck::cast(id), 0).ok().map(bytemuck::cast);
        self.back_offs.collect(look_up, Clock::monotonic().now(), events);
    }

    fn write_counts(&self) -> Option<WriteCounts> {
        let [written, refused, denied, merged] =
            [counter::WRITTEN, counter::REFUSED, counter::DENIED, counter::MERGED]
                .map(|index| total(&self.counters, index));
        Some(WriteCounts { written, refused, denied, merged })
    }

    fn denier(&mut self) -> Option<&mut dyn Denier> {
        Some(self)
    }
}

impl Denier for Ebpf {
    fn set_denied(&mut self, cgroup: CgroupId, file: &str, is_denied: bool) -> io::Result<()> {
        self.denial.set_denied(cgroup, file, is_denied)
    }

    fn start(&mut self, marks: WriterMarks, write: &dyn Fn() -> bool) -> Result<(), String> {
        let seen = || total(&self.counters, counter::OWN_WRITES);
        self.denial.start(&mut self.programs, marks, || {
            let before = seen();
            write() && seen() > before
        })
    }

    fn stop(&mut self) {
        self.programs.detach_denial();
    }
}
