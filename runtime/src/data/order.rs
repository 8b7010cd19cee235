//! An epoch's order of documents. Checkpoints rely on these exact orders.

use crate::base::random::Key;

/// A longer order is computed place by place, and takes no memory.
const LONGEST_TABLE: usize = 4096;
const ROUNDS: u64 = 8;

pub(super) enum Order {
    Table(Vec<usize>),
    /// A Feistel network permutes the numbers of `2 * half_bits` bits; applied again to each result that is too
    /// large, it permutes those below `len`.
    Network {
        key: Key,
        len: u64,
        half_bits: u32,
    },
}

impl Order {
    pub(super) fn new(key: Key, len: usize) -> Self {
        match len {
            ..=LONGEST_TABLE => Self::table(key, len),
            _ => Order::Network { key, len: len as u64, half_bits: ((len - 1).ilog2() + 1).div_ceil(2) },
        }
    }

    pub(super) fn table(key: Key, len: usize) -> Self {
        let mut table: Vec<_> = (0..len).collect();
        key.shuffle(&mut table);
        Order::Table(table)
    }

    pub(super) fn get(&self, place: usize) -> usize {
        let (key, len, half_bits) = match *self {
            Order::Table(ref table) => return table[place],
            Order::Network { key, len, half_bits } => (key, len, half_bits),
        };
        let (mask, mut number) = ((1 << half_bits) - 1, place as u64);
        loop {
            let mix = |(left, right), round| (right, left ^ (key.child(round).bits(right) & mask));
            let (left, right) = (0..ROUNDS).fold((number >> half_bits, number & mask), mix);
            number = left << half_bits | right;
            if number < len {
                return number as usize;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_order_has_each_document_once_and_well_mixed() {
        for len in [4097, 8192, 16_384, 16_385, 50_000] {
            let order = Order::new(Key::new(1, "data"), len);
            let mut numbers: Vec<_> = (0..len).map(|place| order.get(place)).collect();
            // Two independent places are a third of the length apart, on average.
            let own =
                numbers.iter().enumerate().map(|(place, number)| place.abs_diff(*number)).sum::<usize>();
            let next = numbers.windows(2).map(|pair| pair[0].abs_diff(pair[1])).sum::<usize>();
            for distance in [own, next] {
                assert!((distance as f64 / (len * len) as f64 - 1.0 / 3.0).abs() <= 0.015, "{len}");
            }
            numbers.sort_unstable();
            assert!(numbers.into_iter().eq(0..len));
        }
    }
}
