//! Loads the program for each interface, and attaches it.
//!
//! An interface has one XDP program, so a new one takes over the old one's link, which loses no frame.
//! A link's pin is named `link-INDEX-MODE-FINGERPRINT`, with the mode that was tried first.

use std::ffi::CString;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::{ProgramError, Xdp, XdpMode, loaded_programs};
use aya::{Ebpf, EbpfLoader};
use nftsvc::OneLine;

use super::Options;
use super::interfaces::Link;
use super::layout::Settings;
use crate::error::{Context, Error, ErrorKind};
use crate::layout::mix;
use crate::pins::{Pins, create_folder, entries};
use crate::rtnetlink::Lister;

pub(crate) const LINK: &str = "link-";
const PROGRAM: &str = "nftsvc_direct";

/// Makes this release's program the one on each of `links`, and ours on no other interface.
pub(super) fn attach(pins: &Pins, options: &Options, links: &[Link]) -> Result<(), Error> {
    let olds = links.iter().map(|link| own_pin(Some(pins), link));
    let olds: Vec<_> = olds.collect::<Result<_, _>>()?;
    let attached = (links.iter().zip(olds)).map(|(link, old)| attach_to(pins, options, link, old));
    let kept: Vec<_> = attached.collect::<Result<_, _>>()?;
    let all = entries(pins.folder(), LINK, false)?;
    (all.iter().filter(|pin| !kept.contains(pin))).try_for_each(|pin| detach(pin))
}

/// The pin of the program that is on `link`, if there is one. It is an error if that is another's.
pub(super) fn own_pin(pins: Option<&Pins>, link: &Link) -> Result<Option<PathBuf>, Error> {
    let Some(id) = link.program else {
        return Ok(None);
    };
    let prefix = format!("{LINK}{}-", link.index);
    let pins = pins.map(|pins| entries(pins.folder(), &prefix, false));
    for pin in pins.transpose()?.unwrap_or_default() {
        if open(&pin)?.info().doing("read a link")?.program_id() == id {
            return Ok(Some(pin));
        }
    }
    // The kernel tells names only to those with CAP_SYS_ADMIN.
    let mut programs = loaded_programs().map_while(Result::ok);
    let program = programs.find(|program| program.id() == id);
    let name = program.and_then(|it| Some(format!("{} ", OneLine(it.name_as_str()?))));
    let (interface, name) = (OneLine(&link.name), name.unwrap_or_default());
    let message = format!(
        "cannot use the interface {interface}: it has another XDP program, {name}with id {id}"
    );
    Err(Error::new(ErrorKind::Interface, message))
}

/// The interfaces that have our program.
pub(super) fn attached(pins: &Pins) -> Result<Vec<Link>, Error> {
    let action = "look up an interface";
    let (mut lister, mut found) = (Lister::open().doing(action)?, Vec::new());
    for pin in entries(pins.folder(), LINK, false)? {
        let name = pin.file_name().unwrap_or_default().to_string_lossy();
        let index = name.split('-').nth(1).and_then(|it| it.parse().ok());
        let link = index.map(|index| Link::at(&mut lister, index)).transpose();
        let id = open(&pin)?.info().doing("read a link")?.program_id();
        found.extend((link.doing(action)?.flatten()).filter(|link| link.program == Some(id)));
    }
    found.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(found)
}

fn attach_to(
    pins: &Pins,
    options: &Options,
    link: &Link,
    old: Option<PathBuf>,
) -> Result<PathBuf, Error> {
    let object = aya::include_bytes_aligned!("../../programs/direct.o");
    let words = object.iter().chain(&link.mac).map(|&byte| byte.into());
    let fingerprint =
        (words.chain([options.capacity.into(), options.places().into()])).fold(0, mix);
    let is_native = !options.generic && link.suits_native();
    let mode = if is_native { "native" } else { "generic" };
    let prefix = format!("{LINK}{}-{mode}-", link.index);
    let pin = pins.folder().join(format!("{prefix}{fingerprint:016x}"));
    let maps = options.maps(pins);
    let has_maps = (options.sizes().iter()).all(|(name, _)| maps.join(name).exists());
    if old.as_ref() == Some(&pin) && has_maps {
        return Ok(pin);
    }

    let mut ebpf = load(object, &maps, options, link)?;
    let program = (ebpf.program_mut(PROGRAM)).ok_or(ProgramError::UnexpectedProgramType);
    let program: &mut Xdp = program
        .and_then(TryInto::try_into)
        .doing("find the program")?;
    program.load().probing("load the XDP program")?;
    let action = format!("attach the XDP program to {}", OneLine(&link.name));
    if let Some(old) = old {
        if entries(pins.folder(), &prefix, false)?.contains(&old) {
            let taken = program.attach_to_link(open(&old)?.try_into().doing(&action)?);
            taken.doing(&action)?;
            fs::rename(old, &pin).doing(&action)?;
            return Ok(pin);
        }
        detach(&old)?;
    }
    // One that is left lost its interface, whose index has come back.
    if pin.exists() {
        detach(&pin)?;
    }
    let mut attach_in = |mode| {
        let id = program.attach_to_if_index(link.index, mode)?;
        FdLink::try_from(program.take_link(id)?).map_err(|_| ProgramError::NotAttached)
    };
    // A driver that has XDP can still refuse it, as with jumbo frames.
    let native = is_native.then(|| attach_in(XdpMode::Driver).ok()).flatten();
    let attached = native.map_or_else(|| attach_in(XdpMode::Skb), Ok);
    attached.doing(&action)?.pin(&pin).doing(&action)?;
    Ok(pin)
}

fn load(object: &[u8], maps: &Path, options: &Options, link: &Link) -> Result<Ebpf, Error> {
    create_folder(maps)?;
    let settings = Settings {
        interface: link.index,
        places: options.places(),
        mac: std::array::from_fn(|at| link.mac.get(at).copied().unwrap_or(0)),
    };
    let mut loader = EbpfLoader::new();
    loader
        .btf(None)
        .override_global("SETTINGS", &settings, true);
    for (name, size) in options.sizes() {
        loader.map_pin_path(name, maps.join(name));
        if let Some(size) = size {
            loader.map_max_entries(name, size);
        }
    }
    loader.load(object).probing("create the BPF maps")
}

fn open(pin: &Path) -> Result<FdLink, Error> {
    let link = PinnedLink::from_pin(pin).map(FdLink::from);
    link.doing(&format!("open {}", pin.display()))
}

pub(crate) fn detach_all(folder: &Path) -> Result<(), Error> {
    (entries(folder, LINK, false)?.iter()).try_for_each(|pin| detach(pin))
}

/// Removing the pin alone would free the interface only a little later. aya has no call for this.
#[allow(unsafe_code)]
fn detach(pin: &Path) -> Result<(), Error> {
    const OBJ_GET: i32 = 7;
    const LINK_DETACH: i32 = 34;
    let call = |command: i32, first: u64| {
        // SAFETY: both commands read one field, which is a descriptor or points to a C string.
        let result = unsafe { libc::syscall(libc::SYS_bpf, command, &raw const first, 8) };
        (result >= 0)
            .then_some(result as i32)
            .ok_or_else(io::Error::last_os_error)
    };
    let detach = || {
        let path = CString::new(pin.as_os_str().as_bytes())?;
        // SAFETY: the descriptor is new.
        let link = unsafe { OwnedFd::from_raw_fd(call(OBJ_GET, path.as_ptr() as u64)?) };
        call(LINK_DETACH, link.as_raw_fd() as u64)?;
        fs::remove_file(pin)
    };
    detach().doing(&format!("detach {}", pin.display()))
}
