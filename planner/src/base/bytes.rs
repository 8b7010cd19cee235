//! Size arithmetic. It saturates and never wraps, so an absurd model fails the check for fit.

use shardwright_plan::ALIGNMENT;

pub fn align(bytes: u64) -> u64 {
    bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX)
}

/// Hands out aligned ranges, one after another.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bump {
    end: u64,
}

impl Bump {
    pub fn take(&mut self, bytes: u64) -> u64 {
        let start = self.end;
        self.end = align(start.saturating_add(bytes));
        start
    }

    pub fn end(&self) -> u64 {
        self.end
    }
}

/// Such as `23.45 GiB`.
pub fn human(bytes: u64) -> String {
    match [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => format!("{:.2} {unit}", bytes as f64 / (1u64 << shift) as f64),
        None => format!("{bytes} bytes"),
    }
}

pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
