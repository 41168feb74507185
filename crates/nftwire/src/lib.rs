//! A typed nftables object model that speaks netlink straight to the kernel, with no `nft`
//! process, C library or async runtime.
//!
//! Describe the [`Table`] that you want, and [reconcile](Connection::reconcile) it: the kernel gets
//! only the difference, in one atomic transaction, and keeps its counters and dynamic elements.
//!
//! ```
//! use nftwire::prelude::*;
//! use std::time::Duration;
//!
//! let mut table = Table::new(Family::Inet, "edge");
//! let input = table.add_chain(Chain::filter("input", Hook::Input, Priority::FILTER).policy(Policy::Drop));
//! let ssh = table.add_chain(Chain::new("ssh"));
//!
//! // Packet fields are typed constants, and a tuple of them is a concatenation.
//! let service = (meta::L4PROTO, th::DPORT);
//! let open = table.add_map(Map::verdicts("open", &service));
//! table[&open].insert((Proto::TCP, 443), Verdict::Accept); // An address here would not compile.
//! table[&open].insert((Proto::TCP, 22), Verdict::goto(&ssh));
//! let visitors = Set::new("visitors", ip::SADDR).dynamic().size(1000);
//! let visitors = table.add_set(visitors.timeout(Duration::from_secs(600)));
//!
//! let office: IpNet = "192.0.2.0/24".parse()?;
//! table[&input].push(Rule::new().when(ct::STATE.any_of(CtState::ESTABLISHED)).accept());
//! table[&input].push(Rule::new().vmap(&service, &open));
//! table[&ssh].push(Rule::new().when(ip::SADDR.eq(office)).update(&visitors, ip::SADDR).accept());
//!
//! // Everything prints in nft syntax.
//! assert_eq!(table[&input].rules()[1].to_string(), "meta l4proto . th dport vmap @open");
//!
//! # testkit::isolate();
//! let mut kernel = Connection::open()?; // Needs CAP_NET_ADMIN.
//! assert_eq!(kernel.reconcile(&table)?.rules_added(), 3);
//! assert_eq!(kernel.reconcile(&table)?.rules_added(), 0);
//! assert_eq!(kernel.table(Family::Inet, "edge")?, Some(table));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | See |
//! | --- | --- |
//! | Match and act on packets | [`Rule`], [`Expr`], and the fields in [`ip`], [`tcp`], [`meta`], [`ct`] and their like |
//! | Share quotas, limits and helpers among rules, or speed up forwarding | [`Object`], [`Flowtable`] |
//! | Choose IPv4 or IPv6 at run time | [`IpVersion`] |
//! | Queue single changes, or see a diff before it is sent | [`Transaction`], [`Connection::check`] |
//! | Share a table with other writers | [`Scope`], [`Connection::commit_at`] |
//! | Inspect what anyone wrote | [`Connection::ruleset`], [`Statement`], [`AnySet`] |
//! | Follow changes and packet traces | [`Monitor`] |
//! | Delete tracked connections | [`conntrack`] |
//! | Test without a kernel | [`memory`], [`eval`] |
//!
//! # Errors and panics
//!
//! Building never fails. What makes no sense, such as an IPv6 address in an IPv4 set, is an
//! [`Error`] at commit that names the operation and the cause.
//!
//! Only one thing panics: indexing a [`Table`] with the id of something that it lacks, for which
//! [`Table::get`] returns `None`. No value that you build, no bytes from the kernel and no failed
//! system call make this crate panic, and it never prints or exits.

#![warn(clippy::missing_errors_doc, clippy::missing_panics_doc)]

mod connection;
pub mod conntrack;
mod diff;
mod error;
pub mod eval;
mod expr;
#[cfg(feature = "__fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod interfaces;
pub mod memory;
mod model;
mod netlink;
mod print;
mod transaction;
mod value;
mod wire;

pub use ipnet::IpNet;

pub use connection::{
    Census, Change, Commit, Connection, Event, Generation, Monitor, Subject, Trace, TraceKind,
};
pub use diff::Scope;
pub use error::{Error, ErrorKind, Result};
pub use expr::fields::{
    ah, arp, ct, dccp, esp, ether, exthdr, fib, hash, icmp, icmpv6, igmp, ip, ip6, ipsec, meta,
    numgen, osf, payload, rt, sctp, socket, tcp, th, udp, udplite, vlan,
};
pub use expr::{
    Base, Bitwise, Comparison, Expr, Expression, Fib, Field, Hash, Instruction, IntoExpr, Match,
    Operand, Pattern, Selector,
};
pub use model::{
    AnySet, BaseChain, Chain, ChainId, ChainType, Counter, CounterId, CtPhase, Datum, Definition,
    Element, Entry, Family, Flowtable, Hook, Inserted, Limit, Live, Log, LogLevel, Map, MapId,
    MapValue, Nat, NatKind, NatTarget, Object, ObjectId, ObjectKind, Policy, Priority, Quota,
    RawExpression, Reject, Rule, RuleHandle, Set, SetId, SetRef, Span, Statement, Synproxy, Table,
    TableId, Update, UpdateKind, Verdict,
};
pub use transaction::{Operation, Position, Summary, Transaction};
pub use value::{
    AddrType, CtLabels, CtState, CtStatus, DataType, IfName, IpVersion, Key, LogFlags, MacAddr,
    NatFlags, PacketType, Proto, QueueFlags, Scalar, TcpFlags, U24, Value,
};

/// What building a table needs, for a glob import.
pub mod prelude {
    pub use crate::{
        AddrType, Chain, Connection, CtState, CtStatus, Family, Hook, IpNet, IpVersion, Limit, Log,
        MacAddr, Map, NatFlags, Policy, Priority, Proto, Reject, Rule, Selector, Set, Table,
        TcpFlags, Transaction, Verdict,
    };
    pub use crate::{
        arp, ct, ether, fib, hash, icmp, icmpv6, ip, ip6, meta, numgen, payload, rt, sctp, socket,
        tcp, th, udp, vlan,
    };
}
