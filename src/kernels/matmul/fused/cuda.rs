//! Chooses and launches one of Hopper's fused products.

use super::{Epilogue, FusedProduct, Outputs, STRETCH_ALIGNMENT};
use crate::kernels::attention::rope::cuda::Angles;
use crate::kernels::elementwise::pointwise::cuda::DropoutArgs;
use crate::kernels::elementwise::pointwise::{Gelu, Glu};
use crate::kernels::matmul::operand::Operand;
use crate::kernels::reduce::columns::cuda::bias_grad;
use crate::kernels::runtime::cuda::tensor_map::{TILE, TensorMap};
use crate::kernels::runtime::cuda::{Gpu, Launch, Module};
use crate::kernels::runtime::device::empty;
use candle_core::cuda::WrapErr;
use candle_core::{DType, Result, Tensor};

const MODULE: Module = module!("matmul/fused");

// These must agree with the headers in `cuda/matmul/fused`.
const MAX_TERMS: usize = 4;
const MAX_PARTS: usize = 3;
const MAX_RIGHTS: usize = 6;
const CLUSTER: usize = 2;
const SQUARE_SIDE: usize = 256;
const THREADS: usize = 384;
const WARP_ROWS: usize = 16;

/// 1 KiB for alignment, a ring of four slots of 48 KiB, and 32 KiB for the writers' buffers.
const SHARED_BYTES: usize = (1 + 4 * 48 + 32) << 10;

/// TMA needs rows that start on a multiple of 16 bytes, which is this many elements.
const ALIGNMENT: usize = 8;

/// The longest side that leaves the kernel's 32-bit indices room for a shift and for the number of
/// squares.
const MAX_SIDE: usize = 1 << 23;

#[derive(Default)]
#[repr(C)]
struct GemmArgs {
    left: [TensorMap; MAX_TERMS],
    right: [TensorMap; MAX_RIGHTS],
    outputs: [TensorMap; MAX_PARTS],
    inputs: [TensorMap; 2],
    biases: [u64; MAX_PARTS],
    column_sums: u64,
    depths: [u32; MAX_TERMS],
    shifts: [u32; MAX_RIGHTS],
    columns: [u32; MAX_PARTS],
    rows: u32,
    terms: u32,
    parts: u32,
    written: u32,
    head_size: u32,
    angles: Angles,
    dropouts: [DropoutArgs; MAX_PARTS],
    stretch_ends: [u32; MAX_PARTS],
}

/// Returns `None` if there is no kernel for this product, or separate kernels would be faster.
pub fn run(gpu: &Gpu, product: &FusedProduct, epilogue: Epilogue) -> Result<Option<Outputs>> {
    if !fits_the_kernel(product) {
        return Ok(None);
    }
    let is_backward = is_backward(product);
    let Some(kernel) = Kernel::choose(product, epilogue, is_backward) else {
        return Ok(None);
    };
    let squares = product.rows().div_ceil(SQUARE_SIDE) * kernel.squares_across;
    let clusters = gpu.multiprocessors()? / CLUSTER;
    if !is_faster(product, epilogue, squares, clusters) {
        return Ok(None);
    }
    gpu.stream.context().bind_to_thread().w()?;
    let Some(mut args) = operand_args(gpu, product, is_backward)? else {
        return Ok(None);
    };

    let mut outputs = [None, None, None];
    for (index, columns) in kernel.output_columns.into_iter().enumerate() {
        let Some(columns) = columns else { continue };
        let output = empty((product.rows(), columns), product.dtype, product.device())?;
        args.outputs[index] = tensor_map(gpu, &output, WARP_ROWS)?;
        args.written |= 1 << index;
        outputs[index] = Some(output);
    }
    let inputs: &[Tensor] = match epilogue {
        Epilogue::GluBackward { gate_up, .. } => gate_up,
        Epilogue::Times { factors, .. } => std::slice::from_ref(factors),
        _ => &[],
    };
    for (map, input) in args.inputs.iter_mut().zip(inputs) {
        *map = tensor_map(gpu, input, 2 * TILE)?;
    }
    if let Epilogue::Rope(rope) = epilogue {
        args.head_size = rope.size as u32;
        args.angles = Angles::new(gpu, rope)?;
    }
    let mut partial_sums = None;
    if let Epilogue::Times {
        wants_sums: true, ..
    } = epilogue
    {
        let shape = (product.rows().div_ceil(WARP_ROWS), product.columns(0));
        partial_sums = Some(empty(shape, DType::F32, product.device())?);
    }
    args.column_sums = gpu.address_or_null(partial_sums.as_ref())?;

    for (index, stretch) in product.dropped.iter().enumerate() {
        args.dropouts[index] = DropoutArgs::new(gpu, Some(&stretch.dropout))?;
        args.stretch_ends[index] = stretch.depth.end.next_multiple_of(STRETCH_ALIGNMENT) as u32;
    }

    let dropped = if product.dropped.is_empty() {
        ""
    } else {
        "_dropped"
    };
    let name = format!("{}{dropped}_{}", kernel.name, product.dtype.as_str());
    let launch = Launch {
        shared_bytes: SHARED_BYTES,
        ..Launch::linear(CLUSTER * squares.min(clusters), THREADS)
    };
    // SAFETY: TMA keeps within the matrices that the maps describe, each bias has its part's
    // columns, each row has angles, and each warp's rows have a row of any partial sums.
    unsafe { gpu.launch(&MODULE, &name, launch, &args) }?;
    if let Some(partial_sums) = &partial_sums {
        let sums = empty(product.columns(0), product.dtype, product.device())?;
        bias_grad(gpu, partial_sums, None, None, &sums)?;
        outputs[1] = Some(sums);
    }
    Ok(Some(outputs))
}

