//! Prints a model's answers to some prompts.

use crate::common::answers;
use crate::common::args::count;
use crate::common::launch::{as_rank, warn};
use crate::finetune::args::{Quantization, default_precision};
use crate::finetune::pretrained::Pretrained;
use crate::finetune::report;
use crate::finetune::sample::{encode_prompt, for_the_terminal};
use anyhow::{Result, ensure};
use candle_apex::Generator;
use candle_apex::amp::{MixedVarMap, Precision};
use candle_apex::data::Task;
use candle_apex::distributed::World;
use candle_apex::hub::{ExampleReader, LongRows, ModelFiles};
use candle_apex::models::{Prompt, SamplingConfig};
use serde_json::json;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

/// Answers are printed after this many batches of them, within which rows make room for one another.
const BATCHES_AT_A_TIME: usize = 8;

/// Tries a language model, or an adapter on one, on prompts.
#[derive(clap::Args)]
pub struct Args {
    /// A model on the Hugging Face hub, or a folder that holds a model or an adapter
    #[arg(long, value_name = "NAME_OR_DIR", required_unless_present = "adapter")]
    model: Option<String>,
    /// A folder of PEFT's, whose adapters are applied
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// A user's message, or for a model without a chat template the start of a text. It may be repeated
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        required_unless_present = "data"
    )]
    prompt: Vec<String>,
    /// Take each --prompt as the start of a text, with no chat template
    #[arg(long, requires = "prompt")]
    raw: bool,
    /// Answer the prompts in these files or folders, which are those that `grpo` takes
    #[arg(long, value_name = "PATH", num_args = 1..)]
    data: Vec<PathBuf>,
    /// Print a JSON line for each answer, as a reward program reads it
    #[arg(long)]
    json: bool,
    /// The most tokens in an answer
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = count(1 << 20))]
    max_new_tokens: usize,
    /// Room for prompts and answers of this many tokens together, if the model takes that many
    /// [default: 16,384]
    #[arg(long, value_name = "N", value_parser = count(1 << 20))]
    context: Option<usize>,
    /// The answers to each prompt
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1 << 16))]
    samples: usize,
    /// 0 takes the likeliest token [default: as in the model's generation_config.json]
    #[arg(long)]
    temperature: Option<f64>,
    /// Draw from only this many of the likeliest tokens, or from all if it is 0 [default: likewise]
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Draw from only the likeliest tokens whose probabilities add up to this [default: likewise]
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// Fixes the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The most answers that are generated at a time
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count(1 << 16))]
    batch_size: usize,
    /// f32, bf16 or f16 [default: bf16; f32 on a CPU]
    #[arg(long)]
    precision: Option<Precision>,
    /// Keep the linear layers in 4 bits
    #[arg(long, value_enum)]
    quantize: Option<Quantization>,
    /// cpu, cuda or cuda:N [default: cuda in a build with that feature, else cpu]
    #[arg(long)]
    device: Option<String>,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    const LAUNCH_TIMEOUT_SECONDS: usize = 600;
    as_rank(LAUNCH_TIMEOUT_SECONDS, args.device.as_deref(), |world| {
        ensure!(
            world.size() == 1,
            "`generate` runs as one process; start it without a launcher"
        );
        generate(args, world)?;
        Ok(ExitCode::SUCCESS)
    })
}

fn generate(args: &Args, world: &World) -> Result<()> {
    let device = world.device();
    let mut pretrained = Pretrained::open(
        args.model.as_deref(),
        args.adapter.as_deref(),
        args.context,
        world,
    )?;
    let tasks = read_tasks(args, &mut pretrained)?;
    let config = sampling(args, &pretrained.files)?;

    let vars = MixedVarMap::new(args.precision.unwrap_or(default_precision(device)));
    let vars = pretrained.quantized(vars, args.quantize);
    vars.freeze(|_| true);
    let (model, lora) = pretrained.build(pretrained.own_adapters(), &vars, device)?;
    if let Some(lora) = lora {
        lora.eval();
    }

    let seeds = Generator::new(args.seed);
    let mut waiting = tasks
        .iter()
        .flat_map(|task| std::iter::repeat_n(task, args.samples));
    let mut separator = "";
    loop {
        let tasks = Vec::from_iter(waiting.by_ref().take(BATCHES_AT_A_TIME * args.batch_size));
        if tasks.is_empty() {
            return Ok(());
        }
        let prompt_of = |task: &&Task<String>| Prompt::new(task.prompt.clone(), seeds.next_u64());
        let prompts = Vec::from_iter(tasks.iter().map(prompt_of));
        let mut text = String::new();
        for (task, completion) in tasks.iter().zip(model.generate(&prompts, &config)?) {
            let answer = answers::text_of(&completion, pretrained.files.tokenizer())?;
            if args.json {
                text += &answers::json_line(&task.data, &answer)?;
            } else {
                text += separator;
                text += &for_the_terminal(&answer, &completion);
                separator = "---\n";
            }
            text.push('\n');
        }
        match std::io::stdout().write_all(text.as_bytes()) {
            // The reader has all that it wants, as `head` does.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            written => written?,
        }
    }
}

/// Reads the prompts. If any is a chat, the model is made to stop at the end of its turn.
fn read_tasks(args: &Args, pretrained: &mut Pretrained) -> Result<Vec<Task<String>>> {
    let files = &pretrained.files;
    let max_context = pretrained.family.max_context();
    let mut tasks = Vec::new();
    let mut has_chats = !args.raw && !args.prompt.is_empty();
    for text in &args.prompt {
        tasks.push(Task {
            prompt: encode_prompt(text, !args.raw, files, max_context)?,
            data: json!({"prompt": text}).to_string(),
        });
    }
    if !args.data.is_empty() {
        let reader = ExampleReader::new(files.tokenizer(), files.chat_template(), max_context - 1);
        let (read, examples) = reader.long_rows(LongRows::Skip).read_prompts(&args.data)?;
        for line in report::losses(&examples) {
            warn(&line);
        }
        tasks.extend(read);
        has_chats |= examples.chats > 0;
    }
    if let Some(template) = files.chat_template().filter(|_| has_chats) {
        let turn_ends = template.turn_ends();
        pretrained.files.add_stop_tokens(&turn_ends)?;
    }
    Ok(tasks)
}

fn sampling(args: &Args, files: &ModelFiles) -> Result<SamplingConfig> {
    let mut config = files
        .sampling(args.max_new_tokens)?
        .max_rows(args.batch_size)
        .capture(true);
    // These flags would do nothing for a model that takes the likeliest token by default.
    let asks_to_sample = args.samples > 1 || args.top_k.is_some() || args.top_p.is_some();
    if asks_to_sample && config.temperature == 0.0 {
        config = config.temperature(1.0);
    }
    if let Some(temperature) = args.temperature {
        config = config.temperature(temperature);
    }
    if let Some(top_k) = args.top_k {
        config = config.top_k((top_k > 0).then_some(top_k));
    }
    if let Some(top_p) = args.top_p {
        config = config.top_p(top_p);
    }
    config.check()?;
    Ok(config)
}
