//! Which probabilities dropout keeps.
//!
//! The generator is Philox-2x32-7. The offset under the seed's low half, mixed with the sequence, gives under the seed's
//! high half the key of the first head. Each further head has the next key. Under a key, one counter serves the eight
//! entries whose query differs only in bit 3, and whose key only in bits 0 and 3. Each has 7 high bits of its own, and
//! they share 9 low ones, which come from the generator's state after three rounds.

use super::sequence::Placed;
use super::{Array, Reference};

const ROUNDS: u32 = 7;

pub(super) struct Dropout {
    probability: f64,
    mixed_offset: [u32; 2],
    seed_high: u32,
}

impl Dropout {
    pub fn of(call: &Reference) -> Option<Self> {
        call.inputs.optional.dropout.map(|(probability, state): (f32, Array)| {
            let state = state.elements::<i64>();
            let [seed, offset] = [state[0], state[1]].map(|number| [number as u32, (number >> 32) as u32]);
            Self { probability: probability.into(), mixed_offset: philox(offset, seed[0], ROUNDS), seed_high: seed[1] }
        })
    }

    /// The factor on a row's probability for the key at `position`.
    pub fn factor(&self, Placed { row, sequence, .. }: &Placed, position: usize) -> f64 {
        let [low, high] = self.mixed_offset;
        let key = philox([low ^ sequence.index as u32, high], self.seed_high, ROUNDS)[0].wrapping_add(row.head as u32);
        let query = row.query - sequence.queries.start;
        let counter = [query / 16 * 8 + query % 8, position / 16 * 4 + position % 8 / 2].map(|index| index as u32);
        let own = philox(counter, key, ROUNDS)[query / 8 % 2].to_le_bytes()[position % 2 * 2 + position / 8 % 2];
        let draw = u32::from(own % 128) << 9 | philox(counter, key, 3)[0] >> 23;
        if f64::from(draw) < (self.probability * 65536.0).round() { 0.0 } else { (1.0 - self.probability).recip() }
    }
}

fn philox([mut left, mut right]: [u32; 2], mut key: u32, rounds: u32) -> [u32; 2] {
    for _ in 0..rounds {
        let product = u64::from(left) * 0xD256_D193;
        (left, right) = ((product >> 32) as u32 ^ right ^ key, product as u32);
        key = key.wrapping_add(0x9E37_79B9);
    }
    [left, right]
}

#[cfg(test)]
mod tests {
    #[test]
    fn philox_gives_the_published_answer() {
        assert_eq!(super::philox([u32::MAX; 2], u32::MAX, 10), [0x2c3f_628b, 0xab4f_d7ad]);
    }
}
