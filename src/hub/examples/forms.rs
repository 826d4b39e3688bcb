//! Knows the usual forms of a data set by their columns.

use crate::hub::chat::conversation::{Conversation, message};
use crate::hub::chat::values::{
    entries, field, items, parsed, parsed_field, present, with_field, without_fields,
};
use candle_core::{Error, Result, bail};
use minijinja::Value;
use minijinja::value::ValueKind;

const EXPECTED: &str = "`messages`; `conversations`; `instruction` and `output`; `prompt` and \
                        `completion`; or `text`";

/// The columns by which other tools choose or weigh the learned tokens of a row.
const LOSS_COLUMNS: [&str; 9] = [
    "assistant_masks",
    "completion_mask",
    "kto_tag",
    "labels",
    "loss_mask",
    "loss_scale",
    "mask",
    "sample_weight",
    "train_on_inputs",
];

const MEDIA_COLUMNS: [&str; 5] = ["audio", "audios", "image", "images", "videos"];

/// What a row says is to be learned.
pub enum Example {
    Chat(Conversation),
    /// A text that follows a prompt, with no template.
    Completion {
        prompt: String,
        completion: String,
    },
    /// A text of which all is learned.
    Document(String),
}

pub fn example_of(row: &Value) -> Result<Example> {
    if row.kind() != ValueKind::Map {
        bail!("it is no JSON object; a row has the columns {EXPECTED}");
    }
    let has = |column: &str| present(row, column).is_some();
    let example = if has("messages") {
        Example::Chat(Conversation::new(list(row, "messages")?, 0, row)?)
    } else if has("conversations") {
        Example::Chat(share_gpt(row)?)
    } else if is_pair(row) {
        bail!(
            "it has `chosen` and `rejected`, which are pairs for `dpo` or a reward model; to learn the \
             chosen answers, make them the `completion` of a `prompt`, and remove the two"
        );
    } else if has("instruction") && has("output") {
        Example::Chat(alpaca(row)?)
    } else if has("prompt") && has("completion") {
        completion(row)?
    } else if has("text") {
        // A label beside a document is its class, which a language model's loss does not read.
        return Ok(Example::Document(text(row, "text")?));
    } else {
        return Err(missing(row, EXPECTED));
    };
    check_other_columns(row)?;
    Ok(example)
}

pub fn is_pair(row: &Value) -> bool {
    present(row, "chosen").is_some() && present(row, "rejected").is_some()
}

/// The error for a row that lacks the `needed` columns.
pub fn missing(row: &Value, needed: &str) -> Error {
    let columns = entries(row).into_iter().map(|(key, _)| format!("`{key}`"));
    let columns = Vec::from_iter(columns).join(", ");
    Error::Msg(format!(
        "it has the columns {columns:.400}, and a row needs {needed}"
    ))
}

/// Refuses the columns that would make another tool learn something else from the row.
pub fn check_other_columns(row: &Value) -> Result<()> {
    let filled = |column: &str| present(row, column).filter(|value| value.len() != Some(0));
    if let Some(column) = MEDIA_COLUMNS.iter().find(|column| filled(column).is_some()) {
        bail!("it has `{column}`, and only text can be learned; remove such rows");
    }
    let spelled = |column: &str| Some(filled(column)?.to_string().to_lowercase());
    if spelled("label").is_some_and(|label| ["true", "false", "0", "1"].contains(&label.as_str())) {
        bail!(
            "it has a `label`, which rates its answer as good or bad; train with `kto`, or keep only \
             the good rows and remove that column"
        );
    }
    let is_weighed = spelled("weight").is_some_and(|weight| weight.parse() != Ok(1.0));
    let loss_column = LOSS_COLUMNS
        .into_iter()
        .find(|column| filled(column).is_some());
    if let Some(column) = loss_column.or(is_weighed.then_some("weight")) {
        bail!(
            "it has `{column}`, which would change the loss in a way that is not supported; remove \
             it, and give a message that is not to be learned a `weight` of 0"
        );
    }
    Ok(())
}

fn list(row: &Value, column: &str) -> Result<Vec<Value>> {
    let list = parsed_field(row, column, ValueKind::Seq)?;
    Ok(items(&list.unwrap_or_default()))
}

/// A number counts as its digits, which is what the same row has in a table.
pub fn text(row: &Value, column: &str) -> Result<String> {
    let Some(value) = present(row, column) else {
        return Ok(String::new());
    };
    if !matches!(value.kind(), ValueKind::String | ValueKind::Number) {
        bail!(
            "`{column}` is of the type {}; it must be a string",
            value.kind()
        );
    }
    Ok(value.to_string())
}

