//! Ranks as coordinates. A rank's number counts `tp` fastest, then `cp`, `dp` and `pp`, so that the busier an axis
//! is, the closer its ranks lie. Any axis, part of one or run of several is then a `Span` of that number.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The sizes of the mesh's axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mesh {
    pub tp: u32,
    pub cp: u32,
    pub dp: u32,
    pub pp: u32,
}

/// Far above any cluster, and low enough that products of two sizes cannot wrap.
pub const MAX_RANKS: u64 = 1 << 20;

/// All but `ranks` are for a mesh of at most `MAX_RANKS`.
impl Mesh {
    pub const SINGLE: Mesh = Mesh { tp: 1, cp: 1, dp: 1, pp: 1 };

    pub fn ranks(&self) -> u64 {
        [self.tp, self.cp, self.dp, self.pp]
            .into_iter()
            .fold(1, |ranks, size| ranks.saturating_mul(size.into()))
    }

    pub fn tensor(&self) -> Span {
        Span::new(1, self.tp)
    }

    pub fn context(&self) -> Span {
        Span::new(self.tp, self.cp)
    }

    pub fn data(&self) -> Span {
        Span::new(self.tp * self.cp, self.dp)
    }

    /// A rank's index in it is its stage.
    pub fn pipeline(&self) -> Span {
        Span::new(self.stage_ranks(), self.pp)
    }

    pub fn world(&self) -> Span {
        Span::new(1, self.stage_ranks() * self.pp)
    }

    pub fn stage_ranks(&self) -> u32 {
        self.tp * self.cp * self.dp
    }

    /// The axes along which a group's members differ, such as `tp+dp`.
    pub fn axes(&self, group: &Group) -> String {
        let axes =
            [("tp", self.tensor()), ("cp", self.context()), ("dp", self.data()), ("pp", self.pipeline())];
        let crossed = axes.into_iter().filter(|(_, axis)| group.0.iter().any(|span| span.meets(*axis)));
        crossed.map(|(name, _)| name).collect::<Vec<_>>().join("+")
    }
}

/// The `size` ranks, `stride` apart, that differ from a rank in one digit of its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Span {
    pub stride: u32,
    pub size: u32,
}

impl Span {
    /// Each rank by itself.
    pub const ONE: Span = Span { stride: 1, size: 1 };

    pub fn new(stride: u32, size: u32) -> Self {
        if size == 1 { Span::ONE } else { Span { stride, size } }
    }

    pub fn is_one(&self) -> bool {
        self.size == 1
    }

    /// The digit.
    pub fn index(self, rank: u32) -> u32 {
        rank / self.stride % self.size
    }

    /// Its slow and its fast part, where the fast one has `inner` ranks.
    pub fn factor(self, inner: u32) -> (Span, Span) {
        (Span::new(self.stride * inner, self.size / inner), Span::new(self.stride, inner))
    }

    /// Just past the digit: the stride of the next one.
    pub fn end(self) -> u64 {
        u64::from(self.stride) * u64::from(self.size)
    }

    pub fn meets(self, other: Span) -> bool {
        let below = |a: Span, b: Span| u64::from(a.stride) < b.end();
        !self.is_one() && !other.is_one() && below(self, other) && below(other, self)
    }
}

impl Default for Span {
    fn default() -> Self {
        Span::ONE
    }
}

/// The ranks that differ from a rank only in some digits, the fastest first. Members are indexed in order of rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Group(pub Vec<Span>);

impl Group {
    /// Neighbouring spans are merged, so that equal sets of ranks are equal groups.
    pub fn of(spans: impl IntoIterator<Item = Span>) -> Self {
        let mut spans: Vec<_> = spans.into_iter().filter(|span| !span.is_one()).collect();
        spans.sort();
        spans.dedup_by(|slow, fast| {
            let adjoins = fast.end() == u64::from(slow.stride);
            fast.size *= if adjoins { slow.size } else { 1 };
            adjoins
        });
        Group(spans)
    }

    pub fn size(&self) -> u32 {
        self.0.iter().fold(1, |size, span| size.saturating_mul(span.size))
    }

    pub fn index(&self, rank: u32) -> u32 {
        self.0.iter().rev().fold(0, |index, span| index * span.size + span.index(rank))
    }

    /// The group of `rank`, which is among them.
    pub fn members(&self, rank: u32) -> Vec<u32> {
        let first = self.0.iter().fold(rank, |first, span| first - span.index(rank) * span.stride);
        self.0.iter().fold(vec![first], |faster, span| {
            (0..span.size).flat_map(|at| faster.iter().map(move |rank| rank + at * span.stride)).collect()
        })
    }
}

impl From<Span> for Group {
    fn from(span: Span) -> Self {
        Group::of([span])
    }
}

/// Such as `4@2`: four ranks, two apart.
impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spans: Vec<_> = self.0.iter().map(|span| format!("{}@{}", span.size, span.stride)).collect();
        f.write_str(&spans.join("x"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESH: Mesh = Mesh { tp: 2, cp: 3, dp: 2, pp: 4 };

    #[test]
    fn a_group_lists_its_members_in_order() {
        let group = Group::of([MESH.data(), MESH.tensor()]);
        assert_eq!((group.members(21), group.index(21)), (vec![14, 15, 20, 21], 3));
        assert_eq!(MESH.axes(&group), "tp+dp");
        assert_eq!(Group::of([MESH.data(), Span::ONE, MESH.context()]), Span::new(2, 6).into());
    }

    #[test]
    fn the_first_and_the_last_stage_are_a_span() {
        let ends = Group::from(Span::new(3 * MESH.stage_ranks(), 2));
        assert_eq!([5, 41].map(|rank| ends.members(rank)), [[5, 41], [5, 41]]);
        assert_eq!(MESH.axes(&ends), "pp");
    }
}
