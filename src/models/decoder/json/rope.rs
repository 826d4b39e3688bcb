//! Reads the rotary frequencies.
//!
//! transformers 4 writes `rope_theta` and `rope_scaling`. transformers 5 writes both into
//! `rope_parameters`, and still reads the older keys.

use super::MAX_CONTEXT;
use super::settings::Settings;
use crate::models::decoder::config::DecoderConfig;
use crate::models::decoder::frequencies::{Frequencies, LongRope, PerLayerType, Ramp, Scaling};
use candle_core::Result;
use serde_json::{Map, Value};

pub const PARAMETERS: &str = "rope_parameters";
pub const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
const SCALING: &str = "rope_scaling";
const SHARE: &str = "partial_rotary_factor";

/// What a family's code in transformers makes of the rope's settings.
#[derive(Clone, Copy, PartialEq)]
pub enum RopeForm {
    /// Whole heads turn.
    WholeHeads,
    /// The first `partial_rotary_factor` of each head turns.
    Partial,
    /// As `Partial`, and the scaling may be longrope.
    PartialOrLong,
    /// Whole heads turn, and the layers with a sliding window have frequencies of their own.
    ByLayerType,
}

#[derive(Clone, Copy)]
enum RopeType {
    Default,
    Linear,
    Llama3,
    Yarn,
    Proportional,
}

const ROPE_TYPES: &[(&str, RopeType)] = &[
    ("default", RopeType::Default),
    ("linear", RopeType::Linear),
    ("llama3", RopeType::Llama3),
    ("yarn", RopeType::Yarn),
    ("proportional", RopeType::Proportional),
];

/// Sets the config's frequencies. Its context must still be the file's `max_position_embeddings`.
pub fn set(settings: Settings, form: RopeForm, config: &mut DecoderConfig) -> Result<()> {
    let context = config.sizes.context;
    for key in settings
        .entries(PARAMETERS, settings.value(PARAMETERS))?
        .keys()
    {
        let is_layer_type = key.ends_with("_attention");
        if is_layer_type != (form == RopeForm::ByLayerType) {
            let fix =
                "Gemma 3, Gemma 4 and OLMo 3 have them by layer type, and no other family does";
            return Err(settings.error(PARAMETERS, fix));
        }
    }
    if form == RopeForm::ByLayerType {
        refuse_partial(settings)?;
        let scaling = settings.entries(SCALING, settings.value(SCALING))?;
        config.frequencies = read_per_layer_type(settings, scaling, context)?;
    } else {
        let json = only_rope(settings)?;
        let rope = Settings::new(&json);
        let theta = settings.positive("rope_theta", None)?;
        let is_long = matches!(
            rope.value(type_key(rope)).as_str(),
            Some("longrope" | "su" | "yarn")
        );
        let frequencies = if form == RopeForm::PartialOrLong && is_long {
            read_long_rope(rope, theta, config)?
        } else {
            read_rope(rope, form, theta, context)?
        };
        let rotary_size = frequencies.rotary_size(config.sizes.head_size);
        if frequencies.rotary_share < 1.0 && (rotary_size == 0 || !rotary_size.is_multiple_of(2)) {
            let fix = format!(
                "it turns {rotary_size} of a head's elements, which must be even and above 0"
            );
            return Err(rope.error(SHARE, fix));
        }
        config.frequencies = PerLayerType::same(frequencies);
    }
    config.sizes.rope_theta = config.frequencies.full.theta;
    Ok(())
}

/// The settings of a family's one rope, as an object.
pub fn only_rope(settings: Settings) -> Result<Value> {
    // As in transformers, the older key wins, and so does an original context at the top level.
    let mut entries = settings.entries(SCALING, settings.value(SCALING))?;
    if entries.is_empty() {
        entries = settings.entries(PARAMETERS, settings.value(PARAMETERS))?;
    }
    if let Some(original) = settings.get(ORIGINAL_CONTEXT) {
        entries.insert(ORIGINAL_CONTEXT.into(), original.clone());
    }
    if let Some(share) = settings.get(SHARE) {
        entries.entry(SHARE).or_insert(share.clone());
    }
    Ok(Value::Object(entries))
}

/// Reads a rope for each layer type. `scaling` applies only to the layers without a window.
fn read_per_layer_type(
    settings: Settings,
    scaling: Map<String, Value>,
    context: usize,
) -> Result<PerLayerType<Frequencies>> {
    if scaling.contains_key("type") && !scaling.contains_key("rope_type") {
        let fix = "transformers would pass over its `type`; call that `rope_type`";
        return Err(settings.error(SCALING, fix));
    }
    let parameters = settings.value(PARAMETERS);
    let mut full = settings.entries(PARAMETERS, &parameters["full_attention"])?;
    full.extend(scaling);
    let sliding = settings.entries(PARAMETERS, &parameters["sliding_attention"])?;

    let read = |entries: Map<String, Value>, theta_key: &str| {
        let theta = settings.positive(theta_key, None)?;
        read_rope(
            Settings::new(&Value::Object(entries)),
            RopeForm::WholeHeads,
            theta,
            context,
        )
    };
    Ok(PerLayerType {
        full: read(full, "rope_theta")?,
        sliding: read(sliding, "rope_local_base_freq")?,
    })
}

fn type_key(rope: Settings) -> &'static str {
    match rope.get("rope_type") {
        Some(_) => "rope_type",
        None => "type",
    }
}

