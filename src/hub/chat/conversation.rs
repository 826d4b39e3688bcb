//! One chat, checked.

use candle_core::{Error, Result, bail};
use minijinja::Value;
use minijinja::value::ValueKind;
use serde::Deserialize;
use std::collections::BTreeMap;

const ROLES: [&str; 7] = ["system", "developer", "user", "assistant", "tool", "function", "ipython"];

/// Its objects keep the order of their keys, which a template may write out.
#[derive(Deserialize)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
    /// Further variables for the template, such as `enable_thinking`.
    pub chat_template_kwargs: Option<BTreeMap<String, Value>>,
}

impl Conversation {
    pub fn parse(json: &str) -> Result<Self> {
        let invalid = |cause: &dyn std::fmt::Display| {
            let cause: String =
                cause.to_string().replace(" at line 1 column", " at column").chars().take(200).collect();
            Error::Msg(format!(
                r#"{cause}; a chat is one line such as {{"messages": [{{"role": "user", "content": "Hi"}}, ..]}}"#
            ))
        };
        if !json.trim_start().starts_with('{') {
            return Err(invalid(&"it is no JSON object"));
        }
        let chat: Self = serde_json::from_str(json).map_err(|cause| invalid(&cause))?;
        for (message, number) in chat.messages.iter().zip(1..) {
            let (role, content) = (field(message, "role"), field(message, "content"));
            if !role.as_str().is_some_and(|role| ROLES.contains(&role)) {
                bail!(
                    "message {number} has the role {:.40}; it must be one of {}",
                    format!("{role:?}"),
                    ROLES.join(", ")
                );
            }
            let is_absent = matches!(content.kind(), ValueKind::None | ValueKind::Undefined);
            if content.kind() != ValueKind::String && !(is_absent && calls_tools(message)) {
                bail!("message {number} has a content of the type {}; it must be a string", content.kind());
            }
            let weight = field(message, "weight");
            if !(weight.is_undefined() || [Value::from(()), 0.into(), 1.into()].contains(&weight)) {
                bail!("message {number} has the weight {:.40}; it must be 0 or 1", format!("{weight:?}"));
            }
        }
        Ok(chat)
    }

    /// The indices of the assistant's messages that are to be learned.
    pub fn answers(&self) -> Vec<usize> {
        let is_learned = |message: &Value| {
            field(message, "role").as_str() == Some("assistant") && field(message, "weight") != Value::from(0)
        };
        (0..self.messages.len()).filter(|&index| is_learned(&self.messages[index])).collect()
    }

    /// The index and role of each message that is neither the user's nor the assistant's.
    pub fn rarer_roles(&self) -> impl Iterator<Item = (usize, Value)> {
        let roles = self.messages.iter().map(|message| field(message, "role")).enumerate();
        roles.filter(|(_, role)| !matches!(role.as_str(), Some("user" | "assistant")))
    }

    /// The messages, with another `text` for the field `name` of one, or without that field.
    pub fn with_field(&self, index: usize, name: &str, text: Option<&str>) -> Vec<Value> {
        let mut messages = self.messages.clone();
        let fields =
            messages[index].as_object().and_then(|message| message.try_iter_pairs()).into_iter().flatten();
        let replaced = fields.filter_map(|(key, value)| {
            if key.as_str() == Some(name) { Some((key, text?.into())) } else { Some((key, value)) }
        });
        messages[index] = Value::from_pairs(replaced);
        messages
    }
}

pub fn calls_tools(message: &Value) -> bool {
    field(message, "tool_calls").is_true()
}

fn field(message: &Value, key: &str) -> Value {
    message.get_attr(key).unwrap_or_default()
}
