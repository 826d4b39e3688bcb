//! Gives each replay of a captured step the new draws that running the step would have made.
//!
//! A CUDA graph repeats its kernels' arguments, so a key among them would repeat its numbers. A
//! captured kernel therefore reads its generator's position from a table on the device, which the
//! host fills before each replay.

use super::{Generator, tape};
use crate::kernels::elementwise::random::{Key, Stream};
use crate::kernels::runtime::device::write_values;
use candle_core::{DType, Device, Result, Tensor, bail};
use std::cell::RefCell;

const MAX_GENERATORS: usize = 1024;

/// The generators that a captured step draws from.
pub struct LiveDraws {
    /// A row for each generator, with its stream and the number of its first draw in the step. Both
    /// are 64-bit words, kept as the bits of an f64 since candle has no u64.
    table: Tensor,
    uses: Vec<GeneratorUse>,
    /// Why the step cannot be captured. A draw returns no error, so this waits for the step's end.
    refusal: Option<&'static str>,
}

struct GeneratorUse {
    generator: Generator,
    draws_per_step: u64,
}

thread_local! {
    /// The draws of the step that this thread is capturing.
    static CAPTURE: RefCell<Option<LiveDraws>> = const { RefCell::new(None) };
}

/// Ends the collection when it is dropped, so also after an error or a panic.
struct CaptureGuard;

impl Drop for CaptureGuard {
    fn drop(&mut self) {
        CAPTURE.set(None);
    }
}

impl LiveDraws {
    /// Runs a `capture`, and collects its draws. No generator moves meanwhile.
    pub fn collect<R>(device: &Device, capture: impl FnOnce() -> Result<R>) -> Result<(R, Self)> {
        CAPTURE.set(Some(Self {
            table: Tensor::zeros((MAX_GENERATORS, 2), DType::F64, device)?,
            uses: Vec::new(),
            refusal: None,
        }));
        let _guard = CaptureGuard;
        let result = capture()?;
        let Some(draws) = CAPTURE.take() else {
            bail!("a capture was started within another");
        };
        if let Some(refusal) = draws.refusal {
            bail!("{refusal}");
        }
        Ok((result, draws))
    }

    /// Writes the generators' positions to the device, and moves the generators past one step. Call
    /// it before each replay.
    ///
    /// A [`Tape`](super::Tape) that is being recorded notes the move, so that it can be rewound.
    pub fn advance(&self) -> Result<()> {
        let mut words = Vec::new();
        for used in &self.uses {
            let advance = || used.generator.advance(used.draws_per_step);
            let first = tape::draw(&used.generator, advance);
            words.push(f64::from_bits(first.stream.0));
            words.push(f64::from_bits(first.draw));
        }
        let rows = self.table.narrow(0, 0, self.uses.len())?;
        write_values(&rows, &words)
    }

    /// The key of the generator's next draw, which counts from its position in the table.
    fn next_key(&mut self, generator: &Generator) -> Key {
        let row = self.row_of(generator);
        let draw = self.uses[row].draws_per_step;
        self.uses[row].draws_per_step += 1;

        let live = self.table.get(row).ok();
        if live.is_none() {
            self.refusal = Some("the step uses over 1,024 generators; share them");
        }
        Key {
            stream: Stream(0),
            draw,
            live,
        }
    }

    /// The generator's row in the table. A new generator gets the next free row.
    fn row_of(&mut self, generator: &Generator) -> usize {
        for (row, used) in self.uses.iter().enumerate() {
            if used.generator.is(generator) {
                return row;
            }
        }
        self.uses.push(GeneratorUse {
            generator: generator.clone(),
            draws_per_step: 0,
        });
        self.uses.len() - 1
    }
}

/// The generator's next draw in the step that is being captured, or `None` outside a capture.
pub(super) fn draw(generator: &Generator) -> Option<Key> {
    CAPTURE.with_borrow_mut(|capture| Some(capture.as_mut()?.next_key(generator)))
}

/// Makes the capture fail, if this thread is capturing a step.
pub(super) fn refuse_host_draw() {
    const REFUSAL: &str = "the step draws random numbers on the host, which every replay would \
                           repeat; draw them on the step's device, or pass them as an input";
    CAPTURE.with_borrow_mut(|capture| {
        if let Some(capture) = capture {
            capture.refusal = Some(REFUSAL);
        }
    });
}
