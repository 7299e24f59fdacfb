//! A database that is full, read-only, damaged or from a later release.

use std::{fs, os::unix::fs::FileExt};

use nix::mount::{self, MntFlags, MsFlags};

use crate::harness::{Agent, Container, Cri, until, usual};

super::scenarios! {
    a_full_disk_is_loud_and_is_recovered_from,
    an_unusable_database_is_kept_and_the_runtime_is_asked_instead,
}

fn prepared() -> Agent {
    let agent = Agent::prepare("--observer inotify");
    agent.write_policy("p", "container: {unified: {pids.max: 64}}");
    crate::init::mount("tmpfs", agent.folder.join("state").to_str().unwrap(), "size=2m");
    agent
}

fn assert_enforced(app: &Container<'_>) {
    app.expect("pids.max", 64);
    app.write("pids.max", 7);
    app.expect("pids.max", 64);
}

fn a_full_disk_is_loud_and_is_recovered_from() {
    let agent = prepared();
    agent.launch(None);
    let filler = agent.folder.join("state/filler");
    fs::write(&filler, vec![0; 4 << 20]).unwrap_err();
    let app = agent.pod("web").run("app", usual());
    assert_enforced(&app);
    until("the error", || agent.log().contains("cannot write the database"));
    assert!(agent.metric("store_errors_total") > 0);

    fs::remove_file(filler).unwrap();
    assert_enforced(&app);
    agent.expect_event("warning", "the database works again");
    agent.kill();
    agent.launch(None);
    assert_enforced(&app);
    mount::umount2(&agent.folder.join("state"), MntFlags::MNT_DETACH).unwrap();
}

fn an_unusable_database_is_kept_and_the_runtime_is_asked_instead() {
    for (fault, cause) in [
        ("damaged", "it is kept as"),
        ("newer", "it has format 99"),
        ("read-only", "it is left as it is"),
    ] {
        let agent = prepared();
        let (cri, state) = (Cri::serve(&agent), agent.folder.join("state"));
        agent.launch(None);
        let app = agent.pod("web").run("app", usual());
        cri.store(&app);
        agent.terminate();
        let file = fs::File::options().write(true).open(state.join("state.db")).unwrap();
        // The log holds later copies of the header.
        let _ = fs::remove_file(state.join("state.db-wal"));
        match fault {
            "damaged" => file.write_all_at(&[b'x'; 200], 0).unwrap(),
            "newer" => file.write_all_at(&99_u32.to_be_bytes(), 60).unwrap(),
            _ => {}
        }
        drop(file);
        if fault == "read-only" {
            mount::mount(
                None::<&str>,
                &state,
                None::<&str>,
                MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY,
                None::<&str>,
            )
            .unwrap();
        }
        let before = fs::read(state.join("state.db")).unwrap();

        app.write("pids.max", 7);
        agent.launch(None);
        assert_enforced(&app);
        agent.expect_event("warning", cause);
        assert!(agent.metric("store_errors_total") > 0);
        agent.terminate();
        let mut files =
            fs::read_dir(&state).unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap());
        assert!(files.any(|bytes| bytes == before), "the {fault} file was changed");
        mount::umount2(&state, MntFlags::MNT_DETACH).unwrap();
    }
}
