//! Hears from the kernel when CPUs, memory, disks, swap or mounts come and go.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    thread,
    time::Duration,
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType},
};

use crate::engine::{Engine, policies};

/// Changes come in bursts, and the kernel updates the cpusets a moment after it announces a CPU.
const SETTLE: Duration = Duration::from_secs(1);
/// The netlink group to which the kernel sends its device events.
const KERNEL_EVENTS: u32 = 1;
const SUBSYSTEMS: [&[u8]; 4] =
    [b"SUBSYSTEM=cpu", b"SUBSYSTEM=memory", b"SUBSYSTEM=node", b"SUBSYSTEM=block"];

/// Starts a thread that has the machine's facts read again after each change.
pub fn follow(engine: Engine) -> io::Result<()> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let protocol = SockProtocol::NetlinkKObjectUEvent;
    let devices = socket::socket(AddressFamily::Netlink, SockType::Datagram, flags, protocol)?;
    socket::bind(devices.as_raw_fd(), &NetlinkAddr::new(0, KERNEL_EVENTS))?;
    // A kernel without swap has no such file, and one without the host's processes shows no mounts.
    let (swaps, mounts) = (File::open("/proc/swaps").ok(), File::open("/proc/1/mountinfo").ok());
    let run = move || {
        loop {
            let (swap_changed, mounts_changed) = wait(&devices, swaps.as_ref(), mounts.as_ref());
            // Mounts change with every container, and only matter for the paths of disks.
            if take_device_events(&devices)
                || swap_changed
                || mounts_changed && engine.read(|state| !state.context.node().disks.is_empty())
            {
                thread::sleep(SETTLE);
                take_device_events(&devices);
                policies::refresh_node(&engine);
            }
        }
    };
    thread::Builder::new().name("cgwarden-node".into()).spawn(run).map(drop)
}

/// Waits for any event, and returns whether the swap areas and whether the mounts have changed.
fn wait(devices: &OwnedFd, swaps: Option<&File>, mounts: Option<&File>) -> (bool, bool) {
    let socket = PollFd::new(devices.as_fd(), PollFlags::POLLIN);
    // These files signal a change as urgent data, once for each poll that finds one.
    let mut polled = [None, swaps, mounts].map(|file| {
        file.map_or(socket.clone(), |file| PollFd::new(file.as_fd(), PollFlags::POLLPRI))
    });
    // An interrupted poll reports no change.
    let _ = poll(&mut polled, PollTimeout::NONE);
    let has_changed =
        |file: &PollFd<'_>| file.revents().is_some_and(|got| got.contains(PollFlags::POLLPRI));
    (has_changed(&polled[1]), has_changed(&polled[2]))
}

/// Reads the waiting device events, and returns whether any of them can matter.
fn take_device_events(devices: &OwnedFd) -> bool {
    let (mut message, mut matters) = ([0; 4096], false);
    loop {
        match socket::recv(devices.as_raw_fd(), &mut message, MsgFlags::empty()) {
            Ok(length) => {
                let mut fields = message[..length].split(|byte| *byte == 0);
                matters |= fields.any(|field| SUBSYSTEMS.contains(&field));
            }
            // The kernel has dropped events.
            Err(Errno::ENOBUFS) => matters = true,
            Err(_) => return matters,
        }
    }
}
