//! Which probabilities dropout keeps.
//!
//! The generator is Philox-2x32-10. The offset under the seed's low half, mixed with the sequence and the head, gives
//! under the seed's high half a key. Under that key, the counter (query / 2, key / 2) gives four draws of 16 bits.

use super::sequence::Placed;
use super::{Array, Reference};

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
            Self { probability: probability.into(), mixed_offset: philox(offset, seed[0]), seed_high: seed[1] }
        })
    }

    /// The factor on a row's probability for the key at `position`.
    pub fn factor(&self, Placed { row, sequence, .. }: &Placed, position: usize) -> f64 {
        let [low, high] = self.mixed_offset;
        let [key, _] = philox([low ^ sequence.index as u32, high ^ row.head as u32], self.seed_high);
        let query = row.query - sequence.queries.start;
        let word = philox([query as u32 / 2, position as u32 / 2], key)[query % 2];
        let draw = (word >> (16 * (position % 2))) as u16;
        if f64::from(draw) < (self.probability * 65536.0).round() { 0.0 } else { (1.0 - self.probability).recip() }
    }
}

fn philox([mut left, mut right]: [u32; 2], mut key: u32) -> [u32; 2] {
    for _ in 0..10 {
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
        assert_eq!(super::philox([u32::MAX; 2], u32::MAX), [0x2c3f_628b, 0xab4f_d7ad]);
    }
}
