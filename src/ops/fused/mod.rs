//! The trait [`Fused`], which has the usual methods of `Tensor` as ops of this crate.

mod elementwise;
mod gather;
pub(crate) mod indexing;
mod matmul;
mod reduce;
mod statistics;

pub(crate) use elementwise::{Unary, affine, unary};
pub(crate) use matmul::matmul;

use super::Gelu;
use crate::autograd::{Wanted, attach, attach_image, only};
use crate::kernels::Output;
use crate::kernels::index::scatter::Mode;
use crate::kernels::layout::channels::{to_last, view_first};
use crate::kernels::norm::channel_norm::Upstream;
use candle_core::shape::{Dim, Dims, ShapeWithOneHole};
use candle_core::{DType, Result, Tensor};
use elementwise::{Binary, binary};
use reduce::Reduction;
use statistics::Extreme;

mod sealed {
    pub trait Sealed {}
    impl Sealed for candle_core::Tensor {}
}

/// The methods of `Tensor` that models use between layers, as ops of this crate. Each has the name
/// of candle's method with `fused_` before it, or of PyTorch's where candle has none.
///
/// candle's own methods mix with this crate's ops, and get the same right gradients before one of
/// them or under `scaler.backward`. What these methods change is the forward pass: they take every
/// sum in f32, where candle sums in the half type, and several have faster kernels.
///
/// Operands broadcast, and may have any strides. They are f32, f16 or bf16, and all have one dtype.
///
/// ```
/// use candle_apex::ops::Fused;
/// # use candle_core::{DType, Device, Tensor, Var};
///
/// let xs = Tensor::ones((2048, 4), DType::BF16, &Device::Cpu)?;
/// let bias = Var::zeros(4, DType::BF16, &Device::Cpu)?;
/// let grads = xs.fused_add(&bias)?.fused_relu()?.fused_sum_all()?.backward()?;
/// // A sum of these 2,048 ones in bf16 would stall at 256.
/// assert_eq!(grads.get(&bias).unwrap().to_dtype(DType::F32)?.to_vec1::<f32>()?, [2048.0; 4]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub trait Fused: sealed::Sealed {
    /// `self + rhs`.
    fn fused_add(&self, rhs: &Tensor) -> Result<Tensor>;
    /// `self − rhs`.
    fn fused_sub(&self, rhs: &Tensor) -> Result<Tensor>;
    /// `self · rhs`, element by element.
    fn fused_mul(&self, rhs: &Tensor) -> Result<Tensor>;
    /// `self / rhs`.
    fn fused_div(&self, rhs: &Tensor) -> Result<Tensor>;
    /// `self · mul + add` of three tensors, computed in f32. A residual connection with a gate is
    /// `branch.fused_mul_add(&gate, &residual)`.
    fn fused_mul_add(&self, mul: &Tensor, add: &Tensor) -> Result<Tensor>;
    /// `self · mul + add`. Unlike candle's, it does not round the two numbers to the tensor's
    /// dtype.
    fn fused_affine(&self, mul: f64, add: f64) -> Result<Tensor>;
    /// A cast. If either dtype is not f32, f16 or bf16, it is candle's cast.
    fn fused_to_dtype(&self, dtype: DType) -> Result<Tensor>;

    /// [`relu`](super::relu).
    fn fused_relu(&self) -> Result<Tensor>;
    /// [`silu`](super::silu).
    fn fused_silu(&self) -> Result<Tensor>;
    /// GELU's tanh form.
    fn fused_gelu(&self) -> Result<Tensor>;
    /// The exact GELU.
    fn fused_gelu_erf(&self) -> Result<Tensor>;
    /// [`sigmoid`](super::sigmoid).
    fn fused_sigmoid(&self) -> Result<Tensor>;
    /// [`tanh`](super::tanh).
    fn fused_tanh(&self) -> Result<Tensor>;
    /// The exponential.
    fn fused_exp(&self) -> Result<Tensor>;
    /// The natural logarithm.
    fn fused_log(&self) -> Result<Tensor>;
    /// The square.
    fn fused_sqr(&self) -> Result<Tensor>;
    /// The square root.
    fn fused_sqrt(&self) -> Result<Tensor>;
    /// Holds the values within `min..=max`, either of which may be infinite. A NaN stays.
    fn fused_clamp(&self, min: f64, max: f64) -> Result<Tensor>;
    /// `ln(1 + eˣ)`, which is finite for any finite input.
    fn fused_softplus(&self) -> Result<Tensor>;

    /// The sum over `dims`, which are removed.
    fn fused_sum(&self, dims: impl Dims) -> Result<Tensor>;
    /// The sum over `dims`, which are left with a size of 1.
    fn fused_sum_keepdim(&self, dims: impl Dims) -> Result<Tensor>;
    /// The sum of all elements.
    fn fused_sum_all(&self) -> Result<Tensor>;
    /// The mean over `dims`, which are removed.
    fn fused_mean(&self, dims: impl Dims) -> Result<Tensor>;
    /// The mean over `dims`, which are left with a size of 1.
    fn fused_mean_keepdim(&self, dims: impl Dims) -> Result<Tensor>;
    /// The mean of all elements.
    fn fused_mean_all(&self) -> Result<Tensor>;
    /// The maximum over `dims`, which are removed. It is NaN if an element is, and the elements that
    /// equal it share its gradient.
    fn fused_max(&self, dims: impl Dims) -> Result<Tensor>;
    /// The maximum over `dims`, which are left with a size of 1.
    fn fused_max_keepdim(&self, dims: impl Dims) -> Result<Tensor>;
    /// The minimum over `dims`, which are removed.
    fn fused_min(&self, dims: impl Dims) -> Result<Tensor>;
    /// The minimum over `dims`, which are left with a size of 1.
    fn fused_min_keepdim(&self, dims: impl Dims) -> Result<Tensor>;
    /// The unbiased variance over `dims`, which are removed.
    fn fused_var(&self, dims: impl Dims) -> Result<Tensor>;
    /// The unbiased variance over `dims`, which are left with a size of 1.
    fn fused_var_keepdim(&self, dims: impl Dims) -> Result<Tensor>;
    /// `ln Σ eˣ` over `dims`, which are removed.
    fn fused_log_sum_exp(&self, dims: impl Dims) -> Result<Tensor>;

    /// The logarithm of the softmax along `dim`.
    fn fused_log_softmax(&self, dim: impl Dim) -> Result<Tensor>;
    /// Divides the vectors along `dim` by their length, or by `eps` if that is larger.
    fn fused_normalize(&self, dim: impl Dim, eps: f64) -> Result<Tensor>;
    /// The running sums along `dim`.
    fn fused_cumsum(&self, dim: impl Dim) -> Result<Tensor>;
    /// The `k` largest values along `dim`, the largest first, and their u32 indexes. A NaN is larger
    /// than any number, and of equal values the first is taken.
    fn fused_topk(&self, k: usize, dim: impl Dim) -> Result<(Tensor, Tensor)>;

    /// `[.., m, k]` times `[.., k, n]`, in any layout. The leading dimensions broadcast.
    fn fused_matmul(&self, rhs: &Tensor) -> Result<Tensor>;

    /// Joins tensors along `dim`.
    fn fused_cat<A: AsRef<Tensor>>(tensors: &[A], dim: impl Dim) -> Result<Tensor>;
    /// Cuts `dim` into parts of these `sizes`, each a contiguous copy. `narrow` and `chunk` give
    /// views instead.
    fn fused_split(&self, sizes: &[usize], dim: impl Dim) -> Result<Vec<Tensor>>;
    /// The slices along `dim` that a vector of `indexes` names. An index that is out of range is an
    /// error.
    fn fused_index_select(&self, indexes: &Tensor, dim: impl Dim) -> Result<Tensor>;
    /// For each of the `indexes`, the element that it names along `dim`. In the other dimensions they
    /// have the tensor's sizes. An index that is out of range is an error.
    fn fused_gather(&self, indexes: &Tensor, dim: impl Dim) -> Result<Tensor>;
    /// Adds each slice of `source` along `dim` to the slice that a vector of `indexes` names. An
    /// index that is out of range is an error.
    fn fused_index_add(&self, indexes: &Tensor, source: &Tensor, dim: impl Dim) -> Result<Tensor>;
    /// Writes each element of `source` over the one that its index along `dim` names. Where an index
    /// repeats, the last value stays.
    fn fused_scatter(&self, indexes: &Tensor, source: &Tensor, dim: impl Dim) -> Result<Tensor>;
    /// Adds each element of `source` to the one that its index along `dim` names.
    fn fused_scatter_add(&self, indexes: &Tensor, source: &Tensor, dim: impl Dim)
    -> Result<Tensor>;
    /// `on_true` where these integers are not 0, and `on_false` elsewhere.
    fn fused_where_cond(&self, on_true: &Tensor, on_false: &Tensor) -> Result<Tensor>;
    /// `reshape`. If the tensor is strided, this crate's kernel makes the copy.
    fn fused_reshape(&self, shape: impl ShapeWithOneHole) -> Result<Tensor>;
    /// `contiguous`. If the tensor is strided, this crate's kernel makes the copy.
    fn fused_contiguous(&self) -> Result<Tensor>;
}

