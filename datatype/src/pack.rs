//! Sources of a message's bytes.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use futures::Stream;

use crate::{Signature, View};

/// A source of a message's bytes, which may be produced on the fly and asynchronously.
///
/// The caller provides the memory, so a packer can write straight into a transport's frame. [`View`] is a packer, and
/// [`StreamPacker`] turns a stream into one.
///
/// ```
/// use std::{io, task::{Context, Poll}};
/// use telpher_datatype::Pack;
///
/// /// 0, 1, 2, ... 255, 0, 1, ...
/// struct Ramp(usize);
///
/// impl Pack for Ramp {
///     fn len(&self) -> usize {
///         self.0
///     }
///
///     fn can_replay(&self) -> bool {
///         true
///     }
///
///     fn poll_pack(&mut self, _: &mut Context<'_>, offset: usize, out: &mut [u8]) -> Poll<io::Result<usize>> {
///         out.iter_mut().zip(offset..).for_each(|(byte, i)| *byte = i as u8);
///         Poll::Ready(Ok(out.len()))
///     }
/// }
/// ```
pub trait Pack: Send {
    /// The message's length in bytes. It must not change.
    fn len(&self) -> usize;

    /// Whether the message has no bytes.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What the elements are. Bytes, unless overridden.
    fn signature(&self) -> Signature {
        Signature::BYTES
    }

    /// Whether it may be asked for an earlier offset again. If not, which is the default, each call begins where the
    /// last one ended.
    fn can_replay(&self) -> bool {
        false
    }

    /// Writes the message's bytes from `offset` on to the start of `out`, and returns how many: at least 1. `out` is
    /// not empty, and does not reach past the message's end.
    ///
    /// After `Pending`, nothing counts as written, and the next call may lend other memory.
    fn poll_pack(
        &mut self,
        cx: &mut Context<'_>,
        offset: usize,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>>;
}

impl Pack for View<'_> {
    #[inline]
    fn len(&self) -> usize {
        View::len(self)
    }

    #[inline]
    fn signature(&self) -> Signature {
        View::signature(self)
    }

    #[inline]
    fn can_replay(&self) -> bool {
        true
    }

    #[inline]
    fn poll_pack(
        &mut self,
        _: &mut Context<'_>,
        offset: usize,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let offset = offset.min(View::len(self));
        let len = out.len().min(View::len(self) - offset);
        self.pack(offset, &mut out[..len]);
        Poll::Ready(Ok(len))
    }
}

macro_rules! forward {
    ($($pointer:ty),*) => {$(
        impl<P: Pack + ?Sized> Pack for $pointer {
            fn len(&self) -> usize {
                P::len(self)
            }

            fn signature(&self) -> Signature {
                P::signature(self)
            }

            fn can_replay(&self) -> bool {
                P::can_replay(self)
            }

            fn poll_pack(&mut self, cx: &mut Context<'_>, offset: usize, out: &mut [u8]) -> Poll<io::Result<usize>> {
                P::poll_pack(self, cx, offset, out)
            }
        }
    )*};
}

forward!(&mut P, Box<P>);

/// A packer made of a stream of byte chunks whose total length is known beforehand.
///
/// The chunks may have any lengths. It fails if the stream ends early, or if a chunk runs past the length. The stream
/// is not polled again once the length is reached. It cannot replay.
///
/// ```
/// use futures::{StreamExt, stream};
/// use telpher_datatype::{Pack, Signature, StreamPacker};
///
/// let squares = stream::iter(0..1000_u64).map(|n| Ok((n * n).to_ne_bytes()));
/// let packer = StreamPacker::new(8000, squares).with_signature(Signature::of::<u64>());
/// assert_eq!(packer.len(), 8000);
/// ```
pub struct StreamPacker<S, B> {
    stream: Pin<Box<S>>,
    signature: Signature,
    len: usize,
    /// How many bytes have been packed.
    offset: usize,
    chunk: Option<B>,
    /// How many bytes of `chunk` have been packed.
    used: usize,
    /// An error that followed some written bytes, to be returned by the next call.
    failure: Option<io::Error>,
}

// A chunk is never pinned.
impl<S, B> Unpin for StreamPacker<S, B> {}

impl<S: Stream<Item = io::Result<B>>, B: AsRef<[u8]>> StreamPacker<S, B> {
    /// A message of `len` untyped bytes.
    pub fn new(len: usize, stream: S) -> Self {
        let (stream, signature) = (Box::pin(stream), Signature::BYTES);
        Self { stream, signature, len, offset: 0, chunk: None, used: 0, failure: None }
    }

    /// Says what the elements are, so that a receiver can check them.
    #[must_use]
    pub fn with_signature(self, signature: Signature) -> Self {
        Self { signature, ..self }
    }

    /// Copies from the current chunk, first fetching the next if it is used up. An empty chunk gives 0.
    fn poll_read(&mut self, cx: &mut Context<'_>, out: &mut [u8]) -> Poll<io::Result<usize>> {
        if self.chunk.as_ref().is_none_or(|chunk| self.used >= chunk.as_ref().len()) {
            let wrong = |kind, how| {
                let cause = format!("the stream has {how} than the {} bytes promised", self.len);
                Poll::Ready(Err(io::Error::new(kind, cause)))
            };
            match ready!(self.stream.as_mut().poll_next(cx)).transpose()? {
                None => return wrong(io::ErrorKind::UnexpectedEof, "fewer"),
                Some(chunk) if chunk.as_ref().len() > self.len - self.offset => {
                    return wrong(io::ErrorKind::InvalidData, "more");
                }
                chunk => (self.chunk, self.used) = (chunk, 0),
            }
        }
        let rest = self.chunk.as_ref().map_or(&[][..], |chunk| &chunk.as_ref()[self.used..]);
        let len = rest.len().min(out.len());
        out[..len].copy_from_slice(&rest[..len]);
        self.used += len;
        self.offset += len;
        Poll::Ready(Ok(len))
    }
}

impl<S: Stream<Item = io::Result<B>> + Send, B: AsRef<[u8]> + Send> Pack for StreamPacker<S, B> {
    fn len(&self) -> usize {
        self.len
    }

    fn signature(&self) -> Signature {
        self.signature
    }

    fn poll_pack(
        &mut self,
        cx: &mut Context<'_>,
        offset: usize,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if let Some(failure) = self.failure.take() {
            return Poll::Ready(Err(failure));
        } else if offset != self.offset {
            let cause = "a stream can only be packed in order";
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::NotSeekable, cause)));
        }
        // Small chunks are gathered, so that each does not take a frame of its own.
        let (room, mut filled) = (out.len().min(self.len - offset), 0);
        while filled < room {
            match self.poll_read(cx, &mut out[filled..room]) {
                Poll::Ready(Ok(len)) => filled += len,
                stopped if filled == 0 => return stopped,
                Poll::Pending => break,
                Poll::Ready(Err(failure)) => {
                    self.failure = Some(failure);
                    break;
                }
            }
        }
        Poll::Ready(Ok(filled))
    }
}

impl<S, B> fmt::Debug for StreamPacker<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamPacker")
            .field("len", &self.len)
            .field("offset", &self.offset)
            .finish_non_exhaustive()
    }
}
