//! What crosses a link. Numbers are little-endian.
//!
//! A message is one or more frames, and its immediate data counts the credits that it returns.
//!
//! ```text
//! frame   body length: u64 | header: 3 × u64 | body | zeroes to a multiple of 8, if a frame follows
//! ```
//!
//! A frame whose length has its top bit set is a *notice*, which is for the endpoint and not for its user.

#![forbid(unsafe_code)]

/// The fixed part of a frame, which means nothing to this crate.
pub type Header = [u64; 3];

/// The bytes of a frame before its body.
pub(crate) const PREFIX: usize = 32;

const NOTICE: u64 = 1 << 63;

/// Whom a frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    User(Header),
    Notice,
}

/// Where a frame starts that follows `len` bytes.
#[inline]
pub(crate) fn next_frame(len: usize) -> usize {
    len.next_multiple_of(8)
}

/// Writes a frame after the first `used` bytes of `message`, and returns the new length.
#[inline]
pub(crate) fn write_frame(
    message: &mut [u8],
    used: usize,
    kind: Kind,
    len: usize,
    fill: impl FnOnce(&mut [u8]),
) -> usize {
    let start = next_frame(used);
    // The slot's last message may have been for another peer.
    message[used..start].iter_mut().for_each(|byte| *byte = 0);
    let (prefix, body) = message[start..start + PREFIX + len].split_at_mut(PREFIX);
    let words = match kind {
        Kind::User([first, second, third]) => [len as u64, first, second, third],
        Kind::Notice => [len as u64 | NOTICE, 0, 0, 0],
    };
    prefix.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    fill(body);
    start + PREFIX + len
}

/// The frame at `start`, and where the next would be. `None` if it is cut short.
#[inline]
pub(crate) fn read_frame(message: &[u8], start: usize) -> Option<(Kind, &[u8], usize)> {
    let (prefix, rest) = message.get(start..)?.split_first_chunk::<PREFIX>()?;
    let word = |index: usize| u64::from_le_bytes(prefix.as_chunks().0[index]);
    let body = rest.get(..usize::try_from(word(0) & !NOTICE).ok()?)?;
    let kind = if word(0) & NOTICE == 0 { Kind::User([1, 2, 3].map(word)) } else { Kind::Notice };
    Some((kind, body, next_frame(start + PREFIX + body.len())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_share_a_message_and_leave_no_stale_bytes_between_them() {
        let mut message = [0xee; 128];
        let first = write_frame(&mut message, 0, Kind::User([1, 2, 3]), 3, |body| body.fill(9));
        let len = write_frame(&mut message, first, Kind::Notice, 0, |_| ());
        assert!(!message[..len].contains(&0xee));
        assert_eq!(
            read_frame(&message[..len], 0),
            Some((Kind::User([1, 2, 3]), &[9, 9, 9][..], 40))
        );
        assert_eq!(read_frame(&message[..len], 40), Some((Kind::Notice, &[][..], len)));
    }

    #[test]
    fn frame_that_is_cut_short_or_claims_too_much_is_refused() {
        let mut message = [0; 64];
        let len = write_frame(&mut message, 0, Kind::User([0; 3]), 8, |_| ());
        assert!((0..len).all(|cut| read_frame(&message[..cut], 0).is_none()));
        message[..8].fill(0xff);
        assert_eq!(read_frame(&message, 0), None);
    }
}
