//! Reads the rows of a file: JSON lines, a JSON array, a table, or one plain text.

use candle_core::{Error, Result, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use minijinja::Value;
use serde::Deserializer;
use serde::de::{SeqAccess, Visitor};
use serde_json::value::RawValue;
use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::Path;

const MAX_LINE_BYTES: usize = 16 << 20;
/// So much of a file shows its format.
const START_BYTES: u64 = 1 << 16;
const NOT_UTF_8: &str = "it is not UTF-8; save the file as UTF-8";

pub enum Row {
    /// The bytes of a JSON object. They are parsed later, on all cores.
    Json(Vec<u8>),
    /// A row of a table, as an object, and about how many bytes it has.
    Cells(Value, usize),
    /// A whole file of plain text.
    Prose(String),
    /// Why the row cannot be read.
    Bad(String),
}

impl Row {
    pub fn size_in_bytes(&self) -> usize {
        match self {
            Self::Json(bytes) => bytes.len(),
            Self::Cells(_, bytes) => *bytes,
            Self::Prose(text) | Self::Bad(text) => text.len(),
        }
    }

    pub fn columns(&self) -> Result<Value> {
        match self {
            Self::Json(bytes) => parse_json(bytes),
            Self::Cells(cells, _) => Ok(cells.clone()),
            Self::Prose(_) => bail!("it is a plain text; give JSON lines, CSV or Parquet"),
            Self::Bad(cause) => Err(Error::Msg(cause.clone())),
        }
    }

    pub fn checksum(&self) -> u32 {
        match self {
            Self::Json(bytes) => crc32fast::hash(bytes),
            Self::Cells(cells, _) => {
                crc32fast::hash(&serde_json::to_vec(cells).unwrap_or_default())
            }
            Self::Prose(text) | Self::Bad(text) => crc32fast::hash(text.as_bytes()),
        }
    }
}

/// Takes each row with its number: the line on which it starts, or else its place from 1.
pub type Take<'a> = &'a mut dyn FnMut(usize, Row) -> Result<()>;

/// The path's extension in lower case.
pub fn extension_of(path: &Path) -> String {
    let extension = path.extension().unwrap_or_default();
    extension.to_string_lossy().to_lowercase()
}

/// The file is read once from its start, so it may be a pipe.
pub fn read(path: &Path, take: Take) -> Result<()> {
    let extension = extension_of(path);
    let file = File::open(path)?;
    if extension == "parquet" {
        #[cfg(feature = "parquet")]
        return super::parquet::read(file, |number, cells, bytes| {
            take(number, Row::Cells(cells, bytes))
        });
        #[cfg(not(feature = "parquet"))]
        bail!("Parquet needs this crate's feature `parquet`");
    }
    let mut decoder = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(file);
    let mut start = Vec::new();
    (&mut decoder).take(START_BYTES).read_to_end(&mut start)?;
    let format = Format::of(&extension, &start)?;
    let reader = BufReader::new(Cursor::new(start).chain(decoder));
    match format {
        Format::JsonLines => read_json_lines(reader, take),
        Format::JsonValues => read_json_values(reader, take),
        Format::JsonArray => read_json_array(reader, take),
        Format::Table { delimiter } => read_table(reader, delimiter, take),
        Format::Prose => read_prose(reader, take),
    }
}

enum Format {
    JsonLines,
    /// Objects that each take several lines.
    JsonValues,
    JsonArray,
    Table {
        delimiter: u8,
    },
    Prose,
}

impl Format {
    /// JSON is known by its `start` too, since it is saved under many names.
    fn of(extension: &str, start: &[u8]) -> Result<Self> {
        let start = start.trim_ascii_start();
        let first_line = start
            .split(|&byte| byte == b'\n')
            .next()
            .unwrap_or_default();
        if matches!(extension, "csv" | "tsv") {
            let count =
                |delimiter: &u8| first_line.iter().filter(|&byte| byte == delimiter).count();
            let commonest = [b';', b'\t', b','].into_iter().max_by_key(count);
            let delimiter = commonest.filter(|_| extension == "csv").unwrap_or(b'\t');
            return Ok(Self::Table { delimiter });
        }
        if start.contains(&0) {
            bail!(
                "it is no text; unpack a compressed file first, and give a Parquet file the \
                 extension .parquet"
            );
        }
        let is_json = extension.contains("json");
        let mut signs = start.iter().filter(|byte| !byte.is_ascii_whitespace());
        Ok(match (signs.next(), signs.next()) {
            (Some(b'['), Some(b'{')) => Self::JsonArray,
            (Some(b'['), _) if is_json => Self::JsonArray,
            (Some(b'{'), Some(b'"')) if first_line.trim_ascii() == b"{" => Self::JsonValues,
            (Some(b'{'), Some(b'"' | b'\'')) => Self::JsonLines,
            _ if is_json => Self::JsonLines,
            _ => Self::Prose,
        })
    }
}

fn read_json_lines(mut reader: impl BufRead, take: Take) -> Result<()> {
    for number in 1.. {
        let mut line = Vec::new();
        // One byte past the limit is enough to show that a line is too long.
        let mut limited = (&mut reader).take(MAX_LINE_BYTES as u64 + 1);
        if limited.read_until(b'\n', &mut line)? == 0 {
            break;
        }
        if line.len() > MAX_LINE_BYTES {
            bail!(
                "line {number} has over {} MiB; put each row on a line of its own",
                MAX_LINE_BYTES >> 20
            );
        }
        // A file that was joined from several has a byte-order mark at each seam.
        let bytes = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
        if !bytes.trim_ascii().is_empty() {
            take(number, Row::Json(bytes.trim_ascii().into()))?;
        }
    }
    Ok(())
}

fn not_json(cause: serde_json::Error) -> Error {
    Error::Msg(format!("it is not valid JSON: {cause}"))
}

fn read_json_values(reader: impl BufRead, take: Take) -> Result<()> {
    let values = serde_json::Deserializer::from_reader(reader).into_iter::<Box<RawValue>>();
    for (number, value) in (1..).zip(values) {
        take(number, Row::Json(value.map_err(not_json)?.get().into()))?;
    }
    Ok(())
}

/// Hands on one item at a time, so that the array is never in memory as a whole.
fn read_json_array(reader: impl BufRead, take: Take) -> Result<()> {
    struct Items<'a>(Take<'a>);

    impl<'de> Visitor<'de> for Items<'_> {
        type Value = ();

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("an array of rows")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> std::result::Result<(), A::Error> {
            let mut number = 0;
            while let Some(item) = items.next_element::<Box<RawValue>>()? {
                number += 1;
                (self.0)(number, Row::Json(item.get().into())).map_err(serde::de::Error::custom)?;
            }
            Ok(())
        }
    }

    let mut deserializer = serde_json::Deserializer::from_reader(reader);
    deserializer
        .deserialize_seq(Items(take))
        .map_err(not_json)?;
    deserializer.end().map_err(not_json)
}