fn refuse_partial(settings: Settings) -> Result<()> {
    settings.refuse_unless(SHARE, 1, "this family turns whole heads, so it must be 1")
}

fn read_share(rope: Settings) -> Result<f64> {
    let share = rope.optional_positive(SHARE, None)?.unwrap_or(1.0);
    if share > 1.0 {
        return Err(rope.error(SHARE, "it must be at most 1"));
    }
    Ok(share)
}

/// Reads the settings of one rope.
fn read_rope(
    rope: Settings,
    form: RopeForm,
    default_theta: f64,
    context: usize,
) -> Result<Frequencies> {
    let theta = rope.positive("rope_theta", Some(default_theta))?;
    let mut frequencies = match rope.choice(type_key(rope), Some(RopeType::Default), ROPE_TYPES)? {
        RopeType::Default => Frequencies::plain(theta),
        RopeType::Linear => Frequencies {
            factor: rope.positive("factor", None)?,
            ..Frequencies::plain(theta)
        },
        RopeType::Llama3 => read_llama3(rope, theta, context as f64)?,
        RopeType::Yarn => read_yarn(rope, theta, context as f64)?,
        // Here the share is that of the frequencies, which still pair the halves of a whole head.
        RopeType::Proportional => {
            return Ok(Frequencies {
                factor: rope.positive("factor", Some(1.0))?,
                scaling: Scaling::Proportional {
                    share: read_share(rope)?,
                },
                ..Frequencies::plain(theta)
            });
        }
    };
    if form == RopeForm::WholeHeads {
        refuse_partial(rope)?;
    }
    frequencies.rotary_share = read_share(rope)?;
    Ok(frequencies)
}

/// Sets the config's divisors, and returns the frequencies that they divide.
fn read_long_rope(
    rope: Settings,
    default_theta: f64,
    config: &mut DecoderConfig,
) -> Result<Frequencies> {
    let short_context = rope.size(ORIGINAL_CONTEXT, MAX_CONTEXT)?;
    let factor = rope.optional_positive("factor", None)?;
    let factor = factor.unwrap_or(config.sizes.context as f64 / short_context as f64);
    let gain = (1.0 + factor.max(1.0).ln() / (short_context.max(2) as f64).ln()).sqrt();
    let frequencies = Frequencies {
        attention_factor: rope
            .optional_positive("attention_factor", None)?
            .unwrap_or(gain),
        rotary_share: read_share(rope)?,
        ..Frequencies::plain(rope.positive("rope_theta", Some(default_theta))?)
    };

    let pairs = frequencies.rotary_size(config.sizes.head_size) / 2;
    let divisors = |key: &str| {
        let expected = format!("{pairs} numbers above 0");
        let positive = |value: &Value| value.as_f64().filter(|&number| number > 0.0);
        match rope.optional_list(key, &expected, positive)? {
            Some(divisors) if divisors.len() == pairs => Ok(divisors),
            _ => Err(rope.error(key, format!("it must be a list of {expected}"))),
        }
    };
    config.long_rope = Some(LongRope {
        short_context,
        short_divisors: divisors("short_factor")?,
        long_divisors: divisors("long_factor")?,
    });
    Ok(frequencies)
}

fn read_llama3(rope: Settings, theta: f64, context: f64) -> Result<Frequencies> {
    let slow_turns = rope.positive("low_freq_factor", None)?;
    let fast_turns = rope.positive("high_freq_factor", None)?;
    if fast_turns < slow_turns {
        let fix = format!("it must be at least low_freq_factor, {slow_turns}");
        return Err(rope.error("high_freq_factor", fix));
    }
    let ramp = Ramp {
        original_context: rope.positive(ORIGINAL_CONTEXT, Some(context))?,
        slow_turns,
        fast_turns,
    };
    Ok(Frequencies {
        factor: rope.positive("factor", None)?,
        scaling: Scaling::Llama3(ramp),
        ..Frequencies::plain(theta)
    })
}

fn read_yarn(rope: Settings, theta: f64, context: f64) -> Result<Frequencies> {
    let original_context = rope.positive(ORIGINAL_CONTEXT, Some(context))?;
    let factor = rope.optional_positive("factor", None)?;
    let factor = factor.unwrap_or(context / original_context);

    let gain = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
    let mscale = optional_nonzero(rope, "mscale")?;
    let mscale_all_dim = optional_nonzero(rope, "mscale_all_dim")?;
    let default_attention_factor = match (mscale, mscale_all_dim) {
        (Some(mscale), Some(mscale_all_dim)) => gain(mscale) / gain(mscale_all_dim),
        _ => gain(1.0),
    };
    let attention_factor = rope.optional_positive("attention_factor", None)?;

    let ramp = Ramp {
        original_context,
        slow_turns: optional_nonzero(rope, "beta_slow")?.unwrap_or(1.0),
        fast_turns: optional_nonzero(rope, "beta_fast")?.unwrap_or(32.0),
    };
    let truncate = rope.flag("truncate", true)?;
    Ok(Frequencies {
        theta,
        factor,
        scaling: Scaling::Yarn { ramp, truncate },
        attention_factor: attention_factor.unwrap_or(default_attention_factor),
        rotary_share: 1.0,
    })
}

/// transformers tests these numbers for truth, so a 0 is the same as no value.
fn optional_nonzero(rope: Settings, key: &str) -> Result<Option<f64>> {
    let number = rope.optional_non_negative(key)?;
    Ok(number.filter(|&number| number != 0.0))
}
