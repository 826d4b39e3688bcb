//! Long runs, deep models, and going on after running out of memory.

use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{LossScaler, MixedVarMap, Precision};
use candle_apex::models::{Gpt2, Gpt2Config, LanguageModel};
use candle_apex::optim::{AdamConfig, FusedAdam};
use candle_core::{Device, Tensor};

on_each_device!(a_model_of_200_layers_fits_a_threads_stack);

fn tokens(rows: usize, time: usize, device: &Device) -> Result<Tensor> {
    Ok(
        Tensor::from_iter((0..rows * time).map(|i| (i % 251) as u32), device)?
            .reshape((rows, time))?,
    )
}

fn a_model_of_200_layers_fits_a_threads_stack(device: &Device) -> Result<()> {
    let train = || {
        let vars = MixedVarMap::new(Precision::F32);
        let model = Gpt2::new(
            Gpt2Config::TINY.layers(200).width(16).heads(2),
            vars.var_builder(device),
        )?;
        let mut optimizer = FusedAdam::for_vars(&vars, AdamConfig::new(1e-5))?;
        let mut scaler = LossScaler::for_vars(&vars)?;
        let tokens = tokens(2, 8, device)?;
        let mut losses = Vec::new();
        for step in 0..3 {
            let loss = model.loss(&tokens, &tokens)?;
            let grads = if step == 0 {
                scaler.scale(&loss)?.backward()
            } else {
                scaler.backward(&loss)
            }?;
            scaler.step(&mut optimizer, &grads)?;
            losses.extend(values(&loss));
        }
        assert!(losses[2] < losses[1] && losses[1] < losses[0], "{losses:?}");
        Ok(())
    };
    // Half of what Rust gives a new thread, and an eighth of a main thread's.
    std::thread::scope(|scope| {
        std::thread::Builder::new()
            .stack_size(1 << 20)
            .spawn_scoped(scope, train)?
            .join()
            .expect("no panic")
    })
}

#[test]
fn the_diagnosis_covers_the_cpu_and_says_what_the_build_has() {
    let diagnosis = candle_apex::device::diagnose();
    let report = diagnosis.to_string();
    assert!(
        report.contains("threads; kernels run") && report.contains("NCCL"),
        "{report}"
    );
    let has_gpu = candle_apex::device::open("cuda").is_ok();
    assert_eq!(
        diagnosis.problems().is_empty(),
        has_gpu || !cfg!(feature = "cuda"),
        "{report}"
    );
    assert_eq!(report.contains("peer access"), has_gpu, "{report}");
}

#[cfg(feature = "cuda")]
mod alone {
    use super::*;
    use anyhow::Context;
    use candle_apex::amp::ScalerConfig;
    use candle_apex::checkpoint::Manager;
    use candle_apex::device::{self, OutOfMemory};
    use candle_apex::distributed::{DataParallel, DataParallelConfig, World, WorldConfig};
    use candle_apex::optim::LrSchedule;

    #[test]
    #[ignore = "needs the GPU to itself"]
    fn a_smaller_batch_runs_after_memory_ran_out() -> Result<()> {
        let train = |too_large: &[usize]| {
            let gpu = device::open("cuda")?;
            let vars = MixedVarMap::new(Precision::Bf16);
            let config = Gpt2Config::TINY
                .context(1024)
                .width(1024)
                .heads(16)
                .layers(4);
            let model = Gpt2::new(config, vars.var_builder(&gpu))?;
            let mut optimizer = FusedAdam::for_vars(&vars, AdamConfig::new(1e-3))?;
            let mut scaler = LossScaler::for_vars(&vars)?;
            let mut step = |tokens: Tensor| {
                scaler
                    .backward(&model.loss(&tokens, &tokens)?)
                    .and_then(|grads| scaler.step(&mut optimizer, &grads))
            };
            step(tokens(2, 1024, &gpu)?)?;
            let at_rest = device::memory(&gpu)?.context("figures")?.in_use;
            for &rows in too_large {
                let error = step(tokens(rows, 1024, &gpu)?)
                    .err()
                    .context("the batch fitted")?;
                let shortage =
                    OutOfMemory::find(&error, &gpu).with_context(|| error.to_string())?;
                assert!(
                    shortage.requested > Some(shortage.free)
                        && shortage.in_use > shortage.total / 2,
                    "{shortage}"
                );
                assert_error(
                    Err::<(), _>(error),
                    &["out of memory", "are free", "in use", "smaller batch"],
                );
                assert_eq!(device::memory(&gpu)?.context("figures")?.in_use, at_rest);
            }
            step(tokens(2, 1024, &gpu)?)?;
            anyhow::Ok(values(&vars.master("wte.weight")?))
        };
        assert!(train(&[8192, 1536])? == train(&[])?);
        Ok(())
    }

