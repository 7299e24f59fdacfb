//! The clocks and counters by which the subjects are watched from outside.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs::File,
    io::{Read, Seek, SeekFrom, Write},
    os::{fd::AsFd, unix::fs::FileExt},
    path::Path,
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor},
    time::{ClockId, clock_gettime},
    unistd::Pid,
};

use super::site::Setting;
use crate::harness::{counter, until};

const PATIENCE: Duration = Duration::from_mins(2);

/// The clock that the kernel programs use.
pub fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap().into()
}

pub fn since(start: Duration) -> Duration {
    now().saturating_sub(start)
}

/// Sleeps until one of the files that it watches is written.
struct Watch(Inotify);

impl Watch {
    fn new() -> Self {
        Self(Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap())
    }

    fn add(&self, path: &Path) -> WatchDescriptor {
        self.0.add_watch(path, AddWatchFlags::IN_MODIFY).unwrap()
    }

    /// With the time at which it woke.
    fn wait(&self, timeout: Duration) -> (Duration, Vec<InotifyEvent>) {
        poll(
            &mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)],
            PollTimeout::try_from(timeout).unwrap(),
        )
        .unwrap();
        (now(), self.0.read_events().unwrap_or_default())
    }
}

/// Overwrites settings, and times their return.
pub struct Rival<'a> {
    watch: Watch,
    pending: HashMap<(WatchDescriptor, Option<OsString>), (&'a Setting, File, Duration)>,
    pub latencies: Vec<Duration>,
}

impl<'a> Rival<'a> {
    pub fn new() -> Self {
        Self { watch: Watch::new(), pending: HashMap::new(), latencies: Vec::new() }
    }

    /// The clock starts just before the write.
    pub fn overwrite(&mut self, setting: &'a Setting) {
        let key = (
            self.watch.add(setting.path.parent().unwrap()),
            setting.path.file_name().map(Into::into),
        );
        let file = File::options().read(true).write(true).open(&setting.path).unwrap();
        let (_, file, started) =
            self.pending.entry(key).insert_entry((setting, file, Duration::ZERO)).into_mut();
        *started = now();
        file.write_all(setting.foreign.as_bytes()).unwrap();
    }

    /// Collects restorations for at most this long. The clock stops when a read shows the value.
    pub fn collect(&mut self, time: Duration) {
        let end = now() + time;
        while !self.pending.is_empty() && now() < end {
            for event in self.watch.wait(end.saturating_sub(now())).1 {
                let key = (event.wd, event.name);
                let Some((setting, file, started)) = self.pending.get(&key) else { continue };
                // Our own write shows here too.
                let mut found = [0; 64];
                let length = file.read_at(&mut found, 0).unwrap();
                if found[..length].trim_ascii() == setting.wanted.as_bytes() {
                    self.latencies.push(since(*started));
                    self.pending.remove(&key);
                }
            }
        }
    }

    pub fn finish(&mut self) {
        self.collect(PATIENCE);
        assert!(self.pending.is_empty(), "a value was not restored");
    }

    /// Call this while the subject is stopped. Returns when the last file was written again.
    pub fn count_writes(&mut self, resume: impl FnOnce() + Send) -> Duration {
        while !self.watch.wait(Duration::ZERO).1.is_empty() {}
        let (started, mut last) = (now(), Duration::ZERO);
        std::thread::scope(|scope| {
            scope.spawn(resume);
            while !self.pending.is_empty() {
                let (time, events) = self.watch.wait(PATIENCE);
                assert!(!events.is_empty(), "a value was not restored");
                for event in events {
                    self.pending.remove(&(event.wd, event.name));
                }
                last = time;
                // Fewer wake-ups leave more of the machine to the subject.
                std::thread::sleep(Duration::from_millis(if self.pending.len() > 50 {
                    5
                } else {
                    0
                }));
            }
        });
        last.saturating_sub(started)
    }
}

/// The lines that are added to a log.
pub struct Tail {
    watch: Watch,
    file: File,
    unread: String,
}

impl Tail {
    pub fn new(path: &Path) -> Self {
        let mut file = File::options().read(true).append(true).create(true).open(path).unwrap();
        file.seek(SeekFrom::End(0)).unwrap();
        let watch = Watch::new();
        watch.add(path);
        Self { watch, file, unread: String::new() }
    }

    /// When the next line with this text came, and what follows the text in it.
    pub fn next(&mut self, text: &str) -> (Duration, String) {
        let mut time = now();
        loop {
            if let Some((rest, unread)) =
                self.unread.split_once(text).and_then(|(_, after)| after.split_once('\n'))
            {
                let rest = rest.trim().to_owned();
                self.unread = unread.into();
                return (time, rest);
            }
            let (woke, events) = self.watch.wait(PATIENCE);
            assert!(!events.is_empty(), "no line said {text}");
            time = woke;
            self.file.read_to_string(&mut self.unread).unwrap();
        }
    }
}

pub fn wake_ups(pid: u32) -> u64 {
    counter(pid, "task/status", "voluntary_ctxt_switches:")
}

pub fn cpu_time(pid: u32) -> Duration {
    let clock = nix::time::clock_getcpuclockid(Pid::from_raw(pid.cast_signed())).unwrap();
    clock_gettime(clock).unwrap().into()
}

/// Waits until a process has used no CPU time for a while.
pub fn settle(pid: u32, quiet: Duration) {
    let mut last = Duration::MAX;
    until("a process to be idle", || {
        std::thread::sleep(quiet);
        std::mem::replace(&mut last, cpu_time(pid)) == last
    });
}
