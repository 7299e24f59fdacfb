//! Reads BTF, as the kernel's `Documentation/bpf/btf.rst` defines it.
//!
//! No existing crate fits: aya keeps the members of a type private, and btf-rs is under the LGPL,
//! which does not suit a static binary.

const MAGIC: u16 = 0xeb9f;
/// The deepest nesting of unnamed members or aliases that is followed. It bounds a cycle in bad input.
const MAX_DEPTH: usize = 32;

const POINTER: u32 = 2;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;
const FUNCTION: u32 = 12;
const PROTOTYPE: u32 = 13;

type Word = [u8; 4];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("it does not start as BTF does")]
    Magic,
    #[error("it is cut short")]
    Short,
    #[error("it has a type of the unknown kind {0}")]
    Kind(u32),
}

/// The record of one type. Its first three words are the name, the kind with the number of items,
/// and the size or the target type. The items, such as a struct's members, follow.
#[derive(Clone, Copy)]
struct Type<'a>(&'a [Word]);

impl<'a> Type<'a> {
    const HEAD: usize = 3;

    /// Returns the record at the start of `words`.
    fn first(words: &'a [Word]) -> Result<Self, Malformed> {
        let head = Self(words.get(..Self::HEAD).ok_or(Malformed::Short)?);
        let count = (head.word(1) & 0xff_ffff) as usize;
        let tail = match head.kind() {
            2 | 7..=12 | 16 | 18 => 0,
            1 | 14 | 17 => 1,
            3 => 3,
            6 | 13 => 2 * count,
            4 | 5 | 15 | 19 => 3 * count,
            kind => return Err(Malformed::Kind(kind)),
        };
        words.get(..Self::HEAD + tail).map(Self).ok_or(Malformed::Short)
    }

    fn word(self, index: usize) -> u32 {
        u32::from_ne_bytes(self.0[index])
    }

    fn kind(self) -> u32 {
        (self.word(1) >> 24) & 0x7f
    }

    fn items<const WORDS: usize>(self) -> impl Iterator<Item = [u32; WORDS]> {
        self.0[Self::HEAD..].as_chunks::<WORDS>().0.iter().map(|item| item.map(u32::from_ne_bytes))
    }
}

/// All the types of one BTF file.
pub struct Types<'a> {
    all: Vec<Type<'a>>,
    names: &'a [u8],
}

