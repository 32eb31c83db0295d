//! Registering memory, which a peer, a listener and a communicator have in common.

use telpher_datatype::{Plain, bytes_of, bytes_of_mut};
use telpher_memory::{Frozen, Piece};

use super::{Communicator, Listener, Peer};
#[cfg(doc)]
use crate::Error;
use crate::ops::Shared;
use crate::{Arena, Buffer, Result, SharedBuffer};

/// For a type from which `$shared` gets the state of its endpoint.
macro_rules! registers_memory {
    ($type:ty, |$this:ident| $shared:expr) => {
        impl $type {
            /// Allocates and registers `len` zeroed values. Returns the [`Arena`], to expose them for reading, and
            /// the [`Buffer`], to write them and split them into pieces.
            ///
            /// The memory is in huge pages if the kernel has them, and takes one descriptor. It can be used with any
            /// peer of this process, and may outlive this handle. If it cannot be pinned there is a warning, and it
            /// still works.
            ///
            /// ```
            /// # #[tokio::main] async fn main() -> telpher::Result<()> {
            /// # let ranks = telpher::in_process(2)?;
            /// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
            /// let (arena, mut values) = a.arena::<u32>(100).await?;
            /// let region = a.expose(arena.slice(10..));
            /// values[12] = 7; // the owner goes on writing
            ///
            /// let mut seen = [0u32];
            /// b.region::<u32>(region.handle()).await?.target().get(2, &mut seen).await?;
            /// assert_eq!(seen, [7]);
            /// # Ok(()) }
            /// ```
            ///
            /// # Errors
            /// [`Error::System`] if the memory cannot be allocated.
            ///
            /// # Cancel safety
            /// Dropping the future frees the memory.
            pub async fn arena<T: Plain>(&self, len: usize) -> Result<(Arena<T>, Buffer<T>)> {
                let piece = self.shared().arena(len, size_of::<T>()).await?;
                Ok(Buffer::new(piece, len).with_arena())
            }

            /// As [`arena`](Self::arena), for memory of the program's own, such as a `Vec` or a file's writable
            /// mapping. It is not copied, and is dropped with its last piece.
            ///
            /// # Cancel safety
            /// Dropping the future drops the memory.
            pub async fn register_mut<T: Plain>(
                &self,
                memory: impl AsMut<[T]> + Send + 'static,
            ) -> (Arena<T>, Buffer<T>) {
                let mut len = 0;
                let piece = Piece::adopt(memory, |memory| {
                    let values = memory.as_mut();
                    len = values.len();
                    bytes_of_mut(values)
                });
                self.shared().register(piece.span()).await;
                Buffer::new(piece, len).with_arena()
            }

            /// As [`register_mut`](Self::register_mut), for memory that is only read, such as `Bytes`.
            ///
            /// # Cancel safety
            /// Dropping the future drops the memory.
            pub async fn register<T: Plain>(
                &self,
                memory: impl AsRef<[T]> + Send + 'static,
            ) -> SharedBuffer<T> {
                let mut len = 0;
                let frozen = Frozen::adopt(memory, |memory| {
                    let values = memory.as_ref();
                    len = values.len();
                    bytes_of(values)
                });
                self.shared().register(frozen.span()).await;
                SharedBuffer::new(frozen, len)
            }

            fn shared(&self) -> &Shared {
                let $this = self;
                $shared
            }
        }
    };
}

registers_memory!(Peer, |peer| &peer.channel.shared);
registers_memory!(Listener, |listener| listener.local_side().0);
registers_memory!(Communicator, |communicator| communicator.local_side().0);
