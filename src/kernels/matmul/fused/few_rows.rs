//! Launches the kernel of `cuda/matmul/few_rows.cu`, for products with as few rows as a step of
//! generation has.

use super::cuda::aligned_rows;
use super::{Epilogue, FusedProduct, Outputs};
use crate::kernels::elementwise::pointwise::Glu;
use crate::kernels::has_tensor_cores;
use crate::kernels::matmul::operand::Operand;
use crate::kernels::runtime::cuda::{Gpu, Launch, Module};
use crate::kernels::runtime::device::empty;
use candle_core::Result;

const MODULE: Module = module!("matmul/few_rows");

// These must agree with the kernel.
const MAX_TERMS: usize = 2;
const MAX_PARTS: usize = 3;
const WARPS: usize = 8;
const BLOCK_COLUMNS: usize = 32;
const FEW_BLOCK_ROWS: usize = 16;
const MANY_BLOCK_ROWS: usize = 64;

/// Each block reads all of its rows, which for larger weights costs more than cuBLASLt's launches.
const MAX_WEIGHTS: usize = 1 << 23;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Matrix {
    first: u64,
    stride: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Right {
    matrix: Matrix,
    start: u32,
    depth: u32,
}

#[derive(Clone, Copy, Default, PartialEq)]
#[repr(u32)]
enum Unit {
    #[default]
    None,
    Swiglu,
    Geglu,
}

#[derive(Default)]
#[repr(C)]
struct FewRowsArgs {
    lefts: [Matrix; MAX_TERMS],
    rights: [[Right; MAX_PARTS]; MAX_TERMS],
    biases: [u64; MAX_PARTS],
    outputs: [u64; MAX_PARTS],
    columns: [u32; MAX_PARTS],
    rows: u32,
    unit: Unit,
}

/// Returns `None` if the kernel cannot take this product, or another would be faster.
pub fn run(gpu: &Gpu, product: &FusedProduct, epilogue: Epilogue) -> Result<Option<Outputs>> {
    if !suits(product) {
        return Ok(None);
    }
    let Some(mut args) = operand_args(gpu, product)? else {
        return Ok(None);
    };
    let widths = Vec::from_iter((0..product.parts()).map(|part| product.columns(part)));
    let mut output_widths = [None; MAX_PARTS];
    let blocks_across: usize = match (epilogue, &widths[..]) {
        (Epilogue::Plain, _) => {
            for (output_width, &width) in output_widths.iter_mut().zip(&widths) {
                *output_width = Some(width);
            }
            widths
                .iter()
                .map(|width| width.div_ceil(BLOCK_COLUMNS))
                .sum()
        }
        (
            Epilogue::Glu {
                kind,
                keeps_gate_up,
            },
            &[width, up_width],
        ) if width == up_width => {
            args.unit = if kind == Glu::Swiglu {
                Unit::Swiglu
            } else {
                Unit::Geglu
            };
            let kept = keeps_gate_up.then_some(width);
            output_widths = [kept, kept, Some(width)];
            width.div_ceil(BLOCK_COLUMNS / 2)
        }
        _ => return Ok(None),
    };

    let rows = product.rows();
    let mut outputs = [None, None, None];
    for (index, width) in output_widths.into_iter().enumerate() {
        let Some(width) = width else { continue };
        let output = empty((rows, width), product.dtype, product.device())?;
        args.outputs[index] = gpu.address(&output)?;
        outputs[index] = Some(output);
    }
    // With few columns, the rows are cut too, so that there are enough blocks.
    let has_few_blocks = 2 * blocks_across <= gpu.multiprocessors()?;
    let block_rows = if rows <= FEW_BLOCK_ROWS || has_few_blocks {
        FEW_BLOCK_ROWS
    } else {
        MANY_BLOCK_ROWS
    };
    let launch = Launch {
        grid: (blocks_across, rows.div_ceil(block_rows)),
        block: (WARPS * 32, 1),
        shared_bytes: WARPS * BLOCK_COLUMNS * block_rows * size_of::<f32>(),
    };
    // With more blocks than multiprocessors, two slower blocks on each beat a second wave.
    let is_paired = block_rows == MANY_BLOCK_ROWS && blocks_across > gpu.multiprocessors()?;
    let suffix = if is_paired { "_paired" } else { "" };
    let name = format!("product_{block_rows}{suffix}_{}", product.dtype.as_str());
    // SAFETY: the matrices have the sizes that the arguments give, in rows of whole 16-byte chunks.
    // Each bias has its part's columns.
    unsafe { gpu.launch(&MODULE, &name, launch, &args) }?;
    Ok(Some(outputs))
}

fn suits(product: &FusedProduct) -> bool {
    let input = &product.terms[0].left.values;
    let columns: usize = (0..product.parts()).map(|part| product.columns(part)).sum();
    has_tensor_cores(input)
        && input.dtype() == product.dtype
        && product.rows() <= MANY_BLOCK_ROWS
        && input.dims()[1] * columns <= MAX_WEIGHTS
        && product.terms.len() <= MAX_TERMS
        && product.parts() <= MAX_PARTS
        && product.dropped.is_empty()
}

/// The arguments that describe the operands and biases, or `None` if the kernel cannot read one.
fn operand_args(gpu: &Gpu, product: &FusedProduct) -> Result<Option<FewRowsArgs>> {
    let matrix_of = |operand: &Operand| -> Result<Option<Matrix>> {
        let Some(matrix) = aligned_rows(operand, false) else {
            return Ok(None);
        };
        Ok(Some(Matrix {
            first: gpu.address(&matrix)?,
            stride: matrix.stride()[0].try_into()?,
        }))
    };
    let mut args = FewRowsArgs {
        rows: product.rows() as u32,
        ..FewRowsArgs::default()
    };
    for (index, term) in product.terms.iter().enumerate() {
        let Some(left) = matrix_of(&term.left)? else {
            return Ok(None);
        };
        args.lefts[index] = left;
        let left_depth = term.left.values.dim(1)?;
        for (part, right) in term.rights.iter().enumerate() {
            let Some(right) = right else { continue };
            let depth = right.operand.values.dim(1)?;
            // A block's two strips share their loads of the first term's left operand.
            let fits = right.start.is_multiple_of(8) && (index > 0 || depth == left_depth);
            let Some(matrix) = matrix_of(&right.operand)?.filter(|_| fits) else {
                return Ok(None);
            };
            args.rights[index][part] = Right {
                matrix,
                start: right.start as u32,
                depth: depth as u32,
            };
        }
    }
    for part in 0..product.parts() {
        args.columns[part] = product.columns(part) as u32;
        args.biases[part] = gpu.address_or_null(product.checked_bias(part)?)?;
    }
    Ok(Some(args))
}
