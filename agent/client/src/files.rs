//! Reads policy files from paths.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::Duration,
};

use cgwarden_model::{
    document::{MAX_FILE_BYTES, Problem, Size},
    policy::Loaded,
};

/// The path that stands for standard input.
const STDIN: &str = "-";
/// The most YAML and JSON files that a directory may have.
const MAX_FILES: usize = 4000;
/// How long a FIFO that is named on the command line may take to get a writer.
const OPEN_TIMEOUT: Duration = Duration::from_secs(2);

/// Why [`read_all`] failed.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// The directory cannot be listed.
    #[error("cannot list {0}")]
    List(PathBuf, #[source] io::Error),
    /// The file cannot be read.
    #[error("cannot read {0}")]
    Read(PathBuf, #[source] io::Error),
}

/// Lists the YAML and JSON files in a directory, sorted by name. Hidden files are skipped, which
/// covers the `..data` entries of a mounted ConfigMap.
pub fn list(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let is_document = |path: &PathBuf| {
        let extension =
            path.extension().map(|extension| extension.to_string_lossy().to_lowercase());
        let is_hidden =
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        matches!(extension.as_deref(), Some("yaml" | "yml" | "json"))
            && !is_hidden
            && !path.is_dir()
    };
    let entries = fs::read_dir(directory)?.map(|entry| Ok(entry?.path()));
    let documents = entries.filter(|path| path.as_ref().map_or(true, is_document));
    let mut paths = documents.take(MAX_FILES + 1).collect::<io::Result<Vec<_>>>()?;
    if paths.len() > MAX_FILES {
        return Err(io::Error::other(format!("it has over {MAX_FILES} YAML and JSON files")));
    }
    paths.sort();
    Ok(paths)
}

/// Parses an opened file. A failure to open or read it becomes a problem in the result.
pub fn load(origin: &Path, opened: io::Result<impl Read>) -> Loaded {
    let origin = origin.display().to_string();
    match opened.and_then(read) {
        Ok(bytes) => Loaded::parse(&origin, &bytes),
        Err(error) => {
            Loaded::new(origin, vec![Err(Problem::new(format!("cannot read it: {error}")))])
        }
    }
}

/// Parses the files that [`list`] has found, with one result for each. Once they exceed
/// [`Size::MAX_TOTAL`] together, the rest are refused without being read.
pub fn load_listed(paths: &[PathBuf]) -> Vec<Loaded> {
    let mut total = Size::default();
    let load_one = |path: &PathBuf| {
        if total.fits_in(Size::MAX_TOTAL) {
            let loaded = load(path, open_regular(path));
            total = loaded.documents.iter().flatten().fold(total, |sum, tree| sum + tree.size());
            if total.fits_in(Size::MAX_TOTAL) {
                return loaded;
            }
        }
        Loaded::new(path.display().to_string(), vec![Err(Size::total_exceeded())])
    };
    paths.iter().map(load_one).collect()
}

/// Refuses a FIFO or a device, because opening or reading one can block for ever.
fn open_regular(path: &Path) -> io::Result<File> {
    if fs::metadata(path)?.is_file() {
        File::open(path)
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

/// Opens a file that the user has named. It may be a pipe, as with `<(helm template ...)`.
fn open_named(path: &Path) -> io::Result<File> {
    let (path, (sender, receiver)) = (path.to_owned(), mpsc::channel());
    if fs::metadata(&path)?.is_file() {
        return File::open(path);
    }
    thread::spawn(move || sender.send(File::open(path)));
    let no_writer = |_| io::Error::other("it is a FIFO that no process writes to");
    receiver.recv_timeout(OPEN_TIMEOUT).map_err(no_writer)?
}

/// Reads a file, but at most one byte more than [`MAX_FILE_BYTES`]. That is enough for the parser
/// to refuse a file that is too large.
pub fn read(file: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
}

/// Parses a file, the documents' files in a directory, or standard input if the path is `-`.
pub fn load_path(path: &Path) -> Vec<Loaded> {
    if path == Path::new(STDIN) {
        return vec![load(Path::new("(standard input)"), Ok(io::stdin()))];
    }
    if !path.is_dir() {
        return vec![load(path, open_named(path))];
    }
    match list(path) {
        Ok(paths) => load_listed(&paths),
        Err(error) => vec![load(path, Err::<File, _>(error))],
    }
}

/// Reads files, directories and standard input without parsing them. Returns each file's contents
/// by its path.
pub fn read_all(paths: &[PathBuf]) -> Result<BTreeMap<String, Vec<u8>>, ReadError> {
    let mut files = BTreeMap::new();
    for given in paths {
        for path in expand(given).map_err(|error| ReadError::List(given.clone(), error))? {
            let contents = if path == Path::new(STDIN) {
                read(io::stdin())
            } else if path == *given {
                open_named(&path).and_then(read)
            } else {
                open_regular(&path).and_then(read)
            };
            let name = path.display().to_string();
            files.insert(name, contents.map_err(|error| ReadError::Read(path, error))?);
        }
    }
    Ok(files)
}

/// Returns the files in a directory, or the path itself if it is not a directory.
fn expand(path: &Path) -> io::Result<Vec<PathBuf>> {
    if path.is_dir() { list(path) } else { Ok(vec![path.into()]) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_visible_yaml_and_json_files_are_listed() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        for name in ["b.YAML", "a.json", ".hidden.yaml", "notes.txt"] {
            fs::write(path(name), "").unwrap();
        }
        fs::create_dir(path("folder.yaml")).unwrap();
        assert_eq!(list(directory.path()).unwrap(), ["a.json", "b.YAML"].map(path));
    }
}
