//! A language model from outside the crate, in each way that the crate can run one.

use crate::decoders::assert_near;
use crate::jobs::in_threads;
use crate::support::*;
use anyhow::Result;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::distributed::{DataParallel, DataParallelConfig, ShardConfig, TensorParallel};
use candle_apex::models::{
    Architecture, Decoder, LanguageModel, OutputLayer, Part, Prompt, SamplingConfig, Split, Stream,
};
use candle_apex::pipeline::{Pipeline, Schedule};
use candle_apex::{embedding, linear_no_bias};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::VarBuilder;

on_each_device!(
    every_way_to_run_it_gives_the_plain_result,
    ranks_give_the_plain_result,
    mistakes_in_it_are_errors,
);

const VOCABULARY: usize = 10;
const WIDTH: usize = 6;
const BLOCKS: usize = 3;
const EMBEDDED: &str = "embedded";

/// MLP blocks that each read the embeddings again, as a third tensor, and each add a loss.
struct Skips {
    names_its_tensor: bool,
}

const SKIPS: Skips = Skips {
    names_its_tensor: true,
};

impl Architecture for Skips {
    fn block_count(&self) -> usize {
        BLOCKS
    }

    fn max_length(&self) -> usize {
        8
    }

    fn embeddings(&self, vb: &VarBuilder) -> candle_core::Result<Part> {
        let table = embedding(VOCABULARY, WIDTH, vb.pp("tokens"))?;
        Ok(Part::new(move |stream, _| {
            let embedded = table.forward(stream.get(Stream::TOKENS)?)?;
            stream.set(EMBEDDED, embedded.clone());
            stream.set_hidden(embedded);
            Ok(())
        }))
    }

    fn block(&self, index: usize, vb: &VarBuilder) -> candle_core::Result<Part> {
        let up = linear_no_bias(WIDTH, 8, vb.pp(index).pp("up"))?;
        let down = linear_no_bias(8, WIDTH, vb.pp(index).pp("down"))?;
        Ok(Part::new(move |stream, _| {
            let xs = (stream.hidden()? * stream.get(EMBEDDED)?)?;
            let branch = down.forward(&up.forward(&xs)?.tanh()?)?;
            stream.add_loss(&branch.sqr()?.mean_all()?)?;
            stream.add_branch(branch)
        }))
    }

    fn final_norm(&self, _: &VarBuilder) -> candle_core::Result<Part> {
        Ok(Part::new(|_, _| Ok(())))
    }

    fn output_layer(&self, vb: &VarBuilder) -> candle_core::Result<OutputLayer> {
        let head = linear_no_bias(WIDTH, VOCABULARY, vb.pp("head"))?;
        Ok(OutputLayer::new(head.weight().clone()))
    }

    fn stream_names(&self) -> Vec<&'static str> {
        Vec::from_iter(self.names_its_tensor.then_some(EMBEDDED))
    }

    fn tensor_parallel(&self) -> TensorParallel {
        TensorParallel::new()
            .columns("up")
            .rows("down")
            .vocabulary("head")
    }
}

/// The tokens and their targets.
fn batch(device: &Device) -> Result<[Tensor; 2]> {
    let tokens = Tensor::new(&[[1u32, 5, 2], [9, 0, 5]], device)?;
    Ok([tokens, Tensor::new(&[[5u32, 2, 7], [0, 5, 3]], device)?])
}

/// The same model in candle's ops.
fn plain_loss(vars: &MixedVarMap, device: &Device) -> Result<Tensor> {
    let [tokens, targets] = batch(device)?;
    let weight = |layer: &str| vars.var(&format!("{layer}.weight"));
    let embedded = weight("tokens")?.index_select(&tokens.flatten_all()?, 0)?;
    let mut hidden = embedded.clone();
    let mut loss = Tensor::zeros((), DType::F32, device)?;
    for index in 0..BLOCKS {
        let wide = (&hidden * &embedded)?.matmul(&weight(&format!("{index}.up"))?.t()?)?;
        let branch = wide
            .tanh()?
            .matmul(&weight(&format!("{index}.down"))?.t()?)?;
        loss = (loss + branch.sqr()?.mean_all()?)?;
        hidden = (hidden + branch)?;
    }
    let logits = hidden.matmul(&weight("head")?.t()?)?;
    Ok((loss + candle_nn::loss::cross_entropy(&logits, &targets.flatten_all()?)?)?)
}

