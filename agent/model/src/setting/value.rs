//! The values of cgroup files, and how each is parsed, printed and compared.

use std::ops::RangeInclusive;

use super::{
    Bandwidth, BySetting, Curve, DEFAULT_PERIOD, Device, File, IdSet, Invalid, Key, Limit, Units,
    WEIGHTS,
};

/// The values of a cgroup's settings.
pub type Settings = BySetting<Value>;

/// The value of one setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    /// A single number, or `max`.
    Limit(Limit),
    /// A runtime's CPU shares, which become a weight by either [`Curve`].
    Shares(u64),
    /// A CPU quota and period.
    Bandwidth(Bandwidth),
    /// A set of CPUs or memory nodes.
    Ids(IdSet),
    /// The limits in a line of `name=limit` pairs, in the order in which the kernel prints them.
    Fields(Vec<Limit>),
    /// A keyword, such as `isolated`.
    Word(String),
}

impl Value {
    /// Creates a finite [`Self::Limit`].
    pub fn number(number: u64) -> Self {
        Self::Limit(Limit::At(number))
    }

    /// Returns the limit, if the value is one.
    pub fn limit(&self) -> Option<Limit> {
        if let Self::Limit(limit) = self { Some(*limit) } else { None }
    }

    /// Returns the bandwidth, if the value is one.
    pub fn bandwidth(&self) -> Option<Bandwidth> {
        if let Self::Bandwidth(bandwidth) = self { Some(*bandwidth) } else { None }
    }

    /// Returns the set of ids, if the value is one.
    pub fn ids(&self) -> Option<&IdSet> {
        if let Self::Ids(ids) = self { Some(ids) } else { None }
    }

    /// Returns whether this is how the kernel shows a cpuset partition of the kind `written` that it
    /// has accepted but cannot set up, as in `root invalid (reason)`.
    pub fn is_invalid_partition(&self, written: &Self) -> bool {
        let (Self::Word(shown), Self::Word(written)) = (self, written) else { return false };
        shown.strip_prefix(written).is_some_and(|rest| rest.starts_with(" invalid"))
    }

    /// Fills in the missing part of a bandwidth from `other`. Any other value is returned
    /// unchanged.
    #[must_use]
    pub fn or(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Bandwidth(given), Self::Bandwidth(other)) => Self::Bandwidth(given.or(*other)),
            _ => self.clone(),
        }
    }
}

/// The result of reading a setting from a cgroup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reading {
    /// The file has this value.
    Value(Value),
    /// The cgroup exists, but does not have the file.
    NoFile,
    /// The cgroup does not exist.
    NoDirectory,
    /// The file could not be read or parsed, for this reason.
    Failed(String),
}

impl Reading {
    /// Returns the value, if the read succeeded.
    pub fn value(&self) -> Option<&Value> {
        if let Self::Value(value) = self { Some(value) } else { None }
    }
}

/// The syntax of a file's value.
enum Form {
    /// A number or `max`.
    Limit,
    Number(RangeInclusive<u64>),
    /// Hundredths of a percent, written `12.50` or `max`.
    Percent,
    Bandwidth,
    Ids,
    Fields(&'static [&'static str]),
    Word(&'static [&'static str]),
}

impl File {
    fn form(self) -> Form {
        match self {
            Self::CpuIdle | Self::OomGroup | Self::ZswapWriteback => Form::Number(0..=1),
            Self::CpuWeight | Self::IoWeight | Self::IoBfqWeight => Form::Number(WEIGHTS),
            Self::UclampMin | Self::UclampMax => Form::Percent,
            Self::CpuMax => Form::Bandwidth,
            Self::Cpus | Self::Mems | Self::CpusExclusive => Form::Ids,
            Self::IoMax => Form::Fields(&["rbps", "wbps", "riops", "wiops"]),
            Self::IoLatency => Form::Fields(&["target"]),
            Self::RdmaMax => Form::Fields(&["hca_handle", "hca_object"]),
            Self::Partition => Form::Word(&["member", "root", "isolated"]),
            Self::IoPrioClass => {
                Form::Word(&["no-change", "promote-to-rt", "restrict-to-be", "idle", "none-to-rt"])
            }
            _ => Form::Limit,
        }
    }

    fn has_lines(self) -> bool {
        matches!(self.form(), Form::Fields(_))
            || matches!(self, Self::IoWeight | Self::IoBfqWeight | Self::MiscMax)
            || self.is_throttle()
    }

