//! The kernel's numbers for messages and attributes.

/// The type of each entry of a list.
pub(crate) const ENTRY: u16 = 1;

macro_rules! numbers {
    ($($module:ident { $($name:ident $number:literal),* })*) => {$(
        pub(crate) mod $module {
            $(pub(crate) const $name: u16 = $number;)*
        }
    )*};
}

#[rustfmt::skip]
numbers! {
    message {
        BATCH_BEGIN 0x10, BATCH_END 0x11,
        NEW_TABLE 0xa00, GET_TABLE 0xa01, DELETE_TABLE 0xa02, NEW_CHAIN 0xa03, GET_CHAIN 0xa04, DELETE_CHAIN 0xa05,
        NEW_RULE 0xa06, GET_RULE 0xa07, DELETE_RULE 0xa08, NEW_SET 0xa09, GET_SET 0xa0a, DELETE_SET 0xa0b,
        NEW_ELEMENTS 0xa0c, GET_ELEMENTS 0xa0d, DELETE_ELEMENTS 0xa0e, NEW_GENERATION 0xa0f, GET_GENERATION 0xa10,
        TRACE 0xa11, NEW_OBJECT 0xa12, GET_OBJECT 0xa13, DELETE_OBJECT 0xa14, RESET_OBJECT 0xa15,
        NEW_FLOWTABLE 0xa16, GET_FLOWTABLE 0xa17, DELETE_FLOWTABLE 0xa18, RESET_RULE 0xa19,
        DESTROY_TABLE 0xa1a, DESTROY_CHAIN 0xa1b, DESTROY_RULE 0xa1c, DESTROY_SET 0xa1d, DESTROY_ELEMENTS 0xa1e,
        DESTROY_OBJECT 0xa1f, DESTROY_FLOWTABLE 0xa20, RESET_ELEMENTS 0xa21
    }
    batch { GENERATION 1 }
    table { NAME 1, FLAGS 2, USE 3, HANDLE 4, USERDATA 6 }
    chain { TABLE 1, NAME 3, HOOK 4, POLICY 5, TYPE 7, FLAGS 10, ID 11, USERDATA 12 }
    hook { NUMBER 1, PRIORITY 2, DEVICE 3, DEVICES 4 }
    device { NAME 1, PREFIX 2 }
    rule { TABLE 1, CHAIN 2, HANDLE 3, EXPRESSIONS 4, POSITION 6, USERDATA 7, CHAIN_ID 11 }
    set {
        TABLE 1, NAME 2, FLAGS 3, KEY_TYPE 4, KEY_LEN 5, DATA_TYPE 6, DATA_LEN 7, POLICY 8, DESCRIPTION 9, ID 10,
        TIMEOUT 11, GC_INTERVAL 12, USERDATA 13, OBJECT_TYPE 15, EXPRESSION 17, EXPRESSIONS 18, BACKEND 19, COUNT 20
    }
    description { SIZE 1, CONCAT 2 }
    field { LEN 1 }
    elements { TABLE 1, SET 2, LIST 3, SET_ID 4 }
    element {
        KEY 1, DATA 2, FLAGS 3, TIMEOUT 4, EXPIRATION 5, USERDATA 6, EXPRESSION 7, OBJECT 9, KEY_END 10,
        EXPRESSIONS 11
    }
    object { TABLE 1, NAME 2, TYPE 3, DATA 4, USERDATA 8 }
    flowtable { NAME 2, HOOK 3, FLAGS 7 }
    flowtable_hook { NUMBER 1, PRIORITY 2, DEVICES 3 }
    flow_offload { FLOWTABLE 1 }
    generation { ID 1, PID 2, PROCESS 3 }
    trace {
        TABLE 1, CHAIN 2, RULE 3, TYPE 4, VERDICT 5, ID 6, LINK 7, NETWORK 8, TRANSPORT 9, IIF 10, OIF 12, MARK 14,
        POLICY 16
    }
    data { VALUE 1, VERDICT 2 }
    verdict { CODE 1, CHAIN 2, CHAIN_ID 3 }
    expression { NAME 1, DATA 2 }
    immediate { DREG 1, DATA 2 }
    bitwise { SREG 1, DREG 2, LEN 3, MASK 4, XOR 5, OP 6, DATA 7 }
    byteorder { SREG 1, DREG 2, OP 3, LEN 4, SIZE 5 }
    cmp { SREG 1, OP 2, DATA 3 }
    range { SREG 1, OP 2, FROM 3, TO 4 }
    lookup { SET 1, SREG 2, DREG 3, SET_ID 4, FLAGS 5 }
    dynset { SET 1, SET_ID 2, OP 3, KEY 4, DATA 5, TIMEOUT 6, EXPRESSION 7, FLAGS 9, EXPRESSIONS 10 }
    payload { DREG 1, BASE 2, OFFSET 3, LEN 4, SREG 5, CHECKSUM_TYPE 6, CHECKSUM_OFFSET 7, CHECKSUM_FLAGS 8 }
    hash { SREG 1, DREG 2, LEN 3, MODULUS 4, SEED 5, OFFSET 6, TYPE 7 }
    objref { TYPE 1, NAME 2, SREG 3, SET 4, SET_ID 5 }
    nat { TYPE 1, FAMILY 2, ADDRESS_MIN 3, ADDRESS_MAX 4, PORT_MIN 5, PORT_MAX 6, FLAGS 7 }
    masq { FLAGS 1, PORT_MIN 2, PORT_MAX 3 }
    redir { PORT_MIN 1, PORT_MAX 2, FLAGS 3 }
    tproxy { FAMILY 1, ADDRESS 2, PORT 3 }
    dup { ADDRESS 1, DEVICE 2 }
    fwd { DEVICE 1, ADDRESS 2 }
    reject { TYPE 1, CODE 2 }
    counter { BYTES 1, PACKETS 2 }
    limit { RATE 1, UNIT 2, BURST 3, TYPE 4, FLAGS 5 }
    quota { BYTES 1, FLAGS 2, CONSUMED 4 }
    connlimit { COUNT 1, FLAGS 2 }
    last { SET 1, MILLISECONDS 2 }
    log { GROUP 1, PREFIX 2, SNAP_LEN 3, THRESHOLD 4, LEVEL 5, FLAGS 6 }
}
