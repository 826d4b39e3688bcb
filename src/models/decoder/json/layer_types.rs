//! Reads which layers have a sliding window, or are of another type than full attention.

use super::MAX_CONTEXT;
use super::settings::Settings;
use crate::models::decoder::config::DecoderConfig;
use candle_core::Result;

const FULL: &str = "full_attention";

/// Whether each layer has the type `other` in the config's `layer_types`, where the rest must have
/// full attention. Without that list, `rule` decides from the layer's index.
pub fn read(
    settings: Settings,
    layers: usize,
    other: &str,
    rule: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let listed = settings.value("layer_types");
    if listed.is_null() {
        return Ok((0..layers).map(rule).collect());
    }
    if let Some(types) = listed.as_array()
        && types.len() == layers
        && types.iter().all(|kind| kind == FULL || kind == other)
    {
        return Ok(types.iter().map(|kind| kind == other).collect());
    }
    let kinds = [FULL, other];
    let fix = format!("it must be one of {kinds:?} for each of the {layers} layers");
    Err(settings.error("layer_types", fix))
}

/// The rule that is true for each layer but the last of every `period`.
pub fn all_but_every(period: usize) -> impl Fn(usize) -> bool {
    move |layer| !(layer + 1).is_multiple_of(period)
}

/// The config's `sliding_window`.
pub fn window(settings: Settings) -> Result<Option<usize>> {
    settings.optional_size("sliding_window", MAX_CONTEXT)
}

/// The [`window`] of a family in which `use_sliding_window` turns it on.
pub fn window_if_used(settings: Settings) -> Result<Option<usize>> {
    if settings.flag("use_sliding_window", false)? {
        window(settings)
    } else {
        Ok(None)
    }
}

/// Gives the `window` to the layers of the type `sliding_attention`, or without `layer_types` to
/// those that pass `rule`.
pub fn set_windows(
    settings: Settings,
    config: &mut DecoderConfig,
    window: Option<usize>,
    rule: impl Fn(usize) -> bool,
) -> Result<()> {
    let is_sliding = read(settings, config.sizes.layers, "sliding_attention", rule)?;
    if window.is_none() && is_sliding.contains(&true) {
        let key = if settings.value("sliding_window").is_null() {
            "sliding_window"
        } else {
            "use_sliding_window"
        };
        let fix = "some layers have the type sliding_attention, which needs a window";
        return Err(settings.error(key, fix));
    }
    for (layer, slides) in config.layers.iter_mut().zip(is_sliding) {
        layer.window = window.filter(|_| slides);
    }
    Ok(())
}

/// Gives the `window` to all layers, for a family that has no `layer_types`.
pub fn set_all_windows(config: &mut DecoderConfig, window: Option<usize>) {
    for layer in &mut config.layers {
        layer.window = window;
    }
}