    /// Returns whether "no limit" is written to this file as -1.
    fn takes_minus_one(self) -> bool {
        matches!(
            self,
            Self::CfsQuota
                | Self::MemoryLimit
                | Self::Memsw
                | Self::HugetlbLimit(_)
                | Self::HugetlbRsvdLimit(_)
        )
    }

    fn is_throttle(self) -> bool {
        matches!(self, Self::ReadBps | Self::WriteBps | Self::ReadIops | Self::WriteIops)
    }

    /// Returns the multiple to which the kernel rounds down this file's bytes, or `None` if its
    /// value is not in bytes.
    pub fn granule(self, page_size: u64) -> Option<u64> {
        match self {
            Self::HugetlbMax(size)
            | Self::HugetlbRsvdMax(size)
            | Self::HugetlbLimit(size)
            | Self::HugetlbRsvdLimit(size) => Some(size.bytes()),
            Self::OomGroup | Self::ZswapWriteback => None,
            _ => (self.controller() == super::Controller::Memory).then_some(page_size),
        }
    }

    /// Returns whether the file's value is a number of bytes.
    pub fn holds_bytes(self) -> bool {
        self.granule(1).is_some()
    }

    /// Parses a desired value. A file with a line for each device yields one setting for each line.
    pub fn parse(self, text: &str, units: Units) -> Result<Vec<(Key, Value)>, Invalid> {
        let text = text.trim();
        if !self.has_lines() {
            return Ok(vec![(self.into(), self.parse_value(text, units)?)]);
        }
        let parse_line = |line: &str| {
            let weight = matches!(self, Self::IoWeight | Self::IoBfqWeight);
            let (name, value) = match line.split_once(char::is_whitespace) {
                Some(parts) => parts,
                None if weight => ("default", line),
                None => return Err(Invalid::new(line, "a device and its values")),
            };
            let name = match self {
                Self::RdmaMax | Self::MiscMax
                    if name.bytes().all(|byte| byte.is_ascii_graphic()) =>
                {
                    name.to_owned()
                }
                Self::RdmaMax | Self::MiscMax => {
                    return Err(Invalid::new(name, "a name in printable ASCII"));
                }
                _ if weight && name == "default" => name.to_owned(),
                _ => name.parse::<Device>()?.to_string(),
            };
            Ok((Key::with_line(self, &name), self.parse_value(value.trim(), units)?))
        };
        text.lines().map(str::trim).filter(|line| !line.is_empty()).map(parse_line).collect()
    }

    fn parse_value(self, text: &str, units: Units) -> Result<Value, Invalid> {
        match self.form() {
            Form::Limit => Limit::parse(text, units).map(Value::Limit),
            Form::Number(range) => {
                let number = match text {
                    "true" if *range.end() == 1 => Some(1),
                    "false" if *range.end() == 1 => Some(0),
                    _ => text
                        .strip_suffix(".0")
                        .unwrap_or(text)
                        .parse()
                        .ok()
                        .filter(|number| range.contains(number)),
                };
                let expected = || format!("a number from {} to {}", range.start(), range.end());
                number.map(Value::number).ok_or_else(|| Invalid::new(text, expected()))
            }
            Form::Percent => percent(text).map(Value::Limit),
            Form::Bandwidth => Bandwidth::parse(text).map(Value::Bandwidth),
            Form::Ids => text.parse().map(Value::Ids),
            Form::Fields(names) => {
                let mut limits = vec![Limit::Max; names.len()];
                for pair in text.split_whitespace() {
                    let known = pair.split_once('=').and_then(|(name, limit)| {
                        Some((names.iter().position(|known| *known == name)?, limit))
                    });
                    let expected = || format!("NAME=LIMIT, for one of {}", names.join(", "));
                    let (index, limit) = known.ok_or_else(|| Invalid::new(pair, expected()))?;
                    limits[index] = Limit::parse(limit, units)?;
                }
                Ok(Value::Fields(limits))
            }
            Form::Word(words) if words.contains(&text) => Ok(Value::Word(text.to_owned())),
            Form::Word(words) => Err(Invalid::new(text, format!("one of {}", words.join(", ")))),
        }
    }

