//! What a completion on a connection promises. iWARP's devices promise less by themselves.

use weft_api::{
    Access, Buffers, Context, Descriptor, Errno, Event, Flags, Message, PeerId, Protocol,
    RemoteSegment, RxAttr,
};

use crate::harness::{Site, next_event};

#[test]
fn a_write_that_the_peer_refuses_fails() {
    let site = Site::verbs();
    let payload = site.buffer(64, 1, Access::WRITE);
    // On iWARP the answer to a read arrives as a write, but not under the region's key.
    for access in [Access::REMOTE_READ, Access::READ, Access::READ | Access::REMOTE_READ] {
        let (target, (writer, _owner)) = (site.buffer(64, 0, access), site.connection(None));
        assert!(payload.write_on(&writer, target.remote()).is_err(), "{access:?}");
        assert_eq!(target.bytes(), [0; 64]);
    }
}

#[test]
fn a_write_completes_once_the_peer_has_it() {
    let site = Site::verbs();
    let (writer, _owner) = site.connection(None);
    let target = site.buffer(1 << 20, 0, Access::REMOTE_WRITE);
    for fill in 1..4 {
        site.buffer(1 << 20, fill, Access::WRITE).write_on(&writer, target.remote()).unwrap();
        assert!(target.bytes() == vec![fill; 1 << 20]);
    }
}

#[test]
fn sends_that_have_completed_outlive_a_close() {
    let site = Site::verbs();
    let (sender, receiver) = site.connection(None);
    let (payload, room) =
        (site.buffer(64 << 10, 5, Access::SEND), site.buffer(64 << 10, 0, Access::RECV));
    (0..40).for_each(|context| room.receive_on(&receiver.endpoint, context));
    (0..40).for_each(|_| payload.send_on(&sender, PeerId::ANY));
    (0..40).for_each(|_| _ = sender.completion().unwrap());
    drop(sender);
    (0..40)
        .for_each(|context| assert_eq!(receiver.completion().unwrap().context, Context(context)));
}

#[test]
fn both_sides_read_more_at_once_than_the_device_serves() {
    let site = Site::verbs();
    let ends = <[_; 2]>::from(site.connection(None));
    let (source, room) =
        (site.buffer(4096, 3, Access::REMOTE_READ), site.buffer(4096, 0, Access::READ));
    let mut outstanding = [0; 2];
    for round in 0..1200 {
        let (side, len) = (round % 2, if round % 5 == 0 { 0 } else { 4096 });
        let part = RemoteSegment { len, ..source.remote() };
        while let Err(error) = room.start_read(&ends[side], PeerId::ANY, part) {
            assert_eq!(error.errno(), Errno::EAGAIN);
            ends[side].completion().unwrap();
            outstanding[side] -= 1;
        }
        outstanding[side] += 1;
    }
    for (end, count) in ends.iter().zip(outstanding) {
        (0..count).for_each(|_| _ = end.completion().unwrap());
    }
    assert_eq!(room.bytes(), source.bytes());
}

#[test]
fn receives_that_are_posted_together_keep_their_order() {
    let site = Site::verbs();
    let (sender, receiver) = site.connection(None);
    let rooms: Vec<_> = (0..40).map(|_| site.buffer(1, 0, Access::RECV)).collect();
    for (index, room) in rooms.iter().enumerate() {
        let flags = if index + 1 < rooms.len() { Flags::MORE } else { Flags::empty() };
        // SAFETY: the buffers outlive the completions.
        let posted = room.with(|buffers| unsafe {
            let message = Message::new(buffers, PeerId::ANY, Context(index));
            receiver.endpoint.recv(&Message { flags, ..message })
        });
        posted.unwrap();
    }
    for (index, room) in rooms.iter().enumerate() {
        sender.endpoint.inject(&[index as u8 + 1], PeerId::ANY, 0, 0, Flags::empty()).unwrap();
        assert_eq!(receiver.completion().unwrap().context, Context(index));
        assert_eq!(room.bytes(), [index as u8 + 1]);
    }
}

#[test]
fn a_shared_receive_comes_back_from_a_connection_that_ends_in_mid_message() {
    let (site, far) = (Site::verbs(), Site::verbs());
    if site.info.endpoint.protocol == Protocol::IWARP {
        return eprintln!("skipped: siw checks all of a send before it begins");
    }
    let shared = site.domain.clone().shared_rx(&RxAttr::default()).unwrap();
    let whole = shared.room().unwrap().1;
    let payload = far.buffer(64 << 10, 7, Access::SEND);
    for round in 0..10 {
        let room = site.buffer(128 << 10, 0, Access::RECV);
        let (client, server) = site.connection_from(&far, Some(&shared));
        room.receive_on(&shared, round);
        // The sender's device finds the bad descriptor only when it gets to the second half.
        let good = payload.region.as_ref().unwrap().descriptor();
        let descriptors = &[good, Descriptor(good.0 ^ 0x55)];
        let buffers = Buffers { segments: &[payload.segment; 2], descriptors };
        // SAFETY: the payload outlives the completion.
        unsafe { client.endpoint.send(&Message::new(buffers, PeerId::ANY, Context(1))) }.unwrap();
        assert!(client.completion().is_err());
        assert!(matches!(next_event(&server.events), Event::Shutdown { .. }));
        if room.bytes()[0] != 7 {
            return eprintln!("skipped: the device sent nothing of the message");
        }
        assert_eq!(shared.room().unwrap().1, whole, "the receive of round {round} is lost");
        assert_eq!(server.completion().unwrap_err().errno(), Errno::ECANCELED);
    }
}
