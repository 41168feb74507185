//! Network namespaces for tests and benchmarks. Everything here panics on failure.

pub mod cgroup;
pub mod inject;
pub mod lan;
pub mod net;
mod rtnetlink;

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::process::{Command, Output, Stdio};

use rustix::process::{getegid, geteuid};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

thread_local! {
    static ISOLATED: Cell<bool> = const { Cell::new(false) };
}

/// Moves this thread, and the threads and programs that it starts, to a new network namespace
/// with loopback up. Every test that touches the kernel calls it first.
pub fn isolate() {
    try_isolate().expect("a network namespace needs root: run the tests with tests/run");
}

/// Like [`isolate`], for programs. One that lacks the privilege and has only one thread first
/// becomes root of a user namespace.
#[allow(unsafe_code)]
pub fn try_isolate() -> std::io::Result<()> {
    // SAFETY: only `UnshareFlags::FILES` can invalidate other threads' descriptors.
    let unshare = |flags| unsafe { rustix::thread::unshare_unsafe(flags) };
    if let Err(denied) = unshare(UnshareFlags::NEWNET) {
        let (user, group) = (geteuid().as_raw(), getegid().as_raw());
        unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNET).map_err(|_| denied)?;
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
        std::fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
    }
    ISOLATED.set(true);
    rtnetlink::set_up(rtnetlink::LOOPBACK);
    Ok(())
}

/// A network namespace, which vanishes with its last user.
pub struct Namespace(File);

impl Namespace {
    /// A new namespace with loopback up. The calling thread stays where it is.
    pub fn create() -> Self {
        let made = std::thread::spawn(|| {
            isolate();
            Self::current()
        });
        made.join().expect("a new namespace")
    }

    /// The namespace of this thread.
    pub fn current() -> Self {
        Self(File::open("/proc/thread-self/ns/net").expect("this thread's namespace"))
    }

    /// Runs `work` inside the namespace. Sockets and threads that it makes stay there.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        let home = Self::current();
        self.enter();
        let result = work();
        home.enter();
        result
    }

    /// A path for `ip link ... netns PATH`.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    fn enter(&self) {
        rustix::thread::move_into_link_name_space(self.as_fd(), Some(LinkNameSpaceType::Network))
            .expect("setns");
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The path of an example's binary. `cargo test` builds the examples, but not with `--test`.
pub fn example(name: &str) -> String {
    let test = std::env::current_exe().expect("the test's path");
    let profile = test.ancestors().nth(2).expect("a target folder");
    format!("{}/examples/{name}", profile.display())
}

/// Runs a program to its end with `input` on its standard input.
pub fn output(command: &mut Command, input: &[u8]) -> Output {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let mut stdin = child.stdin.take().expect("a pipe");
    std::thread::scope(|scope| {
        // A program may exit without reading; its status tells the caller.
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().expect("the program's output")
    })
}

/// Runs a program and returns what it printed, or else its error output.
pub fn try_run(program: &str, args: &[&str], input: &str) -> Result<String, String> {
    let output = output(Command::new(program).args(args), input.as_bytes());
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() {
        Ok(text(&output.stdout))
    } else {
        Err(text(&output.stderr))
    }
}

/// Runs `ip` commands, one to a line.
pub fn ip(commands: &str) -> String {
    try_run("ip", &["-batch", "-"], commands).unwrap_or_else(|error| panic!("{commands}\n{error}"))
}

/// Runs an `nft` script. The variable `NFT` names another program than `nft`.
pub fn try_nft(script: &str) -> Result<String, String> {
    let program = std::env::var("NFT").unwrap_or_else(|_| "nft".into());
    try_run(&program, &["-f", "-"], &format!("{script}\n"))
}

/// Runs an `nft` script that must succeed.
pub fn nft(script: &str) -> String {
    try_nft(script).unwrap_or_else(|error| panic!("{script}\n{error}"))
}

/// Says that `test` is skipped and what the kernel lacks, even while the output is captured.
pub fn skip(test: &str, lack: &str) {
    writeln!(std::io::stderr(), "\nSKIPPED {test}: this kernel {lack}").expect("standard error");
}

/// Whether this kernel takes an `nft` script. If not, [`skip`] says so.
pub fn kernel_takes(script: &str, test: &str, lack: &str) -> bool {
    let Err(error) = Namespace::create().run(|| try_nft(script)) else {
        return true;
    };
    assert!(error.contains("Could not process rule"), "{error}");
    skip(test, lack);
    false
}

/// Writes a setting below `/proc/sys/net` of this thread's namespace, such as `ipv4/ip_forward`.
pub fn sysctl(key: &str, value: &str) {
    std::fs::write(format!("/proc/sys/net/{key}"), value)
        .unwrap_or_else(|error| panic!("{key}: {error}"));
}
