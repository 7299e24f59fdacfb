//! The commands as a user runs them, where that needs no agent.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::{fs, path::Path, process::Command};

fn cgwarden(arguments: &[&str]) -> (i32, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_cgwarden")).args(arguments).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

fn workspace(path: &str) -> String {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path).display().to_string()
}

#[test]
fn the_example_policies_are_valid() {
    let (code, printed) = cgwarden(&["check", &workspace("deploy/policies")]);
    assert_eq!((code, printed.matches(" is valid").count()), (0, 8), "{printed}");
}

#[test]
fn the_policies_in_the_manual_are_valid() {
    for page in
        ["README.md", "docs/policies.md", "docs/rollouts.md", "docs/floors.md", "docs/fairness.md"]
    {
        let text = fs::read_to_string(workspace(page)).unwrap();
        let blocks = text
            .split("```")
            .filter_map(|block| block.strip_prefix("yaml\n"))
            .filter(|block| block.contains("kind: "));
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, blocks.collect::<Vec<_>>().join("---\n")).unwrap();
        let (code, printed) = cgwarden(&["check", file.path().to_str().unwrap()]);
        assert!(code == 0 && printed.contains(" is valid"), "{page}: {printed}");
    }
}

#[test]
fn a_finding_names_its_file_and_line_and_exits_with_1() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("web.yaml");
    fs::write(&file, "apiVersion: cgwarden.io/v1alpha1\nkind: CgroupPolicy\nmetadata: {name: web}\nspec:\n  selectr: {}\n").unwrap();
    let (file, message) =
        (file.to_str().unwrap(), "unknown field \"selectr\"; did you mean selector?");
    assert_eq!(cgwarden(&["check", file]), (1, format!("{file}:5: spec: {message}\n")));

    let (code, printed) = cgwarden(&["check", "-o", "json", folder.path().to_str().unwrap()]);
    let expected = serde_json::json!({"valid": false, "documents": [], "errors": [{"file": file, "line": 5, "field": "spec", "message": message}]});
    assert_eq!((code, serde_json::from_str::<serde_json::Value>(&printed).unwrap()), (1, expected));
}

#[test]
fn a_missing_file_or_agent_is_a_failure_and_bad_usage_is_2() {
    let folder = tempfile::tempdir().unwrap();
    let absent = folder.path().join("absent");
    let (absent, empty) = (absent.to_str().unwrap(), folder.path().to_str().unwrap());
    for (arguments, code, cause) in [
        (&["check", absent][..], 1, "No such file"),
        (&["get", "--admin-socket", absent], 1, "no agent answers"),
        (
            &["apply", "a/b", "-f", "/dev/null", "--manager", "m", "--admin-socket", absent],
            1,
            "is empty",
        ),
        (
            &["apply", "a/b", "-f", empty, "--manager", "m", "--admin-socket", absent],
            1,
            "has no YAML",
        ),
        (
            &["run", "--log-level", "warning", "--cgroup-root", absent, "--state-dir", empty],
            2,
            "is not error, warn",
        ),
        (&["check"], 2, "<PATH>"),
        (&["events", "--admin-socket", absent, "--type", "drfit"], 2, "drift"),
    ] {
        let (found, printed) = cgwarden(arguments);
        assert!(found == code && printed.contains(cause), "{arguments:?}: {found} {printed}");
    }
}

#[test]
fn a_closed_pipe_is_quiet_and_hides_no_finding() {
    for (path, code) in [("deploy/policies", 0), ("deploy/cgwarden.yaml", 1)] {
        let (_, writer) = std::io::pipe().unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_cgwarden"));
        let output = command.args(["check", &workspace(path)]).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(code), Vec::new()));
    }
}

#[test]
fn each_test_that_the_table_of_safeguards_names_exists() {
    let mut sources = String::new();
    for folder in ["tests/src/scenarios", "tests/src/node/scenarios"] {
        for file in fs::read_dir(workspace(folder)).unwrap() {
            sources += &fs::read_to_string(file.unwrap().path()).unwrap();
        }
    }
    let page = fs::read_to_string(workspace("docs/safeguards.md")).unwrap();
    let rows: Vec<_> = page.lines().filter(|line| line.starts_with('|')).collect();
    for name in
        rows.iter().flat_map(|row| row.rsplit('|').nth(1).unwrap().split('`').skip(1).step_by(2))
    {
        assert!(sources.contains(&format!("fn {name}()")), "no scenario is called {name}");
    }
    for file in cgwarden_model::setting::File::V2 {
        let is_about_it =
            |row: &&str| row.split('|').nth(1).unwrap().contains(&format!("`{file}`"));
        assert!(rows.iter().any(is_about_it), "no row is about {file}");
    }
}
