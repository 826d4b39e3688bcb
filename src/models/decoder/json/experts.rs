//! Reads the settings that the families with experts share.

use super::common::MAX_MLP_WIDTH;
use super::settings::Settings;
use crate::models::decoder::config::{DecoderConfig, FeedForwardKind, Mixture};
use crate::moe::MoeConfig;
use candle_core::Result;

pub const MAX_EXPERTS: usize = 1 << 12;

/// A family's names for the sizes of its experts.
pub struct ExpertKeys {
    /// The number of experts. transformers also takes that as `num_local_experts` or `num_experts`.
    pub count: &'static str,
    pub picks: &'static str,
    pub width: &'static str,
}

/// The sizes and the activation of a layer of experts, with Mixtral's routing.
pub fn read(settings: Settings, config: &DecoderConfig, keys: ExpertKeys) -> Result<MoeConfig> {
    // The family's own key comes last, since it always has its default.
    let mut other_keys = ["num_local_experts", "num_experts"].into_iter();
    let count_key = other_keys.find(|&key| key != keys.count && !settings.value(key).is_null());
    let experts = settings.size(count_key.unwrap_or(keys.count), MAX_EXPERTS)?;
    let picks = settings.size(keys.picks, MAX_EXPERTS)?;
    if picks > experts {
        let fix = format!("it must be at most the {experts} experts");
        return Err(settings.error(keys.picks, fix));
    }
    let expert_width = settings.size(keys.width, MAX_MLP_WIDTH)?;
    let layer = MoeConfig::new(config.sizes.width, expert_width, experts, picks);
    Ok(layer.activation(config.activation))
}

/// Puts the `layer` of experts in the place of the MLP of each block that passes `has_experts`.
///
/// As in transformers, the balancing loss counts only under `output_router_logits`. A family that
/// lacks that loss has no default for `router_aux_loss_coef`.
pub fn set(
    settings: Settings,
    config: &mut DecoderConfig,
    layer: MoeConfig,
    has_experts: impl Fn(usize) -> bool,
) -> Result<()> {
    let mut balance_loss = 0.0;
    if settings.flag("output_router_logits", false)? {
        let factor = settings.optional_non_negative("router_aux_loss_coef")?;
        balance_loss = factor.unwrap_or(0.0);
    }
    for (index, block) in config.layers.iter_mut().enumerate() {
        if has_experts(index) {
            block.feed_forward = FeedForwardKind::Experts;
            config.mixture = Some(Mixture {
                layer,
                balance_loss,
                jitter: 0.0,
            });
        }
    }
    Ok(())
}
