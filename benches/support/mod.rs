//! What the benchmarks share: their arguments, timers, memory readings and table.

#![allow(dead_code, reason = "each benchmark uses a part")]

pub mod as_written;
pub mod steps;

use anyhow::Result;
use candle_apex::device;
use candle_core::{DType, Device, Tensor, Var};
use std::path::Path;
use std::time::{Duration, Instant};

pub const GIB: f64 = (1 << 30) as f64;

/// One run of the work, given the run's number so that it can rotate through its inputs.
pub trait Work: FnMut(usize) -> candle_core::Result<()> {}
impl<F: FnMut(usize) -> candle_core::Result<()>> Work for F {}

pub struct Bench {
    pub device: Device,
    /// A row is timed if its name contains one of these words, or if there are none.
    filters: Vec<String>,
    /// Whether stock candle's AdamW is timed, which on a CPU takes half a minute.
    pub stock_adam: bool,
    /// Whether a training step is timed only through `scaler.backward`.
    pub is_brief: bool,
    /// The bytes that a plain copy reads and writes in a millisecond.
    bandwidth: f64,
    /// Copying this tensor keeps a GPU busy while the host queues the work to be timed.
    #[cfg(feature = "cuda")]
    ballast: Tensor,
}

/// The sizes of GPT-2's 148 tensors: 124.5M parameters.
pub fn gpt2_sizes() -> Vec<usize> {
    let width = 768;
    let token_embeddings = 50304 * width;
    let position_embeddings = 1024 * width;
    // Each layer has a weight and a bias.
    let norm = [width, width];
    let qkv = [3 * width * width, 3 * width];
    let attention_output = [width * width, width];
    let mlp_up = [4 * width * width, 4 * width];
    let mlp_down = [4 * width * width, width];

    let mut sizes = vec![token_embeddings, position_embeddings];
    sizes.extend(norm);
    for _block in 0..12 {
        for layer in [norm, qkv, attention_output, norm, mlp_up, mlp_down] {
            sizes.extend(layer);
        }
    }
    sizes
}

/// The bytes that are allocated on the device, or NaN if the device does not count them.
pub fn bytes_in_use(device: &Device) -> Result<f64> {
    match device::memory(device)? {
        Some(memory) => Ok(memory.in_use as f64),
        None => Ok(f64::NAN),
    }
}

/// The highest [`bytes_in_use`] since the peak was last reset.
pub fn peak_bytes(device: &Device) -> Result<f64> {
    match device::memory(device)? {
        Some(memory) => Ok(memory.peak as f64),
        None => Ok(f64::NAN),
    }
}

pub fn gib_in_use(device: &Device) -> Result<f64> {
    Ok(bytes_in_use(device)? / GIB)
}

pub fn peak_gib(device: &Device) -> Result<f64> {
    Ok(peak_bytes(device)? / GIB)
}