    fn resident_bytes() -> Result<f64> {
        let status = std::fs::read_to_string("/proc/self/status")?;
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:"))
            .context("no VmRSS")?;
        Ok(line.trim().trim_end_matches(" kB").parse::<f64>()? * 1024.0)
    }

    #[test]
    #[ignore = "needs the GPU to itself"]
    fn a_subset_keeps_no_other_weight_of_its_map_alive() -> Result<()> {
        let gpu = device::open("cuda")?;
        let in_use = || anyhow::Ok(device::memory(&gpu)?.context("figures")?.in_use);
        let vars = MixedVarMap::new(Precision::F32);
        let small = vars.var_builder(&gpu).get(1, "small")?;
        vars.var_builder(&gpu).get(1 << 28, "large")?;
        candle_apex::ops::relu(&small)?.backward()?;

        let before = in_use()?;
        let _subset = vars.subset(|name| name == "small");
        drop(vars);
        assert!(in_use()? + (1 << 30) <= before);
        Ok(())
    }

    #[test]
    #[ignore = "needs the GPU to itself"]
    fn a_dropped_graph_gives_its_memory_back() -> Result<()> {
        let gpu = device::open("cuda")?;
        let vars = MixedVarMap::new(Precision::F32);
        let weight = vars.var_builder(&gpu).get(1, "weight")?;
        let mut optimizer = FusedAdam::for_vars(&vars, AdamConfig::default())?;
        let mut scaler = LossScaler::for_vars(&vars)?;
        let mut step = candle_apex::graph::CapturedStep::new(&mut optimizer, &mut scaler, |_| {
            let activations = Tensor::zeros(1 << 30, weight.dtype(), &gpu)?;
            (&weight + activations.narrow(0, 0, 1)?)?.sum_all()
        })?;
        let free = || {
            anyhow::Ok(
                gpu.as_cuda_device()?
                    .cuda_stream()
                    .context()
                    .mem_get_info()?
                    .0,
            )
        };
        (0..3).try_for_each(|_| step.run(&[]).and_then(|_| step.wait()))?;
        let before = free()?;
        drop(step);
        assert!(
            free()? >= before + (4 << 30),
            "{before} bytes were free, and now {}",
            free()?
        );
        Ok(())
    }

    #[test]
    #[ignore = "needs the GPU to itself"]
    fn memory_is_flat_over_5000_steps_with_overflows_and_saves() -> Result<()> {
        let world = World::from_env(WorldConfig::default())?;
        let mut vars = MixedVarMap::new(Precision::F16);
        let gpu = world.device();
        let folder = tempfile::tempdir()?;
        let model = Gpt2::new(Gpt2Config::TINY, vars.var_builder(gpu))?;
        let mut parallel = DataParallel::new(&world, &vars, DataParallelConfig::default())?;
        let mut optimizer = FusedAdam::for_vars(
            &vars,
            AdamConfig::new(1e-3)
                .clip_norm(1.0)
                .schedule(LrSchedule::cosine(5000)),
        )?;
        let mut scaler = LossScaler::new(
            ScalerConfig::dynamic()
                .initial_scale(1024.0)
                .growth_interval(30),
            gpu,
        )?;
        let mut manager = Manager::open(&folder, 2)?;
        let mut figures = Vec::new();
        for step in 1..=5000 {
            let tokens = tokens(4, 32, gpu)?;
            let loss =
                (model.loss(&tokens, &tokens)? * if step % 50 == 0 { f64::INFINITY } else { 1.0 })?;
            let grads = if step % 2 == 0 {
                parallel.backward(&loss, &scaler)
            } else {
                scaler.scale(&loss)?.backward()
            }?;
            scaler.step(&mut optimizer, &grads)?;
            drop((loss, grads));
            if step % 100 == 0 {
                manager.save_in_background(
                    step,
                    &[
                        ("model", &vars),
                        ("optimizer", &optimizer),
                        ("scaler", &scaler),
                    ],
                )?;
            }
            if step % 1000 == 0 {
                manager.load_latest(&mut [
                    ("model", &mut vars),
                    ("optimizer", &mut optimizer),
                    ("scaler", &mut scaler),
                ])?;
                figures.push((
                    device::memory(gpu)?.context("figures")?.in_use,
                    resident_bytes()?,
                ));
            }
        }
        println!("GPU and host bytes at each 1,000 steps: {figures:?}");
        assert!(
            figures.iter().all(|figure| figure.0 == figures[0].0)
                && figures[4].1 - figures[1].1 < 8e6,
            "{figures:?}"
        );
        assert!(
            scaler.status()?.skipped_steps >= 100
                && values(&model.loss(&tokens(4, 32, gpu)?, &tokens(4, 32, gpu)?)?)[0] < 0.01
        );
        Ok(())
    }
}
