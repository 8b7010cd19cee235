//! What packing needs to know of each surveyed document, kept on disk so that steps are counted without tokenizing.

use super::Document;
use super::entries::{Shared, Spool, temporary};
use crate::Result;

pub(super) struct Shape {
    /// The tokens of its longest example before any cut. A bad record has [`Shape::BAD`].
    pub(super) length: u32,
    pub(super) is_pair: bool,
    /// The places that each piece takes.
    pub(super) pieces: Vec<u32>,
}

impl Shape {
    pub(super) const BAD: Self = Self { length: u32::MAX, is_pair: false, pieces: Vec::new() };

    pub(super) fn of(document: &Document) -> Self {
        Self {
            length: document.length.try_into().unwrap_or(u32::MAX),
            is_pair: document.is_pair,
            pieces: document.pieces.iter().map(|piece| piece.places() as u32).collect(),
        }
    }
}

#[derive(Default)]
pub(super) struct ShapeWriter {
    /// Each shape's first and last byte in `words`.
    ranges: Spool,
    words: Spool,
    len: usize,
}

impl ShapeWriter {
    pub(super) fn push(&mut self, shape: &Shape) -> Result<()> {
        let start = self.words.len;
        self.len += 1;
        self.words.write(bytemuck::cast_slice(&[shape.length, shape.is_pair.into()]))?;
        self.words.write(bytemuck::cast_slice(&shape.pieces))?;
        self.ranges.write(bytemuck::cast_slice(&[start, self.words.len]))
    }

    pub(super) fn finish(self) -> Result<Shapes> {
        Ok(Shapes { ranges: self.ranges.finish()?, words: self.words.finish()?, len: self.len })
    }
}

#[derive(Debug)]
pub(super) struct Shapes {
    ranges: Shared,
    words: Shared,
    pub(super) len: usize,
}

impl Shapes {
    pub(super) fn get(&self, number: usize) -> Result<Shape> {
        let range = self.ranges.read(number as u64 * 16, 16).map_err(temporary)?;
        let [start, end]: [u64; 2] = bytemuck::pod_read_unaligned(&range);
        let bytes = self.words.read(start, (end - start) as usize).map_err(temporary)?;
        let mut words = bytes.as_chunks().0.iter().copied().map(u32::from_ne_bytes);
        Ok(Shape {
            length: words.next().unwrap_or(0),
            is_pair: words.next() == Some(1),
            pieces: words.collect(),
        })
    }
}
