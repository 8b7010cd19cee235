//! Which of the ranks that hold a matrix orthogonalise it for Muon.

use shardwright_plan::{Group, Span};

/// Each of them needs room for every other's matrix while it travels.
const MOST: u32 = 8;

/// The holders' digits, in two parts. Ranks that differ in the first take the same matrix of different layers, and
/// those that differ only in the second repeat each other's work. Neighbours come first, since they share a node.
pub fn split(holders: impl IntoIterator<Item = Span>) -> [Group; 2] {
    let (mut owners, mut others, mut count) = (Vec::new(), Vec::new(), 1);
    for span in Group::of(holders).0 {
        let size = (1..=MOST / count).rfind(|&size| span.size.is_multiple_of(size)).unwrap_or(1);
        let (slow, fast) = span.factor(size);
        owners.push(fast);
        others.push(slow);
        count *= size;
    }
    [owners, others].map(Group::of)
}
