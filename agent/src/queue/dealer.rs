//! Shuffle sharding, as in Kubernetes: each flow is dealt a small hand of a level's queues.

use sha2::{Digest, Sha256};

pub fn flow_hash(schema: &str, distinguisher: &str) -> u64 {
    let digest =
        Sha256::new().chain_update(schema).chain_update([0]).chain_update(distinguisher).finalize();
    u64::from_le_bytes(*digest.first_chunk().expect("a digest has 32 bytes"))
}

/// Deals a hand of `size` different queues out of `queues`. Each digit of the hash picks one of the
/// remaining queues.
pub fn deal(mut hash: u64, queues: u32, size: u32) -> Vec<u64> {
    let (mut hand, mut ascending) = (Vec::new(), Vec::new());
    for left in (queues - size + 1..=queues).rev().map(u64::from) {
        let queue =
            ascending.iter().fold(hash % left, |queue, dealt| queue + u64::from(*dealt <= queue));
        hash /= left;
        ascending.insert(ascending.partition_point(|dealt| *dealt < queue), queue);
        hand.push(queue);
    }
    hand
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::Rng,
        test_runner::{RngAlgorithm, TestRng},
    };

    use super::*;

    #[test]
    fn a_flow_gets_the_hand_that_kubernetes_deals_it() {
        let hash = flow_hash("service-accounts", "default");
        assert_eq!(
            (hash, deal(hash, 64, 8)),
            (6_334_871_997_818_255_766, vec![22, 20, 42, 51, 57, 50, 53, 52])
        );
    }

    /// The chances are those in the Kubernetes documentation, "API Priority and Fairness".
    #[test]
    fn heavy_flows_cover_a_light_one_as_often_as_kubernetes_says() {
        const TRIALS: u32 = 20_000;
        let mut random = TestRng::deterministic_rng(RngAlgorithm::XorShift);
        for (size, queues, heavy, chance) in [
            (12, 32, 4, 0.114_313_5),
            (10, 32, 4, 0.062_647_98),
            (12, 32, 16, 0.993_509),
            (10, 32, 16, 0.975_310_2),
            (10, 64, 16, 0.499_999_3),
            (9, 64, 16, 0.428_231_5),
            (8, 64, 16, 0.359_351_1),
            (8, 128, 16, 0.027_461_73),
            (7, 128, 16, 0.024_061_57_f64),
        ] {
            let mut hand = || {
                deal(random.next_u64(), queues, size)
                    .iter()
                    .fold(0_u128, |set, queue| set | 1 << queue)
            };
            let is_covered = |_: &u32| (0..heavy).fold(hand(), |free, _| free & !hand()) == 0;
            let seen = f64::from(u32::try_from((0..TRIALS).filter(is_covered).count()).unwrap())
                / f64::from(TRIALS);
            let deviation = (chance * (1.0 - chance) / f64::from(TRIALS)).sqrt();
            assert!(
                (seen - chance).abs() < 4.0 * deviation,
                "{size} of {queues}, {heavy} heavy: {seen}"
            );
        }
    }
}
