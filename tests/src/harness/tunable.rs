//! Changes a sysctl or a sysfs setting for a part of a scenario.

use std::fs;

/// A setting of the whole kernel, which gets its old value back when this is dropped.
pub struct Tunable {
    path: String,
    before: String,
}

impl Tunable {
    pub fn set(path: &str, value: &str) -> Self {
        let before = fs::read_to_string(path).unwrap();
        fs::write(path, value).unwrap();
        Self { path: path.into(), before }
    }
}

impl Drop for Tunable {
    fn drop(&mut self) {
        fs::write(&self.path, &self.before).unwrap();
    }
}
