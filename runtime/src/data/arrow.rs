//! Arrow's streams, which `datasets` saves, and its files.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Float16Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type, UInt8Type, UInt16Type,
    UInt32Type, UInt64Type,
};
use arrow_array::{Array, ArrayRef, RecordBatchReader};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{ArrowError, DataType, Field};
use serde_json::Value;

use super::DataOptions;
use super::index::Index;
use super::table::{Rows, guarded, json_cell};
use crate::{Error, Result};

const FILE: &[u8] = b"ARROW1\0\0";
const STREAM: &[u8] = &[0xff; 4];

pub(super) fn is_arrow(head: &[u8]) -> bool {
    head.starts_with(FILE) || head.starts_with(STREAM)
}

/// A row's number, from 1, stands for its line.
pub(super) fn index(path: &Path, file: File, head: &[u8], options: &DataOptions) -> Result<Index> {
    let refuse = |cause| {
        Error::file(
            path,
            format!("cannot read this as Arrow ({cause}); it must be whole, and not compressed"),
        )
    };
    let open = || -> Result<Box<dyn RecordBatchReader>, ArrowError> {
        Ok(match head.starts_with(FILE) {
            true => Box::new(FileReader::try_new(BufReader::new(file), None)?),
            false => Box::new(StreamReader::try_new(BufReader::new(file), None)?),
        })
    };
    let mut batches = guarded(open).map_err(refuse)?;
    let (schema, mut rows, mut line) = (batches.schema(), Rows::default(), 0);
    let (plain, others): (Vec<_>, Vec<_>) =
        schema.fields().iter().enumerate().partition(|(_, field)| is_plain(field.data_type()));
    others.iter().try_for_each(|(_, field)| rows.pass_over(path, field.name(), options))?;
    while let Some(batch) = guarded(|| batches.next().transpose()).map_err(refuse)? {
        for row in 0..batch.num_rows() {
            let cells =
                plain.iter().map(|&(at, field)| Ok((field.name(), value(field, batch.column(at), row)?)));
            line += 1;
            rows.push(line, cells.collect())?;
        }
    }
    rows.finish(path)
}

/// Whether JSON can hold it.
fn is_plain(kind: &DataType) -> bool {
    use DataType as T;
    match kind {
        T::Null | T::Boolean | T::Utf8 | T::LargeUtf8 | T::Utf8View => true,
        T::List(item) | T::LargeList(item) | T::FixedSizeList(item, _) => is_plain(item.data_type()),
        T::Struct(fields) => fields.iter().all(|field| is_plain(field.data_type())),
        T::Dictionary(_, values) => is_plain(values),
        _ => kind.is_integer() || kind.is_floating(),
    }
}

fn value(field: &Field, array: &dyn Array, row: usize) -> Result<Value, String> {
    use DataType as T;
    let text = |text: &str| match field.extension_type_name() {
        Some("arrow.json") => json_cell(field.name(), text),
        _ => Ok(text.into()),
    };
    let list = |item: &Field, items: ArrayRef| (0..items.len()).map(|at| value(item, &items, at)).collect();
    Ok(match array.data_type() {
        _ if array.is_null(row) => Value::Null,
        T::Boolean => array.as_boolean().value(row).into(),
        T::Int8 => array.as_primitive::<Int8Type>().value(row).into(),
        T::Int16 => array.as_primitive::<Int16Type>().value(row).into(),
        T::Int32 => array.as_primitive::<Int32Type>().value(row).into(),
        T::Int64 => array.as_primitive::<Int64Type>().value(row).into(),
        T::UInt8 => array.as_primitive::<UInt8Type>().value(row).into(),
        T::UInt16 => array.as_primitive::<UInt16Type>().value(row).into(),
        T::UInt32 => array.as_primitive::<UInt32Type>().value(row).into(),
        T::UInt64 => array.as_primitive::<UInt64Type>().value(row).into(),
        T::Float16 => array.as_primitive::<Float16Type>().value(row).to_f32().into(),
        T::Float32 => array.as_primitive::<Float32Type>().value(row).into(),
        T::Float64 => array.as_primitive::<Float64Type>().value(row).into(),
        T::Utf8 => text(array.as_string::<i32>().value(row))?,
        T::LargeUtf8 => text(array.as_string::<i64>().value(row))?,
        T::Utf8View => text(array.as_string_view().value(row))?,
        T::List(item) => return list(item, array.as_list::<i32>().value(row)),
        T::LargeList(item) => return list(item, array.as_list::<i64>().value(row)),
        T::FixedSizeList(item, _) => return list(item, array.as_fixed_size_list().value(row)),
        T::Struct(fields) => {
            let columns = fields.iter().zip(array.as_struct().columns());
            return columns.map(|(field, column)| Ok((field.name(), value(field, column, row)?))).collect();
        }
        T::Dictionary(..) => {
            let one = array.slice(row, 1);
            value(field, one.as_any_dictionary().values(), one.as_any_dictionary().normalized_keys()[0])?
        }
        // The other kinds are in no plain column.
        _ => Value::Null,
    })
}
