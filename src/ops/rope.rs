//! Rotary position embeddings. Their public path is `candle_apex::rotary_emb`.

use super::lookup::look_up;
use crate::autograd::{Wanted, attach, only, span, wants_grad};
use crate::device::check::Pair;
use crate::kernels::attention::rope::{Direction, Rope as Rotation};
use crate::kernels::{self, dense};
use candle_core::{Result, Tensor, bail};

/// Rotates `[batch, heads, time, size]`, pairing each element of a head's first half with one of
/// its second.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rope::new(cos, sin).forward(xs)
}

/// Rotates `[batch, heads, time, size]`, pairing neighbouring elements.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let rope = Rope::new(cos, sin).interleaved(true);
    rotate("rope_i", xs, &rope, Order::HeadsFirst)
}

/// [`rope`] for `[batch, time, heads, size]`.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate("rope_thd", xs, &Rope::new(cos, sin), Order::TimeFirst)
}

/// [`rope`] for `[batch, time, heads·size]`, as a projection gives it and attention takes it.
pub fn rope_flat(xs: &Tensor, cos: &Tensor, sin: &Tensor, heads: usize) -> Result<Tensor> {
    Rope::new(cos, sin).forward_flat(xs, heads)
}

/// [`rope`] with options: a position for each token, and a rotation of only part of each head.
///
/// ```
/// # use candle_apex::rotary_emb::Rope;
/// # use candle_core::{DType, Device, Tensor};
/// # let cos = Tensor::ones((8, 4), DType::F32, &Device::Cpu)?;
/// # let sin = cos.zeros_like()?;
/// # let q = Tensor::ones((1, 5, 2 * 32), DType::F32, &Device::Cpu)?;
/// // Two documents in one row. The tables are `[8, 4]`, so 8 of a head's 32 elements turn.
/// let positions = Tensor::new(&[[0u32, 1, 2, 0, 1]], &Device::Cpu)?;
/// let rope = Rope::new(&cos, &sin).partial(true).at(&positions)?;
/// let q = rope.forward_flat(&q, 2)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rope {
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    partial: bool,
    /// Whether [`at`](Self::at) has given the tables exactly one row for each token.
    has_positions: bool,
}

impl Rope {
    /// Rotates whole heads, pairing each element of the first half with one of the second.
    pub fn new(cos: &Tensor, sin: &Tensor) -> Self {
        Self {
            cos: cos.clone(),
            sin: sin.clone(),
            interleaved: false,
            partial: false,
            has_positions: false,
        }
    }

    setters! {
        /// Pairs neighbours instead.
        interleaved: bool,
        /// Lets a head be larger than twice the tables' width. Its further elements are not
        /// rotated.
        partial: bool,
    }

    /// The rotation for tokens at these positions, which are integers `[batch, time]` or `[time]`.
    /// They pick rows of the tables, which must be `[positions, size/2]`.
    ///
    /// It looks the angles up, so call it once for a batch and use the result in every layer.
    pub fn at(&self, positions: &Tensor) -> Result<Self> {
        self.check_tables("rope")?;
        if self.has_positions || self.cos.rank() != 2 || !(1..=2).contains(&positions.rank()) {
            bail!(
                "rope: cos has shape {:?} and the positions {:?}; they must be a table \
                 [positions, size/2], and [batch, time] or [time]",
                self.cos.dims(),
                positions.dims()
            );
        }
        let rows_of = |table| look_up("rope", "rope: the token's position", table, positions);
        Ok(Self {
            cos: rows_of(&self.cos)?,
            sin: rows_of(&self.sin)?,
            has_positions: true,
            ..*self
        })
    }

    /// The cosines and the sines. After [`at`](Self::at), they have a row for each token.
    pub fn tables(&self) -> [&Tensor; 2] {
        [&self.cos, &self.sin]
    }

    /// Rotates `[batch, heads, time, size]`. A transposed view of a projection is not copied, and
    /// the result is then such a view too.
    pub fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        if is_transposed(xs)? {
            let rotated = rotate("rope", &xs.transpose(1, 2)?, self, Order::TimeFirst)?;
            return rotated.transpose(1, 2);
        }
        rotate("rope", xs, self, Order::HeadsFirst)
    }

    /// Rotates `[batch, time, heads·size]`.
    pub fn forward_flat(&self, xs: &Tensor, heads: usize) -> Result<Tensor> {
        rotate("rope_flat", xs, self, Order::Flat { heads })
    }

    /// Plans [`forward_flat`](Self::forward_flat) for a tensor of `shape` that does not exist yet.
    /// It will have the dtype and device of `like`.
    pub(crate) fn plan_flat(
        &self,
        op: &str,
        like: &Tensor,
        shape: &[usize],
        heads: usize,
    ) -> Result<Rotation> {
        plan(op, like, shape, self, Order::Flat { heads })
    }

    fn check_tables(&self, op: &str) -> Result<()> {
        let Self { cos, sin, .. } = self;
        Pair {
            op,
            given: ("sin", sin),
            like: ("cos", cos),
        }
        .same_shape()?
        .same_dtype()?
        .same_device()?;
        if wants_grad(cos) || wants_grad(sin) {
            bail!("{op}: cos or sin wants a gradient; detach them, or use candle_nn's `rope_slow`");
        }
        Ok(())
    }
}

