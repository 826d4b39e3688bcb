//! Makes a map's parameters as a model asks its `VarBuilder` for them.

use super::placement::sharded::add_to_block;
use super::rules::Rules;
use super::storage::adapted::{
    Adapted, Adapter, AdapterRules, Quantized, TOKEN_ROWS_SUFFIX, TokenRows, is_stack, layer_of,
    quantize,
};
use super::{Maker, Marks, MixedVarMap, Parameter, Replicas, Role, Sharded, Style, init};
use crate::device;
use crate::device::check;
use crate::kernels;
use crate::kernels::elementwise::axpby::cast;
use crate::kernels::matmul::nf4;
use crate::kernels::matmul::nf4::Nf4;
use crate::kernels::runtime::device::{check_bf16, same_queue};
use crate::state::{Layout, Shard};
use candle_core::{DType, Device, Result, Shape, Tensor, Var, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use std::sync::Arc;

impl MixedVarMap {
    /// A builder that makes parameters on `device`. One map may have builders for several devices.
    pub fn var_builder(&self, device: &Device) -> VarBuilder<'static> {
        self.lock().draws.make_latest("");
        let backend = Box::new(Backend { map: self.clone() });
        VarBuilder::from_backend(backend, self.precision().dtype(), device.clone())
    }
}

struct Backend {
    map: MixedVarMap,
}

/// A tensor that a model asks for.
#[derive(Clone, Copy)]
struct Request<'a> {
    name: &'a str,
    shape: &'a Shape,
    init: Init,
    dtype: DType,
    device: &'a Device,
}

impl Request<'_> {
    /// Whether the tensor could be the weight of a linear layer.
    fn is_matrix(&self) -> bool {
        self.dtype.is_float() && self.shape.rank() == 2 && self.shape.elem_count() != 0
    }

    /// Whether the tensor is the weights of a mixture's experts, `[experts, out, in]`.
    fn is_stack(&self) -> bool {
        self.dtype.is_float() && is_stack(self.name, self.shape.dims())
    }

    /// Refuses a parameter of the same name that is not what is asked for.
    fn check_matches(&self, parameter: &Parameter) -> Result<()> {
        let present = parameter.full_layout();
        let wanted = Layout {
            dtype: self.dtype,
            shape: self.shape.dims().to_vec(),
        };
        if present != wanted || !same_queue(parameter.var.device(), self.device) {
            bail!(
                "{:?} exists as {present} on {} but is asked for as {wanted} on {}; use one \
                 builder for it, or another name",
                self.name,
                device::name(parameter.var.device()),
                device::name(self.device)
            );
        }
        Ok(())
    }
}

impl SimpleBackend for Backend {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        kernels::check_device(device)?;
        if !dtype.is_int() {
            kernels::check_dtype(dtype, format_args!("the dtype asked for {name:?}"))?;
        }
        self.map.lock().draws.make_latest(name);
        // The rules are copied so that the map is not locked while users' tests of names run, or
        // while values are drawn. Both may take any time.
        let rules = self.map.lock().rules.clone();
        let request = Request {
            name,
            shape: &shape,
            init,
            dtype: rules.dtype_of(name, dtype),
            device,
        };
        let parameter = match self.map.find(name) {
            Some(parameter) => parameter,
            None => self.add(self.make(&rules, request)?)?,
        };
        request.check_matches(&parameter)?;
        if parameter.sharded.is_some() {
            add_to_block(&parameter)?;
        }
        if parameter.adapted.is_some() && parameter.is_trainable() {
            bail!(
                "{name:?} has an adapter, so it cannot be trained itself; freeze it, or give it \
                 no adapter"
            );
        }
        for hook in &rules.on_request {
            hook(&parameter)?;
        }
        match &parameter.adapted {
            Some(adapted) if self.map.leaves_out_adapter_of(&parameter) => {
                adapted.handed_without_adapter()
            }
            _ => Ok(parameter.hand_out()),
        }
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let shape = self.map.parameter(name)?.full_layout().shape;
        self.get(shape.into(), name, Init::default(), dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.map.find(name).is_some()
    }
}

