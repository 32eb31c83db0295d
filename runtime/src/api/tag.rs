//! The tags that a receive accepts.

/// Matches every tag.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let ranks = telpher::in_process(2)?;
/// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
/// a.send(42, "hello").await?;
/// let (_, status) = b.recv_vec::<u8>(telpher::Any).await?;
/// assert_eq!(status.tag(), 42);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Any;

/// The tags that a receive or probe accepts: one `u64`, or [`Any`].
pub trait TagPattern: sealed::Tags {}

impl TagPattern for u64 {}
impl TagPattern for Any {}

mod sealed {
    pub trait Tags {
        /// `None` for every tag.
        fn tag(self) -> Option<u64>;
    }

    impl Tags for u64 {
        #[inline]
        fn tag(self) -> Option<u64> {
            Some(self)
        }
    }

    impl Tags for super::Any {
        #[inline]
        fn tag(self) -> Option<u64> {
            None
        }
    }
}
