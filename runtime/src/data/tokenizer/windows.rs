//! Tokenizes a text of any length in bounded working memory. The tokenizer holds over a hundred bytes for each byte that
//! it is given, so a long text goes through in overlapping windows, which are joined where their tokens agree.

const WINDOW_BYTES: usize = 64 << 10;
const OVERLAP_BYTES: usize = 2 << 10;
/// So many equal tokens in a row show that the edge of neither window reaches them.
const AGREEMENT: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Token {
    pub(super) id: u32,
    /// The bytes of the text that it stands for.
    pub(super) start: u32,
    pub(super) end: u32,
}

pub(in crate::data) fn failed(cause: tokenizers::Error) -> String {
    format!("the tokenizer failed: {cause}")
}

pub(super) fn check_length(text: &str) -> Result<(), String> {
    match u32::try_from(text.len()) {
        Ok(_) => Ok(()),
        Err(_) => Err("the text is longer than 4 GiB; divide it among several records".into()),
    }
}

/// With nothing added at either end.
pub(super) fn tokens(tokenizer: &tokenizers::Tokenizer, text: &str) -> Result<Vec<Token>, String> {
    check_length(text)?;
    let window = |start: usize, bytes: usize| {
        let end = (start + bytes..text.len()).find(|&at| text.is_char_boundary(at)).unwrap_or(text.len());
        let encoding = tokenizer.encode(&text[start..end], false).map_err(failed)?;
        let token = |(&id, &(from, to)): (&u32, &(usize, usize))| Token {
            id,
            start: (start + from) as u32,
            end: (start + to) as u32,
        };
        Ok::<_, String>((
            encoding.get_ids().iter().zip(encoding.get_offsets()).map(token).collect::<Vec<_>>(),
            end,
        ))
    };
    let mut overlap = OVERLAP_BYTES;
    let (mut all, mut end) = window(0, WINDOW_BYTES)?;
    while end < text.len() {
        let token_at = |byte: usize| all.partition_point(|token| (token.start as usize) < byte);
        let (first, middle) =
            (token_at(end.saturating_sub(overlap)), token_at(end.saturating_sub(overlap / 2)));
        let start = all.get(first).filter(|_| first > 0).map_or(0, |token| token.start as usize);
        let (next, next_end) = window(start, end - start + WINDOW_BYTES.max(overlap))?;
        let run = all.get(middle..middle + AGREEMENT);
        match run.and_then(|run| next.windows(AGREEMENT).position(|other| other == run)) {
            _ if start == 0 => (all, end) = (next, next_end),
            Some(at) => {
                all.truncate(middle);
                all.extend(&next[at..]);
                (end, overlap) = (next_end, OVERLAP_BYTES);
                continue;
            }
            None => {}
        }
        overlap *= 4;
    }
    Ok(all)
}
