//! Adapters and NF4, against PEFT, bitsandbytes and candle's own ops.

use crate::decoders::{assert_near, assert_results, config_of, fixture, pretrained, results_of};
use crate::jobs::in_threads;
use crate::linear_groups::adapter_mask;
use crate::small_run::undisturbed;
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{LossScaler, MixedVarMap, Precision};
use candle_apex::checkpoint::{self, Export};
use candle_apex::distributed::{DataParallel, DataParallelConfig};
use candle_apex::graph::CapturedStep;
use candle_apex::lora::{Lora, LoraConfig};
use candle_apex::models::{Decoder, DecoderConfig, LanguageModel};
use candle_apex::ops::Gelu;
use candle_apex::optim::{AdamConfig, FusedAdam, FusedSgd, SgdConfig};
use candle_apex::{Generator, embedding, linear, linear_no_bias, loss::CrossEntropy};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::Optimizer;
use serde_json::{Value, json};

on_each_device!(
    an_adapter_of_peft_gives_its_results,
    a_layer_is_the_sum_of_its_products,
    nf4_is_that_of_bitsandbytes,
    an_import_is_quantized_as_its_values_are,
    an_export_has_the_adapters_merged,
    a_checkpoint_leaves_the_base_out_and_refuses_another,
    capture_and_recomputation_change_no_step,
    replicas_train_as_one_process,
);

fn map(precision: Precision, is_quantized: bool) -> MixedVarMap {
    MixedVarMap::new(precision)
        .quantize_nf4(move |name| is_quantized && name.ends_with("_proj.weight"))
}

fn adapted(vars: &MixedVarMap, dropout: f32, device: &Device) -> Result<(Decoder, Lora)> {
    let config = LoraConfig::new(2, DecoderConfig::PROJECTIONS)
        .alpha(3.0)
        .dropout(dropout);
    Ok(Lora::build(config, vars, || {
        pretrained("qwen2", vars, device)
    })?)
}

fn train(model: &Decoder, optimizer: &mut FusedAdam, device: &Device) -> Result<Vec<f64>> {
    let batch = results_of("qwen2", device)?;
    let step = |_| {
        let loss = model.loss(&batch["inputs"], &batch["targets"])?;
        optimizer.backward_step(&loss)?;
        Ok(values(&loss)[0])
    };
    (0..3).map(step).collect()
}

fn adam(vars: &MixedVarMap) -> Result<FusedAdam> {
    Ok(FusedAdam::for_vars(vars, AdamConfig::new(0.02))?)
}

fn an_adapter_of_peft_gives_its_results(device: &Device) -> Result<()> {
    let mut source = fixture("adapter");
    let copy = tempfile::tempdir()?;
    for _ in ["from PEFT", "from our copy"] {
        let vars = MixedVarMap::new(Precision::F32);
        let (model, lora) = Lora::build(LoraConfig::from_peft(&source)?, &vars, || {
            pretrained("llama2", &vars, device)
        })?;
        lora.load_peft(&source)?;
        assert_results("adapter", &model, &vars, 1e-4, device)?;
        source = copy.path().join("adapter");
        lora.save_peft(&source)?;
    }
    let [theirs, ours] = [fixture("adapter"), source].map(|folder| {
        let tensors =
            candle_core::safetensors::load(folder.join("adapter_model.safetensors"), &Device::Cpu)
                .unwrap();
        std::collections::BTreeMap::from_iter(
            tensors
                .into_iter()
                .map(|(name, tensor)| (name, values(&tensor))),
        )
    });
    assert_eq!(ours, theirs);
    Ok(())
}

