//! The fastest layouts that have been played so far, and what they rule out.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::refine::Fitting;
use super::space::Point;
use crate::cost::time::StepTime;

pub type Played = (Arc<Fitting>, StepTime);

pub struct Leaders {
    top: usize,
    by_mesh: BTreeMap<[u32; 5], Played>,
    /// The time of the last of the `top` meshes.
    last: f64,
}

/// Times are positive, so their bits are in their order.
fn order((fitting, step): &Played) -> (u64, Point) {
    (step.seconds.to_bits(), Point::of(&fitting.layout))
}

impl Leaders {
    pub fn new(top: usize) -> Self {
        Leaders { top, by_mesh: BTreeMap::new(), last: f64::INFINITY }
    }

    pub fn add(&mut self, played: Played) {
        let mesh = order(&played).1.mesh();
        if self.by_mesh.get(&mesh).is_none_or(|known| order(&played) < order(known)) {
            self.by_mesh.insert(mesh, played);
            let mut all = Vec::from_iter(self.by_mesh.values().map(|(_, step)| step.seconds));
            all.sort_by(f64::total_cmp);
            self.last = all.get(self.top - 1).copied().unwrap_or(f64::INFINITY);
        }
    }

    /// Whether a layout that takes at least so long could be among them.
    pub fn admit(&self, point: Point, seconds: f64) -> bool {
        seconds <= self.last
            && self.by_mesh.get(&point.mesh()).is_none_or(|(_, step)| seconds <= step.seconds)
    }

    /// The fastest of each mesh, in order.
    pub fn ranked(self) -> Vec<Played> {
        let mut all = Vec::from_iter(self.by_mesh.into_values());
        all.sort_by_key(order);
        all.truncate(self.top);
        all
    }
}
