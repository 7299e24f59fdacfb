//! Rounding and huge pages follow the node's page sizes.

use std::fs;

use crate::harness::{Agent, MI, files, is_v2, page_size, usual};

super::scenarios! {
    amounts_are_rounded_to_the_nodes_pages,
    each_huge_page_size_of_the_node_has_its_limit,
}

fn amounts_are_rounded_to_the_nodes_pages() {
    let page = page_size();
    // This is a multiple of 4 KiB, and of no larger page size.
    let limit = 48 * MI + 12_288;
    let agent = Agent::with_policy(&format!("container: {{memory: {{max: {limit}, high: 77%}}}}"));
    let app = agent.pod("web").run("app", usual());
    assert_eq!(app.read(files().memory), (limit / page * page).to_string());
    agent.expect_state(&app.id, files().memory, "enforced");
    if is_v2() {
        assert_eq!(app.read("memory.high"), (64 * MI * 77 / 100 / page * page).to_string());
        agent.expect_state(&app.id, "memory.high", "enforced");
    }
    // The least change is drift, and the kernel's own rounding is not.
    app.overwrite(files().memory, limit / page * page - page);
    app.expect(files().memory, limit / page * page);
    app.assert_drift_count(1);
}

fn each_huge_page_size_of_the_node_has_its_limit() {
    let folders = fs::read_dir("/sys/kernel/mm/hugepages").unwrap();
    let kibibytes = folders.map(|folder| {
        let name = folder.unwrap().file_name().into_string().unwrap();
        name.trim_start_matches("hugepages-").trim_end_matches("kB").parse::<i64>().unwrap()
    });
    let name = |size: i64| match size {
        ..1024 => format!("{size}KB"),
        1024..0x10_0000 => format!("{}MB", size >> 10),
        _ => format!("{}GB", size >> 20),
    };
    let sizes: Vec<_> = kibibytes.map(|size| (name(size), size << 10)).collect();
    assert!(!sizes.is_empty());
    let limits: Vec<_> =
        sizes.iter().map(|(name, bytes)| format!("{name}: {}", bytes * 5 / 2)).collect();
    let agent =
        Agent::with_policy(&format!("container: {{hugetlb: {{8MB: 8Mi, {}}}}}", limits.join(", ")));
    let app = agent.pod("web").run("app", usual());
    for (name, bytes) in sizes {
        let file = files().huge.replace("2MB", &name);
        app.expect(&file, 2 * bytes);
        agent.expect_state(&app.id, &file, "enforced");
    }
    // Neither architecture has huge pages of this size.
    agent.expect_state(&app.id, &files().huge.replace("2MB", "8MB"), "unsupported");
    app.assert_drift_count(0);
}
