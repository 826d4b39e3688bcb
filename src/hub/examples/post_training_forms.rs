//! Knows the forms of pairs, ratings and prompts by their columns.

use super::forms::{
    Example, answer_text, check_other_columns, completion, example_of, is_pair, messages_in,
    missing, needs_template, text,
};
use crate::hub::chat::conversation::{Conversation, has_role, message};
use crate::hub::chat::values::{field, present, with_field, without_fields};
use candle_core::{Result, bail};
use minijinja::Value;

/// Columns in which other tools keep a pair's prompt. If one were passed over, the words with which
/// both answers happen to begin would be taken for the prompt.
const OTHER_PROMPT_COLUMNS: [&str; 6] = [
    "conversations",
    "input",
    "instruction",
    "messages",
    "query",
    "question",
];

/// What a model is to continue.
pub enum Start {
    Chat(Conversation),
    /// A text that takes no template.
    Text(String),
}

/// The chosen and the rejected answer, each with the prompt.
pub fn pair_of(row: &Value) -> Result<[Example; 2]> {
    if !is_pair(row) {
        return Err(missing(row, "`chosen` and `rejected`"));
    }
    for column in ["label", "margin"] {
        if present(row, column).is_some() {
            bail!(
                "it has `{column}`, which would change a pair's loss in a way that is not supported; remove it"
            );
        }
    }
    for column in ["history", "input"] {
        if field(row, column).is_true() && present(row, "prompt").is_some() {
            bail!(
                "it has `{column}` beside its `prompt`; make it a part of the prompt, or remove it"
            );
        }
    }
    check_other_columns(row)?;
    let [prompt, chosen, rejected] = match (
        messages_in(row, "chosen")?,
        messages_in(row, "rejected")?,
    ) {
        (Some(chosen), Some(rejected)) => split_chats(row, chosen, rejected)?,
        (None, None) => split_texts(row)?,
        _ => bail!(
            "one of `chosen` and `rejected` is a list of messages and the other is not; give both one form"
        ),
    };
    let row = with_field(row, "prompt", prompt);
    Ok([
        completion(&with_field(&row, "completion", chosen))?,
        completion(&with_field(&row, "completion", rejected))?,
    ])
}

/// Returns the prompt and the two answers. The lists may be whole chats, which share their prompt.
fn split_chats(row: &Value, chosen: Vec<Value>, rejected: Vec<Value>) -> Result<[Value; 3]> {
    let same = chosen.iter().zip(&rejected).take_while(|(a, b)| a == b);
    let shared = same.count().min(chosen.len() - 1).min(rejected.len() - 1);
    if !has_role(&chosen[shared], "assistant") || !has_role(&rejected[shared], "assistant") {
        bail!(
            "`chosen` and `rejected` differ in message {}, which is no answer; they must share their prompt",
            shared + 1
        );
    }
    let prompt = whole_prompt(row, &chosen[..shared])?;
    Ok([prompt, chosen[shared..].into(), rejected[shared..].into()].map(Value::from))
}

/// Joins the row's `prompt` to the messages that both answers start with. Either may repeat the other.
fn whole_prompt(row: &Value, shared: &[Value]) -> Result<Vec<Value>> {
    let has_question = shared.iter().any(|message| has_role(message, "user"));
    let Some(given) = messages_in(row, "prompt")? else {
        if has_question {
            return Ok(shared.into());
        }
        return Ok([shared, &[message("user", prompt_text(row)?)]].concat());
    };
    let given_asks = given.last().is_some_and(|last| has_role(last, "user"));
    if has_question && given.iter().all(|message| shared.contains(message)) {
        Ok(shared.into())
    } else if given.ends_with(shared) {
        Ok(given)
    } else if has_question && given_asks {
        bail!(
            "its `prompt` differs from the one that `chosen` and `rejected` start with; keep one of the two"
        )
    } else {
        Ok([&given, shared].concat())
    }
}

