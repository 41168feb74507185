//! Statements that hand a packet, or a copy of it, to a program or a device.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::{Family, NatKind, NatTarget, Rule, Statement};
use crate::expr::{Call, Expr, Expression, Instruction, IntoExpr, Kind};
use crate::value::{IpVersion, NatFlags, QueueFlags, Scalar};

/// What a SYN proxy tells clients about the server behind it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Synproxy {
    mss: u16,
    window_scale: u8,
    /// The kernel's bits for the options that are given.
    flags: u32,
}

impl Synproxy {
    /// No TCP options.
    pub fn new() -> Self {
        Self::default()
    }

    /// The server's maximum segment size.
    pub fn mss(self, mss: u16) -> Self {
        Self {
            mss,
            flags: self.flags | 1,
            ..self
        }
    }

    /// The server's window scale.
    pub fn window_scale(self, window_scale: u8) -> Self {
        Self {
            window_scale,
            flags: self.flags | 2,
            ..self
        }
    }

    /// The server takes selective acknowledgements.
    pub fn sack_perm(self) -> Self {
        Self {
            flags: self.flags | 4,
            ..self
        }
    }

    /// The server takes timestamps.
    pub fn timestamp(self) -> Self {
        Self {
            flags: self.flags | 8,
            ..self
        }
    }

    pub(super) fn call(self) -> Call {
        Kind::Synproxy.with([self.mss.into(), self.window_scale.into(), self.flags])
    }
}

impl Rule {
    pub(super) fn instruction(self, call: Call, operands: Vec<Expression>) -> Self {
        self.then(Statement::Instruction(Box::new(Instruction::new(
            call, operands,
        ))))
    }

    /// Leaves the verdict to the program that listens on this queue of `nfnetlink_queue`. Without a
    /// listener the packet is dropped.
    pub fn queue(self, number: u16) -> Self {
        self.queue_with(number..=number, QueueFlags::default())
    }

    /// Like [`queue`](Self::queue), with options, and with flows spread over several queues.
    pub fn queue_with(self, numbers: RangeInclusive<u16>, flags: QueueFlags) -> Self {
        let (first, count) = (*numbers.start(), numbers.len() as u32);
        self.instruction(
            Kind::Queue.with([first.into(), count, flags.0.into()]),
            Vec::new(),
        )
    }

    /// Like [`queue`](Self::queue), with options, and with a number that the rule computes.
    pub fn queue_by(self, number: Expr<u32>, flags: QueueFlags) -> Self {
        self.instruction(Kind::ComputedQueue.with([flags.0.into()]), vec![number.0])
    }

    /// Hands a TCP or UDP packet, unchanged, to the transparent socket that is bound to `to`, in a
    /// prerouting chain. The rule goes on if there is one, and routing must deliver the packet locally.
    pub fn tproxy(self, to: impl NatTarget) -> Self {
        self.nat(NatKind::Tproxy, to, NatFlags::default())
    }

    /// Answers a SYN in the server's place, and opens the connection only once the client has.
    pub fn synproxy(self, settings: Synproxy) -> Self {
        self.instruction(settings.call(), Vec::new())
    }

    /// Sends the frame unchanged out of the device with this [index](crate::Connection::interface_index),
    /// in a netdev table.
    pub fn fwd(self, device: impl IntoExpr<u32>) -> Self {
        self.then(Statement::Fwd(device.into_expression()))
    }

    /// Like [`fwd`](Self::fwd), addressed to a neighbour, and with one hop less to go.
    pub fn fwd_via<A: Scalar + Into<IpAddr>>(
        self,
        neighbour: impl IntoExpr<A>,
        device: impl IntoExpr<u32>,
    ) -> Self {
        let neighbour = neighbour.into_expression();
        let size = match &neighbour {
            Expression::Constant(address) => address.len(),
            computed => computed
                .data_type(&())
                .map_or(size_of::<A>(), |it| it.size()),
        };
        // Of an `IpAddr` from a named map, only the rule's earlier tests can tell the version.
        let family = IpVersion::of_size(size)
            .or(self.context.version())
            .map_or(Family::Inet, IpVersion::family);
        self.instruction(
            Kind::FwdVia.with([family as u32]),
            vec![device.into_expression(), neighbour],
        )
    }

    /// Sends a copy of the frame out of the device with this index, in a netdev table.
    pub fn dup(self, device: impl IntoExpr<u32>) -> Self {
        self.then(Statement::Dup {
            gateway: None,
            device: Some(Box::new(device.into_expression())),
        })
    }

    /// Sends a copy of the packet to a gateway, in an ip or ip6 table.
    pub fn dup_via<A: Scalar + Into<IpAddr>>(self, gateway: impl IntoExpr<A>) -> Self {
        self.then(Statement::Dup {
            gateway: Some(Box::new(gateway.into_expression())),
            device: None,
        })
    }

    /// Like [`dup_via`](Self::dup_via), out of the device with this index.
    pub fn dup_via_device<A: Scalar + Into<IpAddr>>(
        self,
        gateway: impl IntoExpr<A>,
        device: impl IntoExpr<u32>,
    ) -> Self {
        let [gateway, device] =
            [gateway.into_expression(), device.into_expression()].map(|it| Some(Box::new(it)));
        self.then(Statement::Dup { gateway, device })
    }
}
