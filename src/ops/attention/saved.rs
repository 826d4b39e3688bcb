//! Attention's backward pass, and what it keeps of the forward pass.

use super::blocks;
use super::layout::{Layout, empty_grad, readable};
use super::masks::{MaskGrad, sides_of};
use super::sinks;
use crate::kernels::attention::flash::{Flash, FlashGrads, Scoring};
use crate::kernels::attention::rope::{Direction, QkRope, Rope};
use crate::kernels::matmul::product::narrowed;
use candle_core::{DType, Result, Shape, Tensor};

pub struct Saved {
    pub(super) layout: Layout,
    pub(super) scoring: Scoring,
    pub(super) qkv: [Tensor; 3],
    /// The shapes of the inputs as the caller gave them.
    pub(super) input_shapes: Vec<Shape>,
    /// The rows' statistics, if backward takes the tensor-core kernels.
    pub(super) lse: Option<Tensor>,
    pub(super) learned_mask: Option<Tensor>,
    /// The dtype of the sinks, if they want a gradient.
    pub(super) learned_sinks: Option<DType>,
}

impl Saved {
    /// Whether [`backward`](Self::backward) needs attention's result.
    pub fn needs_result(&self) -> bool {
        self.lse.is_some() || self.learned_sinks.is_some()
    }

    /// Returns the inputs' gradients, and then those of a learned mask and of learned sinks. If q and
    /// k came out of `rope`, their gradients are rotated back through it.
    pub fn backward(
        &self,
        out: Option<&Tensor>,
        dout: &Tensor,
        rope: Option<&QkRope>,
    ) -> Result<Vec<Tensor>> {
        let dout = self.layout.by_head(&readable(dout)?)?;
        let mut fused_rope = None;
        let mut grads = match (&self.lse, out) {
            (Some(lse), Some(out)) => {
                fused_rope = rope.and_then(QkRope::fusable);
                self.on_tensor_cores(lse, out, &dout, fused_rope)?
            }
            _ => self.by_blocks(&dout)?,
        };
        if let Some(rope) = rope
            && fused_rope.is_none()
        {
            rope.apply(&mut grads, Direction::Backward)?;
        }
        if let (Some(dtype), Some(sinks), Some(out)) =
            (self.learned_sinks, &self.scoring.sinks, out)
        {
            grads.push(sinks::gradient(
                sinks,
                &self.layout.by_head(out)?,
                &dout,
                dtype,
            )?);
        }
        Ok(grads)
    }

    fn on_tensor_cores(
        &self,
        lse: &Tensor,
        out: &Tensor,
        dout: &Tensor,
        rope: Option<&Rope>,
    ) -> Result<Vec<Tensor>> {
        let mut grads = Vec::new();
        for shape in &self.input_shapes {
            grads.push(empty_grad(shape, out)?);
        }
        let flash = Flash {
            scoring: &self.scoring,
            qkv: &self.qkv,
            out: &self.layout.by_head(out)?,
        };
        // A softmax does not change if all of a query's scores move alike. So a mask that is the same
        // for all keys has no gradient, and a sum of rounded terms would be only noise. A sink
        // does not move with them.
        let sides = self.learned_mask.as_ref().map(sides_of);
        let dmask = flash.backward(&FlashGrads {
            lse,
            dout,
            grads: &self.layout.split(&grads)?,
            rope,
            mask_sides: sides.filter(|[.., keys]| *keys > 1 || self.scoring.sinks.is_some()),
        })?;
        if let Some(mask) = &self.learned_mask {
            grads.push(match dmask {
                Some(dmask) => narrowed(dmask, mask.dtype())?.reshape(mask.shape())?,
                None => mask.zeros_like()?,
            });
        }
        Ok(grads)
    }

    fn by_blocks(&self, dout: &Tensor) -> Result<Vec<Tensor>> {
        let dmask = self.learned_mask.as_ref().map(MaskGrad::new).transpose()?;
        let dqkv = blocks::backward(&self.scoring, &self.qkv, dout, dmask.as_ref())?;
        let mut grads = self.layout.join(&dqkv)?;
        if let (Some(dmask), Some(mask)) = (dmask, &self.learned_mask) {
            grads.push(dmask.finish(mask)?);
        }
        Ok(grads)
    }
}
