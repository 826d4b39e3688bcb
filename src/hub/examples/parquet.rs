//! Reads the rows of a Parquet file.

use candle_core::{Error, Result};
use minijinja::Value;
use parquet::file::reader::SerializedFileReader;
use parquet::record::Field;
use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Gives `take` each row's number, the row as an object, and about how many bytes that has.
pub fn read(file: File, mut take: impl FnMut(usize, Value, usize) -> Result<()>) -> Result<()> {
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::Msg(format!("it is not a readable Parquet file: {cause}"))
    };
    let reader = SerializedFileReader::new(file).map_err(|cause| damaged(&cause))?;
    let mut rows = reader.into_iter();
    for number in 1.. {
        // The crate panics on some damaged pages, and on column types that it does not know.
        let next = catch_unwind(AssertUnwindSafe(|| rows.next()));
        let Some(row) = next.map_err(|_| damaged(&format!("row {number} cannot be decoded")))?
        else {
            break;
        };
        let row = Field::Group(row.map_err(|cause| damaged(&cause))?);
        let mut bytes = 0;
        let object = to_value(&row, &mut bytes);
        take(number, object, bytes)?;
    }
    Ok(())
}

/// Adds the size of the field's texts to `bytes`.
fn to_value(field: &Field, bytes: &mut usize) -> Value {
    *bytes += size_of::<Value>();
    match field {
        Field::Null => ().into(),
        &Field::Bool(value) => value.into(),
        &Field::Byte(value) => value.into(),
        &Field::Short(value) => value.into(),
        &Field::Int(value) => value.into(),
        &Field::Long(value) => value.into(),
        &Field::UByte(value) => value.into(),
        &Field::UShort(value) => value.into(),
        &Field::UInt(value) => value.into(),
        &Field::ULong(value) => value.into(),
        &Field::Float(value) => value.into(),
        &Field::Double(value) => value.into(),
        Field::Str(text) => {
            *bytes += text.len();
            text.as_str().into()
        }
        // Some writers do not mark a column of texts as such.
        Field::Bytes(array) => match array.as_utf8() {
            Ok(text) => to_value(&Field::Str(text.into()), bytes),
            Err(_) => Value::from_bytes(Vec::new()),
        },
        // A column of objects has the keys of all its rows, with null where a row lacks one.
        Field::Group(row) => {
            let fields = row
                .get_column_iter()
                .filter(|(_, field)| **field != Field::Null);
            Value::from_pairs(fields.map(|(key, field)| (key.as_str(), to_value(field, bytes))))
        }
        Field::ListInternal(list) => {
            let items = list.elements().iter().map(|item| to_value(item, bytes));
            Vec::from_iter(items).into()
        }
        Field::MapInternal(map) => {
            let entries = map.entries().iter();
            Value::from_pairs(
                entries.map(|(key, value)| (to_value(key, bytes), to_value(value, bytes))),
            )
        }
        other => other.to_string().into(),
    }
}
