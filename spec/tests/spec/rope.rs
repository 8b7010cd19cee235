//! Rotary frequencies against `LlamaRotaryEmbedding` of transformers 5.17, for heads of 16 and theta 10000.

use crate::{model_with, parse};

#[track_caller]
fn check(arguments: &str, frequencies: &[f64], attention_factor: f64) {
    let model = parse(&model_with(&format!("positions = rope({arguments})"))).model;
    let table = crate::rope_table(&model, 0);
    assert_eq!(
        table.inverse_frequencies,
        frequencies.iter().map(|&frequency| frequency as f32).collect::<Vec<_>>()
    );
    assert_eq!(table.attention_factor, attention_factor as f32);
}

#[test]
fn plain_and_partial() {
    let plain = [
        1.0,
        0.316227764,
        0.100000001,
        0.0316227786,
        0.00999999978,
        0.00316227786,
        0.00100000005,
        0.000316227786,
    ];
    check("", &plain, 1.0);
    // Half the dimensions span the same range in steps twice as long.
    check("fraction = 0.5", &[plain[0], plain[2], plain[4], plain[6]], 1.0);
    check("dims = 4", &[plain[0], plain[4]], 1.0);
}

#[test]
fn linear() {
    let expected = [
        0.333333343,
        0.105409257,
        0.0333333351,
        0.0105409259,
        0.00333333318,
        0.00105409266,
        0.000333333359,
        0.000105409265,
    ];
    check("scaling = linear(3)", &expected, 1.0);
}

#[test]
fn llama3_keeps_blends_and_stretches() {
    let expected = [
        1.0,
        0.316227764,
        0.0427511781,
        0.00395284733,
        0.00124999997,
        0.000395284733,
        0.000125000006,
        3.95284733e-5,
    ];
    check("scaling = llama3(8, original_positions = 128)", &expected, 1.0);
}

#[test]
fn yarn() {
    let expected = [
        1.0,
        0.237170815,
        0.049999997,
        0.00790569466,
        0.00249999994,
        0.000790569466,
        0.000250000012,
        7.90569466e-5,
    ];
    check("scaling = yarn(4, original_positions = 64)", &expected, 1.138629436111989);
    check("scaling = yarn(4, original_positions = 64, attention_factor = 1.25)", &expected, 1.25);
}

#[test]
fn yarn_with_every_option() {
    check(
        "scaling = yarn(40, original_positions = 4096, mscale = 1, mscale_all_dim = 0.707,
                        beta_fast = 16, beta_slow = 2, truncate = false)",
        &[
            1.0,
            0.316227764,
            0.100000001,
            0.0316227786,
            0.00579010462,
            0.000123952457,
            2.49999994e-5,
            7.90569447e-6,
        ],
        1.0857263992561355,
    );
}
