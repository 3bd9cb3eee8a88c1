//! The device's limits and the process's.

use weft_api::{Access, Context, EndpointType, Errno, Flags, PeerId, RxAttr};

use crate::harness::{Site, for_each};

#[test]
fn too_little_locked_memory_is_named() {
    for_each("WEFT_TEST_UNUSED", &["once"], |_| {
        let site = Site::verbs();
        let limit = libc::rlimit { rlim_cur: 64 << 10, rlim_max: 64 << 10 };
        // SAFETY: a plain system call.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) }, 0);
        let error = site.try_buffer(1 << 20, 0, Access::RECV).err().unwrap();
        assert_eq!(error.errno(), Errno::ENOMEM);
        assert!(error.to_string().contains("RLIMIT_MEMLOCK is 64 KiB"), "{error}");
    });
}

#[test]
fn a_choice_of_no_device_is_named() {
    for_each("FI_VERBS_DEVICE_NAME", &["absent"], |_| {
        let error = Site::open(weft_verbs::provider(), EndpointType::MSG).err().unwrap();
        assert!(error.to_string().contains("FI_VERBS_DEVICE_NAME"), "{error}");
    });
}

#[test]
fn infiniband_socket_addresses_are_not_offered() {
    let mut registry = weft_api::Registry::builder();
    registry.provider(weft_verbs::provider());
    let mut hints = Site::verbs().info;
    (hints.src_addr, hints.addr_format) = (None, weft_api::AddressFormat::SOCKADDR_IB);
    let query = weft_api::Query { hints: Some(&hints), ..Default::default() };
    let error = registry.build().offers(&query).unwrap_err();
    assert!(
        error.errno() == Errno::ENODATA
            && error.to_string().contains("SOCKADDR_IB: use the port's IP"),
        "{error}"
    );
}

#[test]
fn queues_deeper_than_any_completion_queue_work_side_by_side() {
    let mut site = Site::verbs();
    (site.info.tx.size, site.info.rx.size, site.info.tx.inject_size) = (9000, 9000, 8);
    (site.info.tx.iov_limit, site.info.rx.iov_limit) = (1, 1);
    let (client, server) = site.connection(None);
    let buffer = site.buffer(8, 0, Access::RECV);
    for (from, to) in [(&client, &server), (&server, &client)] {
        buffer.receive_on(&to.endpoint, 5);
        from.endpoint.inject(b"far", PeerId::ANY, 0, 0, Flags::empty()).unwrap();
        assert_eq!(to.completion().unwrap().len, 3);
    }
}

#[test]
fn connections_share_receives_and_each_reports_its_own() {
    let site = Site::verbs();
    let shared = site.domain.clone().shared_rx(&RxAttr::default()).unwrap();
    let buffers = [0; 3].map(|fill| site.buffer(1, fill, Access::RECV));
    (0..3).for_each(|index| buffers[index].receive_on(&shared, index + 1));
    let mut connections = vec![site.connection(Some(&shared)), site.connection(Some(&shared))];
    for (index, which) in [1, 0, 0].into_iter().enumerate() {
        let (client, server) = &connections[which];
        client.endpoint.inject(&[index as u8 + 7], PeerId::ANY, 0, 0, Flags::empty()).unwrap();
        assert_eq!(server.completion().unwrap().context, Context(index + 1));
        assert_eq!(buffers[index].bytes(), [index as u8 + 7]);
        connections.truncate(1);
    }
}
