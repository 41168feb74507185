//! Values that are computed on request, and fields that are chosen at run time.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::metadata::ct;
use super::network::{ip, ip6};
use crate::expr::Expr;
use crate::value::IpVersion;

/// Questions to the routing table.
pub mod fib {
    use crate::expr::fields::row::*;

    const fn ask<T>(flags: u32, result: u32) -> Expr<T> {
        Expr::new(Expression::Fib(Fib { flags, result }))
    }

    /// `fib saddr type`: what kind of address the source is.
    pub const SADDR_TYPE: Expr<AddrType> = ask(Fib::SADDR, Fib::TYPE);
    /// `fib daddr type`: what kind of address the destination is.
    pub const DADDR_TYPE: Expr<AddrType> = ask(Fib::DADDR, Fib::TYPE);
    /// `fib daddr oif`: the index of the interface toward the destination, or 0.
    pub const DADDR_OIF: Expr<u32> = ask(Fib::DADDR, Fib::OIF);
    /// `fib saddr . iif oif`: 0 if replies would not leave by the arriving interface.
    pub const REVERSE_PATH: Expr<u32> = ask(Fib::SADDR | Fib::IIF, Fib::OIF);

    /// Starts any question about the source: `fib::saddr().mark().iif().exists()`.
    pub const fn saddr() -> Fib {
        Fib {
            flags: Fib::SADDR,
            result: Fib::TYPE,
        }
    }

    /// Starts any question about the destination.
    pub const fn daddr() -> Fib {
        Fib {
            flags: Fib::DADDR,
            result: Fib::TYPE,
        }
    }

    impl Fib {
        const fn with(self, flag: u32) -> Self {
            Self {
                flags: self.flags | flag,
                ..self
            }
        }

        /// Routes by the packet's mark too.
        #[must_use]
        pub const fn mark(self) -> Self {
            self.with(4)
        }

        /// Asks about the arriving interface only.
        #[must_use]
        pub const fn iif(self) -> Self {
            self.with(Self::IIF)
        }

        /// Asks about the leaving interface only. The kernel refuses it together with `iif`.
        #[must_use]
        pub const fn oif(self) -> Self {
            self.with(16)
        }

        /// `type`: what kind of address it is.
        pub const fn address_type(self) -> Expr<AddrType> {
            ask(self.flags & !Self::PRESENT, Self::TYPE)
        }

        /// `oif`: the index of the interface toward the address, or 0.
        pub const fn interface(self) -> Expr<u32> {
            ask(self.flags & !Self::PRESENT, Self::OIF)
        }

        /// `oifname`: the name of that interface.
        pub const fn interface_name(self) -> Expr<IfName> {
            ask(self.flags & !Self::PRESENT, Self::OIFNAME)
        }

        /// `oif exists`: whether there is a route.
        pub const fn exists(self) -> Expr<bool> {
            ask(self.flags | Self::PRESENT, Self::OIF)
        }
    }
}

/// Numbers that do not depend on the packet.
pub mod numgen {
    use crate::expr::fields::row::*;

    /// `numgen random`: a fresh draw below `modulus` each time.
    pub const fn random(modulus: u32) -> Expr<u32> {
        random_from(0, modulus)
    }

    /// Like [`random`], plus `offset`.
    pub const fn random_from(offset: u32, modulus: u32) -> Expr<u32> {
        Expr::new(Expression::Numgen {
            random: true,
            modulus,
            offset,
        })
    }

    /// `numgen inc`: the numbers below `modulus` in turn.
    pub const fn round_robin(modulus: u32) -> Expr<u32> {
        round_robin_from(0, modulus)
    }

    /// Like [`round_robin`], plus `offset`.
    pub const fn round_robin_from(offset: u32, modulus: u32) -> Expr<u32> {
        Expr::new(Expression::Numgen {
            random: false,
            modulus,
            offset,
        })
    }

    /// `numgen inc mod 1 offset N`: a constant that `nft` can list and load as part of a key.
    pub const fn constant(value: u32) -> Expr<u32> {
        round_robin_from(value, 1)
    }
}

/// Hashes of a packet.
pub mod hash {
    use crate::expr::fields::row::*;

    /// `jhash`: a hash of `input` below `modulus`, alike on all machines of one byte order.
    pub fn jhash(input: impl Selector, modulus: u32, seed: u32) -> Expr<u32> {
        jhash_from(0, input, modulus, Some(seed))
    }

    /// Like [`jhash`], plus `offset`. Without a seed the kernel draws one.
    pub fn jhash_from(
        offset: u32,
        input: impl Selector,
        modulus: u32,
        seed: Option<u32>,
    ) -> Expr<u32> {
        hash(Hash {
            input: Some(input.select()),
            modulus,
            seed,
            offset,
        })
    }

    /// `symhash`: a hash of the flow below `modulus`, the same in both directions.
    pub fn symhash(modulus: u32) -> Expr<u32> {
        symhash_from(0, modulus)
    }

    /// Like [`symhash`], plus `offset`.
    pub fn symhash_from(offset: u32, modulus: u32) -> Expr<u32> {
        hash(Hash {
            input: None,
            modulus,
            seed: None,
            offset,
        })
    }

    fn hash(hash: Hash) -> Expr<u32> {
        Expr::new(Expression::Hash(Arc::new(hash)))
    }
}

/// Bytes of a header that no typed field covers.
pub mod payload {
    use crate::expr::fields::row::*;

    /// `@nh,offset,length`: the big-endian number that starts `offset` bytes into a header.
    pub const fn at<T: Scalar + Into<u64>>(base: Base, offset: u32) -> Expr<T> {
        bytes(base, offset)
    }

    /// The IPv4 address that starts `offset` bytes into a header. `nft` sees a number.
    pub const fn ipv4_at(base: Base, offset: u32) -> Expr<Ipv4Addr> {
        bytes(base, offset)
    }

    /// Likewise an IPv6 address, such as the target of a neighbour advertisement.
    pub const fn ipv6_at(base: Base, offset: u32) -> Expr<Ipv6Addr> {
        bytes(base, offset)
    }

    /// Likewise a hardware address.
    pub const fn mac_at(base: Base, offset: u32) -> Expr<MacAddr> {
        bytes(base, offset)
    }

    const fn bytes<V>(base: Base, offset: u32) -> Expr<V> {
        let len = size_of::<V>() as u8;
        Expr::new(Expression::Payload { base, offset, len })
    }
}

impl IpVersion {
    /// `ip saddr` or `ip6 saddr`.
    pub fn saddr(self) -> Expr<IpAddr> {
        self.choose(ip::SADDR, ip6::SADDR)
    }

    /// `ip daddr` or `ip6 daddr`.
    pub fn daddr(self) -> Expr<IpAddr> {
        self.choose(ip::DADDR, ip6::DADDR)
    }

    /// `ct original ip saddr` or `ct original ip6 saddr`.
    pub fn original_saddr(self) -> Expr<IpAddr> {
        self.choose(ct::ORIGINAL_IP_SADDR, ct::ORIGINAL_IP6_SADDR)
    }

    /// `ct original ip daddr` or `ct original ip6 daddr`.
    pub fn original_daddr(self) -> Expr<IpAddr> {
        self.choose(ct::ORIGINAL_IP_DADDR, ct::ORIGINAL_IP6_DADDR)
    }

    fn choose(self, v4: Expr<Ipv4Addr>, v6: Expr<Ipv6Addr>) -> Expr<IpAddr> {
        Expr::new(if self == Self::V4 { v4.0 } else { v6.0 })
    }
}
