//! What a reader sends. It is one line, which names the version of the records that it reads.

/// The only request there is.
pub const REQUEST: &[u8] = b"weft-inspect 1 snapshot\n";

/// A request, as far as it has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// That many bytes were right.
    Partial(usize),
    Whole,
    Wrong,
}

impl Request {
    pub const NONE: Self = Self::Partial(0);

    /// Goes on with more bytes. Nothing after the line counts.
    pub fn and(self, bytes: &[u8]) -> Self {
        let Self::Partial(len) = self else { return self };
        match &REQUEST[len..] {
            rest if bytes.starts_with(rest) => Self::Whole,
            rest if rest.starts_with(bytes) => Self::Partial(len + bytes.len()),
            _ => Self::Wrong,
        }
    }
}

/// Checks that a request is judged the same however it is cut, and that any name can be read.
#[doc(hidden)]
pub fn fuzz(input: &[u8]) {
    let Some((&[right, cut], rest)) = input.split_first_chunk() else { return };
    let bytes = [&REQUEST[..usize::from(right).min(REQUEST.len())], rest].concat();
    let in_pieces = bytes.chunks(usize::from(cut).max(1)).fold(Request::NONE, Request::and);
    assert_eq!(in_pieces, Request::NONE.and(&bytes));
    assert_eq!(in_pieces == Request::Whole, bytes.starts_with(REQUEST));
    let text = format!("weft-inspect.{}", String::from_utf8_lossy(rest));
    if let Some(name) = crate::SocketName::parse(&text) {
        assert_eq!(crate::SocketName::parse(&name.to_string()), Some(name));
    }
    drop(serde_json::from_slice::<crate::Record>(rest));
}