pub fn size_in_bytes(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

pub fn ms_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// A table's cell, which is a dash for a time that was not measured.
fn cell(ms: Option<f64>) -> String {
    match ms {
        Some(ms) => format!("{ms:.3}"),
        None => "-".to_string(),
    }
}

/// Writes a trace into the folder that `TRACES` names, if that variable is set.
pub fn save_trace(file_name: &str, json: &str) -> Result<()> {
    if let Some(folder) = std::env::var_os("TRACES") {
        std::fs::write(Path::new(&folder).join(file_name), json)?;
    }
    Ok(())
}

/// Converts a time in a trace, which counts microseconds, to ms.
pub fn trace_ms(microseconds: &serde_json::Value) -> f64 {
    microseconds.as_f64().unwrap_or(f64::NAN) / 1e3
}

impl Bench {
    /// Reads the arguments, opens the device and measures its bandwidth. The arguments are:
    ///
    /// - `cpu`, to use the CPU in a CUDA build;
    /// - `--no-stock-adam`, to skip candle's AdamW;
    /// - `--brief`, to time a training step only through `scaler.backward`, and attention only without options;
    /// - any other words, to time only the rows whose names contain one of them.
    pub fn from_args() -> Result<Self> {
        let mut use_cpu = false;
        let mut stock_adam = true;
        let mut is_brief = false;
        let mut filters = Vec::new();
        for arg in std::env::args().skip(1) {
            match arg.as_str() {
                "cpu" => use_cpu = true,
                "--no-stock-adam" => stock_adam = false,
                "--brief" => is_brief = true,
                // Cargo passes a flag of its own, `--bench`.
                flag if flag.starts_with('-') => {}
                _ => filters.push(arg),
            }
        }
        let device = if use_cpu {
            device::open("cpu")?
        } else {
            device::open_default()?
        };
        let ballast = Tensor::ones(1 << 28, DType::F32, &device)?;
        let mut bench = Self {
            device,
            filters,
            stock_adam,
            is_brief,
            bandwidth: 0.0,
            #[cfg(feature = "cuda")]
            ballast: ballast.clone(),
        };
        // A copy reads each byte once and writes it once.
        let bytes_moved = 2 * size_in_bytes(&ballast);
        bench.bandwidth = bytes_moved as f64 / bench.copy_ms(&ballast)?;
        let name = device::name(&bench.device);
        println!(
            "{name}: a copy moves {:.0} GB/s. Medians, in ms.",
            bench.bandwidth / 1e6
        );
        Ok(bench)
    }

    /// Times a plain copy of an f32 tensor. On a CPU, the copy uses every core.
    fn copy_ms(&self, tensor: &Tensor) -> Result<f64> {
        use rayon::prelude::*;
        const CHUNK: usize = 1 << 24;

        if !self.device.is_cpu() {
            let ms = self.kernels(|_| {
                tensor.copy()?;
                Ok(())
            })?;
            return Ok(ms.unwrap_or(f64::NAN));
        }
        let source = tensor.to_vec1::<f32>()?;
        let mut target = vec![1f32; tensor.elem_count()];
        self.wall(|_| {
            let chunks = target.par_chunks_mut(CHUNK).zip(source.par_chunks(CHUNK));
            chunks.for_each(|(target, source)| target.copy_from_slice(source));
            Ok(())
        })
    }

    /// Prints the head of the table whose rows [`report`](Self::report) prints.
    pub fn start_table(&self) {
        println!(
            "{:<52} {:>8} {:>8} {:>8} {:>12}",
            "work", "wall", "kernels", "floor", "stock candle"
        );
    }

    pub fn wants(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|word| name.contains(word))
    }

    /// The median ms of a run, from an idle device until it is idle again. This includes the
    /// host's time.
    pub fn wall(&self, mut work: impl Work) -> Result<f64> {
        const MIN_SAMPLES: usize = 3;
        const MAX_SAMPLES: usize = 200;
        const BUDGET: Duration = Duration::from_millis(1500);

        // The first run is a warm-up.
        work(0)?;
        let started = Instant::now();
        let mut samples = Vec::new();
        while samples.len() < MIN_SAMPLES
            || (samples.len() < MAX_SAMPLES && started.elapsed() < BUDGET)
        {
            self.device.synchronize()?;
            let start = Instant::now();
            work(samples.len() + 1)?;
            self.device.synchronize()?;
            samples.push(ms_since(start));
        }
        Ok(median(samples))
    }

    /// The GPU's median ms for a run when the host is ahead of it, including the gaps between
    /// kernels. It is `None` on a CPU, and if the host cannot get ahead.
    pub fn kernels(&self, work: impl Work) -> Result<Option<f64>> {
        self.kernels_of(15, work)
    }

    /// Like [`kernels`](Self::kernels), from `count` samples.
    #[cfg(feature = "cuda")]
    pub fn kernels_of(&self, count: usize, mut work: impl Work) -> Result<Option<f64>> {
        use candle_core::cuda::cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
        const RUNS: usize = 8;
        let Device::Cuda(gpu) = &self.device else {
            return Ok(None);
        };
        let stream = gpu.cuda_stream();
        let mut samples = Vec::new();
        let mut copies = 2;
        while samples.len() < count {
            for _ in 0..copies {
                self.ballast.copy()?;
            }
            let start = stream.record_event(Some(CU_EVENT_DEFAULT))?;
            for run in 0..RUNS {
                work(run)?;
            }
            // If the GPU has finished the copies already, it may have waited for the host, and the
            // sample is taken again behind more copies.
            let host_fell_behind = start.is_complete();
            let end = stream.record_event(Some(CU_EVENT_DEFAULT))?;
            let ms = start.elapsed_ms(&end)?;
            if !host_fell_behind {
                samples.push(f64::from(ms) / RUNS as f64);
            } else if copies < 256 {
                copies *= 2;
            } else {
                return Ok(None);
            }
        }
        Ok(Some(median(samples)))
    }

    #[cfg(not(feature = "cuda"))]
    pub fn kernels_of(&self, _: usize, _: impl Work) -> Result<Option<f64>> {
        Ok(None)
    }

    /// Times `work` and prints its row. `bytes` is the least that it must read and write.
    pub fn report(
        &self,
        name: &str,
        bytes: usize,
        stock_ms: Option<f64>,
        mut work: impl Work,
    ) -> Result<()> {
        let wall = self.wall(&mut work)?;
        let kernels = self.kernels(&mut work)?;
        // A copy is no floor on a CPU. It also reads the cache lines that it overwrites, so work in
        // place is faster.
        let floor = if self.device.is_cuda() {
            Some(bytes as f64 / self.bandwidth)
        } else {
            None
        };
        let kernels = cell(kernels);
        let floor = cell(floor);
        let stock = cell(stock_ms);
        println!("{name:<52} {wall:>8.3} {kernels:>8} {floor:>8} {stock:>12}");
        Ok(())
    }

    /// Uniform values around 0. They repeat, far apart, since candle draws slowly on the CPU.
    pub fn random(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        const PERIOD: usize = 1_000_003;
        let len: usize = shape.iter().product();
        let period = Tensor::rand(-1f32, 1.0, len.min(PERIOD), &self.device)?.to_dtype(dtype)?;
        let repeated = Tensor::cat(&vec![period; len.div_ceil(PERIOD)], 0)?;
        let values = repeated.narrow(0, 0, len)?.force_contiguous()?;
        Ok(values.reshape(shape)?)
    }

    /// A trainable tensor of [`random`](Self::random) values.
    pub fn random_var(&self, shape: &[usize], dtype: DType) -> Result<Var> {
        let values = self.random(shape, dtype)?;
        Ok(Var::from_tensor(&values)?)
    }
}
