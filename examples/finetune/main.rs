//! Fine-tunes a pretrained language model on a text, and exports it as a Hugging Face folder.

#[path = "../common/mod.rs"]
mod common;
mod family;

use anyhow::{Context, Result, ensure};
use candle_apex::Generator;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::distributed::World;
use candle_apex::hub::Tokenizer;
use candle_apex::models::LanguageModel;
use candle_core::{DType, Device, Tensor};
use clap::Parser;
use common::args::{RunArgs, TextArgs};
use common::data::{Batch, Corpus, Data, seeded};
use common::launch::as_rank;
use common::sample;
use common::source::{Kind, Source, decode};
use common::trainer::Run;
use family::{Family, Model};
use rand::Rng;
use std::collections::HashMap;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

const LANGUAGE_MODEL: Kind = Kind {
    companions: &[
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "vocab.json",
        "merges.txt",
        "generation_config.json",
        "added_tokens.json",
        "chat_template.jinja",
    ],
    needs_one_of: &["tokenizer.json", "merges.txt"],
    check_config: |config| Family::from_config(config).map(drop),
};

/// Fine-tunes a pretrained language model on a text, and exports it as a Hugging Face folder.
#[derive(Parser)]
struct Args {
    /// A model on the Hugging Face hub, or a folder that holds one
    #[arg(long, value_name = "NAME_OR_DIR", default_value = "distilbert/distilgpt2")]
    model: String,
    /// Export the result to this folder, in f32
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Train with the dropout in a GPT-2's config
    #[arg(long)]
    dropout: bool,
    #[command(flatten)]
    text: TextArgs,
    #[command(flatten)]
    run: RunArgs,
    /// cpu, cuda:N, or cuda for the GPU of this rank [default: cuda in a build with that feature, else cpu]
    #[arg(long)]
    device: Option<String>,
    /// Write one batch, with its loss and gradients before training and its logits after, as safetensors
    #[arg(long, value_name = "FILE")]
    probe: Option<PathBuf>,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    as_rank(&args.run, args.device.as_deref(), |world| finetune(&args, world))
}

fn finetune(
    Args { model, out, dropout, text: text_args, run: args, probe, .. }: &Args,
    world: &World,
) -> Result<ExitCode> {
    let device = world.device();
    let [out, probe] = [out, probe].map(|path| path.as_deref().filter(|_| world.rank() == 0));
    let text = decode(&text_args.read()?).context("cannot read --text")?;
    let source = Source::find(model, &LANGUAGE_MODEL, world)?;
    let config = source.config()?;
    let (family, tokenizer) = (Family::from_config(&config)?, Tokenizer::from_folder(&source.folder)?);
    let (dropouts, is_gpt2) = (Family::dropouts(&config).join(", "), matches!(family, Family::Gpt2(_)));
    ensure!(
        !dropout || is_gpt2,
        "--dropout is for GPT-2, and {model} is a Llama, which has none here; leave the flag out"
    );
    if !dropout && !dropouts.is_empty() {
        let fix = if is_gpt2 { "; --dropout turns it on" } else { "" };
        say!(world, "training without dropout, though config.json has {dropouts}{fix}");
    }
    out.iter().try_for_each(|out| source.prepare_export(out))?;
    let mut outputs = out.map(|out| source.outputs(out)).unwrap_or_default();
    outputs.extend(probe.map(|path| ("--probe", path.into())));
    common::outputs::check(args, outputs, [source.inputs()?, text_args.inputs()].concat())?;

    let (tokens, (vocabulary, max_context)) = (tokenizer.encode(&text)?, family.limits());
    ensure!(
        tokens.iter().all(|&token| (token as usize) < vocabulary),
        "the tokenizer gives tokens past the model's vocabulary of {vocabulary}; use the model's own tokenizer.json"
    );
    let (precision, batch_size, context) =
        if device.is_cpu() { (Precision::F32, 2, 64) } else { (Precision::Bf16, 8, 256) };
    let context = text_args.context.unwrap_or(context.min(max_context).min(tokens.len() / 4).max(1));
    ensure!(context <= max_context, "--context is {context}; this model takes at most {max_context}");
    let run = Run {
        args,
        world: world.clone(),
        vars: MixedVarMap::new(args.precision.unwrap_or(precision)).seed(args.seed),
        data: Corpus::new(tokens, args.batch_size.unwrap_or(batch_size), context, device)?,
        model_flag: format!("--model {model}{}", if *dropout { " --dropout" } else { "" }),
        classes: vocabulary,
        default_steps: 40,
        default_lr: 5e-5,
        shard_optimizer: false,
    };
    let built = family.build(run.vars.var_builder(device))?;
    let model = built.without_dropout();
    family.import().load(&source.folder, &run.vars)?;
    say!(world, "validation loss of the pretrained model {:.4}", run.validation_loss(model)?);
    let probe = probe.map(|path| Probe::start(&run, model).map(|probe| (probe, path))).transpose()?;

    let loss = |step: usize, batch: &Batch| match &built {
        // The draws depend only on the seed and the step, so a resumed run is exact.
        Model::Gpt2(gpt2) if *dropout => {
            let generator =
                Generator::for_replica(seeded(&[args.seed, step as u64, 1]).random(), world.replica());
            gpt2.with_dropout(&generator).loss(&batch.inputs, &batch.targets)
        }
        _ => model.loss(&batch.inputs, &batch.targets),
    };
    if let ControlFlow::Break(status) = run.train(run.pass_of(loss)?)? {
        return Ok(status);
    }
    if let Some(out) = &out {
        std::fs::create_dir_all(out).with_context(|| format!("cannot make --out {} again", out.display()))?;
        family.export(DType::F32).save(out.join("model.safetensors"), &run.vars)?;
        source.export_companions(out, config)?;
        say!(world, "exported to {}", out.display());
    }
    if let Some((probe, path)) = probe {
        probe.finish(model, path)?;
    }
    say!(world, "validation loss {:.4}", run.validation_loss(model)?);
    let tokens = sample::generate(model, &run.data, 32, vocabulary, args.seed)?;
    say!(world, "sample:\n{}", sample::printable(&tokenizer.decode(&tokens)?));
    Ok(ExitCode::SUCCESS)
}

/// What `tests/against_transformers.py` compares.
struct Probe(HashMap<String, Tensor>);

impl Probe {
    fn start(run: &Run, model: &dyn LanguageModel) -> Result<Self> {
        let batch = run.data.training_rows(run.args.seed, 1, 0..run.data.batch_size)?;
        let loss = model.loss(&batch.inputs, &batch.targets)?;
        let (grads, mut tensors) = (loss.backward()?, HashMap::new());
        for name in run.vars.names() {
            let grad = grads
                .get(run.vars.var(&name)?.as_tensor())
                .with_context(|| format!("{name} has no gradient"))?;
            tensors.insert(format!("grad.{name}"), grad.to_device(&Device::Cpu)?);
        }
        tensors.extend(
            [("inputs", batch.inputs), ("targets", batch.targets), ("loss", loss.detach())]
                .map(|(name, t)| (name.into(), t)),
        );
        Ok(Self(tensors))
    }

    fn finish(mut self, model: &dyn LanguageModel, path: &Path) -> Result<()> {
        self.0.insert("logits".into(), model.logits(&self.0["inputs"])?);
        candle_core::safetensors::save(&self.0, path)
            .with_context(|| format!("cannot write --probe {}", path.display()))
    }
}
