//! The allocator: its tuning, and how the program ends without memory.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering};

use rustix::process::{Resource, getrlimit};

use crate::output::Outcome;

/// What has become of the kernel's rules, should memory run out.
#[derive(Clone, Copy)]
pub enum Rules {
    Unchanged = 1,
    BeingCommitted,
    Committed,
}

static RULES: AtomicU8 = AtomicU8::new(0);

impl Rules {
    pub fn note(self) {
        RULES.store(self as u8, Ordering::Relaxed);
    }
}

static FILE: Mutex<String> = Mutex::new(String::new());

/// Has a file named as the cause, should memory run out while this lives.
pub struct Reading(());

impl Reading {
    pub fn file(name: String) -> Self {
        if let Ok(mut file) = FILE.lock() {
            *file = name;
        }
        Self(())
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        FILE.lock().into_iter().for_each(|mut file| file.clear());
    }
}

/// The system's allocator. Where Rust would abort for want of memory, it ends the program in words.
struct Explaining;

#[global_allocator]
static ALLOCATOR: Explaining = Explaining;

// SAFETY: each method is that of `System`, whose result it returns unchanged or not at all.
unsafe impl GlobalAlloc for Explaining {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        granted(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: likewise.
        granted(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: likewise.
        granted(unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: likewise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[inline]
fn granted(block: *mut u8) -> *mut u8 {
    if block.is_null() {
        run_out();
    }
    block
}

#[cold]
fn run_out() -> ! {
    const ENDINGS: [(&str, Outcome); 4] = [
        ("", Outcome::Failed),
        (". Nothing was changed", Outcome::Failed),
        (
            " in the commit. The kernel has all of it or none",
            Outcome::Failed,
        ),
        (
            ". The rules are in place, but stale flows may be left",
            Outcome::FlowsLeft,
        ),
    ];
    let (ending, outcome) = ENDINGS[usize::from(RULES.load(Ordering::Relaxed))];
    let say = |text: &str| {
        // SAFETY: the pointer and the length are those of a string.
        unsafe { libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len()) };
    };
    say("error: out of memory");
    if let Some(file) = FILE.try_lock().ok().filter(|file| !file.is_empty()) {
        [": ", &file, " does not fit in memory"]
            .into_iter()
            .for_each(say);
    }
    [
        ending,
        "; raise this process's limit, such as `ulimit -v`\n",
    ]
    .into_iter()
    .for_each(say);
    // SAFETY: unlike `exit`, it runs nothing that could allocate.
    unsafe { libc::_exit(outcome as i32) }
}

/// Has the allocator use the files' buffers again, instead of handing them back to the kernel and
/// faulting in new pages, which virtual machines are slow at.
pub fn keep_freed() {
    // SAFETY: these only tune glibc's allocator, and no other thread runs yet.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, libc::c_int::MAX);
        libc::mallopt(libc::M_TOP_PAD, 4 << 20);
        // Another thread's arena would take 64 MiB of a limited address space.
        if is_capped() {
            libc::mallopt(libc::M_ARENA_MAX, 1);
        }
    }
}

/// Whether the address space is limited, as by `ulimit -v`.
pub fn is_capped() -> bool {
    getrlimit(Resource::As).current.is_some()
}

/// Has large buffers go back to the kernel when they are freed. By itself, glibc keeps ever larger ones.
#[cfg(feature = "daemon")]
pub fn return_large_buffers() {
    // SAFETY: this only tunes glibc's allocator, under its lock.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}

/// Hands the free pages of the heap back to the kernel.
#[cfg(feature = "daemon")]
pub fn return_freed() {
    // SAFETY: this takes no pointer, and locks what it changes.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
