//! What a person sees when a spec is wrong: first whole reports, then one line for each message.

use crate::{errors, model_with, spec_with};

#[track_caller]
fn check(source: &str, expected: &str) {
    let rendered = shardwright_spec::parse("test.sw", source.trim_start()).unwrap_err().to_string();
    assert!(rendered == expected.trim(), "the report is:\n{rendered}");
}

#[track_caller]
fn check_each(wrap: impl Fn(&str) -> String, cases: &[(&str, &str)]) {
    let found = cases.iter().map(|&(source, expected)| (source, expected, errors(&wrap(source))));
    let wrong: Vec<_> = found.filter(|(_, expected, found)| expected != found).collect();
    assert!(wrong.is_empty(), "(source, expected, found): {wrong:#?}");
}

#[test]
fn several_errors_at_once_and_none_that_follows_from_another() {
    check(
        "
model demo {
  vocab_size = 1000
  hidden = 64
  block dense { attention = gqa(heads = 8, kv_heads = 3), mlp = swiglue(128) }
  block local : dense { attention.window = 16 }
  layers = [dens * 2]
}",
        "
error: `model` has no `vocab_size`
 --> test.sw:2:3
  |
2 |   vocab_size = 1000
  |   ^^^^^^^^^^
  |
  = help: did you mean `vocab`?

error: kv_heads = 3 does not divide heads = 8
 --> test.sw:4:55
  |
4 |   block dense { attention = gqa(heads = 8, kv_heads = 3), mlp = swiglue(128) }
  |                                                       ^
  |
  = help: kv_heads can be `1`, `2`, `4` or `8`

error: `mlp` cannot be `swiglue`
 --> test.sw:4:65
  |
4 |   block dense { attention = gqa(heads = 8, kv_heads = 3), mlp = swiglue(128) }
  |                                                                 ^^^^^^^
  |
  = help: did you mean `swiglu`?

error: there is no block `dens`
 --> test.sw:6:13
  |
6 |   layers = [dens * 2]
  |             ^^^^
  |
  = help: did you mean `dense`?",
    );
}

