//! The weight of a linear layer that has a low-rank adapter, is kept in NF4, or both.
//!
//! A `VarBuilder` hands a model only tensors. So a `Linear` finds the adapter and the NF4 codes in
//! a table, by the id of the tensor that it was given.

use crate::kernels::elementwise::axpby::cast;
use crate::kernels::matmul::nf4;
use crate::kernels::matmul::nf4::Nf4;
use crate::kernels::matmul::product::multiply;
use crate::param::{NameTest, Parameter};
use crate::state::random::Generator;
use candle_core::{DType, Device, Result, Tensor, TensorId, bail};
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

pub type TokenChoice = Arc<dyn Fn(&str) -> Option<Vec<u32>> + Send + Sync>;

/// Reads a weight from its pretrained model's file again.
pub type Reread = Arc<dyn Fn() -> Result<Tensor> + Send + Sync>;

/// The name of the trained changes to a table's rows, after the name of its layer.
pub const TOKEN_ROWS_SUFFIX: &str = ".token_rows.change";

/// The settings that the adapters of one map share.
pub struct AdapterRules {
    /// Chooses the layers to adapt. A layer's name is its weight's without `.weight`.
    pub targets: NameTest,
    /// Gives the tokens whose rows are trained in a layer's table, if any are.
    pub token_rows: Option<TokenChoice>,
    pub rank: usize,
    pub scale: f64,
    pub dropout: f32,
    mode: Mutex<Mode>,
}

/// Whether the adapters' dropout is on. A layer's `forward` has no argument that says so.
#[derive(Clone, Default)]
pub enum Mode {
    #[default]
    Unset,
    Training(Generator),
    Evaluation,
}

impl AdapterRules {
    pub fn new(targets: NameTest, rank: usize, scale: f64, dropout: f32) -> Self {
        Self {
            targets,
            token_rows: None,
            rank,
            scale,
            dropout,
            mode: Mutex::default(),
        }
    }

    fn mode(&self) -> MutexGuard<'_, Mode> {
        self.mode.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_mode(&self, mode: Mode) {
        *self.mode() = mode;
    }

    /// The generator that dropout draws from, or `None` if there is no dropout now.
    pub fn generator(&self) -> Result<Option<Generator>> {
        if self.dropout == 0.0 {
            return Ok(None);
        }
        match &*self.mode() {
            Mode::Training(generator) => Ok(Some(generator.clone())),
            Mode::Evaluation => Ok(None),
            Mode::Unset => bail!(
                "the adapters have a dropout of {}; call `Lora::train` or `Lora::eval` first",
                self.dropout
            ),
        }
    }
}

/// Adds `scale · b · a` to a weight.
pub struct Adapter {
    /// Of shape `[rank, in]`, or for a stack of experts `[experts·rank, in]`.
    pub a: Arc<Parameter>,
    /// Of shape `[out, rank]`, or for a stack of experts `[out, rank·experts]`.
    pub b: Arc<Parameter>,
    pub rules: Arc<AdapterRules>,
    pub token_rows: Option<TokenRows>,
}

/// Makes an adapter train a few rows of a table. Row `i` of its `a` is the change to the row of
/// `tokens[i]`, and its `b` is frozen, with a 1 where it selects such a row.
pub struct TokenRows {
    pub tokens: Vec<u32>,
    /// The frozen table, as a tensor that ops read without looking for an adapter.
    pub table: Tensor,
}

pub struct Quantized {
    /// Views of the codes and their scales. The codes are the variable of the weight's parameter.
    pub weight: Nf4,
    /// The parameter that owns the scales.
    pub absmax: Arc<Parameter>,
    /// The values that were quantized, if they came from a file.
    pub original: Mutex<Option<Reread>>,
}

impl Quantized {
    /// The file's values in f32, if the weight is still what they quantize to.
    pub fn original_value(&self) -> Result<Option<Tensor>> {
        let reread = self
            .original
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone();
        let Some(reread) = reread else {
            return Ok(None);
        };
        let values = reread()?;
        let again = nf4::quantize(&values.to_device(self.weight.codes.device())?)?;
        let codes = |weight: &Nf4| weight.codes.flatten_all()?.to_vec1::<u8>();
        let scales = |weight: &Nf4| weight.absmax.flatten_all()?.to_vec1::<f32>();
        if codes(&again)? != codes(&self.weight)? || scales(&again)? != scales(&self.weight)? {
            return Ok(None);
        }
        Ok(Some(values.to_dtype(DType::F32)?))
    }
}

pub struct Adapted {
    pub name: String,
    /// The tensor that models get: the frozen weight, or for NF4 a NaN broadcast to its shape.
    pub handed: Tensor,
    pub quantized: Option<Quantized>,
    pub adapter: Option<Adapter>,
    /// Whether a `Linear` has been made of the weight. No other layer would apply the adapter.
    is_in_a_layer: AtomicBool,
    /// The same weight without its adapter, once a model has asked for that.
    without_adapter: OnceLock<Arc<Self>>,
}

