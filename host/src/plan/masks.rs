//! What a call prepares of its masks and its bias before it attends.

use super::bias::Bias;
use super::launch;
use super::map::Map;
use crate::Result;
use crate::problem::Problem;
use crate::queue::Queue;
use ferroflash_kernels::params::{self, CustomMask, Window};

#[derive(Clone, Copy, Debug)]
pub(super) struct Masks {
    map: Option<Map>,
    bias: Option<Bias>,
}

impl Masks {
    pub fn new(problem: &Problem) -> Result<Self> {
        Ok(Self { map: Map::new(problem)?, bias: Bias::new(problem)? })
    }

    /// A multiple of 16.
    pub fn bytes(&self) -> u64 {
        self.map_bytes() + self.bias.map_or(0, |bias| bias.bytes)
    }

    fn map_bytes(&self) -> u64 {
        self.map.map_or(0, |map| map.bytes)
    }

    /// Fills the room at an address. The mask that it returns lacks its lists.
    pub fn launch(
        &self,
        problem: &Problem,
        address: u64,
        queue: &mut impl Queue,
    ) -> Result<(CustomMask, params::Bias)> {
        let mask = CustomMask {
            window: launch::window(problem),
            ranges: problem.masks.ranges.map(|ranges| ranges.rows).unwrap_or_default(),
            map: self.map.map(|map| map.launch(address, queue)).transpose()?.unwrap_or_default(),
            keys: problem.masks.keys.map_or(Window::OPEN, |keys| keys as i32),
            lists: Default::default(),
        };
        let bias = self.bias.map(|bias| bias.launch(address + self.map_bytes(), queue)).transpose()?;
        Ok((mask, bias.unwrap_or_default()))
    }
}
