//! The filter `tojson`. It must match Python's `json.dumps` exactly, since spaces become tokens.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

/// These limits keep a template from exhausting the memory or the stack.
const MAX_INDENT: usize = 64;
const MAX_DEPTH: usize = 200;

pub fn template_error(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

pub fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    Style::from_options(&options)?.write(value, 0)
}

/// The text that `json.dumps` gives with its default separators.
pub fn dumps(value: &Value) -> Result<String, Error> {
    to_json(value, std::iter::empty::<(String, Value)>().collect())
}

struct Style {
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
    ensure_ascii: bool,
}

impl Style {
    fn from_options(options: &Kwargs) -> Result<Self, Error> {
        let indent: Option<usize> = options.get("indent")?;
        let separators: Option<Vec<String>> = options.get("separators")?;
        let (item_separator, key_separator) = match separators.as_deref() {
            Some([item, key]) => (item.as_str(), key.as_str()),
            Some(_) => return Err(template_error("tojson takes two separators")),
            None if indent.is_some() => (",", ": "),
            None => (", ", ": "),
        };
        let sort_keys: Option<bool> = options.get("sort_keys")?;
        let ensure_ascii: Option<bool> = options.get("ensure_ascii")?;
        options.assert_all_used()?;
        Ok(Self {
            indent: indent.map(|indent| indent.min(MAX_INDENT)),
            item_separator: item_separator.into(),
            key_separator: key_separator.into(),
            sort_keys: sort_keys.unwrap_or(false),
            ensure_ascii: ensure_ascii.unwrap_or(false),
        })
    }

    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        match value.kind() {
            ValueKind::Map if depth < MAX_DEPTH => self.object(value, depth),
            ValueKind::Seq | ValueKind::Iterable if depth < MAX_DEPTH => self.array(value, depth),
            ValueKind::String => self.string(value),
            ValueKind::Number if !value.is_integer() => Ok(float(f64::try_from(value.clone())?)),
            ValueKind::None | ValueKind::Bool | ValueKind::Number => {
                serde_json::to_string(value).map_err(template_error)
            }
            kind => Err(template_error(format!(
                "tojson cannot write a value that is {kind}"
            ))),
        }
    }

    fn object(&self, object: &Value, depth: usize) -> Result<String, Error> {
        let mut keys: Vec<Value> = object.try_iter()?.collect();
        if self.sort_keys {
            keys.sort();
        }
        let mut items = Vec::new();
        for key in &keys {
            let name = self.string(key)?;
            let value = self.write(&object.get_item(key)?, depth + 1)?;
            items.push(format!("{name}{}{value}", self.key_separator));
        }
        Ok(format!("{{{}}}", self.join(&items, depth)))
    }

    fn array(&self, array: &Value, depth: usize) -> Result<String, Error> {
        let mut items = Vec::new();
        for item in array.try_iter()? {
            items.push(self.write(&item, depth + 1)?);
        }
        Ok(format!("[{}]", self.join(&items, depth)))
    }

    /// The text between the brackets of an object or an array that lies at `depth`.
    fn join(&self, items: &[String], depth: usize) -> String {
        if items.is_empty() {
            return String::new();
        }
        let inner_break = self.line_break(depth + 1);
        let outer_break = self.line_break(depth);
        let joined = items.join(&format!("{}{inner_break}", self.item_separator));
        format!("{inner_break}{joined}{outer_break}")
    }

    fn line_break(&self, depth: usize) -> String {
        match self.indent {
            Some(indent) => format!("\n{}", " ".repeat(indent * depth)),
            None => String::new(),
        }
    }

    fn string(&self, value: &Value) -> Result<String, Error> {
        let quoted = serde_json::to_string(&value.to_string()).map_err(template_error)?;
        if !self.ensure_ascii {
            return Ok(quoted);
        }
        let mut escaped = String::new();
        for unit in quoted.encode_utf16() {
            if unit < 0x7f {
                escaped.push(char::from(unit as u8));
            } else {
                escaped += &format!("\\u{unit:04x}");
            }
        }
        Ok(escaped)
    }
}

/// Python writes an exponent with a sign and at least two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    if let Some((digits, exponent)) = text.split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return format!("{digits}e{exponent:+03}");
    }
    text
}