fn read_table(reader: impl BufRead, delimiter: u8, take: Take) -> Result<()> {
    let mut table = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .flexible(true)
        .trim(csv::Trim::Headers)
        .from_reader(reader);
    let header = table.headers().map_err(|_| Error::msg(NOT_UTF_8))?;
    let columns: Vec<String> = header.iter().map(str::to_lowercase).collect();
    for (index, column) in columns.iter().enumerate() {
        if !column.is_empty() && columns[..index].contains(column) {
            bail!("it has two columns called {column:?}; rename one");
        }
    }
    for record in table.byte_records() {
        let record = record.map_err(Error::wrap)?;
        let line = record
            .position()
            .map_or(0, |position| position.line() as usize);
        let row = match csv::StringRecord::from_byte_record(record) {
            Ok(cells) if cells.iter().all(|cell| cell.trim().is_empty()) => continue,
            Ok(cells) => table_row(&columns, &cells),
            Err(_) => Row::Bad(NOT_UTF_8.into()),
        };
        take(line, row)?;
    }
    Ok(())
}

fn table_row(columns: &[String], cells: &csv::StringRecord) -> Row {
    let has_extra_cells = cells
        .iter()
        .skip(columns.len())
        .any(|cell| !cell.is_empty());
    if has_extra_cells || cells.len() < columns.len() {
        return Row::Bad(format!(
            "it has {} cells for the {} columns; put quotes around a cell that has a separator or a \
             line break",
            cells.len(),
            columns.len()
        ));
    }
    let texts = cells.iter().map(with_plain_line_ends);
    let object = Value::from_pairs(columns.iter().map(String::as_str).zip(texts));
    Row::Cells(object, cells.as_slice().len())
}

fn read_prose(mut reader: impl BufRead, take: Take) -> Result<()> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes)?;
    let text = String::from_utf8(bytes).map_err(|_| Error::msg(NOT_UTF_8))?;
    if text.contains('\r') {
        return take(1, Row::Prose(with_plain_line_ends(&text)));
    }
    take(1, Row::Prose(text))
}

fn with_plain_line_ends(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Parses the bytes of a [`Row::Json`].
fn parse_json(bytes: &[u8]) -> Result<Value> {
    let text = std::str::from_utf8(bytes).map_err(|_| Error::msg(NOT_UTF_8))?;
    serde_json::from_str(text).map_err(|cause| {
        let cause = cause.to_string().replace(" at line 1 column", " at column");
        Error::Msg(format!("it is not valid JSON: {cause:.200}"))
    })
}
