//! Collectives and pipeline transfers through the host. A sum is taken in FP32 in order of rank and rounded once, so
//! every member gets the same bits, in every run.

use half::bf16;
use shardwright_plan::op::{Collective, CollectiveKind, Ring, Route};
use shardwright_plan::{DType, Group, Tensor, Work};

use crate::device::backend::{Backend, DeviceError, Transfer};
use crate::device::routed::{Exchange, Message};
use crate::job::link::{Bytes, Link};

/// Sends member `j` of the group `part(j)`, and returns what each member sent here. All parts have one length.
pub(crate) fn exchange(
    link: &Link,
    group: &Group,
    what: &str,
    part: impl Fn(usize) -> Bytes,
) -> Result<Vec<Bytes>, DeviceError> {
    let members = group.members(link.rank());
    members.iter().enumerate().for_each(|(index, &to)| link.send(to, what, part(index)));
    let parts = members.iter().map(|&from| link.receive(from, what)).collect::<Result<Vec<_>, _>>()?;
    match parts.iter().all(|part| part.len() == parts[0].len()) {
        true => Ok(parts),
        false => Err(DeviceError::Failed(format!("ranks {members:?} differ in the size of their {what}"))),
    }
}

/// `offset` places an operand in the arena.
pub(crate) fn collective(
    link: &Link,
    device: &mut dyn Backend,
    (op, parts): Exchange,
    offset: impl Fn(&Tensor) -> u64,
) -> Result<(), DeviceError> {
    use CollectiveKind::*;
    let [(from, bytes), (to, _)] = sides(op, link.rank(), offset);
    let x = Bytes::new(device.read(from, bytes)?);
    let messages = messages((op, parts), link.rank());
    if !messages.is_empty() {
        let members = op.group.members(link.rank());
        let what = |one: &Message| format!("{} bytes of {}", one.bytes, op.kind.name());
        for one in messages.iter().filter(|one| one.sends) {
            let part = &x[one.offset as usize..][..one.bytes as usize];
            link.send(members[one.peer as usize], &what(one), part.to_vec().into());
        }
        for one in messages.iter().filter(|one| !one.sends) {
            device.write(to + one.offset, &link.receive(members[one.peer as usize], &what(one))?)?;
        }
        return Ok(());
    }
    let piece = x.len() / op.group.size() as usize;
    let parts = exchange(link, &op.group, op.kind.name(), |member| match op.kind {
        ReduceScatter => x[member * piece..][..piece].to_vec().into(),
        _ => x.clone(),
    })?;
    match op.kind {
        AllGather => (0..)
            .zip(&parts)
            .try_for_each(|(member, part)| device.write(to + member * part.len() as u64, part)),
        _ => device.write(to, &sum(&parts, op.out.dtype)),
    }
}

/// What a rank sends and receives in a collective that goes from member to member. A gather or a sum has none.
pub(crate) fn messages((op, parts): Exchange, rank: u32) -> Vec<Message> {
    let (members, whole) = (op.group.size(), op.out.extent_bytes());
    match op.kind {
        CollectiveKind::AllReduce | CollectiveKind::AllGather | CollectiveKind::ReduceScatter => Vec::new(),
        CollectiveKind::AllToAll | CollectiveKind::Dispatch { .. } | CollectiveKind::Combine { .. } => {
            let bytes = whole / u64::from(members);
            let with_peer = |peer| {
                [true, false].map(|sends| Message { sends, peer, offset: u64::from(peer) * bytes, bytes })
            };
            parts.cloned().unwrap_or_else(|| (0..members).flat_map(with_peer).collect())
        }
        CollectiveKind::Shift { folded, back } => {
            let ring = Ring { folded, parts: members / folded };
            let bytes = whole / u64::from(ring.runs());
            let one_way = |(sends, routes): (bool, Vec<Route>)| {
                routes.into_iter().map(move |(peer, run)| Message {
                    sends,
                    peer,
                    offset: u64::from(run) * bytes,
                    bytes,
                })
            };
            [true, false].into_iter().zip(ring.routes(op.group.index(rank), back)).flat_map(one_way).collect()
        }
    }
}

/// The offset and bytes of what a rank contributes, and of what it gets.
pub(crate) fn sides(op: &Collective, rank: u32, offset: impl Fn(&Tensor) -> u64) -> [(u64, u64); 2] {
    let range = |tensor: &Tensor| (offset(tensor), tensor.extent_bytes());
    let whole = range(&op.out);
    let piece = whole.1 / u64::from(op.group.size());
    let own = (whole.0 + u64::from(op.group.index(rank)) * piece, piece);
    match (&op.x, op.kind) {
        (Some(x), _) => [range(x), whole],
        (None, CollectiveKind::AllGather) => [own, whole],
        (None, CollectiveKind::ReduceScatter) => [whole, own],
        (None, _) => [whole, whole],
    }
}

fn sum(parts: &[Bytes], dtype: DType) -> Vec<u8> {
    fn fold<const N: usize, T: Copy>(
        parts: &[Bytes],
        read: impl Fn([u8; N]) -> T,
        add: impl Fn(T, T) -> T,
        write: impl Fn(T) -> [u8; N],
    ) -> Vec<u8> {
        let mut totals: Vec<_> = parts[0].as_chunks().0.iter().map(|&word| read(word)).collect();
        for part in &parts[1..] {
            let terms = totals.iter_mut().zip(part.as_chunks().0);
            terms.for_each(|(total, &word)| *total = add(*total, read(word)));
        }
        totals.into_iter().map(write).collect::<Vec<_>>().into_flattened()
    }
    let (widen, narrow) = (|x| bf16::from_le_bytes(x).to_f32(), |x| bf16::from_f32(x).to_le_bytes());
    match dtype {
        DType::F32 => fold(parts, f32::from_le_bytes, |a, b| a + b, f32::to_le_bytes),
        DType::Bf16 => fold(parts, widen, |a, b| a + b, narrow),
        DType::E4m3 | DType::E5m2 => unreachable!("the verifier refuses a sum of FP8"),
        DType::I32 => fold(parts, i32::from_le_bytes, i32::wrapping_add, i32::to_le_bytes),
    }
}

pub(crate) fn transfer(link: &Link, device: &mut dyn Backend, transfer: Transfer) -> Result<(), DeviceError> {
    let Transfer { work, peer, offset, bytes, .. } = transfer;
    match work {
        Work::Send(flow) => {
            link.send(peer, &format!("{bytes} bytes of {flow:?}"), device.read(offset, bytes)?.into())
        }
        Work::Receive(flow) => {
            device.write(offset, &link.receive(peer, &format!("{bytes} bytes of {flow:?}"))?)?
        }
        Work::Run(_) => {}
    }
    Ok(())
}
