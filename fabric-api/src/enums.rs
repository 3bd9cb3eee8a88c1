//! Enumerations. C callers and other providers may use values that we do not know, so each is a
//! number with named constants, not a Rust `enum`.

use std::fmt;

macro_rules! c_name {
    ($prefix:literal $name:ident) => {
        concat!($prefix, stringify!($name))
    };
    ($prefix:literal $name:ident $exact:literal) => {
        $exact
    };
}

macro_rules! enumerations {
    ($($(#[$doc:meta])* $type:ident, $prefix:literal {
        $($(#[$meaning:meta])* $name:ident $(as $exact:literal)? = $value:literal,)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $type(pub u32);

        impl $type {
            $($(#[$meaning])* pub const $name: Self = Self($value);)*

            /// Every known value, with its C name.
            #[doc(hidden)]
            pub const ALL: &[(Self, &str)] = &[$((Self::$name, c_name!($prefix $name $($exact)?))),*];

            /// The C name, if the value is known.
            pub fn name(self) -> Option<&'static str> {
                Self::ALL.iter().find(|entry| entry.0 == self).map(|entry| entry.1)
            }

            /// The value of a name in any letter case, with or without its C prefix.
            pub fn from_name(name: &str) -> Option<Self> {
                let name = name.trim();
                [$((Self::$name, stringify!($name))),*]
                    .iter()
                    .chain(Self::ALL)
                    .find(|entry| entry.1.eq_ignore_ascii_case(name))
                    .map(|entry| entry.0)
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.name() {
                    Some(name) => f.pad(name),
                    None => write!(f, "unknown ({})", self.0),
                }
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )*};
}

enumerations! {
    /// The kind of service that an endpoint gives.
    EndpointType, "FI_EP_" {
        /// No preference.
        UNSPEC = 0,
        /// Reliable and connected.
        MSG = 1,
        /// Unreliable and unconnected.
        DGRAM = 2,
        /// Reliable and unconnected.
        RDM = 3,
    }

    /// How an endpoint's address is written.
    AddressFormat, "FI_ADDR_" {
        /// No preference, or the provider's own.
        UNSPEC as "FI_FORMAT_UNSPEC" = 0,
        /// A socket address of any family.
        SOCKADDR as "FI_SOCKADDR" = 1,
        /// An IPv4 socket address.
        SOCKADDR_IN as "FI_SOCKADDR_IN" = 2,
        /// An IPv6 socket address.
        SOCKADDR_IN6 as "FI_SOCKADDR_IN6" = 3,
        /// An InfiniBand socket address.
        SOCKADDR_IB as "FI_SOCKADDR_IB" = 4,
        /// PSM's.
        PSMX = 5,
        /// Cray GNI's.
        GNI = 6,
        /// Blue Gene/Q's.
        BGQ = 7,
        /// Mellanox UCX's.
        MLX = 8,
        /// Text that ends in a zero byte.
        STR = 9,
        /// PSM2's.
        PSMX2 = 10,
        /// An InfiniBand datagram address.
        IB_UD = 11,
        /// Elastic Fabric Adapter's.
        EFA = 12,
        /// PSM3's.
        PSMX3 = 13,
        /// Omni-Path Express's.
        OPX = 14,
        /// Slingshot's.
        CXI = 15,
        /// UCX's.
        UCX = 16,
        /// An IPv4 or IPv6 socket address.
        SOCKADDR_IP as "FI_SOCKADDR_IP" = 17,
    }

    /// The wire protocol that an endpoint reports.
    Protocol, "FI_PROTO_" {
        /// No preference.
        UNSPEC = 0,
        /// InfiniBand reliable connections.
        RDMA_CM_IB_RC = 1,
        /// iWARP.
        IWARP = 2,
        /// InfiniBand datagrams.
        IB_UD = 3,
        /// PSM.
        PSMX = 4,
        /// Bare UDP.
        UDP = 5,
        /// The connected tcp protocol.
        SOCK_TCP = 6,
        /// MXM.
        MXM = 7,
        /// Reliable datagrams on iWARP.
        IWARP_RDM = 8,
        /// Reliable datagrams on InfiniBand.
        IB_RDM = 9,
        /// Cray GNI.
        GNI = 10,
        /// The rxm layer.
        RXM = 11,
        /// The rxd layer.
        RXD = 12,
        /// Mellanox UCX.
        MLX = 13,
        /// Network Direct.
        NETWORKDIRECT = 14,
        /// PSM2.
        PSMX2 = 15,
        /// Shared memory.
        SHM = 16,
        /// The mrail layer.
        MRAIL = 17,
        /// The rstream layer.
        RSTREAM = 18,
        /// InfiniBand extended reliable connections.
        RDMA_CM_IB_XRC = 19,
        /// Elastic Fabric Adapter.
        EFA = 20,
        /// PSM3.
        PSMX3 = 21,
        /// The rxm layer passing through to tcp.
        RXM_TCP = 22,
        /// Omni-Path Express.
        OPX = 23,
        /// Slingshot.
        CXI = 24,
        /// The unconnected tcp protocol.
        XNET = 25,
        /// Software collectives.
        COLL = 26,
        /// UCX.
        UCX = 27,
        /// Second shared-memory protocol.
        SM2 = 28,
        /// Slingshot with receiver-not-ready retries.
        CXI_RNR = 29,
        /// PCIe fabric.
        LPP = 30,
        /// Linked providers.
        LNX = 31,
    }

    /// Which calls the application may make at the same time.
    Threading, "FI_THREAD_" {
        /// No preference.
        UNSPEC = 0,
        /// Any.
        SAFE = 1,
        /// Calls on different objects.
        FID = 2,
        /// Calls on different domains.
        DOMAIN = 3,
        /// Calls on objects that share no queue or counter.
        COMPLETION = 4,
        /// Calls on different endpoints.
        ENDPOINT = 5,
    }

    /// Who drives operations forward.
    Progress, "FI_PROGRESS_" {
        /// No preference.
        UNSPEC = 0,
        /// The provider.
        AUTO = 1,
        /// The application, by reading queues and counters.
        MANUAL = 2,
        /// The application, with control and data calls serialised together.
        CONTROL_UNIFIED = 3,
    }

    /// Whether the provider guards against overrun queues.
    ResourceManagement, "FI_RM_" {
        /// No preference.
        UNSPEC = 0,
        /// It need not.
        DISABLED = 1,
        /// It does.
        ENABLED = 2,
    }

    /// How an address vector numbers its entries.
    AvType, "FI_AV_" {
        /// No preference.
        UNSPEC = 0,
        /// In any way.
        MAP = 1,
        /// From zero, in order of insertion.
        TABLE = 2,
    }

    /// How a caller may sleep on a queue or counter.
    WaitObject, "FI_WAIT_" {
        /// It never sleeps.
        NONE = 0,
        /// Only through the library's calls.
        UNSPEC = 1,
        /// Through a wait set.
        SET = 2,
        /// On a descriptor.
        FD = 3,
        /// On a condition variable.
        MUTEX_COND = 4,
        /// By yielding the processor.
        YIELD = 5,
        /// On a list of descriptors.
        POLLFD = 6,
    }

    /// What a counter counts.
    CounterEvents, "FI_CNTR_EVENTS_" {
        /// Operations.
        COMP = 0,
        /// Bytes.
        BYTES = 1,
    }

    /// Where a buffer lives.
    MemoryKind, "FI_HMEM_" {
        /// Host memory.
        SYSTEM = 0,
        /// An NVIDIA device.
        CUDA = 1,
        /// An AMD device.
        ROCR = 2,
        /// A Level Zero device.
        ZE = 3,
        /// An AWS Neuron device.
        NEURON = 4,
        /// A Habana device.
        SYNAPSEAI = 5,
    }

    /// The element type of an atomic or collective operation.
    Datatype, "FI_" {
        /// `i8`.
        INT8 = 0,
        /// `u8`.
        UINT8 = 1,
        /// `i16`.
        INT16 = 2,
        /// `u16`.
        UINT16 = 3,
        /// `i32`.
        INT32 = 4,
        /// `u32`.
        UINT32 = 5,
        /// `i64`.
        INT64 = 6,
        /// `u64`.
        UINT64 = 7,
        /// `f32`.
        FLOAT = 8,
        /// `f64`.
        DOUBLE = 9,
        /// A pair of `f32`.
        FLOAT_COMPLEX = 10,
        /// A pair of `f64`.
        DOUBLE_COMPLEX = 11,
        /// C's `long double`.
        LONG_DOUBLE = 12,
        /// A pair of `long double`.
        LONG_DOUBLE_COMPLEX = 13,
        /// `i128`.
        INT128 = 14,
        /// `u128`.
        UINT128 = 15,
        /// IEEE half precision.
        FLOAT16 = 16,
        /// The upper half of an `f32`.
        BFLOAT16 = 17,
        /// Four exponent and three fraction bits.
        FLOAT8_E4M3 = 18,
        /// Five exponent and two fraction bits.
        FLOAT8_E5M2 = 19,
        /// No data.
        VOID = 256,
    }

    /// What an atomic or a reduction does to its target.
    AtomicOp, "FI_" {
        /// Keep the smaller.
        MIN = 0,
        /// Keep the larger.
        MAX = 1,
        /// Add.
        SUM = 2,
        /// Multiply.
        PROD = 3,
        /// Logical or.
        LOR = 4,
        /// Logical and.
        LAND = 5,
        /// Bitwise or.
        BOR = 6,
        /// Bitwise and.
        BAND = 7,
        /// Logical exclusive or.
        LXOR = 8,
        /// Bitwise exclusive or.
        BXOR = 9,
        /// Leave it unchanged.
        READ as "FI_ATOMIC_READ" = 10,
        /// Replace it.
        WRITE as "FI_ATOMIC_WRITE" = 11,
        /// Replace it if the comparand equals it.
        CSWAP = 12,
        /// Replace it if the comparand differs.
        CSWAP_NE = 13,
        /// Replace it if the comparand is at most it.
        CSWAP_LE = 14,
        /// Replace it if the comparand is less.
        CSWAP_LT = 15,
        /// Replace it if the comparand is at least it.
        CSWAP_GE = 16,
        /// Replace it if the comparand is greater.
        CSWAP_GT = 17,
        /// Replace the bits that the comparand selects.
        MSWAP = 18,
        /// Subtract.
        DIFF = 19,
        /// No reduction.
        NOOP = 256,
    }

    /// A collective operation.
    CollectiveOp, "FI_" {
        /// Wait for every member.
        BARRIER = 0,
        /// Copy the root's data to every member.
        BROADCAST = 1,
        /// Give each member its slice of everyone's data.
        ALLTOALL = 2,
        /// Reduce, with the result at every member.
        ALLREDUCE = 3,
        /// Concatenate, with the result at every member.
        ALLGATHER = 4,
        /// Reduce, and give each member its slice.
        REDUCE_SCATTER = 5,
        /// Reduce, with the result at the root.
        REDUCE = 6,
        /// Give each member its slice of the root's data.
        SCATTER = 7,
        /// Concatenate, with the result at the root.
        GATHER = 8,
    }

    /// A setting of one endpoint. Sizes, switches and choices all travel as `usize`.
    EndpointOption, "FI_OPT_" {
        /// A multi-receive buffer with less room than this is released.
        MIN_MULTI_RECV = 0,
        /// The most data that a connection request or its answer carries.
        CM_DATA_SIZE = 1,
        /// The least size of a buffered receive.
        BUFFERED_MIN = 2,
        /// The greatest size of a buffered receive.
        BUFFERED_LIMIT = 3,
        /// The size of the send buffer.
        SEND_BUF_SIZE = 4,
        /// The size of the receive buffer.
        RECV_BUF_SIZE = 5,
        /// The depth of the transmit queue.
        TX_SIZE = 6,
        /// The depth of the receive queue.
        RX_SIZE = 7,
        /// Direct device access: 0 enabled, 1 required, 2 preferred, 3 disabled.
        FI_HMEM_P2P = 8,
        /// Triggers fired by a device.
        XPU_TRIGGER = 9,
        /// Whether the provider may call CUDA.
        CUDA_API_PERMITTED = 10,
        /// Whether the provider may use shared memory.
        SHARED_MEMORY_PERMITTED = 11,
        /// The longest untagged message.
        MAX_MSG_SIZE = 12,
        /// The longest tagged message.
        MAX_TAGGED_SIZE = 13,
        /// The longest read or write.
        MAX_RMA_SIZE = 14,
        /// The longest atomic operation.
        MAX_ATOMIC_SIZE = 15,
        /// The longest injected untagged message.
        INJECT_MSG_SIZE = 16,
        /// The longest injected tagged message.
        INJECT_TAGGED_SIZE = 17,
        /// The longest injected write.
        INJECT_RMA_SIZE = 18,
        /// The longest injected atomic operation.
        INJECT_ATOMIC_SIZE = 19,
        /// Whether peers may be marked as behind a firewall.
        FIREWALL_ADDR = 20,
    }

    /// Whether a network link is up.
    LinkState, "FI_LINK_" {
        /// Not known.
        UNKNOWN = 0,
        /// Down.
        DOWN = 1,
        /// Up.
        UP = 2,
    }
}

impl Datatype {
    /// The bytes in one element, if the type is known.
    pub const fn size(self) -> Option<usize> {
        Some(match self {
            Self::VOID => 0,
            Self::INT8 | Self::UINT8 | Self::FLOAT8_E4M3 | Self::FLOAT8_E5M2 => 1,
            Self::INT16 | Self::UINT16 | Self::FLOAT16 | Self::BFLOAT16 => 2,
            Self::INT32 | Self::UINT32 | Self::FLOAT => 4,
            Self::INT64 | Self::UINT64 | Self::DOUBLE | Self::FLOAT_COMPLEX => 8,
            Self::INT128 | Self::UINT128 | Self::DOUBLE_COMPLEX | Self::LONG_DOUBLE => 16,
            Self::LONG_DOUBLE_COMPLEX => 32,
            _ => return None,
        })
    }
}
