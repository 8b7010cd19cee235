//! Far offsets, bad indices, and memory that is not there.

use shardwright_plan::op::{Attention, AttentionShape, Norm, NormKind};

use super::*;

/// The arenas here are 4 GiB of address space, of which a few pages are touched.
#[test]
fn rows_past_two_to_the_31_elements() {
    let far = Tensor { stride: (1 << 31) + 64, ..Tensor::dense(BaseId(0), 1024, DType::Bf16, 2, 4) };
    let (x, out, weight) =
        (far, Tensor { offset: 1056, ..far }, Tensor::dense(BaseId(0), 0, DType::Bf16, 1, 4));
    let bytes = |values: [f32; 4]| bytemuck::bytes_of(&values.map(bf16::from_f32)).to_vec();
    let norm = Op::Norm(Norm {
        kind: NormKind::Rms,
        eps: 0.0,
        x,
        weight,
        bias: None,
        addend: None,
        gate: None,
        out,
    });
    let mut device = backend(&norm, 2048 + far.extent_bytes()).unwrap();
    device.write(weight.offset, &bytes([1.0, 2.0, 3.0, 4.0])).unwrap();
    device.write(x.row_range(1, 1).offset, &bytes([8.0, -8.0, 8.0, -8.0])).unwrap();
    device.run(Program::Forward, 0, 0).unwrap();
    assert_eq!(device.read(out.row_range(1, 1).offset, 8).unwrap(), bytes([1.0, -2.0, 3.0, -4.0]));

    let ids = Tensor::dense(BaseId(0), 256, DType::I32, 1, 1);
    let (table, out) = (Tensor::dense(BaseId(0), 1024, DType::Bf16, (1 << 29) + 1, 4), weight);
    let mut device =
        backend(&Op::Embed { ranks: Span::ONE, ids, table, out }, 1024 + table.extent_bytes()).unwrap();
    device.write(ids.offset, &(1i32 << 29).to_le_bytes()).unwrap();
    device.write(table.row_range(1 << 29, 1).offset, &bytes([5.0, 6.0, 7.0, 8.0])).unwrap();
    device.run(Program::Forward, 0, 0).unwrap();
    assert_eq!(device.read(out.offset, 8).unwrap(), bytes([5.0, 6.0, 7.0, 8.0]));
}

#[test]
fn missing_memory_is_an_error() {
    let op = Op::Zero { out: Tensor::dense(BaseId(0), 0, DType::F32, 1, 65) };
    assert!(
        matches!(backend(&op, 1 << 62), Err(DeviceError::OutOfMemory { needed, .. }) if needed == 1 << 62)
    );
    let mut device = backend(&op, 256).unwrap();
    assert_eq!(device.read(0, 256).unwrap(), [0; 256]);
    assert_eq!(device.fill(250, 7, 1).unwrap_err().to_string(), "7 bytes at 250 lie outside an arena of 256");
    assert_eq!(
        device.run(Program::Forward, 0, 0).unwrap_err().to_string(),
        "test, op 0 (zero): `out` is misaligned or lies outside the arena"
    );
}

#[test]
fn bad_columns_are_errors() {
    let mut rig = Rig::default();
    let (negative, falling) = (rig.dense(DType::I32, 2, 1, |row, _| -(row as f64)), rig.indices(&[1, 0]));
    let (rising, stats) = (rig.indices(&[0, 1]), rig.blank(DType::F32, 1, 128));
    let [x, out] = [(); 2].map(|()| rig.random(DType::F32, 2, 4));
    let shape = AttentionShape {
        heads: 1,
        kv_heads: 1,
        head_dim: 4,
        scale: 1.0,
        window: None,
        cap: None,
        folded: Span::ONE,
    };
    for (op, expected) in [
        (Op::Embed { ranks: Span::ONE, ids: negative, table: x, out }, "`ids[1]` is -1, outside 0..2"),
        (
            Op::EmbedGrad { ranks: Span::ONE, ids: falling, order: rising, dy: x, table: out },
            "`order` does not sort `ids`",
        ),
        (
            Op::Attention(Attention {
                long: None,
                shape,
                dropout: None,
                sinks: None,
                positions: falling,
                q: x,
                k: x,
                v: x,
                out,
                stats,
            }),
            "`positions[0]` neither starts a document nor continues one",
        ),
    ] {
        let message = rig.try_run(op, 0).unwrap_err().to_string();
        assert!(message.ends_with(expected), "{message}");
    }
}
