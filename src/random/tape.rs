//! Repeats draws, for recomputation.

use super::Generator;
use crate::kernels::random::Key;
use std::cell::RefCell;
use std::collections::VecDeque;

/// The draws that a thread made while it ran some work.
#[derive(Clone, Default)]
pub struct Tape(VecDeque<(Generator, Key)>);

enum Mode {
    Recording(Tape),
    Replaying(Tape),
}

thread_local! {
    /// Innermost last.
    static MODES: RefCell<Vec<Mode>> = const { RefCell::new(Vec::new()) };
}

fn within<R>(mode: Mode, work: impl FnOnce() -> R) -> (R, Tape) {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            MODES.with_borrow_mut(Vec::pop);
        }
    }
    MODES.with_borrow_mut(|modes| modes.push(mode));
    let (_leave, result) = (Leave, work());
    let tape = MODES.with_borrow_mut(|modes| match modes.last_mut() {
        Some(Mode::Recording(tape)) => std::mem::take(tape),
        _ => Tape::default(),
    });
    (result, tape)
}

impl Tape {
    pub fn record<R>(work: impl FnOnce() -> R) -> (R, Self) {
        within(Mode::Recording(Self::default()), work)
    }

    /// Runs `work` with the recorded draws in place of new ones.
    pub fn replay<R>(&self, work: impl FnOnce() -> R) -> R {
        within(Mode::Replaying(self.clone()), work).0
    }
}

/// The generator's next draw on the tape that is being replayed, or else a `fresh` one.
pub(super) fn draw(generator: &Generator, fresh: impl FnOnce() -> Key) -> Key {
    MODES.with_borrow_mut(|modes| {
        let replay = modes.iter().rposition(|mode| matches!(mode, Mode::Replaying(_)));
        let (outer, inner) = modes.split_at_mut(replay.map_or(0, |replay| replay + 1));
        let repeated = match outer.last_mut() {
            Some(Mode::Replaying(Tape(draws))) => {
                draws.iter().position(|(own, _)| own.is(generator)).and_then(|at| draws.remove(at))
            }
            _ => None,
        };
        let key = repeated.map_or_else(fresh, |(_, key)| key);
        for mode in inner {
            if let Mode::Recording(Tape(draws)) = mode {
                draws.push_back((generator.clone(), key.clone()));
            }
        }
        key
    })
}
