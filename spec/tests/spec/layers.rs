//! A spec's own functions, layers and losses: what they come to, and how mistakes in them are shown.

use shardwright_spec::*;

use crate::{model_with, parse};

fn with_mlp(definitions: &str, mlp: &str) -> String {
    format!("{definitions}\n{}", model_with("").replace("swiglu(128)", mlp))
}

/// A layer of these statements as the MLP.
fn layer(statements: &str) -> String {
    with_mlp(&format!("layer own(ffn) {{\n  {}\n}}", statements.replace("; ", "\n  ")), "own(128)")
}

fn loss(statements: &str) -> String {
    format!(
        "loss own() {{\n  {}\n}}\n{}role actor {{ loss = own }}",
        statements.replace("; ", "\n  "),
        model_with("")
    )
}

#[test]
fn a_layer_that_is_written_out_is_the_librarys() {
    let written = layer(
        "dim f = split(ffn); let gate = linear(x, [f]); let up = linear(x, [f]); \
         let down = linear(gate * sigmoid(gate) * up, [hidden]); out = down",
    );
    let (own, usual) = (parse(&written).model, parse(&model_with("")).model);
    assert_eq!((own.differences(&usual), own.parameters()), (vec![], usual.parameters()));
    assert_eq!(hf::family(&own).unwrap().name(), "llama");
    let other = parse(&written.replace("sigmoid", "tanh")).model;
    assert_eq!(
        other.differences(&usual),
        ["`mlp` of layer 0 is own in the plan, but swiglu for the weights"]
    );
}

#[test]
fn parameters_take_their_statements_names_and_their_own_starts() {
    let model = parse(&layer(
        "dim f = split(ffn); param gain = tensor([f], init = normal(0.5)); let up = linear(x, [f], init = 0); \
         let back = linear(up * gain, [hidden], bias = true); out = back",
    ))
    .model;
    let own = model.layer_parameters(2).into_iter().filter(|one| one.name.contains(".mlp."));
    let own: Vec<_> = own.map(|one| format!("{} {:?} {:?}", one.name, one.shape, model.init(&one))).collect();
    assert_eq!(
        own,
        [
            "layers.2.mlp.gain [128] Normal { std: 0.5 }",
            "layers.2.mlp.up.weight [128, 64] Constant(0.0)",
            "layers.2.mlp.back.weight [64, 128] Normal { std: 0.02 }",
            "layers.2.mlp.back.bias [64] Constant(0.0)",
        ]
    );
}

#[test]
fn a_loss_has_its_columns_and_metrics() {
    let spec =
        parse(&loss("input reward = per_token; metric sure = logprob > -1; out = -reward * exp(logprob)"));
    let Loss::Formula(own) = &spec.roles[0].loss else { panic!() };
    assert_eq!(
        (&own.columns[..], &own.metrics[..]),
        (&["reward".to_string()][..], &["sure".to_string()][..])
    );
    assert_eq!(own.formula.evaluate(&[0.0, 0.0, 3.0]), [-3.0, 1.0]);
}

#[test]
fn a_definition_of_the_specs_replaces_the_librarys_and_a_plan_keeps_both() {
    let spec = parse(&with_mlp("const slope = 2\nfn silu(x) = x * sigmoid(slope * x)", "swiglu(128)"));
    assert_ne!(spec.model, parse(&model_with("")).model);
    let whole = print_with_library(&spec);
    assert!(whole.contains("layer swiglu(") && whole.contains("layer gqa(") && !whole.contains("layer moe("));
    assert_eq!((parse(&print(&spec)), parse(&whole)), (spec.clone(), spec));
}

#[test]
fn files_include_each_other_once_and_an_error_names_its_file() {
    let parse = |second: &str| {
        let read = |_: &str, name: &str| {
            let text = match name {
                "a.sw" => "include \"b.sw\"\nfn own(gate, up) = bent(gate) * up",
                "b.sw" => second,
                _ => return Err("no such file".into()),
            };
            Ok(Included { origin: name.into(), text: text.into() })
        };
        parse_with(
            "m.sw",
            &with_mlp("include \"a.sw\"\ninclude \"b.sw\"", "glu(128, activation = own)"),
            read,
        )
    };
    let spec = parse("include \"a.sw\"\nfn bent(x) = silu(x)").unwrap();
    assert_eq!(spec.model.differences(&crate::parse(&model_with("")).model), [""; 0]);
    assert_eq!(crate::parse(&print(&spec)), spec);
    assert!(parse("\nfn bent(x) = silo(x)").unwrap_err().to_string().contains("--> b.sw:2:14"));
    assert!(
        parse("include \"c.sw\"").unwrap_err().to_string().contains("cannot include `c.sw`: no such file")
    );
}

#[test]
fn the_library_is_formatted() {
    for (name, text) in library::FILES {
        assert_eq!(format(name, text).unwrap(), *text, "{name}");
    }
}

#[test]
fn mistakes_are_shown_in_the_users_text() {
    let up = "dim f = split(ffn); let up = linear(x, [f])";
    let doubling: String =
        (0..40).map(|at| format!("fn f{}(a, b) = f{at}(a, b) + f{at}(b, a)\n", at + 1)).collect();
    let cases = [
        layer(&format!("{up}; out = up")),
        layer(&format!("{up}; let down = linear(up * x, [hidden]); out = down")),
        layer(&format!(
            "{up}; dim g = split(ffn); let gate = linear(x, [g]); out = linear(up * gate, [hidden])"
        )),
        layer(&format!("{up}; param gain = tensor([f], init = 1); out = linear(up, [hidden])")),
        layer(&format!(
            "{up}; param gain = tensor([f], init = 1); out = linear(up * detach(gain), [hidden])"
        )),
        layer(&format!("{up}; dim g = split(64); let more = linear(up, [g]); out = linear(more, [hidden])")),
        layer(&format!("{up}; let down = linear(rellu(up), [hidden]); out = down")),
        layer(&format!("{up}; let down = linear(upp, [hidden]); out = down")),
        layer(&format!("{up}; let down = linear(gelu(up), [hidden]); out = down")),
        layer(&format!("{up}; down = linear(up, [hidden]); out = down")),
        layer(&format!("{up}; let down = linear(up ** 2, [hidden]); out = down")),
        layer(&format!("{up}; let down = linear(up, [hidden])")),
        layer("let both = linear(linear(x, [ffn]), [hidden]); out = both"),
        layer("out = own(x, ffn)"),
        layer("out = 2 * x"),
        with_mlp(&format!("fn f0(a, b) = a * sin(b)\n{doubling}"), "glu(128, activation = f40)"),
        with_mlp("fn own(a) = a", "moe(4, top_k = 2, ffn = 8, activation = own)"),
        with_mlp("fn exp(x) = x", "swiglu(128)"),
        loss("out = detach(logprob)"),
        loss("input labels = per_token; out = -logprob * labels"),
        loss("out = -logprobs"),
        loss("out = linear(logprob, [hidden])"),
    ];
    let shown = cases.map(|source| shardwright_spec::parse("m.sw", &source).unwrap_err().to_string());
    insta::assert_snapshot!(shown.join("\n\n"));
}

#[test]
fn a_definition_that_nothing_names_is_idle() {
    let definitions =
        "fn silu(x) = bent(x)\nfn bent(x) = tanh(x)\nfn spare(x) = -x\nloss own() { out = spare(logprob) }";
    let spec = parse(&with_mlp(definitions, "swiglu(128)"));
    assert_eq!(spec.idle_definitions(), ["fn spare(x) = -x", "loss own() { out = spare(logprob) }"]);
}
