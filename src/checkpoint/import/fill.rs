//! Overwrites parameters with a file's tensors.
//!
//! A tensor that needs no conversion goes from the file to its device in small pieces, with no
//! full copy on the host. One thread cannot read as fast as a GPU takes the bytes, so several
//! threads each read a chunk of it.

use super::catalog::Catalog;
use super::source::Source;
use crate::checkpoint::error::LoadReport;
use crate::checkpoint::workers;
use crate::kernels::flat_view;
use crate::kernels::runtime::device::empty;
use crate::param::{MixedVarMap, Parameter};
use crate::state::access::Storages;
use crate::state::{Shard, version};
use candle_core::{DType, Error, Result, Tensor, bail};
use rayon::{ThreadPool, ThreadPoolBuilder};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

/// Each thread waits in turn for the file and for the GPU, so it takes this many to keep both busy.
const MAX_THREADS: usize = 16;
/// A smaller chunk would take less time to read than to hand to another thread.
const MIN_CHUNK_BYTES: usize = 256 << 10;

/// Fills the parameters of one import.
pub struct Filler {
    /// Tells this import from all others in the process. It is never 0.
    import_id: usize,
    /// The threads last for the whole import, since it may ask for one small tensor at a time.
    pool: ThreadPool,
    /// This field follows the pool, whose drop tells the threads to end.
    _threads: JoinedOnDrop,
}

/// A shard of a file's tensor, and the contiguous tensor that takes its bytes.
struct Read {
    source: Source,
    shard: Shard,
    target: Tensor,
}

/// A thread that has used a GPU must end before the process does, or the driver may hang.
struct JoinedOnDrop(Vec<JoinHandle<()>>);

impl Drop for JoinedOnDrop {
    fn drop(&mut self) {
        for thread in self.0.drain(..) {
            thread.join().ok();
        }
    }
}

impl Filler {
    pub fn new() -> Result<Self> {
        let cores = thread::available_parallelism().map_or(1, |cores| cores.get());
        let mut threads = Vec::new();
        let pool = ThreadPoolBuilder::new()
            .num_threads(cores.min(MAX_THREADS))
            // Without a handler a panic would abort. `read_all` notices the missing result.
            .panic_handler(|_| {})
            .spawn_handler(|worker| {
                let builder = thread::Builder::new().name("import".into());
                threads.push(builder.spawn(|| worker.run())?);
                Ok(())
            })
            .build()
            .map_err(Error::wrap)?;
        Ok(Self {
            import_id: version::now() + 1,
            pool,
            _threads: JoinedOnDrop(threads),
        })
    }

    /// Checks the file against the whole map, and only then fills the parameters. It skips those
    /// that pass `is_filled`.
    pub fn check_and_fill(
        &self,
        catalog: &Catalog,
        vars: &MixedVarMap,
        is_filled: impl Fn(&Parameter) -> bool,
    ) -> Result<LoadReport> {
        let parameters = vars.model_parameters();
        let report = catalog.check_all(&parameters, &is_filled)?;
        let mut unfilled = Vec::new();
        for parameter in &parameters {
            if let Some(source) = catalog.source_of(&parameter.name)
                && !is_filled(parameter)
            {
                if parameter.quantized().is_some() {
                    parameter.check_quantizable(&source.read_for_parameter()?)?;
                }
                unfilled.push(&**parameter);
            }
        }
        let _claim = vars.storages().write();
        self.fill(catalog, &unfilled)?;
        Ok(report)
    }

    /// Checks and fills one parameter.
    pub fn check_and_fill_one(&self, catalog: &Catalog, parameter: &Parameter) -> Result<()> {
        catalog.check_one(parameter)?;
        let _claim = Storages::of([parameter.var.as_tensor()]).write();
        self.fill(catalog, &[parameter])
    }

