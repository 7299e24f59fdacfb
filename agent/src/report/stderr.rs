//! A buffer in front of standard error, so that a log which nobody reads holds up no other thread.

use std::{
    io::{self, Write},
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

/// Lines that do not fit into this many bytes are dropped, and counted.
const MAX_BYTES: usize = 1 << 20;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The process's one buffer.
pub static LOG_BUFFER: LogBuffer = LogBuffer {
    lines: Mutex::new(Lines {
        bytes: Vec::new(),
        dropped: 0,
        has_thread: false,
        is_writing: false,
    }),
    added: Condvar::new(),
    written: Condvar::new(),
};

pub struct LogBuffer {
    lines: Mutex<Lines>,
    added: Condvar,
    written: Condvar,
}

struct Lines {
    bytes: Vec<u8>,
    dropped: u64,
    has_thread: bool,
    is_writing: bool,
}

/// The logger writes each line in one call.
impl Write for &LogBuffer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut lines = self.lines.lock();
        if lines.bytes.len() + line.len() > MAX_BYTES {
            lines.dropped += 1;
        } else {
            lines.bytes.extend_from_slice(line);
        }
        drop(lines);
        self.added.notify_one();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl LogBuffer {
    /// Starts the thread that writes the lines, unless it runs already. Until then they wait.
    pub fn spawn(&'static self) -> io::Result<()> {
        if std::mem::replace(&mut self.lines.lock().has_thread, true) {
            return Ok(());
        }
        let run = || {
            let mut reported = 0;
            loop {
                let dropped = self.write_waiting_lines();
                if dropped > reported {
                    let lines = dropped - std::mem::replace(&mut reported, dropped);
                    tracing::warn!(
                        lines,
                        "log lines were dropped, because standard error was not read"
                    );
                }
            }
        };
        thread::Builder::new().name("cgwarden-log".into()).spawn(run).map(drop)
    }

    /// Waits for lines and writes them. Returns how many have been dropped so far.
    fn write_waiting_lines(&self) -> u64 {
        let mut lines = self.lines.lock();
        lines.is_writing = false;
        self.written.notify_all();
        self.added.wait_while(&mut lines, |lines| lines.bytes.is_empty());
        lines.is_writing = true;
        let (bytes, dropped) = (std::mem::take(&mut lines.bytes), lines.dropped);
        drop(lines);
        // There is nowhere to report that the log is closed.
        let _ = io::stderr().write_all(&bytes);
        dropped
    }

    pub fn dropped_lines(&self) -> u64 {
        self.lines.lock().dropped
    }

    /// Blocks until every line is written, or for a second if nobody reads them.
    pub fn drain(&'static self) {
        if self.spawn().is_ok() {
            let is_busy = |lines: &mut Lines| lines.is_writing || !lines.bytes.is_empty();
            self.written.wait_while_for(&mut self.lines.lock(), is_busy, FLUSH_TIMEOUT);
        }
    }
}
