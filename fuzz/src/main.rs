//! Fuzzes the parsers of outside input. The first byte of an input picks the parser.
//!
//! No parser may panic, and each function below checks one more property of its parser.
#![no_main]

use cgwarden_model::{
    identity::{ContainerId, PodPath, PodUid, Target},
    setting::{Curve, File, Key, Quantity, Units},
};
use cgwarden_proto::frames::Decoder;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [parser, choice, bytes @ ..] = input else { return };
    let (choice, text) = (usize::from(*choice), String::from_utf8_lossy(bytes));
    match parser % 4 {
        0 => framing(bytes, choice + 1),
        1 => value(File::V2[choice % File::V2.len()], &text),
        2 => quantity(&text),
        _ => path(&text),
    }
});

/// The decoder gives the same messages however the bytes are split into reads.
fn framing(bytes: &[u8], piece: usize) {
    let decode = |piece| {
        let mut decoder = Decoder::default();
        let result = bytes.chunks(piece).try_for_each(|chunk| decoder.push(chunk));
        (result, std::iter::from_fn(|| decoder.pop()).collect::<Vec<_>>())
    };
    assert_eq!(decode(piece), decode(usize::MAX));
}

/// A value is written as one line, which means the same when it is parsed again.
fn value(file: File, text: &str) {
    let file = text.split_once('=').and_then(|(name, _)| File::named(name)).unwrap_or(file);
    drop((Key::from(file).read(text), file.readable(text), File::unified(text)));
    for (key, value) in [Units::Kernel, Units::Kubernetes]
        .into_iter()
        .flat_map(|units| file.parse(text, units))
        .flatten()
    {
        let printed = key.print(&value, Curve::Linear);
        assert!(!printed.contains(['\n', '\0']), "{printed:?}");
        if File::V2.contains(&file) && !printed.is_empty() {
            assert_eq!(file.parse(&printed, Units::Kernel), Ok(vec![(key, value)]), "{printed:?}");
        }
    }
}

fn quantity(text: &str) {
    let Ok(bytes) = text.parse::<Quantity>().map(|quantity| quantity.rounded_up()) else { return };
    let shown = Quantity::show_bytes(bytes);
    assert!(
        shown.starts_with('~')
            || shown.parse::<Quantity>().is_ok_and(|again| again.rounded_up() == bytes)
    );
}

/// An accepted path stays below the root, and ends in that very pod's directory.
fn path(text: &str) {
    drop((Target::parse(text), ContainerId::new(ContainerId::in_directory_name(text))));
    let uid = PodUid::new("ab-c").expect("it is a uid");
    let Ok(path) = PodPath::new(text, &uid) else { return };
    let names: Vec<String> = path.as_str().split('/').map(Into::into).collect();
    assert!(names.iter().all(|name| !matches!(name.as_str(), "" | "." | "..")), "{path:?}");
    assert_eq!(PodUid::on_path(&names), Some((uid, names.len())));
}