    /// Returns whether the value `found` in the file means the same as `desired`, allowing for the
    /// rounding of the kernel and systemd.
    pub fn is_met(self, desired: &Value, found: &Value, page_size: u64) -> bool {
        match (desired, found) {
            (Value::Shares(shares), found) => {
                Curve::BOTH.iter().any(|curve| *found == Value::number(curve.weight(*shares)))
            }
            (Value::Bandwidth(desired), Value::Bandwidth(found)) => desired.is_met_by(*found),
            // Cgroup v1 keeps the quota in a file of its own.
            (Value::Bandwidth(desired), Value::Limit(quota)) => {
                desired.is_met_by(Bandwidth::new(*quota, desired.period.unwrap_or(DEFAULT_PERIOD)))
            }
            (Value::Limit(desired), Value::Limit(found)) => {
                let granule = self.granule(page_size).unwrap_or(1);
                desired.floor(granule) == found.floor(granule)
            }
            _ => desired == found,
        }
    }
}

impl Key {
    /// Extracts this setting's value from the contents of its file.
    pub fn read(&self, contents: &str) -> Result<Value, Invalid> {
        let text = match &self.line {
            None => contents.trim(),
            Some(name) => {
                let mut lines = contents.lines().filter_map(|line| line.split_once(' '));
                match lines.find(|(first, _)| *first == &**name) {
                    Some((_, rest)) => rest.trim(),
                    None => return Ok(self.default_value()),
                }
            }
        };
        match self.file.form() {
            // The kernel shows some values that it would not accept, such as a weight of 0 or "root
            // invalid (reason)".
            Form::Number(_) => Limit::parse(text, Units::Kernel).map(Value::Limit),
            Form::Word(_) => Ok(Value::Word(text.to_owned())),
            _ => self.file.parse_value(text, Units::Kernel),
        }
    }

    /// Returns the value that this setting has in a new cgroup.
    pub fn default_value(&self) -> Value {
        match (self.file, self.file.form()) {
            (
                File::CpuIdle
                | File::CpuBurst
                | File::CfsBurst
                | File::UclampMin
                | File::MemoryMin
                | File::MemoryLow
                | File::OomGroup,
                _,
            ) => Value::number(0),
            (File::ZswapWriteback, _) => Value::number(1),
            (File::CpuShares, _) => Value::number(1024),
            (File::CfsPeriod, _) => Value::number(DEFAULT_PERIOD),
            (_, Form::Number(_)) => match self.line.as_deref() {
                None | Some("default") => Value::number(100),
                Some(_) => Value::Word("default".into()),
            },
            (_, Form::Limit | Form::Percent) => Value::Limit(Limit::Max),
            (_, Form::Bandwidth) => Value::Bandwidth(Bandwidth::new(Limit::Max, DEFAULT_PERIOD)),
            (_, Form::Ids) => Value::Ids(IdSet::default()),
            (_, Form::Fields(names)) => Value::Fields(vec![Limit::Max; names.len()]),
            (_, Form::Word(words)) => Value::Word(words[0].into()),
        }
    }

    /// Formats a value for writing to the file, including the device that starts the line.
    pub fn print(&self, value: &Value, curve: Curve) -> String {
        let text = match (value, self.file.form()) {
            (Value::Limit(Limit::Max), _) if self.file.is_throttle() => "0".into(),
            (Value::Limit(Limit::Max), _) if self.file.takes_minus_one() => "-1".into(),
            (Value::Limit(Limit::At(n)), Form::Percent) => format!("{}.{:02}", n / 100, n % 100),
            (Value::Limit(limit), _) => limit.to_string(),
            (Value::Shares(shares), _) => curve.weight(*shares).to_string(),
            (Value::Bandwidth(Bandwidth { quota: Some(quota), .. }), Form::Limit) => {
                self.print(&Value::Limit(*quota), curve)
            }
            (Value::Bandwidth(bandwidth), _) => bandwidth.to_string(),
            (Value::Ids(ids), _) => ids.to_string(),
            (Value::Fields(limits), form) => {
                let names = if let Form::Fields(names) = form { names } else { &[] };
                let pairs = names.iter().zip(limits).map(|(name, limit)| format!("{name}={limit}"));
                pairs.collect::<Vec<_>>().join(" ")
            }
            (Value::Word(word), _) => word.clone(),
        };
        match &self.line {
            Some(line) => format!("{line} {text}"),
            None => text,
        }
    }
}

