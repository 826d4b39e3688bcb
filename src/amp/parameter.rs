//! One weight with its master, shared by a variable map and its optimizers.

use crate::kernels::axpby::{cast, copy_into};
use crate::state::{Restorer, Saver};
use candle_core::{DType, Result, Tensor, Var};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

#[derive(Debug)]
pub struct Parameter {
    pub name: String,
    pub var: Var,
    /// Only a half weight that has been trainable has one. It is never handed to users.
    master: OnceLock<Tensor>,
    frozen: AtomicBool,
    /// Whether the last model to ask for the weight got it detached, and so gives it no gradient.
    detached: AtomicBool,
}

impl Parameter {
    /// A variable from outside, whose master starts from its rounded value.
    pub fn adopt(name: String, var: Var) -> Self {
        Self { name, var, master: OnceLock::new(), frozen: false.into(), detached: false.into() }
    }

    /// From f32 values that nothing else holds, which become the master if one is needed.
    pub fn new(name: String, exact: Tensor, dtype: DType, frozen: bool) -> Result<Self> {
        let half = dtype != DType::F32;
        let var = Var::from_tensor(&if half { cast(&exact, dtype)? } else { exact.clone() })?;
        let master = if half && !frozen { exact.into() } else { OnceLock::new() };
        Ok(Self { master, frozen: frozen.into(), ..Self::adopt(name, var) })
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen.load(Relaxed)
    }

    pub fn set_frozen(&self, frozen: bool) {
        self.frozen.store(frozen, Relaxed);
    }

    pub fn is_detached(&self) -> bool {
        self.detached.load(Relaxed)
    }

    /// The weight for a model. A frozen one is detached, so that backward spends nothing on it.
    pub fn hand_out(&self) -> Tensor {
        let frozen = self.is_frozen();
        self.detached.store(frozen, Relaxed);
        if frozen { self.var.detach() } else { self.var.as_tensor().clone() }
    }

    /// Gives a half weight a master if it has none.
    pub fn ensure_master(&self) -> Result<()> {
        if self.var.dtype() != DType::F32 && self.master.get().is_none() {
            let master = cast(&self.var, DType::F32)?;
            self.master.get_or_init(|| master);
        }
        Ok(())
    }

    /// The master as kernels see it. Where it does not round to the weight, the weight was set from
    /// outside and is the truth.
    pub fn master(&self) -> Option<&Tensor> {
        self.master.get()
    }

    /// An f32 copy of the value that the next step starts from.
    pub fn exact_value(&self) -> Result<Tensor> {
        let weight = cast(&self.var, DType::F32)?;
        match self.master() {
            Some(master) if master.elem_count() != 0 => {
                cast(master, self.var.dtype())?.eq(&self.var.detach())?.where_cond(master, &weight)
            }
            _ => Ok(weight),
        }
    }

    pub fn save_master(&self, key: &str, out: &mut Saver) -> Result<()> {
        self.master().map_or(Ok(()), |master| out.tensor(&format!("master/{key}"), master))
    }

    /// Either side may lack a master, where the weight has always been frozen.
    pub fn restore_master(self: &Arc<Self>, key: &str, input: &mut Restorer) -> Result<()> {
        let (key, this) = (format!("master/{key}"), self.clone());
        if self.var.dtype() == DType::F32 || input.layout(&key).is_none() {
            input.then(move || this.master().map_or(Ok(()), |master| copy_into(master, &this.var)));
            return Ok(());
        }
        let target =
            self.master().map_or_else(|| cast(&self.var, DType::F32), |master| Ok(master.clone()))?;
        input.fill(&key, &target)?;
        input.assign(move || drop(this.master.set(target)));
        Ok(())
    }

    /// Sets the weight and its master from a float tensor of its shape, on its device.
    pub fn set(&self, value: &Tensor) -> Result<()> {
        let exact = cast(value, DType::F32)?;
        copy_into(&self.var, &exact)?;
        self.master().map_or(Ok(()), |master| copy_into(master, &exact))
    }
}
