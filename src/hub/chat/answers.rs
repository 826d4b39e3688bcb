//! Finds the assistant's answers in a rendered chat.
//!
//! Few templates mark them, and many write a message differently once another follows it. So the text of a chat's
//! beginning need not be the beginning of its text. Instead an answer is replaced by a marker, and the two texts compared.

use super::ChatTemplate;
use super::conversation::{Conversation, calls_tools};
use candle_core::{Error, Result};
use std::ops::Range;

/// Characters for private use, which no filter changes.
const MARKER: &str = "\u{f8f0}\u{f8f1}\u{f8f2}";

impl ChatTemplate {
    /// The bytes of `text` that the model would generate for the message `index`.
    pub(super) fn span_of_answer(
        &self,
        chat: &Conversation,
        index: usize,
        text: &str,
    ) -> Result<Range<usize>> {
        let lost = || {
            Error::Msg(format!("cannot find message {} in what the model's chat template writes", index + 1))
        };
        let earlier = &chat.messages[..index];
        // A template may refuse a chat that stops here.
        let prompt = self.render(chat, earlier, true).ok().filter(|prompt| text.starts_with(prompt));
        if calls_tools(&chat.messages[index]) {
            let (start, so_far) =
                (prompt.ok_or_else(lost)?.len(), self.render(chat, &chat.messages[..=index], false)?);
            let closing =
                self.tokenizer.special_spans(&so_far)?.pop().filter(|closing| closing.start >= start);
            let end = match closing {
                Some(closing) => {
                    text[start..].find(&so_far[closing.clone()]).map(|at| start + at + closing.len())
                }
                None => text.starts_with(&so_far).then_some(so_far.len()),
            };
            return Ok(start..end.ok_or_else(lost)?);
        }
        let marked = chat.with_content(index, MARKER);
        let (whole, so_far) =
            (self.render(chat, &marked, false)?, self.render(chat, &marked[..=index], false)?);
        let ((before, after), (_, tail)) =
            whole.split_once(MARKER).zip(so_far.rsplit_once(MARKER)).ok_or_else(lost)?;
        let start = shared(text.chars(), before.chars());
        let end = text.len() - shared(text[start..].chars().rev(), after.chars().rev());
        // What closes an answer, as far as its end token.
        let closing = self.tokenizer.special_spans(tail)?.first().map_or(tail, |token| &tail[..token.end]);
        // The model also writes whatever the template puts between its prompt and the content.
        let opened =
            prompt.filter(|prompt| self.render(chat, earlier, false).is_ok_and(|plain| plain != *prompt));
        Ok(opened.map_or(start, |prompt| prompt.len().min(start))
            ..end + shared(text[end..].chars(), closing.chars()))
    }
}

/// How many bytes the two have in common before they differ.
fn shared(a: impl Iterator<Item = char>, b: impl Iterator<Item = char>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).map(|(own, _)| own.len_utf8()).sum()
}
