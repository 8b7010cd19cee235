//! Seeded definitions: formulas, layers, wirings and losses of a spec's own.
//!
//! Each formula has a continuous slope. At a kink, rounding alone could give two layouts different gradients.

use crate::generate::Random;

const UNARY: [&str; 15] = [
    "A",
    "A",
    "-A",
    "tanh(A)",
    "sigmoid(A)",
    "sin(A)",
    "cos(A)",
    "silu(A)",
    "gelu_exact(A)",
    "softplus(A)",
    "log1p(A ^ 2)",
    "sqrt(1 + A ^ 2)",
    "expm1(tanh(A))",
    "tanh(max(A, -1) + 1) ^ 2",
    "signed_square(tanh(A))",
];
const BINARY: [&str; 8] = [
    "A + B",
    "A - 0.5 * B",
    "A * tanh(B)",
    "silu(A) * sin(B + 1)",
    "A / (2 + cos(B))",
    "(1.5 + tanh(A)) ^ sigmoid(B)",
    "A * exp(-B ^ 2) + log(2 + sin(B))",
    "blend(A, B)",
];
const FUNCTIONS: &str = "fn signed_square(x) = x * abs(x)
fn blend(a, b) = a + b / 2 + if(a > b, tanh(a - b) ^ 2, 0) - tanh(min(a, 0)) ^ 2
";

/// The statements of a definition, and the names of the tensors that its next formula reads.
#[derive(Default)]
struct Body {
    text: String,
    leaves: Vec<&'static str>,
}

impl Body {
    fn line(&mut self, line: impl AsRef<str>) {
        self.text += &format!("  {}\n", line.as_ref());
    }

    fn leaf(&mut self, kind: &str, name: &'static str, value: impl AsRef<str>) {
        self.line(format!("{kind} {name} = {}", value.as_ref()));
        self.leaves.push(name);
    }
}

impl Random {
    /// It reads all of `leaves`, of which the first has the longest shape.
    fn formula(&mut self, leaves: &[&str]) -> String {
        let inner = match leaves {
            [leaf] => leaf.to_string(),
            _ => {
                let (left, right) = leaves.split_at(leaves.len() - 1);
                let [a, b] = [left, right].map(|side| format!("({})", self.formula(side)));
                format!("({})", self.pick(&BINARY).replace('A', &a).replace('B', &b))
            }
        };
        let outer = self.pick(&UNARY).replace('A', &inner);
        // Finite differences see through `detach`.
        if self.below(12) == 0 && !self.is_smooth {
            format!("({outer}) * (1 + detach(sin({inner})) / 4)")
        } else {
            outer
        }
    }

    fn combine(&mut self, body: &mut Body, name: &str) {
        let leaves = std::mem::take(&mut body.leaves);
        // A formula alone can be nearly constant. All tokens then look alike, and attention's gradients cancel to rounding.
        body.line(format!("let {name} = {} + tanh({}) / 8", leaves[0], self.formula(&leaves)));
    }

    fn parameter(&mut self, body: &mut Body, name: &'static str, shapes: &[&str]) {
        if self.flag() {
            let init = self.pick(&["normal(0.5)", "uniform(1)", "0.7"]);
            body.leaf("param", name, format!("tensor({}, init = {init})", self.pick(shapes)));
        }
    }

    /// A norm or a sum of `x` over one of `overs`, or nothing.
    fn reduce(&mut self, x: &str, overs: &[&str]) -> String {
        let forms = [
            "X",
            "X",
            "rms(X, O, eps = 0.1)",
            "layer_norm(X, O, eps = 0.1)",
            "X * sigmoid(mean(X ^ 2, O))",
            "X - sum(tanh(X), O) / 50",
        ];
        self.pick(&forms).replace('O', self.pick(overs)).replace('X', x)
    }

    fn own_mlp(&mut self) -> String {
        let mut body = Body::default();
        let (shape, parameters, overs): (_, &[&str], &[&str]) = match self.below(4) {
            0 => {
                body.line(format!(
                    "dim g = {}",
                    self.pick(&["split(ffn / 8 + 2)", "split(ffn / 8)", "ffn / 8"])
                ));
                body.line(format!("dim e = {}", self.pick(&[3, 8])));
                ("[g, e]", &["[g, e]", "[g]", "[e]", "[]"], &["[e]", "[g, e]"])
            }
            style => {
                body.line(if style == 1 { "dim f = ffn" } else { "dim f = split(ffn)" });
                ("[f]", &["[f]", "[f]", "[]"], &["[f]"])
            }
        };
        body.leaf("let", "up", format!("linear(x, {shape}, {})", self.flag()));
        if self.flag() {
            body.leaf(
                "let",
                "gate",
                format!("linear(x, {}, {})", self.pick(&[shape, shape, parameters[1], "[]"]), self.flag()),
            );
        }
        self.parameter(&mut body, "gain", parameters);
        self.combine(&mut body, "mixed");
        body.line(format!("let reduced = {}", self.reduce("mixed", overs)));
        body.leaf("let", "down", format!("linear(reduced, [hidden], {})", self.flag()));
        self.parameter(&mut body, "scale", &["[hidden]", "[]"]);
        self.combine(&mut body, "y");
        format!("layer own_mlp(ffn) {{\n{}  out = y\n}}\n", body.text)
    }

