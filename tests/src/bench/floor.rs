//! The floor: the agent's kernel programs, and a bare loop from their ring buffer to the write.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::Write,
    os::{fd::AsFd, unix::fs::MetadataExt},
};

use aya::maps::{self, RingBuf, lpm_trie::Key};
use cgwarden_bpf::{Feature, Loader, Options};
use cgwarden_common::{self as common, kind};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub fn run(list: &str) {
    let options = Options { buffer: 1 << 20, memory_on_v1: false, diagnostics: false };
    let mut loader = Loader::new(options).unwrap();
    for feature in Feature::ALL {
        loader.attach(feature, feature.mechanisms()[0]).into_result().unwrap();
    }
    loader.load_denial().unwrap();
    let mut programs = loader.finish();
    println!("loaded");
    let mut ring: RingBuf<_> = programs.take_map("EVENTS").unwrap();
    let mut watched: maps::LpmTrie<_, [u64; 2], u8> = programs.take_map("WATCHED").unwrap();
    let mut cgroups = HashMap::<_, Vec<_>>::new();
    for (path, value) in super::baselines::read_list(list) {
        let Ok(directory) = fs::metadata(path.parent().unwrap()) else { continue };
        watched.insert(&Key::new(common::CgroupId::BITS, [0, directory.ino()]), 1, 0).unwrap();
        let name = [path.file_name().unwrap().as_encoded_bytes(), b"\0"].concat();
        cgroups.entry(directory.ino()).or_default().push((name, path, value));
    }
    println!("watching");
    loop {
        // SIGSTOP and SIGCONT make `poll` fail with EINTR, which is harmless here.
        let _ = poll(&mut [PollFd::new(ring.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        while let Some(record) = ring.next() {
            match u32::from_ne_bytes(*record.first_chunk().unwrap()) {
                kind::WRITE => {
                    let write = common::Write::from_record(&record).unwrap();
                    if let Some((_, path, value)) = cgroups[&write.cgroup.inode]
                        .iter()
                        .find(|(name, ..)| write.file.starts_with(name))
                    {
                        File::options()
                            .write(true)
                            .open(path)
                            .unwrap()
                            .write_all(value.as_bytes())
                            .unwrap();
                    }
                }
                kind::REMOVED => {
                    let inode = bytemuck::from_bytes::<common::Lifecycle>(&record).watched.inode;
                    cgroups.remove(&inode);
                    println!("collected");
                }
                kind::VICTIM => println!(
                    "OOM kill {}",
                    bytemuck::from_bytes::<common::Victim>(&record).incident
                ),
                _ => {}
            }
        }
    }
}
