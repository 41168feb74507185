//! A frame's bytes, read only within bounds that the verifier can follow.

use core::arch::asm;

use crate::kernel::{Word, helper};

pub const PASS: u32 = 2;
pub const SEND_BACK: u32 = 3;

/// The beginning of `struct xdp_md`.
#[repr(C)]
pub struct Context {
    start: Word,
    end: Word,
}

/// A frame from some byte on.
#[derive(Clone, Copy)]
pub struct Rest {
    start: usize,
    end: usize,
}

/// `N` bytes of a frame.
#[derive(Clone, Copy)]
pub struct Header<const N: usize>(usize);

impl Rest {
    #[inline(always)]
    pub fn of(context: &Context) -> Self {
        Self {
            start: context.start.get() as usize,
            end: context.end.get() as usize,
        }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        opaque(self.end) - opaque(self.start)
    }

    #[inline(always)]
    pub fn skip(self, bytes: usize) -> Self {
        Self {
            start: opaque(self.start + bytes),
            end: self.end,
        }
    }

    #[inline(always)]
    pub fn header<const N: usize>(self) -> Option<Header<N>> {
        (opaque(self.start + N) <= self.end).then_some(Header(self.start))
    }
}

impl<const N: usize> Header<N> {
    /// The integer at `AT`, in the frame's byte order.
    #[inline(always)]
    pub fn get<const AT: usize, T: Copy>(self) -> T {
        const { assert!(AT + size_of::<T>() <= N) };
        // SAFETY: it is within the frame. BPF loads need no alignment on the machines that we support.
        unsafe { ((self.0 + AT) as *const T).read_volatile() }
    }

    #[inline(always)]
    pub fn set<const AT: usize, T: Copy>(self, value: T) {
        const { assert!(AT + size_of::<T>() <= N) };
        // SAFETY: as above.
        unsafe { ((self.0 + AT) as *mut T).write_volatile(value) }
    }
}

/// Keeps the compiler from rearranging a sum or a check into a form that the verifier does not know.
#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    // SAFETY: it is no instruction at all.
    unsafe { asm!("/* {0} */", inout(reg) value, options(nomem, nostack)) };
    value
}

#[inline(always)]
pub fn redirect(interface: u32) -> u32 {
    helper!(23, fn(u32, u64) -> u32, interface, 0)
}

#[inline(always)]
pub fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}