    fn own_attention(&mut self) -> String {
        let mut body = Body::default();
        body.line("dim h = split(heads), dim kv = split(kv_heads), dim d = 8");
        for (name, gain, heads) in [("q", "q_gain", "h"), ("k", "k_gain", "kv"), ("v", "v_gain", "kv")] {
            let (shape, leading) = (format!("[{heads}, d]"), format!("[{heads}]"));
            body.leaf("let", name, format!("linear(x, {shape}, {})", self.flag()));
            self.parameter(&mut body, gain, &[&shape, &leading, "[d]"]);
            self.combine(&mut body, &format!("{name}_mixed"));
            body.line(format!(
                "let {name}_norm = {}",
                self.reduce(&format!("{name}_mixed"), &["[d]", &shape])
            ));
        }
        let theta = self.pick(&["", ", theta = 50"]);
        body.leaf(
            "let",
            "heard",
            format!(
                "attend(rotate(q_norm{theta}), rotate(k_norm{theta}), v_norm, {})",
                self.pick(&["none", "5"])
            ),
        );
        if self.flag() {
            body.leaf("let", "gate", format!("linear(x, {})", self.pick(&["[h, d]", "[h]", "[]"])));
        }
        self.parameter(&mut body, "gain", &["[h, d]", "[h]", "[d]"]);
        self.combine(&mut body, "mixed");
        body.line(format!("let reduced = {}", self.reduce("mixed", &["[d]", "[h, d]"])));
        format!(
            "layer own_attention(heads, kv_heads) {{\n{}  let o = linear(reduced, [hidden])\n  out = o\n}}\n",
            body.text
        )
    }

    fn own_wiring(&mut self) -> String {
        let body = self.pick(&[
            "let a = norm(x), let b = norm(attention(a)), let h = x + b, let c = norm(h), let d = norm(mlp(c)), out = h + d",
            "let n = norm(x), out = x + attention(n) + mlp(n)",
            "let h = norm(x + attention(x)), let y = norm(h + dropout(mlp(h))), out = y",
            "param w = tensor([hidden], init = 0.5), let n = norm(x), let h = x + w * attention(n), out = 0.9 * h + mlp(tanh(h))",
            "let n = norm(x), let h = x + mlp(n), let m = layer_norm(h), out = h + attention(m) * sigmoid(mean(x))",
        ]);
        format!("layer own_wiring(attention, mlp) {{ {body} }}\n")
    }

    /// Under the names `own_...`.
    pub fn definitions(&mut self) -> String {
        let (embedded, loss) = (self.formula(&["x"]), self.formula(&["score", "advantages", "bonus"]));
        let bonus = self.pick(&["entropy", "logprob / 2"]);
        [
            FUNCTIONS.into(),
            self.own_mlp(),
            self.own_attention(),
            self.own_wiring(),
            format!("fn own_gate(gate, up) = up / 2 + tanh({}) / 8\n", self.formula(&["gate", "up"])),
            "fn own_padded_gate(gate, up) = own_gate(gate, up) * tanh(up)\n".into(),
            format!("fn own_score(z) = sigmoid(z + tanh({}) / 4)\n", self.formula(&["z"])),
            format!("fn own_logit(z) = z + tanh({}) / 2\n", self.formula(&["z"])),
            format!("layer own_embedding() {{ out = 2 * x + tanh({embedded}) / 8 }}\n"),
            "layer own_norm() { param weight = tensor([hidden], init = 0), out = x / sqrt(mean(x ^ 2) + 1e-5) * (1 + weight) }\n".into(),
            format!(
                "loss own_loss() {{\n  average = {}\n  input advantages = per_token\n  let score = logprob / 4\n  let bonus = {bonus} / 4\n  \
                 metric size = 1 + score ^ 2\n  out = 9 - logprob + tanh({loss})\n}}\n",
                self.pick(&["token", "sequence"])
            ),
        ]
        .concat()
    }
}
