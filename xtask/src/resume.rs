//! Remembers which parts of `cargo xtask test --all` have passed, so that the next run can skip them.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, Result};

use crate::host::{self, Run, command};

/// A file with the fingerprint of the sources in its first line, and a passed part in each other.
pub struct Journal {
    path: PathBuf,
    checkout: PathBuf,
    fingerprint: String,
    passed_earlier: Vec<String>,
    /// The sources changed during this run, so later results may belong to either version.
    is_spoiled: AtomicBool,
}

impl Journal {
    /// Opens the journal of a git checkout. One that was made for other sources starts afresh.
    pub fn open(path: PathBuf, checkout: &Path) -> Result<Self> {
        let fingerprint = fingerprint(checkout)?;
        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            other => other.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let mut lines = text.lines();
        let passed_earlier = if lines.next() == Some(&fingerprint) {
            lines.map(str::to_owned).collect()
        } else {
            fs::write(&path, format!("{fingerprint}\n"))?;
            Vec::new()
        };
        let is_spoiled = AtomicBool::new(false);
        Ok(Self { path, checkout: checkout.into(), fingerprint, passed_earlier, is_spoiled })
    }

    pub fn passed_earlier(&self, part: &str) -> bool {
        self.passed_earlier.iter().any(|passed| passed == part)
    }

    /// Notes that a part has ended. A pass is kept only if the sources have not changed in this run.
    pub fn record(&self, part: &str, passed: bool) -> Result<()> {
        if fingerprint(&self.checkout)? != self.fingerprint {
            self.is_spoiled.store(true, Ordering::Relaxed);
        }
        if passed && !self.is_spoiled.load(Ordering::Relaxed) {
            let mut file = File::options().append(true).open(&self.path)?;
            file.write_all(format!("{part}\n").as_bytes())?;
        }
        Ok(())
    }

    /// Forgets everything. After a run in which all parts passed, there is nothing to resume.
    pub fn finish(self) -> Result<()> {
        Ok(fs::remove_file(self.path)?)
    }
}

/// Hashes the compiler's version, and the name, mode and contents of each file that git does not ignore.
fn fingerprint(checkout: &Path) -> Result<String> {
    let listed = command("git ls-files -z --cached --others --exclude-standard")
        .current_dir(checkout)
        .read()?;
    let mut names: Vec<_> = listed.split_terminator('\0').collect();
    names.sort_unstable();
    let mut lines = vec![command("rustc -vV").read()?];
    for name in names {
        let path = checkout.join(name);
        // Git still lists a file that was deleted but not staged.
        if path.is_file() {
            let contents = fs::read(&path).with_context(|| format!("cannot read {name}"))?;
            let mode = path.metadata()?.permissions().mode();
            lines.push(format!("{} {mode:o} {name}", host::sha256(&contents)));
        }
    }
    Ok(host::sha256(lines.join("\0").as_bytes()))
}

#[cfg(test)]
pub mod tests {
    use tempfile::TempDir;

    use super::*;

    /// A git checkout with one staged file and an ignored `target` folder.
    pub struct Checkout(TempDir);

    impl Checkout {
        pub fn new() -> Self {
            let checkout = Self(TempDir::new().unwrap());
            fs::create_dir(checkout.0.path().join("target")).unwrap();
            checkout.write(".gitignore", "target/");
            checkout.write("main.rs", "first");
            checkout.git("init --quiet");
            checkout.git("add .");
            checkout
        }

        pub fn journal(&self) -> Journal {
            Journal::open(self.0.path().join("target/passed"), self.0.path()).unwrap()
        }

        fn write(&self, name: &str, text: &str) {
            fs::write(self.0.path().join(name), text).unwrap();
        }

        fn git(&self, arguments: &str) {
            command(&format!("git {arguments}")).current_dir(self.0.path()).run().unwrap();
        }
    }

    #[test]
    fn an_edited_added_deleted_or_renamed_file_forgets_every_pass() {
        let changes: [fn(&Checkout); 4] = [
            |checkout| checkout.write("main.rs", "second"),
            |checkout| checkout.write("untracked.rs", ""),
            |checkout| fs::remove_file(checkout.0.path().join("main.rs")).unwrap(),
            |checkout| checkout.git("mv main.rs other.rs"),
        ];
        for change in changes {
            let checkout = Checkout::new();
            checkout.journal().record("lints", true).unwrap();
            assert!(checkout.journal().passed_earlier("lints"));
            change(&checkout);
            assert!(!checkout.journal().passed_earlier("lints"));
        }
    }

    #[test]
    fn build_output_and_staging_do_not_count_as_changes() {
        let checkout = Checkout::new();
        checkout.write("new.rs", "");
        checkout.journal().record("lints", true).unwrap();
        checkout.write("target/binary", "");
        checkout.git("add new.rs");
        assert!(checkout.journal().passed_earlier("lints"));
    }

    #[test]
    fn no_pass_is_kept_once_the_sources_have_changed_during_the_run() {
        let checkout = Checkout::new();
        let journal = checkout.journal();
        journal.record("before", true).unwrap();
        checkout.write("main.rs", "second");
        journal.record("during", true).unwrap();
        checkout.write("main.rs", "first");
        journal.record("after", true).unwrap();

        let next = checkout.journal();
        let kept = ["before", "during", "after"].map(|part| next.passed_earlier(part));
        assert_eq!(kept, [true, false, false]);
    }
}
