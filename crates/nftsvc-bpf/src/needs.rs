//! What each kind of program needs of the kernel and of the process.

use rustix::thread::{CapabilitySet, capabilities};

use crate::error::{Context, Error, ErrorKind};

#[derive(Debug)]
pub(crate) struct Needs {
    name: &'static str,
    capabilities: &'static [(CapabilitySet, &'static str)],
    kernel: &'static str,
}

const BPF: (CapabilitySet, &str) = (CapabilitySet::BPF, "CAP_BPF");
const NET_ADMIN: (CapabilitySet, &str) = (CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN");

pub(crate) static SOCKET_LB: Needs = Needs {
    name: "socket balancing",
    capabilities: &[BPF, NET_ADMIN],
    kernel: "CONFIG_BPF_SYSCALL and CONFIG_CGROUP_BPF",
};

pub(crate) static DIRECT_RETURN: Needs = Needs {
    name: "direct return",
    // Without the last, the verifier lets no program step over a header of variable length.
    capabilities: &[BPF, NET_ADMIN, (CapabilitySet::PERFMON, "CAP_PERFMON")],
    kernel: "CONFIG_BPF_SYSCALL",
};

impl Needs {
    /// aya probes the kernel once for each process, and would remember a refusal as a missing feature.
    pub fn check(&self) -> Result<(), Error> {
        let name = self.name;
        if cfg!(target_endian = "big") {
            let message = format!("{name} needs a little-endian machine");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let held = capabilities(None).map_err(std::io::Error::from);
        let held = held.doing("read the capabilities")?.effective;
        let lacks = |it: &&(_, _)| !held.intersects(CapabilitySet::SYS_ADMIN | it.0);
        match self.capabilities.iter().find(lacks) {
            Some((_, lacking)) => {
                let message = format!("{name} needs {lacking}, which this process lacks");
                Err(Error::new(ErrorKind::PermissionDenied, message))
            }
            None => Ok(()),
        }
    }

    /// The end of the message of an error of this kind.
    pub fn explain(&self, kind: ErrorKind) -> String {
        let Self { name, kernel, .. } = self;
        match kind {
            ErrorKind::PermissionDenied => {
                let all = Vec::from_iter(self.capabilities.iter().map(|it| it.1)).join(" and ");
                format!(
                    ": {name} needs {all} outside any user namespace, and access to the BPF file system"
                )
            }
            ErrorKind::Unsupported => format!(": {name} needs Linux 5.14 or later with {kernel}"),
            _ => String::new(),
        }
    }
}
