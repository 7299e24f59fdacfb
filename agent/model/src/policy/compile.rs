//! Compiles a document into a [`Policy`], and reports all of its problems together.

use super::{
    Policy, Rule,
    allow_overrides::AllowOverrides,
    amount::Amount,
    boost::Boost,
    cgroup_policy::Rules,
    manifest::check_name,
    notes,
    parse::{bandwidth, burst, check_io_limit, rules_for},
    slips,
    spec::{Document, Inject, Io, Section, Text},
};
use crate::{
    document::Checker,
    identity::Level,
    setting::{Device, File, Invalid, Key, Limit, PageSize, Units, Value},
};

impl Policy {
    pub(super) fn compile(checker: &mut Checker<'_>) -> Option<Self> {
        let Document { metadata, spec, .. } = checker.read()?;
        slips::check(checker);
        let policy = checker.within("spec", |checker| {
            match &spec.selector {
                Some(selector) => checker.within("selector", |checker| selector.check(checker)),
                None => checker.refuse("selector", "is required; {} selects every pod"),
            }
            checker.within("inject", |checker| check_inject(&spec.inject, checker));
            for (index, name) in spec.transition_rules.iter().enumerate() {
                checker.within("transitionRules", |checker| {
                    checker.take(index, check_name(name, 253))
                });
            }
            Self {
                name: metadata.name.into(),
                priority: spec.priority,
                mode: spec.mode,
                on_failure: spec.failure_policy,
                on_shrink: spec.on_shrink,
                on_stall: spec.on_stall,
                on_foreign_write: spec.on_foreign_write,
                with_pod: spec.with_pod,
                boost: spec.boost.and_then(|fields| {
                    checker.within("boost", |checker| Boost::compile(&fields, checker))
                }),
                selector: spec.selector.unwrap_or_default(),
                container: checker.within("container", |checker| {
                    compile_section(&spec.container, Level::Container(()), checker)
                }),
                pod: checker
                    .within("pod", |checker| compile_section(&spec.pod, Level::Pod, checker)),
                oom_score_adj: spec.container.oom_score_adj,
                inject: spec.inject,
                gates: spec.transition_rules.into_iter().collect(),
                annotatable: checker
                    .within("allowAnnotations", |checker| files(&spec.allow_annotations, checker)),
                allow_overrides: spec.allow_overrides.and_then(|fields| {
                    checker.within("allowOverrides", |checker| {
                        AllowOverrides::compile(&fields, checker)
                    })
                }),
                immutable: checker.within("immutable", |checker| files(&spec.immutable, checker)),
            }
        });
        Some(policy)
    }
}

fn files(names: &[String], checker: &mut Checker<'_>) -> Vec<File> {
    names
        .iter()
        .enumerate()
        .filter_map(|(index, name)| checker.take(index, File::unified(name)))
        .collect()
}

/// Refuses the names and values that would make a runtime fail to create the container.
fn check_inject(inject: &Inject, checker: &mut Checker<'_>) {
    for (field, entries) in [
        ("env", &inject.env),
        ("annotations", &inject.annotations),
        ("podLabels", &inject.pod_labels),
        ("podAnnotations", &inject.pod_annotations),
    ] {
        checker.within(field, |checker| {
            for (name, value) in entries {
                if name.is_empty()
                    || name.starts_with('-')
                    || name.contains(|c: char| c == '=' || !c.is_ascii_graphic())
                {
                    checker.refuse(
                        name,
                        "a name is printable ASCII with no space, no = and no leading -",
                    );
                } else if value.contains('\0') || name.len() + value.len() > 4096 {
                    checker
                        .refuse(name, "a name and its value hold at most 4096 bytes, and no NUL");
                } else if field != "env" && name.starts_with("io.kubernetes.") {
                    checker.refuse(name, "io.kubernetes. names belong to kubelet and the runtime");
                }
            }
        });
    }
}

