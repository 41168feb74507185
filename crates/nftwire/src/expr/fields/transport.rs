//! The transport protocols, with their options and chunks.

/// The ports of any transport header. Test [`meta::L4PROTO`](crate::meta::L4PROTO) too: not every protocol has ports.
pub mod th {
    fields! {
        SPORT: u16 = "th sport", at(Th, 0, 1), T::PORT, "the source port.";
        DPORT: u16 = "th dport", at(Th, 16, 2), T::PORT, "the destination port.";
    }
}

/// The TCP header and its options. A rule that reads the header applies only to TCP packets, and
/// one that reads a field of an option only to packets that have the option.
pub mod tcp {
    fields! {
        SPORT: u16 = "tcp sport", at(Tcp, 0, 1), T::PORT, "the source port.";
        DPORT: u16 = "tcp dport", at(Tcp, 16, 2), T::PORT, "the destination port.";
        SEQUENCE: u32 = "tcp sequence", at(Tcp, 32, 3), T::big(32), "the sequence number.";
        ACKSEQ: u32 = "tcp ackseq", at(Tcp, 64, 4), T::big(32), "the acknowledgement number.";
        DOFF: u8 = "tcp doff", at(Tcp, 96, 5), T::big(4), "the header's length, in words of 4 bytes.";
        FLAGS: TcpFlags = "tcp flags", at(Tcp, 104, 7), T::TCP_FLAG, "the control bits.";
        WINDOW: u16 = "tcp window", at(Tcp, 112, 8), T::big(16), "the receive window.";
        CHECKSUM: u16 = "tcp checksum", at(Tcp, 128, 9), T::big(16), "the checksum.";
        URGPTR: u16 = "tcp urgptr", at(Tcp, 144, 10), T::big(16), "the urgent pointer.";
        HAS_EOL: bool = "tcp option eol", has(TcpOptions, 0), T::BOOLEAN, "whether it has the option that ends the list.";
        HAS_NOP: bool = "tcp option nop", has(TcpOptions, 1), T::BOOLEAN, "whether it has padding between options.";
        HAS_MAXSEG: bool = "tcp option maxseg", has(TcpOptions, 2), T::BOOLEAN, "whether it has a maximum segment size.";
        MAXSEG_LENGTH: u8 = "tcp option maxseg length", part(TcpOptions, 2, 8, 1), T::big(8), "that option's length.";
        MAXSEG: u16 = "tcp option maxseg size", part(TcpOptions, 2, 16, 2), T::big(16), "the maximum segment size of a SYN.";
        HAS_WINDOW_SCALE: bool = "tcp option window", has(TcpOptions, 3), T::BOOLEAN, "whether it has a window scale.";
        WINDOW_SCALE_LENGTH: u8 = "tcp option window length", part(TcpOptions, 3, 8, 1), T::big(8), "that option's length.";
        WINDOW_SCALE: u8 = "tcp option window count", part(TcpOptions, 3, 16, 2), T::big(8), "the bits by which windows are shifted.";
        HAS_SACK_PERM: bool = "tcp option sack-perm", has(TcpOptions, 4), T::BOOLEAN, "whether it has the offer of selective acknowledgements.";
        SACK_PERM_LENGTH: u8 = "tcp option sack-perm length", part(TcpOptions, 4, 8, 1), T::big(8), "that option's length.";
        HAS_SACK: bool = "tcp option sack", has(TcpOptions, 5), T::BOOLEAN, "whether it has a selective acknowledgement.";
        SACK_LENGTH: u8 = "tcp option sack length", part(TcpOptions, 5, 8, 1), T::big(8), "that option's length.";
        SACK_LEFT: u32 = "tcp option sack left", part(TcpOptions, 5, 16, 2), T::big(32), "the start of its first block.";
        SACK_RIGHT: u32 = "tcp option sack right", part(TcpOptions, 5, 48, 3), T::big(32), "the end of its first block.";
        SACK1_LEFT: u32 = "tcp option sack1 left", part(TcpOptions, 5, 80, 4), T::big(32), "the start of its second block.";
        SACK1_RIGHT: u32 = "tcp option sack1 right", part(TcpOptions, 5, 112, 5), T::big(32), "the end of its second block.";
        SACK2_LEFT: u32 = "tcp option sack2 left", part(TcpOptions, 5, 144, 6), T::big(32), "the start of its third block.";
        SACK2_RIGHT: u32 = "tcp option sack2 right", part(TcpOptions, 5, 176, 7), T::big(32), "the end of its third block.";
        SACK3_LEFT: u32 = "tcp option sack3 left", part(TcpOptions, 5, 208, 8), T::big(32), "the start of its fourth block.";
        SACK3_RIGHT: u32 = "tcp option sack3 right", part(TcpOptions, 5, 240, 9), T::big(32), "the end of its fourth block.";
        HAS_TIMESTAMP: bool = "tcp option timestamp", has(TcpOptions, 8), T::BOOLEAN, "whether it has timestamps.";
        TIMESTAMP_LENGTH: u8 = "tcp option timestamp length", part(TcpOptions, 8, 8, 1), T::big(8), "that option's length.";
        TIMESTAMP_TSVAL: u32 = "tcp option timestamp tsval", part(TcpOptions, 8, 16, 2), T::big(32), "the sender's clock.";
        TIMESTAMP_TSECR: u32 = "tcp option timestamp tsecr", part(TcpOptions, 8, 48, 3), T::big(32), "the timestamp that it echoes.";
        HAS_MD5SIG: bool = "tcp option md5sig", has(TcpOptions, 19), T::BOOLEAN, "whether it has an MD5 signature.";
        HAS_MPTCP: bool = "tcp option mptcp", has(TcpOptions, 30), T::BOOLEAN, "whether it has an option of Multipath TCP.";
        MPTCP_SUBTYPE: u8 = "tcp option mptcp subtype", part(TcpOptions, 30, 16, 2), T::big(4), "the kind of that option.";
        HAS_FASTOPEN: bool = "tcp option fastopen", has(TcpOptions, 34), T::BOOLEAN, "whether it has a Fast Open cookie.";
    }

