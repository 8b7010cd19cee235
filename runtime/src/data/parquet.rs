//! Parquet. Its rows become JSON Lines in a temporary file, which can be read in any order as a compressed page cannot.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use parquet::basic::{ConvertedType, Type as Physical};
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::Value;

use super::index::Index;
use super::table::Rows;
use crate::{Error, Result};

/// Rows decoded at once, of which each may be a whole book.
const BATCH: usize = 64;

/// The format's mark, and then the start of a page's header or of the footer, so that prose is not taken for it.
pub(super) fn is_parquet(head: &[u8]) -> bool {
    head.starts_with(b"PAR1\x15")
}

/// A row's number, from 1, stands for its line.
pub(super) fn index(path: &Path, file: File) -> Result<Index> {
    let mut rows = guarded(path, || {
        let reader = SerializedFileReader::new(file)?;
        let schema = reader.metadata().file_metadata().schema();
        let columns: Vec<_> = schema.get_fields().iter().filter(|column| is_plain(column)).cloned().collect();
        if columns.is_empty() {
            return Err(ParquetError::General("no column holds strings or numbers".into()));
        }
        let projection = Type::group_type_builder(schema.name()).with_fields(columns).build()?;
        Ok(RowIter::from_file_into(Box::new(reader)).project(Some(projection))?.with_batch_size(BATCH))
    })?;
    let (mut copy, mut line) = (Rows::default(), 0);
    while let Some(row) = guarded(path, || rows.next().transpose())? {
        line += 1;
        copy.push(line, Ok(object(&row)))?;
    }
    copy.finish(path)
}

/// The library panics on some damaged files.
fn guarded<T>(path: &Path, read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    let outcome =
        catch_unwind(AssertUnwindSafe(read)).unwrap_or(Err(ParquetError::General("it is damaged".into())));
    outcome.map_err(|cause| {
        let advice = "it must be whole, and compressed with Snappy, Zstandard or gzip if at all";
        Error::file(path, format!("cannot read this as Parquet ({cause}); {advice}"))
    })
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

fn object(row: &Row) -> Value {
    row.get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect()
}

fn value(field: &Field) -> Value {
    match *field {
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
        Field::Str(ref text) => text.as_str().into(),
        Field::Group(ref row) => object(row),
        Field::ListInternal(ref list) => list.elements().iter().map(value).collect(),
        Field::MapInternal(ref map) => {
            let name = |key: Value| key.as_str().map_or_else(|| key.to_string(), String::from);
            map.entries().iter().map(|(key, field)| (name(value(key)), value(field))).collect()
        }
        // A null. The other kinds are in no plain column.
        _ => Value::Null,
    }
}
