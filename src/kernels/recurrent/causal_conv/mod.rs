//! A causal convolution over time with a filter for each channel, and a SiLU after it. The result
//! is cut into three parts along the channels.

#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Result, Tensor};

/// The length of the kernels' filters. A shorter one begins with zeros.
pub const TAPS: usize = 4;

/// A thread takes this many channels.
const OWN_CHANNELS: usize = 4;

/// The dense inputs of a call.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub struct CausalConv {
    /// `[batch, time, channels]`.
    pub x: Tensor,
    /// f32 `[channels, TAPS]`.
    pub weight: Tensor,
    /// u8 `[batch, time]`, with a 1 where a token starts a new document.
    pub starts: Option<Tensor>,
    /// The channels of each part.
    pub widths: [usize; 3],
}

/// Whether the kernels can take this.
pub fn supports(x: &Tensor, taps: usize, widths: [usize; 3]) -> bool {
    const MAX_CHANNELS: usize = 1 << 24;
    const MAX_TOKENS: usize = 1 << 30;
    let channels: usize = widths.iter().sum();
    x.device().is_cuda()
        && taps <= TAPS
        && widths
            .iter()
            .all(|width| width.is_multiple_of(OWN_CHANNELS))
        && channels <= MAX_CHANNELS
        && (1..=MAX_TOKENS * channels).contains(&x.elem_count())
}

impl CausalConv {
    pub fn forward(&self) -> Result<Vec<Tensor>> {
        on_gpu!(self.x.device(), forward(self))
    }

    /// Takes the parts' dense gradients. Gives the input's, and the weight's if it is wanted.
    pub fn backward(
        &self,
        dparts: &[Tensor],
        wants_weight: bool,
    ) -> Result<(Tensor, Option<Tensor>)> {
        on_gpu!(self.x.device(), backward(self, dparts, wants_weight))
    }
}
