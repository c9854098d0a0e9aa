//! Which shared memory a consumer lends to its output's [`Staging`], and for how long.

use super::{ConsumerWarpgroup, Staging, Task};
use crate::config::Config;
use crate::mask::KeyBlocks;

impl<C: Config> ConsumerWarpgroup<'_, C> {
    /// Where a tile's output goes for TMA, if anywhere. Releases the stage of its queries, unless that is the place.
    #[inline]
    pub(super) unsafe fn staging(&self, blocks: KeyBlocks, has_flushed: bool) -> Option<Staging<C>> {
        let suits = C::VARIANT.stages_output && Staging::<C>::suits(blocks);
        if !Task::<C>::STAGES_IN_Q {
            return suits.then(|| Staging::in_room(self.second_level().room(), self.address));
        }
        // TMA's store would not be ordered after a flush to the same rows.
        let is_staged = suits & !has_flushed;
        self.q.release_skipped_if(!is_staged);
        is_staged.then(|| Staging::in_stage(self.q.skipped_stage(), self.first_row, self.address))
    }

    /// Once TMA has done what `wait` asks for, releases the stage in which the last tile's output `is_staged`.
    #[inline]
    pub(super) unsafe fn end_staging(&self, is_staged: bool, wait: unsafe fn()) {
        if C::VARIANT.stages_output {
            wait();
        }
        if Task::<C>::STAGES_IN_Q {
            self.q.release_skipped_if(is_staged);
        }
    }
}
