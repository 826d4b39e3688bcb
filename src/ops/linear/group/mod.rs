//! Linear layers that share an input, with any adapters, NF4 and FP8.
//!
//! Their results are the parts of one product, and the input's gradient is one sum of products. A
//! weight in NF4 is expanded for each pass, and not kept. This file has the forward pass.

mod backward;
mod member;

pub use backward::Upstream;

use super::Layer;
use super::links::Links;
use super::low_rank::LowRank;
use super::matrices::Matrices;
use crate::kernels::dense;
use crate::kernels::matmul::fp8::{self, Cast, Join, Usage};
use crate::kernels::matmul::fused::{FusedProduct, Right, Term};
use crate::kernels::matmul::operand::Operand;
use crate::kernels::matmul::product::operand;
use crate::kernels::matmul::scale::Format;
use candle_core::{Context, DType, Result, Tensor};
use member::Member;

pub struct Group {
    members: Vec<Member>,
    dtype: DType,
    pub is_fp8: bool,
    wants_input_grad: bool,
    /// Whether a weight is sharded. Its cast to FP8 is then not kept for backward, since the whole
    /// weight should be in memory only while it is used.
    is_sharded: bool,
    /// The adapters and their hidden values, which forward leaves for backward.
    low_rank: Option<LowRank>,
    /// The weights' columnwise cast to FP8, which forward leaves for backward.
    columnwise_weights: Vec<Operand>,
}

impl Group {
    /// The layers must have been checked against the input, which has this many `rows`. Either all
    /// are in FP8, or none is.
    pub fn new(layers: &[&Layer], rows: usize, wants_input_grad: bool) -> Result<(Self, Links)> {
        let first = layers[0];
        // An empty input has no amax, and nothing to multiply.
        let is_fp8 = first.is_fp8 && rows != 0;
        if is_fp8 {
            fp8::check_device(first.weight.device())?;
        }
        let mut links = Links::default();
        let mut members = Vec::new();
        for layer in layers {
            members.push(Member::new(layer, wants_input_grad, &mut links));
        }
        let group = Self {
            members,
            dtype: first.weight.dtype(),
            is_fp8,
            wants_input_grad,
            is_sharded: layers.iter().any(|layer| layer.is_sharded),
            low_rank: None,
            columnwise_weights: Vec::new(),
        };
        Ok((group, links))
    }

    pub fn trains_weights(&self) -> bool {
        self.members.iter().any(|member| member.trains.weight)
    }

    fn trains_adapter_a(&self) -> bool {
        self.members.iter().any(|member| member.trains.adapter_a)
    }

    /// Whether backward needs the input.
    pub fn reads_input(&self) -> bool {
        self.trains_weights() || self.trains_adapter_a()
    }

    /// Whether the input or any parameter gets a gradient.
    pub fn wants_grads(&self) -> bool {
        self.wants_input_grad || self.members.iter().any(|member| member.trains.any())
    }

    pub fn has_adapters(&self) -> bool {
        self.members.iter().any(|member| member.adapter().is_some())
    }

    pub fn has_biases(&self) -> bool {
        self.members.iter().any(|member| member.bias().is_some())
    }

    /// The input in the forms that forward and backward take.
    pub fn input(&self, xs: &Tensor) -> Result<Matrices> {
        let usage = Usage {
            rowwise: true,
            columnwise: self.trains_weights(),
        };
        self.input_for(xs, usage)
    }

    /// The input as a matrix. A group in FP8 also casts it, to the copies that `usage` names.
    pub fn input_for(&self, xs: &Tensor, usage: Usage) -> Result<Matrices> {
        self.to_matrices(std::slice::from_ref(xs), Format::E4m3, usage)
    }

    /// Frees the forms of the input that backward does not need.
    pub fn saved_input(&self, mut x: Matrices) -> Matrices {
        let needs_plain = self.trains_adapter_a() || (self.trains_weights() && !self.is_fp8);
        if !needs_plain {
            x.plain.clear();
        }
        if let Some(cast) = &mut x.fp8 {
            cast.rowwise.clear();
        }
        x
    }

    /// Returns the product whose parts are the layers' results, for the caller to run.
    pub fn forward(&mut self, x: &Matrices) -> Result<FusedProduct> {
        if self.has_adapters() {
            let adapters = Vec::from_iter(self.members.iter().map(Member::adapter));
            self.low_rank = Some(LowRank::new(&adapters, &x.plain[0])?);
        }
        let mut rights = Vec::new();
        for weight in self.weights_for_forward()? {
            rights.push(Some(Right::whole(weight)));
        }
        let left = x.rowwise()?.remove(0);
        let mut terms = vec![Term { left, rights }];
        if let Some(low_rank) = &self.low_rank {
            terms.push(low_rank.term()?);
        }
        let mut biases = Vec::new();
        for member in &self.members {
            biases.push(member.bias().map(operand).transpose()?);
        }
        Ok(FusedProduct {
            terms,
            biases,
            dropped: Vec::new(),
            dtype: self.dtype,
        })
    }

    /// Each layer's weight. In FP8, the same cast also writes the copy that backward will take.
    fn weights_for_forward(&mut self) -> Result<Vec<Operand>> {
        if self.is_fp8 {
            let cast = self.cast_weights(Usage {
                rowwise: true,
                columnwise: self.wants_input_grad && !self.is_sharded,
            })?;
            self.columnwise_weights = cast.columnwise;
            return Ok(cast.rowwise);
        }
        let mut weights = Vec::new();
        for member in &self.members {
            weights.push(Operand::unscaled(member.weight_for_product()?));
        }
        Ok(weights)
    }

    fn cast_weights(&self, usage: Usage) -> Result<Cast> {
        let mut weights = Vec::new();
        for member in &self.members {
            weights.push(member.weight_in(self.dtype)?);
        }
        fp8::cast(&weights, Join::Stacked, Format::E4m3, usage)
    }

    /// Joins each tensor's leading dimensions. A group in FP8 also casts them, with one scale.
    fn to_matrices(&self, tensors: &[Tensor], format: Format, usage: Usage) -> Result<Matrices> {
        let mut matrices = Matrices::default();
        for tensor in tensors {
            let last_and_leading = tensor.dims().split_last();
            let (&width, leading) = last_and_leading.context("a layer's input is a scalar")?;
            let rows: usize = leading.iter().product();
            matrices.plain.push(dense(tensor)?.reshape((rows, width))?);
        }
        if self.is_fp8 {
            matrices.fp8 = Some(fp8::cast(&matrices.plain, Join::SideBySide, format, usage)?);
        }
        Ok(matrices)
    }
}