fn fits_the_kernel(product: &FusedProduct) -> bool {
    let terms = product.terms.len();
    let parts = product.parts();
    FusedProduct::has_kernels(&product.terms[0].left.values)
        && terms <= MAX_TERMS
        && parts <= MAX_PARTS
        && terms * parts <= MAX_RIGHTS
        && stretches_fit(product)
        && (0..parts).all(|part| product.columns(part).is_multiple_of(ALIGNMENT))
}

/// Whether the kernel can take each dropped stretch by itself, and the last one ends the depth.
fn stretches_fit(product: &FusedProduct) -> bool {
    let mut end = 0;
    for stretch in &product.dropped {
        if stretch.depth.start != end || stretch.depth.is_empty() {
            return false;
        }
        end = stretch.depth.end.next_multiple_of(STRETCH_ALIGNMENT);
    }
    let depth = product.terms[product.terms.len() - 1].left.values.dims()[1];
    product.dropped.is_empty() || (product.dropped.len() <= MAX_PARTS && end == depth)
}

/// In backward the right operands are transposed weights, so their depth is not contiguous.
fn is_backward(product: &FusedProduct) -> bool {
    let mut rights = product.terms[0].rights.iter().flatten();
    rights.any(|right| right.operand.values.stride()[1] != 1)
}

/// One of the kernels of `cuda/matmul/fused.cu`.
struct Kernel {
    name: &'static str,
    squares_across: usize,
    /// The width of each output that is wanted.
    output_columns: [Option<usize>; 3],
}

impl Kernel {
    fn choose(product: &FusedProduct, epilogue: Epilogue, is_backward: bool) -> Option<Self> {
        let parts = product.parts();
        let width = product.columns(0);
        // Most kernels write one output for each part.
        let mut squares_across = 0;
        let mut output_columns = [None; 3];
        for (part, columns) in output_columns.iter_mut().enumerate().take(parts) {
            squares_across += product.columns(part).div_ceil(SQUARE_SIDE);
            *columns = Some(product.columns(part));
        }
        let takes_dropout =
            is_backward && matches!(epilogue, Epilogue::Plain | Epilogue::GluBackward { .. });
        if !product.dropped.is_empty() && !takes_dropout {
            return None;
        }
        let name = match epilogue {
            Epilogue::Plain if is_backward => "linear_backward",
            Epilogue::Plain => "linear",
            Epilogue::Rope(_) if !is_backward => "rope",
            Epilogue::Glu {
                kind,
                keeps_gate_up,
            } if !is_backward && parts == 2 && product.columns(1) == width => {
                // Half of each square is gate, and half is up.
                squares_across = width.div_ceil(SQUARE_SIDE / 2);
                let kept = keeps_gate_up.then_some(width);
                output_columns = [kept, kept, Some(width)];
                if kind == Glu::Swiglu {
                    "swiglu"
                } else {
                    "geglu"
                }
            }
            Epilogue::GluBackward {
                kind, wants_value, ..
            } if is_backward && parts == 1 => {
                output_columns = [Some(width), Some(width), wants_value.then_some(width)];
                if kind == Glu::Swiglu {
                    "swiglu_backward"
                } else {
                    "geglu_backward"
                }
            }
            Epilogue::Gelu { kind, wants_slope } if !is_backward && parts == 1 => {
                output_columns = [Some(width), wants_slope.then_some(width), None];
                if kind == Gelu::Tanh {
                    "gelu_tanh"
                } else {
                    "gelu_erf"
                }
            }
            Epilogue::Times { .. } if is_backward && parts == 1 => "times",
            _ => return None,
        };
        Some(Self {
            name,
            squares_across,
            output_columns,
        })
    }
}

