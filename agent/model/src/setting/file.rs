//! The cgroup files that the agent may write. It never writes a file that is not listed here.

use std::fmt;

use super::{Invalid, PageSize, nearest, quote};

/// A cgroup controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Controller {
    /// Limits and protects memory and swap.
    Memory,
    /// Distributes and limits CPU time.
    Cpu,
    /// Restricts a cgroup to certain CPUs and memory nodes.
    Cpuset,
    /// Limits huge pages.
    Hugetlb,
    /// Distributes and limits block I/O.
    Io,
    /// Limits the number of processes.
    Pids,
    /// Limits RDMA resources.
    Rdma,
    /// Limits other scalar resources, such as the ids of encrypted virtual machines.
    Misc,
}

impl Controller {
    /// Every controller. Memory comes first, because directories are looked up in its hierarchy.
    pub const ALL: [Self; 8] = [
        Self::Memory,
        Self::Cpu,
        Self::Cpuset,
        Self::Hugetlb,
        Self::Io,
        Self::Pids,
        Self::Rdma,
        Self::Misc,
    ];

    /// Returns the controller's name in the options of a cgroup v1 mount.
    pub fn v1_name(self) -> &'static str {
        if self == Self::Io { "blkio" } else { self.name() }
    }

    /// Returns the controller's name in cgroup v2.
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Cpu => "cpu",
            Self::Cpuset => "cpuset",
            Self::Hugetlb => "hugetlb",
            Self::Io => "io",
            Self::Pids => "pids",
            Self::Rdma => "rdma",
            Self::Misc => "misc",
        }
    }
}

/// Declares [`File`] from one table, so that a variant cannot lack a name or a controller.
macro_rules! files {
    (
        v2 { $($v2:ident $v2_name:literal $v2_controller:ident,)* }
        v1 { $($v1:ident $v1_name:literal $v1_controller:ident,)* }
        hugetlb { $($huge:ident $suffix:literal,)* }
    ) => {
        /// A cgroup file that stores a setting. A file sorts after the files that it depends on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum File {
            $(#[doc = concat!("The cgroup v2 file `", $v2_name, "`.")] $v2,)*
            $(#[doc = concat!("The cgroup v1 file `", $v1_name, "`.")] $v1,)*
            $(#[doc = concat!("The file `hugetlb.SIZE.", $suffix, "`.")] $huge(PageSize),)*
        }

        impl File {
            /// The cgroup v2 files, except those with a page size in their name.
            pub const V2: &[Self] = &[$(Self::$v2,)*];

            /// Looks up a cgroup v1 or v2 file by its name.
            pub fn named(name: &str) -> Option<Self> {
                match name {
                    $($v2_name => Some(Self::$v2),)*
                    $($v1_name => Some(Self::$v1),)*
                    _ => {
                        let (size, suffix) = name.strip_prefix("hugetlb.")?.split_once('.')?;
                        let size = size.parse().ok()?;
                        match suffix {
                            $($suffix => Some(Self::$huge(size)),)*
                            _ => None,
                        }
                    }
                }
            }

            /// Returns the controller that provides the file.
            pub fn controller(self) -> Controller {
                match self {
                    $(Self::$v2 => Controller::$v2_controller,)*
                    $(Self::$v1 => Controller::$v1_controller,)*
                    $(Self::$huge(_))|* => Controller::Hugetlb,
                }
            }
        }

        impl fmt::Display for File {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$v2 => f.write_str($v2_name),)*
                    $(Self::$v1 => f.write_str($v1_name),)*
                    $(Self::$huge(size) => write!(f, "hugetlb.{size}.{}", $suffix),)*
                }
            }
        }
    };
}

// The order of the rows matters: a file must come after those that its value depends on. Each file
// also needs its syntax and its default in `value.rs`.
files! {
    v2 {
        CpuIdle "cpu.idle" Cpu,
        CpuWeight "cpu.weight" Cpu,
        CpuMax "cpu.max" Cpu,
        CpuBurst "cpu.max.burst" Cpu,
        UclampMin "cpu.uclamp.min" Cpu,
        UclampMax "cpu.uclamp.max" Cpu,
        Cpus "cpuset.cpus" Cpuset,
        Mems "cpuset.mems" Cpuset,
        CpusExclusive "cpuset.cpus.exclusive" Cpuset,
        Partition "cpuset.cpus.partition" Cpuset,
        MemoryMin "memory.min" Memory,
        MemoryLow "memory.low" Memory,
        MemoryHigh "memory.high" Memory,
        MemoryMax "memory.max" Memory,
        SwapHigh "memory.swap.high" Memory,
        SwapMax "memory.swap.max" Memory,
        ZswapMax "memory.zswap.max" Memory,
        ZswapWriteback "memory.zswap.writeback" Memory,
        OomGroup "memory.oom.group" Memory,
        IoMax "io.max" Io,
        IoWeight "io.weight" Io,
        IoBfqWeight "io.bfq.weight" Io,
        IoLatency "io.latency" Io,
        IoPrioClass "io.prio.class" Io,
        PidsMax "pids.max" Pids,
        RdmaMax "rdma.max" Rdma,
        MiscMax "misc.max" Misc,
    }
    v1 {
        CpuShares "cpu.shares" Cpu,
        CfsPeriod "cpu.cfs_period_us" Cpu,
        CfsQuota "cpu.cfs_quota_us" Cpu,
        CfsBurst "cpu.cfs_burst_us" Cpu,
        MemoryLimit "memory.limit_in_bytes" Memory,
        Memsw "memory.memsw.limit_in_bytes" Memory,
        ReadBps "blkio.throttle.read_bps_device" Io,
        WriteBps "blkio.throttle.write_bps_device" Io,
        ReadIops "blkio.throttle.read_iops_device" Io,
        WriteIops "blkio.throttle.write_iops_device" Io,
    }
    hugetlb {
        HugetlbMax "max",
        HugetlbRsvdMax "rsvd.max",
        HugetlbLimit "limit_in_bytes",
        HugetlbRsvdLimit "rsvd.limit_in_bytes",
    }
}

