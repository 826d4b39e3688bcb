use crate::autograd::{attach, only};
use crate::check::Pair;
use crate::kernels::{Output, axpby::cast, matmul::operand};
use crate::version::Version;
use candle_core::{DType, Result, Tensor};

/// `a.matmul(b)` that also works for bf16 on the CPU, where candle has none.
///
/// On the CPU, half types are multiplied in f32 and rounded once. Anything else goes to candle.
pub fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if !a.device().is_cpu() || !matches!(a.dtype(), DType::F16 | DType::BF16) {
        return unshared(a)?.matmul(&unshared(b)?);
    }
    Pair { op: "matmul", given: ("the right operand", b), like: ("the left one", a) }
        .same_dtype()?
        .same_device()?;
    let (dtype, saved) = (a.dtype(), [a.detach(), b.detach()]);
    let product = cast(&operand(a)?.matmul(&operand(b)?)?, dtype)?;
    let reads = [b.track_op().then_some(a), a.track_op().then_some(b)];
    let [product] = attach(&[Some(a), Some(b)], &reads, [Output::take(product)?], |_| {
        move |grads: &[Option<Tensor>], wanted: &[bool]| {
            let ([a, b], dy) = (&saved, operand(only(grads)?)?);
            let da = wanted[0].then(|| cast(&dy.matmul(&operand(b)?.t()?)?, dtype));
            let db = wanted[1].then(|| cast(&operand(a)?.t()?.matmul(&dy)?, dtype));
            Ok(vec![da.transpose()?, db.transpose()?])
        }
    })?;
    Ok(product)
}

/// candle keeps its operands locked while it waits in rayon. A task that runs meanwhile on that thread could wait for
/// a step, and the step for that lock, so within a task it gets a copy of a weight.
fn unshared(tensor: &Tensor) -> Result<Tensor> {
    let is_in_a_task = tensor.device().is_cpu() && rayon::current_thread_index().is_some();
    if is_in_a_task && Version::find(tensor).is_some() { tensor.copy() } else { Ok(tensor.clone()) }
}