impl Backend {
    /// Makes a parameter with all that the rules give it: NF4, an adapter, FP8 and any split.
    fn make(&self, rules: &Rules, request: Request) -> Result<Parameter> {
        let name = request.name;
        if request.dtype == DType::BF16 {
            let what = format!("{name:?} is to be");
            check_bf16(request.device, &what, "use the precision f16")?;
        }

        if request.is_stack() && rules.is_fp8(name) {
            bail!("{name:?} is to be in FP8, which experts lack; leave it out of those names");
        }

        let mut parameter;
        if (request.is_matrix() || request.is_stack()) && rules.is_nf4(name) {
            parameter = self.make_quantized(rules, request)?;
        } else {
            parameter = self.make_plain(rules, request, rules.sharding_replicas())?;
            let token_rows = self.make_token_rows(rules, request, &parameter)?;
            let adapter = self.make_adapter(rules, request)?;
            if adapter.is_some() && token_rows.is_some() {
                bail!("{name:?} is both a target and has token rows; choose one");
            }
            if let Some(adapter) = adapter.or(token_rows) {
                let handed = parameter.like().detach();
                parameter.adapted = Some(Adapted::new(name, handed, None, Some(adapter)));
            }
        }

        let is_fp8 = request.is_matrix() && rules.is_fp8(name);
        if is_fp8 {
            kernels::matmul::fp8::check_device(request.device)?;
        }
        let marks = Marks {
            is_fp8,
            is_sharded: parameter.sharded.is_some(),
            part: parameter.part.clone(),
        };
        parameter.marked = marks.put_on(parameter.like());
        Ok(parameter)
    }

    /// Makes a parameter that is kept in its own dtype. If there are `replicas`, they shard it.
    fn make_plain(
        &self,
        rules: &Rules,
        request: Request,
        replicas: Option<&Replicas>,
    ) -> Result<Parameter> {
        let Request {
            name,
            dtype,
            device,
            ..
        } = request;
        let role = rules.role_of(name, dtype);
        let is_frozen = rules.is_frozen(name);

        // Tensor parallelism takes a slice of a weight, and sharding takes rows of that slice.
        let mut part = None;
        if role == Role::Weight {
            part = rules.part_of(name, request.shape.dims())?;
        }
        let slice = part.as_ref().map(|part| part.slice());
        let mut shard = Shard::new(request.shape.dims(), slice);
        let mut shape = Shape::from(shard.slice_shape());
        let mut sharded = None;
        if role == Role::Weight
            && let Some(replicas) = replicas
        {
            sharded = Sharded::new(replicas, shape.dims(), dtype, device)?;
        }
        if let Some(sharded) = &sharded {
            shard = shard.narrow(&sharded.own_elements());
            shape = sharded.own_shape().into();
        }
        let own_part = Request {
            shape: &shape,
            ..request
        };

        let wants_master = dtype.is_float() && dtype != DType::F32 && !is_frozen;
        let mut master = None;
        let var;
        if dtype.is_int() {
            let values = init::integers(name, &shape, request.init, dtype)?;
            var = Var::from_tensor(&values.to_device(device)?)?;
        } else if let Some(exact) = initial_values(rules, own_part, &shard)? {
            var = match dtype {
                DType::F32 => Var::from_tensor(&exact)?,
                _ => Var::from_tensor(&cast(&exact, dtype)?)?,
            };
            if wants_master {
                master = Some(exact);
            }
        } else {
            var = Var::zeros(&shape, dtype, device)?;
            if wants_master {
                master = Some(Tensor::zeros(&shape, DType::F32, device)?);
            }
        }

        let mut parameter = self.adopt(name, var, role);
        parameter.shard = shard;
        parameter.part = part;
        parameter.sharded = sharded;
        parameter.set_frozen(is_frozen);
        if let Some(master) = master {
            parameter.start_master(master);
        }
        Ok(parameter)
    }