fn a_layer_is_the_sum_of_its_products(device: &Device) -> Result<()> {
    for (precision, share) in [
        (Precision::F32, 1e-5),
        (Precision::Bf16, 0.02),
        (Precision::F16, 3e-3),
    ] {
        for (is_quantized, rank, alpha, dropout) in [
            (false, 3, 3.0, 0.0),
            (true, 8, 2.5, 0.25),
            (false, 1, 7.0, 0.5),
        ] {
            let vars = map(precision, is_quantized);
            let dtype = precision.dtype();
            let config = LoraConfig::new(rank, ["up_proj"])
                .alpha(alpha)
                .dropout(dropout);
            let vb = vars.var_builder(device).pp("up_proj");
            let (_, lora) = Lora::build(config, &vars, || linear(21, 10, vb.clone()))?;
            vars.unfreeze(|name| name.ends_with("bias"));
            vars.set(
                "up_proj.lora_B.weight",
                &random(&[10, rank], 1, dtype, device)?,
            )?;
            let layer = linear(21, 10, vb)?;
            let xs = random_var(&[2, 5, 21], 2, dtype, device)?;
            lora.train(&Generator::new(5));
            let ys = layer.forward_gelu(&xs, Gelu::Tanh)?;

            let [a, b, bias] = ["lora_A.weight", "lora_B.weight", "bias"]
                .map(|name| vars.var(&format!("up_proj.{name}")).unwrap());
            let wide = |tensor: &Tensor| tensor.to_dtype(DType::F32);
            let x = wide(&xs)?.flatten_to(1)?;
            let weight = wide(&vars.master("up_proj.weight")?.to_dtype(dtype)?)?;
            let kept = adapter_mask(x.dims2()?, dropout, &Generator::new(5))?.to_device(device)?;
            let low_rank = (&x * kept)?
                .matmul(&wide(&a)?.t()?)?
                .matmul(&wide(&b)?.t()?)?;
            let expected = (x.matmul(&weight.t()?)? + (low_rank * (alpha / rank as f64))?)?
                .broadcast_add(&wide(&bias)?)?
                .gelu()?;
            let what = format!("{precision}, rank {rank}");
            assert_near(&ys, &expected, share, &what);
            let dy = random(&[10, 10], 3, dtype, device)?;
            let grads = candle_apex::autograd::backward(&ys, &dy.reshape(ys.shape())?)?;
            let expected = (expected * wide(&dy)?)?.sum_all()?.backward()?;
            for var in [&xs, &a, &b, &bias] {
                assert_near(grad(&grads, var), grad(&expected, var), share, &what);
            }
            assert_eq!(layer.forward(&xs.narrow(0, 0, 0)?)?.dims(), [0, 5, 10]);
        }
    }
    Ok(())
}

fn nf4_is_that_of_bitsandbytes(device: &Device) -> Result<()> {
    let theirs = candle_core::safetensors::load(fixture("nf4.safetensors"), device)?;
    let vars = map(Precision::F32, true);
    let layer = linear_no_bias(37, 6, vars.var_builder(device).pp("a_proj"))?;
    vars.set("a_proj.weight", &theirs["weight"])?;
    assert_error(
        vars.set("a_proj.weight", &(&theirs["weight"] / 0.0)?),
        &["a_proj.weight", "not finite"],
    );
    assert_exact(
        &values(&vars.master("a_proj.weight")?),
        &values(&theirs["expanded"]),
    );
    assert_exact(
        &values(&layer.forward(&Tensor::eye(37, DType::F32, device)?)?.t()?),
        &values(&theirs["expanded"]),
    );
    let bytes: usize = vars
        .all_vars()
        .iter()
        .map(|var| var.elem_count() * var.dtype().size_in_bytes())
        .sum();
    assert_eq!(bytes, 4 * (32 + 4));

    let xs = Tensor::zeros((1, 37), DType::F32, device)?;
    let tokens = Tensor::new(&[0u32], device)?;
    assert_error(
        CrossEntropy::new().forward_linear(&xs, layer.weight(), None, &tokens),
        &["a_proj.weight", "only a Linear"],
    );
    assert_error(
        embedding(4, 4, vars.var_builder(device).pp("b_proj"))?.forward(&tokens),
        &["b_proj.weight", "only a Linear"],
    );
    Ok(())
}

