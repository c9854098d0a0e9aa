//! What a fragment works out once for its tile, and keeps in shared memory, where it holds no registers.

use super::panel::PanelRow;
use crate::arch;
use crate::dropout::Source;

/// The place of one fragment's note. A launch has a panel or dropout, never both.
#[derive(Clone, Copy)]
pub struct Note(u32);

impl Note {
    /// The room for the notes of a tile of so many rows.
    pub const fn bytes(rows: usize) -> u32 {
        rows as u32
    }

    /// That of the fragment from `first_row`, among the notes at an address.
    #[inline]
    pub fn of(notes: u32, first_row: u32) -> Self {
        Self(notes + first_row)
    }

    /// # Safety
    /// The warp is converged, and no other uses the note.
    #[inline]
    pub unsafe fn set_panel_row(self, PanelRow { place, first, count }: PanelRow) {
        self.set([place, first, count, 0]);
    }

    /// # Safety
    /// As [`Self::set_panel_row`].
    #[inline]
    pub unsafe fn set_source(self, Source { key, row }: Source) {
        self.set([key, row, 0, 0]);
    }

    /// # Safety
    /// This warp has set it.
    #[inline]
    pub unsafe fn panel_row(self) -> PanelRow {
        let [place, first, count, _] = arch::load_shared_x4(self.0);
        PanelRow { place, first, count }
    }

    /// # Safety
    /// This warp has set it.
    #[inline]
    pub unsafe fn source(self) -> Source {
        let [key, row] = arch::load_shared_x2(self.0);
        Source { key, row }
    }

    #[inline]
    unsafe fn set(self, words: [u32; 4]) {
        arch::sync_warp();
        arch::store_shared_x4(self.0, words);
        arch::sync_warp();
    }
}
