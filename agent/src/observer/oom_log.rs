//! Reads what the kernel logs of the memory at an OOM kill. The cgroup's files no longer show that
//! once the victim's memory has been freed.
//!
//! The kernel logs each victim's RSS. It logs a cgroup's statistics for ten kills in 5 s at most, and
//! not when the whole node runs out of memory.

use std::{collections::VecDeque, io};

use cgwarden_model::{event::UsageAtKill, identity::Process};

use super::kmsg::Records;

const MAX_REMEMBERED: usize = 1024;

pub struct OomLog {
    records: Records,
    parser: Parser,
}

impl OomLog {
    /// Call this before the capabilities are dropped.
    pub fn open() -> io::Result<Self> {
        Ok(Self { records: Records::open()?, parser: Parser::default() })
    }

    /// Fills in the victims' RSS, and returns the usage of the cgroup whose limit was hit.
    pub fn describe(&mut self, victims: &mut [Process]) -> Option<UsageAtKill> {
        while let Some(record) = self.records.next() {
            match record {
                Ok(record) => self.parser.parse(&record),
                Err(_) => self.parser.usage = None,
            }
        }
        self.parser.describe(victims)
    }
}

#[derive(Default)]
struct Parser {
    /// The statistics since the last `memory: usage` line, until a victim's line takes them.
    usage: Option<UsageAtKill>,
    /// The newest victims, the newest last.
    victims: VecDeque<Victim>,
}

struct Victim {
    pid: u32,
    rss: u64,
    usage: Option<UsageAtKill>,
}

/// Returns the bytes of the amount in kB that follows `label`.
fn kilobytes(text: &str, label: &str) -> Option<u64> {
    text.rsplit_once(label)?.1.split_once("kB")?.0.parse::<u64>().ok()?.checked_mul(1024)
}

impl Parser {
    fn parse(&mut self, record: &str) {
        let Some((_, _, text)) = Records::split(record) else { return };
        // Older kernels log all statistics as one record, with escaped line ends.
        for line in text.split("\\x0a") {
            if line.starts_with("memory: usage ") {
                let total = kilobytes(line, "memory: usage ");
                self.usage = total.map(|total| UsageAtKill { total, ..UsageAtKill::default() });
            } else if let Some((_, victim)) = line.split_once(": Killed process ") {
                self.add_victim(victim);
            } else if let Some((usage, (name, bytes))) =
                self.usage.as_mut().zip(line.split_once(' '))
            {
                // From Linux 6.5 on, cgroup v1 logs its own names. The totals follow the cgroup's own.
                match (name, bytes.parse()) {
                    ("anon" | "total_rss", Ok(bytes)) => usage.anon = bytes,
                    ("file" | "total_cache", Ok(bytes)) => usage.cache = bytes,
                    ("shmem" | "total_shmem", Ok(bytes)) => usage.shmem = bytes,
                    _ => {}
                }
            }
        }
    }

    fn add_victim(&mut self, text: &str) {
        // The kernel counts shared memory as page cache too.
        let usage = self
            .usage
            .take()
            .map(|usage| UsageAtKill { cache: usage.cache.saturating_sub(usage.shmem), ..usage });
        let pid = text.split(' ').next().and_then(|pid| pid.parse().ok());
        let rss = ["anon-rss:", "file-rss:", "shmem-rss:"].map(|label| kilobytes(text, label));
        if let Some((pid, rss)) = pid.zip(rss.into_iter().sum()) {
            self.victims.drain(..self.victims.len().saturating_sub(MAX_REMEMBERED - 1));
            self.victims.push_back(Victim { pid, rss, usage });
        }
    }

    fn describe(&mut self, victims: &mut [Process]) -> Option<UsageAtKill> {
        let mut usage = None;
        for process in victims {
            let pid = process.host_pid.unwrap_or(process.pid);
            // A group kill logs its first victim twice, and the first line has the usage.
            for logged in self.victims.iter().rev().filter(|logged| logged.pid == pid) {
                process.rss = Some(logged.rss);
                usage = logged.usage.or(usage);
            }
            self.victims.retain(|logged| logged.pid != pid);
        }
        usage
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USAGE: &str = "memory: usage 65536kB, limit 65536kB, failcnt 37";
    const KILLED: &str = "Memory cgroup out of memory: Killed process 70 (anon-rss:1kB) total-vm:90000kB, anon-rss:40000kB, file-rss:900kB, shmem-rss:60kB, UID:0";

    fn describe(priority: u8, lines: &[&str]) -> (Option<u64>, Option<UsageAtKill>) {
        let mut parser = Parser::default();
        for line in lines {
            parser.parse(&format!("{priority},1,2,-;{line}\n"));
        }
        let mut victims = [Process { pid: 70, comm: "hog".into(), rss: None, host_pid: None }];
        let usage = parser.describe(&mut victims);
        (victims[0].rss, usage)
    }

    #[test]
    fn each_form_of_the_statistics_gives_the_same_usage() {
        let usage = UsageAtKill { total: 64 << 20, anon: 500, cache: 100, shmem: 200 };
        for statistics in [
            &["anon 500", "file 300", "shmem 200", "file_mapped 9"][..],
            &[r"anon 500\x0afile 300\x0ashmem 200\x0afile_mapped 9"],
            &["cache 0", "rss 0", "shmem 0", "total_cache 300", "total_rss 500", "total_shmem 200"],
        ] {
            let lines = [&[USAGE], statistics, &[KILLED]].concat();
            assert_eq!(describe(6, &lines), (Some(40 << 20), Some(usage)));
        }
    }

    #[test]
    fn a_kill_without_statistics_does_not_get_those_of_the_kill_before() {
        let other = KILLED.replace("process 70", "process 69");
        assert_eq!(describe(6, &[USAGE, "anon 500", &other, KILLED]), (Some(40 << 20), None));
    }

    #[test]
    fn lines_from_user_space_are_ignored() {
        assert_eq!(describe(14, &[USAGE, KILLED]), (None, None));
    }
}
