//! The products of linear layers that work together: several that share an input, sums of several,
//! and rope or an activation on their results.
//!
//! Hopper has one kernel for each of these, and all GPUs from sm_80 on have one for few rows. On
//! other devices, and where those kernels would be slower, they are composed of plain products and
//! elementwise kernels.

#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "cuda")]
mod few_rows;

use super::operand::Operand;
use super::product::{narrowed, result_dtype};
use super::thin::{self, DroppedTerm};
use crate::kernels::Output;
use crate::kernels::attention::rope::{Direction, QkRope, Rope};
use crate::kernels::elementwise::pointwise::{Gelu, Glu, Op, map};
use crate::kernels::elementwise::random::Dropout;
use crate::kernels::runtime::device::empty;
use candle_core::{Context, DType, Device, Result, Tensor};
use std::ops::Range;

/// The right operand of a term, which may cover only some of the left operand's depth.
pub struct Right {
    pub operand: Operand,
    /// The column of the left operand that meets this operand's first column.
    pub start: usize,
}

impl Right {
    /// An operand that covers all of the left operand's depth.
    pub fn whole(operand: Operand) -> Self {
        Self { operand, start: 0 }
    }
}

/// One left operand, and what it is multiplied by for each part of the result.
pub struct Term {
    pub left: Operand,
    /// `None` where the term adds nothing to a part. The first term adds to every part.
    pub rights: Vec<Option<Right>>,
}

/// A product whose result has several parts, such as q, k and v. Each part is the sum of
/// `left · rightᵀ` over the terms, plus its bias.
pub struct FusedProduct {
    pub terms: Vec<Term>,
    /// An entry for each part, in the dtype of float operands.
    pub biases: Vec<Option<Tensor>>,
    /// If there are any, the last term is the sum of these stretches, each after its dropout. Only a
    /// product with one part and no bias may have them.
    pub dropped: Vec<Stretch>,
    /// The dtype of the results.
    pub dtype: DType,
}

/// Hopper's kernel needs each [`Stretch`] to start at a multiple of this depth.
pub const STRETCH_ALIGNMENT: usize = 16;

/// One adapter's share of a term's depth. Between two stretches, both operands hold zeros.
pub struct Stretch {
    pub depth: Range<usize>,
    pub dropout: Dropout,
}

/// What Hopper's kernel makes of the sums. `cuda/matmul/fused/args.cuh` lists each one's outputs.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub enum Epilogue<'a> {
    Plain,
    Rope(&'a Rope),
    Glu {
        kind: Glu,
        keeps_gate_up: bool,
    },
    GluBackward {
        kind: Glu,
        gate_up: &'a [Tensor; 2],
        wants_value: bool,
    },
    Gelu {
        kind: Gelu,
        wants_slope: bool,
    },
    /// The second output is the column sums of the first.
    Times {
        factors: &'a Tensor,
        wants_sums: bool,
    },
}

/// The outputs of the fused kernel. Those that were not wanted are `None`.
type Outputs = [Option<Tensor>; 3];

impl FusedProduct {
    /// Whether the fused kernels exist for this tensor's device and dtype.
    pub fn has_kernels(like: &Tensor) -> bool {
        crate::kernels::IS_HOPPER && like.device().is_cuda() && like.dtype() != DType::F32
    }

    /// Returns each part.
    pub fn run(&self) -> Result<Vec<Tensor>> {
        if let Some(parts) = self.try_fused(Epilogue::Plain)? {
            return Ok(parts.into_iter().flatten().collect());
        }
        (0..self.parts()).map(|part| self.compose(part)).collect()
    }

    /// Returns the only part.
    pub fn run_one(&self) -> Result<Tensor> {
        Ok(self.run()?.remove(0))
    }

    /// Returns the parts q, k and v, with q and k rotated.
    pub fn rotated(&self, rope: &QkRope) -> Result<Vec<Tensor>> {
        if let Some(fusable) = rope.fusable()
            && let Some(parts) = self.try_fused(Epilogue::Rope(fusable))?
        {
            return Ok(parts.into_iter().flatten().collect());
        }
        let mut parts = self.run()?;
        rope.apply(&mut parts, Direction::Forward)?;
        Ok(parts)
    }

    /// Takes the two parts as gate and up. Returns `activation(gate) · up`, and gate and up if they are
    /// to be kept.
    pub fn glu(&self, kind: Glu, keeps_gate_up: bool) -> Result<(Tensor, Option<[Tensor; 2]>)> {
        if let Some([gate, up, Some(value)]) = self.try_fused(Epilogue::Glu {
            kind,
            keeps_gate_up,
        })? {
            let gate_up = gate.zip(up).map(|(gate, up)| [gate, up]);
            return Ok((value, gate_up));
        }
        let gate_up = [self.compose(0)?, self.compose(1)?];
        let value = glu(kind, &gate_up)?;
        Ok((value, keeps_gate_up.then_some(gate_up)))
    }

