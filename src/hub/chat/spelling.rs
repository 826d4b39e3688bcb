//! Spells a chat's reasoning and tool calls in the way that a template reads them.
//!
//! Templates disagree on both, and most pass over a spelling that they do not know without a word.

use super::conversation::{Conversation, calls_tools, content, has_role, map_arguments, message};
use super::renderer::{PLACEHOLDER, Renderer};
use super::tojson::dumps;
use super::values::{field, items, present, with_field, without_fields};
use candle_core::{Error, Result, bail};
use minijinja::Value;
use std::collections::{BTreeSet, VecDeque};

pub const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
pub const REASONING_START: &str = "<think>";
pub const REASONING_END: &str = "</think>";

/// Where a template expects the reasoning that comes before an answer.
#[derive(Clone, Copy)]
pub enum ReasoningPlace {
    Field(&'static str),
    /// At the start of the content, between tags.
    Content,
    Nowhere,
}

impl ReasoningPlace {
    pub fn of(renderer: &Renderer) -> Result<Self> {
        for key in REASONING_FIELDS {
            let answer = with_field(&message("assistant", "b"), key, PLACEHOLDER);
            let chat = Conversation::new(vec![message("user", "a"), answer], 0, &Value::UNDEFINED)?;
            let text = renderer.render(&chat, &chat.messages);
            if text.is_ok_and(|text| text.contains(PLACEHOLDER)) {
                return Ok(Self::Field(key));
            }
        }
        if renderer.mentions(REASONING_START) || renderer.mentions(REASONING_END) {
            return Ok(Self::Content);
        }
        Ok(Self::Nowhere)
    }

    /// The message with any reasoning moved to this place.
    fn apply(self, message: &Value) -> Value {
        let Some(reasoning) = reasoning_of(message) else {
            return message.clone();
        };
        let bare = without_fields(message, &REASONING_FIELDS);
        match self {
            Self::Field(key) => with_field(&bare, key, reasoning),
            Self::Content => {
                let reasoning = reasoning.trim_matches('\n');
                let answer = content(message);
                let text = format!("{REASONING_START}\n{reasoning}\n{REASONING_END}\n\n{answer}");
                with_field(&bare, "content", text)
            }
            Self::Nowhere => message.clone(),
        }
    }
}

/// The reasoning that a message has in a field of its own.
pub fn reasoning_of(message: &Value) -> Option<String> {
    let values = REASONING_FIELDS.map(|key| field(message, key));
    let mut texts = values.iter().filter_map(Value::as_str);
    texts.find(|text| !text.is_empty()).map(String::from)
}

/// The chat in the first spelling of which the template writes the tool calls, and its text.
pub fn spell(
    renderer: &Renderer,
    reasoning: ReasoningPlace,
    chat: &Conversation,
) -> Result<(Conversation, String)> {
    let chat = chat.map_messages(|message| reasoning.apply(message));
    if !chat.messages.iter().any(calls_tools) {
        let text = renderer.render(&chat, &chat.messages)?;
        return Ok((chat, text));
    }
    let first_error = match render_with_calls(renderer, &chat) {
        Ok(text) => return Ok((chat, text)),
        Err(error) => error,
    };
    let mut spellings = vec![chat];
    for respell in [with_short_ids, with_text_arguments, with_null_contents] {
        for index in 0..spellings.len() {
            let spelled = respell(&spellings[index])?;
            if let Ok(text) = render_with_calls(renderer, &spelled) {
                return Ok((spelled, text));
            }
            spellings.push(spelled);
        }
    }
    Err(first_error)
}

/// Renders a chat, and fails if its tool calls make no difference to the text.
fn render_with_calls(renderer: &Renderer, chat: &Conversation) -> Result<String> {
    let text = renderer.render(chat, &chat.messages)?;
    let bare = chat.map_messages(|message| without_fields(message, &["tool_calls"]));
    let bare_text = renderer.render(chat, &bare.messages);
    if bare_text.is_ok_and(|bare_text| bare_text == text) {
        bail!(
            "it has tool_calls, which the model's chat template leaves out; use a model that has \
             tools"
        );
    }
    Ok(text)
}

/// Mistral's templates need each call and each result to have an id of nine characters.
fn with_short_ids(chat: &Conversation) -> Result<Conversation> {
    let short_id = |seed: &str| format!("c{:08x}", crc32fast::hash(seed.as_bytes()));
    let given_id = |object: &Value, key: &str| Some(short_id(&present(object, key)?.to_string()));
    // Results without an id answer the calls in their order.
    let mut unanswered = VecDeque::new();
    let mut count = 0;
    Ok(chat.map_messages(|message| {
        if has_role(message, "tool") {
            let next = unanswered.pop_front();
            return with_field(
                message,
                "tool_call_id",
                given_id(message, "tool_call_id").or(next),
            );
        }
        if !calls_tools(message) {
            return message.clone();
        }
        unanswered.clear();
        let mut calls = Vec::new();
        for call in items(&field(message, "tool_calls")) {
            count += 1;
            let id = given_id(&call, "id").unwrap_or(short_id(&format!("{count} {call}")));
            calls.push(with_field(&call, "id", id.as_str()));
            unanswered.push_back(id);
        }
        with_field(message, "tool_calls", calls)
    }))
}

/// DeepSeek's templates join a call's arguments to a string.
fn with_text_arguments(chat: &Conversation) -> Result<Conversation> {
    let as_text = |arguments: Value| Ok(dumps(&arguments).map_err(Error::wrap)?.into());
    let mut spelled = chat.clone();
    for message in &mut spelled.messages {
        *message = map_arguments(message, as_text)?;
    }
    Ok(spelled)
}

/// Some templates write calls only for a message whose content is null.
fn with_null_contents(chat: &Conversation) -> Result<Conversation> {
    Ok(chat.map_messages(|message| {
        if calls_tools(message) && content(message).is_empty() {
            with_field(message, "content", ())
        } else {
            message.clone()
        }
    }))
}

/// Many templates skip a role that they do not know. The answers would then be learned without the
/// message that led to them.
pub fn check_roles(renderer: &Renderer, chat: &Conversation) -> Result<()> {
    let end = chat.learned.last().copied().unwrap_or(0);
    let mut marked = chat.messages[..end].to_vec();
    let mut unseen = BTreeSet::new();
    for (index, message) in marked.iter_mut().enumerate() {
        if !has_role(message, "user") && !has_role(message, "assistant") {
            *message = with_field(
                message,
                "content",
                format!("{PLACEHOLDER}{index}{PLACEHOLDER}"),
            );
            unseen.insert(index);
        }
    }
    // One render shows most messages. Any other must show in the prompt that follows it.
    let mut prompt_end = end;
    while let Some(&index) = unseen.first() {
        let Ok(text) = renderer.render_prompt(chat, &marked[..prompt_end]) else {
            return Ok(());
        };
        for seen in text.split(PLACEHOLDER).skip(1).step_by(2) {
            unseen.remove(&seen.parse().unwrap_or(usize::MAX));
        }
        let next_answer = |index| (index..end).find(|&later| has_role(&marked[later], "assistant"));
        if unseen.contains(&index) && next_answer(index).unwrap_or(end) == prompt_end {
            bail!(
                "message {} has the role {}, which the model's chat template leaves out; use another",
                index + 1,
                field(&marked[index], "role")
            );
        }
        prompt_end = unseen.first().copied().and_then(next_answer).unwrap_or(end);
    }
    Ok(())
}
