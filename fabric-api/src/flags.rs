//! Bit sets. Each has libfabric's bit positions and keeps bits that it does not know.

macro_rules! bit_sets {
    ($($(#[$doc:meta])* $set:ident: $bits:ty { $($(#[$($meaning:tt)*])* $name:ident = $bit:literal;)* })*) => {
        bitflags::bitflags! {$(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
            #[repr(transparent)]
            pub struct $set: $bits {
                $($(#[$($meaning)*])* const $name = 1 << $bit;)*
                const _ = !0;
            }
        )*}
    };
}

bit_sets! {
    /// What an endpoint or domain can do.
    Caps: u64 {
        /// Untagged messages.
        MSG = 1;
        /// Reads and writes of remote memory.
        RMA = 2;
        /// Tagged messages.
        TAGGED = 3;
        /// Atomic operations on remote memory.
        ATOMIC = 4;
        /// Multicast.
        MULTICAST = 5;
        /// Collective operations.
        COLLECTIVE = 6;
        /// Reads that this side starts.
        READ = 8;
        /// Writes that this side starts.
        WRITE = 9;
        /// Receives.
        RECV = 10;
        /// Sends.
        SEND = 11;
        /// Reads that a peer starts.
        REMOTE_READ = 12;
        /// Writes that a peer starts.
        REMOTE_WRITE = 13;
        /// One receive buffer takes several messages.
        MULTI_RECV = 16;
        /// Immediate data reaches the peer's completion.
        REMOTE_CQ_DATA = 17;
        /// Operations that wait for a counter.
        TRIGGER = 20;
        /// Operations that wait for all earlier ones.
        FENCE = 21;
        /// Completions name their source by the application's own number.
        AV_USER_ID = 41;
        /// Objects shared with a peer provider.
        PEER = 43;
        /// Accelerators post operations themselves.
        XPU = 44;
        /// Tagged receives can name their source.
        TAGGED_DIRECTED_RECV = 45;
        /// One tagged receive buffer takes several messages.
        TAGGED_MULTI_RECV = 46;
        /// Buffers in device memory.
        HMEM = 47;
        /// Receives must name their source.
        EXACT_DIRECTED_RECV = 48;
        /// RMA to persistent memory.
        RMA_PMEM = 49;
        /// A message from an unknown source is an error that carries its address.
        SOURCE_ERR = 50;
        /// Peers on this host.
        LOCAL_COMM = 51;
        /// Peers on other hosts.
        REMOTE_COMM = 52;
        /// Address vectors shared between processes by name.
        SHARED_AV = 53;
        /// Remote accesses are counted at the target.
        RMA_EVENT = 56;
        /// Completions name their source.
        SOURCE = 57;
        /// A sender chooses the peer's receive context.
        NAMED_RX_CTX = 58;
        /// Receives can name their source.
        DIRECTED_RECV = 59;
    }

    /// What a provider needs the application to do.
    Mode: u64 {
        /// Transfers are made for a peer provider.
        PEER_TRANSFER = 36;
        /// Each context points to a `fi_context2` that the provider may use.
        CONTEXT2 = 52;
        /// Local buffers are registered; API versions before 1.5.
        LOCAL_MR = 55;
        /// A write with immediate data consumes a posted receive.
        RX_CQ_DATA = 56;
        /// Segment lists stay valid until the operation completes.
        ASYNC_IOV = 57;
        /// Each buffer starts with room for the provider's header.
        MSG_PREFIX = 58;
        /// Each context points to a `fi_context` that the provider may use.
        CONTEXT = 59;
    }

    /// How an operation is carried out, and what a completion reports.
    Flags: u64 {
        /// Untagged messages.
        MSG = 1;
        /// Reads and writes of remote memory.
        RMA = 2;
        /// Tagged messages.
        TAGGED = 3;
        /// Atomic operations on remote memory.
        ATOMIC = 4;
        /// Multicast.
        MULTICAST = 5;
        /// Collective operations.
        COLLECTIVE = 6;
        /// Reads that this side starts.
        READ = 8;
        /// Writes that this side starts.
        WRITE = 9;
        /// Receives.
        RECV = 10;
        /// Sends.
        SEND = 11;
        /// Reads that a peer starts.
        REMOTE_READ = 12;
        /// Writes that a peer starts.
        REMOTE_WRITE = 13;
        /// The buffer takes several messages; in a completion, it is released.
        MULTI_RECV = 16;
        /// Immediate data is present.
        REMOTE_CQ_DATA = 17;
        /// Another operation follows at once.
        MORE = 18;
        /// Look for a message without receiving it.
        PEEK = 19;
        /// The operation waits for a counter.
        TRIGGER = 20;
        /// Start only when all earlier operations to this peer have completed.
        FENCE = 21;
        /// Report success even under selective completion.
        COMPLETION = 24;
        /// The buffer is free again when the call returns.
        INJECT = 25;
        /// Complete when the buffer is free again.
        INJECT_COMPLETE = 26;
        /// Complete when the peer has the data.
        TRANSMIT_COMPLETE = 27;
        /// Complete when the peer has processed the data.
        DELIVERY_COMPLETE = 28;
        /// Complete when the data is persistent.
        COMMIT_COMPLETE = 30;
        /// Complete when the peer has matched the message.
        MATCH_COMPLETE = 31;
        /// The address names an authorization key.
        AUTH_KEY = 57;
        /// Drop the message that was peeked or claimed.
        DISCARD = 58;
        /// Reserve the peeked message, or receive the reserved one.
        CLAIM = 59;
        /// Weft's mark for the `fi_inject` family: no context, no descriptor, no entry on success.
        SILENT = 60;
    }

    /// What a queue or counter that is being bound will report.
    Bind: u64 {
        /// Reads that this side starts.
        READ = 8;
        /// Writes that this side starts.
        WRITE = 9;
        /// Receives.
        RECV = 10;
        /// Sends.
        SEND = 11;
        /// Reads that a peer starts.
        REMOTE_READ = 12;
        /// Writes that a peer starts.
        REMOTE_WRITE = 13;
        /// Report success only for operations that ask for it.
        SELECTIVE_COMPLETION = 59;
    }

    /// What a memory region may be used for.
    Access: u64 {
        /// Collective operations.
        COLLECTIVE = 6;
        /// Reads that this side starts.
        READ = 8;
        /// Writes that this side starts.
        WRITE = 9;
        /// Receives.
        RECV = 10;
        /// Sends.
        SEND = 11;
        /// Reads that a peer starts.
        REMOTE_READ = 12;
        /// Writes that a peer starts.
        REMOTE_WRITE = 13;
    }

    /// What a provider needs of memory registration.
    MrMode: u32 {
        /// Before API 1.5: virtual addresses, allocated memory and the provider's keys.
        BASIC = 0;
        /// Before API 1.5: offsets and the caller's keys.
        SCALABLE = 1;
        /// Local buffers are registered too.
        LOCAL = 2;
        /// Keys are exchanged in raw form.
        RAW = 3;
        /// Peers give virtual addresses, not offsets.
        VIRT_ADDR = 4;
        /// Registered ranges are backed by memory.
        ALLOCATED = 5;
        /// The provider chooses keys.
        PROV_KEY = 6;
        /// The application reports changed mappings.
        MMU_NOTIFY = 7;
        /// Regions with counters are enabled by a call.
        RMA_EVENT = 8;
        /// Regions are bound to an endpoint.
        ENDPOINT = 9;
        /// Device buffers are registered.
        HMEM = 10;
        /// Buffers of collectives are registered.
        COLLECTIVE = 11;
        /// Accelerators use descriptors of their own.
        XPU_DESC = 12;
    }

    /// Options of one registration.
    MrFlags: u64 {
        /// The memory is given as a dma-buf.
        DMABUF = 40;
        /// The region serves one remote access.
        SINGLE_USE = 41;
        /// Host memory that a device runtime allocated.
        HMEM_HOST_ALLOC = 45;
        /// Device memory that never migrates to the host.
        HMEM_DEVICE_ONLY = 46;
        /// Persistent memory.
        RMA_PMEM = 49;
        /// A counter will be bound.
        RMA_EVENT = 56;
        /// The authorization key is given by address.
        AUTH_KEY = 57;
        /// Weft's mark for a layer's own regions: remote access may outlast the region, so that
        /// its registration can be cached.
        #[doc(hidden)]
        RETAIN = 60;
    }

    /// Options of an address vector, or of one insertion.
    AvFlags: u64 {
        /// Open a shared vector for reading only.
        READ = 8;
        /// Another insertion follows at once.
        MORE = 18;
        /// Report insertions on an event queue.
        EVENT = 24;
        /// Completions carry the application's own numbers.
        AV_USER_ID = 41;
        /// The peer cannot be connected to; it must connect first.
        FIREWALL_ADDR = 42;
        /// The vector belongs to a peer provider.
        PEER = 43;
        /// The entry names an authorization key.
        AUTH_KEY = 57;
        /// Report an error for each address.
        SYNC_ERR = 58;
        /// Every node has the same number of endpoints.
        SYMMETRIC = 59;
    }

    /// Options of discovery.
    QueryFlags: u64 {
        /// Look for new interfaces.
        RESCAN = 35;
        /// List the providers, not their offers.
        PROV_ATTR_ONLY = 54;
        /// The node is a numeric address.
        NUMERICHOST = 55;
        /// Node and service name this side, not the peer.
        SOURCE = 57;
        /// Weft's mark for a C caller, which will use a C provider's objects directly.
        #[doc(hidden)]
        UNADAPTED = 62;
    }

    /// Which operations to one peer stay in order.
    Order: u64 {
        /// Later reads stay behind earlier reads.
        RAR = 0;
        /// Later reads stay behind earlier writes.
        RAW = 1;
        /// Later reads stay behind earlier sends.
        RAS = 2;
        /// Later writes stay behind earlier reads.
        WAR = 3;
        /// Later writes stay behind earlier writes.
        WAW = 4;
        /// Later writes stay behind earlier sends.
        WAS = 5;
        /// Later sends stay behind earlier reads.
        SAR = 6;
        /// Later sends stay behind earlier writes.
        SAW = 7;
        /// Later sends stay behind earlier sends.
        SAS = 8;
        /// Within RMA, reads stay behind earlier reads.
        RMA_RAR = 32;
        /// Within RMA, reads stay behind earlier writes.
        RMA_RAW = 33;
        /// Within RMA, writes stay behind earlier reads.
        RMA_WAR = 34;
        /// Within RMA, writes stay behind earlier writes.
        RMA_WAW = 35;
        /// Within atomics, reads stay behind earlier reads.
        ATOMIC_RAR = 36;
        /// Within atomics, reads stay behind earlier writes.
        ATOMIC_RAW = 37;
        /// Within atomics, writes stay behind earlier reads.
        ATOMIC_WAR = 38;
        /// Within atomics, writes stay behind earlier writes.
        ATOMIC_WAW = 39;
        /// Bytes are placed in order.
        DATA = 16;
    }
}
