//! The moving average of the weights, against one that is kept in f64 from the masters.

use crate::jobs::{config, in_threads};
use crate::small_run::{PRECISIONS, Run, undisturbed};
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{LossScaler, MixedVarMap, Precision};
use candle_apex::checkpoint::{self, Export};
use candle_apex::data::{Batch, TensorDataset};
use candle_apex::distributed::{DataParallel, World};
use candle_apex::loss::mse;
use candle_apex::optim::{AdamConfig, Ema, FusedAdam};
use candle_apex::train::{Outcome, TrainConfig, Trainer};
use candle_apex::{Linear, linear};
use candle_core::DType::{BF16, F32};
use candle_core::{Device, Module};
use candle_nn::Optimizer;
use std::path::Path;

on_each_device!(
    it_follows_the_masters_and_passes_over_skipped_steps,
    it_is_saved_and_exported,
    a_sharded_average_is_the_whole_one,
    a_trainer_evaluates_and_ends_with_it,
    a_wrong_decay_or_optimizer_is_refused,
);

fn masters(vars: &MixedVarMap) -> candle_core::Result<Vec<f64>> {
    let mut all = Vec::new();
    for name in vars.names() {
        all.extend(values(&vars.master(&name)?));
    }
    Ok(all)
}

fn weights(vars: &MixedVarMap) -> Vec<f64> {
    vars.all_vars().iter().flat_map(|var| values(var)).collect()
}

fn it_follows_the_masters_and_passes_over_skipped_steps(device: &Device) -> Result<()> {
    const DECAY: f64 = 0.3;
    let cases = PRECISIONS.map(|precision| ("adam", precision));
    let lean_cases = [
        ("remainder", Precision::Bf16),
        ("stochastic", Precision::Bf16),
    ];
    for (case, (algorithm, precision)) in cases.into_iter().chain(lean_cases).enumerate() {
        let warms_up = case % 2 == 0;
        let mut run = Run::new(algorithm, precision, 0, device)?;
        let mut undisturbed_run = Run::new(algorithm, precision, 0, device)?;
        let mut ema = Ema::new(&*run.optimizer, DECAY)?.warm_up(warms_up);
        let mut expected = masters(&run.vars)?;
        let mut steps = 0.0;
        for step in 1..=7 {
            run.train(1, &[3])?;
            ema.update(&*run.optimizer)?;
            if step != 3 {
                steps += 1.0;
                let decay = if warms_up {
                    DECAY.min(steps / (steps + 9.0))
                } else {
                    DECAY
                };
                for (average, master) in expected.iter_mut().zip(masters(&run.vars)?) {
                    *average = decay * *average + (1.0 - decay) * master;
                }
            }
            // A model without masters can hold the average only rounded.
            let relative = if algorithm == "stochastic" {
                4e-3
            } else {
                1e-6
            };
            let averaged = ema.with_weights(|| masters(&run.vars))?;
            assert_within(
                &averaged,
                &expected,
                (relative, 1e-7),
                &format!("{algorithm} {precision}, step {step}"),
            );
        }
        let failed =
            ema.with_weights(|| candle_core::Result::<()>::Err(candle_core::Error::msg("no luck")));
        assert_error(failed, &["no luck"]);
        undisturbed_run.train(7, &[3])?;
        assert_eq!(
            run.numbers()?,
            undisturbed_run.numbers()?,
            "{algorithm} {precision}"
        );
    }
    Ok(())
}

fn it_is_saved_and_exported(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [saved, exported] = ["saved", "exported"].map(|name| folder.path().join(name));
    let mut run = Run::new("adam", Precision::Bf16, 0, device)?;
    let mut ema = Ema::new(&*run.optimizer, 0.9)?;
    // This weight is frozen when a run is built, and has an average only once it has been trained.
    run.vars.unfreeze(|name| name == "out.bias");
    ema.update(&*run.optimizer)?;
    run.vars.freeze(|name| name == "out.bias");
    for _ in 0..3 {
        run.train(1, &[])?;
        ema.update(&*run.optimizer)?;
    }
    checkpoint::save(&saved, &[("ema", &ema)])?;
    let expected = ema.with_weights(|| masters(&run.vars))?;

    let other = Run::new("adam", Precision::Bf16, 1, device)?;
    let mut loaded = Ema::new(&*other.optimizer, 0.9)?;
    checkpoint::load(&saved, &mut [("ema", &mut loaded)])?;
    loaded.with_weights(|| Export::new(F32).save(&exported, &other.vars))?;
    let tensors = candle_core::safetensors::load(&exported, &Device::Cpu)?;
    let in_file = Vec::from_iter(
        other
            .vars
            .names()
            .iter()
            .flat_map(|name| values(&tensors[name])),
    );
    assert_eq!(in_file, expected);

    // A weight that the saved run never trained has no average there, and may be trained now.
    checkpoint::save(&saved, &[("ema", &Ema::new(&*other.optimizer, 0.9)?)])?;
    let frozen_bias = other.vars.master("out.bias")?;
    checkpoint::load(&saved, &mut [("ema", &mut loaded)])?;
    let bias = loaded.with_weights(|| other.vars.master("out.bias"))?;
    assert_eq!(values(&bias), values(&frozen_bias));

    checkpoint::save(&saved, &[("step", &1u64)])?;
    assert_error(
        checkpoint::load(&saved, &mut [("ema", &mut loaded), ("step", &mut 0u64)]),
        &["ema/decay"],
    );
    Ok(())
}