/// More weights than are read at a time, in dtypes that need converting and that do not.
fn an_import_is_quantized_as_its_values_are(device: &Device) -> Result<()> {
    let imported = map(Precision::F32, true);
    let set = map(Precision::F32, true);
    let mut stored = std::collections::HashMap::new();
    let file = tempfile::NamedTempFile::new()?;
    for (index, dtype) in (0..11).zip(
        [DType::BF16, DType::F32, DType::F64, DType::F16]
            .into_iter()
            .cycle(),
    ) {
        let name = format!("{index}_proj");
        let weight = random(&[5, 40], index, dtype, &Device::Cpu)?;
        for vars in [&imported, &set] {
            linear_no_bias(40, 5, vars.var_builder(device).pp(&name))?;
        }
        let name = name + ".weight";
        set.set(&name, &weight.to_dtype(DType::F32)?)?;
        stored.insert(
            name,
            if index == 4 {
                weight.t()?.contiguous()?
            } else {
                weight
            },
        );
    }
    candle_core::safetensors::save(&stored, &file)?;
    checkpoint::Import::new()
        .transpose(|name| name.starts_with('4'))
        .load(&file, &imported)?;
    for name in stored.keys() {
        assert_exact(
            &values(&imported.master(name)?),
            &values(&set.master(name)?),
        );
    }
    Ok(())
}

fn an_export_has_the_adapters_merged(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let batch = results_of("qwen2", device)?;
    let config = config_of("qwen2")?;
    for is_quantized in [false, true] {
        let vars = map(Precision::F32, is_quantized);
        let file = folder.path().join("model.safetensors");
        let (model, lora) = adapted(&vars, 0.0, device)?;
        let losses = train(&model, &mut adam(&vars)?, device)?;
        assert!(losses[2] < losses[0] - 0.1, "{losses:?}");
        Export::new(DType::F32).save(&file, &vars)?;
        // An export is the adapters on the source's weights, whether or not those were quantized.
        lora.save_peft(folder.path().join("adapter"))?;
        let (unquantized, copy) = adapted(&map(Precision::F32, false), 0.0, device)?;
        copy.load_peft(folder.path().join("adapter"))?;
        let logits = unquantized.logits(&batch["inputs"])?;
        let plain = MixedVarMap::new(Precision::F32);
        let (merged, _) = config.import().build(&file, &plain, || {
            Decoder::new(&config, plain.var_builder(device))
        })?;
        assert_near(
            &merged.logits(&batch["inputs"])?,
            &logits,
            1e-5,
            "the export",
        );
        if is_quantized {
            assert_error(lora.merge(), &["NF4", "Export"]);
        } else {
            lora.merge()?;
            assert_error(lora.save_peft(&folder), &["merged"]);
            assert_error(lora.load_peft(&folder), &["merged"]);
            assert_error(checkpoint::save(&file, &[("model", &lora)]), &["merged"]);
            let name = "model.layers.1.mlp.up_proj.weight";
            assert_eq!(values(&vars.master(name)?), values(&plain.master(name)?));
            assert_near(
                &model.logits(&batch["inputs"])?,
                &logits,
                1e-5,
                "after the merge",
            );
        }
    }
    Ok(())
}

