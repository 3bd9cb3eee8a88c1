//! What a request and its answer carry: a byte for the length of the application's data, that data,
//! and on iWARP a trailer with this side's landmark. libfabric ignores the trailer, as it does padding.

use weft_api::{Errno, Result};
use weft_ibverbs::sys::rdma_t;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// InfiniBand leaves 56 bytes for a request, and the first of them is the length of the rest.
pub const DATA_LIMIT: usize = 55;

const MARK: [u8; 4] = *b"Wft2";

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Trailer {
    mark: [u8; 4],
    key: U32,
    address: U64,
}

pub fn wrap(data: &[u8], landmark: Option<rdma_t>) -> Result<Vec<u8>> {
    if data.len() > DATA_LIMIT {
        let len = data.len();
        return Err(Errno::EINVAL
            .because(format!("a connection carries {DATA_LIMIT} bytes of data, not {len}")));
    }
    let trailer = landmark.map(|it| Trailer {
        mark: MARK,
        key: it.rkey.into(),
        address: it.remote_addr.into(),
    });
    Ok([&[data.len() as u8], data, trailer.as_slice().as_bytes()].concat())
}

fn split(padded: &[u8]) -> (&[u8], &[u8]) {
    let (&len, rest) = padded.split_first().unwrap_or((&0, &[]));
    rest.split_at(rest.len().min(len.into()))
}

/// The application's data.
pub fn unwrap(padded: &[u8]) -> Vec<u8> {
    split(padded).0.to_vec()
}

/// The peer's landmark, if it has named one.
pub fn landmark_in(padded: &[u8]) -> Option<rdma_t> {
    let (Trailer { mark, key, address }, _) = Trailer::read_from_prefix(split(padded).1).ok()?;
    (mark == MARK).then(|| rdma_t { remote_addr: address.get(), rkey: key.get() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_survives_padding_and_a_false_length() {
        let mut padded = wrap(b"hello", None).unwrap();
        padded.resize(196, 0);
        assert_eq!(unwrap(&padded), b"hello");
        assert!(landmark_in(&padded).is_none());
        assert_eq!((unwrap(&[200, 1, 2]), unwrap(&[])), (vec![1, 2], vec![]));
        assert_eq!(wrap(&[0; 55], None).unwrap().len(), 56);
        assert_eq!(wrap(&[0; 56], None).unwrap_err().errno(), Errno::EINVAL);
    }

    #[test]
    fn a_landmark_travels_behind_the_data() {
        let bytes = wrap(b"hello", Some(rdma_t { remote_addr: 1 << 40, rkey: 7 })).unwrap();
        assert_eq!(unwrap(&bytes), b"hello");
        assert_eq!(landmark_in(&bytes).map(|it| (it.remote_addr, it.rkey)), Some((1 << 40, 7)));
        assert!(landmark_in(&bytes[..bytes.len() - 1]).is_none());
    }
}
