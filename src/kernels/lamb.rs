//! LAMB's update.

use super::step::Update;
use candle_core::Result;

/// `always_adapt` applies the trust ratio to parameters without weight decay too.
pub fn lamb(update: Update, always_adapt: bool) -> Result<()> {
    on_device!(update.device, lamb::lamb(update, always_adapt))
}
