//! Makes a map's parameters as a model asks for them.

use super::{MixedVarMap, Parameter, Role, init};
use crate::kernels::{self, axpby::cast};
use crate::{check, devices};
use candle_core::{DType, Device, Result, Shape, Tensor, Var, bail};
use candle_nn::Init;
use candle_nn::var_builder::SimpleBackend;
use std::sync::Arc;

pub type NameTest = Arc<dyn Fn(&str) -> bool + Send + Sync>;

/// How parameters are made.
#[derive(Clone, Default)]
pub struct Rules {
    pub seed: u64,
    pub keep_f32: Vec<NameTest>,
    pub buffers: Vec<NameTest>,
    /// Each test comes with the state that it sets. The last that matches wins.
    pub freezes: Vec<(NameTest, bool)>,
}

pub struct Backend(pub MixedVarMap);

impl Backend {
    /// Adds a parameter to the map, unless another thread has added it meanwhile.
    fn add(&self, rules: &Rules, name: &str, value: Tensor, exact: Option<Tensor>) -> Result<Arc<Parameter>> {
        let role = match rules.buffers.iter().any(|test| test(name)) {
            true => Role::Buffer,
            false => Role::by_convention(name, value.dtype()),
        };
        let buffers = self.0.lock().buffers.clone();
        let parameter = Parameter::adopt(name.into(), Var::from_tensor(&value)?, role, buffers);
        parameter.set_frozen(rules.freezes.iter().rfind(|(test, _)| test(name)).is_some_and(|rule| rule.1));
        exact.into_iter().for_each(|exact| parameter.start_master(exact));
        let parameter = parameter.register(true);
        Ok(self.0.lock().parameters.entry(name.into()).or_insert(parameter).clone())
    }

    fn make(
        &self,
        rules: &Rules,
        name: &str,
        shape: &Shape,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Arc<Parameter>> {
        if dtype.is_int() {
            return self.add(rules, name, init::integers(name, shape, init, dtype)?.to_device(device)?, None);
        }
        if dtype == DType::BF16 {
            kernels::device::check_bf16(device, &format!("{name:?} is to be"), "use the precision f16")?;
        }
        let exact = Tensor::from_vec(init::values(rules.seed, name, shape, init)?, shape, &Device::Cpu)?;
        check::fits(format_args!("the initial value of {name:?}, {init:?},"), &exact, dtype)?;
        let exact = exact.to_device(device)?;
        let value = if dtype == DType::F32 { exact.clone() } else { cast(&exact, dtype)? };
        self.add(rules, name, value, Some(exact))
    }
}

impl SimpleBackend for Backend {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        kernels::check_device(device)?;
        if !dtype.is_int() {
            kernels::check_dtype(dtype, format_args!("the dtype asked for {name:?}"))?;
        }
        // Users' tests run and values are drawn with the lock released: both may take any time.
        let rules = self.0.lock().rules.clone();
        let keeps_f32 = dtype.is_float() && rules.keep_f32.iter().any(|test| test(name));
        let dtype = if keeps_f32 { DType::F32 } else { dtype };
        let parameter = match self.0.find(name) {
            Some(parameter) => parameter,
            None => self.make(&rules, name, &shape, init, dtype, device)?,
        };
        let var = &parameter.var;
        if var.shape() != &shape || var.dtype() != dtype || !kernels::device::same_queue(var.device(), device)
        {
            let describe = |dtype: DType, shape: &Shape, device| {
                format!("{} {:?} on {}", dtype.as_str(), shape.dims(), devices::name(device))
            };
            bail!(
                "{name:?} exists as {} but is asked for as {}; use one builder for it, or another name",
                describe(var.dtype(), var.shape(), var.device()),
                describe(dtype, &shape, device)
            );
        }
        Ok(parameter.hand_out())
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.get(self.0.parameter(name)?.var.shape().clone(), name, Init::default(), dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.find(name).is_some()
    }
}
