//! One stream of a GPU: the addresses of its tensors, small uploads, and kernel launches.

use super::compatibility::mismatch;
use super::memory::allocation_error;
use crate::kernels::runtime::storage::{Output, check_present};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, Error, Result, Storage, Tensor};
use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute};
use cudarc::driver::{CudaFunction, CudaModule, CudaSlice, CudaStream, DevicePtr};
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

/// The kernels of one `.cu` file. The `module!` macro makes one.
pub struct Module {
    /// The file's path within `cuda/`, without its extension.
    pub stem: &'static str,
    /// The fat binary that `build.rs` compiled.
    pub image: &'static [u8],
}

/// The shape of a launch, as in CUDA's `<<<grid, block, shared_bytes>>>`.
pub struct Launch {
    /// The number of blocks along x and y.
    pub grid: (usize, usize),
    /// The threads of a block along x and y.
    pub block: (usize, usize),
    /// The dynamic shared memory of a block.
    pub shared_bytes: usize,
}

impl Launch {
    pub const ONE_THREAD: Self = Self::linear(1, 1);

    /// A launch along x alone, with no dynamic shared memory.
    pub const fn linear(blocks: usize, threads: usize) -> Self {
        Self {
            grid: (blocks, 1),
            block: (threads, 1),
            shared_bytes: 0,
        }
    }
}

/// A module as loaded on one GPU. All streams of a GPU share its primary context, and so they share
/// its modules.
struct Loaded {
    module: Arc<CudaModule>,
    functions: HashMap<String, Function>,
}

#[derive(Clone)]
struct Function {
    handle: CudaFunction,
    /// The compute capability that it was compiled for, which selects the branches of its source.
    compiled_for: i32,
}

/// The loaded modules, by the GPU's ordinal and the module's stem.
static LOADED: Mutex<BTreeMap<(usize, &str), Loaded>> = Mutex::new(BTreeMap::new());

/// Shared memory left aside for what a kernel declares statically.
const STATIC_SHARED_BYTES: usize = 1024;

/// A candle device with its stream, on which all its work is queued.
pub struct Gpu<'a> {
    pub device: &'a CudaDevice,
    pub stream: Arc<CudaStream>,
}

impl<'a> Gpu<'a> {
    pub fn new(device: &'a CudaDevice) -> Self {
        Self {
            device,
            stream: device.cuda_stream(),
        }
    }

    pub fn ordinal(&self) -> usize {
        self.stream.context().ordinal()
    }

    fn attribute(&self, attribute: CUdevice_attribute) -> Result<usize> {
        Ok(self.stream.context().attribute(attribute).w()? as usize)
    }

    pub fn multiprocessors(&self) -> Result<usize> {
        self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    /// The most dynamic shared memory that a launch may ask for.
    pub fn max_shared_bytes(&self) -> Result<usize> {
        let total = self
            .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        Ok(total - STATIC_SHARED_BYTES)
    }

    /// The address of the slice's first element.
    pub fn slice_address<T>(&self, slice: &CudaSlice<T>) -> u64 {
        let (address, record_read) = slice.device_ptr(&self.stream);
        // Dropping this guard would record an event for each tensor, before the kernel is queued.
        std::mem::forget(record_read);
        address
    }

    fn storage_address(&self, storage: &Storage) -> Result<u64> {
        macro_rules! of_numbers {
            ($storage:expr, $($variant:ident)*) => {
                match &$storage.slice {
                    $(CudaStorageSlice::$variant(slice) => return Ok(self.slice_address(slice)),)*
                    _ => {}
                }
            };
        }
        if let Storage::Cuda(storage) = storage {
            of_numbers!(storage, F32 F16 BF16 F64 U8 U32 I16 I32 I64 F8E4M3);
        }
        candle_core::bail!("a CUDA kernel was given storage that is not plain numbers on a GPU")
    }

    /// The address of the tensor's first element.
    pub fn address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        check_present(tensor, &storage)?;
        let start_bytes = layout.start_offset() * tensor.dtype().size_in_bytes();
        Ok(self.storage_address(&storage)? + start_bytes as u64)
    }

    /// The address of a tensor that a kernel takes as optional.
    pub fn address_or_null(&self, tensor: Option<&Tensor>) -> Result<u64> {
        match tensor {
            Some(tensor) => self.address(tensor),
            None => Ok(0),
        }
    }

    /// The address of a result that a kernel writes only if it is wanted.
    pub fn output_or_null(&self, output: Option<&Output>) -> Result<u64> {
        match output {
            Some(output) => self.storage_address(&output.storage),
            None => Ok(0),
        }
    }

    /// Allocates uninitialised memory, which kernels must write before they read it.
    pub fn scratch(&self, bytes: usize) -> Result<CudaSlice<u8>> {
        // SAFETY: the bytes never reach the host, and only their address is used.
        unsafe { self.device.alloc(bytes) }
            .map_err(|cause| allocation_error(self.device, cause, bytes))
    }

