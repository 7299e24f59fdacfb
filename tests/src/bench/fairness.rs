//! A quiet namespace's repairs while another is flooded, in fair queues and in one plain queue.

use std::{fs, io::Write, time::Duration};

use serde_json::json;

use super::{
    probe::{Rival, settle},
    site::{FILES, LOUD, Site},
    table,
};

/// As many as every file can take before its repairs are slowed.
const WAVES: usize = 9 * FILES.len();

pub fn run(site: &Site<'_>) {
    let (agent, count) = (site.agent, site.containers.len());
    let queuing = json!({"queues": 1, "handSize": 1, "queueLengthLimit": 100_000});
    let fifo = json!({"type": "Limited", "limited": {"limitResponse": {"type": "Queue", "queuing": queuing}}});
    let [mut unloaded, mut fair, mut plain] = [(); 3].map(|()| Rival::new());
    let mut quiet = (0..).map(|turn| {
        &site.settings[turn % FILES.len() * count + LOUD + turn / FILES.len() % (count - LOUD)]
    });
    for is_fair in [true, false, true, false] {
        // A restart forgets the fights.
        agent.kill();
        if !is_fair {
            agent.write_object(
                "flowcontrol.apiserver.k8s.io/v1/PriorityLevelConfiguration",
                &json!({"name": "repair"}),
                &fifo,
            );
        }
        super::launch::launch(agent);
        for wave in 0..WAVES {
            let flood = &site.settings[wave % FILES.len() * count..][..LOUD];
            for (rival, flood) in
                [(&mut unloaded, &[][..]), (if is_fair { &mut fair } else { &mut plain }, flood)]
            {
                settle(agent.pid(), Duration::from_millis(10));
                // Opened first, so that the writes come faster than their repairs.
                let files: Vec<_> = flood
                    .iter()
                    .map(|setting| {
                        (
                            fs::File::options().write(true).open(&setting.path).unwrap(),
                            setting.foreign,
                        )
                    })
                    .collect();
                for (file, value) in &files {
                    (&*file).write_all(value.as_bytes()).unwrap();
                }
                rival.overwrite(quiet.next().unwrap());
                rival.finish();
            }
        }
        settle(agent.pid(), Duration::from_millis(50));
        assert_eq!(agent.metric("settings_unenforced"), 0, "back-off hid some of the load");
        if !is_fair {
            fs::remove_file(agent.policy_path("PriorityLevelConfiguration-repair")).unwrap();
        }
    }
    table::distribution(
        "Quiet namespace in a flood",
        &fair.latencies,
        ("unloaded", &unloaded.latencies),
        [None, Some(3.0)],
    );
    table::distribution(
        "The same in one FIFO queue",
        &plain.latencies,
        ("unloaded", &unloaded.latencies),
        [None, None],
    );
}
