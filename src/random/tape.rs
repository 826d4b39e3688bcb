//! Repeats draws, for recomputation.

use super::Generator;
use crate::kernels::random::Key;
use candle_core::{Result, bail};
use std::cell::RefCell;
use std::collections::VecDeque;

/// The draws that a thread made while it ran some work.
#[derive(Clone, Default)]
pub struct Tape(VecDeque<(Generator, Key)>);

enum Mode {
    Recording(Tape),
    /// With the generators of the tape that have been drawn from, and whether one has run out.
    Replaying {
        left: Tape,
        drawn: Vec<Generator>,
        overdrawn: bool,
    },
}

thread_local! {
    /// Innermost last.
    static MODES: RefCell<Vec<Mode>> = const { RefCell::new(Vec::new()) };
}

fn within<R>(mode: Mode, work: impl FnOnce() -> R) -> (R, Option<Mode>) {
    struct Leave(usize);
    impl Drop for Leave {
        fn drop(&mut self) {
            MODES.with_borrow_mut(|modes| modes.truncate(self.0));
        }
    }
    let _leave = Leave(MODES.with_borrow(Vec::len));
    MODES.with_borrow_mut(|modes| modes.push(mode));
    (work(), MODES.with_borrow_mut(Vec::pop))
}

impl Tape {
    pub fn record<R>(work: impl FnOnce() -> R) -> (R, Self) {
        match within(Mode::Recording(Self::default()), work) {
            (result, Some(Mode::Recording(tape))) => (result, tape),
            (result, _) => (result, Self::default()),
        }
    }

    /// Runs `work` with the recorded draws in place of new ones.
    pub fn replay<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let (result, mode) =
            within(Mode::Replaying { left: self.clone(), drawn: Vec::new(), overdrawn: false }, work);
        let result = result?;
        // A thread that waits inside rayon runs other tasks, whose draws then get on its tape or come off it.
        if let Some(Mode::Replaying { left, drawn, overdrawn }) = mode
            && (overdrawn || drawn.iter().any(|generator| left.place_of(generator).is_some()))
        {
            bail!(
                "recomputed work drew from a Generator more or less often than the first time; it must draw alike \
                 twice, and rayon tasks that run at once need a Generator each"
            );
        }
        Ok(result)
    }

    fn place_of(&self, generator: &Generator) -> Option<usize> {
        self.0.iter().position(|(own, _)| own.is(generator))
    }
}

/// The generator's next draw on the tape that is being replayed, or else a `fresh` one.
pub(super) fn draw(generator: &Generator, fresh: impl FnOnce() -> Key) -> Key {
    MODES.with_borrow_mut(|modes| {
        let replay = modes.iter().rposition(|mode| matches!(mode, Mode::Replaying { .. }));
        let (outer, inner) = modes.split_at_mut(replay.map_or(0, |replay| replay + 1));
        let mut repeated = None;
        if let Some(Mode::Replaying { left, drawn, overdrawn }) = outer.last_mut() {
            repeated = left.place_of(generator).and_then(|at| left.0.remove(at));
            match (&repeated, drawn.iter().any(|own| own.is(generator))) {
                (Some(_), false) => drawn.push(generator.clone()),
                (None, true) => *overdrawn = true,
                _ => {}
            }
        }
        let key = repeated.map_or_else(fresh, |(_, key)| key);
        for mode in inner {
            if let Mode::Recording(Tape(draws)) = mode {
                draws.push_back((generator.clone(), key.clone()));
            }
        }
        key
    })
}