    /// `tcp option KIND`: whether it has the option with this number.
    pub fn has_option(kind: u8) -> Expr<bool> {
        call(Kind::Option.with([kind.into(), TcpOptions as u32, 0, 1, 1]))
    }

    /// `tcp option @KIND,offset,length`: the number that starts `offset` bytes into an option.
    pub fn option_at<N: Scalar + Into<u64>>(kind: u8, offset: u8) -> Expr<N> {
        call(Kind::Option.with([
            kind.into(),
            TcpOptions as u32,
            offset.into(),
            size_of::<N>() as u32,
        ]))
    }
}

/// The UDP header. A rule that reads it applies only to UDP packets.
pub mod udp {
    fields! {
        SPORT: u16 = "udp sport", at(Udp, 0, 1), T::PORT, "the source port.";
        DPORT: u16 = "udp dport", at(Udp, 16, 2), T::PORT, "the destination port.";
        LENGTH: u16 = "udp length", at(Udp, 32, 3), T::big(16), "the length, with the header.";
        CHECKSUM: u16 = "udp checksum", at(Udp, 48, 4), T::big(16), "the checksum.";
    }
}

/// The UDP-Lite header. A rule that reads it applies only to UDP-Lite packets.
pub mod udplite {
    fields! {
        SPORT: u16 = "udplite sport", at(UdpLite, 0, 1), T::PORT, "the source port.";
        DPORT: u16 = "udplite dport", at(UdpLite, 16, 2), T::PORT, "the destination port.";
        CHECKSUM: u16 = "udplite checksum", at(UdpLite, 48, 4), T::big(16), "the checksum.";
    }
}