fn a_checkpoint_leaves_the_base_out_and_refuses_another(device: &Device) -> Result<()> {
    const NORM: &str = "model.norm.weight";
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("run.safetensors");
    for is_quantized in [false, true] {
        let start = |is_quantized| {
            let vars = map(Precision::Bf16, is_quantized);
            let (_, lora) = adapted(&vars, 0.0, device)?;
            vars.unfreeze(|name| name == NORM);
            anyhow::Ok((
                Decoder::new(&config_of("qwen2")?, vars.var_builder(device))?,
                lora,
                adam(&vars)?,
                vars,
            ))
        };
        let (model, lora, mut optimizer, _) = start(is_quantized)?;
        train(&model, &mut optimizer, device)?;
        checkpoint::save(&file, &[("model", &lora), ("optimizer", &optimizer)])?;
        let saved = candle_core::safetensors::load(&file, &Device::Cpu)?;
        assert!(
            saved
                .keys()
                .all(|name| !name.contains("_proj.weight") && !name.contains("embed")),
            "{:?}",
            saved.keys()
        );
        lora.save_peft(&folder)?;
        assert_eq!(
            LoraConfig::from_peft(&folder)?.modules_to_save,
            ["model.norm"]
        );
        let expected = train(&model, &mut optimizer, device)?;

        let (model, mut lora, mut optimizer, vars) = start(is_quantized)?;
        checkpoint::load(
            &file,
            &mut [("model", &mut lora), ("optimizer", &mut optimizer)],
        )?;
        assert_eq!(train(&model, &mut optimizer, device)?, expected);
        let name = "model.layers.0.mlp.up_proj.weight";
        vars.set(name, &vars.master(name)?.neg()?)?;
        for mut other in [lora, start(!is_quantized)?.1] {
            assert_error(
                checkpoint::load_partial(&file, &mut [("model", &mut other)]),
                &["another base model"],
            );
        }
    }
    Ok(())
}

fn capture_and_recomputation_change_no_step(device: &Device) -> Result<()> {
    undisturbed(device, || {
        let batch = results_of("qwen2", device)?;
        let batch = [batch["inputs"].clone(), batch["targets"].clone()];
        for is_quantized in [false, true] {
            let run = |is_plain: bool| {
                let vars = map(Precision::F32, is_quantized);
                let (model, lora) = adapted(&vars, 0.3, device)?;
                let mut optimizer = adam(&vars)?;
                assert_error(model.logits(&batch[0]), &["dropout of 0.3", "Lora::train"]);
                lora.train(&Generator::new(1));
                if is_plain {
                    train(&model, &mut optimizer, device)?;
                } else {
                    let model = model.with_recomputation();
                    let mut scaler = LossScaler::for_vars(&vars)?;
                    let mut step = CapturedStep::new(&mut optimizer, &mut scaler, |batch| {
                        model.loss(&batch[0], &batch[1])
                    })?;
                    (0..3).try_for_each(|_| step.run(&batch).map(drop))?;
                    step.wait()?;
                }
                lora.eval();
                anyhow::Ok(model.logits(&batch[0])?)
            };
            assert_near(&run(false)?, &run(true)?, 1e-4, "the logits");
        }
        Ok(())
    })
}

fn replicas_train_as_one_process(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    for is_quantized in [false, true] {
        let run = |ranks: usize| {
            in_threads(ranks, device, |world| {
                let vars = map(Precision::F32, is_quantized);
                let batch = results_of("qwen2", world.device())?;
                let (model, mut lora) = adapted(&vars, 0.0, world.device())?;
                let mut parallel = DataParallel::new(&world, &vars, DataParallelConfig::default())?;
                let mut sgd = FusedSgd::for_vars(&vars, SgdConfig::new(0.1))?;
                let mut scaler = LossScaler::for_vars(&vars)?;
                let [inputs, targets] = ["inputs", "targets"]
                    .map(|name| batch[name].narrow(0, world.rank(), 2 / ranks).unwrap());
                for _ in 0..3 {
                    scaler.step(
                        &mut sgd,
                        &parallel.backward(&model.loss(&inputs, &targets)?, &scaler)?,
                    )?;
                }
                let file = folder.path().join("run.safetensors");
                checkpoint::save(&file, &[("model", &lora), ("optimizer", &sgd)])?;
                checkpoint::load(&file, &mut [("model", &mut lora), ("optimizer", &mut sgd)])?;
                Ok(model.logits(&batch["inputs"])?.to_device(&Device::Cpu)?)
            })
        };
        let expected = run(1)?.remove(0);
        run(2)?
            .iter()
            .for_each(|logits| assert_near(logits, &expected, 1e-4, "the logits"));
    }
    Ok(())
}

