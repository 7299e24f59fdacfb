//! The results, as the rows of a Markdown table.

use std::{fs, time::Duration};

/// By nearest rank.
pub fn percentile(samples: &[Duration], percent: usize) -> Duration {
    let mut sorted = samples.to_vec();
    sorted.sort();
    sorted[(sorted.len() * percent).div_ceil(100).max(1) - 1]
}

pub fn time(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ 1.0.. => format!("{seconds:.2} s"),
        seconds @ 0.1.. => format!("{:.0} ms", seconds * 1e3),
        seconds @ 0.001.. => format!("{:.1} ms", seconds * 1e3),
        seconds @ 0.000_01.. => format!("{:.0} µs", seconds * 1e6),
        seconds => format!("{:.2} µs", seconds * 1e6),
    }
}

pub fn start(what: &str) {
    describe_machine(what);
    println!("| Measure | cgwarden | Baseline | Ratio | Target | Met |\n|---|---|---|---|---|---|");
}

pub fn describe_machine(what: &str) {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap();
    let model = cpus
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "))
        .map_or("", |(_, model)| model);
    let (count, release) = (
        std::thread::available_parallelism().unwrap(),
        fs::read_to_string("/proc/sys/kernel/osrelease").unwrap(),
    );
    println!("{what}: Linux {}, {count} CPUs, {model}\n", release.trim());
}

/// With a target, and whether that is met.
pub fn row(what: &str, [ours, baseline, ratio]: [&str; 3], target: Option<(&str, bool)>) {
    let (target, met) =
        target.map_or(("", ""), |(target, is_met)| (target, if is_met { "yes" } else { "**no**" }));
    println!("| {what} | {ours} | {baseline} | {ratio} | {target} | {met} |");
}

/// `most` is the highest ratio that meets the target. One far below 1 is shown as a fraction.
pub fn compare(what: &str, ours: Duration, (name, baseline): (&str, Duration), most: Option<f64>) {
    let show = |ratio: f64, places: usize| {
        if ratio < 0.2 { format!("1/{:.0}", ratio.recip()) } else { format!("{ratio:.places$}x") }
    };
    let ratio = ours.div_duration_f64(baseline);
    let shown = if ours.is_zero() { "0".into() } else { show(ratio, 2) };
    let target = most.map(|most| {
        (show(most, usize::from(most.fract() > 0.0) + usize::from(most < 1.0)), ratio <= most)
    });
    row(
        what,
        [&time(ours), &format!("{} ({name})", time(baseline)), &shown],
        target.as_ref().map(|(text, is_met)| (text.as_str(), *is_met)),
    );
}

/// One row for the median and one for p99.
pub fn distribution(
    what: &str,
    ours: &[Duration],
    (name, baseline): (&str, &[Duration]),
    most: [Option<f64>; 2],
) {
    for (percent, most) in [50, 99].into_iter().zip(most) {
        compare(
            &format!("{what}, p{percent}"),
            percentile(ours, percent),
            (name, percentile(baseline, percent)),
            most,
        );
    }
}