fn share_gpt(row: &Value) -> Result<Conversation> {
    let mut messages = Vec::new();
    for entry in list(row, "conversations")? {
        // Some files have this column with the keys of `messages`.
        let Some(speaker) = present(&entry, "from") else {
            messages.push(entry);
            continue;
        };
        let role = match speaker.as_str().unwrap_or_default() {
            "human" => "user",
            "gpt" | "function_call" => "assistant",
            "observation" => "tool",
            other => other,
        };
        let value = field(&entry, "value");
        let message = with_field(&without_fields(&entry, &["from", "value"]), "role", role);
        messages.push(if speaker.as_str() == Some("function_call") {
            with_field(&message, "tool_calls", share_gpt_calls(value)?)
        } else {
            with_field(&message, "content", value)
        });
    }

    let mut tools = Vec::new();
    for tool in list(row, "tools")? {
        tools.push(as_function(parsed(tool, ValueKind::Map, "a tool")?));
    }
    Conversation::new(messages, 0, &with_field(row, "tools", tools))
}

/// The value of a `function_call` is one function's name and arguments, or a list of such.
fn share_gpt_calls(value: Value) -> Result<Vec<Value>> {
    const WHAT: &str = "the value of a function_call";
    let functions = match parsed(value.clone(), ValueKind::Seq, WHAT) {
        Ok(functions) => items(&functions),
        Err(_) => vec![parsed(value, ValueKind::Map, WHAT)?],
    };
    Ok(functions.into_iter().map(as_function).collect())
}

/// ShareGPT has tools and calls without the wrapper that templates expect.
fn as_function(function: Value) -> Value {
    if present(&function, "function").is_some() {
        return function;
    }
    Value::from_pairs([("type", "function".into()), ("function", function)])
}

fn alpaca(row: &Value) -> Result<Conversation> {
    let mut messages = Vec::new();
    for pair in list(row, "history")? {
        let Ok([question, answer]) = <[Value; 2]>::try_from(items(&pair)) else {
            bail!("`history` must be a list of pairs, each of an instruction and an output");
        };
        messages.push(message("user", question));
        messages.push(message("assistant", answer));
    }
    let mut parts = vec![text(row, "instruction")?, text(row, "input")?];
    parts.retain(|part| !part.is_empty());
    messages.push(message("user", parts.join("\n\n")));
    messages.push(message("assistant", answer_text(row, "output")?));
    Conversation::new(messages, 0, row)
}

/// An empty cell is a missing answer, and not one that says nothing.
pub fn answer_text(row: &Value, column: &str) -> Result<String> {
    let answer = text(row, column)?;
    if answer.trim().is_empty() {
        return Err(Error::Msg(format!(
            "its `{column}` is empty; fill it in, or remove the row"
        )));
    }
    Ok(answer)
}

/// Only a template has a place for a system message and for tools.
pub fn needs_template(row: &Value) -> bool {
    field(row, "system").is_true() || field(row, "tools").is_true()
}

pub fn completion(row: &Value) -> Result<Example> {
    let prompt = messages_in(row, "prompt")?;
    let completion = messages_in(row, "completion")?;
    if prompt.is_none() && completion.is_none() && !needs_template(row) {
        return Ok(Example::Completion {
            prompt: text(row, "prompt")?,
            completion: answer_text(row, "completion")?,
        });
    }
    let mut messages = match prompt {
        Some(messages) => messages,
        None => vec![message("user", text(row, "prompt")?)],
    };
    let unlearned = messages.len();
    match completion {
        Some(answers) => messages.extend(answers),
        None => messages.push(message("assistant", answer_text(row, "completion")?)),
    }
    Ok(Example::Chat(Conversation::new(messages, unlearned, row)?))
}

/// The column's messages, or `None` if it is a plain text. In a table they are a text of JSON.
pub fn messages_in(row: &Value, column: &str) -> Result<Option<Vec<Value>>> {
    let has_roles = |messages: &Vec<Value>| {
        messages
            .first()
            .is_some_and(|first| present(first, "role").is_some())
    };
    // pandas writes a list as Python does, which would otherwise be learned as a plain text.
    let is_python = |text: &str| text.starts_with("[{'") && text.contains("'role':");
    match list(row, column) {
        Err(error) if field(row, column).as_str().is_some_and(is_python) => Err(error),
        messages => Ok(messages.ok().filter(has_roles)),
    }
}
