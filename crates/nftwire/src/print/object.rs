//! Counters, limits, quotas, and the objects that are kept as the kernel's attributes.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use super::{comment, duration, flag_names, from_fn, name, optional, quoted, separated};
use crate::model::{Body, Counter, CtPhase, Family, Flowtable, Limit, Object, ObjectKind, Quota};
use crate::netlink::Attributes;
use crate::value::Proto;

impl ObjectKind {
    /// How `nft` declares such an object, and how a rule applies it.
    fn words(self) -> Option<(&'static str, &'static str)> {
        Some(match self {
            Self::COUNTER => ("counter", "counter name"),
            Self::QUOTA => ("quota", "quota name"),
            Self::LIMIT => ("limit", "limit name"),
            Self::SYNPROXY => ("synproxy", "synproxy name"),
            Self::SECMARK => ("secmark", "meta secmark set"),
            Self::CT_HELPER => ("ct helper", "ct helper set"),
            Self::CT_TIMEOUT => ("ct timeout", "ct timeout set"),
            Self::CT_EXPECTATION => ("ct expectation", "ct expectation set"),
            Self::FLOWTABLE => ("flowtable", "flow add"),
            _ => return None,
        })
    }

    pub(crate) fn is_known(self) -> bool {
        self.words().is_some()
    }

    pub(super) fn verb(self) -> &'static str {
        self.words().map_or("object", |words| words.1)
    }
}

impl Display for ObjectKind {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(self.words().map_or("object", |words| words.0))
    }
}

impl Display for Counter {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "packets {} bytes {}", self.packets, self.bytes)
    }
}

impl Display for Quota {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let used = optional(
            " used ",
            Some(self.used.0).filter(|&used| used != 0),
            " bytes",
        );
        write!(
            f,
            "{}{} bytes{used}",
            if self.over { "over " } else { "" },
            self.bytes
        )
    }
}

impl Display for Limit {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        // A period that `nft` has no word for is restated in the next longer one that it divides.
        let periods = [
            (1, "second"),
            (60, "minute"),
            (3600, "hour"),
            (86_400, "day"),
            (604_800, "week"),
        ];
        let per = self.per.as_secs().max(1);
        let (seconds, period) = periods
            .into_iter()
            .find(|period| period.0 % per == 0)
            .unwrap_or(periods[4]);
        let rate = u128::from(self.rate) * u128::from(seconds) / u128::from(per);
        let (unit, burst) = if self.bytes {
            (" bytes", " bytes")
        } else {
            ("", " packets")
        };
        let burst = optional(
            " burst ",
            Some(self.burst).filter(|&burst| burst != 0),
            burst,
        );
        write!(
            f,
            "rate {}{rate}{unit}/{period}{burst}",
            if self.over { "over " } else { "" }
        )
    }
}

impl Display for Object {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let hash = if self.kind.is_known() {
            ""
        } else {
            "# not understood: "
        };
        write!(f, "{hash}{} {} {}", self.kind, name(&self.name), body(self))
    }
}

pub(super) fn body(object: &Object) -> impl Display {
    from_fn(move |f| {
        write!(
            f,
            "{{ {}",
            optional("", object.get_comment().map(comment), "; ")
        )?;
        match &object.body {
            Body::Counter(counter) => write!(f, "{};", counter.0)?,
            Body::Quota(quota) => write!(f, "{quota};")?,
            Body::Limit(limit) => write!(f, "{limit};")?,
            Body::Attributes(bytes) => settings(f, object.kind, Attributes(&bytes.0))?,
            Body::Flowtable(settings) => flowtable(f, settings)?,
            Body::Invalid(_) => {}
        }
        f.write_str(" }")
    })
}

fn flowtable(f: &mut Formatter<'_>, settings: &Flowtable) -> fmt::Result {
    write!(f, "hook ingress priority {};", i32::from(settings.priority))?;
    if !settings.devices.is_empty() {
        f.write_str(" devices = { ")?;
        separated(f, settings.devices.iter().map(|it| quoted(it)), ", ")?;
        f.write_str(" };")?;
    }
    const FLAGS: &[(u32, &str)] = &[
        (Flowtable::OFFLOAD, "flags offload"),
        (Flowtable::COUNTER, "counter"),
    ];
    flag_names(settings.flags, FLAGS).try_for_each(|flag| write!(f, " {flag};"))
}

fn settings(f: &mut Formatter<'_>, kind: ObjectKind, data: Attributes<'_>) -> fmt::Result {
    let text = |kind| quoted(data.str(kind).unwrap_or_default());
    let protocol = |kind| Proto::from(data.u8(kind).unwrap_or_default());
    let family = |kind| {
        optional(
            " l3proto ",
            data.u16(kind)
                .and_then(|number| Family::from_number(number as u8)),
            ";",
        )
    };
    match kind {
        ObjectKind::SECMARK => write!(f, "{};", text(1)),
        ObjectKind::SYNPROXY => {
            let flags = data.u32(3).unwrap_or_default();
            if flags & 3 != 0 {
                write!(
                    f,
                    "mss {}; wscale {};",
                    data.u16(1).unwrap_or_default(),
                    data.u8(2).unwrap_or_default()
                )?;
            }
            flag_names(flags, SYNPROXY_FLAGS).try_for_each(|flag| write!(f, " {flag}"))?;
            f.write_str(if flags & 0xc == 0 { "" } else { ";" })
        }
        ObjectKind::CT_HELPER => {
            write!(f, "type {} protocol {};{}", text(1), protocol(3), family(2))
        }
        ObjectKind::CT_EXPECTATION => write!(
            f,
            "protocol {}; dport {}; timeout {}; size {};{}",
            protocol(2),
            data.u16(3).unwrap_or_default(),
            // This one number is in the machine's byte order.
            duration(Duration::from_millis(
                data.array(4).map_or(0, u32::from_ne_bytes).into()
            )),
            data.u8(5).unwrap_or_default(),
            family(1),
        ),
        ObjectKind::CT_TIMEOUT => {
            let policy = data.nested(3).unwrap_or_default();
            let timeouts = CtPhase::of(protocol(2))
                .iter()
                .zip(1..)
                .filter_map(|(phase, kind)| Some(format!("{} : {}", phase.1, policy.u32(kind)?)));
            write!(f, "protocol {};{} policy = {{ ", protocol(2), family(1))?;
            separated(f, timeouts, ", ")?;
            f.write_str(" };")
        }
        _ => Ok(()),
    }
}

const SYNPROXY_FLAGS: &[(u32, &str)] = &[(8, "timestamp"), (4, "sack-perm")];
