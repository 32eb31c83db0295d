//! The endpoint's lock, which costs a thread that uses it alone no locked instruction.
//!
//! Such an instruction waits for all earlier stores, and a store to a shared-memory ring is a cache miss. A mutex would
//! therefore hold a stream of short messages to one for each miss.
//!
//! So a thread that takes the mutex many times in a row is given the *bias*. It then enters by writing the lock's id to
//! a flag of its own, and checking that it still has the bias. Any other thread takes the mutex, revokes the bias, and
//! waits for that flag to clear. This is Dekker's algorithm, which needs a fence between each side's store and its
//! load. The revoker supplies both, with `membarrier`. Where that call is not allowed, no bias is ever given.

#![allow(unsafe_code)]

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, compiler_fence};
use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustix::thread::{MembarrierCommand, futex, membarrier};

/// How often in a row a thread takes the mutex before it gets the bias. That costs about as much as a revocation.
const STREAK: u32 = 256;

/// The id of the lock that a thread is inside by its bias, or [`OUTSIDE`]. Only that thread writes it.
#[repr(align(128))]
struct ThreadFlag(AtomicU32);

const OUTSIDE: u32 = 0;

/// The process has registered for `membarrier`, and no call of it has failed.
static HAS_BARRIER: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// This thread's flag, if it has one. It has no destructor, so reading it is one load.
    static FLAG: Cell<*const ThreadFlag> = const { Cell::new(ptr::dangling()) };
    static FLAG_OWNER: FlagOwner = FlagOwner::new();
}

/// Keeps [`FLAG`] valid.
struct FlagOwner(Arc<ThreadFlag>);

impl FlagOwner {
    fn new() -> Self {
        let flag = Arc::new(ThreadFlag(AtomicU32::new(OUTSIDE)));
        FLAG.set(Arc::as_ptr(&flag));
        Self(flag)
    }
}

impl Drop for FlagOwner {
    fn drop(&mut self) {
        FLAG.set(ptr::dangling());
    }
}

pub(crate) struct Lock<T> {
    /// The flag of the thread that has the bias, or null. It is written only under the mutex.
    biased_to: AtomicPtr<ThreadFlag>,
    id: u32,
    mutex: Mutex<History>,
    /// The threads that are waiting for the lock.
    contenders: Arc<AtomicU32>,
    value: UnsafeCell<T>,
}

#[derive(Default)]
struct History {
    /// Keeps `biased_to` valid, and its address from being reused.
    biased_to: Option<Arc<ThreadFlag>>,
    last_thread: usize,
    streak: u32,
}

// SAFETY: one thread at a time has a guard, as with a mutex.
unsafe impl<T: Send> Sync for Lock<T> {}

/// It fits two registers. Moving a guard that held the mutex's own would stall the processor for a tenth of a short send.
pub(crate) struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// Otherwise the thread holds the mutex.
    is_biased: bool,
    stays_on_its_thread: PhantomData<*mut T>,
}

impl<T> Lock<T> {
    /// The lock counts the threads that wait for it in `contenders`. A thread counts until it has the lock.
    pub fn new(value: T, contenders: Arc<AtomicU32>) -> Self {
        static IDS: AtomicU32 = AtomicU32::new(0);
        register_for_barriers();
        let (biased_to, mutex) = Default::default();
        let id = IDS.fetch_add(2, Relaxed) | 1;
        Self { biased_to, id, mutex, contenders, value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.guard(self.enter_by_bias() || self.enter_by_mutex())
    }

    /// Gives up if another thread is seen to be inside. It may wait for one that has just entered.
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        if self.enter_by_bias() {
            return Some(self.guard(true));
        }
        let history = self.mutex.try_lock()?;
        let is_inside = |flag: &Arc<ThreadFlag>| flag.0.load(Relaxed) == self.id;
        (!history.biased_to.as_ref().is_some_and(is_inside))
            .then(|| self.guard(self.take_over(history)))
    }

