//! Block devices.

use std::{fmt, str::FromStr};

use super::Invalid;

/// A block device's number, written `MAJ:MIN`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    /// The major number, which identifies the driver.
    pub major: u32,
    /// The minor number, which identifies the device within its driver.
    pub minor: u32,
}

impl FromStr for Device {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let device = text.split_once(':').and_then(|(major, minor)| {
            Some(Self { major: major.parse().ok()?, minor: minor.parse().ok()? })
        });
        device.ok_or_else(|| Invalid::new(text, "a device number such as 8:0"))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.major, self.minor)
    }
}
