//! What the subcommands of post-training share: reading, building, training and exporting.

use super::form::{Form, hold_out};
use crate::common::data::Data;
use crate::common::trainer::{Run, check_overflow};
use crate::finetune::args::{Args, NOTHING_TO_EVALUATE, TokenRows};
use crate::finetune::dataset::default_steps;
use crate::finetune::outputs::Outputs;
use crate::finetune::pretrained::{Head, Pretrained};
use crate::finetune::sample::Sampler;
use crate::finetune::{fingerprint, preview, report};
use crate::say;
use anyhow::{Result, ensure};
use candle_apex::amp::MixedVarMap;
use candle_apex::distributed::World;
use candle_apex::lora::{Lora, LoraConfig};
use candle_apex::models::{Decoder, DecoderClassifier};
use candle_apex::train::{Objective, evaluate_objective};
use std::process::ExitCode;

/// A pretrained model with the examples that it is to learn from.
pub struct Setup<'a, E> {
    args: &'a Args,
    world: &'a World,
    pub pretrained: Pretrained,
    training: Vec<E>,
    held_out: Vec<E>,
    has_chats: bool,
    /// The checksum of the training rows, with the columns that only a reward reads.
    checksum: u32,
}

/// The size of a batch of examples.
pub struct ExampleBatches(usize);

impl Data for ExampleBatches {
    const UNIT: &str = "examples";

    fn batch_size(&self) -> usize {
        self.0
    }

    fn units_in_a_row(&self) -> usize {
        1
    }
}

impl<'a, E: Form> Setup<'a, E> {
    /// Finds the model and reads the data. It returns `None` after a `--preview`.
    pub fn open(args: &'a Args, head: Head, world: &'a World) -> Result<Option<Self>> {
        let paths = [&args.data.data, args.data.chat.as_slice()].concat();
        ensure!(
            !paths.is_empty(),
            "there is nothing to learn from; name the files with --data"
        );
        for (flag, is_given) in [
            ("--dropout", args.dropout),
            ("--probe", args.probe.is_some()),
            ("--token-rows always", args.token_rows == TokenRows::Always),
        ] {
            ensure!(!is_given, "only `finetune` takes {flag}; leave it out");
        }
        let mut pretrained = Pretrained::find(args, head, world)?;
        let files = &pretrained.files;
        let max_context = pretrained.family.max_context();
        // A prompt needs room for at least one token after it.
        let reader = args
            .data
            .reader(files, args.max_tokens(max_context)?.min(max_context - 1));

        let (mut training, examples) = E::read(&reader, &paths)?;
        let mut losses = report::losses(&examples);
        let held_out = if args.data.eval_data.is_empty() {
            hold_out(&mut training, args.data.eval_fraction, args.run.seed)
        } else {
            let (held_out, examples) = E::read(&reader, &args.data.eval_data)?;
            losses.extend(report::losses(&examples));
            held_out
        };
        for line in losses {
            say!(world, "{line}");
        }
        if let Some(count) = args.data.preview {
            say!(
                world,
                "{}",
                preview::of(&examples, count, files.tokenizer())?
            );
            return Ok(None);
        }
        ensure!(
            args.run.eval_every.is_none() || !held_out.is_empty(),
            NOTHING_TO_EVALUATE
        );
        say!(
            world,
            "{} examples, and {} held out",
            training.len(),
            held_out.len()
        );

        let end_tokens = report::end_tokens(&examples, files);
        pretrained.files.add_stop_tokens(&end_tokens)?;
        Ok(Some(Self {
            args,
            world,
            pretrained,
            training,
            held_out,
            has_chats: examples.chats > 0,
            checksum: examples.checksum,
        }))
    }

    fn adapters(&self) -> Option<LoraConfig> {
        self.pretrained
            .adapters(self.args, &self.pretrained.new_tokens)
    }

    pub fn build_policy(&self) -> Result<(Decoder, Run<'a, ExampleBatches>)> {
        let vars = self.pretrained.var_map(self.args, self.world)?;
        let (policy, lora) = self
            .pretrained
            .build(self.adapters(), &vars, self.world.device())?;
        let default_lr = if lora.is_some() { 5e-5 } else { 1e-6 };
        Ok((
            self.args.saving_memory(&policy),
            self.run(vars, lora, default_lr)?,
        ))
    }

