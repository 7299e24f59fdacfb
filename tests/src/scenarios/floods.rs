//! Floods of writes, which the kernel programs merge.

use std::{
    fs::File,
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering},
    },
};

use crate::harness::{
    Agent, Container, Flood, files, has_fentry, is_preemptible, until, usual, wait_for, with_memory,
};

super::scenarios! {
    a_flood_is_merged_counted_and_repaired needs Solitude,
    the_same_with_kprobes needs Solitude,
    drift_is_found_in_a_flood_that_changes_nothing,
    writes_leave_room_for_kills_and_removals,
}

/// Writes a file in a tight loop, and counts the writes.
fn flood(app: &Container<'_>, file: &str, text: &'static str) -> (Flood, Arc<AtomicI64>) {
    let file = Arc::new(File::options().write(true).open(app.path(file)).unwrap());
    let count = Arc::new(AtomicI64::new(0));
    let counter = Arc::clone(&count);
    let write = move || {
        // The kernel refuses some of the texts, which are counted all the same.
        let _ = (&*file).write(text.as_bytes());
        counter.fetch_add(1, Ordering::Relaxed);
    };
    (Flood::start(1, write), count)
}

fn a_flood_is_merged_counted_and_repaired() {
    merge_count_and_repair("");
}

fn the_same_with_kprobes() {
    merge_count_and_repair("--observer kprobe");
}

fn merge_count_and_repair(flags: &str) {
    let agent = Agent::start(flags);
    let (loud, quiet) = (agent.pod("db").run("app", usual()), agent.pod("web").run("app", usual()));
    // A refused write shows that the counts of the containers' starts have arrived.
    loud.try_write(files().quota, "nonsense").unwrap_err();
    agent.expect_metric("observer_writes_total result=\"refused\"", 1);
    let before = agent.metric("observer_writes_total result=\"written\"");

    let (written, writes) = flood(&loud, files().quota, "7000");
    let (refused, refusals) = flood(&loud, files().memory, "nonsense");
    agent.expect_state(&loud.id, files().quota, "contested");
    let pid = quiet.overwrite(files().quota, 7000);
    quiet.expect(files().quota, 50_000);
    // With kprobes, the kernel skips the return of a write while too many others are under way.
    let uses_kprobes = !flags.is_empty() || !has_fentry();
    let can_skip = uses_kprobes || is_preemptible();
    let drift = agent.expect_event("drift", &quiet.id);
    assert!(drift["writer"]["pid"] == pid || can_skip && drift["writer"].is_null(), "{drift}");
    until("many writes", || {
        [&writes, &refusals].iter().all(|all| all.load(Ordering::Relaxed) > 5000)
    });
    drop((written, refused));

    // The flood's last write has had no record.
    loud.expect(files().quota, 50_000);
    let [writes, refusals] = [writes, refusals].map(|count| count.load(Ordering::Relaxed));
    let lost = || agent.metric("observer_lost_events_total");
    let uncounted = || before + writes + refusals + 2 - agent.metric("observer_writes_total");
    if uses_kprobes {
        // Such a write counts as lost at its thread's next one, and three threads have written.
        wait_for("every write to be counted", || {
            let missing = uncounted() - lost();
            if (0..=3).contains(&missing) { Ok(()) } else { Err(missing) }
        });
    } else if is_preemptible() {
        // The kernel skips fexit while a preempted run is under way. Each skip counts as lost, even one
        // for a write of the agent's own.
        wait_for("every write to be counted or lost", || {
            let (uncounted, lost) = (uncounted(), lost());
            if (0..=lost).contains(&uncounted) { Ok(()) } else { Err((uncounted, lost)) }
        });
    } else {
        agent.expect_metric("observer_writes_total result=\"written\"", before + writes + 1);
        agent.expect_metric("observer_writes_total result=\"refused\"", 1 + refusals);
        assert_eq!(lost(), 0);
    }
    let with_record = writes + refusals - lost() - agent.metric("observer_merged_writes_total");
    assert!(with_record < 100, "{with_record} writes have had a record");
    assert_eq!(agent.expect_event("drift", &loud.id)["writer"]["comm"], "test");
}

fn drift_is_found_in_a_flood_that_changes_nothing() {
    let agent = Agent::start("");
    let app = agent.pod("web").run("app", usual());
    let (flood, _) = flood(&app, files().quota, "50000");
    until("a back-off", || agent.metric("observer_merged_writes_total") > 1000);
    drop(flood);
    // This write is merged too, unless the machine stalls. It must not get the flood's name.
    let pid = app.overwrite(files().quota, 7000);
    app.expect(files().quota, 50_000);
    let event = agent.expect_events("drift", 1).remove(0);
    assert!(event["writer"].is_null() || event["writer"]["pid"] == pid, "{event}");
}

fn writes_leave_room_for_kills_and_removals() {
    let agent = Agent::start("--event-buffer 16Ki");
    let pod = agent.pod("db");
    let loud: Vec<_> = (0..4).map(|number| pod.run(&format!("app-{number}"), usual())).collect();
    let mut app = agent.pod("web").run("app", with_memory(4));
    agent.while_frozen(|| {
        // No two of these can be merged, and together they are twice the size of the ring.
        for (app, quota) in loud.iter().flat_map(|app| (7000..7040).map(move |quota| (app, quota)))
        {
            app.write(files().quota, quota);
            app.write(files().weight, quota);
        }
        app.order("hog 8").unwrap();
        app.exit();
    });
    assert_eq!(agent.expect_events("oom", 1)[0]["victims"][0]["comm"], "hog");
    agent.expect_metric("gc_total trigger=\"kernel\"", 1);
    until("lost writes", || agent.metric("observer_lost_events_total") > 0);
    for app in &loud {
        app.expect(files().quota, 50_000);
    }
}
