//! Decodes the kernel programs' records.

use std::time::Duration;

use cgwarden_common::{self as common, kind};
use cgwarden_model::identity::{Process, Writer};

use super::event::Event;

/// Returns `None` for a record of an unknown kind or of the wrong size.
pub(super) fn decode(bytes: &[u8]) -> Option<Event> {
    fn view<T: bytemuck::Pod>(bytes: &[u8]) -> Option<&T> {
        bytemuck::try_from_bytes(bytes).ok()
    }
    Some(match u32::from_ne_bytes(*bytes.first_chunk()?) {
        kind::CREATED => {
            let record: &common::Lifecycle = view(bytes)?;
            Event::Created { parent: record.watched, name: text(&record.name) }
        }
        kind::REMOVED => Event::Removed(view::<common::Lifecycle>(bytes)?.watched),
        kind::WRITE | kind::REFUSED_WRITE | kind::DENIED_WRITE => {
            write_event(&common::Write::from_record(bytes)?)
        }
        kind::WRITE_BEGAN => Event::WriteBegan,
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

pub(super) fn write_event(record: &common::Write) -> Event {
    let (cgroup, file) = (record.cgroup, text(&record.file));
    if record.kind == kind::REFUSED_WRITE {
        return Event::WriteRefused { cgroup, file, writer_cgroup: names(&record.writer_cgroup) };
    }
    let writer = Some(Writer {
        pid: record.writer.pid,
        comm: text(&record.writer.comm),
        uid: record.uid,
        parent: text(&record.parent.comm),
        parent_pid: record.parent.pid,
        cgroup: path(&record.writer_cgroup),
    });
    if record.kind == kind::DENIED_WRITE {
        return Event::WriteDenied { cgroup, file, writer, count: 1 };
    }
    let time = Some(Duration::from_nanos(record.time));
    let text = Some(text(&record.text)).filter(|text| !text.is_empty());
    Event::Written { cgroup, file, time, writer, text }
}

/// Converts a NUL-terminated string.
pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

/// Returns the directory names of a path from the root down. The record has the leaf first.
fn names(path: &common::Path) -> Vec<String> {
    raw_names(path).map(text).collect()
}

fn path(path: &common::Path) -> String {
    let mut bytes = Vec::with_capacity(path.len as usize + 4);
    bytes.extend_from_slice(if path.complete == 1 { b"" } else { b"..." });
    for name in raw_names(path) {
        bytes.push(b'/');
        bytes.extend_from_slice(name);
    }
    if path.len == 0 {
        bytes.push(b'/');
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

fn raw_names(path: &common::Path) -> impl Iterator<Item = &[u8]> {
    let used = path.names.get(..path.len as usize).unwrap_or_default();
    used.rsplit(|byte| *byte == 0).filter(|name| !name.is_empty())
}
