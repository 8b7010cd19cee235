//! A whole table as one JSON object, as pandas' `to_json` writes it: by columns, which is its default, by index, or under
//! `data`.

use serde_json::{Map, Value};

use super::DataOptions;
use super::index::{Index, utf8};
use super::table::Rows;
use crate::base::text::parse_json;
use crate::{Error, Result};

/// It is parsed at once.
const MOST_BYTES: u64 = 256 << 20;

/// The table's rows if the file's one record is a table, and otherwise `index` itself. A row's number stands for its line.
pub(super) fn unfold(index: Index, options: &DataOptions) -> Result<Index> {
    if index.len() > 1 || options.is_old_run() {
        return Ok(index);
    }
    if index.bytes() > MOST_BYTES {
        let cause = "the file is one JSON object of more than 256 MiB; write one record a line, \
                     as `to_json(orient=\"records\", lines=True)` does";
        return Err(Error::file(&index.path, cause));
    }
    let object = utf8(&index.read(0)?.1).ok().and_then(|text| parse_json(text).ok());
    let Some(table) = object.and_then(|object| rows(object, options)) else { return Ok(index) };
    let mut rows = Rows::default();
    (1..).zip(table).try_for_each(|(line, row)| rows.push(line, Ok(row)))?;
    rows.finish(&index.path)
}

fn rows(mut table: Map<String, Value>, options: &DataOptions) -> Option<Vec<Value>> {
    let has_column = |object: &Map<_, _>| object.keys().any(|key: &String| options.holds(key).is_some());
    if !has_column(&table)
        && let Some(Value::Array(rows)) = table.get_mut("data").map(Value::take)
    {
        let Some(names) = table.get("columns").and_then(Value::as_array) else { return Some(rows) };
        let row = |row| match row {
            Value::Array(cells) if cells.len() == names.len() => {
                names.iter().zip(cells).map(|(name, cell)| Some((name.as_str()?, cell))).collect()
            }
            _ => None,
        };
        return rows.into_iter().map(row).collect();
    }
    let first = table.values().next()?.as_object()?;
    if !table.values().all(Value::is_object) || first.contains_key("content") {
        return None;
    }
    if has_column(first) || table.keys().all(|key| key.parse::<i64>().is_ok()) {
        // The two sides of a pair are one record.
        return (!has_column(&table)).then(|| table.into_values().collect());
    }
    let mut rows = Map::new();
    for (name, mut column) in table {
        for (label, cell) in std::mem::take(column.as_object_mut()?) {
            rows.entry(label).or_insert(Value::Null)[&name] = cell;
        }
    }
    Some(rows.into_values().collect())
}
