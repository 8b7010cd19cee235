//! What a device hands back, as numbers.

pub(crate) fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> + '_ {
    bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word))
}
