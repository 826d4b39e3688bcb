//! Walks the Huffman codes of a sequential JPEG's scan, to see whether they fill it exactly.

const MAX_CODE_BITS: usize = 16;

pub struct HuffmanTable {
    /// The number of codes of each length, from 1 bit.
    counts: [u8; MAX_CODE_BITS],
    /// The symbols, in the order of their codes.
    symbols: Vec<u8>,
}

/// The tables for a block's first coefficient, and for its other 63.
#[derive(Clone, Copy)]
pub struct BlockTables<'a> {
    pub dc: &'a HuffmanTable,
    pub ac: &'a HuffmanTable,
}

struct Bits<'a> {
    bytes: &'a [u8],
    /// The number of bits that have been read.
    position: usize,
}

impl HuffmanTable {
    /// Returns the table at the start of `bytes`, and the bytes after it.
    pub fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (&counts, rest) = bytes.split_first_chunk::<MAX_CODE_BITS>()?;
        let total = counts.into_iter().map(usize::from).sum();
        let (symbols, rest) = rest.split_at_checked(total)?;
        let symbols = symbols.to_vec();
        Some((Self { counts, symbols }, rest))
    }
}

impl Bits<'_> {
    /// Returns `None` at the end of the bytes, or for a code that the table lacks.
    fn read_symbol(&mut self, table: &HuffmanTable) -> Option<u8> {
        // The codes of one length are consecutive numbers, so `rank` counts from the first of them.
        let mut rank = 0;
        let mut shorter_codes = 0;
        for count in table.counts.map(usize::from) {
            let byte = self.bytes.get(self.position / 8)?;
            let bit = (byte >> (7 - self.position % 8)) & 1;
            self.position += 1;
            rank = 2 * rank + usize::from(bit);
            if rank < count {
                return Some(table.symbols[shorter_codes + rank]);
            }
            rank -= count;
            shorter_codes += count;
        }
        None
    }

    fn skip_block(&mut self, tables: BlockTables) -> Option<()> {
        const END_OF_BLOCK: u8 = 0;
        let value_bits = self.read_symbol(tables.dc)?;
        self.position += usize::from(value_bits);
        let mut coefficients = 1;
        while coefficients < 64 {
            let symbol = self.read_symbol(tables.ac)?;
            if symbol == END_OF_BLOCK {
                break;
            }
            // A symbol holds the number of zeros before a value, and that value's length in bits.
            coefficients += usize::from(symbol >> 4) + 1;
            self.position += usize::from(symbol & 0xf);
        }
        Some(())
    }
}

/// Whether `scan` codes this many `units` and no more. `unit` has the tables of each of a unit's
/// blocks. A `restart_interval` of 0 means that the scan has no restart markers.
pub fn holds_exactly(
    scan: &[u8],
    unit: &[BlockTables],
    units: usize,
    restart_interval: usize,
) -> bool {
    let mut remaining = units;
    for bytes in intervals(scan) {
        let count = match restart_interval {
            0 => remaining,
            _ => remaining.min(restart_interval),
        };
        remaining -= count;
        let mut bits = Bits {
            bytes: &bytes,
            position: 0,
        };
        for _ in 0..count {
            if !unit.iter().all(|&tables| bits.skip_block(tables).is_some()) {
                return false;
            }
        }
        // Some cameras pad a complete scan with zeros.
        let padding = bytes.iter().rev().take_while(|&&byte| byte == 0).count();
        let used = bits.position.div_ceil(8);
        if used != bytes.len() && used != bytes.len() - padding {
            return false;
        }
    }
    remaining == 0
}

/// Cuts a scan at its restart markers, and removes the zero that follows each coded 0xff.
fn intervals(scan: &[u8]) -> Vec<Vec<u8>> {
    let mut intervals = Vec::new();
    let mut current = Vec::new();
    let mut follows_ff = false;
    for &byte in scan {
        match byte {
            0xff => {}
            0 if follows_ff => current.push(0xff),
            _ if follows_ff => intervals.push(std::mem::take(&mut current)),
            _ => current.push(byte),
        }
        follows_ff = byte == 0xff;
    }
    intervals.push(current);
    intervals
}
