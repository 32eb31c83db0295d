//! Which connection a pair keeps when both sides connect at once.
//!
//! The lower rank decides, and the higher rank follows. Within one transport the lower rank decides by accepting the
//! higher rank's request and dropping its own. Between transports it names the connection to keep.

/// Whether `me`, rather than `peer`, decides.
#[inline]
pub fn decides(me: u32, peer: u32) -> bool {
    me < peer
}

/// Whether `me` accepts a request from `peer`, and drops any attempt of its own.
///
/// `has_requested` says whether `peer` could accept such an attempt with no further word from `me`.
pub fn accepts(me: u32, peer: u32, has_requested: bool) -> bool {
    !has_requested || decides(me, peer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lone_request_is_accepted_and_exactly_one_of_two_that_cross() {
        for (a, b) in [(0, 1), (1, 0), (u32::MAX, 7)] {
            assert!(accepts(a, b, false));
            assert_ne!(accepts(a, b, true), accepts(b, a, true));
        }
    }
}