    /// Makes a weight in NF4. The parameter's variable holds the codes.
    fn make_quantized(&self, rules: &Rules, request: Request) -> Result<Parameter> {
        let Request {
            name,
            shape,
            device,
            ..
        } = request;
        if rules.part_of(name, shape.dims())?.is_some() || rules.sharding_replicas().is_some() {
            bail!(
                "{name:?} is to be in NF4, which can be neither sharded nor split by tensor \
                 parallelism; use one or the other"
            );
        }
        let codes;
        let absmax;
        if let Some(values) = initial_values(rules, request, &Shard::whole(shape.dims()))? {
            let quantized = quantize(name, &values)?;
            codes = Var::from_tensor(&quantized.codes)?;
            absmax = Var::from_tensor(&quantized.absmax)?;
        } else {
            let blocks = shape.elem_count().div_ceil(nf4::BLOCK);
            codes = Var::zeros((blocks, nf4::BLOCK / 2), DType::U8, device)?;
            absmax = Var::zeros((blocks, 1), DType::F32, device)?;
        }
        let weight = Nf4 {
            codes: codes.as_detached_tensor(),
            absmax: absmax.as_detached_tensor(),
        };
        let absmax = self.adopt(&format!("{name}.absmax"), absmax, Role::Constant);
        let quantized = Quantized {
            weight,
            absmax: absmax.register(Maker::MixedVarMap),
            original: Default::default(),
        };
        let adapter = self.make_adapter(rules, request)?;

        // The model gets NaN, so that an op which reads the weight as it is cannot go unnoticed.
        let nan = Tensor::new(f32::NAN, device)?.to_dtype(request.dtype)?;
        let handed = nan.broadcast_as(shape)?;
        let mut parameter = self.adopt(name, codes, Role::Constant);
        parameter.adapted = Some(Adapted::new(name, handed, Some(quantized), adapter));
        Ok(parameter)
    }

    /// Makes the adapter of a weight, if the rules give it one. It starts as PEFT's does: `lora_B`
    /// is zero, so the adapter adds nothing.
    fn make_adapter(&self, rules: &Rules, weight: Request) -> Result<Option<Adapter>> {
        let Some(adapter_rules) = &rules.adapters else {
            return Ok(None);
        };
        let Some(layer) = layer_of(weight.name, weight.shape.dims()) else {
            return Ok(None);
        };
        if !(weight.is_matrix() || weight.is_stack()) || !(adapter_rules.targets)(layer) {
            return Ok(None);
        }
        if weight.is_stack() && adapter_rules.dropout != 0.0 {
            bail!(
                "{layer:?} holds experts, whose adapters can have no dropout, as in PEFT; set \
                 LoRA's dropout to 0"
            );
        }
        let style = rules.layers.as_ref().and_then(|plan| plan.style_of(layer));
        if adapter_rules.dropout != 0.0 && style == Some(Style::Rows) {
            bail!(
                "{layer:?} is split by tensor parallelism, and its ranks would all drop the same \
                 inputs of its adapter; set LoRA's dropout to 0"
            );
        }

        let make_factor = |factor: &str, shape: (usize, usize), init: Init| -> Result<_> {
            let request = Request {
                name: &format!("{layer}.{factor}.weight"),
                shape: &shape.into(),
                init,
                ..weight
            };
            let parameter = self.make_plain(rules, request, None)?;
            Ok(parameter.register(Maker::MixedVarMap))
        };
        // The adapters of a stack's experts lie side by side along the rank.
        let (experts, outputs, inputs) = match *weight.shape.dims() {
            [outputs, inputs] => (1, outputs, inputs),
            _ => weight.shape.dims3()?,
        };
        let rank = experts * adapter_rules.rank;
        let bound = (inputs as f64).sqrt().recip();
        let uniform = Init::Uniform {
            lo: -bound,
            up: bound,
        };
        Ok(Some(Adapter {
            a: make_factor("lora_A", (rank, inputs), uniform)?,
            b: make_factor("lora_B", (outputs, rank), Init::Const(0.0))?,
            rules: adapter_rules.clone(),
            token_rows: None,
        }))
    }

