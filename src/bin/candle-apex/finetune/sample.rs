//! Generates from the tuned model as transformers would from its export.

use crate::common::sample::printable;
use anyhow::{Result, ensure};
use candle_apex::hub::ModelFiles;
use candle_apex::models::{Completion, Decoder, Prompt, SamplingConfig};
use serde_json::json;

const MAX_NEW_TOKENS: usize = 128;

pub struct Sampler {
    prompt: Vec<u32>,
    config: SamplingConfig,
}

impl Sampler {
    /// `text` is the value of `--prompt`. Without it, the model continues `default_prompt`.
    pub fn new(
        text: Option<&str>,
        default_prompt: &[u32],
        is_chat: bool,
        files: &ModelFiles,
        max_context: usize,
    ) -> Result<Self> {
        let prompt = match text {
            Some(text) => encode_prompt(text, is_chat, files, max_context)?,
            None => default_prompt.into(),
        };
        Ok(Self {
            prompt,
            config: files.sampling(MAX_NEW_TOKENS)?,
        })
    }

    /// The prompt and what follows it, as text to print.
    pub fn run(&self, model: &Decoder, files: &ModelFiles, seed: u64) -> Result<String> {
        let prompts = [Prompt::new(self.prompt.clone(), seed)];
        let completion = model.generate(&prompts, &self.config)?.remove(0);
        let tokens = [&self.prompt[..], &completion.tokens].concat();
        Ok(for_the_terminal(
            &files.tokenizer().decode(&tokens)?,
            &completion,
        ))
    }
}

/// The tokens of a `--prompt`. For a chat, it is the user's message, if the model has a template.
pub fn encode_prompt(
    text: &str,
    is_chat: bool,
    files: &ModelFiles,
    max_context: usize,
) -> Result<Vec<u32>> {
    let tokenizer = files.tokenizer();
    let tokens = match files.chat_template().filter(|_| is_chat) {
        Some(template) => {
            let chat = json!({"messages": [{"role": "user", "content": text}]});
            template.prompt(&chat.to_string())?
        }
        None => [tokenizer.begin_tokens(), &tokenizer.encode(text)?].concat(),
    };
    ensure!(
        (1..max_context).contains(&tokens.len()),
        "--prompt has {} tokens; it must have at least 1, and fewer than {max_context}",
        tokens.len()
    );
    Ok(tokens)
}

/// The `text` of a completion, with a note if the model has not stopped by itself.
pub fn for_the_terminal(text: &str, completion: &Completion) -> String {
    let mut text = printable(text);
    if !completion.is_stopped {
        text += &format!(
            "\n(it has not stopped after {} tokens)",
            completion.tokens.len()
        );
    }
    text
}
