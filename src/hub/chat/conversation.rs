//! Parses and checks one chat.

use super::tojson::dumps;
use super::values::{
    entries, field, items, parsed, parsed_field, present, with_field, without_fields,
};
use crate::hub::message_of;
use candle_core::{Context, Error, Result, bail};
use minijinja::Value;
use minijinja::value::ValueKind;

const ROLES: [&str; 8] = [
    "system",
    "developer",
    "user",
    "assistant",
    "tool",
    "function",
    "ipython",
    "environment",
];

/// The type of a part of a message that is no text has one of these words, as `image_url` does.
const MEDIA: [&str; 3] = ["image", "audio", "video"];

/// The fields by which various tools say whether a message is learned, each with the value that
/// means that it is.
const LOSS_SWITCHES: [(&str, bool); 5] = [
    ("weight", true),
    ("train", true),
    ("training", true),
    ("loss", true),
    ("masked", false),
];

/// The fields by which other tools weigh a message's loss, or choose parts of it.
const REFUSED_FIELDS: [&str; 6] = [
    "label",
    "loss_mask",
    "loss_scale",
    "step_loss_mask",
    "train_detail",
    "training_detail",
];

#[derive(Clone)]
pub struct Conversation {
    /// Each has a string as its content, and objects as the arguments of its calls.
    pub messages: Vec<Value>,
    /// The indices of the messages that are learned.
    pub learned: Vec<usize>,
    pub tools: Option<Value>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Vec<(Value, Value)>,
}

impl Conversation {
    /// Reads the text of a JSON object with `messages`.
    pub fn parse(json: &str) -> Result<Self> {
        const EXAMPLE: &str = r#"{"messages": [{"role": "user", "content": "Hi"}, ..]}"#;
        let malformed = |cause: &str| Error::Msg(format!("{cause}; a chat is such as {EXAMPLE}"));
        let row: Value =
            serde_json::from_str(json).map_err(|cause| malformed(&cause.to_string()))?;
        let Some(messages) = parsed_field(&row, "messages", ValueKind::Seq)? else {
            return Err(malformed("it has no messages"));
        };
        Self::new(items(&messages), 0, &row)
    }

    /// The first `unlearned` messages are only a prompt. The `row` may have `system`, `tools` and
    /// `chat_template_kwargs`.
    pub fn new(given: Vec<Value>, unlearned: usize, row: &Value) -> Result<Self> {
        let mut messages = Vec::from_iter(system_message(row, given.first())?);
        let mut learned = Vec::new();
        for (index, message) in given.iter().enumerate() {
            let about =
                |cause: Error| Error::Msg(format!("message {} {}", index + 1, message_of(cause)));
            messages.push(normalized(message).map_err(about)?);
            if is_learned(message).map_err(about)? && index >= unlearned {
                learned.push(messages.len() - 1);
            }
        }

        let mut tools = Vec::new();
        let listed = parsed_field(row, "tools", ValueKind::Seq)?.unwrap_or_default();
        for tool in items(&listed) {
            tools.push(parsed(tool, ValueKind::Map, "a tool")?);
        }
        let variables = parsed_field(row, "chat_template_kwargs", ValueKind::Map)?;
        Ok(Self {
            messages,
            learned,
            tools: (!tools.is_empty()).then(|| tools.into()),
            variables: entries(&variables.unwrap_or_default()),
        })
    }

    /// A copy in which each message is replaced by what `change` makes of it.
    pub fn map_messages(&self, change: impl FnMut(&Value) -> Value) -> Self {
        Self {
            messages: self.messages.iter().map(change).collect(),
            ..self.clone()
        }
    }
}

pub fn message(role: &str, content: impl Into<Value>) -> Value {
    Value::from_pairs([("role", role.into()), ("content", content.into())])
}

pub fn has_role(message: &Value, role: &str) -> bool {
    field(message, "role").as_str() == Some(role)
}

pub fn calls_tools(message: &Value) -> bool {
    field(message, "tool_calls").is_true()
}

pub fn content(message: &Value) -> String {
    field(message, "content")
        .as_str()
        .unwrap_or_default()
        .into()
}

