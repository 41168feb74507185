//! A cgroup and a BPF file system of a test's own.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

const VARIABLE: &str = "TESTKIT_CGROUP";

/// Runs the calling test again, in a process that is alone in a new cgroup and has its own
/// `/sys/fs/bpf` and network namespace. There, `test` gets the path of the cgroup.
pub fn test(test: impl FnOnce(&Path)) {
    let Some(cgroup) = entered() else {
        let thread = std::thread::current();
        let name = thread.name().expect("the test's thread");
        let cgroup = Cgroup::create();
        let output = crate::output(
            cgroup
                .this_program()
                .args([name, "--exact", "--no-capture"]),
            &[],
        );
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(
            output.status.success() && text.contains(" 1 passed"),
            "{text}"
        );
        print!("{text}");
        return;
    };
    test(&cgroup);
}

/// The same for a benchmark's `main`.
pub fn main(main: impl FnOnce(&Path)) {
    let Some(cgroup) = entered() else {
        let cgroup = Cgroup::create();
        let mut command = cgroup.this_program();
        let status = command
            .args(std::env::args().skip(1))
            .stdin(Stdio::null())
            .status();
        assert!(status.expect("unshare").success());
        return;
    };
    main(&cgroup);
}

fn entered() -> Option<PathBuf> {
    let cgroup = std::env::var_os(VARIABLE)?;
    crate::isolate();
    Some(cgroup.into())
}

/// An empty cgroup, which is removed when this is dropped.
pub struct Cgroup(PathBuf);

impl Cgroup {
    /// Makes it below this process's cgroup.
    pub fn create() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let read = |path| std::fs::read_to_string(path).expect("procfs");
        let (mounts, own) = (read("/proc/self/mounts"), read("/proc/self/cgroup"));
        let mount = mounts
            .lines()
            .find(|line| line.split(' ').nth(2) == Some("cgroup2"));
        let root = mount
            .and_then(|line| line.split(' ').nth(1))
            .expect("a cgroup2 mount");
        let own = own
            .lines()
            .find_map(|line| line.strip_prefix("0::"))
            .expect("a cgroup");
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let path = format!("{root}{own}/nftsvc-test-{}-{number}", std::process::id());
        std::fs::create_dir(&path)
            .unwrap_or_else(|error| panic!("{path}: {error}: tests of eBPF need real root"));
        Self(Path::new(&path).components().collect())
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }

    fn this_program(&self) -> Command {
        let enter = r#"echo $$ >"$0/cgroup.procs" && mount -t bpf bpf /sys/fs/bpf && exec "$@""#;
        let mut command = Command::new("unshare");
        command.args(["--mount", "--propagation", "private", "sh", "-c", enter]);
        command
            .arg(&self.0)
            .arg(std::env::current_exe().expect("this program"));
        command.env(VARIABLE, &self.0);
        command
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // A test that failed may have left a child, which must not keep the cgroup busy.
        let _ = std::fs::write(self.0.join("cgroup.kill"), "1");
        for _ in 0..100 {
            if std::fs::remove_dir(&self.0).is_ok() {
                return;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        assert!(std::thread::panicking(), "cannot remove {:?}", self.0);
    }
}
