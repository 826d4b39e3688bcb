//! Finds the damage in a JPEG that its decoder would hide. The decoder fills the rest of a
//! truncated file with grey, and decodes the zeros of an unfinished download as pixels.

use super::jpeg_scan::{BlockTables, HuffmanTable, holds_exactly};
use anyhow::{Context, Result, ensure};
use std::collections::HashMap;

const BASELINE_FRAME: u8 = 0xc0;
const EXTENDED_FRAME: u8 = 0xc1;
const PROGRESSIVE_FRAME: u8 = 0xc2;
const HUFFMAN_TABLES: u8 = 0xc4;
const END_OF_IMAGE: u8 = 0xd9;
const START_OF_SCAN: u8 = 0xda;
const RESTART_INTERVAL: u8 = 0xdd;

/// A file with this many zeros in a row is looked at closely. That does not prove damage, since
/// optimised tables code a plain area as zeros.
const SUSPICIOUS_ZEROS: usize = 32;

struct Segment<'a> {
    marker: u8,
    header: &'a [u8],
    /// The bytes up to the next segment. In a whole file, only a scan has any: its coded pixels.
    body: &'a [u8],
}

struct Frame {
    width: usize,
    height: usize,
    components: Vec<Component>,
}

struct Component {
    id: u8,
    /// The number of this component's blocks across one coded unit.
    across: usize,
    /// The number of its blocks down one coded unit.
    down: usize,
}

pub fn check(jpeg: &[u8]) -> Result<()> {
    let segments = segments(jpeg).context("it is cut short")?;
    // Any run that is long enough covers one of these chunks.
    let has_zeros = |segment: &Segment| {
        let (chunks, _) = segment.body.as_chunks::<{ SUSPICIOUS_ZEROS / 2 }>();
        chunks.contains(&[0; SUSPICIOUS_ZEROS / 2])
    };
    if !segments.iter().any(has_zeros) {
        return Ok(());
    }
    let is_progressive = segments
        .iter()
        .any(|segment| segment.marker == PROGRESSIVE_FRAME);
    let is_whole = if is_progressive {
        has_all_scans(&segments)
    } else {
        has_all_blocks(&segments)
    };
    // If the headers cannot be followed, the decoder decides.
    ensure!(
        is_whole != Some(false),
        "a part of it is overwritten with zeros"
    );
    Ok(())
}

/// The segments up to the end marker, or `None` if there is no such marker.
fn segments(jpeg: &[u8]) -> Option<Vec<Segment<'_>>> {
    let mut segments = Vec::new();
    let mut rest = jpeg;
    loop {
        match *rest {
            [] => return None,
            [0xff, END_OF_IMAGE, ..] => return Some(segments),
            // A header is skipped whole, since a thumbnail in it has an end marker of its own.
            [0xff, marker @ (0xc0..=0xcf | 0xda..=0xfe), high, low, ..] => {
                let header_end = 2 + usize::from(u16::from_be_bytes([high, low]));
                let header = rest.get(4..header_end)?;
                rest = &rest[header_end..];
                let body_len = rest.windows(2).position(starts_a_segment)?;
                let body = &rest[..body_len];
                rest = &rest[body_len..];
                segments.push(Segment {
                    marker,
                    header,
                    body,
                });
            }
            _ => rest = &rest[1..],
        }
    }
}

/// Within a scan, 0xff is followed only by a zero, by a restart marker, or by more 0xff as filling.
fn starts_a_segment(pair: &[u8]) -> bool {
    pair[0] == 0xff && !matches!(pair[1], 0 | 0xd0..=0xd7 | 0xff)
}

/// Whether a progressive file has the last bit of every coefficient. Zeros over a large part of it
/// erase the headers of some scans.
fn has_all_scans(segments: &[Segment]) -> Option<bool> {
    // For each component, a bit for each of the 64 coefficients that is complete.
    let mut complete: HashMap<u8, u64> = HashMap::new();
    for segment in segments
        .iter()
        .filter(|segment| segment.marker == START_OF_SCAN)
    {
        let [_count, ref components @ .., first, last, precision] = *segment.header else {
            return None;
        };
        let has_last_bit = precision & 0xf == 0;
        for component in components.chunks(2) {
            let coefficients = complete.entry(component[0]).or_default();
            if has_last_bit {
                for index in first..=last.min(63) {
                    *coefficients |= 1 << index;
                }
            }
        }
    }
    Some(
        complete
            .values()
            .all(|&coefficients| coefficients == u64::MAX),
    )
}

/// Whether each scan of a sequential file codes exactly the blocks of its image.
fn has_all_blocks(segments: &[Segment]) -> Option<bool> {
    let mut frame = None;
    let mut tables = HashMap::new();
    let mut restart_interval = 0;
    for segment in segments {
        match segment.marker {
            BASELINE_FRAME | EXTENDED_FRAME => frame = Frame::parse(segment.header),
            HUFFMAN_TABLES => {
                let mut rest = segment.header;
                while let [id, after_id @ ..] = rest {
                    let (table, after_table) = HuffmanTable::parse(after_id)?;
                    tables.insert(*id, table);
                    rest = after_table;
                }
            }
            RESTART_INTERVAL => {
                restart_interval = u16::from_be_bytes(*segment.header.first_chunk()?)
            }
            START_OF_SCAN => {
                let (unit, units) = frame.as_ref()?.layout(segment.header, &tables)?;
                if !holds_exactly(segment.body, &unit, units, restart_interval.into()) {
                    return Some(false);
                }
            }
            _ => {}
        }
    }
    Some(true)
}

impl Frame {
    fn parse(header: &[u8]) -> Option<Self> {
        let height = u16::from_be_bytes(*header.get(1..)?.first_chunk()?);
        let width = u16::from_be_bytes(*header.get(3..)?.first_chunk()?);
        let mut components = Vec::new();
        let (descriptions, _) = header.get(6..)?.as_chunks();
        for &[id, sampling, _quantization] in descriptions {
            components.push(Component {
                id,
                across: usize::from(sampling >> 4).max(1),
                down: usize::from(sampling & 0xf).max(1),
            });
        }
        Some(Self {
            width: width.into(),
            height: height.into(),
            components,
        })
    }

    /// The tables of each block in one coded unit of a scan, and the number of its units.
    fn layout<'a>(
        &self,
        scan_header: &[u8],
        tables: &'a HashMap<u8, HuffmanTable>,
    ) -> Option<(Vec<BlockTables<'a>>, usize)> {
        const AC_CLASS: u8 = 0x10;
        let unit_width = 8 * self.components.iter().map(|part| part.across).max()?;
        let unit_height = 8 * self.components.iter().map(|part| part.down).max()?;
        let count = usize::from(*scan_header.first()?);
        let (selectors, _) = scan_header.get(1..1 + 2 * count)?.as_chunks();

        let mut unit = Vec::new();
        for &[id, table_ids] in selectors {
            let component = self.components.iter().find(|part| part.id == id)?;
            let block = BlockTables {
                dc: tables.get(&(table_ids >> 4))?,
                ac: tables.get(&(AC_CLASS | (table_ids & 0xf)))?,
            };
            // In a scan of one component, each block is a unit.
            if count == 1 {
                let columns = (self.width * component.across).div_ceil(unit_width);
                let rows = (self.height * component.down).div_ceil(unit_height);
                return Some((vec![block], columns * rows));
            }
            unit.extend(std::iter::repeat_n(
                block,
                component.across * component.down,
            ));
        }
        let units = self.width.div_ceil(unit_width) * self.height.div_ceil(unit_height);
        Some((unit, units))
    }
}