fn every_way_to_run_it_gives_the_plain_result(device: &Device) -> Result<()> {
    let vars = MixedVarMap::new(Precision::F32);
    let model = Decoder::from_architecture(&SKIPS, vars.var_builder(device))?;
    let [tokens, targets] = batch(device)?;
    let mut results = Vec::new();
    for model in [model.with_recomputation(), model.with_offloading(), model] {
        let loss = model.loss(&tokens, &targets)?;
        results.push((loss.detach(), loss.backward()?));
    }
    let split = Split::new(&SKIPS, &vec![Some(vars.var_builder(device)); 3])?;
    let pipeline = Pipeline::new(
        split.stages(),
        Schedule::one_f_one_b(3, 2)?,
        Split::stage_loss,
    )?;
    results.push(pipeline.forward_backward(&[tokens], &[targets], &unscaled(device)?)?);

    let expected_loss = plain_loss(&vars, device)?;
    let expected_grads = expected_loss.backward()?;
    for (loss, grads) in &results {
        assert_near(loss, &expected_loss, 1e-5, "the loss");
        for var in vars.all_vars() {
            assert_near(
                grad(grads, &var),
                grad(&expected_grads, &var),
                1e-4,
                "a gradient",
            );
        }
    }
    Ok(())
}

fn ranks_give_the_plain_result(device: &Device) -> Result<()> {
    in_threads(2, device, |world| {
        let device = world.device();
        let whole = MixedVarMap::new(Precision::F32);
        Decoder::from_architecture(&SKIPS, whole.var_builder(device))?;
        let expected_loss = plain_loss(&whole, device)?;
        let expected_grads = expected_loss.backward()?;

        let sharded = MixedVarMap::new(Precision::F32);
        sharded.shard_weights(&world, ShardConfig::default())?;
        let split_world = world.with_tensor_parallel(2)?;
        let split = MixedVarMap::new(Precision::F32);
        split.split_layers(&split_world, SKIPS.tensor_parallel())?;
        for (world, vars) in [(&world, sharded), (&split_world, split)] {
            let model = Decoder::from_architecture(&SKIPS, vars.var_builder(device))?;
            let mut parallel = DataParallel::new(world, &vars, DataParallelConfig::default())?;
            let [tokens, targets] = batch(device)?;
            let loss = model.with_recomputation().loss(&tokens, &targets)?;
            assert_near(&loss, &expected_loss, 1e-5, "the loss");
            // Every rank has all of the embeddings, whose gradient comes through all blocks.
            let grads = parallel.backward(&loss, &unscaled(device)?)?;
            let name = "tokens.weight";
            let expected = grad(&expected_grads, whole.var(name)?.as_tensor());
            assert_near(
                grad(&grads, vars.var(name)?.as_tensor()),
                expected,
                1e-4,
                name,
            );

            // A model that outlives its map, as a reference may, is still split.
            drop((parallel, grads, loss, vars));
            assert_near(
                &model.loss(&tokens, &targets)?,
                &expected_loss,
                1e-5,
                "the loss",
            );
        }
        Ok(())
    })?;
    Ok(())
}

fn mistakes_in_it_are_errors(device: &Device) -> Result<()> {
    let vb = MixedVarMap::new(Precision::F32).var_builder(device);
    let [tokens, _] = batch(device)?;
    let silent = Skips {
        names_its_tensor: false,
    };
    let model = Decoder::from_architecture(&silent, vb.clone())?;
    assert_error(model.logits(&tokens), &["\"embedded\"", "stream_names"]);

    let model = Decoder::from_architecture(&SKIPS, vb)?;
    let completions = model.generate(&[Prompt::new([1], 0)], &SamplingConfig::new(2));
    assert_error(completions, &["cannot generate", "keys_and_values"]);
    Ok(())
}
