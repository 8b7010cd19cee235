//! Shows where a template puts each message that is not the assistant's: the chat is rendered with a number in front of
//! the words of each. Digits come through every filter and escape unchanged.

use std::collections::HashMap;

use serde_json::Value;

const INDEX_DIGITS: usize = 9;

pub(super) struct Marker(String);

/// A rendering, with its marks taken out again.
pub(super) struct Marked {
    pub(super) text: String,
    /// By the message's index, where its words start.
    places: HashMap<usize, usize>,
    in_order: Vec<usize>,
}

impl Marker {
    /// One whose marks `text` does not hold.
    pub(super) fn unlike(text: &str) -> Self {
        let mut candidates = (0u64..).map(|attempt| format!("9{attempt}8305172640"));
        Self(candidates.find(|digits| !text.contains(digits)).unwrap_or_default())
    }

    /// Templates look at a tag that starts the content, so the mark follows it, unless it could pass for an end of turn.
    pub(super) fn mark(&self, index: usize, message: &Value, closers: &[String]) -> Value {
        let (mut message, mark) = (message.clone(), format!("{}{index:0INDEX_DIGITS$}", self.0));
        match &mut message["content"] {
            Value::String(text) => {
                let words = text.trim_start();
                let has_tag =
                    words.starts_with('<') && !closers.iter().any(|closer| words.starts_with(closer));
                let tag = words.find('>').filter(|&end| has_tag && !words[1..end].contains(['<', ' ', '\n']));
                text.insert_str(text.len() - words.len() + tag.map_or(0, |end| end + 1), &mark);
            }
            Value::Object(object) => {
                let marks = [mark.as_str()].into_iter().chain(std::iter::repeat(""));
                let entries = std::mem::take(object).into_iter().zip(marks);
                *object = entries.map(|((key, value), mark)| ([mark, &key].concat(), value)).collect();
            }
            _ => {}
        }
        message
    }

    pub(super) fn read(&self, rendered: &str) -> Marked {
        let mut parts = rendered.split(&self.0);
        let text = parts.next().unwrap_or_default().into();
        let mut marked = Marked { text, places: HashMap::new(), in_order: Vec::new() };
        for part in parts {
            let index = part.get(..INDEX_DIGITS).and_then(|digits| digits.parse().ok());
            marked.places.extend(index.map(|index| (index, marked.text.len())));
            marked.in_order.push(marked.text.len());
            marked.text += &part[index.map_or(0, |_| INDEX_DIGITS)..];
        }
        marked
    }
}

impl Marked {
    pub(super) fn place(&self, index: usize) -> Option<usize> {
        self.places.get(&index).copied()
    }

    /// The text from a message's words on; with no message, all of it.
    pub(super) fn from(&self, index: Option<usize>) -> Option<&str> {
        Some(&self.text[index.map_or(Some(0), |index| self.place(index))?..])
    }

    /// Where the first marked words after byte `at` start, or else the text ends.
    pub(super) fn next_after(&self, at: usize) -> usize {
        self.in_order
            .get(self.in_order.partition_point(|&place| place <= at))
            .map_or(self.text.len(), |&at| at)
    }
}