/// Returns the averaged weights after a few steps, having saved the average to `path`.
fn train_in_job(world: &World, is_sharded: bool, path: &Path) -> Result<Vec<f64>> {
    let vars = MixedVarMap::new(Precision::Bf16).keep_f32(|name| name.starts_with("second"));
    let vb = vars.var_builder(world.device());
    let first = linear(5, 7, vb.pp("first"))?;
    let second = linear(7, 3, vb.pp("second"))?;
    let mut parallel = DataParallel::new(world, &vars, Default::default())?;
    let mut optimizer = FusedAdam::for_vars(&vars, AdamConfig::new(0.05).shard_state(is_sharded))?;
    let mut scaler = LossScaler::for_vars(&vars)?;
    let mut ema = Ema::new(&optimizer, 0.5)?;
    for step in 0..4 {
        let xs = random(
            &[4, 5],
            step + 10 * world.rank() as u64,
            BF16,
            world.device(),
        )?;
        let ys = second.forward(&first.forward(&xs)?.to_dtype(F32)?)?;
        let grads = parallel.backward(&mse(&ys, &ys.ones_like()?)?, &scaler)?;
        scaler.step(&mut optimizer, &grads)?;
        ema.update(&optimizer)?;
        let trained = weights(&vars);
        assert_ne!(ema.with_weights(|| Ok(weights(&vars)))?, trained);
        assert_eq!(weights(&vars), trained);
    }
    checkpoint::save(path, &[("ema", &ema)])?;
    let mut loaded = Ema::new(&optimizer, 0.5)?;
    checkpoint::load(path, &mut [("ema", &mut loaded)])?;
    loaded.copy_to_weights()?;
    Ok(weights(&vars))
}

fn a_sharded_average_is_the_whole_one(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [whole, sharded] = ["whole", "sharded"].map(|name| folder.path().join(name));
    let expected = in_threads(3, device, |world| train_in_job(&world, false, &whole))?;
    assert_eq!(
        in_threads(3, device, |world| train_in_job(&world, true, &sharded))?,
        expected
    );
    let [whole, sharded] =
        [whole, sharded].map(|path| candle_core::safetensors::load(path, &Device::Cpu));
    let sharded = sharded?;
    for (name, average) in whole? {
        assert_eq!(values(&sharded[&name]), values(&average), "{name}");
    }
    Ok(())
}

/// Trains one weight towards noisy targets. Returns the weight at each evaluation, and at the end.
fn fit(device: &Device, settings: TrainConfig) -> Result<(Vec<f64>, Outcome)> {
    let world = World::threads(1, config(device))?.remove(0);
    let (vars, layer): (_, Linear) = scalar_model("weight", 1.0, world.device())?;
    let data = TensorDataset::new([random(&[16, 1], 1, F32, &Device::Cpu)?])?;
    let mut seen = Vec::new();
    let outcome = Trainer::new(&world, &vars, settings.steps(30).lr(0.1))
        .evaluate_with(|| {
            seen.extend(values(layer.weight()));
            Ok((0.0, Default::default()))
        })
        .fit(&data, |batch: &Batch| {
            mse(
                &layer.forward(&batch[0])?,
                &batch.generator().normal_like(&batch[0])?,
            )
        })?;
    seen.extend(values(layer.weight()));
    Ok((seen, outcome))
}

fn a_trainer_evaluates_and_ends_with_it(device: &Device) -> Result<()> {
    undisturbed(device, || {
        let (trained, _) = fit(device, TrainConfig::new(4).eval_every(1).capture(false))?;
        let mut averages = vec![1.0];
        for (step, weight) in (1..).zip(&trained[..30]) {
            let decay = 0.7f64.min(f64::from(step) / f64::from(step + 9));
            averages.push(decay * averages[averages.len() - 1] + (1.0 - decay) * weight);
        }
        let averaging = || TrainConfig::new(4).ema(0.7).eval_every(10);
        let (seen, _) = fit(device, averaging())?;
        assert_within(
            &seen,
            &[10, 20, 30, 30].map(|step| averages[step]),
            (1e-5, 1e-6),
            "the averages",
        );

        let folder = tempfile::tempdir()?;
        let saving = || averaging().checkpoint(folder.path());
        let (paused, outcome) = fit(device, saving().stop_after(15))?;
        assert_eq!((paused[1], outcome), (trained[14], Outcome::Paused));
        assert_error(fit(device, saving().ema(None)), &["`ema` was 0.7"]);
        assert_eq!(fit(device, saving())?.0, seen[1..]);
        Ok(())
    })
}

fn a_wrong_decay_or_optimizer_is_refused(device: &Device) -> Result<()> {
    let (vars, _) = scalar_model("weight", 1.0, device)?;
    let [optimizer, other] = [0.1; 2].map(|lr| FusedAdam::for_vars(&vars, AdamConfig::new(lr)));
    let optimizer = optimizer?;
    assert_error(Ema::new(&optimizer, 1.0), &["decay", "below 1"]);
    assert_error(
        Ema::new(&optimizer, 0.9)?.update(&other?),
        &["another optimizer"],
    );
    let nameless = FusedAdam::new(vars.all_vars(), AdamConfig::new(0.1))?;
    assert_error(Ema::new(&nameless, 0.9), &["no names", "for_vars"]);
    Ok(())
}