    /// Queues a write of `words`, which may be dropped at once.
    ///
    /// # Safety
    /// `target` must be this stream's memory, aligned to 8 and with room for `words`.
    pub unsafe fn upload(&self, target: u64, words: &[u64]) -> Result<()> {
        // The sizes in `cuda/runtime/upload.cu`. The larger nearly fills the 4 KB that a launch can
        // carry.
        const SMALL: usize = 160;
        const LARGE: usize = 508;
        for (i, piece) in words.chunks(LARGE).enumerate() {
            let target = target + (i * LARGE * size_of::<u64>()) as u64;
            // SAFETY: the piece is a part of the caller's words, at its own place in the target.
            unsafe {
                if piece.len() <= SMALL {
                    self.upload_piece::<SMALL>(target, piece)
                } else {
                    self.upload_piece::<LARGE>(target, piece)
                }
            }?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`upload`](Self::upload).
    unsafe fn upload_piece<const N: usize>(&self, target: u64, piece: &[u64]) -> Result<()> {
        const MODULE: Module = module!("runtime/upload");
        #[repr(C)]
        struct UploadArgs<const N: usize> {
            target: u64,
            count: usize,
            words: [u64; N],
        }
        let mut args = UploadArgs {
            target,
            count: piece.len(),
            words: [0; N],
        };
        args.words[..piece.len()].copy_from_slice(piece);
        let launch = Launch::linear(1, piece.len());
        // SAFETY: the kernel writes only the piece's words, for which the caller vouches.
        unsafe { self.launch(&MODULE, &format!("upload_{N}"), launch, &args) }
    }

    /// Finds the kernel `name`, and loads it and its module on first use.
    fn function(&self, module: &Module, name: &str) -> Result<Function> {
        let context = self.stream.context();
        let mut all = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let loaded = match all.entry((context.ordinal(), module.stem)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let image = cudarc::nvrtc::Ptx::from_binary(module.image.to_vec());
                let module = context
                    .load_module(image)
                    .map_err(|cause| self.load_error(cause))?;
                entry.insert(Loaded {
                    module,
                    functions: HashMap::default(),
                })
            }
        };
        if let Some(function) = loaded.functions.get(name) {
            return Ok(function.clone());
        }
        context.bind_to_thread().w()?;
        let function = loaded
            .module
            .load_function(name)
            .map_err(|cause| self.load_error(cause))?;
        // A kernel gets more than 48 KB of dynamic shared memory only if it has opted in.
        if function.shared_size_bytes().w()? as usize <= STATIC_SHARED_BYTES {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function
                .set_attribute(limit, self.max_shared_bytes()? as i32)
                .w()?;
        }
        let function = Function {
            compiled_for: function.ptx_version().w()?,
            handle: function,
        };
        loaded.functions.insert(name.into(), function.clone());
        Ok(function)
    }

    /// The compute capability that the kernel `name` was compiled for: 90 for 9.0.
    pub fn compiled_for(&self, module: &Module, name: &str) -> Result<i32> {
        Ok(self.function(module, name)?.compiled_for)
    }

    fn load_error(&self, cause: cudarc::driver::DriverError) -> Error {
        let context = self.stream.context();
        let fix = mismatch(context)
            .unwrap_or_else(|| "`candle_apex::device::diagnose` may say why".into());
        Error::msg(format!(
            "cannot load candle-apex's kernels on cuda:{}: {fix} ({cause})",
            context.ordinal()
        ))
    }

    /// Queues the kernel `name`.
    ///
    /// # Safety
    /// `args` must be laid out as the kernel's struct, and each address in it must be this stream's
    /// memory of the size and alignment that the kernel will use, given `launch`.
    pub unsafe fn launch<A>(
        &self,
        module: &Module,
        name: &str,
        launch: Launch,
        args: &A,
    ) -> Result<()> {
        let function = self.function(module, name)?;
        // A programmatic dependent launch: the kernel may start while the previous one still runs.
        let mut early_start = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue {
                programmaticStreamSerializationAllowed: 1,
            },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid.0.try_into()?,
            gridDimY: launch.grid.1.try_into()?,
            gridDimZ: 1,
            blockDimX: launch.block.0.try_into()?,
            blockDimY: launch.block.1.try_into()?,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes.try_into()?,
            hStream: self.stream.cu_stream(),
            attrs: &raw mut early_start,
            // Only a kernel that has the wait in `cuda/runtime/kernel.cuh` may start early.
            numAttrs: (function.compiled_for >= 90).into(),
        };
        let mut params = [std::ptr::from_ref(args).cast_mut().cast()];
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: the caller vouches for the arguments, which the driver only reads, and before it
        // returns.
        let queued = unsafe {
            sys::cuLaunchKernelEx(
                &config,
                function.handle.cu_function(),
                params.as_mut_ptr(),
                null_mut(),
            )
        };
        queued
            .result()
            .w()
            .map_err(|error| error.context(format!("launching {}::{name}", module.stem)))
    }
}