fn compile_section(section: &Section, level: Level<()>, checker: &mut Checker<'_>) -> Rules {
    let Section { cpu, cpuset, memory, hugetlb, oom_score_adj, io, unified } = section;
    let parse = |file, text: &Text| rules_for(file, &text.0, cpuset.r#override);
    let text = |file, text: &Option<Text>| text.as_ref().map(|text| parse(file, text));
    let flag = |file, flag: Option<bool>| flag.map(|flag| parse(file, &Text(flag.to_string())));
    let (bandwidth_field, bandwidth) = bandwidth(cpu);
    let typed = [
        ("cpu", "weight", text(File::CpuWeight, &cpu.weight)),
        ("cpu", bandwidth_field, bandwidth),
        ("cpu", "burst", cpu.burst.as_ref().map(|text| burst(&text.0))),
        ("cpu", "idle", flag(File::CpuIdle, cpu.idle)),
        ("cpuset", "cpus", text(File::Cpus, &cpuset.cpus)),
        ("cpuset", "mems", text(File::Mems, &cpuset.mems)),
        ("memory", "min", text(File::MemoryMin, &memory.min)),
        ("memory", "low", text(File::MemoryLow, &memory.low)),
        ("memory", "high", text(File::MemoryHigh, &memory.high)),
        ("memory", "max", text(File::MemoryMax, &memory.max)),
        ("memory", "swap", text(File::SwapMax, &memory.swap)),
        ("memory", "oomGroup", flag(File::OomGroup, memory.oom_group)),
    ];
    let typed =
        typed.into_iter().filter_map(|(group, field, parsed)| Some((group, field, parsed?)));
    let hugetlb = hugetlb.iter().map(|(size, text)| {
        (
            "hugetlb",
            size.as_str(),
            PageSize::parse_loosely(size).and_then(|size| parse(File::HugetlbMax(size), text)),
        )
    });
    let unified = unified.iter().map(|(name, text)| {
        ("unified", name.as_str(), File::unified(name).and_then(|file| parse(file, text)))
    });

    let (mut rules, mut fields) = (Rules::default(), Vec::new());
    for (group, field, parsed) in typed.chain(hugetlb).chain(unified) {
        fields.extend(parsed.iter().flatten().map(|(key, _)| (group, field, key.clone())));
        let added = parsed.and_then(|parsed| {
            parsed.into_iter().try_for_each(|(key, rule)| add(&mut rules, key, rule, level))
        });
        checker.within(group, |checker| checker.take(field, added));
    }
    for (group, field, key) in fields {
        if let Some(note) = notes::on_rule(&key, &rules.files) {
            checker.within(group, |checker| checker.note(field, note));
        }
    }
    for (index, entry) in io.iter().enumerate() {
        checker.item("io", index, |checker| add_io(&mut rules, entry, checker));
        if let Some(note) = rules.io.get(&entry.device).and_then(notes::on_io) {
            checker.within("io", |checker| checker.note(index, note));
        }
    }
    if let Some(score) = oom_score_adj {
        match level {
            Level::Pod => checker.refuse("oomScoreAdj", "is only for containers"),
            Level::Container(()) if *score == -1000 => checker.note(
                "oomScoreAdj",
                "the kernel never kills such a process, so at its memory limit the container hangs and is not restarted; -999 avoids that",
            ),
            Level::Container(()) if (-999..=1000).contains(score) => {}
            Level::Container(()) => checker.refuse("oomScoreAdj", "must be from -1000 to 1000"),
        }
    }
    rules
}

fn add(rules: &mut Rules, key: Key, rule: Rule, level: Level<()>) -> Result<(), Invalid> {
    match level {
        Level::Pod => check_pod_rule(&key, &rule)?,
        Level::Container(()) => {}
    }
    if rules.files.contains_key(&key) {
        return Err(Invalid(format!("{key} is set twice")));
    }
    rules.files.insert(key, rule);
    Ok(())
}

/// Refuses the rules that only make sense for a container.
fn check_pod_rule(key: &Key, rule: &Rule) -> Result<(), Invalid> {
    if key.file.is_resized_by_kubelet() {
        return Err(Invalid(format!(
            "a pod's {key} belongs to kubelet, which resizes it; set it under container"
        )));
    }
    if matches!(rule, Rule::Amount(Amount::Share { .. }) | Rule::Burst(Amount::Share { .. })) {
        return Err(Invalid("a pod's settings take no percentages".into()));
    }
    Ok(())
}

fn add_io(rules: &mut Rules, entry: &Io, checker: &mut Checker<'_>) {
    let Io { device, rbps, wbps, riops, wiops } = entry;
    if !device.starts_with('/') && device.parse::<Device>().is_err() {
        checker.refuse("device", Invalid::new(device, "an absolute path or MAJ:MIN"));
    }
    let limits = [("rbps", rbps), ("wbps", wbps), ("riops", riops), ("wiops", wiops)].map(
        |(field, text)| {
            let limit = text.as_ref().map_or(Ok(Limit::Max), |text| {
                Limit::parse(text.0.trim(), Units::Kubernetes).and_then(check_io_limit)
            });
            checker.take(field, limit).unwrap_or(Limit::Max)
        },
    );
    if rules.io.insert(device.clone(), Value::Fields(limits.into())).is_some() {
        checker.refuse("device", "is listed twice");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::document::parse;

    fn problems(text: &str) -> Vec<String> {
        let tree = parse(text.as_bytes()).remove(0).unwrap();
        crate::policy::Object::compile(&tree)
            .unwrap_err()
            .iter()
            .map(|problem| problem.in_file("p.yaml"))
            .collect()
    }

    const HEAD: &str =
        "apiVersion: cgwarden.io/v1alpha1\nkind: CgroupPolicy\nmetadata: {name: web}\nspec:\n";

    #[test]
    fn an_unknown_field_names_the_line_and_the_nearest_known_one() {
        let text = format!("{HEAD}  selector: {{}}\n  container:\n    memory:\n      hihg: 80%\n");
        assert_eq!(
            problems(&text),
            ["p.yaml:8: spec.container.memory: unknown field \"hihg\"; did you mean high?"]
        );
    }

    #[test]
    fn all_bad_values_are_reported_together() {
        let text = format!(
            "{HEAD}  container:\n    memory:\n      max: 512m\n    io:\n    - device: sda\n"
        );
        assert_eq!(
            problems(&text),
            [
                "p.yaml:4: spec.selector: is required; {} selects every pod",
                "p.yaml:7: spec.container.memory.max: \"512m\" means 512 thousandths; did you mean 512Mi?",
                "p.yaml:9: spec.container.io[0].device: \"sda\" is not an absolute path or MAJ:MIN",
            ]
        );
    }

    #[test]
    fn each_bad_value_of_a_boost_names_its_field_and_line() {
        let text = format!("{HEAD}  selector: {{}}\n  boost:\n    cpu: 50%\n    timeout: 1h\n");
        assert_eq!(
            problems(&text),
            [
                "p.yaml:7: spec.boost.cpu: must be above 100%, because it is the whole limit during the boost",
                "p.yaml:8: spec.boost.timeout: \"1h\" is not a duration such as 90s, of at most 15m",
            ]
        );
    }

    #[test]
    fn each_mistake_names_its_cause() {
        for (spec, cause) in [
            ("boost: {timeout: 1m}", "cpu"),
            ("boost: {cpu: 0}", "must be above 0"),
            ("boost: {cpu: 2Gi}", "a number of CPUs"),
            ("boost: {cpu: max, timeout: 0s}", "a duration"),
            ("boost: {cpu: max, timeout: 90}", "a duration"),
            ("boost: {cpu: max, until: Redy}", "Ready"),
            ("onStall: Kill", "Lift"),
            ("onForeignWrite: Block", "Deny"),
            ("withPod: maybe", "true"),
            ("container: {memory: {max: 90% of max}}", "a share of itself"),
            ("container: {cpu: {limit: 90% of max}}", "a share of itself"),
            ("priority: high", "expected a whole number"),
            ("priority: 1.0.0", "expected a whole number"),
            ("selector: {matchLabels: {app: 'web, db'}}", "a label's name or value"),
            ("selector: {nodeLabels: {pool: 'a b'}}", "a label's name or value"),
            ("container: {unified: {io.max: '8:0 rbps=0'}}", "below 2"),
            ("mode: audit", "not one of Enforce, Audit"),
            ("selector: {namespaces: shop}", "expected a list"),
            ("selector: {percent: 101}", "from 0 to 100"),
            ("selector: {matchExpressions: [{key: a, operator: In}]}", "In needs values"),
            ("container: {cpu: {weight: 0}}", "from 1 to 10000"),
            ("container: {cpu: {limit: 0}}", "above 0"),
            ("container: {cpu: {limit: 1Gi}}", "number of CPUs"),
            ("container: {cpu: {period: 100}}", "duration such as 100ms"),
            ("container: {cpu: {period: 2s}}", "from 1ms to 1s"),
            ("container: {cpuset: {cpus: ''}}", "needs a value"),
            ("container: {memory: {high: 80% of node}}", "percentage"),
            ("container: {hugetlb: {3MB: 0}}", "huge page size"),
            ("container: {oomScoreAdj: 1001}", "-1000 to 1000"),
            ("container: {io: [{device: '8:0', rbps: 0}]}", "below 2"),
            ("container: {unified: {cgroup.kill: 1}}", "controls the cgroup itself"),
            ("container: {unified: {cpu.max: 999}}", "below 1000"),
            ("container: {memory: {high: 1Gi}, unified: {memory.high: 1Gi}}", "set twice"),
            ("pod: {memory: {max: 1Gi}}", "belongs to kubelet"),
            ("pod: {unified: {cpu.weight: 5}}", "belongs to kubelet"),
            ("pod: {memory: {high: 50%}}", "no percentages"),
            ("inject: {env: {A=B: c}}", "no ="),
            ("inject: {podLabels: {io.kubernetes.pod.uid: x}}", "belong to kubelet"),
        ] {
            let problems = Policy::example("p", spec).unwrap_err();
            assert!(problems[0].message.contains(cause), "{spec}: {problems:?}");
        }
    }

    #[test]
    fn numbers_and_strings_are_alike() {
        let bare = "priority: 10, container: {cpu: {weight: 200, idle: true}, cpuset: {mems: 0}}, inject: {env: {GOGC: 80}}";
        let quoted = "priority: '10', container: {cpu: {weight: '200', idle: 'true'}, cpuset: {mems: '0'}}, inject: {env: {GOGC: '80'}}, pod: null";
        assert_eq!(Policy::example("p", bare).unwrap(), Policy::example("p", quoted).unwrap());
    }
}