    #[inline(always)]
    fn guard(&self, is_biased: bool) -> Guard<'_, T> {
        Guard { lock: self, is_biased, stays_on_its_thread: PhantomData }
    }

    #[inline(always)]
    fn enter_by_bias(&self) -> bool {
        let mine = FLAG.get();
        if !ptr::eq(self.biased_to.load(Relaxed), mine) {
            return false;
        }
        // SAFETY: `biased_to` is never dangling, so this thread has a flag, which its `FlagOwner` keeps.
        let flag = unsafe { &(*mine).0 };
        if flag.load(Relaxed) != OUTSIDE {
            return false;
        }
        flag.store(self.id, Relaxed);
        compiler_fence(SeqCst);
        // Nothing need be acquired: only this thread gives itself the bias, and nobody else has been inside since.
        ptr::eq(self.biased_to.load(Relaxed), mine) || {
            self.leave_by_bias(flag);
            false
        }
    }

    #[inline(always)]
    fn leave_by_bias(&self, flag: &AtomicU32) {
        flag.store(OUTSIDE, Release);
        compiler_fence(SeqCst);
        if self.biased_to.load(Relaxed).is_null() {
            wake_revokers(flag);
        }
    }

    /// Returns `true` if the thread has been given the bias, and is inside by that instead.
    #[inline(never)]
    fn enter_by_mutex(&self) -> bool {
        match self.mutex.try_lock() {
            Some(history) => self.take_over(history),
            None => self.contend(|| self.take_over(self.mutex.lock())),
        }
    }

    /// # Safety
    /// This thread has entered by the mutex, and has not left since.
    #[inline(never)]
    unsafe fn leave_by_mutex(&self) {
        // SAFETY: `take_over` has forgotten this thread's guard of the mutex.
        unsafe { self.mutex.force_unlock() }
    }

    #[cold]
    fn contend<R>(&self, wait: impl FnOnce() -> R) -> R {
        self.contenders.fetch_add(1, Relaxed);
        let result = wait();
        self.contenders.fetch_sub(1, Relaxed);
        result
    }

    /// Revokes any bias, and keeps the mutex. If the thread has earned the bias, it enters by that instead, and this
    /// returns `true`.
    #[inline]
    fn take_over(&self, mut history: MutexGuard<'_, History>) -> bool {
        if let Some(flag) = history.biased_to.take() {
            self.contend(|| self.revoke(&flag.0));
        }
        let thread = FLAG.with(|flag| ptr::from_ref(flag).addr());
        history.streak = if history.last_thread == thread { history.streak + 1 } else { 0 };
        history.last_thread = thread;
        if history.streak == STREAK {
            history.streak = 0;
            history.biased_to = self.grant();
        }
        history.biased_to.is_some() || {
            std::mem::forget(history);
            false
        }
    }

    /// Gives this thread the bias if it can have it, and enters by that.
    #[cold]
    fn grant(&self) -> Option<Arc<ThreadFlag>> {
        let flag = FLAG_OWNER.try_with(|owner| owner.0.clone()).ok()?;
        (HAS_BARRIER.load(Acquire) && flag.0.load(Relaxed) == OUTSIDE).then(|| {
            flag.0.store(self.id, Relaxed);
            self.biased_to.store(Arc::as_ptr(&flag).cast_mut(), Relaxed);
            flag
        })
    }

    fn revoke(&self, flag: &AtomicU32) {
        self.biased_to.store(ptr::null_mut(), SeqCst);
        if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
            // A seccomp filter has been installed since. No processor holds a store back for this long.
            HAS_BARRIER.store(false, Relaxed);
            std::thread::sleep(Duration::from_millis(20));
        }
        while flag.load(Acquire) == self.id {
            _ = futex::wait(flag, futex::Flags::PRIVATE, self.id, None);
        }
    }
}

#[cold]
fn wake_revokers(flag: &AtomicU32) {
    _ = futex::wake(flag, futex::Flags::PRIVATE, i32::MAX.cast_unsigned());
}