impl Fused for Tensor {
    fn fused_add(&self, rhs: &Tensor) -> Result<Tensor> {
        binary(Binary::Add, self, rhs)
    }

    fn fused_sub(&self, rhs: &Tensor) -> Result<Tensor> {
        binary(Binary::Sub, self, rhs)
    }

    fn fused_mul(&self, rhs: &Tensor) -> Result<Tensor> {
        binary(Binary::Mul, self, rhs)
    }

    fn fused_div(&self, rhs: &Tensor) -> Result<Tensor> {
        binary(Binary::Div, self, rhs)
    }

    fn fused_mul_add(&self, mul: &Tensor, add: &Tensor) -> Result<Tensor> {
        elementwise::mul_add(self, mul, add)
    }

    fn fused_affine(&self, mul: f64, add: f64) -> Result<Tensor> {
        affine(self, mul, add, self.dtype())
    }

    fn fused_to_dtype(&self, dtype: DType) -> Result<Tensor> {
        elementwise::to_dtype(self, dtype)
    }

    fn fused_relu(&self) -> Result<Tensor> {
        super::relu(self)
    }

    fn fused_silu(&self) -> Result<Tensor> {
        super::silu(self)
    }

    fn fused_gelu(&self) -> Result<Tensor> {
        super::gelu(self, Gelu::Tanh)
    }

