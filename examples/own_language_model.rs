//! A language model of one's own, which gets packed rows, recomputation, the `Trainer` and
//! generation by implementing `Architecture`. Under a launcher, its weights are sharded.

use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::data::PackedRows;
use candle_apex::distributed::{ShardConfig, World, WorldConfig};
use candle_apex::models::{
    Architecture, Decoder, Documents, OutputLayer, Part, Prompt, SamplingConfig, Stream,
};
use candle_apex::moe::{MixtureOfExperts, MoeConfig, balance_loss};
use candle_apex::ops::Attention;
use candle_apex::train::{TrainConfig, Trainer};
use candle_apex::{embedding, linear_no_bias, rms_norm};
use candle_core::{Module, Result};
use candle_nn::VarBuilder;

const VOCABULARY: usize = 16;
const WIDTH: usize = 32;
const HEADS: usize = 2;

/// Blocks of attention and experts. Causal attention alone tells it the order of the tokens.
struct Tiny;

impl Architecture for Tiny {
    fn block_count(&self) -> usize {
        2
    }

    fn max_length(&self) -> usize {
        32
    }

    fn embeddings(&self, vb: &VarBuilder) -> Result<Part> {
        let table = embedding(VOCABULARY, WIDTH, vb.pp("tokens"))?;
        Ok(Part::new(move |stream, _| {
            stream.set_hidden(table.forward(stream.get(Stream::TOKENS)?)?);
            Ok(())
        }))
    }

    fn block(&self, index: usize, vb: &VarBuilder) -> Result<Part> {
        let vb = vb.pp("blocks").pp(index);
        let linear = |name: &str| linear_no_bias(WIDTH, WIDTH, vb.pp(name));
        let attention_norm = rms_norm(WIDTH, 1e-6, vb.pp("attention_norm"))?;
        let q = linear("q")?;
        let k = linear("k")?;
        let v = linear("v")?;
        let project = linear("project")?;
        let mlp_norm = rms_norm(WIDTH, 1e-6, vb.pp("mlp_norm"))?;
        let mlp = MixtureOfExperts::new(MoeConfig::new(WIDTH, 16, 4, 2), vb.pp("mlp"))?;

        Ok(Part::new(move |stream, context| {
            let xs = stream.normalize(&attention_norm.op())?;
            // The context keeps packed documents apart, and in generation it has the cache.
            let (keys, values) = context.keys_and_values(k.forward(&xs)?, v.forward(&xs)?)?;
            let attention = context.causal(Attention::new(HEADS), None)?;
            let mixed = attention.forward(&q.forward(&xs)?, &keys, &values)?;
            stream.add_branch(project.forward(&mixed)?)?;

            let (ys, routing) = mlp.forward(&stream.normalize(&mlp_norm.op())?)?;
            stream.add_branch(ys)?;
            stream.add_loss(&(balance_loss(&routing.totals(None)?)? * 0.01)?)
        }))
    }

    fn final_norm(&self, vb: &VarBuilder) -> Result<Part> {
        let norm = rms_norm(WIDTH, 1e-6, vb.pp("norm"))?;
        Ok(Part::new(move |stream, _| {
            let hidden = stream.normalize(&norm.op())?;
            stream.set_hidden(hidden);
            Ok(())
        }))
    }

    fn output_layer(&self, vb: &VarBuilder) -> Result<OutputLayer> {
        let head = linear_no_bias(WIDTH, VOCABULARY, vb.pp("head"))?;
        Ok(OutputLayer::new(head.weight().clone()))
    }
}

/// Documents that count upward, from any start and to any length.
fn counting() -> Result<PackedRows> {
    let mut documents = Documents::default();
    for start in 0..400 {
        let numbers = start..start + 3 + start % 7;
        let tokens = Vec::from_iter(numbers.map(|number| number % VOCABULARY as u32));
        documents.push(&tokens, &vec![true; tokens.len()])?;
    }
    PackedRows::new(documents, 0..400, 32)
}

fn main() -> Result<()> {
    let world = World::from_env(WorldConfig::default())?;
    let vars = MixedVarMap::new(Precision::Bf16);
    vars.shard_weights(&world, ShardConfig::default())?;
    let model = Decoder::from_architecture(&Tiny, vars.var_builder(world.device()))?;
    let model = model.with_recomputation();

    // Experts read their routing on the host, so their steps cannot be captured.
    let config = TrainConfig::new(8).steps(60).lr(0.01).capture(false);
    Trainer::new(&world, &vars, config).fit(&counting()?, |batch| {
        model.packed_loss(&PackedRows::packed(batch)?)
    })?;

    let greedy = SamplingConfig::new(5).temperature(0.0);
    let completions = model.generate(&[Prompt::new([2, 3], 0)], &greedy)?;
    println!("after [2, 3] comes {:?}", completions[0].tokens);
    Ok(())
}
