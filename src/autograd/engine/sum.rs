//! Sums the gradients that a tensor's consumers give it, with no tensor of zeros to start from.

use super::math::{add, add_into, has_kernels, rounded, wide_copy, wide_dtype};
use crate::kernels::dense;
use crate::kernels::layout::channels::{Columns, copy_columns};
use crate::kernels::matmul::product::{multiply, product};
use crate::kernels::runtime::device::empty;
use candle_core::{DType, Result, Shape, Tensor};

/// Up to this many terms are added in pairs, each in f32 and then rounded. More go into an f32 tensor.
const FEW: usize = 3;

/// More than a few terms are kept apart only while they take fewer bytes than this.
const MAX_BYTES: usize = 1 << 20;

/// A small tensor is counted as this many bytes, for its bookkeeping.
const MIN_BYTES: usize = 256;

/// What one consumer gives a tensor.
pub enum Gradient {
    Whole(Term),
    Slice(Slice),
    Product(Factors),
    /// A gradient that is zero whatever the loss, as behind `floor`. It needs no rule to run, and so
    /// cannot meet an infinite slope and become NaN.
    Zero,
}

impl Gradient {
    pub fn whole(tensor: Tensor, is_scratch: bool) -> Self {
        Self::Whole(Term { tensor, is_scratch })
    }

    pub fn tensor(&self) -> Option<&Tensor> {
        match self {
            Self::Whole(term) => Some(&term.tensor),
            Self::Slice(slice) => Some(&slice.tensor),
            Self::Product(_) | Self::Zero => None,
        }
    }
}

impl From<Tensor> for Gradient {
    fn from(tensor: Tensor) -> Self {
        Self::whole(tensor, false)
    }
}

/// A gradient of the whole tensor.
pub struct Term {
    pub tensor: Tensor,
    /// Whether nothing else holds its storage, so that the receiver may overwrite it.
    pub is_scratch: bool,
}

/// A gradient `a·b` that has not been computed yet, so that the product can add it to an earlier
/// one. That saves a pass over memory where layers share an input, as q, k and v do.
pub struct Factors {
    /// Matrices from `product::operand`.
    pub a: Tensor,
    pub b: Tensor,
    /// The gradient's shape, which has as many elements as the product.
    pub shape: Shape,
}

/// A gradient that is zero outside a range of one axis. Only that range is stored.
pub struct Slice {
    pub tensor: Tensor,
    pub axis: usize,
    pub start: usize,
    /// The shape of the whole tensor.
    pub shape: Shape,
    /// The whole tensor's axes as they lie in memory. Its gradient is put together in the same
    /// order, so that undoing a transpose before it needs no copy.
    pub order: Vec<usize>,
}

impl Slice {
    fn end(&self) -> usize {
        self.start + self.tensor.dims()[self.axis]
    }

    /// The tensor as a matrix, in which a range of the slice's axis is a range of columns.
    fn as_matrix(&self, tensor: &Tensor) -> Result<Tensor> {
        let outer_axes = self.order.iter().take_while(|&&axis| axis != self.axis);
        let rows: usize = outer_axes.map(|&axis| self.shape.dims()[axis]).product();
        dense(&tensor.permute(self.order.as_slice())?)?.reshape((rows, ()))
    }

    /// The first column of the slice in the whole tensor's matrix.
    fn first_column(&self, whole: &Tensor) -> usize {
        whole.dims()[1] / self.shape.dims()[self.axis] * self.start
    }

    /// A new tensor of the whole shape, in the order of memory.
    fn allocate(&self, dtype: DType, is_zeroed: bool) -> Result<Tensor> {
        let dims: Vec<_> = self
            .order
            .iter()
            .map(|&axis| self.shape.dims()[axis])
            .collect();
        let device = self.tensor.device();
        let whole = if is_zeroed {
            Tensor::zeros(dims, dtype, device)?
        } else {
            empty(dims, dtype, device)?
        };
        whole.permute(inverse(&self.order))
    }

