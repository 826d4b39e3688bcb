//! Joins a chat's turns into as few texts as still have each turn as it would be generated.
//!
//! A turn joins the text before it if its prompt begins with that text. Where a template rewrites
//! history, as Qwen3's does by dropping earlier reasoning, the turn starts a text of its own.

use super::ChatTemplate;
use super::conversation::{Conversation, has_role};
use super::turn::Turn;
use crate::hub::document::Omission;
use candle_core::Result;
use std::collections::BTreeSet;
use std::ops::Range;

/// The number of turns that are rendered together in a long chat.
const WINDOW_TURNS: usize = 4;

#[derive(Default)]
pub struct Transcript {
    pub text: String,
    /// The bytes of each completion, in their order.
    pub learned: Vec<Range<usize>>,
    pub omissions: BTreeSet<Omission>,
}

impl Transcript {
    /// Replaces the text by that of a turn which continues it.
    fn push(&mut self, turn: Turn) {
        let start = turn.prompt.len();
        self.text = turn.prompt + &turn.completion;
        self.learned.push(start..self.text.len());
        self.omissions.extend(turn.omission);
    }
}

impl ChatTemplate {
    /// Gives `take` each transcript of the chat, until it returns false. `whole_text` is the chat
    /// as the template writes it.
    pub(super) fn transcripts(
        &self,
        chat: &Conversation,
        whole_text: &str,
        mut take: impl FnMut(Transcript) -> Result<bool>,
    ) -> Result<()> {
        let mut current = Transcript::default();
        if let Some(transcript) = self.join_by_windows(chat)? {
            current = transcript;
        } else {
            for &index in &chat.learned {
                let turn = self.turn(chat, &chat.messages[..=index])?;
                if !self.leads_to(&mut current, &turn.prompt)
                    && !take(std::mem::take(&mut current))?
                {
                    return Ok(());
                }
                current.push(turn);
            }
        }
        // With what follows the last answer, the tokens are those of `apply_chat_template`.
        if self.leads_to(&mut current, whole_text) {
            current.text = whole_text.into();
        }
        take(current)?;
        Ok(())
    }

    /// Whether `later` begins with the transcript's text. It may have another marker in the place of
    /// the last, as Olmo ends a turn within a chat. The transcript then takes that marker.
    fn leads_to(&self, transcript: &mut Transcript, later: &str) -> bool {
        if later.starts_with(&transcript.text) {
            return true;
        }
        if let Some(last_end) = &self.endings.last
            && let Some(inner_end) = &self.endings.inner
            && let Some(open) = transcript.text.strip_suffix(last_end)
            && let Some(rest) = later.strip_prefix(open)
            && rest.starts_with(inner_end)
            && let Some(span) = transcript.learned.last_mut()
        {
            span.end = open.len() + inner_end.len();
            transcript.text = later[..span.end].into();
            return true;
        }
        false
    }

    /// Rendering each turn with all its history takes quadratic time. So a long chat is rendered a
    /// few turns at a time, behind its opening messages, and the pieces are joined. Returns `None`
    /// unless that gives the very text of its last turn.
    fn join_by_windows(&self, chat: &Conversation) -> Result<Option<Transcript>> {
        let turns = &chat.learned;
        if turns.len() <= 2 * WINDOW_TURNS {
            return Ok(None);
        }
        let is_opening = |message: &&_| !has_role(message, "assistant");
        let opening = Vec::from_iter(chat.messages.iter().take_while(is_opening).cloned());
        let mut joined = Transcript::default();
        // A window starts with the last turn of the window before, where the two are joined.
        for first in (0..turns.len() - 1).step_by(WINDOW_TURNS) {
            let start = if first == 0 {
                opening.len()
            } else {
                turns[first]
            };
            let mut window = Transcript::default();
            for &index in turns[first..].iter().take(WINDOW_TURNS + 1) {
                let messages = [&opening, &chat.messages[start..=index]].concat();
                match self.turn(chat, &messages) {
                    Ok(turn) if self.leads_to(&mut window, &turn.prompt) => window.push(turn),
                    _ => return Ok(None),
                }
            }
            let mut skipped = 0;
            if let Some(overlap) = joined.learned.pop() {
                joined.text.truncate(overlap.start);
                skipped = window.learned[0].start;
            }
            let offset = joined.text.len();
            joined.text += &window.text[skipped..];
            for span in window.learned {
                joined
                    .learned
                    .push(span.start - skipped + offset..span.end - skipped + offset);
            }
            joined.omissions.extend(window.omissions);
        }
        let last = self.turn(chat, &chat.messages[..=turns[turns.len() - 1]])?;
        Ok((joined.text == last.prompt + &last.completion).then_some(joined))
    }
}