impl File {
    /// Looks up the cgroup v2 file that a `unified` key names. The error explains why any other
    /// name is not allowed.
    pub fn unified(name: &str) -> Result<Self, Invalid> {
        let why = match Self::named(name) {
            Some(file @ (Self::HugetlbMax(_) | Self::HugetlbRsvdMax(_))) => return Ok(file),
            Some(file) if Self::V2.contains(&file) => return Ok(file),
            Some(_) => "is a cgroup v1 file; use the v2 name, which is translated on v1".into(),
            None if name.contains('/') => "is a path; only a file's name is allowed".into(),
            None if name.starts_with("cgroup.") => {
                "controls the cgroup itself; only controllers' settings are allowed".into()
            }
            None if [".reclaim", ".pressure", ".peak"].iter().any(|end| name.ends_with(end)) => {
                "is an action, not a setting".into()
            }
            None if name.starts_with("hugetlb.") => {
                "is not a known setting; huge page limits look like hugetlb.2MB.max".into()
            }
            None => {
                let known = nearest(name, Self::V2.iter().map(Self::to_string));
                format!("is not a known setting; did you mean {}?", known.unwrap_or_default())
            }
        };
        Err(Invalid(format!("{} {why}", quote(name))))
    }

    /// Returns the file whose value changes with a write to the file of this name.
    pub fn written_through(name: &str) -> Option<Self> {
        if name == "cpu.weight.nice" { Some(Self::CpuWeight) } else { Self::named(name) }
    }

    /// Returns every name for which [`Self::written_through`] gives this file.
    pub fn names_that_write(self) -> impl Iterator<Item = String> {
        let alias = if self == Self::CpuWeight { Some("cpu.weight.nice".into()) } else { None };
        [self.to_string()].into_iter().chain(alias)
    }

    /// Returns whether the file limits huge page reservations, which some kernels do not support.
    pub fn is_reservation(self) -> bool {
        matches!(self, Self::HugetlbRsvdMax(_) | Self::HugetlbRsvdLimit(_))
    }

    /// Returns whether the file holds one of the limits that kubelet gives to a pod as a whole.
    pub fn is_limit(self) -> bool {
        matches!(
            self,
            Self::CpuMax
                | Self::CfsQuota
                | Self::MemoryMax
                | Self::MemoryLimit
                | Self::SwapMax
                | Self::PidsMax
                | Self::HugetlbMax(_)
                | Self::HugetlbLimit(_)
        )
    }

    /// Returns whether the file is `cpu.idle`, or holds the CPU burst on either cgroup version.
    pub fn is_idle_or_burst(self) -> bool {
        matches!(self, Self::CpuIdle | Self::CpuBurst | Self::CfsBurst)
    }

    /// For a file that holds the CPU quota, returns the file that holds the burst.
    pub fn burst(self) -> Option<Self> {
        match self {
            Self::CpuMax => Some(Self::CpuBurst),
            Self::CfsQuota => Some(Self::CfsBurst),
            _ => None,
        }
    }

    /// Returns whether kubelet rewrites this file in a pod's cgroup during an in-place resize.
    pub fn is_resized_by_kubelet(self) -> bool {
        matches!(self, Self::CpuWeight | Self::CpuMax | Self::MemoryMax)
    }

    /// Returns whether a typed field of the runtime's requests sets this file.
    pub fn is_in_requests(self) -> bool {
        self.is_resized_by_kubelet()
            || matches!(
                self,
                Self::Cpus
                    | Self::Mems
                    | Self::CpuShares
                    | Self::CfsQuota
                    | Self::CfsPeriod
                    | Self::MemoryLimit
            )
    }

    /// Returns the files that a write to this file can depend on or change.
    pub fn companions(self) -> &'static [Self] {
        match self {
            Self::CpuIdle => &[Self::CpuWeight, Self::CpuShares],
            Self::CpuWeight | Self::CpuShares => &[Self::CpuIdle],
            Self::CpuMax | Self::CpuBurst => &[Self::CpuMax, Self::CpuBurst],
            Self::CfsPeriod | Self::CfsQuota | Self::CfsBurst => {
                &[Self::CfsPeriod, Self::CfsQuota, Self::CfsBurst]
            }
            Self::MemoryLimit | Self::Memsw => &[Self::MemoryLimit, Self::Memsw],
            _ => &[],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_round_trip() {
        let huge = File::HugetlbRsvdMax("1GB".parse().unwrap());
        for file in File::V2.iter().copied().chain([huge]) {
            assert_eq!(File::unified(&file.to_string()), Ok(file));
        }
    }

    #[test]
    fn misused_unified_keys_are_refused_with_their_cause() {
        for (key, cause) in [
            ("../x", "is a path"),
            ("hugetlb.2MB.max/../../cgroup.procs", "is a path"),
            ("cgroup.procs", "controls the cgroup itself"),
            ("cgroup.kill", "controls the cgroup itself"),
            ("memory.reclaim", "is an action"),
            ("memory.limit_in_bytes", "v1 file"),
            ("memory.hihg", "did you mean memory.high?"),
            ("hugetlb.2Mi.max", "hugetlb.2MB.max"),
            ("", "not a known setting"),
        ] {
            let error = File::unified(key).unwrap_err().to_string();
            assert!(error.contains(cause), "{key}: {error}");
        }
    }
}
