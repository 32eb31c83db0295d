//! Chooses an instruction set at run time, and compiles generic loops once for each.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::LazyLock;

/// An instruction set that this CPU has. There is no way to construct any other, so every `Isa` is safe to use.
///
/// Packing and reduction use [`Isa::detect`] unless they are given another, and give the same bits on all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Isa(IsaKind);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum IsaKind {
    Scalar,
    /// The vectors that every CPU of the architecture has: SSE2 or NEON.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// A loop that is written once and compiled for each instruction set.
pub(crate) trait Kernel {
    /// Does the work, with vectors of `WIDTH` bytes, or with none if that is 0.
    ///
    /// An implementation, and everything that it calls, must be `#[inline(always)]`. Only inlining compiles it with the
    /// caller's target features.
    ///
    /// # Safety
    /// The CPU has vectors of that width, and the kernel's own conditions hold.
    unsafe fn run<const WIDTH: usize>(self);
}

impl Isa {
    /// The widest set that this CPU has.
    #[inline]
    pub fn detect() -> Self {
        static WIDEST: LazyLock<Isa> =
            LazyLock::new(|| Isa::available().last().unwrap_or(Isa(IsaKind::Scalar)));
        *WIDEST
    }

    /// Every set that this CPU has, from scalar code to the widest.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        let is_neon = cfg!(all(target_arch = "aarch64", target_feature = "neon"));
        #[cfg(target_arch = "x86_64")]
        let has_avx512 =
            has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
        let sets = [
            (IsaKind::Scalar, true),
            (IsaKind::Baseline, cfg!(target_arch = "x86_64") || is_neon),
            #[cfg(target_arch = "x86_64")]
            (IsaKind::Avx2, has!("avx2")),
            #[cfg(target_arch = "x86_64")]
            (IsaKind::Avx512, has_avx512 && has!("bmi2")),
        ];
        sets.into_iter().filter_map(|(set, present)| present.then_some(Self(set)))
    }

    /// Whether this is AVX-512, on a CPU that can also permute the bytes of a whole vector.
    #[cfg(target_arch = "x86_64")]
    #[inline]
    pub(crate) fn permutes_bytes(self) -> bool {
        self.0 == IsaKind::Avx512 && std::arch::is_x86_feature_detected!("avx512vbmi")
    }

    /// # Safety
    /// The kernel's own conditions hold.
    #[inline(always)]
    pub(crate) unsafe fn run(self, kernel: impl Kernel) {
        // SAFETY: an `Isa` exists only for a set that the CPU has.
        unsafe {
            match self.0 {
                IsaKind::Scalar => baseline::<0>(kernel),
                IsaKind::Baseline => baseline::<16>(kernel),
                #[cfg(target_arch = "x86_64")]
                IsaKind::Avx2 => avx2(kernel),
                #[cfg(target_arch = "x86_64")]
                IsaKind::Avx512 => avx512(kernel),
            }
        }
    }
}

#[inline(never)]
unsafe fn baseline<const WIDTH: usize>(kernel: impl Kernel) {
    // SAFETY: the caller's promise.
    unsafe { kernel.run::<WIDTH>() }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn avx2(kernel: impl Kernel) {
    // SAFETY: the caller's promise.
    unsafe { kernel.run::<32>() }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2")]
unsafe fn avx512(kernel: impl Kernel) {
    // SAFETY: the caller's promise.
    unsafe { kernel.run::<64>() }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self.0 {
            IsaKind::Scalar => "scalar",
            IsaKind::Baseline if cfg!(target_arch = "x86_64") => "SSE2",
            IsaKind::Baseline => "NEON",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512 => "AVX-512",
        })
    }
}
