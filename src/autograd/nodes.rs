//! Joins a fused op to candle's graph.

use super::tokens::{Address, Link, Node, Outlet, Source};
use crate::kernels::Output;
use candle_core::{Device, Result, Tensor, bail};
use std::sync::{Arc, OnceLock};

/// Takes the gradient of each output, where one came, and which inputs want a gradient. Gives a
/// gradient for each input; those not wanted may be `None`.
pub trait Backward:
    Fn(&[Option<Tensor>], &[bool]) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static
{
}
impl<F: Fn(&[Option<Tensor>], &[bool]) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static> Backward
    for F
{
}

/// Makes `outputs`, already computed from `inputs`, part of the graph. All are on one device.
///
/// `make_backward` is called only if an input is tracked. It gets the outputs outside the graph, and
/// whatever it keeps must be detached likewise, or the graph would hold itself alive.
pub fn attach<const N: usize, B: Backward>(
    inputs: &[Option<&Tensor>],
    outputs: [Output; N],
    make_backward: impl FnOnce([Tensor; N]) -> B,
) -> Result<[Tensor; N]> {
    let array = |tensors: Vec<Tensor>| std::array::from_fn(|i| tensors[i].clone());
    attach_all(inputs, outputs.into(), |detached| make_backward(array(detached))).map(array)
}

/// [`attach`] for any number of outputs.
pub fn attach_all<B: Backward>(
    inputs: &[Option<&Tensor>],
    outputs: Vec<Output>,
    make_backward: impl FnOnce(Vec<Tensor>) -> B,
) -> Result<Vec<Tensor>> {
    let sources =
        inputs.iter().map(|input| input.filter(|input| input.track_op()).map(Source::of).transpose());
    join(sources.collect::<Result<_>>()?, outputs, make_backward)
}

/// [`attach`] for an op whose one output is on `device`, and whose one input is elsewhere.
pub fn attach_across(
    input: &Tensor,
    device: &Device,
    output: Output,
    backward: impl Backward,
) -> Result<Tensor> {
    let source = (input.track_op() && input.dtype().is_float()).then(|| Source::of(input)?.moved_to(device));
    Ok(join(vec![source.transpose()?], vec![output], |_| backward)?.remove(0))
}

fn join<B: Backward>(
    sources: Vec<Option<Source>>,
    outputs: Vec<Output>,
    make_backward: impl FnOnce(Vec<Tensor>) -> B,
) -> Result<Vec<Tensor>> {
    let mut tokens: Vec<Tensor> = sources.iter().flatten().map(|source| source.token.clone()).collect();
    if tokens.is_empty() {
        return Ok(outputs.into_iter().map(Output::into_tensor).collect());
    }
    let node = Arc::new(Node {
        outputs: outputs.len(),
        mailbox: Arc::default(),
        inputs: sources.into_iter().map(|source| source.map(|source| source.address)).collect(),
        backward: OnceLock::new(),
    });
    // The joint goes last, so that candle visits it straight after the node, as `Mailbox` needs.
    while tokens.len() > 3 {
        let joint = Link(None).apply(&tokens.split_off(tokens.len() - 3))?;
        tokens.push(joint);
    }
    let token = Link(Some(node.clone())).apply(&tokens)?;

    let open = |(output, value)| {
        Outlet::open(
            Source {
                token: token.clone(),
                address: Address { mailbox: node.mailbox.clone(), output, _inlet: None },
            },
            value,
        )
    };
    let visible = outputs.into_iter().enumerate().map(open).collect::<Result<Vec<_>>>()?;
    node.backward.get_or_init(|| Box::new(make_backward(visible.iter().map(Tensor::detach).collect())));
    Ok(visible)
}

/// The gradient of an op with one output, whose backward runs only if it has one.
pub fn only(grads: &[Option<Tensor>]) -> Result<&Tensor> {
    match grads {
        [Some(grad)] => Ok(grad),
        _ => bail!("an op with one output was not given one gradient"),
    }
}
