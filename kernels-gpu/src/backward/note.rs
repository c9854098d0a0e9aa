//! What a fragment works out once for its tile, and keeps in shared memory, where it holds no registers.

use super::panel::PanelRow;
use crate::arch;
use crate::config::Masking;
use crate::dropout::Source;

/// The place of one fragment's note. Only a pass with a bias can have both a panel and dropout.
#[derive(Clone, Copy)]
pub struct Note {
    panel_row: u32,
    source: u32,
}

impl Note {
    /// The room for the notes of a tile of so many rows.
    pub const fn bytes(rows: usize, masking: Masking) -> u32 {
        (rows as u32) << masking.has_bias() as u32
    }

    /// That of the fragment from `first_row`, among the notes at an address.
    #[inline]
    pub fn of(notes: u32, first_row: u32, masking: Masking) -> Self {
        let panel_row = notes + Self::bytes(first_row as usize, masking);
        Self { panel_row, source: panel_row + Self::bytes(16, masking) - 16 }
    }

    /// # Safety
    /// The warp is converged, and no other uses the note.
    #[inline]
    pub unsafe fn set_panel_row(self, PanelRow { place, first, count }: PanelRow) {
        Self::set(self.panel_row, [place, first, count, 0]);
    }

    /// # Safety
    /// As [`Self::set_panel_row`].
    #[inline]
    pub unsafe fn set_source(self, Source { key, row }: Source) {
        Self::set(self.source, [key, row, 0, 0]);
    }

    /// # Safety
    /// This warp has set it.
    #[inline]
    pub unsafe fn panel_row(self) -> PanelRow {
        let [place, first, count, _] = arch::load_shared_x4(self.panel_row);
        PanelRow { place, first, count }
    }

    /// # Safety
    /// This warp has set it.
    #[inline]
    pub unsafe fn source(self) -> Source {
        let [key, row] = arch::load_shared_x2(self.source);
        Source { key, row }
    }

    #[inline]
    unsafe fn set(address: u32, words: [u32; 4]) {
        arch::sync_warp();
        arch::store_shared_x4(address, words);
        arch::sync_warp();
    }
}