    /// Overwrites the slice's range of a tensor from [`allocate`](Self::allocate).
    fn write_to(&self, whole: &Tensor) -> Result<()> {
        let part = self.as_matrix(&self.tensor)?;
        let whole = self.as_matrix(whole)?;
        let target = Columns {
            of: &whole,
            start: self.first_column(&whole),
        };
        copy_columns(
            Columns {
                of: &part,
                start: 0,
            },
            target,
            part.dims()[1],
        )
    }

    /// Adds the slice to its range of an f32 tensor from [`allocate`](Self::allocate).
    fn add_to(self, whole: &Tensor) -> Result<()> {
        let length = self.tensor.dims()[self.axis];
        let earlier = whole.narrow(self.axis, self.start, length)?;
        let tensor = add(&earlier, &self.tensor)?;
        Self { tensor, ..self }.write_to(whole)
    }
}

/// The order of axes that undoes `order`.
pub fn inverse(order: &[usize]) -> Vec<usize> {
    let mut undone = vec![0; order.len()];
    for (position, &axis) in order.iter().enumerate() {
        undone[axis] = position;
    }
    undone
}

fn bytes_of(tensor: &Tensor) -> usize {
    (tensor.elem_count() * tensor.dtype().size_in_bytes()).max(MIN_BYTES)
}

/// The gradients that have arrived for one tensor. Adding is put off while that saves passes over
/// memory, and until the terms take much memory.
pub struct GradientSum {
    /// The dtype of the tensor.
    dtype: DType,
    terms: Vec<Term>,
    /// How many products have been added to a term in place, each with a rounding.
    products_added: usize,
    /// The f32 sum of the terms that have been added already.
    folded_terms: Option<Tensor>,
    slices: Vec<Slice>,
    slice_elements: usize,
    /// The f32 sum of the slices that have been added already.
    folded_slices: Option<Tensor>,
    /// Whether a [`Gradient::Zero`] has arrived.
    pub has_zero: bool,
}

impl GradientSum {
    pub fn new(dtype: DType) -> Self {
        Self {
            dtype,
            terms: Vec::new(),
            products_added: 0,
            folded_terms: None,
            slices: Vec::new(),
            slice_elements: 0,
            folded_slices: None,
            has_zero: false,
        }
    }

    /// Whether no tensor has arrived.
    pub fn is_empty(&self) -> bool {
        self.terms.is_empty()
            && self.slices.is_empty()
            && self.folded_terms.is_none()
            && self.folded_slices.is_none()
    }

    pub fn add(&mut self, gradient: Gradient) -> Result<()> {
        match gradient {
            Gradient::Whole(term) => self.add_term(term),
            Gradient::Slice(slice) => self.add_slice(slice),
            Gradient::Product(factors) => self.add_product(factors),
            Gradient::Zero => {
                self.has_zero = true;
                Ok(())
            }
        }
    }

    fn add_term(&mut self, term: Term) -> Result<()> {
        let bytes = bytes_of(&term.tensor);
        self.terms.push(term);
        let are_many = self.terms.len() > FEW && self.terms.len() * bytes > MAX_BYTES;
        if are_many || self.folded_terms.is_some() {
            self.fold_terms()?;
        }
        Ok(())
    }

    fn add_product(&mut self, Factors { a, b, shape }: Factors) -> Result<()> {
        let suits = |term: &&Term| {
            term.is_scratch && term.tensor.is_contiguous() && term.tensor.dtype() == a.dtype()
        };
        if self.products_added + 1 < FEW
            && let Some(earlier) = self.terms.iter().find(suits)
        {
            self.products_added += 1;
            let sum = &earlier.tensor.reshape((a.dim(0)?, b.dim(1)?))?;
            return multiply(&a, &b, sum, true);
        }
        self.add_term(Term {
            tensor: product(&a, &b, None, self.dtype)?.reshape(shape)?,
            is_scratch: true,
        })
    }