/// A copy of the message in which `change` has replaced each call's arguments.
pub fn map_arguments(message: &Value, change: impl Fn(Value) -> Result<Value>) -> Result<Value> {
    let changed = |function: &Value| -> Result<Value> {
        match present(function, "arguments") {
            Some(arguments) => Ok(with_field(function, "arguments", change(arguments)?)),
            None => Ok(function.clone()),
        }
    };
    if !calls_tools(message) {
        return Ok(message.clone());
    }
    let mut calls = Vec::new();
    let listed = parsed_field(message, "tool_calls", ValueKind::Seq)?;
    for call in items(&listed.unwrap_or_default()) {
        calls.push(match present(&call, "function") {
            Some(function) => with_field(&call, "function", changed(&function)?),
            None => changed(&call)?,
        });
    }
    Ok(with_field(message, "tool_calls", calls))
}

/// Some APIs put the system message beside the others.
fn system_message(row: &Value, first: Option<&Value>) -> Result<Option<Value>> {
    let Some(text) = present(row, "system").filter(Value::is_true) else {
        return Ok(None);
    };
    text.as_str().context("`system` must be a string")?;
    match first.filter(|first| has_role(first, "system")) {
        Some(first) if field(first, "content") == text => Ok(None),
        Some(_) => bail!("it has both `system` and another system message; remove one"),
        None => Ok(Some(message("system", text))),
    }
}

/// The message in the one form that the rest of this module knows.
fn normalized(message: &Value) -> Result<Value> {
    if !ROLES.iter().any(|role| has_role(message, role)) {
        let role = format!("{:?}", field(message, "role"));
        bail!(
            "has the role {role:.40}; it must be one of {}",
            ROLES.join(", ")
        );
    }
    // A table gives every message all fields, and a template may only ask whether a field is there.
    let mut fields = entries(message);
    fields.retain(|(key, value)| key.as_str() == Some("content") || !value.is_none());
    let mut message = Value::from_pairs(fields);
    if let Some(function) = present(&message, "function_call") {
        let call = Value::from_pairs([("type", "function".into()), ("function", function)]);
        message = with_field(&message, "tool_calls", vec![call]);
        message = without_fields(&message, &["function_call"]);
    }
    if !calls_tools(&message) {
        message = without_fields(&message, &["tool_calls"]);
    }
    // OpenAI's files have the arguments as a text, which most templates would quote and escape.
    let message = map_arguments(&message, |arguments| match arguments.as_str() {
        Some("") => Ok(Value::from_pairs(Vec::<(Value, Value)>::new())),
        _ => parsed(arguments, ValueKind::Map, "has a call whose `arguments`"),
    })?;
    Ok(with_field(&message, "content", text_of(&message)?))
}

/// A message's content as a string.
fn text_of(message: &Value) -> Result<Value> {
    let content = field(message, "content");
    let kind = content.kind();
    for part in items(&content) {
        let part_type = field(&part, "type").to_string();
        if let Some(medium) = MEDIA.iter().find(|medium| part_type.contains(*medium)) {
            bail!(
                "has a part of the type {medium}, and only text can be learned; remove such rows"
            );
        }
    }
    // Several parts are not accepted, since templates differ in how they join them.
    if let [part] = &items(&content)[..]
        && field(part, "type").as_str() == Some("text")
        && field(part, "text").kind() == ValueKind::String
    {
        return Ok(field(part, "text"));
    }
    match kind {
        ValueKind::String => Ok(content),
        ValueKind::None | ValueKind::Undefined if calls_tools(message) => Ok("".into()),
        ValueKind::Map | ValueKind::Number if has_role(message, "tool") => {
            Ok(dumps(&content).map_err(Error::wrap)?.into())
        }
        _ => bail!(
            "has a content of the type {kind}; it must be a string, or a list of one part of text"
        ),
    }
}

fn is_learned(message: &Value) -> Result<bool> {
    if let Some(key) = REFUSED_FIELDS
        .iter()
        .find(|key| present(message, key).is_some())
    {
        bail!(
            "has `{key}`, which would change the loss in a way that is not supported; remove it, \
             and give a message that is not to be learned a `weight` of 0"
        );
    }
    let is_assistant = has_role(message, "assistant");
    let mut is_learned = is_assistant;
    for (key, learned_if) in LOSS_SWITCHES {
        let Some(value) = present(message, key) else {
            continue;
        };
        let is_switch = value.kind() == ValueKind::Bool || value == 0.into() || value == 1.into();
        if !is_switch {
            let value = format!("{value:?}");
            bail!("has the {key} {value:.40}; it must be 0, 1, true or false");
        }
        if value.is_true() != learned_if {
            is_learned = false;
        } else if !is_assistant {
            bail!(
                "has the {key} {value}, but only the assistant's messages are learned; remove that"
            );
        }
    }
    Ok(is_learned)
}
