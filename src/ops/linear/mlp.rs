//! `down(gelu(up(x)))` as one op, with GELU fused into the products.
//!
//! Forward also writes GELU's slope, so that backward only has to multiply by it.

use super::check::{check_down, check_layer};
use super::group::Group;
use super::{Layer, output_like};
use crate::autograd::{Wanted, only, span, wants_grad};
use crate::kernels::elementwise::pointwise::Gelu;
use crate::kernels::matmul::fused::FusedProduct;
use candle_core::{Result, Tensor};

/// Returns `None` if the device has no kernel that is faster than the separate calls. Neither layer
/// may have an adapter, NF4 or FP8.
pub fn forward_mlp([up, down]: [&Layer; 2], xs: &Tensor, gelu: Gelu) -> Result<Option<Tensor>> {
    const OP: &str = "forward_mlp";
    let rows = check_layer(OP, xs, up)?;
    check_down(OP, up, down)?;
    if !FusedProduct::has_kernels(xs) {
        return Ok(None);
    }
    let _span = span("gelu mlp", &up.weight);
    let (mut up, mut links) = Group::new(&[up], rows, wants_grad(xs))?;
    let (mut down, down_links) = Group::new(&[down], rows, up.wants_grads())?;
    let x = up.input(xs)?;
    let Some((hidden, slope)) = up.forward(&x)?.gelu(gelu, up.wants_grads())? else {
        return Ok(None);
    };
    let hidden = down.input(&hidden)?;
    let y = output_like(down.forward(&hidden)?.run_one()?, xs)?;

    links.append(down_links);
    links.set_input(xs, up.reads_input());
    let x = up.saved_input(x);
    let hidden = down.saved_input(hidden);
    let in_shape = xs.dims().to_vec();
    let backward = move |grads: &[Option<Tensor>], wanted: &Wanted| {
        // Layers that share a weight share its sink, so they ask in the order of their products.
        let down_requests = down.requests(wanted, 1, &[true])?;
        let up_requests = up.requests(wanted, 0, &[true])?;
        let dy = down.output_grads(std::slice::from_ref(only(grads)?))?;
        let upstream = down.upstream(dy)?;
        let down_grads = down.parameter_grads(&hidden, &upstream, down_requests)?;
        let mut all_grads = match &slope {
            Some(slope) => {
                let (dup, sums) = down.input_grad(&upstream)?.times(slope, up.has_biases())?;
                let mut dup = up.output_grads(&[dup])?;
                dup.known_sums = sums;
                up.backward(&x, dup, up_requests, &in_shape)?
            }
            None => up.no_grads(),
        };
        all_grads.extend(down_grads);
        Ok(all_grads)
    };
    Ok(Some(links.attach(y, |_| backward)?))
}