#[test]
fn an_import_that_nf4_cannot_hold_changes_nothing() -> Result<()> {
    let vars = map(Precision::F32, true);
    let device = &Device::Cpu;
    let names = ["a", "b_proj", "c_proj"];
    for name in names {
        linear_no_bias(64, 2, vars.var_builder(device).pp(name))?;
    }
    let weights = || {
        names.map(|name| {
            vars.master(&format!("{name}.weight"))
                .map(|weight| values(&weight))
        })
    };
    let before = weights().map(Result::unwrap);
    let file = tempfile::NamedTempFile::new()?;
    let filled = |(name, value)| {
        Ok((
            format!("{name}.weight"),
            Tensor::full(value, (2, 64), device)?,
        ))
    };
    let tensors = names
        .into_iter()
        .zip([1.0, 2.0, f32::NAN])
        .map(filled)
        .collect::<Result<_>>()?;
    candle_core::safetensors::save(&tensors, &file)?;
    assert_error(
        checkpoint::Import::new().load(&file, &vars),
        &["c_proj.weight", "not finite"],
    );
    assert_eq!(weights().map(Result::unwrap), before);
    Ok(())
}

#[test]
fn what_would_leave_an_adapter_unused_is_refused() -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let device = &Device::Cpu;
    let build = |config| Lora::build(config, &vars, || pretrained("llama2", &vars, device));
    for (config, words) in [
        (
            LoraConfig::new(2, ["q_proj", "proj"]),
            "no layer is called proj; the model has down_proj",
        ),
        (
            LoraConfig::new(2, ["embed_tokens"]),
            "no Linear of this crate holds model.embed_tokens.weight",
        ),
        (LoraConfig::new(2, ["lm_head"]), "lm_head.weight"),
        (LoraConfig::new(0, ["q_proj"]), "rank is 0"),
        (LoraConfig::new(2, [""; 0]), "no targets"),
        (LoraConfig::new(2, ["q_proj"]).alpha(f64::NAN), "alpha"),
        (LoraConfig::new(2, ["q_proj"]).dropout(1.0), "dropout"),
    ] {
        assert_error(build(config), &[words]);
        assert_eq!(vars.names(), [""; 0]);
    }
    let (_, lora) = build(LoraConfig::new(2, ["q_proj"]).alpha(6.0))?;
    assert_error(
        build(LoraConfig::new(2, ["q_proj"])),
        &["parameters already"],
    );
    assert_error(lora.load_peft(fixture("adapter")), &["scale", "from_peft"]);
    vars.unfreeze(|name| name.ends_with("q_proj.weight"));
    assert_error(
        pretrained("llama2", &vars, device),
        &["q_proj.weight", "has an adapter"],
    );

    let folder = tempfile::tempdir()?;
    std::fs::copy(
        fixture("adapter/adapter_model.safetensors"),
        folder.path().join("adapter_model.safetensors"),
    )?;
    let config: Value =
        serde_json::from_slice(&std::fs::read(fixture("adapter/adapter_config.json"))?)?;
    for (key, value) in [
        ("use_dora", json!(true)),
        ("bias", json!("all")),
        ("alpha_pattern", json!({"q_proj": 1})),
        ("modules_to_save", json!(["lm_head"])),
        ("init_lora_weights", json!("pissa")),
        ("peft_type", json!("IA3")),
        ("r", json!("2")),
        ("a_later_option", json!(1)),
    ] {
        let mut config = config.clone();
        config[key] = value;
        std::fs::write(
            folder.path().join("adapter_config.json"),
            config.to_string(),
        )?;
        assert_error(
            LoraConfig::from_peft(&folder),
            &["adapter_config.json has", key],
        );
    }
    Ok(())
}