    /// Makes the adapter that trains a few rows of a table, if the rules give it one.
    fn make_token_rows(
        &self,
        rules: &Rules,
        weight: Request,
        table: &Parameter,
    ) -> Result<Option<Adapter>> {
        let choice = rules
            .adapters
            .as_ref()
            .and_then(|rules| rules.token_rows.as_ref());
        let layer = weight
            .name
            .strip_suffix(".weight")
            .filter(|_| weight.is_matrix());
        let Some((layer, choice)) = layer.zip(choice) else {
            return Ok(None);
        };
        let Some(tokens) = choice(layer) else {
            return Ok(None);
        };
        if table.is_split() {
            bail!(
                "{layer:?} is split over ranks, so its `token_rows` cannot be trained; turn those \
                 off, or tensor parallelism"
            );
        }
        let (entries, width) = weight.shape.dims2()?;
        // Tensor cores need a multiple of 8. The further rows select nothing, and stay zero.
        let rank = tokens.len().next_multiple_of(8);
        let mut ones = vec![0f32; entries * rank];
        for (column, &token) in tokens.iter().enumerate() {
            if token as usize >= entries {
                bail!("`token_rows` has the token {token}, and {layer:?} has only {entries} rows");
            }
            ones[token as usize * rank + column] = 1.0;
        }

        let make_zeros = |suffix: &str, shape: (usize, usize)| -> Result<_> {
            let request = Request {
                name: &format!("{layer}{suffix}"),
                shape: &shape.into(),
                init: Init::Const(0.0),
                ..weight
            };
            Ok(self
                .make_plain(rules, request, None)?
                .register(Maker::MixedVarMap))
        };
        let selector = make_zeros(".token_rows.selector", (entries, rank))?;
        selector.set(&Tensor::from_vec(ones, (entries, rank), weight.device)?)?;
        Ok(Some(Adapter {
            a: make_zeros(TOKEN_ROWS_SUFFIX, (rank, width))?,
            b: selector,
            rules: Arc::new(AdapterRules::new(Arc::new(|_| false), rank, 1.0, 0.0)),
            token_rows: Some(TokenRows {
                tokens,
                table: table.var.as_detached_tensor(),
            }),
        }))
    }

    fn adopt(&self, name: &str, var: Var, role: Role) -> Parameter {
        let buffers = self.map.lock().buffers.clone();
        let mut parameter = Parameter::adopt(name.into(), var, role, buffers);
        parameter.draws = Some(self.map.lock().draws.clone());
        if role == Role::Weight {
            parameter.weights = Some(self.map.lock().weights.clone());
        }
        parameter
    }

    /// Adds a parameter and its companions to the map, unless another thread has done so meanwhile.
    fn add(&self, parameter: Parameter) -> Result<Arc<Parameter>> {
        let parameter = parameter.register(Maker::MixedVarMap);
        let mut contents = self.map.lock();
        if let Some(present) = contents.parameters.get(&parameter.name) {
            return Ok(present.clone());
        }
        let mut additions = vec![&parameter];
        if let Some(adapted) = &parameter.adapted {
            additions.extend(adapted.companions());
        }
        for addition in &additions {
            if contents.parameters.contains_key(&addition.name) {
                bail!(
                    "{:?} needs the name {:?}, which the model has taken; give that another",
                    parameter.name,
                    addition.name
                );
            }
        }
        for addition in additions {
            let name = addition.name.clone();
            contents.parameters.insert(name, addition.clone());
        }
        Ok(parameter)
    }
}

/// The initial values of `shard` in f32, with the request's shape and on its device. `None` if the
/// values are about to be imported.
fn initial_values(rules: &Rules, request: Request, shard: &Shard) -> Result<Option<Tensor>> {
    let Request {
        name,
        shape,
        init,
        dtype,
        device,
    } = request;
    if rules.is_pending(name) {
        return Ok(None);
    }
    if init::is_zero(init) {
        return Ok(Some(Tensor::zeros(shape, DType::F32, device)?));
    }
    let values = init::values(rules.seed, name, shard, init)?;
    let values = Tensor::from_vec(values, shape, &Device::Cpu)?;
    let what = format_args!("the initial value of {name:?}, {init:?},");
    check::fits(what, &values, dtype)?;
    Ok(Some(values.to_device(device)?))
}