/// The SCTP header and its chunks. A rule that reads the header applies only to SCTP packets, and
/// one that reads a field of a chunk only to packets that have the chunk.
pub mod sctp {
    fields! {
        SPORT: u16 = "sctp sport", at(Sctp, 0, 1), T::PORT, "the source port.";
        DPORT: u16 = "sctp dport", at(Sctp, 16, 2), T::PORT, "the destination port.";
        VTAG: u32 = "sctp vtag", at(Sctp, 32, 3), T::big(32), "the verification tag.";
        CHECKSUM: u32 = "sctp checksum", at(Sctp, 64, 4), T::big(32), "the checksum.";
        HAS_DATA: bool = "sctp chunk data", has(SctpChunks, 0), T::BOOLEAN, "whether it has a chunk of type 0.";
        DATA_TSN: u32 = "sctp chunk data tsn", part(SctpChunks, 0, 32, 3), T::big(32), "the sequence number.";
        DATA_STREAM: u16 = "sctp chunk data stream", part(SctpChunks, 0, 64, 4), T::big(16), "the stream.";
        DATA_SSN: u16 = "sctp chunk data ssn", part(SctpChunks, 0, 80, 5), T::big(16), "the number within the stream.";
        DATA_PPID: u32 = "sctp chunk data ppid", part(SctpChunks, 0, 96, 6), T::big(32), "the payload's protocol.";
        HAS_INIT: bool = "sctp chunk init", has(SctpChunks, 1), T::BOOLEAN, "whether it has a chunk of type 1.";
        INIT_INIT_TAG: u32 = "sctp chunk init init-tag", part(SctpChunks, 1, 32, 3), T::big(32), "the tag that the peer must use.";
        INIT_A_RWND: u32 = "sctp chunk init a-rwnd", part(SctpChunks, 1, 64, 4), T::big(32), "the receive window.";
        INIT_NUM_OUTBOUND_STREAMS: u16 = "sctp chunk init num-outbound-streams", part(SctpChunks, 1, 96, 5), T::big(16), "the streams to send on.";
        INIT_NUM_INBOUND_STREAMS: u16 = "sctp chunk init num-inbound-streams", part(SctpChunks, 1, 112, 6), T::big(16), "the most streams to receive on.";
        INIT_INITIAL_TSN: u32 = "sctp chunk init initial-tsn", part(SctpChunks, 1, 128, 7), T::big(32), "the first sequence number.";
        HAS_INIT_ACK: bool = "sctp chunk init-ack", has(SctpChunks, 2), T::BOOLEAN, "whether it has a chunk of type 2.";
        INIT_ACK_INIT_TAG: u32 = "sctp chunk init-ack init-tag", part(SctpChunks, 2, 32, 3), T::big(32), "the tag that the peer must use.";
        INIT_ACK_A_RWND: u32 = "sctp chunk init-ack a-rwnd", part(SctpChunks, 2, 64, 4), T::big(32), "the receive window.";
        INIT_ACK_NUM_OUTBOUND_STREAMS: u16 = "sctp chunk init-ack num-outbound-streams", part(SctpChunks, 2, 96, 5), T::big(16), "the streams to send on.";
        INIT_ACK_NUM_INBOUND_STREAMS: u16 = "sctp chunk init-ack num-inbound-streams", part(SctpChunks, 2, 112, 6), T::big(16), "the most streams to receive on.";
        INIT_ACK_INITIAL_TSN: u32 = "sctp chunk init-ack initial-tsn", part(SctpChunks, 2, 128, 7), T::big(32), "the first sequence number.";
        HAS_SACK: bool = "sctp chunk sack", has(SctpChunks, 3), T::BOOLEAN, "whether it has a chunk of type 3.";
        SACK_CUM_TSN_ACK: u32 = "sctp chunk sack cum-tsn-ack", part(SctpChunks, 3, 32, 3), T::big(32), "up to where all has arrived.";
        SACK_A_RWND: u32 = "sctp chunk sack a-rwnd", part(SctpChunks, 3, 64, 4), T::big(32), "the receive window.";
        SACK_NUM_GAP_ACK_BLOCKS: u16 = "sctp chunk sack num-gap-ack-blocks", part(SctpChunks, 3, 96, 5), T::big(16), "the blocks beyond that.";
        SACK_NUM_DUP_TSNS: u16 = "sctp chunk sack num-dup-tsns", part(SctpChunks, 3, 112, 6), T::big(16), "the duplicates.";
        HAS_HEARTBEAT: bool = "sctp chunk heartbeat", has(SctpChunks, 4), T::BOOLEAN, "whether it has a chunk of type 4.";
        HAS_HEARTBEAT_ACK: bool = "sctp chunk heartbeat-ack", has(SctpChunks, 5), T::BOOLEAN, "whether it has a chunk of type 5.";
        HAS_ABORT: bool = "sctp chunk abort", has(SctpChunks, 6), T::BOOLEAN, "whether it has a chunk of type 6.";
        HAS_SHUTDOWN: bool = "sctp chunk shutdown", has(SctpChunks, 7), T::BOOLEAN, "whether it has a chunk of type 7.";
        SHUTDOWN_CUM_TSN_ACK: u32 = "sctp chunk shutdown cum-tsn-ack", part(SctpChunks, 7, 32, 3), T::big(32), "up to where all has arrived.";
        HAS_SHUTDOWN_ACK: bool = "sctp chunk shutdown-ack", has(SctpChunks, 8), T::BOOLEAN, "whether it has a chunk of type 8.";
        HAS_ERROR: bool = "sctp chunk error", has(SctpChunks, 9), T::BOOLEAN, "whether it has a chunk of type 9.";
        HAS_COOKIE_ECHO: bool = "sctp chunk cookie-echo", has(SctpChunks, 10), T::BOOLEAN, "whether it has a chunk of type 10.";
        HAS_COOKIE_ACK: bool = "sctp chunk cookie-ack", has(SctpChunks, 11), T::BOOLEAN, "whether it has a chunk of type 11.";
        HAS_ECNE: bool = "sctp chunk ecne", has(SctpChunks, 12), T::BOOLEAN, "whether it has a chunk of type 12.";
        ECNE_LOWEST_TSN: u32 = "sctp chunk ecne lowest-tsn", part(SctpChunks, 12, 32, 3), T::big(32), "where congestion was seen.";
        HAS_CWR: bool = "sctp chunk cwr", has(SctpChunks, 13), T::BOOLEAN, "whether it has a chunk of type 13.";
        CWR_LOWEST_TSN: u32 = "sctp chunk cwr lowest-tsn", part(SctpChunks, 13, 32, 3), T::big(32), "where the window was reduced.";
        HAS_SHUTDOWN_COMPLETE: bool = "sctp chunk shutdown-complete", has(SctpChunks, 14), T::BOOLEAN, "whether it has a chunk of type 14.";
        HAS_ASCONF_ACK: bool = "sctp chunk asconf-ack", has(SctpChunks, 128), T::BOOLEAN, "whether it has a chunk of type 128.";
        ASCONF_ACK_SEQNO: u32 = "sctp chunk asconf-ack seqno", part(SctpChunks, 128, 32, 3), T::big(32), "the request that it answers.";
        HAS_FORWARD_TSN: bool = "sctp chunk forward-tsn", has(SctpChunks, 192), T::BOOLEAN, "whether it has a chunk of type 192.";
        FORWARD_TSN_NEW_CUM_TSN: u32 = "sctp chunk forward-tsn new-cum-tsn", part(SctpChunks, 192, 32, 3), T::big(32), "the sequence number to skip to.";
        HAS_ASCONF: bool = "sctp chunk asconf", has(SctpChunks, 193), T::BOOLEAN, "whether it has a chunk of type 193.";
        ASCONF_SEQNO: u32 = "sctp chunk asconf seqno", part(SctpChunks, 193, 32, 3), T::big(32), "the request's number.";
    }