    /// Takes the only part as the gradient of `activation(gate) · up`. Returns the gradients of gate and
    /// up, and `activation(gate) · up` itself if it is wanted.
    pub fn glu_backward(
        &self,
        kind: Glu,
        gate_up: &[Tensor; 2],
        wants_value: bool,
    ) -> Result<([Tensor; 2], Option<Tensor>)> {
        let epilogue = Epilogue::GluBackward {
            kind,
            gate_up,
            wants_value,
        };
        if let Some([Some(dgate), Some(dup), value]) = self.try_fused(epilogue)? {
            return Ok(([dgate, dup], value));
        }
        let [gate, up] = gate_up;
        let grads = map(Op::GluBackward(kind), &[gate, up, &self.compose(0)?])?;
        let mut value = None;
        if wants_value {
            value = Some(glu(kind, gate_up)?);
        }
        Ok((grads.map(Output::into_tensor), value))
    }

    /// Returns the GELU of the only part, and GELU's slope there if it is wanted. Without a fused
    /// kernel that is faster it returns `None`, since cuBLASLt then has a better way.
    pub fn gelu(&self, kind: Gelu, wants_slope: bool) -> Result<Option<(Tensor, Option<Tensor>)>> {
        match self.try_fused(Epilogue::Gelu { kind, wants_slope })? {
            Some([Some(value), slope, _]) => Ok(Some((value, slope))),
            _ => Ok(None),
        }
    }

    /// Returns the only part, multiplied element by element with a dense matrix of its shape. If its
    /// column sums are wanted and the same kernel can take them, it returns those too.
    pub fn times(&self, factors: &Tensor, wants_sums: bool) -> Result<(Tensor, Option<Tensor>)> {
        let epilogue = Epilogue::Times {
            factors,
            wants_sums,
        };
        if let Some([Some(product), sums, _]) = self.try_fused(epilogue)? {
            return Ok((product, sums));
        }
        let [product] = map(Op::Mul, &[&self.compose(0)?, factors])?;
        Ok((product.into_tensor(), None))
    }

    fn device(&self) -> &Device {
        self.terms[0].left.values.device()
    }

    fn parts(&self) -> usize {
        self.biases.len()
    }

    fn rows(&self) -> usize {
        self.terms[0].left.values.dims()[0]
    }

    fn columns(&self, part: usize) -> usize {
        match &self.terms[0].rights[part] {
            Some(right) => right.operand.values.dims()[0],
            None => 0,
        }
    }

    /// A part's bias, if it has one. A kernel reads as much of it as the part has columns.
    #[cfg(feature = "cuda")]
    fn checked_bias(&self, part: usize) -> Result<Option<&Tensor>> {
        let columns = self.columns(part);
        match &self.biases[part] {
            Some(bias) if bias.dims() != [columns] => {
                candle_core::bail!("the bias {bias:?} does not fit a product of {columns} columns")
            }
            bias => Ok(bias.as_ref()),
        }
    }

    /// Runs a fused kernel, if there is one and it is faster than separate kernels.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    fn try_fused(&self, epilogue: Epilogue) -> Result<Option<Outputs>> {
        match self.device() {
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) => {
                let gpu = crate::kernels::runtime::cuda::Gpu::new(gpu);
                match few_rows::run(&gpu, self, epilogue)? {
                    Some(outputs) => Ok(Some(outputs)),
                    None => cuda::run(&gpu, self, epilogue),
                }
            }
            _ => Ok(None),
        }
    }

    /// Computes one part from plain products.
    fn compose(&self, part: usize) -> Result<Tensor> {
        let mut terms = &self.terms[..];
        let out = if self.dropped.is_empty() {
            let shape = (self.rows(), self.columns(part));
            empty(
                shape,
                result_dtype(self.dtype, self.device()),
                self.device(),
            )?
        } else {
            terms = &terms[..terms.len() - 1];
            self.dropped_term()?
        };
        let mut bias = self.biases[part].as_ref();
        let mut accumulate = !self.dropped.is_empty();
        // An adapter's small term is the last, and runs first. The large product then adds to its
        // result, and has enough arithmetic to hide the time of reading it.
        for term in terms.iter().rev() {
            let Some(right) = &term.rights[part] else {
                continue;
            };
            let depth = right.operand.values.dim(1)?;
            let left = term.left.narrow(1, right.start, depth)?;
            left.multiply(&right.operand, bias.take(), accumulate, &out)?;
            accumulate = true;
        }
        narrowed(out, self.dtype)
    }

    fn dropped_term(&self) -> Result<Tensor> {
        let term = &self.terms[self.terms.len() - 1];
        let right = term.rights[0]
            .as_ref()
            .context("a dropped term has no right operand")?;
        let mut parts = Vec::new();
        for Stretch { depth, dropout } in &self.dropped {
            parts.push(DroppedTerm {
                left: term.left.values.narrow(1, depth.start, depth.len())?,
                right: right.operand.values.narrow(1, depth.start, depth.len())?,
                dropout,
            });
        }
        thin::expand(&parts)
    }
}

/// `activation(gate) · up`, as a kernel of its own.
pub fn glu(kind: Glu, [gate, up]: &[Tensor; 2]) -> Result<Tensor> {
    let [value] = map(Op::Glu(kind), &[gate, up])?;
    Ok(value.into_tensor())
}
