//! Tuning of the C library's allocator.

#![allow(unsafe_code)]

/// Has the allocator use the files' buffers again, instead of handing them back to the kernel and
/// faulting in new pages, which virtual machines are slow at.
pub fn keep_freed() {
    // SAFETY: these only tune glibc's allocator, and no other thread runs yet.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, libc::c_int::MAX);
        libc::mallopt(libc::M_TOP_PAD, 4 << 20);
    }
}