fn adapted_weights() -> MutexGuard<'static, HashMap<TensorId, Weak<Adapted>>> {
    static ADAPTED: LazyLock<Mutex<HashMap<TensorId, Weak<Adapted>>>> =
        LazyLock::new(Mutex::default);
    ADAPTED.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Adapted {
    pub fn new(
        name: &str,
        handed: Tensor,
        quantized: Option<Quantized>,
        adapter: Option<Adapter>,
    ) -> Arc<Self> {
        let adapted = Arc::new(Self {
            name: name.into(),
            handed,
            quantized,
            adapter,
            is_in_a_layer: AtomicBool::new(false),
            without_adapter: OnceLock::new(),
        });
        adapted_weights().insert(adapted.handed.id(), Arc::downgrade(&adapted));
        adapted
    }

    pub fn find(weight: &Tensor) -> Option<Arc<Self>> {
        adapted_weights().get(&weight.id())?.upgrade()
    }

    /// Finds what belongs to `weight`, and records that a layer will apply it.
    pub fn claim(weight: &Tensor) -> Option<Arc<Self>> {
        let adapted = Self::find(weight)?;
        adapted.is_in_a_layer.store(true, Relaxed);
        Some(adapted)
    }

    /// The adapter and its rows, if the weight is a table of which some rows are trained.
    pub fn token_rows(&self) -> Option<(&Adapter, &TokenRows)> {
        let adapter = self.adapter.as_ref()?;
        Some((adapter, adapter.token_rows.as_ref()?))
    }

    /// [`claim`](Self::claim) for a table of which some rows are trained.
    pub fn claim_table(weight: &Tensor) -> Option<Arc<Self>> {
        Self::find(weight)?.token_rows()?;
        Self::claim(weight)
    }

    pub fn is_in_a_layer(&self) -> bool {
        self.is_in_a_layer.load(Relaxed)
    }

    /// Refuses an adapted or quantized weight, for an op that would read it as a plain tensor.
    pub fn refuse(op: &str, weight: &Tensor) -> Result<()> {
        if let Some(adapted) = Self::find(weight) {
            bail!(
                "{op}: {:?} is quantized or has an adapter, which only a Linear applies; leave it \
                 out of the names that get those",
                adapted.name
            );
        }
        Ok(())
    }

    /// The weight without its adapter, in a float dtype that may be wider than its own.
    pub fn base(&self, dtype: DType) -> Result<Tensor> {
        if let Some(quantized) = &self.quantized {
            quantized.weight.dequantize(self.handed.shape(), dtype)
        } else if dtype == self.handed.dtype() {
            Ok(self.handed.clone())
        } else {
            cast(&self.handed, dtype)
        }
    }

    /// A tensor on the weight's storage, in which a layer finds no adapter.
    pub fn handed_without_adapter(&self) -> Result<Tensor> {
        // Unlike `detach`, this always gives a new id.
        let view = self.handed.broadcast_as(self.handed.shape())?;
        let Some(quantized) = &self.quantized else {
            return Ok(view);
        };
        let base = self.without_adapter.get_or_init(|| {
            let shared = Quantized {
                weight: Nf4 {
                    codes: quantized.weight.codes.clone(),
                    absmax: quantized.weight.absmax.clone(),
                },
                absmax: quantized.absmax.clone(),
                original: Mutex::default(),
            };
            Self::new(&self.name, view, Some(shared), None)
        });
        Ok(base.handed.clone())
    }

    /// The parameters that exist only for this weight: the adapter's factors and the NF4 scales.
    pub fn companions(&self) -> impl Iterator<Item = &Arc<Parameter>> {
        let mut companions = Vec::new();
        if let Some(adapter) = &self.adapter {
            companions.extend([&adapter.a, &adapter.b]);
        }
        if let Some(quantized) = &self.quantized {
            companions.push(&quantized.absmax);
        }
        companions.into_iter()
    }
}

impl Drop for Adapted {
    fn drop(&mut self) {
        adapted_weights().remove(&self.handed.id());
    }
}

impl std::fmt::Debug for Adapted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Adapted({:?})", self.name)
    }
}

/// Quantizes contiguous floats to NF4, on their device.
pub fn quantize(name: &str, values: &Tensor) -> Result<Nf4> {
    let quantized = nf4::quantize(values)?;
    let scales = quantized.absmax.flatten_all()?.to_vec1::<f32>()?;
    if scales.iter().any(|scale| !scale.is_finite()) {
        bail!("{name:?} has a value that is not finite, which NF4 cannot hold");
    }
    Ok(quantized)
}

/// Whether a tensor of this name and shape is the weights of a mixture's experts.
pub fn is_stack(name: &str, shape: &[usize]) -> bool {
    shape.len() == 3 && !shape.contains(&0) && name.rsplit('.').nth(1) == Some("experts")
}

/// The name of the layer that a weight belongs to. A stack of experts is a layer by itself.
pub fn layer_of<'a>(name: &'a str, shape: &[usize]) -> Option<&'a str> {
    if is_stack(name, shape) {
        return Some(name);
    }
    name.strip_suffix(".weight")
}

/// Adds `scale · b · a` in place to a `weight` on the host, or to each expert of a stack its own
/// part of that. All three tensors are f32.
pub fn merge(weight: &Tensor, a: &Tensor, b: &Tensor, scale: f64) -> Result<()> {
    let mut scaled_a = (a.to_device(&Device::Cpu)? * scale)?;
    let mut b = b.to_device(&Device::Cpu)?;
    if let [experts, outputs, inputs] = *weight.dims() {
        let rank = a.dim(0)? / experts;
        scaled_a = scaled_a.reshape((experts, rank, inputs))?;
        let by_expert = b.reshape((outputs, rank, experts))?.permute((2, 0, 1))?;
        b = by_expert.contiguous()?;
    }
    multiply(&b, &scaled_a, weight, true)
}