/// Returns the prompt and the two answers. Without a `prompt`, that is the start of both texts.
fn split_texts(row: &Value) -> Result<[Value; 3]> {
    let chosen = answer_text(row, "chosen")?;
    let rejected = answer_text(row, "rejected")?;
    if let Some(prompt) = messages_in(row, "prompt")? {
        return Ok([prompt.into(), chosen.into(), rejected.into()]);
    }
    if present(row, "prompt").is_some() {
        return Ok([prompt_text(row)?, chosen, rejected].map(Value::from));
    }
    if let Some(column) = OTHER_PROMPT_COLUMNS
        .iter()
        .find(|column| present(row, column).is_some())
    {
        bail!("it has `{column}` and no `prompt`; if that column is the prompt, rename it");
    }
    // Each answer keeps at least its last word.
    let same = chosen
        .trim_end()
        .char_indices()
        .zip(rejected.trim_end().chars());
    let shared = same.take_while(|((_, a), b)| a == b);
    let spaces = shared.filter(|(_, character)| character.is_whitespace());
    let Some(((end, _), _)) = spaces.last().filter(|((end, _), _)| *end > 0) else {
        bail!(
            "it has no `prompt`, and `chosen` and `rejected` do not start with one; add that column"
        );
    };
    Ok([&chosen[..end], &chosen[end..], &rejected[end..]].map(Value::from))
}

fn prompt_text(row: &Value) -> Result<String> {
    let prompt = text(row, "prompt")?;
    if prompt.trim().is_empty() {
        bail!("its `prompt` is missing or empty; fill it in, or remove the row");
    }
    Ok(prompt)
}

/// An answer with its prompt, and whether it is a good one.
pub fn rating_of(row: &Value) -> Result<(Example, bool)> {
    const NEEDED: &str = "`prompt`, `completion` and `label`; or `chosen` and `rejected`";
    let Some(label) = present(row, "label") else {
        return Err(missing(row, NEEDED));
    };
    let is_good = match label.to_string().trim().to_lowercase().as_str() {
        "true" | "1" | "1.0" => true,
        "false" | "0" | "0.0" => false,
        other => bail!(
            "its `label` is {:.40}; it must be true or false, or 1 or 0",
            format!("{other:?}")
        ),
    };
    match example_of(&without_fields(row, &["label"]))? {
        Example::Document(_) => Err(missing(row, NEEDED)),
        // The label of a whole chat rates its last answer.
        Example::Chat(mut chat) if present(row, "completion").is_none() => {
            chat.learned.drain(..chat.learned.len().saturating_sub(1));
            Ok((Example::Chat(chat), is_good))
        }
        example => Ok((example, is_good)),
    }
}

/// What the row has to be continued, and its `prompt` as a reward is to see it.
pub fn prompt_of(row: &Value) -> Result<(Start, Value)> {
    check_other_columns(&without_fields(row, &["label", "labels"]))?;
    if present(row, "prompt").is_some() {
        let start = match messages_in(row, "prompt")? {
            Some(messages) => Start::Chat(Conversation::new(messages, usize::MAX, row)?),
            None if needs_template(row) => {
                let question = message("user", prompt_text(row)?);
                Start::Chat(Conversation::new(vec![question], usize::MAX, row)?)
            }
            None => Start::Text(prompt_text(row)?),
        };
        return Ok((start, field(row, "prompt")));
    }
    let has_chat =
        ["messages", "conversations", "instruction"].map(|column| present(row, column).is_some());
    if !has_chat.contains(&true) {
        return Err(missing(row, "`prompt`, or a chat"));
    }
    // The answer is dropped, so an instruction needs none of its own.
    let answered = with_field(&without_fields(row, &["label", "labels"]), "output", "-");
    let Example::Chat(mut chat) = example_of(&answered)? else {
        return Err(missing(row, "`prompt`, or a chat"));
    };
    let last_question = chat
        .messages
        .iter()
        .rposition(|message| !has_role(message, "assistant"));
    chat.messages
        .truncate(last_question.map_or(0, |index| index + 1));
    if chat.messages.is_empty() {
        bail!("the chat has nothing to answer; it needs a message with the role \"user\"");
    }
    let prompt = chat.messages.clone().into();
    Ok((Start::Chat(chat), prompt))
}
