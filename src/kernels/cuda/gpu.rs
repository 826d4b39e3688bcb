//! One GPU stream: addresses, uploads and launches.

use crate::kernels::Output;
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, Error, Result, Storage, Tensor};
use cudarc::driver::sys::{CUdevice_attribute, CUfunction_attribute};
use cudarc::driver::{
    CudaFunction, CudaModule, CudaSlice, CudaStream, DevicePtr, DeviceRepr, LaunchConfig, PushKernelArg,
    result,
};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

pub struct Module {
    pub stem: &'static str,
    pub image: &'static [u8],
}

pub struct Launch {
    pub grid: (usize, usize),
    pub block: (usize, usize),
    pub shared_bytes: usize,
}

impl Launch {
    pub const ONE_THREAD: Self = Self::linear(1, 1);

    pub const fn linear(blocks: usize, threads: usize) -> Self {
        Self { grid: (blocks, 1), block: (threads, 1), shared_bytes: 0 }
    }
}

/// A module as loaded on one GPU. All streams of a GPU share its primary context, and so this.
struct Loaded {
    module: Arc<CudaModule>,
    functions: HashMap<String, CudaFunction>,
}

static LOADED: Mutex<BTreeMap<(usize, &str), Loaded>> = Mutex::new(BTreeMap::new());

/// Shared memory left aside for what a kernel declares statically.
const STATIC_SHARED_BYTES: usize = 1024;

pub struct Gpu<'a> {
    pub device: &'a CudaDevice,
    pub stream: Arc<CudaStream>,
}

impl<'a> Gpu<'a> {
    pub fn new(device: &'a CudaDevice) -> Self {
        Self { device, stream: device.cuda_stream() }
    }

    fn attribute(&self, attribute: CUdevice_attribute) -> Result<usize> {
        Ok(self.stream.context().attribute(attribute).w()? as usize)
    }

    pub fn multiprocessors(&self) -> Result<usize> {
        self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    /// The most dynamic shared memory that a launch may ask for.
    pub fn max_shared_bytes(&self) -> Result<usize> {
        let total =
            self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        Ok(total - STATIC_SHARED_BYTES)
    }

    pub fn slice_address<T>(&self, slice: &CudaSlice<T>) -> u64 {
        let (address, record_read) = slice.device_ptr(&self.stream);
        // Dropping it would record an event for each tensor, before the kernel is even queued.
        std::mem::forget(record_read);
        address
    }

    fn storage_address(&self, storage: &Storage) -> Result<u64> {
        match storage {
            Storage::Cuda(storage) => match &storage.slice {
                CudaStorageSlice::F32(slice) => return Ok(self.slice_address(slice)),
                CudaStorageSlice::F16(slice) => return Ok(self.slice_address(slice)),
                CudaStorageSlice::BF16(slice) => return Ok(self.slice_address(slice)),
                CudaStorageSlice::F64(slice) => return Ok(self.slice_address(slice)),
                _ => {}
            },
            Storage::Cpu(_) | Storage::Metal(_) => {}
        }
        candle_core::bail!("a CUDA kernel was given storage that is not floats on a GPU")
    }

    /// The address of the tensor's first element.
    pub fn address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        Ok(self.storage_address(&storage)? + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
    }

    pub fn address_or_null(&self, tensor: Option<&Tensor>) -> Result<u64> {
        tensor.map_or(Ok(0), |tensor| self.address(tensor))
    }

    pub fn output_or_null(&self, output: Option<&Output>) -> Result<u64> {
        output.map_or(Ok(0), |output| self.storage_address(&output.storage))
    }

    /// Memory that kernels write before they read it.
    pub fn scratch(&self, bytes: usize) -> Result<CudaSlice<u8>> {
        // SAFETY: the bytes never reach the host, and only their address is used.
        unsafe { self.device.alloc(bytes) }
    }

    /// Queues a copy of `values`, which may be dropped at once.
    ///
    /// # Safety
    /// `target` must be this stream's memory, with room for `values`.
    pub unsafe fn upload<T>(&self, target: u64, values: &[T]) -> Result<()> {
        // The driver puts a copy of up to 64 KB in the queue itself; a larger one may wait for the stream.
        const PIECE_BYTES: usize = 32 << 10;
        self.stream.context().bind_to_thread().w()?;
        for (i, piece) in values.chunks(PIECE_BYTES / size_of::<T>()).enumerate() {
            let target = target + (i * PIECE_BYTES) as u64;
            // SAFETY: the caller vouches for the target; the driver has read pageable memory when this returns.
            unsafe { result::memcpy_htod_async(target, piece, self.stream.cu_stream()) }.w()?;
        }
        Ok(())
    }

    fn function(&self, module: &Module, name: &str) -> Result<CudaFunction> {
        let context = self.stream.context();
        let mut all = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let loaded = match all.entry((context.ordinal(), module.stem)) {
            std::collections::btree_map::Entry::Occupied(entry) => entry.into_mut(),
            std::collections::btree_map::Entry::Vacant(entry) => {
                let image = cudarc::nvrtc::Ptx::from_binary(module.image.to_vec());
                let module = context.load_module(image).map_err(|cause| self.load_error(cause))?;
                entry.insert(Loaded { module, functions: HashMap::new() })
            }
        };
        if let Some(function) = loaded.functions.get(name) {
            return Ok(function.clone());
        }
        context.bind_to_thread().w()?;
        let function = loaded.module.load_function(name).map_err(|cause| self.load_error(cause))?;
        if function.shared_size_bytes().w()? as usize <= STATIC_SHARED_BYTES {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function.set_attribute(limit, self.max_shared_bytes()? as i32).w()?;
        }
        loaded.functions.insert(name.into(), function.clone());
        Ok(function)
    }

    fn load_error(&self, cause: cudarc::driver::DriverError) -> Error {
        let context = self.stream.context();
        let (major, minor) = context.compute_capability().unwrap_or_default();
        Error::msg(format!(
            "cannot load candle-apex's kernels on cuda:{}: {cause}. If they were built for another \
             GPU, rebuild with CUDA_COMPUTE_CAP={major}{minor}",
            context.ordinal()
        ))
    }

    /// Queues the kernel `name`.
    ///
    /// # Safety
    /// `args` must be laid out as the kernel's struct, and each address in it must be this stream's
    /// memory of the size and alignment that the kernel will use, given `launch`.
    pub unsafe fn launch<A>(&self, module: &Module, name: &str, launch: Launch, args: &A) -> Result<()> {
        #[repr(transparent)]
        struct ByValue<A>(A);
        // SAFETY: the caller vouches that `A` is what the kernel takes.
        unsafe impl<A> DeviceRepr for ByValue<A> {}
        // SAFETY: `ByValue` is transparent.
        let args = unsafe { &*std::ptr::from_ref(args).cast::<ByValue<A>>() };

        let config = LaunchConfig {
            grid_dim: (launch.grid.0.try_into()?, launch.grid.1.try_into()?, 1),
            block_dim: (launch.block.0.try_into()?, launch.block.1.try_into()?, 1),
            shared_mem_bytes: launch.shared_bytes.try_into()?,
        };
        let function = self.function(module, name)?;
        // SAFETY: the caller vouches for the arguments.
        let queued = unsafe { self.stream.launch_builder(&function).arg(args).launch(config) };
        queued.map(drop).w().map_err(|error| error.context(format!("launching {}::{name}", module.stem)))
    }
}
