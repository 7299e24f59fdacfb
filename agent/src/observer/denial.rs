//! Drives the LSM program, which denies writes for `onForeignWrite: Deny`.

use std::{collections::HashMap, io};

use aya::maps::{LpmTrie, MapData, lpm_trie::Key};
use cgwarden_bpf::{Error, Programs};
use cgwarden_common::{CgroupFile, CgroupId, FILE_LEN, mark};

use super::choice::Reason;

const NOT_RUNNING: &str = "the kernel does not run BPF LSM programs; add bpf to its lsm= parameter";

/// For some cgroups, whether the processes below them may write a denied file.
pub type WriterMarks = HashMap<CgroupId, bool>;

type FileKey = [u8; size_of::<CgroupFile>()];

pub(super) struct Denial {
    files: LpmTrie<MapData, FileKey, u8>,
    marks: LpmTrie<MapData, [u64; 2], u8>,
    marked: WriterMarks,
    /// Why the program cannot be used in this run.
    problem: Option<String>,
}

impl Denial {
    /// `loaded` is the result of loading the program.
    pub fn new(programs: &mut Programs, loaded: Result<(), Error>) -> Result<Self, Error> {
        Ok(Self {
            files: programs.take_map("DENIED_FILES")?,
            marks: programs.take_map("WRITER_MARKS")?,
            marked: WriterMarks::new(),
            problem: loaded.err().map(|error| Reason::from(&error).text),
        })
    }

    pub fn set_denied(&mut self, cgroup: CgroupId, name: &str, is_denied: bool) -> io::Result<()> {
        let mut file = [0; FILE_LEN];
        file.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte);
        let key = Key::new(CgroupFile::BITS, bytemuck::cast(CgroupFile { cgroup, file }));
        if is_denied {
            return self.files.insert(&key, 1, 0).map_err(io::Error::other);
        }
        // The entry is absent only if its insertion has failed, which has been reported.
        let _ = self.files.remove(&key);
        Ok(())
    }

    /// Replaces the marks, and attaches the program if it is not. `is_running` causes an event that
    /// the program counts, and says whether it has.
    pub fn start(
        &mut self,
        programs: &mut Programs,
        marks: WriterMarks,
        is_running: impl Fn() -> bool,
    ) -> Result<(), String> {
        if let Some(problem) = &self.problem {
            return Err(problem.clone());
        }
        self.set_marks(marks).map_err(|error| Reason::from(&error).text)?;
        if programs.has_denial() {
            return Ok(());
        }
        programs.attach_denial().map_err(|error| Reason::from(&error).text)?;
        if !is_running() {
            return Err(self.problem.insert(NOT_RUNNING.into()).clone());
        }
        Ok(())
    }

    /// Nobody who may write before and afterwards is denied in between.
    fn set_marks(&mut self, marks: WriterMarks) -> Result<(), Error> {
        let key = |cgroup: &CgroupId| Key::new(CgroupId::BITS, bytemuck::cast(*cgroup));
        let mut new: Vec<_> = marks.iter().collect();
        new.retain(|(cgroup, may_write)| self.marked.get(cgroup) != Some(may_write));
        new.sort_by_key(|(_, may_write)| !**may_write);
        for (cgroup, may_write) in new {
            self.marks.insert(
                &key(cgroup),
                if *may_write { mark::ALLOW } else { mark::DENY },
                0,
            )?;
            self.marked.insert(*cgroup, *may_write);
        }
        for (cgroup, _) in self.marked.extract_if(|cgroup, _| !marks.contains_key(cgroup)) {
            self.marks.remove(&key(&cgroup))?;
        }
        self.marked = marks;
        Ok(())
    }
}
