//! What all parts use.

pub mod limits;
pub mod refusal;

use ring::rand::{SystemRandom, generate};

pub fn random() -> u128 {
    u128::from_le_bytes(generate(&SystemRandom::new()).expect("the system has random numbers").expose())
}

pub fn now() -> i64 {
    chrono::Utc::now().timestamp()
}