#[test]
fn checking_goes_on_after_syntax_errors() {
    check(
        "
model demo {
  vocab 1000
  hidden = 64
  block dense { attention = mha(4, mlp = swiglu(128) }
  layers = [dense * 2]
}
train { seq = 0 }",
        "
error: expected `=` or `{`, found `1000`
 --> test.sw:2:9
  |
2 |   vocab 1000
  |         ^^^^

error: expected `,` or `)`, found `}`
 --> test.sw:4:54
  |
4 |   block dense { attention = mha(4, mlp = swiglu(128) }
  |                                - opened here         ^

error: `seq` must be from 1 to 16777216, not 0
 --> test.sw:7:15
  |
7 | train { seq = 0 }
  |               ^",
    );
}

#[test]
fn a_missing_brace_is_one_error() {
    check(
        "
model demo {
  vocab = 1000
train { seq = 8 }",
        "
error: this `{` is never closed
 --> test.sw:1:12
  |
1 | model demo {
  |            ^",
    );
}

#[test]
fn a_repeat_shows_both_places() {
    check(
        &spec_with("train {\n  seq = 8\n  seq = 16\n}"),
        "
error: `seq` appears twice
  --> test.sw:10:3
   |
 9 |   seq = 8
   |   --- first here
10 |   seq = 16
   |   ^^^",
    );
}

#[test]
fn positions_hold_with_a_byte_order_mark_and_crlf() {
    let source = format!("\u{feff}# é\n{}", model_with("norm = é")).replace('\n', "\r\n");
    let found = shardwright_spec::parse("test.sw", &source).unwrap_err();
    assert_eq!(found.position(&found.errors()[0]), (7, 10));
    assert!(found.to_string().contains("test.sw:7:10"), "{found}");
}

#[test]
#[rustfmt::skip]
fn syntax() {
    check_each(spec_with, &[
        ("// note", "expected a setting or a section, found `/`; a comment starts with `#`"),
        ("train { seq = 8 // note\n}", "expected `,` or a new line, found `/`; a comment starts with `#`"),
        ("train { seq = 8 clip = 1 }", "expected `,` or a new line, found `clip`"),
        ("train { seq = }", "expected a value, found `}`"),
        ("train { seq: 8 }", "expected `=` or `{`, found `:`"),
        ("train { optimizer = adamw(betas = (0.9, 0.95)) }", "expected `)`, found `,`; a list is written in square brackets"),
        ("cluster { gpu = 'h100' }", "expected a value, found `'`; a string is written in straight double quotes"),
        ("cluster { gpu = \"h100 }", "expected a closing `\"`, found the end of the file; a string has no escapes, and ends on its line"),
        ("}", "this `}` closes nothing"),
        ("train = 3", "`train` is written as `train { ... }`"),
        ("role { }", "`role` is written as `role NAME { ... }`"),
        ("trian { }", "a spec has no `trian`; did you mean `train`?"),
        ("train { }\ntrain { }", "`train` appears twice"),
    ]);
    check_each(str::to_owned, &[
        ("", "the spec has no model; add `model NAME { ... }`"),
        ("modle m { }", "a spec has no `modle`; did you mean `model`?"),
        ("model my-model { }", "expected `=` or `{`, found `-`; a model's name may hold any character if it is in double quotes"),
    ]);
}

#[test]
#[rustfmt::skip]
fn numbers() {
    check_each(spec_with, &[
        ("train { seq = 7 / 2 }", "`seq` must be a whole number, not 3.5"),
        ("train { seq = 1 / (2 - 2) }", "division by zero"),
        ("train { seq = 99999999999999999999 }", "this number is too large"),
        ("train { seq = 4294967296 * 4294967296 }", "the result is too large"),
        ("train { seq = auto }", "`seq` must be a whole number"),
        ("train { clip = 1e-60 }", "`clip` must be within the range of FP32, not 1e-60"),
        ("const length = 8\ntrain { seq = lenght }", "there is no constant `lenght`; did you mean `length`?"),
        ("const a = a", "there is no constant `a`; define it at the top of the spec: `const a = ...`"),
        ("const a = 1\nconst a = 2", "constant `a` appears twice"),
        ("const auto = 1", "`auto` cannot be the name of a constant"),
        ("train { head_scratch = 256 }", "`head_scratch` must be a size with a unit, such as `256 MiB`"),
        ("train { head_scratch = 256 MB }", "`MB` is not a unit; use `B`, `KiB`, `MiB` or `GiB`"),
    ]);
}

#[test]
#[rustfmt::skip]
fn models() {
    check_each(model_with, &[
        ("block b { mlp = swiglu(8) }", "`pre_norm` needs `attention`; add it, as in `attention = ...`"),
        ("block b : dense { attention = mha(5) }", "`head_dim` must be a whole number, not 12.8; its default does not fit; set `head_dim`"),
        ("block b : dense { attention = gqa(4, 2) }", "only the first argument may go without its name; `gqa` takes `heads`, `kv_heads`, `head_dim`, `qk_norm`, `qkv_bias`, `output_bias`, `window`, `scale`, `cap`, `interleaved`"),
        ("block b : dense { attention.windw = 4 }", "`mha` has no `windw`; did you mean `window`?"),
        ("block b : dense { mlp.ffn = 4, mlp.ffn = 8 }", "`mlp.ffn` appears twice"),
        ("block b : dense { attention.head_dim = 7 }", "RoPE cannot rotate 7 dimensions of a head of 7; it rotates pairs: change `head_dim`, or give `rope` an even `dims` that fits in the head"),
        ("block b : b { }", "a block's base must come before it"),
        ("block b : dens { }", "there is no block `dens`; did you mean `dense`?"),
        ("block dense : dense { }", "block `dense` appears twice"),
        ("positions = rope(fraction = 0.5, dims = 8)", "`rope` takes `fraction` or `dims`, not both"),
        ("positions = rope(scaling = yarn(4, original_positions = 8, mscale = 1))", "`mscale` and `mscale_all_dim` work only as a pair"),
        ("positions = rope(scaling = llama3(4, original_positions = 8, low_freq_factor = 5))", "`low_freq_factor` = 5 must not be above `high_freq_factor` = 4"),
        ("positions = learned(8), max_positions = 16", "`max_positions` must be 8, the number of learned positions"),
        ("head lm { tied = yes }", "`tied` cannot be `yes`; it can be `true` or `false`"),
        ("head value { bias = true }", "head value has no `bias`; it takes no settings"),
        ("family = \"llama\"", "`family` must be `llama`, without quotes"),
    ]);
    check_each(|layers| model_with("").replace("[dense * 4]", layers), &[
        ("[dense * 0]", "a model needs at least one layer"),
        ("[dense * -1]", "`count` must be from 0 to 16777216, not -1"),
        ("12", "expected a block, a list, or either of them times a count; write `[dense * 12]`, or with arithmetic `[dense * (depth - 2)]`"),
    ]);
}

#[test]
#[rustfmt::skip]
fn settings() {
    check_each(spec_with, &[
        ("role r { heads = [value] }", "the model has no value head; add `head value {}` to the model"),
        ("role r { loss = value_mse }", "this loss trains the `value` head, and the role has `lm`; set `heads = [value]`, or change the loss"),
        ("role r { heads = [] }", "`heads` must be `[lm]`, `[lm, mtp]` or `[value]`"),
        ("precision { default = fp32, state = bf16 }", "BF16 state needs BF16 compute; set `default = bf16`, or `state = fp32`"),
        ("train { clip = 0 }", "`clip` must be above 0, or `none`, not 0"),
        ("train { micro_batch = 4, global_batch = 2 }", "`micro_batch` must be at most global_batch = 2, not 4"),
        ("train { optimizer = adamw(betas = [0.9, 1]) }", "`betas` must be 0 or more and below 1, not 1"),
        ("train { schedule = cosine(warmup = 10, steps = 10) }", "`steps` must be above warmup = 10, since it counts the warm-up too"),
        ("train { schedule = constant(floor = 0.1) }", "`constant` has no `floor`; use `warmup`"),
        ("parallel { zero = 4 }", "`zero` must be from 0 to 3, not 4"),
        ("parallel { tp = atuo }", "`tp` cannot be `atuo`; did you mean `auto`?"),
    ]);
    let learned = model_with("positions = learned(8)") + "train { seq = 9 }";
    assert_eq!(errors(&learned), "`seq` must be at most 8, the number of learned positions, not 9");
}

#[test]
#[rustfmt::skip]
fn selectors() {
    check_each(|train| model_with("head lm { tied = true }") + "train { " + train + " }", &[
        ("freeze = [embeding]", "`embeding` matches no parameter; did you mean `embedding`?"),
        ("freeze = [layers.mlp.biases]", "`biases` matches no parameter; use `down`, `gate`, `matrices` or `up`"),
        ("freeze = [lm]", "`lm` matches no parameter; the output layer is tied: select `embedding`"),
        ("freeze = [dense]", "`dense` matches no parameter; a block's layers are `layers[dense]`"),
        ("freeze = [layers[dens]]", "there is no block or constant `dens`; did you mean `dense`?"),
        ("freeze = [layers[4]]", "there is no such layer in a model of 4; use a whole number from -4 to 3"),
        ("freeze = [layers[2..2]]", "this selector matches no layer; the model has 4 layers, and a range leaves out its end"),
        ("freeze = [mlp[0]]", "only `layers` takes an index"),
        ("recompute layers.mlp = full", "`recompute` applies to whole layers; write `layers[..4]` or the like"),
        ("group norms { }", "this group sets nothing; set `lr_scale` or `weight_decay`"),
    ]);
}

#[test]
fn features_that_are_not_built_are_refused_by_name() {
    let model = model_with(
        "block linear : dense { attention = linear_attention(4) }
         block sinking : dense { attention.sinks = true }
         vision { }",
    );
    assert_eq!(
        errors(&model),
        "`attention` cannot be `linear_attention`; define it with `fn` or `layer`, or take one that `shardwright library` lists
`mha` has no `sinks`; use `heads`, `head_dim`, `qk_norm`, `qkv_bias`, `output_bias`, `window` or `scale`
`vision` is not built yet; remove it"
    );
}