    fn fused_gelu_erf(&self) -> Result<Tensor> {
        super::gelu(self, Gelu::Erf)
    }

    fn fused_sigmoid(&self) -> Result<Tensor> {
        super::sigmoid(self)
    }

    fn fused_tanh(&self) -> Result<Tensor> {
        super::tanh(self)
    }

    fn fused_exp(&self) -> Result<Tensor> {
        unary(Unary::EXP, self)
    }

    fn fused_log(&self) -> Result<Tensor> {
        unary(Unary::LOG, self)
    }

    fn fused_sqr(&self) -> Result<Tensor> {
        unary(Unary::SQR, self)
    }

    fn fused_sqrt(&self) -> Result<Tensor> {
        unary(Unary::SQRT, self)
    }

    fn fused_clamp(&self, min: f64, max: f64) -> Result<Tensor> {
        elementwise::clamp(self, min, max)
    }

    fn fused_softplus(&self) -> Result<Tensor> {
        elementwise::softplus(self)
    }

    fn fused_sum(&self, dims: impl Dims) -> Result<Tensor> {
        Reduction::Sum.over(self, dims)
    }

    fn fused_sum_keepdim(&self, dims: impl Dims) -> Result<Tensor> {
        Reduction::Sum.over_keepdim(self, dims)
    }

    fn fused_sum_all(&self) -> Result<Tensor> {
        self.fused_sum(Vec::from_iter(0..self.rank()))
    }

    fn fused_mean(&self, dims: impl Dims) -> Result<Tensor> {
        Reduction::Mean.over(self, dims)
    }

    fn fused_mean_keepdim(&self, dims: impl Dims) -> Result<Tensor> {
        Reduction::Mean.over_keepdim(self, dims)
    }

    fn fused_mean_all(&self) -> Result<Tensor> {
        self.fused_mean(Vec::from_iter(0..self.rank()))
    }

    fn fused_max(&self, dims: impl Dims) -> Result<Tensor> {
        statistics::extreme(Extreme::Max, self, dims, false)
    }

    fn fused_max_keepdim(&self, dims: impl Dims) -> Result<Tensor> {
        statistics::extreme(Extreme::Max, self, dims, true)
    }

    fn fused_min(&self, dims: impl Dims) -> Result<Tensor> {
        statistics::extreme(Extreme::Min, self, dims, false)
    }

    fn fused_min_keepdim(&self, dims: impl Dims) -> Result<Tensor> {
        statistics::extreme(Extreme::Min, self, dims, true)
    }

    fn fused_var(&self, dims: impl Dims) -> Result<Tensor> {
        statistics::variance(self, dims, false)
    }

    fn fused_var_keepdim(&self, dims: impl Dims) -> Result<Tensor> {
        statistics::variance(self, dims, true)
    }

    fn fused_log_sum_exp(&self, dims: impl Dims) -> Result<Tensor> {
        statistics::log_sum_exp(self, dims)
    }

    fn fused_log_softmax(&self, dim: impl Dim) -> Result<Tensor> {
        statistics::log_softmax(self, dim.to_index(self.shape(), "log_softmax")?)
    }

