//! Reads a file of tokens a piece at a time: in llm.c's format, or flat.

use anyhow::{Context, Result, bail, ensure};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

/// llm.c's header is 256 i32: a magic number, a version, the count of tokens, and zeros.
const HEADER_BYTES: usize = 1024;

struct LlmcFormat {
    magic: u32,
    version: u32,
    token_type: TokenType,
}

const LLMC_FORMATS: [LlmcFormat; 2] = [
    LlmcFormat {
        magic: 20_240_520,
        version: 1,
        token_type: TokenType::U16,
    },
    LlmcFormat {
        magic: 20_240_801,
        version: 7,
        token_type: TokenType::U32,
    },
];

/// The first bytes of files that could be mistaken for flat tokens, each with advice.
const OTHER_FORMATS: &[(&[u8], &str)] = &[
    (
        b"\x93NUMPY",
        "is NumPy's .npy; write the array with `tofile`",
    ),
    (
        b"PK\x03\x04",
        "is a zip archive, as from `torch.save` or `savez`; write the array with NumPy's `tofile`",
    ),
    (b"\x1f\x8b\x08", "is compressed by gzip; unpack it"),
    (b"\x28\xb5\x2f\xfd", "is compressed by zstd; unpack it"),
    (b"\xfd7zXZ", "is compressed by xz; unpack it"),
    (
        b"\xff\xff\xff\xff",
        "is Arrow; write its tokens with NumPy's `tofile`",
    ),
    (
        b"ARROW1",
        "is Arrow; write its tokens with NumPy's `tofile`",
    ),
    (
        b"PAR1",
        "is Parquet; write its tokens with NumPy's `tofile`",
    ),
    (b"MMIDIDX", "is Megatron's index; give its .bin file"),
];

/// This many tokens at each end are checked when a file is opened, and identify the file.
const SAMPLE_TOKENS: usize = 1 << 14;

/// The little-endian integers that a file of tokens holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TokenType {
    /// Two bytes a token.
    U16,
    /// Four bytes a token.
    U32,
}

impl TokenType {
    fn bytes(self) -> usize {
        match self {
            Self::U16 => 2,
            Self::U32 => 4,
        }
    }

    fn bits(self) -> usize {
        8 * self.bytes()
    }

    /// Decodes little-endian integers. Any incomplete one at the end is left out.
    fn decode(self, bytes: &[u8]) -> Vec<u32> {
        match self {
            Self::U16 => {
                let (tokens, _) = bytes.as_chunks();
                let widen = |&token| u32::from(u16::from_le_bytes(token));
                tokens.iter().map(widen).collect()
            }
            Self::U32 => {
                let (tokens, _) = bytes.as_chunks();
                tokens.iter().copied().map(u32::from_le_bytes).collect()
            }
        }
    }
}

/// The file is opened for each read, since a data set may have more files than a process can keep
/// open.
#[derive(Debug)]
pub struct TokenFile {
    path: PathBuf,
    /// The number of tokens.
    pub len: usize,
    /// The checksum of the tokens at the two ends. Reading all tokens would take minutes.
    pub crc: u32,
    header_bytes: usize,
    token_type: TokenType,
    vocabulary: usize,
}

impl TokenFile {
    /// A flat file needs a `given` type.
    pub fn open(path: &Path, given: Option<TokenType>, vocabulary: usize) -> Result<Self> {
        let mut file =
            Self::from_header(path, given, vocabulary).with_context(|| unusable(path))?;
        let count = SAMPLE_TOKENS.min(file.len);
        let first = file.read(0, count)?;
        let last = file.read(file.len - count, count)?;
        if file.is_flat() {
            check_width(&first, file.token_type).with_context(|| unusable(path))?;
        }
        file.crc = checksum(&[first, last].concat());
        Ok(file)
    }

    /// Cuts the file into equal `parts`, and returns a checksum of the middle of each.
    /// A sample with a token outside the vocabulary has none, since the user has to correct it.
    pub fn sample(&self, parts: usize) -> Result<Vec<Option<u32>>> {
        let mut checksums = Vec::new();
        for part in 0..parts {
            let start = self.len * part / parts;
            let end = self.len * (part + 1) / parts;
            let count = SAMPLE_TOKENS.min(end - start);
            let tokens = self
                .read_unchecked((start + end - count) / 2, count)
                .with_context(|| unusable(&self.path))?;
            let is_valid = tokens
                .iter()
                .all(|&token| (token as usize) < self.vocabulary);
            checksums.push(is_valid.then(|| checksum(&tokens)));
        }
        Ok(checksums)
    }

    fn is_flat(&self) -> bool {
        self.header_bytes == 0
    }