/// The order of the input's dimensions.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    HeadsFirst,
    TimeFirst,
    Flat { heads: usize },
}

impl Order {
    /// Reads `shape` as `[batches, heads, times, size]`.
    fn sizes(self, op: &str, shape: &[usize]) -> Result<[usize; 4]> {
        let expected = match (self, shape) {
            (Self::HeadsFirst, &[batches, heads, times, size])
            | (Self::TimeFirst, &[batches, times, heads, size]) => {
                return Ok([batches, heads, times, size]);
            }
            (Self::Flat { heads }, &[batches, times, width])
                if heads > 0 && width.is_multiple_of(heads) =>
            {
                return Ok([batches, heads, times, width / heads]);
            }
            (Self::HeadsFirst, _) => "[batch, heads, time, size]".to_string(),
            (Self::TimeFirst, _) => "[batch, time, heads, size]".to_string(),
            (Self::Flat { heads }, _) => format!("[batch, time, {heads}·size]"),
        };
        bail!("{op}: the input has shape {shape:?}; it must be {expected}")
    }
}

/// Whether `[batch, heads, time, size]` is a view of a contiguous `[batch, time, heads, size]`.
fn is_transposed(xs: &Tensor) -> Result<bool> {
    Ok(xs.rank() == 4 && !xs.is_contiguous() && xs.layout().transpose(1, 2)?.is_contiguous())
}

fn rotate(op: &str, xs: &Tensor, rope: &Rope, order: Order) -> Result<Tensor> {
    let _span = span("rope", xs);
    let rotation = plan(op, xs, xs.dims(), rope, order)?;
    let y = rotation.apply(xs, Direction::Forward)?;
    let backward = move |grads: &[Option<Tensor>], _: &Wanted| {
        let dy = only(grads)?;
        if order == Order::HeadsFirst && is_transposed(dy)? {
            // Attention gives its gradients in this order, and the projection before wants it.
            let by_time = Rotation {
                rows_per_time: dy.dim(1)?,
                ..rotation.clone()
            };
            let dx = by_time.apply(&dy.transpose(1, 2)?, Direction::Backward)?;
            return Ok(vec![Some(dx.into_tensor().transpose(1, 2)?)]);
        }
        let dx = rotation.apply(dy, Direction::Backward)?;
        Ok(vec![Some(dx.into_tensor())])
    };
    let reads = [Some(&rope.cos), Some(&rope.sin)];
    let [y] = attach(&[Some(xs)], &reads, [y], |_| backward)?;
    Ok(y)
}

/// Checks the tables against an input of `shape`, with the dtype and device of `like`, and
/// describes the rotation to the kernels.
fn plan(op: &str, like: &Tensor, shape: &[usize], rope: &Rope, order: Order) -> Result<Rotation> {
    let Rope { cos, sin, .. } = rope;
    kernels::check_supported(like, format_args!("{op}: the input"))?;
    Pair {
        op,
        given: ("cos", cos),
        like: ("the input", like),
    }
    .same_dtype_or_f32()?
    .same_device()?;
    rope.check_tables(op)?;
    let half = cos.dims().last().copied().unwrap_or(0);
    let [batches, heads, times, size] = order.sizes(op, shape)?;
    let table_rows = match *cos.dims() {
        [rows, _] => Some(rows),
        [table_batches, rows, _] if table_batches == batches => Some(rows),
        _ => None,
    };
    if rope.has_positions && table_rows != Some(times) {
        bail!(
            "{op}: the positions have shape {:?} and the input {shape:?}; they must be \
             [{batches}, {times}] or [{times}]",
            &cos.dims()[..cos.rank() - 1]
        );
    }
    let covers_the_times = table_rows.is_some_and(|rows| rows >= times);
    let fits_a_head = size == 2 * half || (rope.partial && size > 2 * half);
    if !covers_the_times || !fits_a_head {
        bail!(
            "{op}: cos has shape {:?} and the input {shape:?}; it must be [time, size/2] or \
             [batch, time, size/2], for a size of {size} and {times} times or more. Only \
             `Rope::partial` takes a narrower one",
            cos.dims()
        );
    }
    let rows_per_time = if order == Order::HeadsFirst { 1 } else { heads };
    let rows_per_batch = heads * times;
    Ok(Rotation {
        cos: dense(cos)?,
        sin: dense(sin)?,
        half,
        size,
        rows_per_time,
        times,
        rows_per_batch,
        interleaved: rope.interleaved,
    })
}