    pub fn build_scorer(&self) -> Result<(DecoderClassifier, Run<'a, ExampleBatches>)> {
        let vars = self.pretrained.var_map(self.args, self.world)?;
        let (mut scorer, lora) =
            self.pretrained
                .build_scorer(self.adapters(), &vars, self.world.device())?;
        if self.args.offload {
            scorer = scorer.with_offloading();
        } else if self.args.recompute {
            scorer = scorer.with_recomputation();
        }
        let default_lr = if lora.is_some() { 5e-4 } else { 2e-5 };
        Ok((scorer, self.run(vars, lora, default_lr)?))
    }

    /// The model as it was before training. Under new adapters, that needs no second copy.
    pub fn reference(&self, run: &Run<ExampleBatches>) -> Result<Decoder> {
        let device = self.world.device();
        if let Some(lora) = &run.lora
            && self.pretrained.adapter_folder().is_none()
        {
            return Ok(self
                .pretrained
                .family
                .build(lora.base()?.var_builder(device))?);
        }
        let vars = self.pretrained.var_map(self.args, self.world)?;
        // A frozen weight has no master, which would triple the copy's size.
        vars.freeze(|_| true);
        let (reference, lora) = self.pretrained.build(self.adapters(), &vars, device)?;
        if let Some(lora) = lora {
            lora.eval();
        }
        Ok(reference)
    }

    fn run(
        &self,
        vars: MixedVarMap,
        lora: Option<Lora>,
        default_lr: f64,
    ) -> Result<Run<'a, ExampleBatches>> {
        let args = self.args;
        let mut fingerprint = args
            .run
            .fingerprint(|| fingerprint::of_model(&self.pretrained.files))?;
        fingerprint.add_setting("the data's CRC", format!("{:08x}", self.checksum));
        let batch_size = args.batch_size(self.world.device());
        Ok(Run {
            args: &args.run,
            world: self.world.clone(),
            vars,
            data: ExampleBatches(batch_size),
            fingerprint,
            model_flag: self.pretrained.flags(args).join(" "),
            classes: self.pretrained.family.vocabulary(),
            default_steps: default_steps(self.training.len(), batch_size, 1),
            default_lr,
            shard_optimizer: args.text.shard_weights,
            lora,
            peak_speed: None,
            is_capturable: false,
        })
    }

    /// Trains and exports. It then prints an answer of the `policy`, if there is one.
    pub fn train(
        &self,
        run: &Run<ExampleBatches>,
        objective: &impl Objective<Example = E>,
        policy: Option<&Decoder>,
    ) -> Result<ExitCode> {
        let args = self.args;
        let files = &self.pretrained.files;
        let outputs = Outputs::prepare(args, &self.pretrained, self.world)?;
        let mut sampler = None;
        if let Some(model) = policy {
            let prompt = self.held_out.first().unwrap_or(&self.training[0]).prompt();
            let text = args.prompt.as_deref();
            sampler = Some((
                model,
                Sampler::new(text, prompt, self.has_chats, files, model.max_length())?,
            ));
        }

        self.validate(run, objective, "validation loss of the pretrained model")?;
        let mut trainer = run.trainer(run.config().micro_batches(args.micro_batches))?;
        if args.run.eval_every.is_some() {
            trainer = trainer.evaluate_objective(objective, &self.held_out);
        }
        let outcome = trainer.fit_objective(objective, &self.training)?;
        if let Some(status) = outputs.conclude(run, outcome)? {
            return Ok(status);
        }
        self.validate(run, objective, "validation loss")?;
        if let Some((model, sampler)) = sampler {
            say!(
                self.world,
                "sample:\n{}",
                sampler.run(model, files, args.run.seed)?
            );
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Prints the loss and the metrics of any held-out examples, after a `heading`.
    fn validate(
        &self,
        run: &Run<ExampleBatches>,
        objective: &impl Objective<Example = E>,
        heading: &str,
    ) -> Result<()> {
        if self.held_out.is_empty() {
            return Ok(());
        }
        if let Some(lora) = &run.lora {
            lora.eval();
        }
        let config = run.config().micro_batches(self.args.micro_batches);
        let (loss, metrics) = evaluate_objective(self.world, &config, objective, &self.held_out)?;
        check_overflow(loss, run.vars.precision())?;
        let mut line = format!("{heading} {loss:.4}");
        for (name, value) in metrics {
            line += &format!(", {name} {value:.4}");
        }
        say!(self.world, "{line}");
        Ok(())
    }
}
