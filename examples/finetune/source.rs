//! The files of a pretrained model: in a folder, or fetched from the Hugging Face hub.

use crate::hub::Hub;
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use tokenizers::Tokenizer;
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

const INDEX: &str = "model.safetensors.index.json";

/// Files that an export takes along, if the model has them.
const COMPANIONS: [&str; 8] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "generation_config.json",
    "added_tokens.json",
    "chat_template.jinja",
];

pub struct Source {
    pub folder: PathBuf,
}

impl Source {
    pub fn find(name_or_dir: &str) -> Result<Self> {
        let path = Path::new(name_or_dir);
        if path.is_dir() {
            return Ok(Self { folder: path.into() });
        }
        let is_word = |word: &str| {
            word.starts_with(char::is_alphanumeric)
                && word.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
        };
        ensure!(
            !path.exists() && name_or_dir.split('/').count() <= 2 && name_or_dir.split('/').all(is_word),
            "--model {name_or_dir:?} is neither a folder nor a name on the hub; give the folder that holds config.json"
        );
        Self::fetch(name_or_dir).with_context(|| {
            format!("--model {name_or_dir} is not a folder, and cannot be fetched from the hub")
        })
    }

    fn fetch(name: &str) -> Result<Self> {
        let repo = Hub::new(name)?;
        let folder = repo.get("config.json")?.parent().context("the hub's cache has no folder")?.into();
        let source = Self { folder };
        // Before the large download.
        super::family::Family::from_config(&source.config()?)?;
        // A model has only some of these, and `tokenizer` says so if that one is lacking.
        COMPANIONS.iter().for_each(|file| drop(repo.get(file)));
        if let Err(error) = repo.get("model.safetensors") {
            let index = read_json(&repo.get(INDEX).map_err(|_| error)?)?;
            let shards = index["weight_map"].as_object().into_iter().flat_map(|places| places.values());
            for shard in shards.filter_map(Value::as_str).collect::<BTreeSet<_>>() {
                ensure!(
                    !shard.contains(['/', '\\']),
                    "{INDEX} names {shard:?}, which is outside the model's folder"
                );
                repo.get(shard)?;
            }
        }
        Ok(source)
    }

    pub fn config(&self) -> Result<Value> {
        read_json(&self.folder.join("config.json"))
    }

    /// From `tokenizer.json`, or else from the two files of GPT-2's original format.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let [whole, vocabulary, merges] =
            ["tokenizer.json", "vocab.json", "merges.txt"].map(|file| self.folder.join(file));
        let unusable = |cause| anyhow!("the tokenizer in {} is not usable: {cause}", self.folder.display());
        if !whole.exists() && vocabulary.exists() {
            let model = BPE::from_file(&vocabulary.to_string_lossy(), &merges.to_string_lossy()).build();
            let (mut tokenizer, bytes) =
                (Tokenizer::new(model.map_err(unusable)?), ByteLevel::new(false, true, true));
            tokenizer.with_pre_tokenizer(Some(bytes)).with_decoder(Some(bytes));
            return Ok(tokenizer);
        }
        let mut tokenizer = Tokenizer::from_bytes(read_text(&whole)?).map_err(unusable)?;
        // Either would change the text in silence.
        tokenizer.with_padding(None).with_truncation(None).map_err(unusable)?;
        Ok(tokenizer)
    }

    /// Finds out before training whether the export can go to `out`.
    pub fn prepare_export(&self, out: &Path) -> Result<()> {
        fs::create_dir_all(out).with_context(|| format!("cannot make the --out folder {}", out.display()))?;
        ensure!(
            out.canonicalize()? != self.folder.canonicalize()?,
            "--out would overwrite the --model; name another folder"
        );
        for file in COMPANIONS.into_iter().chain(["config.json", "model.safetensors", INDEX]) {
            // Writing through a link could overwrite the pretrained model, and a leftover would be loaded with this one.
            let is_written =
                file == "model.safetensors" || (file != INDEX && self.folder.join(file).exists());
            let path = out.join(file);
            ensure!(
                !path.is_symlink() && (is_written || !path.exists()),
                "{} is a link, or of another model; use an empty --out folder",
                path.display()
            );
        }
        tempfile::tempfile_in(out)
            .map(drop)
            .with_context(|| format!("cannot write to --out {}", out.display()))
    }

    /// Writes all but the weights.
    pub fn export_companions(&self, out: &Path) -> Result<()> {
        let write = |file: &str, text: String| {
            fs::write(out.join(file), text)
                .with_context(|| format!("cannot write {file} to --out {}", out.display()))
        };
        let mut config = self.config()?;
        // transformers would otherwise round the f32 weights to the original's dtype.
        for key in ["dtype", "torch_dtype"] {
            if let Some(dtype) = config.get_mut(key) {
                *dtype = "float32".into();
            }
        }
        write("config.json", format!("{config:#}\n"))?;
        let mut present = COMPANIONS.into_iter().filter(|file| self.folder.join(file).exists());
        present.try_for_each(|file| write(file, read_text(&self.folder.join(file))?))
    }
}

fn read_text(path: &Path) -> Result<String> {
    let read = || decode(&fs::read(path)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&read_text(path)?).with_context(|| format!("{} is not valid JSON", path.display()))
}

/// Text as editors save it: UTF-8, or UTF-16 with a byte-order mark, and with any line ending.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => Ok(String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>())?),
        _ => bail!("its length is odd"),
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => {
            std::str::from_utf8(rest).map(String::from).map_err(Into::into)
        }
    };
    Ok(text
        .context("it is neither UTF-8 nor UTF-16; save it as UTF-8")?
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}