    fn fused_normalize(&self, dim: impl Dim, eps: f64) -> Result<Tensor> {
        statistics::normalize(self, dim.to_index(self.shape(), "normalize")?, eps)
    }

    fn fused_cumsum(&self, dim: impl Dim) -> Result<Tensor> {
        statistics::cumsum(self, dim.to_index(self.shape(), "cumsum")?)
    }

    fn fused_topk(&self, k: usize, dim: impl Dim) -> Result<(Tensor, Tensor)> {
        statistics::top_k(self, k, dim.to_index(self.shape(), "topk")?)
    }

    fn fused_matmul(&self, rhs: &Tensor) -> Result<Tensor> {
        matmul(self, rhs)
    }

    fn fused_cat<A: AsRef<Tensor>>(tensors: &[A], dim: impl Dim) -> Result<Tensor> {
        let tensors: Vec<&Tensor> = tensors.iter().map(AsRef::as_ref).collect();
        gather::cat(&tensors, dim)
    }

    fn fused_split(&self, sizes: &[usize], dim: impl Dim) -> Result<Vec<Tensor>> {
        gather::split(self, sizes, dim.to_index(self.shape(), "split")?)
    }

    fn fused_index_select(&self, indexes: &Tensor, dim: impl Dim) -> Result<Tensor> {
        indexing::index_select(self, indexes, dim.to_index(self.shape(), "index_select")?)
    }

    fn fused_gather(&self, indexes: &Tensor, dim: impl Dim) -> Result<Tensor> {
        indexing::gather(self, indexes, dim.to_index(self.shape(), "gather")?)
    }

    fn fused_index_add(&self, indexes: &Tensor, source: &Tensor, dim: impl Dim) -> Result<Tensor> {
        indexing::index_add(
            self,
            indexes,
            source,
            dim.to_index(self.shape(), "index_add")?,
        )
    }

    fn fused_scatter(&self, indexes: &Tensor, source: &Tensor, dim: impl Dim) -> Result<Tensor> {
        let dim = dim.to_index(self.shape(), "scatter")?;
        indexing::scatter(Mode::Write, self, indexes, source, dim)
    }

    fn fused_scatter_add(
        &self,
        indexes: &Tensor,
        source: &Tensor,
        dim: impl Dim,
    ) -> Result<Tensor> {
        let dim = dim.to_index(self.shape(), "scatter_add")?;
        indexing::scatter(Mode::Add, self, indexes, source, dim)
    }

    fn fused_where_cond(&self, on_true: &Tensor, on_false: &Tensor) -> Result<Tensor> {
        elementwise::where_cond(self, on_true, on_false)
    }

    fn fused_reshape(&self, shape: impl ShapeWithOneHole) -> Result<Tensor> {
        self.fused_contiguous()?.reshape(shape)
    }

    fn fused_contiguous(&self) -> Result<Tensor> {
        gather::contiguous(self)
    }
}

/// [`attach`] for one new `result`, which is contiguous or has its channels last. `backward(index, dy)`
/// gives the gradient of the input at `index`, and is called only if that is wanted.
fn record(
    inputs: &[&Tensor],
    reads: &[Option<&Tensor>],
    result: Tensor,
    backward: impl Fn(usize, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
    if !result.is_contiguous() {
        let backward = move |upstream: Upstream, wanted: &Wanted| {
            let dy = view_first(&upstream.total()?)?;
            wanted_grads(wanted, |index| backward(index, &dy))
        };
        return attach_image(&inputs, reads, to_last(&result)?, |_| backward);
    }
    let backward = move |grads: &[Option<Tensor>], wanted: &Wanted| {
        let dy = only(grads)?;
        wanted_grads(wanted, |index| backward(index, dy))
    };
    let [result] = attach(&inputs, reads, [Output::take(result)?], |_| backward)?;
    Ok(result)
}

/// `gradient(index)` for each input whose gradient is wanted, and `None` for the others.
fn wanted_grads(
    wanted: &[bool],
    gradient: impl Fn(usize) -> Result<Tensor>,
) -> Result<Vec<Option<Tensor>>> {
    let mut grads = vec![None; wanted.len()];
    for (index, &is_wanted) in wanted.iter().enumerate() {
        if is_wanted {
            grads[index] = Some(gradient(index)?);
        }
    }
    Ok(grads)
}

/// The values in f32, outside any graph.
fn wide(tensor: &Tensor) -> Result<Tensor> {
    crate::kernels::matmul::product::narrowed(tensor.detach(), DType::F32)
}