impl<'a> Types<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        if !bytes.starts_with(&MAGIC.to_ne_bytes()) {
            return Err(Malformed::Magic);
        }
        let header: &[Word; 6] = bytes.as_chunks().0.first_chunk().ok_or(Malformed::Short)?;
        let [_, start, types_at, types_length, names_at, names_length] =
            header.map(|word| u32::from_ne_bytes(word) as usize);
        let section =
            |at, length| bytes.get(start + at..start + at + length).ok_or(Malformed::Short);
        let mut words = section(types_at, types_length)?.as_chunks().0;
        let mut all = Vec::new();
        while !words.is_empty() {
            let next = Type::first(words)?;
            words = &words[next.0.len()..];
            all.push(next);
        }
        Ok(Self { all, names: section(names_at, names_length)? })
    }

    pub fn has_function(&self, name: &str) -> bool {
        self.named(FUNCTION, name).next().is_some()
    }

    /// Returns the offset in bytes of `field` in the struct called `name`.
    pub fn offset(&self, name: &str, field: &str) -> Option<u32> {
        let bits = self.named(STRUCT, name).find_map(|found| self.bits(found, field, MAX_DEPTH));
        bits.map(|bits| bits / 8)
    }

    /// Returns the value of `variant` in the enum called `name`.
    pub fn constant(&self, name: &str, variant: &str) -> Option<u32> {
        let mut variants = self.named(ENUM, name).flat_map(Type::items);
        variants.find_map(|[name, value]| self.is(name, variant).then_some(value))
    }

    /// Returns whether parameter `index` is a pointer, for the function pointer typedef `name`.
    pub fn takes_pointer(&self, name: &str, index: usize) -> Option<bool> {
        let alias = self.named(TYPEDEF, name).next()?;
        let prototype = std::iter::successors(Some(alias), |step| self.by_id(step.word(2)))
            .take(MAX_DEPTH)
            .find(|step| step.kind() == PROTOTYPE)?;
        let [_, parameter] = prototype.items().nth(index)?;
        Some(self.by_id(parameter)?.kind() == POINTER)
    }

    /// Returns the offset of a field in bits. The search includes unnamed structs and unions.
    fn bits(&self, within: Type, field: &str, depth: usize) -> Option<u32> {
        if !matches!(within.kind(), STRUCT | UNION) {
            return None;
        }
        // In a type with bit fields, the top byte of an offset is the field's width.
        let mask = if within.word(1) >> 31 == 1 { 0xff_ffff } else { u32::MAX };
        within.items().find_map(|[name, id, offset]| {
            let inner = match name {
                0 => self.bits(self.by_id(id)?, field, depth.checked_sub(1)?)?,
                _ => self.is(name, field).then_some(0)?,
            };
            inner.checked_add(offset & mask)
        })
    }

    fn named(&self, kind: u32, name: &str) -> impl Iterator<Item = Type<'a>> {
        let all = self.all.iter().copied();
        all.filter(move |found| found.kind() == kind && self.is(found.word(0), name))
    }

    /// Looks up a type by its id. Id 0 stands for `void`, which has no record.
    fn by_id(&self, id: u32) -> Option<Type<'a>> {
        self.all.get(id.checked_sub(1)? as usize).copied()
    }

    fn is(&self, at: u32, name: &str) -> bool {
        let rest =
            self.names.get(at as usize..).and_then(|rest| rest.strip_prefix(name.as_bytes()));
        rest.is_some_and(|rest| rest.first() == Some(&0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: &str = "\0task\0pid\0pids\0flag\0ids\0kill\0hook\0";

    fn sample() -> Vec<u8> {
        let name = |name: &str| u32::try_from(NAMES.find(&format!("{name}\0")).unwrap()).unwrap();
        let records: [&[u32]; 8] = [
            &[0, 1 << 24, 4, 32],
            &[0, UNION << 24 | 1, 8, name("pid"), 1, 32],
            &[name("task"), 1 << 31 | STRUCT << 24 | 2, 16, name("flag"), 1, 1 << 24 | 8, 0, 2, 64],
            &[name("ids"), ENUM << 24 | 2, 4, name("pids"), 3, name("pid"), 7],
            &[0, PROTOTYPE << 24 | 2, 0, 0, 6, 0, 1],
            &[0, POINTER << 24, 5],
            &[name("hook"), TYPEDEF << 24, 6],
            &[name("kill"), FUNCTION << 24, 5],
        ];
        let types = records.concat();
        let [length, names] = [types.len() * 4, NAMES.len()].map(|n| u32::try_from(n).unwrap());
        let header = [u32::from(MAGIC) | 1 << 16, 24, 0, length, length, names];
        header
            .iter()
            .chain(&types)
            .flat_map(|word| word.to_ne_bytes())
            .chain(NAMES.bytes())
            .collect()
    }

    fn answers(types: &Types) -> [Option<u32>; 6] {
        [
            types.offset("task", "pid"),
            types.offset("task", "flag"),
            types.offset("task", "pi"),
            types.constant("ids", "pid"),
            types.takes_pointer("hook", 0).map(u32::from),
            types.takes_pointer("hook", 1).map(u32::from),
        ]
    }

    #[test]
    fn fields_constants_and_parameters_are_found() {
        let bytes = sample();
        let types = Types::parse(&bytes).unwrap();
        assert_eq!(answers(&types), [Some(12), Some(1), None, Some(7), Some(1), Some(0)]);
        assert!(types.has_function("kill") && !types.has_function("task"));
    }

    #[test]
    fn damage_is_refused_or_harmless() {
        let bytes = sample();
        assert_eq!(Types::parse(&bytes[1..]).err(), Some(Malformed::Magic));
        for at in 2..bytes.len() {
            assert_eq!(Types::parse(&bytes[..at]).err(), Some(Malformed::Short));
            for value in 0..=u8::MAX {
                let mut damaged = bytes.clone();
                damaged[at] = value;
                let _ = Types::parse(&damaged).as_ref().map(answers);
            }
        }
    }
}
