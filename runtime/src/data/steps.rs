//! Counts a run's steps from the lengths that the survey noted, by the same cursor that will fill them.

use super::cursor::{Cursor, Item, Piece};
use super::position::Place;
use super::{DataCounts, DataPosition, Dataset};
use crate::Result;
use crate::base::rows::RowFitter;

/// A count stops after this many examples, and the rest of the run is taken to go on as it began.
const MOST_COUNTED: u64 = 20_000_000;
/// An estimate packs at least this many of the sample's examples.
const LEAST_PACKED: usize = 1 << 16;

/// The length of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Steps {
    pub count: u64,
    /// It is an estimate if the survey is one, or if the run has more than 20 million examples.
    pub is_exact: bool,
}

impl Steps {
    pub fn exactly(count: u64) -> Self {
        Self { count, is_exact: true }
    }

    /// With the steps that came before these.
    pub fn after(self, done: u64) -> Self {
        Self { count: self.count + done, ..self }
    }
}

/// Stands for an example of this many places.
impl Piece for u32 {
    const AHEAD: usize = 8192;

    fn places(&self) -> usize {
        *self as usize
    }

    fn read(data: &Dataset, part: usize, number: usize) -> Result<Item<Self>> {
        let shape = data.findings.parts[part].shapes.get(number)?;
        Ok(Item {
            pieces: shape.pieces,
            is_pair: shape.is_pair,
            counts: DataCounts::default(),
            skipped: None,
        })
    }
}

impl Dataset {
    /// How many batches the epochs or the tokens make, or `None` if neither is set. Nothing is tokenized.
    pub fn steps(&self) -> Result<Option<Steps>> {
        self.count_steps(self.clone().cursor(None)?)
    }

    /// As [`Self::steps`], for the batches that follow `position`.
    pub fn steps_after(&self, position: &DataPosition) -> Result<Option<Steps>> {
        self.count_steps(self.clone().cursor(Some(position))?)
    }

    fn count_steps(&self, mut cursor: Cursor<u32>) -> Result<Option<Steps>> {
        let data = cursor.data.clone();
        if let Some(at) = data.findings.parts.iter().position(|part| part.total().examples == 0) {
            return Err(data.nothing_to_train(at));
        }
        let Some(before) = data.tokens_left(&cursor.position()) else { return Ok(None) };
        if !self.survey().is_exact {
            return Ok(Some(Steps {
                count: (before * data.steps_per_token()?).ceil() as u64,
                is_exact: false,
            }));
        }
        let (mut count, mut examples, mut tokens) = (0, 0, 0.0);
        while let Some(step) = cursor.step()? {
            if examples >= MOST_COUNTED {
                return Ok(Some(Steps {
                    count: (count as f64 * before / tokens).ceil() as u64,
                    is_exact: false,
                }));
            }
            (count, examples) = (count + 1, examples + step.pieces.len() as u64);
            tokens += step.pieces.into_iter().map(f64::from).sum::<f64>();
        }
        Ok(Some(Steps { count, is_exact: true }))
    }

    /// About how many the run has yet to take.
    fn tokens_left(&self, at: &DataPosition) -> Option<f64> {
        let taken: u64 = at.places().map(|place| place.tokens).sum();
        let by_tokens = self.options.tokens.map(|tokens| tokens.saturating_sub(taken) as f64);
        let by_epochs =
            self.options.epochs.zip(at.places().next()).map(|(epochs, Place { epoch, document, .. })| {
                let done = epoch as f64 + document as f64 / self.parts[0].len as f64;
                (epochs as f64 - done).max(0.0) * self.survey().tokens as f64
            });
        by_tokens.into_iter().chain(by_epochs).reduce(f64::min)
    }

    /// From packing each part's sample, over and over.
    fn steps_per_token(&self) -> Result<f64> {
        let (seq, rows) = (self.limits.seq, self.limits.rows);
        let (mut steps_per_token, mut weights) = (0.0, 0.0);
        for (part, found) in self.parts.iter().zip(&self.findings.parts) {
            let shapes: Vec<_> =
                (0..found.shapes.len).map(|at| found.shapes.get(at)).collect::<Result<_>>()?;
            let pieces = shapes.iter().flat_map(|shape| {
                shape.pieces.iter().enumerate().map(|(at, piece)| (piece.places(), shape.is_pair && at > 0))
            });
            let (mut fitter, mut steps, mut tokens) = (RowFitter::new(seq), 0.0, 0.0);
            for (packed, (places, follows_its_pair)) in pieces.cycle().enumerate() {
                if fitter.rows() >= rows && !fitter.fits_open_row(places) && !follows_its_pair {
                    (fitter, steps) = (RowFitter::new(seq), steps + 1.0);
                    if packed >= LEAST_PACKED {
                        break;
                    }
                }
                fitter.place(places);
                tokens += places as f64;
            }
            let weight = part.weight.unwrap_or(1.0);
            (steps_per_token, weights) = (steps_per_token + weight * steps / tokens, weights + weight);
        }
        Ok(steps_per_token / weights)
    }
}
