//! The named objects that hold only settings, which are kept as the kernel's attributes.

use std::time::Duration;

use super::{Body, Family, Object, ObjectKind, Synproxy};
use crate::netlink::{Attributes, Writer};
use crate::value::Proto;

/// Attributes, which are equal whatever their order.
#[derive(Clone, Debug, Eq)]
pub(crate) struct Settings(pub Box<[u8]>);

impl PartialEq for Settings {
    fn eq(&self, other: &Self) -> bool {
        let (mut ours, theirs) = (Attributes(&self.0), Attributes(&other.0));
        ours.count() == theirs.count() && ours.all(|(kind, value)| theirs.get(kind) == Some(value))
    }
}

/// A stage in the life of a tracked connection, which has a timeout of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CtPhase {
    /// TCP: the client has sent its SYN.
    SynSent,
    /// TCP: the server has answered.
    SynRecv,
    /// TCP: it is open.
    Established,
    /// TCP: one side has sent its FIN.
    FinWait,
    /// TCP: the other has acknowledged that.
    CloseWait,
    /// TCP: both have sent their FIN.
    LastAck,
    /// TCP: both are acknowledged.
    TimeWait,
    /// TCP: it was reset.
    Close,
    /// TCP: both sides have sent a SYN.
    SynSent2,
    /// TCP: a segment is repeated without an answer.
    Retrans,
    /// TCP: data is not acknowledged.
    Unack,
    /// UDP: there was no reply yet.
    Unreplied,
    /// UDP: there was one.
    Replied,
}

impl CtPhase {
    /// The phases of a protocol in the kernel's order, with their names and usual seconds.
    #[rustfmt::skip]
    pub(crate) fn of(protocol: Proto) -> &'static [(Self, &'static str, u32)] {
        use CtPhase::*;
        match protocol {
            Proto::TCP => &[
                (SynSent, "syn_sent", 120), (SynRecv, "syn_recv", 60), (Established, "established", 432_000),
                (FinWait, "fin_wait", 120), (CloseWait, "close_wait", 60), (LastAck, "last_ack", 30),
                (TimeWait, "time_wait", 120), (Close, "close", 10), (SynSent2, "syn_sent2", 120),
                (Retrans, "retrans", 300), (Unack, "unack", 300),
            ],
            Proto::UDP => &[(Unreplied, "unreplied", 30), (Replied, "replied", 120)],
            _ => &[],
        }
    }
}

// Attribute numbers are those of `linux/netfilter/nf_tables.h`.
impl Object {
    fn with_settings(
        name: impl AsRef<str>,
        kind: ObjectKind,
        fill: impl FnOnce(&mut Writer) -> Result<(), String>,
    ) -> Self {
        let mut out = Writer::default();
        let body = match fill(&mut out) {
            Ok(()) => Body::Attributes(Settings(out.into_bytes().into())),
            Err(cause) => Body::Invalid(cause),
        };
        Self::new(name, kind, body)
    }

    /// One of conntrack's helpers, such as `ftp`, which follows a connection and expects those that
    /// it announces. `family` is `Ip`, `Ip6` or, for both in an inet table, `Inet`.
    pub fn ct_helper(name: impl AsRef<str>, helper: &str, protocol: Proto, family: Family) -> Self {
        Self::with_settings(name, ObjectKind::CT_HELPER, |out| {
            put_text(out, helper, "a helper's name", 15)?;
            put_protocols(out, [2, 3], family, protocol)
        })
    }

    /// Timeouts for TCP or UDP connections, in whole seconds. A phase that is not listed gets Linux's
    /// usual timeout, whatever the machine is set to.
    pub fn ct_timeout(
        name: impl AsRef<str>,
        protocol: Proto,
        family: Family,
        timeouts: impl IntoIterator<Item = (CtPhase, Duration)>,
    ) -> Self {
        Self::with_settings(name, ObjectKind::CT_TIMEOUT, |out| {
            let mut phases = CtPhase::of(protocol).to_vec();
            for (phase, timeout) in timeouts {
                let row = phases.iter_mut().find(|row| row.0 == phase);
                let row = row.ok_or_else(|| format!("{protocol} has no phase {phase:?}"))?;
                // The kernel keeps up to 1,000 ticks for each second in a signed number of 32 bits.
                row.2 = match (timeout.as_secs(), timeout.subsec_nanos()) {
                    (seconds @ 1..=2_000_000, 0) => seconds as u32,
                    _ => {
                        return Err(format!(
                            "the timeout of {} must be 1 to 2,000,000 whole seconds",
                            row.1
                        ));
                    }
                };
            }
            out.nest(3, |out| {
                (1..)
                    .zip(phases)
                    .for_each(|(kind, row)| _ = out.u32(kind, row.2))
            });
            put_protocols(out, [1, 2], family, protocol)
        })
    }

    /// Lets a connection expect up to `size` others to `port`, each for `timeout`.
    pub fn ct_expectation(
        name: impl AsRef<str>,
        protocol: Proto,
        family: Family,
        port: u16,
        timeout: Duration,
        size: u8,
    ) -> Self {
        Self::with_settings(name, ObjectKind::CT_EXPECTATION, |out| {
            let millis = u32::try_from(timeout.as_millis())
                .map_err(|_| "the timeout must be under 49 days")?;
            // This one number is in the machine's byte order.
            out.put(3, &port.to_be_bytes())
                .put(4, &millis.to_ne_bytes())
                .put(5, &[size]);
            put_protocols(out, [1, 2], family, protocol)
        })
    }

    /// A security label for packets, such as an SELinux context.
    pub fn secmark(name: impl AsRef<str>, context: &str) -> Self {
        Self::with_settings(name, ObjectKind::SECMARK, |out| {
            put_text(out, context, "a security context", 4095)
        })
    }

    /// The settings of a SYN proxy, which can then change without its rules.
    pub fn synproxy(name: impl AsRef<str>, settings: Synproxy) -> Self {
        Self::with_settings(name, ObjectKind::SYNPROXY, |out| {
            settings.call().write(out);
            Ok(())
        })
    }
}

/// Writes the text as attribute 1.
fn put_text(out: &mut Writer, text: &str, what: &str, most: usize) -> Result<(), String> {
    if !(1..=most).contains(&text.len()) || text.contains('\0') {
        return Err(format!("{what} must have 1 to {most} bytes, and no NUL"));
    }
    out.str(1, text);
    Ok(())
}

fn put_protocols(
    out: &mut Writer,
    kinds: [u16; 2],
    family: Family,
    protocol: Proto,
) -> Result<(), String> {
    if !matches!(family, Family::Ip | Family::Ip6 | Family::Inet) {
        return Err(format!(
            "its family must be ip, ip6 or inet, and not {family}"
        ));
    }
    out.put(kinds[0], &(family as u16).to_be_bytes())
        .put(kinds[1], &[protocol.into()]);
    Ok(())
}
