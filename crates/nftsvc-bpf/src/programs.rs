//! Loads the programs and attaches them to a cgroup.

use std::fs::File;
use std::os::unix::fs::symlink;
use std::path::Path;

use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, CgroupSockAddr, Program, ProgramError, SockOps};
use aya::{Ebpf, EbpfLoader};

use crate::cgroup::Cgroup;
use crate::error::{Context, Error};
use crate::layout::{Settings, mix};
use crate::pins::{create_folder, remove_folder, subfolders};
use crate::{Options, deadline, endpoints, pod_interfaces, pod_networks};

pub(crate) const LINKS: &str = "links-";
pub(crate) const CGROUP_LINK: &str = "cgroup";
pub(crate) const CONFINED_LINK: &str = "confined";
pub(crate) const POD_PROGRAM: &str = "nftsvc_pods";

/// In the order of attachment: no connection is rewritten before it can be disguised.
const PROGRAMS: [&str; 5] = [
    POD_PROGRAM,
    "nftsvc_peer4",
    "nftsvc_peer6",
    "nftsvc_connect4",
    "nftsvc_connect6",
];
const MAPS: [&str; 6] = [
    endpoints::MAP,
    pod_networks::MAP,
    pod_interfaces::MAP,
    deadline::MAP,
    "POD_SOURCES",
    "NOTES",
];

// SAFETY: it is `repr(C)`, made of integers, and has no padding.
#[allow(unsafe_code)]
unsafe impl aya::Pod for Settings {}

/// Makes this release's programs, on this cgroup, the only ones that use the maps in `maps`.
///
/// Programs that are already there are adopted. Others are detached only once ours run.
pub(crate) fn attach(
    maps: &Path,
    cgroup: &Cgroup,
    namespace: u64,
    options: &Options,
) -> Result<(), Error> {
    let object = aya::include_bytes_aligned!("../programs/socket-lb.o");
    let words = object.iter().map(|&byte| byte.into());
    let pods = options.pods.into();
    let settings = Settings {
        home: namespace,
        fingerprint: words.chain([cgroup.id, pods]).fold(0, mix),
        pods,
    };
    let links = maps.join(format!("{LINKS}{:016x}", settings.fingerprint));
    let programs = &PROGRAMS[usize::from(!options.pods)..];

    let is_whole = links.join(CGROUP_LINK).is_symlink()
        && programs.iter().all(|name| links.join(name).exists())
        && MAPS.iter().all(|name| maps.join(name).exists());
    if !is_whole {
        remove_folder(&links)?;
        create_folder(&links)?;
        let attached = load(object, maps, &settings, options.capacity)
            .and_then(|ebpf| pin_links(ebpf, programs, cgroup, &links));
        if let Err(error) = attached {
            remove_folder(&links)?;
            return Err(error);
        }
    }
    let all = subfolders(maps, LINKS)?;
    all.iter()
        .filter(|other| **other != links)
        .try_for_each(|other| remove_folder(other))
}

fn load(object: &[u8], maps: &Path, settings: &Settings, capacity: u32) -> Result<Ebpf, Error> {
    let mut loader = EbpfLoader::new();
    loader
        .btf(None)
        .override_global("SETTINGS", settings, true)
        .map_max_entries(endpoints::MAP, capacity);
    for name in MAPS {
        loader.map_pin_path(name, maps.join(name));
    }
    loader.load(object).probing("create the BPF maps")
}

fn pin_links(mut ebpf: Ebpf, names: &[&str], cgroup: &Cgroup, links: &Path) -> Result<(), Error> {
    for name in names {
        let program = ebpf.program_mut(name);
        let program = program.ok_or(ProgramError::UnexpectedProgramType);
        let link = program.and_then(|program| link(program, &cgroup.folder));
        let link = link.probing(&format!("attach {name} to {}", cgroup.path.display()))?;
        link.pin(links.join(name)).doing(&format!("pin {name}"))?;
    }
    let record = |name| symlink(&cgroup.path, links.join(name)).doing("record the cgroup");
    if cgroup.is_confined() {
        record(CONFINED_LINK)?;
    }
    record(CGROUP_LINK)
}

fn link(program: &mut Program, cgroup: &File) -> Result<FdLink, ProgramError> {
    // Links always share a hook with others' programs, and the kernel wants no flag that says so.
    let mode = CgroupAttachMode::Single;
    macro_rules! link_as {
        ($kind:ty) => {{
            let program: &mut $kind = program.try_into()?;
            program.load()?;
            let id = program.attach(cgroup, mode)?;
            program.take_link(id)?.try_into()
        }};
    }
    let link = match program {
        Program::SockOps(_) => link_as!(SockOps),
        _ => link_as!(CgroupSockAddr),
    };
    link.map_err(|_| ProgramError::NotAttached)
}
