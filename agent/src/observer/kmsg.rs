//! Finds OOM kills in the kernel log, by parsing the messages that `mm/oom_kill.c` prints.

use std::{
    fs::{File, OpenOptions},
    io::{self, Read, Seek, SeekFrom},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::OpenOptionsExt,
    },
};

use cgwarden_model::identity::Process;

use super::event::Event;

/// A group kill counts as finished once it has logged nothing for this many microseconds.
const GROUP_GAP: u64 = 250_000;

/// The records that the kernel logs from now on.
pub(super) struct Records(File);

/// The kernel has overwritten records before they were read.
pub(super) struct Overrun;

impl Records {
    pub(super) fn open() -> io::Result<Self> {
        let mut file =
            OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open("/dev/kmsg")?;
        file.seek(SeekFrom::End(0))?;
        Ok(Self(file))
    }

    /// Returns the next record, or `None` if there is none yet.
    pub(super) fn next(&mut self) -> Option<Result<String, Overrun>> {
        let mut record = [0; 8192];
        match self.0.read(&mut record) {
            Ok(length @ 1..) => Some(Ok(String::from_utf8_lossy(&record[..length]).into())),
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Some(Err(Overrun)),
            _ => None,
        }
    }

    /// Returns the sequence number, the microseconds and the text of one of the kernel's own records,
    /// which has the form `priority,sequence,microseconds,flags;text`.
    pub(super) fn split(record: &str) -> Option<(u64, u64, &str)> {
        let (head, text) = record.lines().next()?.split_once(';')?;
        let mut numbers = head.split(',').map(|field| field.parse::<u64>().ok());
        let (priority, id, time) = (numbers.next()??, numbers.next()??, numbers.next()??);
        // Only the kernel can use facility 0, which is priorities 0 to 7.
        (priority < 8).then_some((id, time, text))
    }
}

pub(super) struct KernelLog {
    records: Records,
    parser: Parser,
}

impl KernelLog {
    pub(super) fn open() -> io::Result<Self> {
        Ok(Self { records: Records::open()?, parser: Parser::default() })
    }

    pub(super) fn poll(&mut self, events: &mut Vec<Event>) {
        while let Some(record) = self.records.next() {
            match record {
                Ok(record) => events.extend(self.parser.parse(&record)),
                // One of the lost records may have been a kill.
                Err(Overrun) => events.push(Event::KilledSomewhere),
            }
        }
    }
}

impl AsFd for KernelLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.records.0.as_fd()
    }
}

#[derive(Default)]
struct Parser {
    incident: Option<Incident>,
}

/// One run of the OOM killer, as its `oom-kill:` summary line describes it.
///
/// The kernel rate-limits the summary but not the line for each victim, so a victim may have none.
struct Incident {
    id: u64,
    /// The pid of the process that the OOM killer chose.
    chosen: u32,
    cgroup: String,
    limited: Option<String>,
    is_numa: bool,
    /// Whether the chosen process's whole cgroup is being killed.
    is_group: bool,
    /// The time of the incident's latest line, in microseconds.
    last_line: u64,
}

impl Parser {
    fn parse(&mut self, record: &str) -> Option<Event> {
        let (id, time, text) = Records::split(record)?;
        if let Some(summary) = text.strip_prefix("oom-kill:") {
            let between = |start: &str, end: &str| {
                Some(summary.split_once(start)?.1.split_once(end)?.0.to_owned())
            };
            self.incident = Some(Incident {
                id,
                chosen: summary.rsplit_once(",pid=")?.1.split(',').next()?.parse().ok()?,
                cgroup: between(",task_memcg=", ",task=")?,
                limited: between(",oom_memcg=", ",task_memcg="),
                is_numa: ["constraint=CONSTRAINT_CPUSET,", "constraint=CONSTRAINT_MEMORY_POLICY,"]
                    .iter()
                    .any(|constraint| summary.starts_with(constraint)),
                is_group: false,
                last_line: time,
            });
            return None;
        }
        self.incident
            .take_if(|incident| incident.is_group && time > incident.last_line + GROUP_GAP);
        if let Some(group) = text.strip_prefix("Tasks in ") {
            // If the killed group is an ancestor of the chosen process's cgroup, the log does not say
            // which cgroup each victim was in. Such victims are reported without a cgroup.
            let incident = self.incident.as_mut()?;
            incident.is_group = group.starts_with(&format!("{} ", incident.cgroup));
            incident.last_line = time;
            return None;
        }
        let (pid, rest) = text.split_once(": Killed process ")?.1.split_once(" (")?;
        let victim = Process {
            pid: pid.parse().ok()?,
            comm: rest.rsplit_once(") total-vm:")?.0.to_owned(),
            rss: None,
            host_pid: None,
        };
        let Some(incident) = self
            .incident
            .as_mut()
            .filter(|incident| incident.is_group || incident.chosen == victim.pid)
        else {
            return Some(Event::KilledSomewhere);
        };
        incident.last_line = time;
        let names = |path: &str| {
            path.split('/').filter(|name| !name.is_empty()).map(str::to_owned).collect()
        };
        Some(Event::Killed {
            incident: incident.id,
            victim,
            cgroup: names(&incident.cgroup),
            limited: incident.limited.as_deref().map(names),
            is_numa: incident.is_numa,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SUMMARY: &str = "oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=c,mems_allowed=0,\
                           oom_memcg=/p,task_memcg=/p/c,task=a,pid=1,pid=70,uid=0";

    fn killed(pid: u32, comm: &str) -> String {
        format!(
            "Memory cgroup out of memory: Killed process {pid} ({comm}) total-vm:9kB, anon-rss:8kB"
        )
    }

    #[test]
    fn a_victim_is_placed_only_by_its_own_summary() {
        let mut parser = Parser::default();
        assert_eq!(parser.parse(&format!("6,5,100,-;{SUMMARY}\n")), None);
        let expected = Event::Killed {
            incident: 5,
            victim: Process { pid: 70, comm: "a,pid=1".into(), rss: None, host_pid: None },
            cgroup: vec!["p".into(), "c".into()],
            limited: Some(vec!["p".into()]),
            is_numa: false,
        };
        assert_eq!(parser.parse(&format!("3,6,101,-;{}\n", killed(70, "a,pid=1"))), Some(expected));
        assert_eq!(
            parser.parse(&format!("3,7,102,-;{}\n", killed(71, "b"))),
            Some(Event::KilledSomewhere)
        );
    }

    #[test]
    fn lines_from_user_space_are_ignored() {
        assert_eq!(Parser::default().parse(&format!("11,6,101,-;{}\n", killed(70, "a"))), None);
    }
}