fn percent(text: &str) -> Result<Limit, Invalid> {
    if text == "max" {
        return Ok(Limit::Max);
    }
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    match format!("{whole}{fraction:0<2}").parse() {
        _ if fraction.len() > 2 || whole.is_empty() => None,
        // The kernel stores the percentage in 1024ths, and shows the highest step as max.
        Ok(9996..=10_000) => Some(Limit::Max),
        Ok(hundredths @ ..9996) => Some(Limit::At(hundredths)),
        _ => None,
    }
    .ok_or_else(|| Invalid::new(text, "a percentage from 0.00 to 100.00, or max"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Whether a file that shows `contents` meets every setting of `desired`.
    fn met(file: &str, desired: &str, contents: &str) -> bool {
        let file = File::named(file).unwrap();
        let settings = file.parse(desired, Units::Kernel).unwrap();
        assert!(!settings.is_empty());
        settings.iter().all(|(key, value)| file.is_met(value, &key.read(contents).unwrap(), 4096))
    }

    #[test]
    fn memory_is_rounded_to_pages_of_any_size() {
        let desired = Value::number(20_000_001);
        let shown = [(4096, 19_996_672), (16_384, 19_988_480), (65_536, 19_988_480)];
        for (page_size, found) in shown {
            let is_met = |found| File::MemoryMax.is_met(&desired, &Value::number(found), page_size);
            assert!(is_met(found) && !is_met(found - page_size) && !is_met(found + page_size));
        }
    }

    #[test]
    fn values_compare_by_meaning() {
        assert!(met("memory.max", "20000001", "19996672\n"));
        assert!(!met("memory.max", "20000001", "20000768\n"));
        assert!(met("memory.limit_in_bytes", "-1", "9223372036854771712\n"));
        assert!(met("hugetlb.2MB.max", "5M", "4194304\n"));
        assert!(!met("pids.max", "4097", "4096\n"));
        assert!(met("cpuset.cpus", "3,1,2", "1-3\n"));
        assert!(met("io.weight", "200", "default 200\n8:0 50\n"));
        assert!(met("cpu.weight", "200.0", "200\n"));
        assert!(met("cpu.uclamp.min", "12.5", "12.50\n"));
        assert!(met("cpu.uclamp.max", "100", "max\n"));
        assert!(!met(
            "cpuset.cpus.partition",
            "root",
            "root invalid (Parent is not a partition root)\n"
        ));
    }

    #[test]
    fn a_line_is_named_in_printable_text() {
        for (file, value) in [(File::MiscMax, "5"), (File::RdmaMax, "hca_handle=5")] {
            let parse = |name| file.parse(&format!("{name} {value}"), Units::Kernel);
            assert!(parse("mlx5_0").is_ok());
            for name in ["sev\0", "\u{1b}[2J", "\u{202e}"] {
                assert!(parse(name).unwrap_err().to_string().contains("printable ASCII"));
            }
        }
    }

    #[test]
    fn each_device_is_a_setting_of_its_own() {
        let desired = "8:16 rbps=2097152\n\n8:0 wiops=120\n";
        let shown = "8:0 rbps=max wbps=max riops=max wiops=120\n\
                     8:16 rbps=2097152 wbps=max riops=max wiops=max\n";
        assert_eq!(File::IoMax.parse(desired, Units::Kernel).unwrap().len(), 2);
        assert!(met("io.max", desired, shown));
        assert!(!met("io.max", desired, shown.lines().next().unwrap()));
        assert!(met("io.max", "8:32 rbps=max", shown));
    }

    #[test]
    fn shares_are_met_by_either_curve() {
        let met =
            |weight| File::CpuWeight.is_met(&Value::Shares(2000), &Value::number(weight), 4096);
        assert_eq!([77, 170, 100].map(met), [true, true, false]);
    }

    #[test]
    fn no_limit_is_written_as_each_file_takes_it() {
        let max = |key: Key| key.print(&Value::Limit(Limit::Max), Curve::Linear);
        assert_eq!(max(File::MemoryMax.into()), "max");
        assert_eq!(max(File::MemoryLimit.into()), "-1");
        assert_eq!(max(File::CfsQuota.into()), "-1");
        assert_eq!(max(Key::with_line(File::ReadBps, "8:0")), "8:0 0");
    }

    proptest! {
        #[test]
        fn whatever_parses_prints_and_reads_back(
            file in proptest::sample::select(File::V2),
            text in "([0-9]:[0-9] |default )?((rbps|wiops|target|hca_handle)=)?(max|root|[0-9]{1,20}[KG]?|[0-9]{1,2}[-,. ][0-9]{1,2})|\\PC{0,9}",
        ) {
            for (key, value) in file.parse(&text, Units::Kernel).unwrap_or_default() {
                prop_assert_eq!(key.read(&key.print(&value, Curve::Linear)), Ok(value));
            }
        }
    }
}
