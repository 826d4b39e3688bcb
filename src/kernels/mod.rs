//! Raw access to tensor storage, and the kernels. This is the only module with `unsafe`.
//!
//! Ops are grouped by family, and the crate's `cuda/` folder has the same families. In an op's
//! folder, `mod.rs` says what the op means and picks a back end, `cpu.rs` computes it on the host,
//! and `cuda.rs` launches its kernels. Callers check shapes, dtypes and devices first, and pass
//! tensors that are [`dense`].

#![allow(unsafe_code)]

/// Calls `function` in the op's back end for `device`. The CUDA back end also gets the GPU, as
/// its first argument.
macro_rules! on_device {
    ($device:expr, $function:ident($($arg:expr),* $(,)?)) => {
        match $device {
            candle_core::Device::Cpu => cpu::$function($($arg),*),
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(gpu) => {
                cuda::$function(&$crate::kernels::runtime::cuda::Gpu::new(gpu), $($arg),*)
            }
            other => Err($crate::kernels::unsupported(other)),
        }
    };
}

/// [`on_device!`] for an op that has no back end for the CPU. Its caller has another way there.
macro_rules! on_gpu {
    ($device:expr, $function:ident($($arg:expr),* $(,)?)) => {
        match $device {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(gpu) => {
                cuda::$function(&$crate::kernels::runtime::cuda::Gpu::new(gpu), $($arg),*)
            }
            other => {
                $(let _ = &$arg;)*
                Err($crate::kernels::unsupported(other))
            }
        }
    };
}

// The runtime comes first, since the families use its `module!` macro.
#[macro_use]
pub mod runtime;

pub mod attention;
pub mod conv;
pub mod elementwise;
pub mod index;
pub mod layout;
pub mod loss;
pub mod matmul;
pub mod moe;
pub mod norm;
pub mod optim;
pub mod recurrent;
pub mod reduce;

use candle_core::{DType, Device, Error, Result, Tensor};

pub use layout::dense;
#[cfg(feature = "nccl")]
pub use runtime::nccl;
#[cfg(feature = "cuda")]
pub use runtime::setup;
pub use runtime::storage::{Output, flat_view, storage_key};
pub use runtime::swap::{absent_variable, replace_storage};

/// Whether `build.rs` compiled the kernels that need Hopper's TMA and wgmma.
const IS_HOPPER: bool = option_env!("CANDLE_APEX_HOPPER").is_some();

/// Whether our kernels for the tensor cores can take this tensor: it holds halves, on a GPU for
/// which the build is for sm_80 or newer.
pub fn has_tensor_cores(tensor: &Tensor) -> bool {
    #[cfg(feature = "cuda")]
    if runtime::cuda::compatibility::target().sm < 80 {
        return false;
    }
    tensor.device().is_cuda() && matches!(tensor.dtype(), DType::F16 | DType::BF16)
}

/// A row of a multi-tensor kernel's table: tensors of one length, such as a gradient, its weight
/// and their moments.
///
/// The first tensor sets the length, and a row without it is skipped. A tensor that is written
/// shares its storage with no other tensor in the table.
type Row<'a, const N: usize> = [Option<&'a Tensor>; N];

/// Device memory that a multi-tensor kernel keeps between calls, so that only the changes in its
/// table are sent again. A workspace serves one kernel on one device.
#[derive(Default)]
pub struct Workspace {
    #[cfg(feature = "cuda")]
    table: runtime::cuda::table::TableBuffer,
}

/// Refuses a tensor that the kernels cannot take. `what` names it, as in "layer_norm: the input".
pub fn check_supported(tensor: &Tensor, what: impl std::fmt::Display) -> Result<()> {
    check_dtype(tensor.dtype(), what)?;
    check_device(tensor.device())
}

/// Refuses a dtype that the kernels cannot take.
pub fn check_dtype(dtype: DType, what: impl std::fmt::Display) -> Result<()> {
    if matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
        return Ok(());
    }
    candle_core::bail!(
        "{what} is {}; convert it to f32, f16 or bf16",
        dtype.as_str()
    )
}

/// Refuses the integers that candle can neither rearrange nor compare on a GPU.
pub fn check_copyable(tensor: &Tensor, what: &str) -> Result<()> {
    if tensor.device().is_cuda() && matches!(tensor.dtype(), DType::I16 | DType::I32) {
        candle_core::bail!(
            "{what} is {}, for which candle has no GPU kernels; make it u32 or i64",
            tensor.dtype().as_str()
        );
    }
    Ok(())
}

/// Refuses a device that has no kernels in this build.
pub fn check_device(device: &Device) -> Result<()> {
    if device.is_cpu() || (device.is_cuda() && cfg!(feature = "cuda")) {
        Ok(())
    } else {
        Err(unsupported(device))
    }
}

/// The error for a device that has no kernels in this build.
fn unsupported(device: &Device) -> Error {
    let fix = if device.is_cuda() {
        "enable the `cuda` feature of candle-apex as well as candle's"
    } else {
        "use the CPU or a CUDA device"
    };
    Error::msg(format!(
        "candle-apex has no kernels for {:?}: {fix}",
        device.location()
    ))
}