    fn add_slice(&mut self, slice: Slice) -> Result<()> {
        if !has_kernels(&slice.tensor) {
            let after = slice.shape.dims()[slice.axis] - slice.end();
            return self.add(
                slice
                    .tensor
                    .pad_with_zeros(slice.axis, slice.start, after)?
                    .into(),
            );
        }
        self.slice_elements += slice.tensor.elem_count();
        // Slices with more elements than the whole must overlap.
        let must_overlap = self.slice_elements > slice.shape.elem_count();
        self.slices.push(slice);
        if must_overlap {
            self.fold_slices()?;
        }
        Ok(())
    }

    /// Takes over the gradients of another sum for the same tensor.
    pub fn absorb(&mut self, other: Self) -> Result<()> {
        self.has_zero |= other.has_zero;
        if let Some(total) = other.unrounded_total()? {
            self.add(total.into())?;
        }
        Ok(())
    }

    fn fold_terms(&mut self) -> Result<()> {
        for term in self.terms.drain(..) {
            self.folded_terms = Some(match self.folded_terms.take() {
                Some(total) => add_into(total, &term.tensor)?,
                None => wide_copy(&term.tensor)?,
            });
        }
        Ok(())
    }

    fn fold_slices(&mut self) -> Result<()> {
        for slice in self.slices.drain(..) {
            let total = match self.folded_slices.take() {
                Some(total) => total,
                None => slice.allocate(wide_dtype(self.dtype), true)?,
            };
            slice.add_to(&total)?;
            self.folded_slices = Some(total);
        }
        Ok(())
    }

    /// Turns the slices into one term. Slices that lie side by side, as q, k and v do, are only copied.
    fn assemble_slices(&mut self) -> Result<()> {
        self.slices.sort_by_key(|slice| slice.start);
        let follow =
            |pair: &[Slice]| pair[0].axis == pair[1].axis && pair[0].end() <= pair[1].start;
        if self.folded_slices.is_some() || !self.slices.windows(2).all(follow) {
            self.fold_slices()?;
        }
        let mut whole = self.folded_slices.take();
        if let Some(first) = self.slices.first() {
            let has_gaps = self.slice_elements < first.shape.elem_count();
            let assembled = first.allocate(self.dtype, has_gaps)?;
            for slice in self.slices.drain(..) {
                slice.write_to(&assembled)?;
            }
            whole = Some(assembled);
        }
        match whole {
            Some(tensor) => self.add_term(Term {
                tensor,
                is_scratch: true,
            }),
            None => Ok(()),
        }
    }

    /// The sum in the tensor's dtype, or in f32 if it was taken in f32.
    pub fn unrounded_total(mut self) -> Result<Option<Tensor>> {
        self.assemble_slices()?;
        if self.terms.len() > FEW {
            self.fold_terms()?;
        }
        let mut total = self.folded_terms;
        for term in self.terms {
            total = Some(match total {
                Some(total) => add(&total, &term.tensor)?,
                None => term.tensor,
            });
        }
        Ok(total)
    }

    /// The sum in the tensor's dtype, or `None` if nothing has arrived.
    pub fn total(self) -> Result<Option<Tensor>> {
        let dtype = self.dtype;
        self.unrounded_total()?
            .map(|total| rounded(total, dtype))
            .transpose()
    }

    /// Terms in the tensor's dtype whose sum is its gradient.
    pub fn at_most_two_terms(mut self) -> Result<Vec<Term>> {
        self.assemble_slices()?;
        let are_alike = self
            .terms
            .iter()
            .all(|term| term.tensor.dtype() == self.dtype);
        if are_alike && matches!(self.terms.len(), 1 | 2) {
            return Ok(self.terms);
        }
        let total = self.total()?.map(|tensor| Term {
            tensor,
            is_scratch: false,
        });
        Ok(Vec::from_iter(total))
    }
}
