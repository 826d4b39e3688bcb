//! Writes messages as text, with a model's templates.

use super::conversation::Conversation;
use super::jinja;
use crate::hub::files::{self, Files};
use crate::hub::tokenizer::Settings;
use candle_core::{Error, Result};
use minijinja::{Environment, Value};

/// The names under which transformers keeps a model's templates.
const DEFAULT_TEMPLATE: &str = "default";
const TOOL_TEMPLATE: &str = "tool_use";

/// A text that stands in for a message's, to show where a template puts that. These are Unicode's
/// private-use characters, which no Jinja filter changes.
pub const PLACEHOLDER: &str = "\u{f8f0}\u{f8f1}\u{f8f2}";

pub struct Renderer {
    environment: Environment<'static>,
    /// The name and the source of each template.
    pub sources: Vec<(String, String)>,
}

impl Renderer {
    /// Returns `None` if the model has no template.
    pub fn read(files: &Files) -> tokenizers::Result<Option<Self>> {
        let settings = Settings::read(files)?;
        let mut sources = templates_in_files(files)?;
        if sources.is_empty() {
            sources = templates_in_config(&settings.config["chat_template"]);
        }
        if sources.is_empty() {
            sources =
                templates_in_config(&files.object(files::PROCESSOR_TEMPLATE)?["chat_template"]);
        }
        if !sources.iter().any(|(name, _)| name == DEFAULT_TEMPLATE) {
            return Ok(None);
        }
        let mut environment = jinja::environment(sources.clone())?;
        for (name, token) in settings.named_tokens() {
            environment.add_global(name.to_owned(), token.content);
        }
        Ok(Some(Self {
            environment,
            sources,
        }))
    }

    /// Whether the source of a template has this text.
    pub fn mentions(&self, text: &str) -> bool {
        self.sources.iter().any(|(_, source)| source.contains(text))
    }

    /// The text of `messages`, with the tools and the template variables of `chat`.
    pub fn render(&self, chat: &Conversation, messages: &[Value]) -> Result<String> {
        self.apply(chat, messages, false)
    }

    /// Like `render`, followed by the text that opens the assistant's next message.
    pub fn render_prompt(&self, chat: &Conversation, messages: &[Value]) -> Result<String> {
        self.apply(chat, messages, true)
    }

    fn apply(
        &self,
        chat: &Conversation,
        messages: &[Value],
        add_generation_prompt: bool,
    ) -> Result<String> {
        let mut variables = chat.variables.clone();
        // These come last, so that the chat's own variables cannot replace them.
        variables.extend([
            ("messages".into(), Value::from(messages.to_vec())),
            ("tools".into(), chat.tools.clone().into()),
            ("documents".into(), ().into()),
            ("add_generation_prompt".into(), add_generation_prompt.into()),
        ]);

        let refused = |cause| Error::Msg(format!("the model's chat template refuses it: {cause}"));
        let template = match self.environment.get_template(TOOL_TEMPLATE) {
            Ok(template) if chat.tools.is_some() => Ok(template),
            _ => self.environment.get_template(DEFAULT_TEMPLATE),
        };
        let template = template.map_err(refused)?;
        template
            .render(Value::from_pairs(variables))
            .map_err(refused)
    }
}

/// The name and the source of each template that has a file of its own.
fn templates_in_files(files: &Files) -> tokenizers::Result<Vec<(String, String)>> {
    let mut templates = Vec::new();
    for (name, file) in [
        (DEFAULT_TEMPLATE, files::TEMPLATE),
        (TOOL_TEMPLATE, files::TOOL_TEMPLATE),
    ] {
        if let Some(source) = files.text(file)? {
            templates.push((name.into(), source));
        }
    }
    Ok(templates)
}

/// The config's `chat_template` is either one source, or a list of named sources.
fn templates_in_config(chat_template: &serde_json::Value) -> Vec<(String, String)> {
    if let Some(source) = chat_template.as_str() {
        return vec![(DEFAULT_TEMPLATE.into(), source.into())];
    }
    let mut templates = Vec::new();
    for entry in chat_template.as_array().into_iter().flatten() {
        if let Some(name) = entry["name"].as_str()
            && let Some(source) = entry["template"].as_str()
        {
            templates.push((name.into(), source.into()));
        }
    }
    templates
}
