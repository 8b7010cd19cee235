//! Takes a data set's examples in order and fills steps with them. In a blend, the next example comes from the part
//! that is furthest behind its share of the tokens, so the parts' places are all the state there is.

use std::collections::VecDeque;

use rayon::prelude::*;

use super::index::Format;
use super::order::Order;
use super::position::Place;
use super::survey::SKIP_ADVICE;
use super::{BadRecord, DataCounts, DataPosition, Dataset, Limits};
use crate::base::random::Key;
use crate::base::rows::RowFitter;
use crate::{Error, Example, Result};

/// Unless told to, a run passes over no more bad records than a tenth of each stretch of this many.
const STRETCH: usize = 1000;

/// An example, or what stands for one while steps are only counted.
pub(super) trait Piece: Clone + Send {
    /// How many documents are read at once, on all cores.
    const AHEAD: usize;

    fn places(&self) -> usize;

    /// Document `number` of the data's part `part`.
    fn read(data: &Dataset, part: usize, number: usize) -> Result<Item<Self>>;
}

/// What filling a step needs of a document.
pub(super) struct Item<P> {
    pub(super) pieces: Vec<P>,
    pub(super) is_pair: bool,
    pub(super) counts: DataCounts,
    pub(super) skipped: Option<BadRecord>,
}

impl Piece for Example {
    const AHEAD: usize = 64;

    fn places(&self) -> usize {
        Example::places(self)
    }

    fn read(data: &Dataset, part: usize, number: usize) -> Result<Item<Self>> {
        let (document, skipped) = match data.read(&data.parts[part], number)? {
            Ok(document) => (document, None),
            Err(bad) if data.options.skip_bad_records || !data.survey().is_exact => {
                (bad.document(), Some(bad))
            }
            Err(bad) => return Err(bad.error_with(format!("To go on, {SKIP_ADVICE}"))),
        };
        Ok(Item { pieces: document.pieces, is_pair: document.is_pair, counts: document.counts, skipped })
    }
}

/// One step.
pub(super) struct Filled<P> {
    pub(super) pieces: Vec<P>,
    pub(super) counts: DataCounts,
    pub(super) skipped: Vec<BadRecord>,
}

pub(super) struct Cursor<P> {
    pub(super) data: Dataset,
    start: DataPosition,
    readers: Vec<Reader<P>>,
}

/// Of one part.
struct Reader<P> {
    at: Place,
    order: Option<Order>,
    /// The documents from `at` on that have been read. An error waits for its turn.
    ahead: VecDeque<Result<Item<P>>>,
    /// Documents in a row that had no example.
    empty: usize,
    /// The bad records of this stretch.
    bad: usize,
}

impl<P: Piece> Cursor<P> {
    pub(super) fn new(data: Dataset, start: DataPosition) -> Self {
        let reader = |at| Reader { at, order: None, ahead: VecDeque::new(), empty: 0, bad: 0 };
        Self { data, readers: start.places().map(reader).collect(), start }
    }

    /// Where the next step starts.
    pub(super) fn position(&self) -> DataPosition {
        self.start.with_places(self.readers.iter().map(|reader| reader.at))
    }

