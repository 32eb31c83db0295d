//! Accumulates and atomics.

use telpher_datatype::{Op, Plain, Reducible, Reduction};

use super::{Place, Target};
#[cfg(doc)]
use crate::Error;
use crate::memory::Opcode;
use crate::ops::rma::{NO_DATA, PartView, Scaled, nowhere};
use crate::{Result, Values, ValuesMut};

impl<T: Reducible> Target<'_, T> {
    /// Sets each value `a` at a [`Place`] to `op(a, b)`, where `b` is its counterpart in `data`.
    ///
    /// Accumulates and atomics on one window are atomic against each other for each value, whichever
    /// ranks do them, the owner included. Those of one rank apply to a part in the order in which they were
    /// first polled, so a future that is neither polled nor dropped holds up the later ones.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// use telpher::datatype::Op;
    ///
    /// let peaks = world.window::<f64>(2).await?;
    /// peaks.on(0)?.accumulate(0, Op::Max, &[3.0, -1.0]).await?;
    /// peaks.on(0)?.accumulate(0, Op::Max, &[2.0, 5.0]).await?;
    ///
    /// let mut values = [0.0; 2];
    /// peaks.on(0)?.get_atomic(0, &mut values).await?;
    /// assert_eq!(values, [3.0, 5.0]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`put`](Self::put). Also [`Error::Datatype`] if `op` makes no sense on `T`, and
    /// [`Error::Misaligned`] if the place's layout cuts across values.
    ///
    /// # Cancel safety
    /// An accumulate that is dropped may be applied to some of its values, or late, but before the next
    /// [fence](crate::Window::fence). No value is left half updated.
    #[inline]
    pub fn accumulate<'b>(
        self,
        at: impl Place,
        op: Op,
        data: impl Values<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (view, data) = (self.0.by_fields(), data.into());
        async move {
            if let (Some(access), Some(bytes)) =
                (view.check_plain_accumulate(&at, op, &data), data.as_bytes())
                && view.try_now(&access, bytes, &mut []).is_some()
            {
                return Ok(());
            }
            let access = view.check_accumulate(&at, op, &data)?;
            view.untyped().update(&access, &data, &mut nowhere()).await
        }
    }

    /// Adds `scale` times each value of `data` to its counterpart at a [`Place`], atomically as
    /// [`accumulate`](Self::accumulate) does.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let window = world.window::<f64>(2).await?;
    /// window.on(0)?.add_scaled(0, 0.5, &[2.0, 6.0]).await?;
    /// assert_eq!(window.on(0)?.load(1).await?, 3.0);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`accumulate`](Self::accumulate).
    ///
    /// # Cancel safety
    /// As [`accumulate`](Self::accumulate).
    pub fn add_scaled<'b>(
        self,
        at: impl Place,
        scale: T,
        data: impl Values<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (view, data) = (self.0.by_fields(), data.into());
        async move {
            let scaled = Scaled::new(data, scale)?;
            let access = view.check_accumulate(&at, Op::Sum, &scaled.data)?;
            view.untyped().update(&access, &scaled, &mut nowhere()).await
        }
    }

    /// As [`accumulate`](Self::accumulate), and fills `old` with the values as they were.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// # use telpher::datatype::Op;
    /// let window = world.window::<i32>(2).await?;
    /// window.write(0, &[1, 2])?;
    ///
    /// let mut old = [0; 2];
    /// window.on(0)?.get_accumulate(0, Op::Sum, &[10, 20], &mut old).await?;
    /// assert_eq!((old, window.on(0)?.load(1).await?), ([1, 2], 22));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`accumulate`](Self::accumulate), and [`Error::Datatype`] unless `old` is as long as `data`.
    ///
    /// # Cancel safety
    /// As [`accumulate`](Self::accumulate). The old values of what is applied may be lost.
    pub fn get_accumulate<'b>(
        self,
        at: impl Place,
        op: Op,
        data: impl Values<'b, T>,
        old: impl ValuesMut<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (view, data, mut old) = (self.0.by_fields(), data.into(), old.into());
        async move {
            if old.len() != data.len() {
                let (into, from) = (old.len(), data.len());
                return Err(telpher_datatype::Error::Lengths { into, from }.into());
            }
            let opcode = Opcode::GetAccumulate(Reduction::of::<T>(op)?);
            let check = |found| view.check(&at, opcode, found, data.len(), T::OPERAND.size());
            check(old.signature())?;
            let access = check(data.signature())?;
            view.untyped().update(&access, &data, &mut old).await
        }
    }

    /// As [`get`](Self::get), but atomic for each value and in order, as
    /// [`accumulate`](Self::accumulate) is, which has an example.
    ///
    /// # Errors
    /// As [`get`](Self::get), and [`Error::Misaligned`] if the place's layout cuts across values.
    ///
    /// # Cancel safety
    /// As [`get`](Self::get).
    pub fn get_atomic<'b>(
        self,
        at: impl Place,
        into: impl ValuesMut<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (view, mut into) = (self.0.by_fields(), into.into());
        async move {
            let (found, len) = (into.signature(), into.len());
            let access = view.check(&at, Opcode::GetAtomic, found, len, T::OPERAND.size())?;
            view.untyped().update(&access, &NO_DATA, &mut into).await
        }
    }

    /// Sets the value `a` at offset `at` to `op(a, value)`, and returns `a`. It is atomic as
    /// [`accumulate`](Self::accumulate) is.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// # use telpher::datatype::Op;
    /// let window = world.window::<u64>(1).await?;
    /// let word = window.on(0)?;
    /// assert_eq!(word.fetch_and_op(0, Op::BitOr, 0b100).await?, 0);
    /// assert_eq!(word.fetch_add(0, 1).await?, 4);
    /// assert_eq!(word.swap(0, 9).await?, 5);
    /// assert_eq!(word.compare_and_swap(0, 8, 0).await?, 9); // not 8, so it stays
    /// assert_eq!(word.load(0).await?, 9);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`accumulate`](Self::accumulate).
    ///
    /// # Cancel safety
    /// An atomic that is dropped may or may not be applied, at the latest by the next
    /// [fence](crate::Window::fence). Its old value is then lost.
    #[inline]
    pub fn fetch_and_op(
        self,
        at: usize,
        op: Op,
        value: T,
    ) -> impl Future<Output = Result<T>> + Send {
        self.0.fetch_and_op(at, move || op, value)
    }

    /// [`fetch_and_op`](Self::fetch_and_op) with [`Op::Sum`]. Integers wrap.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let tickets = world.window::<u64>(1).await?;
    /// let mine = tickets.on(0)?.fetch_add(0, 1).await?;
    /// assert!(mine < world.size() as u64);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`fetch_and_op`](Self::fetch_and_op), whose cancel safety it shares.
    #[inline]
    pub fn fetch_add(self, at: usize, value: T) -> impl Future<Output = Result<T>> + Send {
        self.0.fetch_and_op(at, || Op::Sum, value)
    }
}