/// Estimates the time of the fused kernel and of separate ones. The fused kernel loses where there
/// are few squares, since it then leaves most of the GPU idle.
fn is_faster(product: &FusedProduct, epilogue: Epilogue, squares: usize, clusters: usize) -> bool {
    const LAUNCH_NANOSECONDS: f64 = 3000.0;
    // A step multiplies one tile's depth for a whole square.
    const STEP_NANOSECONDS: f64 = 760.0;
    const BYTES_PER_NANOSECOND: f64 = 2800.0;

    let columns: usize = (0..product.parts()).map(|part| product.columns(part)).sum();
    let elements = (product.rows() * columns) as f64;
    let mut depth = 0;
    let mut launches = 0;
    for term in &product.terms {
        depth += term.left.values.dims()[1];
        launches += term.rights.iter().flatten().count();
    }
    let steps = depth as f64 / TILE as f64;
    // The bytes that a separate kernel would move for an element, and what the fused epilogue
    // costs in steps.
    let (epilogue_bytes, epilogue_steps) = match epilogue {
        Epilogue::Plain => (0.0, 1.0),
        Epilogue::Rope(_) => (3.0, 2.0),
        Epilogue::Glu { .. } => (3.0, 3.0),
        Epilogue::GluBackward { .. } => (12.0, 8.0),
        Epilogue::Gelu { .. } => (4.0, 5.0),
        Epilogue::Times { .. } => (6.0, 3.0),
    };
    let fused = squares.div_ceil(clusters) as f64 * (steps + epilogue_steps) * STEP_NANOSECONDS;

    // cuBLASLt picks tiles that fill the GPU, so its waves are not rounded up.
    let waves = elements / (SQUARE_SIDE * SQUARE_SIDE * clusters) as f64;
    let bytes = elements * (epilogue_bytes + 3.0 * (product.terms.len() - 1) as f64);
    let separate = LAUNCH_NANOSECONDS * launches as f64
        + waves * (steps + 1.0) * STEP_NANOSECONDS * 1.04
        + bytes / BYTES_PER_NANOSECOND;
    fused < separate
}

/// The arguments that describe the operands and biases, or `None` if TMA cannot read an operand.
fn operand_args(gpu: &Gpu, product: &FusedProduct, is_backward: bool) -> Result<Option<GemmArgs>> {
    let parts = product.parts();
    let mut args = GemmArgs {
        rows: product.rows() as u32,
        terms: product.terms.len() as u32,
        parts: parts as u32,
        ..GemmArgs::default()
    };
    let right_height = if is_backward { TILE } else { 2 * TILE };
    for (index, term) in product.terms.iter().enumerate() {
        let Some(left) = aligned_rows(&term.left, false) else {
            return Ok(None);
        };
        args.left[index] = tensor_map(gpu, &left, 2 * TILE)?;
        args.depths[index] = left.dim(1)? as u32;
        for (part, right) in term.rights.iter().enumerate() {
            let at = index * parts + part;
            let Some(right) = right else {
                // TMA reads zeros outside a matrix, so the first term's operand, shifted out of
                // reach, stands in for a missing one.
                args.right[at] = args.right[part];
                args.shifts[at] = 2 * MAX_SIDE as u32;
                continue;
            };
            if !right.start.is_multiple_of(ALIGNMENT) {
                return Ok(None);
            }
            let Some(matrix) = aligned_rows(&right.operand, is_backward) else {
                return Ok(None);
            };
            args.right[at] = tensor_map(gpu, &matrix, right_height)?;
            args.shifts[at] = right.start as u32;
        }
    }
    for part in 0..parts {
        args.columns[part] = product.columns(part) as u32;
        args.biases[part] = gpu.address_or_null(product.checked_bias(part)?)?;
    }
    Ok(Some(args))
}

/// The operand with its contiguous axis last, if its rows are whole 16-byte chunks, as TMA needs.
/// `is_transposed` says that the contiguous axis is expected to be the operand's first.
pub(super) fn aligned_rows(operand: &Operand, is_transposed: bool) -> Option<Tensor> {
    // The kernels take no FP8.
    if operand.scale.is_some() {
        return None;
    }
    let matrix = if is_transposed {
        operand.values.t().ok()?
    } else {
        operand.values.clone()
    };
    let (&[rows, columns], &[stride, 1]) = (matrix.dims(), matrix.stride()) else {
        return None;
    };
    let is_aligned = [columns, stride, matrix.layout().start_offset()]
        .iter()
        .all(|elements| elements.is_multiple_of(ALIGNMENT));
    let sides = 1..=MAX_SIDE;
    let fits = sides.contains(&rows) && sides.contains(&columns) && stride >= columns;
    (is_aligned && fits).then_some(matrix)
}

/// Describes a matrix of 2-byte elements to TMA, which will copy tiles of `height` rows.
fn tensor_map(gpu: &Gpu, matrix: &Tensor, height: usize) -> Result<TensorMap> {
    let (rows, columns) = matrix.dims2()?;
    let sides = [columns as u64, rows as u64];
    let stride_bytes = 2 * matrix.stride()[0] as u64;
    TensorMap::new(gpu.address(matrix)?, &sides, &[stride_bytes], height)
}