    /// Takes examples until one finds no room. A step runs on into the next epoch, unless it already holds
    /// the whole of this one: a second copy of the data would add cost and no information.
    pub(super) fn step(&mut self) -> Result<Option<Filled<P>>> {
        let (Limits { seq, rows, .. }, options) = (self.data.limits, &self.data.options);
        let taken = self.readers.iter().map(|reader| reader.at.tokens).sum::<u64>();
        if options.tokens.is_some_and(|tokens| taken >= tokens) {
            return Ok(None);
        }
        let mut fitter = RowFitter::new(seq);
        let mut step = Filled { pieces: Vec::new(), counts: DataCounts::default(), skipped: Vec::new() };
        let mut holds_whole_epoch = (self.readers[0].at.document, self.readers[0].at.piece) == (0, 0);

        while options.epochs.is_none_or(|epochs| self.readers[0].at.epoch < epochs) {
            let progress = |&number: &usize| {
                self.readers[number].at.tokens as f64 / self.data.parts[number].weight.unwrap_or(1.0)
            };
            let number =
                (0..self.readers.len()).min_by(|a, b| progress(a).total_cmp(&progress(b))).unwrap_or(0);
            let (reader, part) = (&mut self.readers[number], &self.data.parts[number]);
            if reader.ahead.is_empty() {
                reader.read(&self.data, number, self.start.version);
            }
            let mut document = reader.ahead.pop_front().expect("a place is before its epoch's end")?;
            let piece = document.pieces.get(reader.at.piece);
            if piece.is_some_and(|piece| fitter.rows() >= rows && !fitter.fits_open_row(piece.places())) {
                reader.ahead.push_front(Ok(document));
                break;
            }
            if reader.at.piece == 0 {
                step.counts += document.counts;
            }
            if let Some(bad) = document.skipped.take() {
                reader.bad += 1;
                if reader.bad > STRETCH / 10 && !options.skip_bad_records {
                    let more =
                        format!("More than a tenth of the last {STRETCH} records were bad; {SKIP_ADVICE}");
                    return Err(bad.error_with(more));
                }
                step.skipped.push(bad);
            }
            reader.empty = if document.pieces.is_empty() { reader.empty + 1 } else { 0 };
            // A pair stays together, even if that takes one more row.
            let taken = if document.is_pair { 2 } else { 1 };
            for piece in document.pieces.iter().skip(reader.at.piece).take(taken) {
                fitter.place(piece.places());
                step.pieces.push(piece.clone());
                reader.at.tokens += piece.places() as u64;
                reader.at.piece += 1;
            }
            if reader.at.piece < document.pieces.len() {
                reader.ahead.push_front(Ok(document));
                continue;
            }
            (reader.at.document, reader.at.piece) = (reader.at.document + 1, 0);
            if reader.at.document.is_multiple_of(STRETCH) {
                reader.bad = 0;
            }
            if reader.at.document == part.len {
                (reader.at.epoch, reader.at.document) = (reader.at.epoch + 1, 0);
                (reader.order, reader.bad) = (None, 0);
                if reader.empty >= part.len {
                    return Err(self.data.nothing_to_train(number));
                }
                if holds_whole_epoch && self.readers.len() == 1 {
                    break;
                }
                holds_whole_epoch = true;
            }
        }
        Ok((!step.pieces.is_empty()).then_some(step))
    }
}

impl<P: Piece> Reader<P> {
    /// `number` is the part's, in its blend.
    fn read(&mut self, data: &Dataset, number: usize, version: u32) {
        let part = &data.parts[number];
        let name = if number == 0 { "data".into() } else { format!("data {number}") };
        let key = data.options.shuffle.map(|seed| Key::new(seed, &name).child(self.at.epoch));
        if self.order.is_none() {
            self.order = key.map(|key| if version == 0 { Order::table } else { Order::new }(key, part.len));
        }
        let order = self.order.as_ref();
        let read = |place| {
            let own = order.map_or(place, |order| order.get(place));
            let mut document = P::read(data, number, own)?;
            if let Some(key) = key.filter(|_| part.find(own).0.format == Format::Text) {
                key.child(own as u64).shuffle(&mut document.pieces);
            }
            Ok(document)
        };
        let end = part.len.min(self.at.document + (P::AHEAD / data.parts.len()).max(4));
        self.ahead = (self.at.document..end).into_par_iter().with_min_len(P::AHEAD / 64).map(read).collect();
    }
}

impl Dataset {
    /// The error of a part that has no example.
    pub(super) fn nothing_to_train(&self, part: usize) -> Error {
        let (counts, seq) = (self.findings.parts[part].total().counts, self.limits.seq);
        let causes = [
            (counts.too_long, format!("is too long for seq = {seq} (raise --seq)")),
            (counts.untrained.min(counts.cut), format!("has lost its targets by the cut to seq = {seq}")),
            (counts.untrained.saturating_sub(counts.cut), "has every target masked".into()),
            (counts.empty, "has fewer than two tokens".into()),
            (counts.skipped, "is bad".into()),
        ];
        let causes: Vec<_> = causes.into_iter().filter(|cause| cause.0 > 0).map(|cause| cause.1).collect();
        let cause = format!("every example {}, so there is nothing to train on", causes.join(" or "));
        Error::file(self.parts[part].path(), cause)
    }
}
