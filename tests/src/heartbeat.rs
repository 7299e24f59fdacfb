//! Tells the host that the guest is alive and what it is doing, on the third serial port.
//!
//! The host ends a guest that falls silent, or whose activity outlasts its limit. The host's side is
//! `xtask/src/watchdog.rs`.

use std::{
    fs::File, io::Write, os::unix::fs::OpenOptionsExt, sync::LazyLock, thread, time::Duration,
};

use nix::fcntl::OFlag;

const INTERVAL: Duration = Duration::from_secs(5);

/// The limit of a scenario or the demo on a bare kernel. It is well above the harness's limit for one
/// wait, because a wait that gives up says more about the cause than the watchdog can.
pub const USUAL_LIMIT: Duration = Duration::from_mins(6);
/// The same limit on a node, where everything takes longer.
pub const NODE_LIMIT: Duration = Duration::from_mins(15);
/// The limit of a scenario that only runs with `--all`.
pub const SLOW_LIMIT: Duration = Duration::from_hours(1);
pub const BENCHMARK_LIMIT: Duration = Duration::from_hours(2);

static PORT: LazyLock<File> = LazyLock::new(|| {
    File::options().write(true).custom_flags(OFlag::O_NOCTTY.bits()).open("/dev/ttyS2").unwrap()
});

/// Sends heartbeats for as long as this process lives.
pub fn start() {
    thread::spawn(|| {
        loop {
            send("alive");
            thread::sleep(INTERVAL);
        }
    });
}

/// Something that the guest is doing, until this value is dropped.
#[must_use = "the activity ends when this is dropped"]
pub struct Activity(String);

impl Activity {
    pub fn begin(name: &str, limit: Duration) -> Self {
        send(&format!("begin {} {name}", limit.as_secs()));
        Self(name.into())
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        send(&format!("end {}", self.0));
    }
}

/// The kernel does not interleave writes to a terminal, so each line goes out in one write.
fn send(line: &str) {
    (&*PORT).write_all(format!("{line}\n").as_bytes()).unwrap();
}
