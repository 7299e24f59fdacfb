//! A `PriorityLevelConfiguration`, which says how much work may run at once and what happens to the
//! rest.

use serde::Deserialize;

use crate::{document::Checker, policy::manifest::Body};

const MAX_QUEUES: u32 = 10_000_000;
/// The most bits of a flow's hash that shuffle sharding may use, so that every hand of queues is
/// about equally likely.
const MAX_HAND_BITS: f64 = 60.0;

/// A valid `PriorityLevelConfiguration`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PriorityLevel {
    /// The level's share of the total concurrency.
    pub shares: u32,
    /// The percentage of the level's seats that other levels may borrow.
    pub lendable_percent: u32,
    /// The limits of the level, or `None` if it is exempt.
    pub limits: Option<Limits>,
}

/// The settings of a level that is not exempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// How many seats the level may borrow, as a percentage of its own. `None` means no limit.
    pub borrowing_percent: Option<u32>,
    /// How excess work is queued, or `None` if it is rejected.
    pub queuing: Option<Queuing>,
}

/// The shuffle sharding parameters of a level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Queuing {
    /// The number of queues.
    pub queues: u32,
    /// The number of queues that each flow may use.
    pub hand_size: u32,
    /// The most requests that may wait in one queue.
    pub queue_length_limit: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Spec {
    r#type: Type,
    limited: Option<Shares>,
    exempt: Option<Shares>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
enum Type {
    Limited,
    Exempt,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Shares {
    #[serde(rename = "nominalConcurrencyShares", alias = "assuredConcurrencyShares")]
    nominal: Option<u32>,
    lendable_percent: u32,
    borrowing_limit_percent: Option<u32>,
    limit_response: Option<Response>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Response {
    r#type: ResponseType,
    queuing: Option<Queuing>,
}

#[derive(Clone, Copy, Deserialize)]
enum ResponseType {
    Queue,
    Reject,
}

impl PriorityLevel {
    pub(in crate::policy) fn compile(name: &str, checker: &mut Checker<'_>) -> Option<Self> {
        let Body { spec: Spec { r#type, limited, exempt } } = checker.read()?;
        checker.within("spec", |checker| {
            let is_exempt = r#type == Type::Exempt;
            if is_exempt != (name == "exempt") {
                checker.refuse(
                    "type",
                    "Exempt is for the level called exempt, and that level is Exempt",
                );
            }
            let ((field, own), (other_field, other)) = if is_exempt {
                (("exempt", exempt), ("limited", limited))
            } else {
                (("limited", limited), ("exempt", exempt))
            };
            if other.is_some() {
                checker.refuse(other_field, "is not for a level of this type");
            }
            let own = own.unwrap_or_default();
            checker.within(field, |checker| {
                if own.lendable_percent > 100 {
                    checker.refuse("lendablePercent", "must be from 0 to 100");
                }
                let limits = if is_exempt {
                    None
                } else {
                    let response =
                        checker.take("limitResponse", own.limit_response.ok_or("is required"))?;
                    let queuing = checker.within("limitResponse", |checker| {
                        checker.take("queuing", response.queuing())
                    })?;
                    Some(Limits { borrowing_percent: own.borrowing_limit_percent, queuing })
                };
                let shares = own.nominal.unwrap_or(if is_exempt { 0 } else { 30 });
                Some(Self { shares, lendable_percent: own.lendable_percent, limits })
            })
        })
    }
}

impl Response {
    fn queuing(self) -> Result<Option<Queuing>, &'static str> {
        let given = match (self.r#type, self.queuing) {
            (ResponseType::Reject, None) => return Ok(None),
            (ResponseType::Reject, Some(_)) => return Err("is not for the type Reject"),
            (ResponseType::Queue, None) => return Err("is required for the type Queue"),
            (ResponseType::Queue, Some(given)) => given,
        };
        let or = |given, default| if given == 0 { default } else { given };
        let (queues, hand_size) = (or(given.queues, 64), or(given.hand_size, 8));
        if queues > MAX_QUEUES {
            Err("may have at most 10000000 queues")
        } else if hand_size > queues {
            Err("handSize must not be above queues")
        } else if f64::from(hand_size) * f64::from(queues).log2() > MAX_HAND_BITS {
            Err("handSize is too large for so many queues: dealing it would take over 60 bits")
        } else {
            Ok(Some(Queuing {
                queues,
                hand_size,
                queue_length_limit: or(given.queue_length_limit, 50),
            }))
        }
    }
}