/// Registering takes the kernel some milliseconds, so another thread waits for it.
fn register_for_barriers() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        _ = std::thread::Builder::new().name("telpher-setup".into()).spawn(|| {
            let is_registered = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
            HAS_BARRIER.store(is_registered, Release);
        });
    });
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: no other guard exists. This thread has the mutex and any bias has been revoked, or it is inside by
        // its bias, and whoever has the mutex waits for it to leave.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        Guard { ..*self }.release();
    }
}

impl<T> Guard<'_, T> {
    /// As dropping it, but sure to be inlined.
    #[inline(always)]
    pub fn release(self) {
        let Self { lock, is_biased, .. } = *std::mem::ManuallyDrop::new(self);
        if is_biased {
            // SAFETY: a guard stays on its thread, which had a flag when it entered. No guard is kept in a
            // thread-local, so the `FlagOwner` has not been dropped since.
            lock.leave_by_bias(unsafe { &(*FLAG.get()).0 });
        } else {
            // SAFETY: this guard stands for that entry.
            unsafe { lock.leave_by_mutex() }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::thread;
    use std::time::Instant;

    use super::*;

    fn lock_with_barriers<T>(value: T) -> Lock<T> {
        let (lock, start) = (Lock::new(value, Arc::default()), Instant::now());
        while !HAS_BARRIER.load(Acquire) {
            assert!(start.elapsed() < Duration::from_secs(20), "`membarrier` is not allowed");
            thread::yield_now();
        }
        lock
    }

    fn earn_bias<T>(lock: &Lock<T>) -> Guard<'_, T> {
        (0..=STREAK).for_each(|_| drop(lock.lock()));
        let guard = lock.lock();
        assert!(guard.is_biased);
        guard
    }

    #[test]
    fn no_update_is_lost_while_threads_keep_earning_and_revoking_the_bias() {
        let (lock, rounds, burst) = (&lock_with_barriers(0), 300, 3 * STREAK as usize);
        let count_biased = || {
            let increment = |_: &usize| {
                let mut guard = lock.lock();
                *guard = black_box(*guard) + 1;
                guard.is_biased
            };
            let round = |_| {
                thread::sleep(Duration::from_micros(20));
                (0..burst).filter(increment).count()
            };
            (0..rounds).map(round).sum::<usize>()
        };
        let biased: usize = thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(count_biased)).map(|it| it.join().unwrap()).iter().sum()
        });
        assert!(biased > 0);
        assert_eq!(*lock.lock(), 4 * rounds * burst);
    }

    #[test]
    fn other_thread_is_counted_and_waits_until_the_biased_one_leaves() {
        let lock = &lock_with_barriers(0);
        thread::scope(|scope| {
            let mut guard = earn_bias(lock);
            assert!(scope.spawn(|| lock.try_lock().is_none()).join().unwrap());
            let other = scope.spawn(|| *lock.lock());
            while lock.contenders.load(Relaxed) == 0 {
                thread::yield_now();
            }
            thread::sleep(Duration::from_millis(10));
            *guard = 1;
            drop(guard);
            assert_eq!(other.join().unwrap(), 1);
        });
    }

    #[test]
    fn thread_inside_one_lock_can_take_another_that_is_biased_to_it() {
        let (first, second) = (lock_with_barriers(1), lock_with_barriers(2));
        drop(earn_bias(&second));
        let outer = earn_bias(&first);
        (0..2 * STREAK).for_each(|_| assert_eq!(*second.lock(), 2));
        assert!(first.try_lock().is_none() && *outer == 1);
    }

    #[test]
    fn bias_of_a_thread_that_has_ended_is_revoked() {
        let lock = &lock_with_barriers(0);
        thread::scope(|scope| scope.spawn(|| *earn_bias(lock) = 1).join().unwrap());
        assert_eq!(*lock.lock(), 1);
    }
}