    fn from_header(path: &Path, given: Option<TokenType>, vocabulary: usize) -> Result<Self> {
        // This comes before the file is opened, since opening a pipe would block.
        let metadata = path.metadata()?;
        ensure!(
            metadata.is_file(),
            "it is a folder or a pipe; name files, as in data/*.bin"
        );
        let size = usize::try_from(metadata.len())?;
        let mut start = Vec::new();
        File::open(path)?
            .take(HEADER_BYTES as u64)
            .read_to_end(&mut start)?;
        for (magic, problem) in OTHER_FORMATS {
            ensure!(!start.starts_with(magic), "it {problem}");
        }

        let llmc_format = LLMC_FORMATS
            .iter()
            .find(|format| start.starts_with(&format.magic.to_le_bytes()));
        let header_bytes;
        let token_type;
        if let Some(format) = llmc_format {
            format.check(&start, size, given)?;
            header_bytes = HEADER_BYTES;
            token_type = format.token_type;
        } else {
            ensure!(!is_text(&start), "it is text; tokenize it first");
            header_bytes = 0;
            token_type = given.context(
                "it has no header of llm.c's; if it is flat, set `token_type` to u16 or u32",
            )?;
        }

        let token_bytes = size - header_bytes;
        ensure!(
            token_bytes.is_multiple_of(token_type.bytes()),
            "its {size} bytes are no whole number of u{}; it is cut short, or `token_type` is \
             wrong",
            token_type.bits()
        );
        Ok(Self {
            path: path.into(),
            len: token_bytes / token_type.bytes(),
            crc: 0,
            header_bytes,
            token_type,
            vocabulary,
        })
    }

    /// Reads `count` tokens from the index `start`, and checks that they are in the vocabulary.
    pub fn read(&self, start: usize, count: usize) -> Result<Vec<u32>> {
        self.read_checked(start, count)
            .with_context(|| unusable(&self.path))
    }

    fn read_unchecked(&self, start: usize, count: usize) -> Result<Vec<u32>> {
        let offset = self.header_bytes + start * self.token_type.bytes();
        let mut bytes = vec![0; count * self.token_type.bytes()];
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(offset as u64))?;
        file.read_exact(&mut bytes)
            .context("it has changed, or its disk has failed")?;
        Ok(self.token_type.decode(&bytes))
    }

    fn read_checked(&self, start: usize, count: usize) -> Result<Vec<u32>> {
        let tokens = self.read_unchecked(start, count)?;
        let is_unknown = |&token: &u32| token as usize >= self.vocabulary;
        if let Some(index) = tokens.iter().position(is_unknown) {
            let other_fix = if self.is_flat() {
                ", or check `token_type`"
            } else {
                ""
            };
            bail!(
                "token {} is {}, and the vocabulary has {}; correct it in place, or start anew \
                 with a larger `vocabulary`{other_fix}",
                start + index,
                tokens[index],
                self.vocabulary
            );
        }
        Ok(tokens)
    }
}

impl LlmcFormat {
    /// Checks the `header` of a file of `size` bytes, and that it agrees with any `given` type.
    fn check(&self, header: &[u8], size: usize, given: Option<TokenType>) -> Result<()> {
        ensure!(
            header.len() >= HEADER_BYTES,
            "it ends within its header; write or copy it again"
        );
        let words = TokenType::U32.decode(header);
        let version = words[1];
        let count = words[2] as usize;
        ensure!(
            version == self.version,
            "it is llm.c's version {version}, and only {} is known",
            self.version
        );
        let expected = HEADER_BYTES + count * self.token_type.bytes();
        ensure!(
            size == expected,
            "its header counts {count} tokens, which take {expected} bytes, but it has {size}; \
             write or copy it again"
        );
        ensure!(
            given.is_none_or(|given| given == self.token_type),
            "its header says u{}; leave `token_type` out",
            self.token_type.bits()
        );
        Ok(())
    }
}

fn checksum(tokens: &[u32]) -> u32 {
    let bytes: Vec<[u8; 4]> = tokens.iter().map(|token| token.to_le_bytes()).collect();
    crc32fast::hash(bytes.as_flattened())
}

fn unusable(path: &Path) -> String {
    format!("cannot use the token file {}", path.display())
}

/// Whether the first bytes of a file look like text.
fn is_text(start: &[u8]) -> bool {
    let is_usual =
        |c: char| c != char::REPLACEMENT_CHARACTER && (!c.is_control() || c.is_whitespace());
    let mut text = String::from_utf8_lossy(start).into_owned();
    // The last character may have been cut in two.
    text.pop();
    !start.is_empty() && text.chars().all(is_usual)
}

/// Refuses a flat file whose integers are wider than `token_type`. Their halves all pass as tokens,
/// but every second one is an upper half, and so is tiny.
fn check_width(tokens: &[u32], token_type: TokenType) -> Result<()> {
    const MIN_TOKENS_TO_JUDGE: usize = 64;
    if tokens.len() < MIN_TOKENS_TO_JUDGE {
        return Ok(());
    }
    let max_lower = tokens.iter().step_by(2).copied().max().unwrap_or(0);
    let max_upper = tokens[1..].iter().step_by(2).copied().max().unwrap_or(0);
    // Vocabularies end below 2^19, which bounds the upper half of a token.
    let upper_bound = match token_type {
        TokenType::U16 => 7,
        TokenType::U32 => 0,
    };
    if max_upper <= upper_bound && max_lower > 2 * max_upper {
        let fix = match token_type {
            TokenType::U16 => "set `token_type` to u32, or write them as u16",
            TokenType::U32 => "write them as u16 or u32, since NumPy's usual integers have 64 bits",
        };
        bail!(
            "every second token is at most {max_upper}, so its integers are wider than u{}; {fix}",
            token_type.bits()
        );
    }
    Ok(())
}
