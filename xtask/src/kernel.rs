//! The Debian kernels that guests boot.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::{
    arch::Arch,
    debian::{self, Suite, download},
    host::{self, Run, command},
    image,
};

/// The drivers of the disks and their file system, each after those that it needs.
const DISK_MODULES: [&str; 9] = [
    "nvme-keyring",
    "nvme-auth",
    "nvme-core",
    "nvme",
    "crc16",
    "crc32c_generic",
    "mbcache",
    "jbd2",
    "ext4",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kernel {
    #[value(name = "5.10")]
    V5_10,
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
    /// With pages of 16 KiB, for arm64
    #[value(name = "6.12-16k")]
    V6_12With16kPages,
    #[value(name = "7.2")]
    V7_2,
}

impl Kernel {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    pub fn suite(self) -> &'static str {
        match self {
            Self::V5_10 => "bullseye",
            Self::V6_1 => "bookworm",
            Self::V6_12 | Self::V6_12With16kPages => "trixie",
            Self::V7_2 => "forky",
        }
    }

    /// Unpacks the package with the image. Debian's cloud kernels have BTF, huge pages and `NVMe` built in.
    pub fn unpack(self, suite: &Suite) -> Result<PathBuf> {
        let latest = match self {
            Self::V6_12With16kPages => "linux-image-arm64-16k".into(),
            _ => format!("linux-image-cloud-{}", suite.arch.name()),
        };
        let image = suite
            .dependency(&latest, "linux-image-")?
            .with_context(|| format!("the suite has no {latest}"))?;
        suite.unpack(&suite.dependency(&image, "linux-binary-")?.unwrap_or(image))
    }

    pub fn image(self, arch: Arch) -> Result<PathBuf> {
        let name = self.name();
        download(&format!("vmlinuz-{name}"), (self.suite(), arch), |suite| {
            let image = debian::find(&self.unpack(suite)?, "vmlinuz")?;
            // The version is in the file's name or in its folder's.
            let version = format!("{}.", name.trim_end_matches("-16k"));
            if !image.to_string_lossy().split(['/', '-']).any(|part| part.starts_with(&version)) {
                host::announce(&format!("Debian has moved on from {name}, to {}", image.display()));
            }
            Ok(image)
        })
    }

    /// Returns an archive of the modules that a guest has to load in the order of their names, if it needs any.
    pub fn modules(self) -> Result<Option<PathBuf>> {
        if self != Self::V6_12With16kPages {
            return Ok(None);
        }
        let pack = |suite: &Suite| {
            host::install(&["xz-utils"])?;
            let root = self.unpack(suite)?;
            let (folder, archive) = (root.join("chosen"), root.join("modules.tar"));
            fs::create_dir(&folder)?;
            for (index, name) in DISK_MODULES.iter().enumerate() {
                let copy = folder.join(format!("{index}-{name}.ko.xz"));
                fs::copy(debian::find(&root, &format!("{name}.ko"))?, &copy)?;
                command("xz --decompress").arg(copy).run()?;
            }
            image::tar(&folder, &archive)?;
            Ok(archive)
        };
        download(&format!("modules-{}", self.name()), (self.suite(), Arch::Arm64), pack).map(Some)
    }
}
