//! Parquet. Its rows become JSON Lines in a temporary file, which can be read in any order as a compressed page cannot.

use std::fs::File;
use std::path::Path;

use parquet::basic::{ConvertedType, Type as Physical};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::Value;

use super::DataOptions;
use super::index::Index;
use super::table::{Rows, guarded, json_cell};
use crate::{Error, Result};

/// Rows decoded at once, of which each may be a whole book.
const BATCH: usize = 64;

/// The format's mark, and then the start of a page's header or of the footer, so that prose is not taken for it.
pub(super) fn is_parquet(head: &[u8]) -> bool {
    head.starts_with(b"PAR1\x15")
}

/// A row's number, from 1, stands for its line.
pub(super) fn index(path: &Path, file: File, options: &DataOptions) -> Result<Index> {
    let refuse = |cause| {
        let advice = "it must be whole, and compressed with Snappy, Zstandard or gzip if at all";
        Error::file(path, format!("cannot read this as Parquet ({cause}); {advice}"))
    };
    let reader = guarded(|| SerializedFileReader::new(file)).map_err(refuse)?;
    let whole = reader.metadata().file_metadata().schema();
    let (plain, others): (Vec<_>, Vec<_>) =
        whole.get_fields().iter().cloned().partition(|column| is_plain(column));
    let (mut copy, mut line) = (Rows::default(), 0);
    others.iter().try_for_each(|column| copy.pass_over(path, column.name(), options))?;
    if plain.is_empty() {
        return Err(Error::file(path, "no column holds strings or numbers"));
    }
    let schema =
        guarded(|| Type::group_type_builder(whole.name()).with_fields(plain).build()).map_err(refuse)?;
    let rows = guarded(|| RowIter::from_file_into(Box::new(reader)).project(Some(schema.clone())));
    let mut rows = rows.map_err(refuse)?.with_batch_size(BATCH);
    while let Some(row) = guarded(|| rows.next().transpose()).map_err(refuse)? {
        line += 1;
        copy.push(line, object(&row, Some(&schema).filter(|_| !options.is_old_run())))?;
    }
    copy.finish(path)
}

/// Whether JSON can hold the column. Images, dates and their like are never read.
fn is_plain(column: &Type) -> bool {
    use ConvertedType as C;
    if column.is_group() {
        return column.get_fields().iter().all(|field| is_plain(field));
    }
    let integers =
        [C::NONE, C::INT_8, C::INT_16, C::INT_32, C::INT_64, C::UINT_8, C::UINT_16, C::UINT_32, C::UINT_64];
    let meaning = column.get_basic_info().converted_type();
    match column.get_physical_type() {
        Physical::BOOLEAN | Physical::FLOAT | Physical::DOUBLE => true,
        Physical::INT32 | Physical::INT64 => integers.contains(&meaning),
        Physical::BYTE_ARRAY => [C::UTF8, C::ENUM, C::JSON].contains(&meaning),
        Physical::INT96 | Physical::FIXED_LEN_BYTE_ARRAY => false,
    }
}

fn child(kind: Option<&Type>, at: usize) -> Option<&Type> {
    kind.filter(|kind| kind.is_group())?.get_fields().get(at).map(AsRef::as_ref)
}

/// The type of a list's elements. Old writers leave out the inner of the two groups around it, or both.
fn element(list: Option<&Type>) -> Option<&Type> {
    if list?.get_basic_info().converted_type() != ConvertedType::LIST {
        return list;
    }
    let repeated = child(list, 0)?;
    let is_wrapper = repeated.is_group()
        && repeated.get_fields().len() == 1
        && repeated.name() != "array"
        && !repeated.name().ends_with("_tuple");
    if is_wrapper { child(Some(repeated), 0) } else { Some(repeated) }
}

/// Without its type, JSON stays the text that it is stored as.
fn object(row: &Row, kind: Option<&Type>) -> Result<Value, String> {
    let columns = row.get_column_iter().enumerate();
    columns.map(|(at, (name, field))| Ok((name, value(field, child(kind, at))?))).collect()
}

fn value(field: &Field, kind: Option<&Type>) -> Result<Value, String> {
    Ok(match *field {
        Field::Bool(x) => x.into(),
        Field::Byte(x) => x.into(),
        Field::Short(x) => x.into(),
        Field::Int(x) => x.into(),
        Field::Long(x) => x.into(),
        Field::UByte(x) => x.into(),
        Field::UShort(x) => x.into(),
        Field::UInt(x) => x.into(),
        Field::ULong(x) => x.into(),
        Field::Float(x) => x.into(),
        Field::Double(x) => x.into(),
        Field::Str(ref text) => match kind {
            Some(kind) if kind.get_basic_info().converted_type() == ConvertedType::JSON => {
                json_cell(kind.name(), text)?
            }
            _ => text.as_str().into(),
        },
        Field::Group(ref row) => object(row, kind)?,
        Field::ListInternal(ref list) => {
            return list.elements().iter().map(|field| value(field, element(kind))).collect();
        }
        Field::MapInternal(ref map) => {
            let name = |key: Value| key.as_str().map_or_else(|| key.to_string(), String::from);
            let entry = |(key, field): &(Field, Field)| {
                Ok((name(value(key, None)?), value(field, child(child(kind, 0), 1))?))
            };
            return map.entries().iter().map(entry).collect();
        }
        // A null. The other kinds are in no plain column.
        _ => Value::Null,
    })
}
