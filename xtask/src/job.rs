//! What a guest is asked to do once it has booted.

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Job {
    /// Run the scenarios whose name contains the filter, and with `slow` those that take minutes too.
    Scenarios {
        slow: bool,
        filter: Option<String>,
    },
    Demo,
    Benchmark,
    /// The benchmark of what policies do for workloads.
    Outcomes,
    /// The benchmark of how long a pod takes to start, which needs a node.
    PodStarts,
    Shell,
}

impl Job {
    /// The role of the scenarios' program, and that role's arguments.
    pub fn arguments(&self) -> String {
        match self {
            Self::Scenarios { slow, filter } => {
                let flag = if *slow { " --include-ignored" } else { "" };
                format!("test{flag} {}", filter.as_deref().unwrap_or_default())
            }
            Self::Demo => "demo".into(),
            Self::Benchmark => "cgwarden-bench kernel".into(),
            Self::Outcomes => "cgwarden-bench outcomes".into(),
            Self::PodStarts => "pod-starts".into(),
            Self::Shell => "shell".into(),
        }
    }

    /// The start of the title of a step that runs this job.
    pub fn title(&self) -> String {
        match self {
            Self::Scenarios { filter: Some(filter), .. } => format!("Scenarios with `{filter}`"),
            Self::Scenarios { slow: true, .. } => "Quick and slow scenarios".into(),
            Self::Scenarios { .. } => "Scenarios".into(),
            Self::Demo => "Demo".into(),
            Self::Benchmark => "Benchmark".into(),
            Self::Outcomes => "Benchmark of the outcomes".into(),
            Self::PodStarts => "Benchmark of the pods' starts".into(),
            Self::Shell => "Shell".into(),
        }
    }

    /// Whether this job includes the slow scenario of that name.
    pub fn runs_slow_scenario(&self, name: &str) -> bool {
        match self {
            Self::Scenarios { slow: true, filter } => filter
                .as_ref()
                .is_none_or(|filter| filter.split_whitespace().any(|word| name.contains(word))),
            _ => false,
        }
    }
}