    /// `sctp chunk NAME type`: the first byte of the chunk of this type.
    pub fn chunk_type(chunk: u8) -> Expr<u8> {
        call(Kind::Option.with([chunk.into(), SctpChunks as u32, 0, 1]))
    }

    /// `sctp chunk NAME flags`: the flags of the chunk of this type.
    pub fn chunk_flags(chunk: u8) -> Expr<u8> {
        call(Kind::Option.with([chunk.into(), SctpChunks as u32, 1, 1]))
    }

    /// `sctp chunk NAME length`: the length of the chunk of this type.
    pub fn chunk_length(chunk: u8) -> Expr<u16> {
        call(Kind::Option.with([chunk.into(), SctpChunks as u32, 2, 2]))
    }
}

/// The DCCP header. A rule that reads it applies only to DCCP packets.
pub mod dccp {
    fields! {
        SPORT: u16 = "dccp sport", at(Dccp, 0, 1), T::PORT, "the source port.";
        DPORT: u16 = "dccp dport", at(Dccp, 16, 2), T::PORT, "the destination port.";
        TYPE: u8 = "dccp type", at(Dccp, 67, 3), T::DCCP_TYPE, "the kind of packet, below 16.";
    }
}

/// IPsec's authentication header. A rule that reads it applies only to packets that have one.
pub mod ah {
    fields! {
        NEXTHDR: Proto = "ah nexthdr", at(Ah, 0, 1), T::PROTO, "what follows.";
        HDRLENGTH: u8 = "ah hdrlength", at(Ah, 8, 2), T::big(8), "its length, in 4 bytes beyond the first 8.";
        RESERVED: u16 = "ah reserved", at(Ah, 16, 3), T::big(16), "its reserved bytes.";
        SPI: u32 = "ah spi", at(Ah, 32, 4), T::big(32), "the security association.";
        SEQUENCE: u32 = "ah sequence", at(Ah, 64, 5), T::big(32), "the sequence number.";
    }
}

/// IPsec's ESP header. A rule that reads it applies only to ESP packets.
pub mod esp {
    fields! {
        SPI: u32 = "esp spi", at(Esp, 0, 1), T::big(32), "the security association.";
        SEQUENCE: u32 = "esp sequence", at(Esp, 32, 2), T::big(32), "the sequence number.";
    }
}
