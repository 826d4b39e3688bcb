//! Gives an export a model's full weights one at a time, from whichever ranks hold their shards.

use crate::device::check;
use crate::kernels::runtime::bytes;
use crate::param::{Adapter, Coordinator, MixedVarMap, OneProcess, Parameter, Role, merge};
use crate::state::{Deferred, Layout, Saver};
use candle_core::{DType, Device, Error, Result, Tensor, bail};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::sync::Arc;

/// The weights of a whole model, as the writing rank sees them.
pub struct Weights {
    /// A `Saver` is what a job knows how to gather. Its deferred tensors are the weights and the
    /// adapters' matrices, and its values are a [`Description`] of each weight in JSON.
    gathered: Saver,
}

#[derive(Serialize, Deserialize)]
struct Description {
    adapter: Option<AdapterNames>,
    /// A buffer or a frozen weight may hold infinities on purpose, as a mask does. In a weight that
    /// has been trained, they mean that the run has diverged.
    may_be_infinite: bool,
}

/// The names of an adapter's two matrices, and its scale.
#[derive(Serialize, Deserialize)]
struct AdapterNames {
    a: String,
    b: String,
    /// The bits of an f64, which a trip through JSON could otherwise round.
    scale_bits: u64,
}

impl Weights {
    /// Calls `read` with the weights of `vars`. If the model or its masters are split over ranks,
    /// all ranks must call this, and only the first runs `read`.
    pub fn gather(vars: &MixedVarMap, mut read: impl FnMut(&Self) -> Result<()>) -> Result<()> {
        let _claim = vars.storages().read();
        let mut own = Saver::default();
        for parameter in vars.parameters() {
            offer(&mut own, &parameter);
        }
        for parameter in vars.model_parameters() {
            let adapter = parameter
                .adapter()
                .filter(|_| !vars.leaves_out_adapter_of(&parameter));
            // A subset of a map may have only one of an adapter's matrices.
            if let Some(adapter) = adapter {
                offer(&mut own, &adapter.a);
                offer(&mut own, &adapter.b);
            }
            let description = json!(describe(&parameter, adapter)).to_string();
            own.values.insert(parameter.name.clone(), description);
        }

        coordinator_of(vars).gather(Ok(own), &mut |gathered, _| {
            if let Some(name) = gathered.shards.keys().next() {
                bail!(
                    "Export: this rank has only a part of {name:?}; make the map's DataParallel \
                     first"
                );
            }
            read(&Self { gathered })
        })
    }

    /// The names of the model's own weights, without those of its adapters.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.gathered.values.keys()
    }

    pub fn layout(&self, name: &str) -> Result<Layout> {
        let Some(weight) = self.gathered.deferred.get(name) else {
            bail!(
                "the MixedVarMap has no parameter {name:?}; build the model first, and see \
                 `names()`"
            );
        };
        Ok(weight.layout.clone())
    }

    /// A weight on the host with its adapter merged: in f32, or for integers in their own dtype. It
    /// is refused unless `dtype` can hold it.
    pub fn value_for(&self, name: &str, dtype: DType) -> Result<Tensor> {
        let tensor = self.fetch(name)?;
        let mut may_be_infinite = false;
        if let Some(json) = self.gathered.values.get(name) {
            let description: Description = serde_json::from_str(json).map_err(Error::wrap)?;
            may_be_infinite = description.may_be_infinite;
            if let Some(adapter) = description.adapter {
                let a = self.fetch(&adapter.a)?;
                let b = self.fetch(&adapter.b)?;
                merge(&tensor, &a, &b, f64::from_bits(adapter.scale_bits))?;
            }
        }
        if !tensor.dtype().is_int() {
            // f8e4m3 has no infinity.
            check_finite(name, &tensor, may_be_infinite && dtype != DType::F8E4M3)?;
            if check::too_large(&tensor, dtype)?.is_some() {
                bail!(
                    "Export: {name:?} has values too large for {}; use a wider dtype",
                    dtype.as_str()
                );
            }
        }
        Ok(tensor)
    }

    fn fetch(&self, name: &str) -> Result<Tensor> {
        self.gathered.fetch(name)?.to_device(&Device::Cpu)
    }
}

/// Refuses the f32 `weight` of a run that has diverged, which must not replace a good export.
fn check_finite(name: &str, weight: &Tensor, allow_infinity: bool) -> Result<()> {
    bytes::read(weight, &mut |piece| {
        let (elements, _) = piece.as_chunks();
        for &element in elements {
            let value = f32::from_le_bytes(element);
            if value.is_nan() || (value.is_infinite() && !allow_infinity) {
                bail!(
                    "Export: {name:?} has the value {value}, so nothing was written; if the run \
                     has diverged, load an earlier checkpoint and export that"
                );
            }
        }
        Ok(())
    })
}

/// The job, if this rank needs others for a weight or a master. Otherwise it exports alone.
fn coordinator_of(vars: &MixedVarMap) -> Arc<dyn Coordinator> {
    for parameter in vars.parameters() {
        let has_master = parameter.master().format.key("").is_some();
        if let Some(job) = parameter.coordinator()
            && (job.splits_model() || (has_master && job.shards_master()))
        {
            return job.clone();
        }
    }
    Arc::new(OneProcess)
}

fn describe(parameter: &Parameter, adapter: Option<&Adapter>) -> Description {
    let adapter = adapter.map(|adapter| AdapterNames {
        a: adapter.a.name.clone(),
        b: adapter.b.name.clone(),
        scale_bits: adapter.rules.scale.to_bits(),
    });
    let is_trained = parameter.role == Role::Weight && !parameter.is_untrained();
    Description {
        may_be_infinite: !is_trained && adapter.is_none(),
        adapter,
    }
}

/// Adds this rank's shard of the parameter. Its values are computed only when they are fetched.
fn offer(saver: &mut Saver, parameter: &Arc<Parameter>) {
    let shard = parameter.exact_shard();
    let mut dtype = parameter.like().dtype();
    if !dtype.is_int() {
        dtype = DType::F32;
    }
    let shape = shard.full_shape.clone();
    let owner = parameter.clone();
    let deferred = Deferred {
        layout: Layout { dtype, shape },
        fetch: Box::new(move || owner.exported_part()),
    };
    saver.deferred.insert(parameter.name.clone(), deferred);
    if !shard.is_whole() {
        saver.shards.insert(parameter.name.clone(), shard);
    }
}
