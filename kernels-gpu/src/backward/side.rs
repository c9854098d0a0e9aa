//! Some rows of one side in shared memory.

use super::Config;
use crate::tile::{Extent, Shared};

/// `R` rows of Q and dO, or of K and V. The panels of the second follow those of the first.
pub struct Side<C: Config, R> {
    pub first: Shared<C::Element, R, C::Dim>,
    pub second: Shared<C::Element, R, C::ValueDim>,
}

impl<C: Config, R: Extent> Side<C, R> {
    const FIRST_PANELS: u32 = Shared::<C::Element, R, C::Dim>::PANELS;
    pub const PANEL_BYTES: u32 = Shared::<C::Element, R, C::Dim>::PANEL_BYTES;
    pub const PANELS: u32 = Self::FIRST_PANELS + Shared::<C::Element, R, C::ValueDim>::PANELS;
    pub const BYTES: u32 = Self::PANELS * Self::PANEL_BYTES;
    /// The stationary side's second tensor is needed only for dS.
    pub const STATIONARY_PANELS: u32 = if C::PASS.computes_ds() { Self::PANELS } else { Self::FIRST_PANELS };
    pub const STATIONARY_BYTES: u32 = Self::STATIONARY_PANELS * Self::PANEL_BYTES;

    #[inline]
    pub fn at(address: u32) -> Self {
        Self { first: Shared::at(address), second: Shared::at(address + Self::FIRST_PANELS * Self::PANEL_BYTES) }
    }

    /// The tensor that one of the side's panels belongs to, and its place in that.
    #[inline]
    pub const fn owner(panel: u32) -> (u32, u32) {
        if panel < Self::FIRST_PANELS { (0, panel) } else { (1, panel - Self::FIRST_PANELS) }
    }
}
