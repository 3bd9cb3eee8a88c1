//! A peer that is written against libibverbs and librdmacm alone.

use std::ffi::c_void;
use std::{mem, ptr, slice, thread};

use rdma_sys::*;
use weft_api::{Access, Address, Context, Event, Flags, PeerId, RemoteSegment};

use crate::harness::{Site, next_event};

/// Connects, echoes one message, and then writes it to `window` with immediate data.
unsafe fn echo(listener: &Address, window: RemoteSegment) {
    // SAFETY: librdmacm's synchronous calls, in the order of its manual, on what they returned.
    unsafe {
        let (mut id, mut peer) = (ptr::null_mut(), mem::zeroed::<libc::sockaddr_storage>());
        ptr::copy_nonoverlapping(listener.as_ptr(), (&raw mut peer).cast(), listener.len());
        assert_eq!(
            rdma_create_id(ptr::null_mut(), &mut id, ptr::null_mut(), rdma_port_space::RDMA_PS_TCP),
            0
        );
        assert_eq!(rdma_resolve_addr(id, ptr::null_mut(), (&raw mut peer).cast(), 5000), 0);
        assert_eq!(rdma_resolve_route(id, 5000), 0);
        let mut init: ibv_qp_init_attr = mem::zeroed();
        init.cap = ibv_qp_cap {
            max_send_wr: 2,
            max_recv_wr: 2,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        (init.qp_type, init.sq_sig_all) = (ibv_qp_type::IBV_QPT_RC, 1);
        assert_eq!(rdma_create_qp(id, ptr::null_mut(), &mut init), 0);

        let mut memory = [0_u8; 1000];
        let buffer = memory.as_mut_ptr().cast::<c_void>();
        let region = rdma_reg_msgs(id, buffer, memory.len());
        assert_eq!(rdma_post_recv(id, ptr::null_mut(), buffer, memory.len(), region), 0);

        let mut terms: rdma_conn_param = mem::zeroed();
        (terms.private_data, terms.private_data_len) = (b"\x05knock".as_ptr().cast(), 6);
        (terms.retry_count, terms.rnr_retry_count) = (7, 7);
        assert_eq!(rdma_connect(id, &mut terms), 0);
        assert_eq!(
            slice::from_raw_parts((*(*id).event).param.conn.private_data.cast::<u8>(), 6),
            b"\x05enter"
        );

        let mut done: ibv_wc = mem::zeroed();
        assert_eq!((rdma_get_recv_comp(id, &mut done), done.status, done.byte_len), (1, 0, 700));
        assert_eq!(rdma_post_send(id, ptr::null_mut(), buffer, 700, region, 0), 0);
        assert_eq!((rdma_get_send_comp(id, &mut done), done.status), (1, 0));

        let mut source = ibv_sge { addr: buffer as u64, length: 700, lkey: (*region).lkey };
        let mut write: ibv_send_wr = mem::zeroed();
        (write.sg_list, write.num_sge, write.opcode) =
            (&mut source, 1, ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM);
        write.imm_data_invalidated_rkey_union.imm_data = 0x0102_0304_u32.to_be();
        write.wr.rdma = rdma_t { remote_addr: window.address, rkey: window.key as u32 };
        assert_eq!(ibv_post_send((*id).qp, &mut write, &mut ptr::null_mut()), 0);
        assert_eq!((rdma_get_send_comp(id, &mut done), done.status), (1, 0));

        rdma_disconnect(id);
        rdma_dereg_mr(region);
        rdma_destroy_ep(id);
    }
}

#[test]
fn exchanges_messages_and_writes_with_our_provider() {
    let site = Site::verbs();
    let listener = site.listen();
    let (payload, room) = (site.buffer(700, 3, Access::SEND), site.buffer(700, 0, Access::RECV));
    let window = site.buffer(700, 0, Access::REMOTE_WRITE);
    let (address, remote) = (listener.endpoint.address().unwrap(), window.remote());
    // SAFETY: the address is a socket address.
    let peer = thread::spawn(move || unsafe { echo(&address, remote) });

    let Event::Request { info, data, .. } = next_event(&listener.events) else { panic!() };
    assert_eq!(data, b"knock");
    let end = site.end(&info);
    end.endpoint.enable().unwrap();
    (2..4).for_each(|context| room.receive_on(&end.endpoint, context));
    end.endpoint.accept(b"enter").unwrap();
    assert!(matches!(next_event(&end.events), Event::Connected { .. }));
    payload.send_on(&end, PeerId::ANY);

    let mut all = [(); 3].map(|()| end.completion().unwrap());
    all.sort_by_key(|completion| completion.context.0);
    assert_eq!((all[1].context, all[1].len, room.bytes()), (Context(2), 700, payload.bytes()));
    assert_eq!(all[2].flags, Flags::RMA | Flags::REMOTE_WRITE | Flags::REMOTE_CQ_DATA);
    assert_eq!((all[2].data, window.bytes()), (0x0102_0304, payload.bytes()));
    assert!(matches!(next_event(&end.events), Event::Shutdown { .. }));
    peer.join().unwrap();
}
