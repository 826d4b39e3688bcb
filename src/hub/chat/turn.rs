//! One of the assistant's turns, as the model would generate it.
//!
//! Few templates mark the answers, and many write a message differently once another follows it. So
//! a turn is rendered as the last message of its chat, and its prompt as it is in generation.

use super::ChatTemplate;
use super::conversation::{Conversation, calls_tools, content};
use super::renderer::PLACEHOLDER;
use super::spelling::{REASONING_END, REASONING_START, reasoning_of};
use super::values::with_field;
use crate::hub::document::Omission;
use candle_core::{Result, bail};
use minijinja::Value;

pub struct Turn {
    pub prompt: String,
    /// What the model writes, up to and with the token that ends its turn.
    pub completion: String,
    pub omission: Option<Omission>,
}

/// A turn's prompt and completion, as the template writes them.
struct Rendered {
    /// The prompt, up to where it parts from the chat's text.
    prompt: String,
    /// The rest of the prompt, such as a tag that makes the model reason.
    forced: String,
    completion: String,
}

impl ChatTemplate {
    /// The turn of the last of `messages`.
    pub(super) fn turn(&self, chat: &Conversation, messages: &[Value]) -> Result<Turn> {
        let answer = &messages[messages.len() - 1];
        let text = content(answer);
        let mut rendered = self.render_turn(chat, messages)?;
        if text.contains(REASONING_END)
            && !holds(&rendered.completion, &text)
            && let Some(restored) = self.restore_reasoning(chat, messages)?
        {
            rendered = restored;
        }

        let completion = match rendered.completion.strip_suffix(&self.endings.trailer) {
            Some(completion) => completion,
            None => rendered.completion.trim_end(),
        };
        if completion.is_empty() {
            bail!("the model's chat template writes nothing for one of its answers");
        }
        let reasoning = reasoning_of(answer).unwrap_or_default();
        let omission = if holds(completion, &format!("{reasoning} {text}")) {
            None
        } else if holds(completion, &text) {
            Some(Omission::Reasoning)
        } else if calls_tools(answer) {
            Some(Omission::TextBesideCalls)
        } else {
            Some(Omission::Text)
        };
        Ok(Turn {
            prompt: rendered.prompt,
            completion: completion.into(),
            omission,
        })
    }

    fn render_turn(&self, chat: &Conversation, messages: &[Value]) -> Result<Rendered> {
        let history = &messages[..messages.len() - 1];
        let whole = self.renderer.render(chat, messages)?;
        let mut prompt = self.renderer.render_prompt(chat, history)?;
        if let Some(completion) = whole.strip_prefix(&prompt) {
            return Ok(Rendered {
                completion: completion.into(),
                prompt,
                forced: String::new(),
            });
        }

        // The history may be written differently in the two, as where Mistral moves the system
        // message. So only what follows the history's last content is compared.
        let (prompt_tail, whole_tail) = match self.tails(chat, messages) {
            Some((prompt_tail, whole_tail))
                if prompt.ends_with(&prompt_tail) && whole.ends_with(&whole_tail) =>
            {
                (prompt_tail, whole_tail)
            }
            _ => (prompt.clone(), whole),
        };
        let shared = self.shared_tokens_len(&prompt_tail, &whole_tail)?;
        let forced = prompt.split_off(prompt.len() - prompt_tail.len() + shared);
        // A longer rest is history, which the completion would then have too.
        const MAX_FORCED_BYTES: usize = 64;
        if forced.len() > MAX_FORCED_BYTES {
            bail!("cannot find one of its answers in what the model's chat template writes");
        }
        Ok(Rendered {
            prompt,
            forced,
            completion: whole_tail[shared..].into(),
        })
    }

    /// What follows the content of the history's last message, in the prompt and in the whole text.
    fn tails(&self, chat: &Conversation, messages: &[Value]) -> Option<(String, String)> {
        // The answer may hold the other placeholder already.
        const HISTORY_END: &str = "\u{f8f3}\u{f8f4}\u{f8f5}";
        let mut marked = messages.to_vec();
        let last = marked.len().checked_sub(2)?;
        marked[last] = with_field(&marked[last], "content", HISTORY_END);
        let prompt = self.renderer.render_prompt(chat, &marked[..=last]).ok()?;
        let whole = self.renderer.render(chat, &marked).ok()?;
        let tail = |text: &str| Some(text.rsplit_once(HISTORY_END)?.1.to_owned());
        Some((tail(&prompt)?, tail(&whole)?))
    }

    /// The length of the start that two texts share, without a marker of which they share a part.
    fn shared_tokens_len(&self, first: &str, second: &str) -> Result<usize> {
        let shared = common_prefix_len(first, second);
        for text in [first, second] {
            for token in self.tokenizer.encode_start(text, shared)? {
                if token.span.contains(&shared) && self.tokenizer.is_marker(token.id) {
                    return Ok(token.span.start);
                }
            }
        }
        Ok(shared)
    }

    /// DeepSeek's templates cut the reasoning from every answer, since they are made for history.
    /// This puts the content back as it was written.
    fn restore_reasoning(
        &self,
        chat: &Conversation,
        messages: &[Value],
    ) -> Result<Option<Rendered>> {
        let mut marked = messages.to_vec();
        let answer = &mut marked[messages.len() - 1];
        let written = content(answer);
        *answer = with_field(answer, "content", PLACEHOLDER);
        let mut rendered = self.render_turn(chat, &marked)?;
        let Some((opening, closing)) = rendered.completion.split_once(PLACEHOLDER) else {
            return Ok(None);
        };
        let text = written.trim_start();
        let after_tag = text.strip_prefix(REASONING_START).unwrap_or(text);
        rendered.completion = if rendered.forced.trim() == REASONING_START {
            rendered.prompt += &rendered.forced;
            format!("{}{closing}", after_tag.trim_start())
        } else if opening.contains(REASONING_END) {
            // The template's own empty reasoning gives way to the written one.
            format!("{text}{closing}")
        } else {
            format!("{opening}{text}{closing}")
        };
        Ok(Some(rendered))
    }
}

/// Whether the completion has all words of `text` in their order. A template may change the rest.
fn holds(completion: &str, text: &str) -> bool {
    let text = text
        .replace(REASONING_START, " ")
        .replace(REASONING_END, " ");
    let mut rest = completion;
    for word in text.split(|character: char| !character.is_alphanumeric()) {
        match rest.split_once(word) {
            Some((_, after)) => rest = after,
            None => return false,
        }
    }
    true
}

pub fn common_prefix_len(a: &str, b: &str) -> usize {
    let pairs = a.bytes().zip(b.bytes());
    let mut len = pairs.take_while(|(a, b)| a == b).count();
    while !a.is_char_boundary(len) {
        len -= 1;
    }
    len
}