/// These take any type of up to 16 bytes, a struct too, and do not compile for a longer one. They are
/// atomic as [`accumulate`](Self::accumulate) is. See [`fetch_and_op`](Self::fetch_and_op) for an example.
impl<T: Plain> Target<'_, T> {
    /// Replaces the value at offset `at`, and returns the old one.
    ///
    /// # Errors
    /// As [`fetch_and_op`](Self::fetch_and_op), whose cancel safety it shares.
    #[inline]
    pub fn swap(self, at: usize, value: T) -> impl Future<Output = Result<T>> + Send {
        let opcode = || Ok(Opcode::GetAccumulate(Reduction::of::<u8>(Op::Replace)?));
        self.0.fetch(at, opcode, [value], PartView::<T>::WHOLE)
    }

    /// Returns the value at offset `at`, and replaces it with `new` if it has the same bits as `expected`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let owners = world.window::<u64>(1).await?;
    /// assert_eq!(owners.on(0)?.compare_and_swap(0, 0, 7).await?, 0);
    /// assert_eq!(owners.on(0)?.compare_and_swap(0, 0, 8).await?, 7);
    /// assert_eq!(owners.on(0)?.load(0).await?, 7);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`fetch_and_op`](Self::fetch_and_op), whose cancel safety it shares.
    #[inline]
    pub fn compare_and_swap(
        self,
        at: usize,
        expected: T,
        new: T,
    ) -> impl Future<Output = Result<T>> + Send {
        self.0.fetch(at, || Ok(Opcode::CompareAndSwap), [expected, new], PartView::<T>::WHOLE)
    }

    /// The value at offset `at`.
    ///
    /// # Errors
    /// As [`get`](Self::get).
    ///
    /// # Cancel safety
    /// It changes nothing.
    #[inline]
    pub fn load(self, at: usize) -> impl Future<Output = Result<T>> + Send {
        self.0.fetch(at, || Ok(Opcode::GetAtomic), [], PartView::<T>::WHOLE)
    }
}
