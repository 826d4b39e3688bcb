//! Checks of a model's config and of its inputs.

use candle_core::{Result, Tensor, bail};

/// No real model has a larger size, so one above this is a mistake.
const MAX_SIZE: usize = 1 << 24;

/// Refuses a size that is 0 or absurdly large. The error names the `config` and the field.
pub fn sizes(config: &str, named_sizes: &[(&str, usize)]) -> Result<()> {
    for (name, size) in named_sizes {
        if !(1..=MAX_SIZE).contains(size) {
            bail!("{config}: {name} is {size}; it must be from 1 to {MAX_SIZE}");
        }
    }
    Ok(())
}

/// Refuses a dropout rate outside `[0, 1)`. The error names the `config` and the field.
pub fn dropout_rates(config: &str, named_rates: &[(&str, f32)]) -> Result<()> {
    for (name, rate) in named_rates {
        if !(0.0..1.0).contains(rate) {
            bail!("{config}: {name} is {rate}; it must be at least 0 and below 1");
        }
    }
    Ok(())
}

/// Refuses tokens that are not `[batch, time]`, or that are longer than the model's `context`.
pub fn tokens(tokens: &Tensor, context: usize) -> Result<()> {
    match *tokens.dims() {
        [_batch, time] if time <= context => Ok(()),
        _ => bail!(
            "the model was given tokens of shape {:?}; it takes [batch, time], with a time of at \
             most its context of {context}",
            tokens.dims()
        ),
    }
}