    fn fill(&self, catalog: &Catalog, parameters: &[&Parameter]) -> Result<()> {
        let mut reads = Vec::new();
        let mut read_in_place = Vec::new();
        for &parameter in parameters {
            let Some(source) = catalog.source_of(&parameter.name) else {
                continue;
            };
            if let Some(quantized) = parameter.quantized() {
                parameter.set_value(&self.read_to_quantize(source, parameter)?)?;
                let source = source.clone();
                let mut original = quantized
                    .original
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner);
                *original = Some(Arc::new(move || source.read_for_parameter()));
            } else if source.raw_layout() == Some(parameter.full_layout()) {
                parameter.version.mark_written(version::now());
                read_in_place.push(parameter);
                reads.push(Read {
                    source: source.clone(),
                    shard: parameter.shard.clone(),
                    target: parameter.var.as_tensor().clone(),
                });
            } else {
                parameter.set_value(&source.read_for_parameter()?)?;
            }

            // An adapter's folder must hold whatever did not come from its base model's file.
            parameter.imported_by.store(self.import_id, Relaxed);
            if source.transposed || catalog.is_tied(&parameter.name) {
                parameter.is_tied_or_transposed.store(true, Relaxed);
            }
        }
        self.read_all(reads)?;
        for parameter in read_in_place {
            parameter.master().reset_to(&parameter.var)?;
        }
        Ok(())
    }

    /// The floats of an NF4 weight. They go straight to its device if they need no conversion.
    fn read_to_quantize(&self, source: &Source, parameter: &Parameter) -> Result<Tensor> {
        if let Some(layout) = source.raw_layout()
            && matches!(layout.dtype, DType::F32 | DType::F16 | DType::BF16)
        {
            let values = empty(layout.shape, layout.dtype, parameter.var.device())?;
            self.read_all(vec![Read {
                source: source.clone(),
                shard: Shard::whole(values.dims()),
                target: values.clone(),
            }])?;
            return Ok(values);
        }
        source.read_for_parameter()
    }

    /// Returns once every read has ended, even if one fails.
    fn read_all(&self, reads: Vec<Read>) -> Result<()> {
        workers::wait_for(reads.iter().map(|read| &read.target))?;
        let mut chunks = Vec::new();
        for read in reads {
            chunks.extend(read.split(self.pool.current_num_threads())?);
        }

        // The results come through a channel. In rayon's own waits, a caller from another pool
        // would run unrelated tasks while it holds its claim on the weights.
        let chunk_count = chunks.len();
        let (sender, receiver) = mpsc::channel();
        for chunk in chunks {
            let sender = sender.clone();
            self.pool.spawn(move || {
                sender.send(chunk.run()).ok();
            });
        }
        drop(sender);
        let results: Vec<_> = receiver.iter().take(chunk_count).collect();
        if results.len() < chunk_count {
            bail!("Import: a thread that was reading the file has panicked");
        }
        results.into_iter().collect()
    }
}

impl Read {
    /// Splits the read into at most `threads` chunks.
    fn split(self, threads: usize) -> Result<Vec<Self>> {
        // A write on the CPU locks the tensor's whole storage, so chunks would only take turns.
        if self.target.device().is_cpu() {
            return Ok(vec![self]);
        }
        let len = self.target.elem_count();
        let min_chunk_len = MIN_CHUNK_BYTES / self.target.dtype().size_in_bytes();
        self.split_every(len.div_ceil(threads).max(min_chunk_len))
    }

    fn split_every(&self, chunk_len: usize) -> Result<Vec<Self>> {
        let len = self.target.elem_count();
        let mut chunks = Vec::new();
        for start in (0..len).step_by(chunk_len) {
            let elements = start..len.min(start + chunk_len);
            chunks.push(Self {
                source: self.source.clone(),
                shard: self.shard.narrow(&elements),
                target: flat_view(&self.target, &elements)?,
            });
        }
        Ok(chunks)
    }

    fn run(self) -> Result<()> {
        // Only a weight that is one tensor of its file has a raw layout.
        let tensor = self.source.stored.first();
        tensor
            .file
            .read_into(&tensor.name, &self.shard, &self.target)
    }
}

#[cfg(test)]
mod tests {
    use super::super::stored::{FileTensor, Stored};
    use super::super::weight_file::WeightFile;
    use super::*;
    use crate::state::Slice;
    use candle_core::Device;

    #[test]
    fn chunks_together_read_the_whole_shard() -> Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        let full = Tensor::arange(0f32, 20.0, &Device::Cpu)?.reshape((4, 5))?;
        full.save_safetensors("w", &file)?;
        let columns = Slice {
            dim: 1,
            sections: 1,
            range: 1..4,
        };
        let read = Read {
            source: Source {
                stored: Stored::Whole(FileTensor {
                    file: WeightFile::open(file.path())?.into(),
                    name: "w".into(),
                }),
                transposed: false,
                min_rows: 0,
            },
            shard: Shard::new(&[4, 5], Some(columns)).narrow(&(3..12)),
            target: Tensor::zeros((3, 3), DType::F32, &Device::Cpu)?,
        };
        Filler::new()?.read_all(read.split_every(2)?)?;
        assert_eq!(
            read.target.to_vec2::<f32>()?,
            [[6.0, 7.0, 8.0], [11.0, 12.0, 13.0], [16.0, 17.0, 18.0]]
        );
        Ok(())
    }
}
