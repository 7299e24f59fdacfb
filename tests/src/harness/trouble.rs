//! Trouble around the agent: a disk that hangs, is full or is read-only, and a log that nobody reads.

use std::{
    fs,
    io::{self, PipeReader, PipeWriter, Write},
    iter,
    path::PathBuf,
    process::Stdio,
    sync::Mutex,
};

use nix::{
    fcntl::{self, FcntlArg},
    mount::{self, MntFlags, MsFlags},
};

use super::{Agent, wait_for};
use crate::init::shell;

static TAKEN_PARTITIONS: Mutex<Vec<u8>> = Mutex::new(Vec::new());
const PARTITIONS: [u8; 3] = [2, 3, 4];
/// The block size that mke2fs chooses for so small a partition.
const BLOCK_SIZE: usize = 1024;

/// An ext4 file system that holds one agent's state and nothing else.
pub struct StateDisk {
    folder: PathBuf,
    partition: u8,
}

impl StateDisk {
    pub fn mount(agent: &Agent) -> Self {
        let partition = wait_for("a free partition", || {
            let mut taken = TAKEN_PARTITIONS.lock().unwrap();
            let free = PARTITIONS.into_iter().find(|partition| !taken.contains(partition));
            taken.extend(free);
            free.ok_or(())
        });
        let (folder, device) = (agent.folder.join("state"), format!("/dev/nvme1n1p{partition}"));
        let path = folder.display();
        shell(&format!("mke2fs -m 0 {device}; mkdir -p {path}; mount -t ext4 {device} {path}"));
        Self { folder, partition }
    }

    /// Makes every write wait until [`Self::thaw`].
    pub fn freeze(&self) {
        shell(&format!("fsfreeze --freeze {}", self.folder.display()));
    }

    pub fn thaw(&self) {
        shell(&format!("fsfreeze --unfreeze {} || true", self.folder.display()));
    }

    /// Takes every free block. Where ext4 uses large folios, as on Linux 7.2, a large write can fail
    /// while blocks are still free, so writes of one block follow.
    pub fn fill(&self) {
        let mut filler = fs::File::create(self.folder.join("filler")).unwrap();
        for size in [1 << 20, BLOCK_SIZE] {
            let zeros = vec![0; size];
            let error = iter::repeat_with(|| filler.write_all(&zeros)).find_map(Result::err);
            assert_eq!(error.unwrap().kind(), io::ErrorKind::StorageFull);
        }
    }

    pub fn free(&self) {
        fs::remove_file(self.folder.join("filler")).unwrap();
    }

    /// The kernel only makes a disk read-only while no agent has a file on it open.
    pub fn set_read_only(&self, is_read_only: bool) {
        let mut flags = MsFlags::MS_REMOUNT;
        flags.set(MsFlags::MS_RDONLY, is_read_only);
        mount::mount(None::<&str>, &self.folder, None::<&str>, flags, None::<&str>).unwrap();
    }
}

impl Drop for StateDisk {
    fn drop(&mut self) {
        self.thaw();
        // A partition that an agent still uses stays taken.
        if mount::umount(&self.folder).is_ok() {
            TAKEN_PARTITIONS.lock().unwrap().retain(|taken| *taken != self.partition);
        } else {
            mount::umount2(&self.folder, MntFlags::MNT_DETACH).unwrap();
        }
    }
}

/// A pipe that is full, and that nobody reads.
pub struct BlockedLog {
    _reader: PipeReader,
    writer: PipeWriter,
}

impl BlockedLog {
    pub fn new() -> Self {
        let (reader, mut writer) = io::pipe().unwrap();
        let size = fcntl::fcntl(&writer, FcntlArg::F_SETPIPE_SZ(4096)).unwrap();
        writer.write_all(&vec![b'\n'; size.try_into().unwrap()]).unwrap();
        Self { _reader: reader, writer }
    }

    pub fn stderr(&self) -> Stdio {
        self.writer.try_clone().unwrap().into()
    }
}
